"""Reading and replacing the inputs of a user's batch, whatever holds them."""

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_robust.core.printing import counted
from lightning_robust.networks.calling.target import BatchNet

Forward = Callable[[Any, Tensor, Any], Any]
# An index, a key or an attribute's name, or a path of these into a nested batch.
Key = int | str | Sequence[int | str]

# With the default keys 0 and 1, the entries of a dict are found by these names.
_INPUTS = re.compile("x|inputs?|images?|features?|data|pixel_values", re.IGNORECASE)
_LABELS = re.compile("y|labels?|targets?", re.IGNORECASE)
_SAY_WHERE = "Say where the inputs and labels are with input_key= and target_key="


def entry(batch: Any, key: Key) -> Any:
    """One entry of the batch, of any type."""
    for step in _path(batch, key):
        batch = _child(batch, step)
    return batch


def unpack(
    batch: Any, input_key: Key = 0, target_key: Key = 1, *, text_labels: bool = False
) -> tuple[Tensor, Any]:
    """The inputs and the labels, as tensors. With `text_labels`, names of classes are an array."""
    x = _tensor(batch, input_key, "input_key")
    y = entry(batch, target_key)
    is_text = isinstance(y, list | tuple | np.ndarray) and len(y) and isinstance(y[0], str)
    y = np.asarray(y) if text_labels and is_text else _tensor(batch, target_key, "target_key")
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
        raise ValueError(
            f"the batch's inputs have shape {tuple(x.shape)} and its labels {tuple(y.shape)}, but "
            "both need one row per example. Check input_key= and target_key=."
        )
    return x, y


def with_entry(batch: Any, key: Key, value: Tensor) -> Any:
    """A batch of the same type with one entry replaced. The original may be the user's data."""
    step, *rest = _path(batch, key)
    return _with_child(batch, step, with_entry(_child(batch, step), rest, value) if rest else value)


def _with_child(batch: Any, key: int | str, value: Any) -> Any:
    if isinstance(batch, tuple):
        fields = getattr(batch, "_fields", None)
        items = list(batch)
        items[fields.index(key) if fields and isinstance(key, str) else int(key)] = value
        return type(batch)(*items) if fields else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return dataclasses.replace(batch, **{str(key): value})
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return type(batch)({**batch, key: value})  # type: ignore[call-arg]
    other = copy.copy(batch)
    if isinstance(key, str) and not isinstance(batch, Mapping):
        setattr(other, key, value)
    else:
        other[key] = value
    return other


def select_rows(batch: Any, rows: Tensor, size: int) -> Any:
    """The batch with these rows of each tensor, and each list of names, that has `size` rows."""

    def is_names(value: Any) -> bool:
        return len(value) == size and all(isinstance(item, str | int | float) for item in value)

    def select(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[rows.to(value.device)] if value.shape[:1] == (size,) else value
        if isinstance(value, np.ndarray):
            return value[rows.cpu().numpy()] if value.shape[:1] == (size,) else value
        if is_names(value):
            return [value[row] for row in rows.tolist()]
        items = [select_rows(item, rows, size) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

    return apply_to_collection(batch, (Tensor, np.ndarray, list, tuple), select, allow_frozen=True)


def on_batch(
    forward: Forward, module: Any, batch: Any, size: int, withhold: Key | None = None
) -> BatchNet:
    """A user's `forward(module, x, batch)`, always given the batch's rows that x stands for.

    `withhold` is the key of the inputs, where a proof is wanted. A function that read them from
    the batch would be constant on the region, and so be proved wherever it is right.
    """

    def call(x: Tensor, rows: Tensor | None) -> Any:
        part = batch if rows is None else select_rows(batch, rows, size)
        if withhold is not None:
            part = with_entry(part, withhold, _Withheld(entry(part, withhold)))  # type: ignore[arg-type]
        return forward(module, x, part)

    return BatchNet(call)


class _Withheld:
    """Stands for the clean inputs, and shows only their shape and type."""

    def __init__(self, inputs: Any) -> None:
        self.shape = inputs.shape
        self.dtype = inputs.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @classmethod
    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "for a proof, forward= must take the inputs from x, not the batch. It may read the "
            "batch's other entries, which the attacker cannot change."
        )

    __torch_function__ = __getattr__ = __getitem__ = __neg__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse


def _path(batch: Any, key: Key) -> list[int | str]:
    if not isinstance(key, int | str):
        return list(key)
    if isinstance(batch, Mapping) and key in (0, 1) and key not in batch:
        labels = [name for name in batch if _LABELS.fullmatch(str(name))]
        inputs = [name for name in batch if name not in labels]
        if len(inputs) > 1:
            inputs = [name for name in inputs if _INPUTS.fullmatch(str(name))]
        found = labels if key == 1 else inputs
        if len(found) != 1:
            raise ValueError(
                f"the batch has the keys {list(batch)}, and exactly one must match "
                f"{(_LABELS if key == 1 else _INPUTS).pattern}. {_SAY_WHERE}, or let the dataset "
                "return (x, y)."
            )
        return found
    return [key]


def _child(batch: Any, key: int | str) -> Any:
    if hasattr(batch, "ndim"):
        raise ValueError(
            "the batch is a single tensor, so input_key= and target_key= cannot pick inputs and "
            "labels from it. Each batch must be (inputs, labels) or a dict."
        )
    try:
        by_name = isinstance(key, str) and not isinstance(batch, Mapping)
        return getattr(batch, str(key)) if by_name else batch[key]
    except (LookupError, TypeError, AttributeError) as error:
        kind = type(batch).__name__
        if isinstance(batch, Mapping):
            kind += f" with the keys {list(batch)}"
        elif isinstance(batch, list | tuple):
            kind += f" of {counted(len(batch), 'entry', 'entries')}"
        raise ValueError(
            f"the batch, a {kind}, has no entry {key!r}, but must hold (inputs, labels). "
            f"{_SAY_WHERE}."
        ) from error


def _tensor(batch: Any, key: Key, argument: str) -> Tensor:
    value = entry(batch, key)
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return torch.tensor(np.ascontiguousarray(value))
    if isinstance(value, list | tuple) and value and all(isinstance(v, Real) for v in value):
        return torch.tensor(value)
    hint = ""
    if isinstance(value, Mapping | list | tuple) and value:
        inner = next(iter(value)) if isinstance(value, Mapping) else 0
        hint = f" Reach into it with a path, such as {argument}={(*_path(batch, key), inner)}."
    raise ValueError(
        f"{argument}={key!r} picks a {type(value).__name__} from the batch, not a tensor.{hint}"
    )
