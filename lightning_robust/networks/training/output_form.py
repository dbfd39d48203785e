"""Writing margins in the form in which a network gives its own answers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_robust.networks.training.losses import log_probabilities


def _lead(logits: Tensor) -> Tensor:
    return logits[:, -1:] - logits[:, :1]


# The ways in which a network's output can follow from its logits.
_FORMS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda logits: logits,
    lambda logits: logits.log_softmax(1),
    lambda logits: logits.softmax(1),
    _lead,
    lambda logits: _lead(logits).sigmoid(),
    lambda logits: logsigmoid(_lead(logits)),
)


class OutputForm:
    """Logits, probabilities or their logarithms; one column or several; bare or in a container.

    Args:
        returned: What the network returned for some batch.
        logits: (N, C): the same answer, read as logits.
    """

    def __init__(self, returned: Any, logits: Tensor) -> None:
        leaves, self._container = tree_flatten(returned)
        if len(leaves) != 1 or not isinstance(leaves[0], Tensor):
            raise ValueError(
                f"it returns a {type(returned).__name__} with more than the class scores, such as "
                "a loss or features. Compute the loss from the scores in the training step"
            )
        [output] = leaves
        self._shape = output.shape[1:] if output.shape[:1] == logits.shape[:1] else output.shape
        self._dtype, table = output.dtype, output.float().reshape(len(logits), -1)
        gaps = {
            form: float((written - table).abs().nan_to_num(0).max())
            for form in _FORMS
            if (written := form(logits.float())).shape == table.shape
        }
        if min(gaps.values(), default=1) > 0.02 * max(1, float(table.abs().nan_to_num(0).max())):
            raise ValueError("its output is neither the logits, nor their softmax or sigmoid")
        self._form = min(gaps, key=gaps.__getitem__)

    def write(self, margins: Tensor) -> Any:
        """The answer that has these margins."""
        output = self._form(log_probabilities(margins)).reshape(len(margins), *self._shape)
        if not torch.is_autocast_enabled(output.device.type):
            output = output.to(self._dtype)
        return tree_unflatten([output], self._container)
