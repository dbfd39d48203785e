"""Every place in which a network keeps an object, registered as a layer or not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

# What Lightning hangs on a module, and which leads to the data and to other modules.
_NOT_THE_NETWORK = ("_trainer", "_fabric", "_compiler_ctx")


def children(value: Any) -> list[tuple[Any, Any]]:
    """What `value` holds directly, each with its key there, or None if it cannot be replaced."""
    if isinstance(value, Tensor | type | ModuleType | str):
        return []
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if key not in _NOT_THE_NETWORK]
    if isinstance(value, list):
        return list(enumerate(value))
    if isinstance(value, CellType):
        with suppress(ValueError):  # An empty cell.
            return [("cell_contents", value.cell_contents)]
        return []
    if isinstance(value, tuple | set | frozenset):
        held = list(value)
    elif isinstance(value, FunctionType):
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
    elif isinstance(value, MethodType):
        held = [value.__self__, value.__func__]
    elif isinstance(value, partial):
        held = [value.func, value.args, value.keywords]
    else:
        held = [getattr(value, "__dict__", None)]
    return [(None, item) for item in held]


def reachable(root: Any) -> list[Any]:
    """`root` and all that it holds, at any depth, once each. Globals are not followed."""
    found, known = [root], {id(root)}
    for value in found:
        for _, child in children(value):
            if id(child) not in known and not isinstance(child, int | float | str | None):
                known.add(id(child))
                found.append(child)
    return found


def put(holder: Any, key: Any, value: Any) -> None:
    """Replace one of the `children` of `holder`."""
    if isinstance(holder, CellType):
        holder.cell_contents = value
    else:
        holder[key] = value


class Slots:
    """Where a network keeps each of its parameters: in its layers, and in lists or closures."""

    def __init__(self, net: nn.Module) -> None:
        names = {id(weight): name for name, weight in net.named_parameters()}
        self._slots = [
            (names[id(child)], holder, key, child)
            for holder in reachable(net)
            for key, child in children(holder)
            if key is not None and id(child) in names
        ]

    @contextmanager
    def holding(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Run the network on other tensors. Unlike `functional_call`, a layer may be shared."""
        slots = [slot for slot in self._slots if slot[0] in weights]
        try:
            for name, holder, key, _ in slots:
                put(holder, key, weights[name])
            yield
        finally:
            for _, holder, key, own in slots:
                put(holder, key, own)


def call_with(net: nn.Module, weights: dict[str, Tensor], *args: Any) -> Any:
    """`net(*args)`, with `weights` in place of the parameters of those names."""
    with Slots(net).holding(weights):
        return net(*args)
