"""The subproblems that are still open, as named tuples of tensors with one row for each."""

from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

# Beyond this a search goes deep first, which proves the same leaves and holds few at a time.
CROWDED_BYTES = 2**26


class Subproblems(Protocol):
    @property
    def bound(self) -> Tensor: ...

    @property
    def depth(self) -> Tensor: ...

    def __iter__(self) -> Iterator[Tensor]: ...


S = TypeVar("S", bound=Subproblems)


def pick(subproblems: S, rows: Tensor) -> S:
    """By a mask or by indices."""
    if rows.dtype == torch.bool:
        rows = rows.nonzero()[:, 0]
    return type(subproblems)(*(part.index_select(0, rows) for part in subproblems))


def twice(subproblems: S) -> S:
    return type(subproblems)(*(torch.cat([part, part]) for part in subproblems))


class Frontier(Generic[S]):
    """Slots that are filled and emptied in place. An empty one has an infinite bound."""

    def __init__(self, like: S) -> None:
        self.slots = type(like)(*(part[:0] for part in like))
        self._count = 0
        self._bytes_each = sum(part.shape[1:].numel() * part.element_size() for part in like)

    def __len__(self) -> int:
        return self._count

    @property
    def bytes(self) -> int:
        return len(self.slots.bound) * self._bytes_each

    @property
    def crowded(self) -> bool:
        return self._count * self._bytes_each > CROWDED_BYTES

    def add(self, new: S) -> None:
        self._count += len(new.bound)
        held = len(self.slots.bound)
        if self._count > held:
            more = max(self._count - held, held // 4)
            parts = (torch.cat([p, p.new_zeros(more, *p.shape[1:])]) for p in self.slots)
            self.slots = type(new)(*parts)
            self.slots.bound[held:] = torch.inf
        empty = (self.slots.bound == torch.inf).nonzero()[: len(new.bound), 0]
        for part, values in zip(self.slots, new, strict=True):
            part.index_copy_(0, empty, values)

    def take(self, places: Tensor) -> S:
        taken = pick(self.slots, places)
        self.slots.bound[places] = torch.inf
        self._count -= len(places)
        return taken

    def first(self, count: int, key: Tensor) -> Tensor:
        """The places of up to `count` subproblems with the least keys. Infinity leaves one out."""
        key = key.double().masked_fill(self.slots.bound == torch.inf, torch.inf)
        keys, places = key.topk(min(count, len(key)), largest=False)
        return places[keys < torch.inf]

    def worst(self, count: int, estimates: Tensor) -> Tensor:
        """The places of those to split next. The worst ones lead to counterexamples."""
        return self.first(count, -self.slots.depth if self.crowded else estimates)
