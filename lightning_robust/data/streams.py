"""Examples in any form, read chunk by chunk as often as needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from lightning_robust.core.printing import counted
from lightning_robust.data.groups import group_codes, one_row_each
from lightning_robust.data.independence import check_no_repeats
from lightning_robust.data.rows import (
    as_numbers,
    column_names,
    in_chunks,
    indexable,
    rows_in_a_chunk,
    take_columns,
)
from lightning_robust.data.samplers import check_unweighted, served_rows
from lightning_robust.threat.columns import take_rows
from lightning_robust.trainer.batches import Key, select_rows, unpack

# About 50 bytes of each row stay in memory.
MAX_ROWS = 10**8
_NOT_DATA_SETS = (Iterator, Mapping, str, Tensor, np.ndarray)


@dataclass(frozen=True)
class Chunk:
    """Some inputs and labels, the inputs as numbers, and the batch that held them.

    `places` say where each example stands among the `total` of its stream, once that is open.
    """

    x: Any
    y: Any
    values: Tensor
    batch: Any
    places: Tensor | None = None

    def __len__(self) -> int:
        return len(self.values)

    def rows(self, rows: Tensor) -> "Chunk":
        """Some of the examples. `rows` is sorted."""
        if len(rows) == len(self):
            return self
        batch = select_rows(self.batch, rows, len(self))
        places = None if self.places is None else self.places[rows]
        x = take_rows(self.x, rows)
        return Chunk(x, take_rows(self.y, rows), self.values[rows], batch, places)


@dataclass(frozen=True)
class Stream:
    """`count` examples, which each call of `chunks` reads again. Messages call them `name`.

    `total` is how many there were before `groups` kept one of each.
    """

    count: int
    chunks: Callable[[], Iterator[Chunk]]
    name: str
    total: int = 0


def open_stream(
    source: Any,
    keys: tuple[Key, Key],
    groups: Any = None,
    whole_job: bool = False,
    *,
    name: str = "held_out",
    as_sample: bool = True,
) -> Stream:
    """The examples of a Dataset, a loader, a frame or a pair (x, y), in the data set's order.

    Args:
        keys: Where a batch holds its inputs and its labels.
        groups: One id a row. One random row of each group is kept.
        whole_job: A loader under DDP stands for the data of all ranks.
        name: The caller's argument, for messages.
        as_sample: Refuse samplers and views that weight or repeat rows, as a certificate must.
    """
    reader = _Reader(keys, groups, whole_job, name, as_sample)
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if column_names(source) is not None:
        stream = reader.frame(source)
    elif _is_pair(source):
        stream = reader.pair(source[0], source[1])
    elif _is_indexed(dataset) and (dataset is source or source.batch_sampler is not None):
        stream = reader.dataset(source)
    elif isinstance(source, Iterable) and not _is_bare(source):
        stream = reader.iterable(source)
    else:
        raise TypeError(
            f"{name} must be a Dataset, a DataLoader or a pair (x, y), which can be read more "
            f"than once, not a {type(source).__name__}."
        )
    if stream.count == 0:
        raise ValueError(f"{name} is empty.")
    return replace(stream, chunks=partial(reader.placed, stream), total=reader.total)


def changed(name: str) -> ValueError:
    """The error for a stream that does not repeat itself."""
    return ValueError(
        f"{name} changes between reads, so it is not one fixed sample. Remove its random "
        "transforms and, if it has no length, its shuffling."
    )


@dataclass
class _Reader:
    """The arguments of `open_stream`, and a method for each kind of source."""

    keys: tuple[Key, Key]
    groups: Any
    whole_job: bool
    name: str
    as_sample: bool
    total: int = 0
    kept: Tensor | None = None

    def placed(self, stream: Stream) -> Iterator[Chunk]:
        start = 0
        for chunk in stream.chunks():
            places = torch.arange(start, start + len(chunk))
            start += len(chunk)
            if start > stream.count:
                raise changed(self.name)
            yield replace(chunk, places=places if self.kept is None else self.kept[places])

    def frame(self, frame: Any) -> Stream:
        label = self.keys[1]
        if not isinstance(label, str) or label not in frame.columns:
            raise ValueError(
                f"{self.name} is a DataFrame, so target_key= must name its column of labels, but "
                f"is {label!r}. Or pass a pair (x, y)."
            )
        features = [name for name in frame.columns if name != label]
        return self.pair(take_columns(frame, features), frame[label])

    def pair(self, x: Any, y: Any) -> Stream:
        x = indexable(x)
        y = y if isinstance(y, Tensor) else np.asarray(y)
        count = self._checked_size(x.shape[0])
        if count != len(y):
            raise ValueError(f"got {counted(count, 'input')} but {counted(len(y), 'label')}.")
        rows = self._one_row_each(torch.arange(count), count)

        def chunks() -> Iterator[Chunk]:
            for part, inputs in in_chunks(x, rows):
                labels = take_rows(y, part)
                yield Chunk(inputs, labels, as_numbers(inputs), (inputs, labels))

        return Stream(len(rows), chunks, self.name)

    def dataset(self, source: Any) -> Stream:
        own_collate = partial(_collate, name=self.name)
        is_loader = isinstance(source, DataLoader)
        loader = source if is_loader else DataLoader(source, collate_fn=own_collate)
        dataset: Any = loader.dataset
        count = self._checked_size(len(dataset))
        if count == 0:
            return Stream(0, partial(iter, ()), self.name)
        if self.as_sample and isinstance(dataset, Subset | ConcatDataset):
            check_no_repeats(dataset, self.name)
        rows = torch.arange(count)
        if is_loader:
            rows = served_rows(loader, self.whole_job, self.as_sample)
        rows = self._one_row_each(rows, count)

        def chunks() -> Iterator[Chunk]:
            size = rows_in_a_chunk(self._chunk(loader.collate_fn([dataset[0]])).values.numel())
            plain = loader.collate_fn in (own_collate, default_collate)
            if type(dataset) is TensorDataset and plain:
                batches: Iterable = (dataset[part] for part in rows.split(size))
            else:
                batches = DataLoader(
                    dataset,
                    batch_sampler=(part.tolist() for part in rows.split(size)),
                    collate_fn=loader.collate_fn,
                    num_workers=loader.num_workers,
                    worker_init_fn=loader.worker_init_fn,
                )
            return (self._chunk(batch) for batch in batches)

        return Stream(len(rows), chunks, self.name)

    def iterable(self, source: Any) -> Stream:
        """An `IterableDataset` yields examples, and anything else yields batches."""
        if isinstance(source, DataLoader) and self.as_sample:
            check_unweighted(source.sampler)
        elif isinstance(source, IterableDataset):
            collate = partial(_collate, name=self.name)
            first = next(iter(DataLoader(source, collate_fn=collate)), None)
            size = 1 if first is None else rows_in_a_chunk(self._chunk(first).values.numel())
            source = DataLoader(source, batch_size=size, collate_fn=collate)
        count = 0
        for batch in source:
            count = self._checked_size(count + len(self._chunk(batch)))
        kept = torch.zeros(count, dtype=torch.bool)
        kept[self._one_row_each(torch.arange(count), count)] = True

        def chunks() -> Iterator[Chunk]:
            start = 0
            for batch in source:
                chunk = self._chunk(batch)
                rows = kept[start : start + len(chunk)]
                start += len(chunk)
                if len(rows) < len(chunk):
                    raise changed(self.name)
                if rows.any():
                    yield chunk.rows(rows.nonzero()[:, 0])

        return Stream(int(kept.sum()), chunks, self.name)

    def _one_row_each(self, rows: Tensor, count: int) -> Tensor:
        """`rows` is sorted."""
        self.total = len(rows)
        if self.groups is None:
            return rows
        chosen = one_row_each(group_codes(self.groups, count)[rows], len(rows))
        self.kept = torch.arange(len(rows))[chosen].sort().values
        return rows[self.kept]

    def _chunk(self, batch: Any) -> Chunk:
        x, y = unpack(batch, *self.keys, text_labels=True)
        return Chunk(x.detach(), y, x.detach(), batch)

    def _checked_size(self, count: int) -> int:
        if count > MAX_ROWS:
            raise ValueError(
                f"{self.name} has more examples than the limit of {MAX_ROWS:,}. A random Subset "
                "of that size gives all but the same figures."
            )
        return count


def _is_pair(source: Any) -> bool:
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    # A list of two examples is a Dataset.
    return hasattr(source[0], "shape") or (isinstance(source, tuple) and type(source[0]) is list)


def _is_bare(source: Any) -> bool:
    """Whether it is inputs without labels, or can be read only once."""
    return isinstance(source, _NOT_DATA_SETS) or sparse.issparse(source)


def _is_indexed(dataset: Any) -> bool:
    indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return indexed and not isinstance(dataset, IterableDataset) and not _is_bare(dataset)


def _collate(examples: list[Any], name: str) -> Any:
    """Torch's own, but a list of numbers stays one input, and a failure names its cause."""
    try:
        if type(examples[0]) in (tuple, list) and _is_numbers(examples[0][0]):
            examples = [(torch.as_tensor(x), *rest) for x, *rest in examples]
        return default_collate(examples)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"the examples of {name} must be tensors and labels of one shape each: {error}"
        ) from error


def _is_numbers(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, list) and all(map(_is_numbers, value)))
