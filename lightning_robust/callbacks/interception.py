"""Catching the calls that a user's training step makes to their network."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lightning_robust.core.seeds import seeded

Function = Callable[[Tensor], Any]
Pause = Callable[[], AbstractContextManager[None]]


class Call:
    """One call of a module with weights, which has not run yet.

    Attributes:
        leaves: Its arguments, with lists, tuples and dicts opened.
    """

    def __init__(self, part: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.part = part
        self._args = args
        self._kwargs = kwargs
        self.leaves, self._layout = tree_flatten((args, kwargs))

    @property
    def learns(self) -> bool:
        """Whether gradients can reach a weight through this call."""
        return torch.is_grad_enabled() and any(p.requires_grad for p in self.part.parameters())

    def run(self) -> Any:
        return self.part.forward(*self._args, **self._kwargs)

    def run_with(self, place: int, value: Tensor) -> Any:
        leaves = [*self.leaves[:place], value, *self.leaves[place + 1 :]]
        args, kwargs = tree_unflatten(leaves, self._layout)
        return self.part.forward(*args, **kwargs)

    def argument(self, x: Tensor) -> "Argument | None":
        """The floating-point argument that is likeliest to stand for the inputs x."""
        found = [
            Argument(self, place, value, not _is_copy(value, x), _is_shaped_like(value, x))
            for place, value in enumerate(self.leaves)
            if isinstance(value, Tensor) and value.is_floating_point() and value.ndim
        ]
        return min(found, key=lambda each: (each.changed, not each.alike), default=None)

    def depends_on(self, output: Any) -> bool:
        """Whether gradients flow from an argument to a tensor in `output`."""
        todo = _gradient_nodes(self.leaves)
        seen = set()
        while todo:
            node = todo.pop()
            if node is not None and node not in seen:
                seen.add(node)
                todo += [parent for parent, _ in node.next_functions]
        return not seen.isdisjoint(_gradient_nodes(output))


@dataclass(frozen=True)
class Argument:
    """One argument of a call. Calling it makes the same call with other values in its place.

    Attributes:
        changed: Whether it is more than the batch's inputs reshaped, copied or cast.
        alike: Whether its rows could be the batch's, perhaps cropped or resized.
    """

    call: Call
    place: int
    value: Tensor
    changed: bool
    alike: bool

    def __call__(self, points: Tensor) -> Any:
        if points.shape[1:] != self.value.shape[1:]:
            points = points.reshape(-1, *self.value.shape[1:])
        if points.dtype != self.value.dtype:
            points = points.to(self.value.dtype)
        return self.call.run_with(self.place, points)


def _is_copy(value: Tensor, x: Tensor) -> bool:
    fits = len(value) == len(x) and value.numel() == x.numel()
    return fits and torch.equal(value.reshape(x.shape), x.to(value))


def _is_shaped_like(value: Tensor, x: Tensor) -> bool:
    has_same_channels = value.ndim == x.ndim > 2 and value.shape[1] == x.shape[1]
    return has_same_channels or value.shape[1:].numel() == x.shape[1:].numel()


def _gradient_nodes(values: Any) -> list[Any]:
    return [leaf.grad_fn for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@contextmanager
def intercepted(module: nn.Module, handler: Callable[[Call], Any]) -> Iterator[Pause]:
    """Let `handler` answer each outermost call of the module, or of a part of it with weights.

    Hooks would miss `self.forward(x)`, and cannot keep a call from running. The module is as the
    user wrote it while the handler works, and within the context manager that this yields.
    """
    parts = [part for part in module.modules() if next(part.parameters(), None) is not None]
    own = {part: vars(part).get("forward") for part in parts}

    def handle(part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with paused():
            return handler(Call(part, args, kwargs))

    @contextmanager
    def paused() -> Iterator[None]:
        restore()
        try:
            yield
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
        yield paused
    finally:
        restore()


def calls_of(module: nn.Module, function: Function, x: Tensor) -> list[tuple[Call, Any]]:
    """The calls that `function(x)` makes to the module or its parts, and what each returns."""
    calls = []

    def record(call: Call) -> Any:
        calls.append((call, call.run()))
        return calls[-1][1]

    with intercepted(module, record):
        function(x)
    return calls


@contextmanager
def probing(module: nn.Module, x: Tensor) -> Iterator[None]:
    """Calls in training mode that all see the same dropout, and leave no running statistics."""
    kept = [(buffer, buffer.clone()) for buffer in module.buffers()]
    # A cast cached here without its graph would cut the weights out of the training step.
    try:
        with torch.no_grad(), seeded("probe", device=x.device):
            yield
    finally:
        torch.clear_autocast_cache()
        for buffer, value in kept:
            buffer.data.copy_(value)
