"""Sharing the booster's work among the cores. No result depends on how many there are."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.threads import in_parallel

T = TypeVar("T")
R = TypeVar("R")
# Starting a thread costs about as much as reading this many values.
_LEAST_WORK = 400_000


def workers_for(work: float) -> int:
    """How many threads pay for reading this many values. Inside a thread, its share of them."""
    return max(1, min(torch.get_num_threads(), int(work // _LEAST_WORK)))


def each(task: Callable[[T], R], items: Sequence[T], work: float) -> list[R]:
    """The task's result for each item, in order. `work` counts the values that all of them read."""
    workers = min(workers_for(work), len(items))
    if workers <= 1:
        return [task(item) for item in items]
    found = dict(in_parallel(lambda at: task(items[at]), range(len(items)), Deadline(), workers))
    return [found[at] for at in range(len(items))]


def spans(count: int, size: int) -> list[slice]:
    """Consecutive slices of at most this size."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
