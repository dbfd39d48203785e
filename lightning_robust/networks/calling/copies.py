"""Copy a user's network, so that the copy has no tie to the original."""

import copy
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_robust.networks.calling.references import children, put, reachable

M = TypeVar("M", bound=nn.Module)
_COPIED = WeakTensorKeyDictionary()


def copy_network(net: M) -> M:
    """A deep copy that runs eagerly, and whose closures refer to the copy.

    Torch's own fails on a kept activation or a pruned weight, which have graphs. It also shares
    functions, so that a compiled `forward` or a lambda would go on calling the original.
    """
    net = _eager(net)
    undo, parts = _swap_in_eager(net)
    try:
        computed = [part for part in parts if isinstance(part, Tensor) and not part.is_leaf]
        memo: dict[int, Any] = {id(part): part.detach().clone() for part in computed}
        tied = [part for part in parts if isinstance(part, FunctionType) and _holds_state(part)]
        memo |= {id(function): _blank_twin(function, memo) for function in tied}
        twin = copy.deepcopy(net, memo)
        for function in tied:
            _fill_twin(function, memo)
        layers = (part for part in parts if isinstance(part, nn.Module))
        _COPIED.update((held, True) for layer in layers for held in layer.buffers(recurse=False))
        return twin
    finally:
        for holder, key, compiled in undo:
            put(holder, key, compiled)


def is_state_of_a_network(tensor: Tensor) -> bool:
    """Whether it is a parameter, or a buffer of a network that was copied: training may move it."""
    return isinstance(tensor, nn.Parameter) or tensor in _COPIED


def _eager(value: Any) -> Any:
    """What `torch.compile` was given, if `value` is its result."""
    if isinstance(value, nn.Module) and "_orig_mod" in value._modules:
        return _eager(value._modules["_orig_mod"])
    if isinstance(value, FunctionType) and "_torchdynamo_orig_callable" in vars(value):
        return _eager(vars(value)["_torchdynamo_orig_callable"])
    return value


def _swap_in_eager(net: nn.Module) -> tuple[list[tuple[Any, Any, Any]], list[Any]]:
    """Take the compiled parts out of `net`. Returns how to put them back, and all that is left."""
    undo = []
    for layer in net.modules():
        for holder in (vars(layer), layer._modules):
            for key, value in children(holder):
                if (plain := _eager(value)) is not value:
                    undo.append((holder, key, value))
                    put(holder, key, plain)
    return undo, reachable(net)


def _holds_state(value: Any) -> bool:
    return any(isinstance(part, nn.Module | Tensor) for part in reachable(value))


def _blank_twin(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """The function with new cells, which are filled once what they refer to has been copied."""
    cells = tuple(memo.setdefault(id(cell), CellType()) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    twin.__module__, twin.__qualname__ = function.__module__, function.__qualname__
    return twin


def _fill_twin(function: FunctionType, memo: dict[int, Any]) -> None:
    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if _holds_state(value) else value

    twin = memo[id(function)]
    twin.__defaults__ = copied(function.__defaults__)
    twin.__kwdefaults__ = copied(function.__kwdefaults__)
    vars(twin).update(copied(vars(function)))
    for cell in function.__closure__ or ():
        for key, value in children(cell):
            put(memo[id(cell)], key, copied(value))
