"""Catching what goes into a network's last softmax or sigmoid, before it saturates."""

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_SOFTMAXES = {"softmax", "log_softmax", "special_softmax", "special_log_softmax"}
_SIGMOIDS = {"sigmoid", "sigmoid_", "special_expit", "log_sigmoid"}
# These keep every entry, in its order.
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze"}
_COPIES = {"clone", "contiguous", "to", "float", "double", "cpu", "type_as"}
# These can neither change a tensor nor hand out a view of it.
_READS = {"size", "dim", "numel", "__len__", "shape", "ndim", "dtype", "device", "argmax", "max"}


class Squashed(NamedTuple):
    """A tensor of probabilities, or of their logarithms, and the scores that they came from."""

    result: Tensor
    scores: Tensor
    classes: int | None  # How many neighbouring entries a softmax tied together.
    is_log: bool


class SquashWatcher(TorchFunctionMode):
    """Follows each softmax or sigmoid through reshapes and casts, and forgets it at anything else.

    It goes by the operations and never by the values, so what it finds holds for every input.
    """

    def __init__(self) -> None:
        super().__init__()
        self._followed: dict[int, Squashed] = {}
        self._last_linear: Tensor | None = None

    def scores_behind(self, output: Tensor, classes: int) -> Tensor | None:
        """The scores, if each row of `output` is their softmax or sigmoid."""
        found = self._followed.get(id(output))
        if found is None or not (found.classes is None or found.classes == classes > 1):
            return None
        return found.scores.reshape(-1, classes)

    def is_sigmoid(self, output: Tensor) -> bool:
        """Whether each entry of `output` was squashed on its own."""
        found = self._followed.get(id(output))
        return found is not None and found.classes is None

    def is_linear(self, output: Tensor) -> bool:
        """Whether `output` comes straight from a linear layer."""
        return output is self._last_linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        first = args[0] if args else kwargs.get("input")
        if name in _SOFTMAXES or name in _SIGMOIDS:
            # A copy, since the network may go on to overwrite its scores.
            scores, result = first.clone(), func(*args, **kwargs)
            classes = _tied_entries(scores, args, kwargs) if name in _SOFTMAXES else None
            self._last_linear = None
            self._followed = {id(result): Squashed(result, scores, classes, "log" in name)}
            return result
        result = func(*args, **kwargs)
        if name not in _READS:
            keeps = _keeps_entries(name, first, result)
            is_linear = name == "linear" or (keeps and first is self._last_linear)
            self._last_linear = result if is_linear else None
            if self._followed:
                self._follow(name, keeps, (first, args, kwargs), result)
        return result

    def _follow(self, name: str, keeps: bool, arguments: tuple, result: Any) -> None:
        source = self._followed.get(id(arguments[0]))
        if source is not None and keeps:
            self._followed[id(result)] = source._replace(result=result)
        elif source is not None and name == ("exp" if source.is_log else "log"):
            self._followed[id(result)] = source._replace(result=result, is_log=not source.is_log)
        elif any(id(leaf) in self._followed for leaf in tree_leaves(arguments)):
            self._followed = {}


def _keeps_entries(name: str, source: Any, result: Any) -> bool:
    if name in _RESHAPES:  # view() also takes a dtype, and then reinterprets the bits.
        return result.dtype == source.dtype
    return name in _COPIES and isinstance(result, Tensor) and result.is_floating_point()


def _tied_entries(scores: Tensor, args: Any, kwargs: dict[str, Any]) -> int:
    """The length of a softmax's rows, or 0 if their entries are not neighbours."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    if scores.ndim == 0:
        return 0
    if dim is None:  # The rule by which torch picks one.
        dim = 0 if scores.ndim in (1, 3) else 1
    dim %= scores.ndim
    return scores.shape[dim] if math.prod(scores.shape[dim + 1 :]) == 1 else 0
