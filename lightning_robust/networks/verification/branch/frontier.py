"""The subproblems that are still open."""

from typing import NamedTuple

import torch
from torch import Tensor

_BYTES = 2**26


class Subproblems(NamedTuple):
    """One row for each.

    Attributes:
        goal: The column of the goals that it bounds.
        bound: What is proved of that goal, on the inputs where the neurons have these signs.
        signs: For each neuron 1 if it is taken to be active, -1 if inactive, and otherwise 0.
        parameters: Where its children's ascent starts.
        choice: The neuron to split next, or -1 if all are split.
        depth: The number of splits.
        stalls: How many splits in a row have barely raised its bound.
    """

    goal: Tensor
    bound: Tensor
    signs: Tensor
    parameters: Tensor
    choice: Tensor
    depth: Tensor
    stalls: Tensor

    def pick(self, rows: Tensor) -> "Subproblems":
        return Subproblems(*(part[rows] for part in self))

    @property
    def size(self) -> int:
        return len(self.goal)


class Frontier:
    """Slots that are filled and emptied in place. An empty one has an infinite bound."""

    def __init__(self, like: Subproblems) -> None:
        self.slots = Subproblems(*(part[:0] for part in like))

    def __len__(self) -> int:
        return int((self.slots.bound < torch.inf).sum())

    @property
    def crowded(self) -> bool:
        return len(self) * (5 * self.slots.signs.shape[1] + 40) > _BYTES

    def add(self, new: Subproblems) -> None:
        if (missing := len(self) + new.size - self.slots.size) > 0:
            held, more = self.slots.size, max(missing, self.slots.size // 2)
            parts = (torch.cat([p, p.new_zeros(more, *p.shape[1:])]) for p in self.slots)
            self.slots = Subproblems(*parts)
            self.slots.bound[held:] = torch.inf
        empty = (self.slots.bound == torch.inf).nonzero()[: new.size, 0]
        for part, values in zip(self.slots, new, strict=True):
            part[empty] = values

    def take(self, places: Tensor) -> Subproblems:
        taken = self.slots.pick(places)
        self.slots.bound[places] = torch.inf
        return taken

    def first(self, count: int, key: Tensor) -> Tensor:
        """The places of up to `count` subproblems with the least finite keys."""
        key = key.to(self.slots.bound).masked_fill(self.slots.bound == torch.inf, torch.inf)
        keys, places = key.topk(min(count, len(key)), largest=False)
        return places[keys < torch.inf]
