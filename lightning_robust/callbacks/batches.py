"""Reading and replacing the inputs of a user's batch, whatever holds them."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

Key = int | str


def unpack(batch: Any, input_key: Key, target_key: Key) -> tuple[Tensor, Tensor]:
    """The inputs and the labels."""
    x, y = _entry(batch, input_key, "input_key"), _entry(batch, target_key, "target_key")
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
        raise ValueError(
            f"the batch's inputs have shape {tuple(x.shape)} and its labels {tuple(y.shape)}, but "
            "both need one row per example. Check input_key= and target_key=."
        )
    return x, y


def with_entry(batch: Any, key: Key, value: Tensor) -> Any:
    """A batch of the same type with one entry replaced. The original may be the user's data."""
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
    other[key] = value
    return other


def select_rows(batch: Any, rows: Tensor, size: int) -> Any:
    """The batch with these rows of each tensor, and each list of names, that has `size` rows."""

    def is_names(value: Any) -> bool:
        return len(value) == size and all(isinstance(item, str | int | float) for item in value)

    def select(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[rows.to(value.device)] if value.shape[:1] == (size,) else value
        if is_names(value):
            return [value[row] for row in rows.tolist()]
        items = [select_rows(item, rows, size) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

    return apply_to_collection(batch, (torch.Tensor, list, tuple), select, allow_frozen=True)


def _entry(batch: Any, key: Key, argument: str) -> Tensor:
    if isinstance(batch, Tensor):
        raise ValueError(
            "the batch is a single tensor, so input_key= and target_key= cannot pick inputs and "
            "labels from it. Let the dataset return (x, y), or a dict."
        )
    try:
        by_name = isinstance(key, str) and not isinstance(batch, Mapping)
        value = getattr(batch, str(key)) if by_name else batch[key]
    except (LookupError, TypeError, AttributeError) as error:
        kind = type(batch).__name__
        if isinstance(batch, Mapping):
            kind += f" with the keys {list(batch)}"
        elif isinstance(batch, list | tuple):
            kind += f" of {len(batch)} entries"
        raise ValueError(
            f"the batch, a {kind}, has no entry {key!r}. "
            "Say where the inputs and labels are with input_key= and target_key=."
        ) from error
    if not isinstance(value, Tensor):
        raise ValueError(
            f"{argument}={key!r} picks a {type(value).__name__} from the batch, not a tensor."
        )
    return value
