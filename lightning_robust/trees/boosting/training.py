"""A whole fit: its settings for a table's size, and how many rounds held-back rows support."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from lightning_robust.core.progress import progress_bar
from lightning_robust.trees.boosting.bins import MAX_CUTS
from lightning_robust.trees.boosting.forest import Forest
from lightning_robust.trees.boosting.growth import Growth
from lightning_robust.trees.boosting.parallel import each
from lightning_robust.trees.boosting.rounds import Booster, Examples, Outcome

FEW_ROWS = 50  # Below this none is held back,
_SOME_ROWS = 5_000  # below this each is held back in turn,
_MANY_ROWS = 50_000  # and below this the trees are fitted again with the held-back rows.
_MOST_HELD_BACK = 20_000
_FOLDS = 5
_WIDE = 128  # columns
_PATIENCE = 30  # rounds
_LEAST_PROGRESS = 1e-4
# The loss steadies the choice of a round, and still falls while no row changes sides.
_LOSS_WEIGHT = 0.25


def cuts_for(rows: int, columns: int) -> int:
    """How many thresholds a column of numbers gets. Among many columns, each needs fewer."""
    return int(np.clip(min(4 * math.sqrt(rows), 8192 / columns), 16, MAX_CUTS))


def growth_for(rows: int, columns: int, rate: float, depth: int | None) -> Growth:
    """Where each of many columns says little, as in images, robust trees need long branches."""
    if depth is None:
        depth = 20 if columns > _WIDE else 6
    return Growth(
        depth=depth,
        rate=rate,
        columns=max(1, min(columns, 256, max(8, columns // 2))),
        penalty=min(math.sqrt(rows) / 5, 50.0),
        least_gain=min(rows / 200, 0.5),
    )


def shuffled_by_class(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The rows of class 0 in a random order, then those of class 1, and so on."""
    shuffled = generator.permutation(len(labels))
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


@dataclass(frozen=True)
class Validation:
    """Which rows choose the number of rounds.

    Attributes:
        held_back: A mask for each trial fit. With none, the training rows themselves choose.
        refit: Whether to fit that many rounds again on all rows.
    """

    held_back: Sequence[np.ndarray]
    refit: bool

    @classmethod
    def of(cls, labels: np.ndarray, generator: np.random.Generator) -> "Validation":
        """Random rows, with each class in its proportion."""
        count = len(labels)
        if count < FEW_ROWS:
            return cls([], refit=False)
        turn = np.empty(count, np.int64)
        turn[shuffled_by_class(labels, generator)] = np.arange(count)
        if count < _SOME_ROWS:
            return cls([turn % _FOLDS == fold for fold in range(_FOLDS)], refit=True)
        every = max(10, count // _MOST_HELD_BACK)
        return cls([turn % every == every - 1], refit=count < _MANY_ROWS)


@dataclass(frozen=True)
class Fit:
    """The trees, and the weighted share of held-back examples proved after 0, 1, ... rounds."""

    forest: Forest
    rounds: int
    held_back_shares: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Training:
    """One fit.

    Attributes:
        rounds: The most rounds.
        progress: Whether to show a bar.
    """

    examples: Examples
    cuts: np.ndarray
    growth: Growth
    rounds: int
    generator: np.random.Generator
    progress: bool

    def run(self, validation: Validation | None) -> Fit:
        """Without a validation, every round is fitted and kept."""
        if validation is None:
            return self._fit(self._on_all_rows(self.rounds), self.rounds, [])
        everything = np.ones(len(self.examples.labels), bool)
        boosters = [self._booster(~mask) for mask in validation.held_back]
        boosters = boosters or [self._booster(everything)]
        judged = [np.flatnonzero(mask) for mask in validation.held_back or [everything]]
        rounds, shares = self._best_round(boosters, judged, needs_proof=bool(validation.held_back))
        booster = self._on_all_rows(rounds) if validation.refit else boosters[0]
        return self._fit(booster, rounds, shares if validation.held_back else [])

    def _best_round(
        self, boosters: list[Booster], judged: list[np.ndarray], needs_proof: bool
    ) -> tuple[int, list[float]]:
        """The round that does best on the judged rows, or 0 unless it beats the constant there.

        Args:
            needs_proof: Whether it must win by more than a standard error.
        """
        rows = np.concatenate(judged)
        weights = self.examples.weights[rows].astype(np.float64)
        weights /= weights.sum()
        work = len(boosters) * len(self.examples.labels) * self.growth.columns
        best = _joined(boosters, judged)
        best_round = 0
        lowest = math.inf
        shares = []
        for done in chain([0], self._counted("Boosting", self.rounds)):
            if done:
                each(Booster.add_round, boosters, work)
            outcome = _joined(boosters, judged)
            shares.append(float(np.sum(weights * outcome.proved)))
            criterion = _LOSS_WEIGHT * np.sum(weights * outcome.losses) - shares[-1]
            if criterion < lowest - _LEAST_PROGRESS * min(1.0, 10 * (1 - shares[0])):
                best = outcome
                best_round = done
                lowest = criterion
            if done - best_round >= _PATIENCE:
                break

        likeliest = self.examples.shares(self.examples.weights).argmax()
        gains = weights * (best.proved.astype(float) - (self.examples.labels[rows] == likeliest))
        chance = math.sqrt(np.square(gains).sum()) if needs_proof else 0.0
        return (best_round if gains.sum() > chance else 0), shares

    def _booster(self, learns: np.ndarray) -> Booster:
        return Booster(self.examples, learns, self.growth, self.generator)

    def _on_all_rows(self, rounds: int) -> Booster:
        booster = self._booster(np.ones(len(self.examples.labels), bool))
        for _ in self._counted("Boosting on all rows", rounds):
            booster.add_round()
        return booster

    def _counted(self, task: str, rounds: int) -> Iterator[int]:
        with progress_bar(task, rounds, self.progress, unit="round") as advance:
            for done in range(1, rounds + 1):
                yield done
                advance(1)

    def _fit(self, booster: Booster, rounds: int, shares: list[float]) -> Fit:
        trees = booster.trees[: rounds * len(booster.scored)]
        return Fit(Forest.of(self.cuts, booster.base, trees), rounds, np.array(shares))


def _joined(boosters: list[Booster], judged: list[np.ndarray]) -> Outcome:
    outcomes = [booster.outcome(rows) for booster, rows in zip(boosters, judged, strict=True)]
    return Outcome(*map(np.concatenate, zip(*outcomes, strict=True)))
