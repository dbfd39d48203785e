"""The labels of inputs that a step has changed. It may have mixed or reordered the examples too.

A worst case is one for a label, and the labels show only when the step computes its loss. So the
step first gets the scores for the batch's labels, and a loss with other targets gets its own.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lightning_robust.callbacks.interception import Pause
from lightning_robust.core.labels import class_indices

_LOSSES = (
    functional.cross_entropy,
    functional.nll_loss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
)
# What steps do to scores on the way to a loss, and which keeps the rows in their order.
_ON_THE_WAY = {
    *("float", "to", "contiguous", "squeeze", "flatten", "view", "reshape"),
    *("log", "softmax", "log_softmax", "sigmoid", "div", "mul"),
}
# Under any kind of cross-entropy on the right labels, no row is contradicted.
_CONTRADICTED_SHARE = 0.25


class Relabelling:
    """Hands out one training step's scores, and learns the labels from its losses.

    Attributes:
        pause: While the step runs, it makes the module what the user wrote. None afterwards.
    """

    def __init__(self, owner: str) -> None:
        self.pause: Pause | None = None
        self.saw_loss = False
        self._owner = owner

    def scores(self, answer: Callable[[Tensor], Any], y: Tensor) -> Any:
        """`answer(y)`, with tensors that turn into those of `answer(targets)` inside a loss."""
        returned = answer(y)
        leaves, layout = tree_flatten(returned)
        answers = [(y, leaves)]

        def leaf_for(place: int, labels: Tensor) -> Tensor:
            for known, found in answers:
                if torch.equal(known, labels):
                    return found[place]
            assert self.pause is not None
            with self.pause():
                answers.append((labels, tree_leaves(answer(labels))))
            return answers[-1][1][place]

        def marked(place: int, leaf: Any) -> Any:
            if not (isinstance(leaf, Tensor) and leaf.requires_grad and leaf.shape[:1] == y.shape):
                return leaf
            if len(leaves) == 1 and leaf.ndim == 2 and leaf.shape[1] > 1:
                leaf.register_hook(partial(self._check, leaf.argmax(1), y))
            return _Scores.of(leaf, self, partial(leaf_for, place))

        return tree_unflatten([marked(*each) for each in enumerate(leaves)], layout)

    def _check(self, predicted: Tensor, y: Tensor, gradient: Tensor) -> None:
        """A loss that we do not know must not push down a label that is already behind."""
        if self.saw_loss or gradient is None:
            return
        is_pushed_down = (gradient.gather(1, y[:, None])[:, 0] >= 0) & (gradient.amin(1) < 0)
        if (is_pushed_down & (predicted != y)).sum() > max(1, _CONTRADICTED_SHARE * len(y)):
            raise ValueError(
                f"{self._owner} cannot tell which labels to defend: the step changes the inputs, "
                "and its loss is not about the batch's labels, as under mixup.\nPass the scores "
                "straight to torch's cross_entropy, which also takes soft labels. Or mix the "
                "inputs and labels in on_after_batch_transfer."
            )


class _Scores(Tensor):
    """Scores for the batch's labels, which can be had again for others."""

    _relabelling: Relabelling
    _for_labels: Callable[[Tensor], Tensor]

    @staticmethod
    def of(
        values: Tensor, relabelling: Relabelling, for_labels: Callable[[Tensor], Tensor]
    ) -> "_Scores":
        scores = values.as_subclass(_Scores)
        scores._relabelling = relabelling
        scores._for_labels = for_labels
        return scores

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        own = args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            if not (isinstance(own, _Scores) and own._relabelling.pause and own.requires_grad):
                return func(*args, **kwargs)
            is_loss = func in _LOSSES and torch.is_grad_enabled()
            labels = _labels_in(args[1], len(own)) if is_loss else None
            result = func(*args, **kwargs) if labels is None else None

        def again(labels: Tensor) -> Tensor:
            return func(own._for_labels(labels), *args[1:], **kwargs)

        if labels is not None:
            own._relabelling.saw_loss = True
            return again(labels)
        if getattr(func, "__name__", "") in _ON_THE_WAY and type(result) is Tensor:
            return _Scores.of(result, own._relabelling, again)
        return result


def _labels_in(target: Tensor, count: int) -> Tensor | None:
    """A loss's targets as one class for each row, if that is what they are."""
    if not target.is_floating_point():
        target = target.long().clamp(min=0)  # The loss ignores rows with a negative index.
    with suppress(ValueError):
        return class_indices(target, count, allow_ties=True)
    return None
