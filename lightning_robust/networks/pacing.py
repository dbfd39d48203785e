"""One time budget for many batches, spent so that no search starves a later batch."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.joining import overwritten
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Search


class TimeBudget:
    """Seconds from now, or None for no limit. What a part leaves unused goes to later ones."""

    def __init__(self, seconds: float | None) -> None:
        self._deadline = None if seconds is None else time.monotonic() + seconds

    @property
    def left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    @property
    def is_spent(self) -> bool:
        return self.left == 0

    def part(self, share: float) -> "TimeBudget":
        """A share of what is left."""
        left = self.left
        return TimeBudget(None if left is None else left * share)


def paced(
    ask: Callable[[Tensor, Search], Verdicts],
    count: int,
    search: Search,
    budget: TimeBudget,
    share: float,
) -> Verdicts:
    """One batch's verdicts. A search, which could use any time, gets its share of what is left.

    A network's attack and its bounds end by themselves, so they come first and may take more.

    Args:
        ask: Gives the verdicts on some of the batch's `count` rows.
        search: Its `method` is None for a model that takes no verifier.
    """
    rows, own = torch.arange(count), budget.part(share)
    if budget.left is None or search.method is None:
        return ask(rows, replace(search, deadline=Deadline(own.left)))
    verifier = resolve_verifier(search.method)
    if not (search.prove and verifier.searches):
        return ask(rows, replace(search, deadline=Deadline(budget.left)))
    quick = ask(
        rows, replace(search, method=resolve_verifier(None), deadline=Deadline(budget.left))
    )
    rows = quick.undecided.nonzero()[:, 0]
    if own.is_spent or len(rows) == 0:
        return replace(quick, method=verifier.name)
    return overwritten(quick, rows, ask(rows, replace(search, deadline=Deadline(own.left))))
