"""Rounds of boosting on each row's proved margin."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightning_robust.trees.boosting.bins import Regions
from lightning_robust.trees.boosting.forest import Forest, margins
from lightning_robust.trees.boosting.growth import Growth, grow
from lightning_robust.trees.boosting.loss import Loss
from lightning_robust.trees.boosting.parallel import each
from lightning_robust.trees.boosting.splits import Sample
from lightning_robust.trees.boosting.tree import BinnedTree, add_worst, in_units

_LEAST_SHARE = 1e-9
# Rows with this share of a typical gradient are always sampled, and lighter ones in proportion.
_SURE_GRADIENT = 0.5
_MOST_SAMPLED_ROWS = 2**17
_MOST_SAMPLED_VALUES = 2**22


@dataclass(frozen=True)
class Examples:
    """What is learnt. One row of the user's table can give two: its region, and itself.

    Attributes:
        labels: (n,). Class indices.
        weights: (n,), float32. Those of one row add up to 1 on average.
    """

    regions: Regions
    labels: np.ndarray
    weights: np.ndarray
    classes: int

    def shares(self, weights: np.ndarray) -> np.ndarray:
        """(C,): each class's share of these weights."""
        totals = np.bincount(self.labels, weights, self.classes)
        return np.maximum(totals / totals.sum(), _LEAST_SHARE)


class Outcome(NamedTuple):
    """Of some examples: whether each is proved, and its loss."""

    proved: np.ndarray
    losses: np.ndarray


class Booster:
    """Trees that learn from some of the examples, with the worst scores of all of them.

    Args:
        learns: (n,), bool.

    Attributes:
        base: (C,). The scores of the constant classifier, with which it starts.
        trees: Each with its class, in the order of the rounds.
    """

    def __init__(
        self, examples: Examples, learns: np.ndarray, growth: Growth, generator: np.random.Generator
    ) -> None:
        self._examples = examples
        self._growth = growth
        weights = examples.weights * learns
        shares = examples.shares(weights)
        self.loss = Loss.of(examples.labels, weights, shares)
        self.base = in_units(np.log(shares / shares[0]))
        self.trees: list[tuple[int, BinnedTree]] = []
        self.scored = range(int(examples.classes <= 2), examples.classes)
        self._scores = np.repeat(self.base[:, None], len(learns), axis=1)
        self._generators = generator.spawn(examples.classes)

    def add_round(self) -> None:
        """One tree for each class, or one in all for two classes."""
        gradients = np.abs(self.loss.descent(self._scores))
        regions = self._examples.regions

        def add_tree(label: int) -> tuple[int, BinnedTree]:
            sample, growth = self._sample(label, gradients[label])
            tree = grow(regions, sample, growth, self._generators[label])
            add_worst(tree, regions.by_column, self.loss.is_label[label], self._scores[label])
            return label, tree

        work = gradients.shape[1] * self._growth.columns * self._growth.depth
        self.trees += each(add_tree, self.scored, work)

    def outcome(self, rows: np.ndarray) -> Outcome:
        return self._outcome(self._scores.take(rows, axis=1), rows)

    def outcome_of(self, forest: Forest, rows: np.ndarray) -> Outcome:
        """The same under other trees."""
        columns = self._examples.regions.by_column.take(rows, axis=1)
        return self._outcome(forest.worst_scores(columns, self._examples.labels[rows]), rows)

    def _outcome(self, scores: np.ndarray, rows: np.ndarray) -> Outcome:
        proved = margins(scores, self._examples.labels[rows]) > 0
        return Outcome(proved, self.loss.of_rows(rows).values(scores))

    def _sample(self, label: int, gradients: np.ndarray) -> tuple[Sample, Growth]:
        """Draw light rows in proportion to their gradients, with weights that make up for it."""
        growth = self._growth
        total = float(gradients.sum()) + _LEAST_SHARE
        usual = _SURE_GRADIENT * float(np.square(gradients).sum()) / total
        # One heavy row must not push all others out of the sample.
        usual = min(usual, _SURE_GRADIENT)
        most = min(_MOST_SAMPLED_ROWS, _MOST_SAMPLED_VALUES // growth.columns)
        floor = np.float32(max(usual, total / most))
        draws = self._generators[label].random(len(gradients), np.float32)
        rows = np.flatnonzero(draws * floor < gradients)
        sample = Sample(
            rows=rows.astype(np.uint32),
            positive=self.loss.is_label[label, rows].view(np.uint8),
            weights=np.maximum(gradients[rows], floor),
        )
        # What a split gains by chance grows with the weights.
        thinning = max(1.0, float(floor) / _SURE_GRADIENT)
        return sample, replace(growth, least_gain=growth.least_gain * thinning)
