"""A fingerprint of any object that is the same in every process: a model, a table, a threat."""

import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import issparse
from torch import Tensor, nn

from lightning_robust.core.fingerprint import fingerprint

_PLAIN = (bool, int, float, complex, str, bytes, bytearray, type(None))
# Their code is known by its name. Any other code is read, since its author may have edited it.
_LIBRARIES = sys.stdlib_module_names | {
    *("numpy", "scipy", "pandas", "sklearn", "imblearn", "xgboost", "lightgbm", "catboost"),
    *("torch", "torchmetrics", "pytorch_lightning", "lightning", "lightning_fabric"),
    "lightning_robust",
}
# They decide nothing, and change with use: search trees count their queries.
_IGNORED_TYPES = ("KDTree", "BallTree", "Trainer", "Logger", "DataLoader")
_IGNORED_ATTRIBUTES = ("training", "_trainer", "_device", "_current_fx_name", "_metric_attributes")


def content_fingerprint(*values: Any) -> str:
    """Hash what some objects hold, and the code of their own functions, to 16 hex digits.

    >>> content_fingerprint({"a": np.arange(3)}) == content_fingerprint({"a": np.arange(3)})
    True
    """
    walk = _Walk()
    walk.add(values)
    return walk.digest.hexdigest()[:16]


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self._ancestors: set[int] = set()
        self._code_seen: set[Any] = set()

    def add(self, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self.digest.update(f"{value!r},".encode(errors="backslashreplace"))
        elif id(value) not in self._ancestors and type(value).__name__ not in _IGNORED_TYPES:
            self._ancestors.add(id(value))
            self.digest.update(b"(")
            for part in self._parts(value):
                self.add(part)
            self.digest.update(b")")
            self._ancestors.remove(id(value))

    def _parts(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return [str(value.dtype), fingerprint(value.detach().to_dense())]
        if isinstance(value, np.ndarray | np.generic):
            return _array_parts(np.asarray(value))
        if isinstance(value, type | types.FunctionType | types.CodeType):
            return self._code_parts(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, nn.Module):
            return _module_parts(value)
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda item: str(item[0]))
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(map(content_fingerprint, value))
        return _object_parts(value)

    def _code_parts(self, code: Any) -> Iterator[Any]:
        if isinstance(code, types.CodeType):
            yield from (code.co_code, code.co_consts, code.co_names)
            return
        yield code.__qualname__
        if isinstance(code, types.FunctionType):
            yield from _closure(code)
        if _is_library(code) or code in self._code_seen:
            return
        self._code_seen.add(code)
        if isinstance(code, type):
            yield code.__bases__
            yield {name: _unwrapped(each) for name, each in vars(code).items() if _is_state(each)}
        else:
            yield from (code.__code__, code.__defaults__, code.__kwdefaults__)
            named = {name: code.__globals__.get(name) for name in _names(code.__code__)}
            yield {name: each for name, each in named.items() if _is_state(each)}


def _array_parts(array: np.ndarray) -> list[Any]:
    if array.dtype.names:  # The padding between fields may hold anything.
        return [array[name] for name in array.dtype.names]
    return [array.shape, array.ravel().tolist()] if array.dtype.hasobject else [fingerprint(array)]


def _module_parts(module: nn.Module) -> Iterator[Any]:
    yield type(module)
    for name, value in sorted(_without_caches(module, vars(module)).items()):
        if "_hooks" in name and isinstance(value, Mapping):  # Their keys count all hooks ever made.
            yield name, list(value.values())
        elif name not in _IGNORED_ATTRIBUTES:
            yield name, value


def _object_parts(value: Any) -> list[Any]:
    if issparse(value):
        rows = value.tocsr().sorted_indices()
        return [rows.shape, rows.indptr.astype(np.int64), rows.indices.astype(np.int64), rows.data]
    if hasattr(value, "to_pandas"):
        return ["not pandas", value.to_pandas()]
    if hasattr(value, "iloc") and value.ndim == 2:
        return [value.iloc[:, at] for at in range(value.shape[1])]
    if hasattr(value, "iloc"):
        categories = value.cat.categories.tolist() if hasattr(value, "cat") else None
        return [value.name, str(value.dtype), categories, value.to_numpy()]
    try:
        recipe = value.__reduce_ex__(4)
    except (TypeError, ValueError, RuntimeError):  # A handle to something outside Python.
        return [type(value), getattr(value, "__name__", None)]
    if isinstance(recipe, str):
        return [recipe]
    parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
    return [_without_caches(value, part) if isinstance(part, dict) else part for part in parts]


def _without_caches(owner: Any, state: dict[Any, Any]) -> dict[Any, Any]:
    return {
        name: value
        for name, value in state.items()
        if not isinstance(getattr(type(owner), str(name), None), cached_property)
    }


def _closure(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # An empty one has no contents.
            yield cell.cell_contents


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _unwrapped(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _is_state(value: Any) -> bool:
    """Whether a global or a class's member is one that an answer could depend on."""
    code = (types.FunctionType, type, property, staticmethod, classmethod)
    data = (*_PLAIN, tuple, np.ndarray, np.generic, Tensor, nn.Module)
    return isinstance(value, code + data) or hasattr(value, "get_params")


def _is_library(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] in _LIBRARIES
