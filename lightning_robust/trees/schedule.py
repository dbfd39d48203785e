"""Searching many rows on all cores, within a fixed effort or a time."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import TypeVar

import torch

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.threads import in_parallel

S = TypeVar("S")

FIRST_WORK = 2e6  # for each row in the first round against a clock: about 10 ms
GROWTH = 6
MAX_WORK = 1e15
MAX_GROUP = 16  # rows in one task, so that the pool's own cost is small beside easy rows


def search_rows(
    searches: Iterable[S],
    count: int,
    step: Callable[[S, float], bool],
    work: float,
    deadline: Deadline,
) -> Generator[tuple[S, bool], None, None]:
    """Yield each of `count` searches whenever it has had a `step`, and whether it is done.

    Without a time each gets `work` once. With one, rounds of growing work let easy rows go first.
    """

    def advance(work: float, group: list[S]) -> list[tuple[S, bool]]:
        return [(search, step(search, work)) for search in group if not deadline.expired]

    work = FIRST_WORK if deadline.timed else work
    while count and work < MAX_WORK and not deadline.expired:
        unfinished = []
        size = min(MAX_GROUP, 1 + count // (32 * torch.get_num_threads()))
        tasks = in_parallel(partial(advance, work), _groups(searches, size), deadline)
        with closing(tasks):  # type: ignore[type-var]
            for _, results in tasks:
                unfinished += [search for search, done in results if not done]
                yield from results
        searches = unfinished
        count = len(unfinished) if deadline.timed else 0
        work *= GROWTH


def _groups(searches: Iterable[S], size: int) -> Iterator[list[S]]:
    waiting = iter(searches)
    while group := list(itertools.islice(waiting, size)):
        yield group
