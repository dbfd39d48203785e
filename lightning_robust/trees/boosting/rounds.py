"""Rounds of boosting on each row's proved margin.

Each class has trees of its own. A row's loss comes from the softmax of its worst scores: the lowest
of its label, and the highest of every other class. With odds o for its label, it is
log((o + 1) / (o + s)) / (1 − s). That is the logistic loss down to odds of about s, and is flat
below them. Regions of different classes overlap, so some rows must be lost, and a loss without
that ceiling would give up many others to lose them by less.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightning_robust.trees.boosting.bins import Regions
from lightning_robust.trees.boosting.forest import margins
from lightning_robust.trees.boosting.growth import Growth, grow
from lightning_robust.trees.boosting.parallel import each
from lightning_robust.trees.boosting.splits import Sample
from lightning_robust.trees.boosting.tree import BinnedTree, add_worst, in_units

_GIVE_UP_ODDS = 0.2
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
        self._weights = examples.weights * learns
        shares = examples.shares(self._weights)
        self.base = in_units(np.log(shares / shares[0]))
        self.trees: list[tuple[int, BinnedTree]] = []
        self.scored = range(int(examples.classes <= 2), examples.classes)
        self._scores = np.repeat(self.base[:, None], len(learns), axis=1)
        self._is_label = examples.labels == np.arange(examples.classes)[:, None]
        # A rare class starts at low odds, and must not be given up for that.
        self._give_up = np.minimum(_GIVE_UP_ODDS, shares).astype(np.float32)[examples.labels]
        self._generators = generator.spawn(examples.classes)

    def add_round(self) -> None:
        """One tree for each class, or one in all for two classes."""
        chances, own = self._chances(slice(None))
        factors = self._weights * own / (own + self._give_up * (1 - own))
        regions = self._examples.regions

        def add_tree(label: int) -> tuple[int, BinnedTree]:
            positive = self._is_label[label]
            sample, growth = self._sample(label, factors * np.abs(positive - chances[label]))
            tree = grow(regions, sample, growth, self._generators[label])
            add_worst(tree, regions.by_column, positive, self._scores[label])
            return label, tree

        self.trees += each(
            add_tree, self.scored, len(own) * self._growth.columns * self._growth.depth
        )

    def outcome(self, rows: np.ndarray) -> Outcome:
        _, own = self._chances(rows)
        give_up = self._give_up[rows]
        losses = -np.log(own + give_up * (1 - own)) / (1 - give_up)
        return Outcome(margins(self._scores[:, rows], self._examples.labels[rows]) > 0, losses)

    def _chances(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The softmax of the worst scores, (C, n), and its value for each row's label."""
        scores = self._scores[:, rows]
        chances = scores - scores.max(axis=0)
        # The floor keeps out subnormal numbers, which are slow.
        np.exp(np.maximum(chances, -30, out=chances), out=chances)
        chances /= chances.sum(axis=0)
        return chances, (chances * self._is_label[:, rows]).sum(axis=0)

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
            positive=self._is_label[label, rows].view(np.uint8),
            weights=np.maximum(gradients[rows], floor),
        )
        # What a split gains by chance grows with the weights.
        thinning = max(1.0, float(floor) / _SURE_GRADIENT)
        return sample, replace(growth, least_gain=growth.least_gain * thinning)
