"""Held-out examples in any form, read chunk by chunk as often as needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from lightning_robust.data.groups import group_codes, one_row_each
from lightning_robust.data.independence import check_no_repeats
from lightning_robust.data.samplers import check_unweighted, served_rows
from lightning_robust.threat import Threat
from lightning_robust.threat.columns import Columns, as_table, is_frame
from lightning_robust.trainer.batches import Key, select_rows, unpack

_CHUNK_ROWS, _CHUNK_VALUES = 2048, 2**22
NAME = "held_out"
# About 50 bytes of each row stay in memory.
MAX_ROWS = 10**8
_NOT_DATA_SETS = (Iterator, Mapping, str, Tensor, np.ndarray)


@dataclass(frozen=True)
class Chunk:
    """Some inputs and labels, the inputs as numbers, and the batch that held them."""

    x: Any
    y: Any
    values: Tensor
    batch: Any

    def __len__(self) -> int:
        return len(self.values)

    def rows(self, rows: Tensor) -> "Chunk":
        """Some of the examples. `rows` is sorted."""
        if len(rows) == len(self):
            return self
        batch = select_rows(self.batch, rows, len(self))
        return Chunk(_take(self.x, rows), _take(self.y, rows), self.values[rows], batch)


@dataclass(frozen=True)
class Stream:
    """`count` examples, which each call of `chunks` reads again."""

    count: int
    chunks: Callable[[], Iterator[Chunk]]


def open_stream(source: Any, keys: tuple[Key, Key], groups: Any, whole_job: bool) -> Stream:
    """A Dataset, a loader, a DataFrame or a pair (x, y). With `groups`, one random row of each.

    `whole_job` says that a loader under DDP stands for the data of all ranks.
    """
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if is_frame(source):
        stream = _of_pair(*_split_frame(source, keys[1]), groups)
    elif _is_pair(source):
        stream = _of_pair(source[0], source[1], groups)
    elif _is_indexed(dataset) and (dataset is source or source.batch_sampler is not None):
        stream = _of_dataset(source, keys, groups, whole_job)
    elif isinstance(source, Iterable) and not isinstance(source, _NOT_DATA_SETS):
        stream = _of_iterable(source, keys, groups)
    else:
        raise TypeError(
            f"{NAME} must be a Dataset, a DataLoader or a pair (x, y), which can be read more "
            f"than once, not a {type(source).__name__}."
        )
    if stream.count == 0:
        raise ValueError(f"{NAME} is empty.")
    return stream


def changed() -> ValueError:
    """The error for a stream that does not repeat itself."""
    return ValueError(
        f"{NAME} changes between reads, so it is not one fixed sample. Remove its random "
        "transforms and, if it has no length, its shuffling."
    )


def _split_frame(frame: Any, label: Key) -> tuple[Any, Any]:
    if not isinstance(label, str) or label not in frame.columns:
        raise ValueError(
            f"{NAME} is a DataFrame, so target_key= must name its column of labels, but is "
            f"{label!r}. Or pass a pair (x, y)."
        )
    return frame.drop(columns=label), frame[label]


def _is_pair(source: Any) -> bool:
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    # A list of two examples is a Dataset.
    return hasattr(source[0], "shape") or (isinstance(source, tuple) and type(source[0]) is list)


def _is_indexed(dataset: Any) -> bool:
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return indexed and not isinstance(dataset, (IterableDataset, *_NOT_DATA_SETS))


def _of_pair(x: Any, y: Any, groups: Any) -> Stream:
    x = x if hasattr(x, "shape") else np.asarray(x)
    y = y if isinstance(y, Tensor) else np.asarray(y)
    if len(x) != len(y):
        raise ValueError(f"there are {len(x)} inputs but {len(y)} labels.")
    rows = _one_row_each(torch.arange(_check_size(len(x))), groups, len(x))
    numeric = isinstance(x, Tensor) or (not is_frame(x) and x.dtype.kind in "fiub")
    encode = None if numeric else Columns(as_table(x), Threat("linf", 0)).encode

    def chunks() -> Iterator[Chunk]:
        for part in rows.split(_chunk_rows(int(np.prod(x.shape[1:])))):
            inputs, labels = _take(x, part), _take(y, part)
            values = torch.as_tensor(inputs if encode is None else encode(inputs))
            yield Chunk(inputs, labels, values, (inputs, labels))

    return Stream(len(rows), chunks)


def _of_dataset(source: Any, keys: tuple[Key, Key], groups: Any, whole_job: bool) -> Stream:
    loader = source if isinstance(source, DataLoader) else DataLoader(source, collate_fn=_collate)
    dataset: Any = loader.dataset
    if _check_size(len(dataset)) == 0:
        return Stream(0, partial(iter, ()))
    if isinstance(dataset, Subset | ConcatDataset):
        check_no_repeats(dataset, NAME)
    rows = served_rows(loader, whole_job) if loader is source else torch.arange(len(dataset))
    rows = _one_row_each(rows, groups, len(dataset))

    def chunks() -> Iterator[Chunk]:
        size = _chunk_rows(_chunk(loader.collate_fn([dataset[0]]), keys).values.numel())
        if type(dataset) is TensorDataset and loader.collate_fn in (_collate, default_collate):
            batches: Iterable = (dataset[part] for part in rows.split(size))
        else:
            batches = DataLoader(
                dataset,
                batch_sampler=(part.tolist() for part in rows.split(size)),
                collate_fn=loader.collate_fn,
                num_workers=loader.num_workers,
                worker_init_fn=loader.worker_init_fn,
            )
        return (_chunk(batch, keys) for batch in batches)

    return Stream(len(rows), chunks)


def _of_iterable(source: Any, keys: tuple[Key, Key], groups: Any) -> Stream:
    """An `IterableDataset` yields examples, and anything else yields batches."""
    if isinstance(source, DataLoader):
        check_unweighted(source.sampler)
    elif isinstance(source, IterableDataset):
        first = next(iter(DataLoader(source, collate_fn=_collate)), None)
        size = 1 if first is None else _chunk_rows(_chunk(first, keys).values.numel())
        source = DataLoader(source, batch_size=size, collate_fn=_collate)
    count = 0
    for batch in source:
        count = _check_size(count + len(_chunk(batch, keys)))
    kept = torch.zeros(count, dtype=torch.bool)
    kept[_one_row_each(torch.arange(count), groups, count)] = True

    def chunks() -> Iterator[Chunk]:
        start = 0
        for batch in source:
            chunk = _chunk(batch, keys)
            start, rows = start + len(chunk), kept[start : start + len(chunk)]
            if len(rows) < len(chunk):
                raise changed()
            if rows.any():
                yield chunk.rows(rows.nonzero()[:, 0])

    return Stream(int(kept.sum()), chunks)


def _one_row_each(rows: Tensor, groups: Any, count: int) -> Tensor:
    if groups is None:
        return rows
    return rows[one_row_each(group_codes(groups, count)[rows], len(rows))].sort().values


def _chunk(batch: Any, keys: tuple[Key, Key]) -> Chunk:
    x, y = unpack(batch, *keys, text_labels=True)
    return Chunk(x.detach(), y, x.detach(), batch)


def _check_size(count: int) -> int:
    if count > MAX_ROWS:
        raise ValueError(
            f"{NAME} has more examples than the limit of {MAX_ROWS:,}. A random Subset of that "
            "size gives all but the same bound."
        )
    return count


def _collate(examples: list[Any]) -> Any:
    """Torch's own, but a list of numbers stays one input, and a failure names its cause."""
    try:
        if type(examples[0]) in (tuple, list) and _is_numbers(examples[0][0]):
            examples = [(torch.as_tensor(x), *rest) for x, *rest in examples]
        return default_collate(examples)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"the examples of {NAME} must be tensors and labels of one shape each: {error}"
        ) from error


def _is_numbers(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, list) and all(map(_is_numbers, value)))


def _chunk_rows(values_in_a_row: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // max(1, values_in_a_row)))


def _take(values: Any, rows: Tensor) -> Any:
    if isinstance(values, Tensor):
        return values.detach()[rows.to(values.device)]
    return getattr(values, "iloc", values)[rows.numpy()]
