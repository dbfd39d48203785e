"""Catching the calls that a user's training step makes to their network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Handler = Callable[["Call"], Any]


class Call:
    """One call of a module with trainable weights, which has not run yet."""

    def __init__(self, part: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.part = part
        self._args = args
        self._kwargs = kwargs

    def run(self) -> Any:
        return self.part.forward(*self._args, **self._kwargs)

    def as_function_of(self, x: Tensor) -> Callable[[Tensor], Any] | None:
        """The same call on other inputs, if an argument is x, perhaps reshaped, copied or cast."""
        for key, given in (*enumerate(self._args), *self._kwargs.items()):
            fits = isinstance(given, Tensor) and given.is_floating_point()
            if not (fits and given.shape[:1] == x.shape[:1] and given.numel() == x.numel()):
                continue
            if torch.equal(given.reshape(x.shape), x.to(given)):
                return partial(self._run_on, key, given)  # type: ignore[arg-type]
        return None

    def depends_on(self, output: Tensor) -> bool:
        """Whether gradients flow from an argument to `output`."""
        leaves = tree_leaves((self._args, self._kwargs))
        todo = [leaf.grad_fn for leaf in leaves if isinstance(leaf, Tensor)]
        seen = set()
        while todo:
            node = todo.pop()
            if node is not None and node not in seen:
                seen.add(node)
                todo += [parent for parent, _ in node.next_functions]
        return output.grad_fn in seen

    def _run_on(self, key: int | str, given: Tensor, points: Tensor) -> Any:
        if points.shape[1:] != given.shape[1:]:
            points = points.reshape(-1, *given.shape[1:])
        if points.dtype != given.dtype:
            points = points.to(given.dtype)
        args = (points if place == key else arg for place, arg in enumerate(self._args))
        kwargs = {name: points if name == key else arg for name, arg in self._kwargs.items()}
        return self.part.forward(*args, **kwargs)


@contextmanager
def intercepted(module: nn.Module, handler: Handler) -> Iterator[None]:
    """Let `handler` answer each outermost call of the module, or of a part of it that learns.

    Hooks would miss `self.forward(x)`, and cannot keep a call from running. While the handler
    works, the module is as the user wrote it.
    """
    parts = [part for part in module.modules() if any(p.requires_grad for p in part.parameters())]
    own = {part: vars(part).get("forward") for part in parts}

    def handle(part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        restore()
        try:
            return handler(Call(part, args, kwargs))
        finally:
            install()

    def install() -> None:
        for part in parts:
            vars(part)["forward"] = partial(handle, part)

    def restore() -> None:
        for part, forward in own.items():
            vars(part).pop("forward", None)
            if forward is not None:
                vars(part)["forward"] = forward

    install()
    try:
        yield
    finally:
        restore()
