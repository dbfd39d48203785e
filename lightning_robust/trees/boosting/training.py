"""A whole fit: its settings for a table's size, and how many rounds held-back rows support."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_robust.core.progress import progress_bar
from lightning_robust.trees.boosting.bins import MAX_CUTS
from lightning_robust.trees.boosting.forest import Forest
from lightning_robust.trees.boosting.growth import Growth
from lightning_robust.trees.boosting.parallel import each
from lightning_robust.trees.boosting.polish import batches, polished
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
    sampled = max(1, min(columns, 256, max(8, columns // 2)))
    penalty = min(math.sqrt(rows) / 5, 50.0)
    if columns <= _WIDE:
        return Growth(
            depth=depth or 6,
            rate=rate,
            columns=sampled,
            penalty=penalty,
            spared=0.0,
            least_gain=min(rows / 200, 0.5),
        )
    return Growth(
        depth=depth or 20,
        rate=rate,
        columns=sampled,
        penalty=2 * penalty,
        spared=0.1,
        least_gain=penalty / 100,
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


@dataclass(frozen=True)
class _Judge:
    """How outcomes on some examples compare.

    Attributes:
        weights: They add up to 1.
        constant: Whether the constant classifier is right on each.
    """

    weights: np.ndarray
    constant: np.ndarray

    @classmethod
    def of(cls, examples: Examples, rows: np.ndarray) -> "_Judge":
        weights = examples.weights[rows].astype(np.float64)
        likeliest = examples.shares(examples.weights).argmax()
        return cls(weights / weights.sum(), examples.labels[rows] == likeliest)

    def share(self, outcome: Outcome) -> float:
        return float(np.sum(self.weights * outcome.proved))

    def cost(self, outcome: Outcome) -> float:
        return _LOSS_WEIGHT * float(np.sum(self.weights * outcome.losses)) - self.share(outcome)

    def beats_constant(self, outcome: Outcome, clearly: bool) -> bool:
        """`clearly` asks for more than a standard error."""
        gains = self.weights * (outcome.proved.astype(float) - self.constant)
        return bool(gains.sum() > clearly * math.sqrt(np.square(gains).sum()))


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
        """Without a validation, every round is fitted and kept, and the leaves are polished."""
        if validation is None:
            return Fit(self._on_all_rows(self.rounds, polish=True), self.rounds, np.empty(0))
        everything = np.ones(len(self.examples.labels), bool)
        boosters = [self._booster(~mask) for mask in validation.held_back]
        boosters = boosters or [self._booster(everything)]
        judged = [np.flatnonzero(mask) for mask in validation.held_back or [everything]]
        judge = _Judge.of(self.examples, np.concatenate(judged))

        rounds, best, shares = self._best_round(boosters, judged, judge)
        forests = [self._forest(booster, rounds, polish=True) for booster in boosters]
        outcome = _joined(map(Booster.outcome_of, boosters, forests, judged))
        polish = judge.cost(outcome) < judge.cost(best)
        if not judge.beats_constant(outcome if polish else best, bool(validation.held_back)):
            rounds = 0

        if validation.refit:
            forest = self._on_all_rows(rounds, polish)
        elif polish and rounds:
            forest = forests[0]
        else:
            forest = self._forest(boosters[0], rounds, polish=False)
        return Fit(forest, rounds, np.array(shares if validation.held_back else []))

    def _best_round(
        self, boosters: list[Booster], judged: list[np.ndarray], judge: _Judge
    ) -> tuple[int, Outcome, list[float]]:
        """The round that does best on the judged rows, its outcome, and each round's share."""
        work = len(boosters) * len(self.examples.labels) * self.growth.columns
        best = _joined(map(Booster.outcome, boosters, judged))
        best_round = 0
        shares = [judge.share(best)]
        least_progress = _LEAST_PROGRESS * min(1.0, 10 * (1 - shares[0]))
        for done in self._counted("Boosting", self.rounds):
            each(Booster.add_round, boosters, work)
            outcome = _joined(map(Booster.outcome, boosters, judged))
            shares.append(judge.share(outcome))
            if judge.cost(outcome) < judge.cost(best) - least_progress:
                best = outcome
                best_round = done
            if done - best_round >= _PATIENCE:
                break
        return best_round, best, shares

    def _booster(self, learns: np.ndarray) -> Booster:
        return Booster(self.examples, learns, self.growth, self.generator)

    def _on_all_rows(self, rounds: int, polish: bool) -> Forest:
        booster = self._booster(np.ones(len(self.examples.labels), bool))
        for _ in self._counted("Boosting on all rows", rounds):
            booster.add_round()
        return self._forest(booster, rounds, polish)

    def _counted(self, task: str, rounds: int) -> Iterator[int]:
        with progress_bar(task, rounds, self.progress, unit="round") as advance:
            for done in range(1, rounds + 1):
                yield done
                advance(1)

    def _forest(self, booster: Booster, rounds: int, polish: bool) -> Forest:
        """The booster's first rounds."""
        forest = Forest.of(self.cuts, booster.base, booster.trees[: rounds * len(booster.scored)])
        if not polish or (forest.nodes.left < 0).all():
            return forest
        steps = batches(booster.loss.weights, self.generator)
        with progress_bar("Polishing leaves", len(steps), self.progress, unit="batch") as advance:
            return polished(forest, self.examples.regions.by_column, booster.loss, steps, advance)


def _joined(outcomes: Iterable[Outcome]) -> Outcome:
    return Outcome(*map(np.concatenate, zip(*outcomes, strict=True)))
