"""How many examples are proved: the one figure that a counting certificate needs.

An example that is left out counts as unproved. So the count may stop at any time, and go on later
by any sound method, without harm to the bound.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.progress import progress_bar
from lightning_robust.core.ranks import Ranks
from lightning_robust.networks.pacing import paced
from lightning_robust.networks.verification.verifiers import VERIFIERS
from lightning_robust.results.joining import in_words
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Search

# Gives the verdicts on some rows of one chunk.
Prove = Callable[[Tensor, Search], Verdicts]


@dataclass(frozen=True)
class ProofCount:
    """The number of unproved examples, and the methods that really ran, in words."""

    unproved: int
    method: str


@dataclass(frozen=True, kw_only=True)
class ProofCounter:
    """Counts over a data set that is read in chunks. Each rank takes every so-manyth example.

    Attributes:
        chunks: Reads the data set again: each chunk's places in it, and how to prove its rows.
        count: The number of examples.
        radius: The threat's, to which the journal's proofs must reach.
        offset: Added to the places in the journal, so that two models can share one.
    """

    chunks: Callable[[], Iterator[tuple[Tensor, Prove]]]
    count: int
    radius: float
    search: Search
    ranks: Ranks
    offset: int = 0

    def run(self) -> ProofCount:
        shares = self.ranks.run(self._own_share)
        proved = sum(count for count, _ in shares)
        return ProofCount(self.count - proved, _summary(m for _, used in shares for m in used))

    def _own_share(self) -> tuple[int, set[str]]:
        proved, methods, rounds = self._start()
        for wanted in rounds:
            left = int(wanted.sum())
            if left == 0 or self.search.deadline.expired:
                continue
            with progress_bar("Verifying", left, self.search.progress) as advance:
                for places, prove in self.chunks():
                    rows = wanted[places].nonzero()[:, 0]
                    if len(rows):
                        ask = partial(self._ask, prove, rows, places[rows])
                        share = len(rows) / left
                        verdicts = paced(ask, len(rows), self.search, self.search.deadline, share)
                        proved += int(verdicts.proved.sum())
                        methods.add(verdicts.method)
                        left -= len(rows)
                        advance(len(rows))
                    if left == 0 or self.search.deadline.expired:
                        break
        return proved, methods

    def _start(self) -> tuple[int, set[str], list[Tensor]]:
        """What earlier calls proved and how, and disjoint masks of this rank's other examples.

        Those that have had the least time come first, so that many short calls reach them all.
        """
        untried = np.zeros(self.count, bool)
        untried[self.ranks.rank :: self.ranks.count] = True
        if self.search.journal is None:
            return 0, set(), [torch.from_numpy(untried)]
        places = np.flatnonzero(untried)
        saved = self.search.journal.lookup(places + self.offset)
        # Only the model can settle a proof that has a witness beside it.
        proved = (saved.lower > self.radius) & ~np.isin(saved.positions, saved.witness_positions)
        tried = ~proved & (saved.seconds > 0)
        untried[places[saved.positions[proved | tried]]] = False
        rounds = [untried]
        by_time = saved.positions[tried][np.argsort(saved.seconds[tried], kind="stable")]
        for half in np.array_split(by_time, 2 if self.search.deadline.timed else 1):
            rounds.append(np.zeros(self.count, bool))
            rounds[-1][places[half]] = True
        return int(proved.sum()), set(saved.methods), [torch.from_numpy(mask) for mask in rounds]

    def _ask(
        self, prove: Prove, rows: Tensor, places: Tensor, chosen: Tensor, search: Search
    ) -> Verdicts:
        return prove(rows[chosen], replace(search, positions=places[chosen] + self.offset))


def _summary(methods: Iterable[str]) -> str:
    """Each of a network's verifiers includes those before it, so the tightest stands for all."""
    names = {name for method in methods for name in method.split(" and ")}
    verifiers = [name for name in VERIFIERS if name in names]
    return in_words([*verifiers[-1:], *sorted(names - set(verifiers))])
