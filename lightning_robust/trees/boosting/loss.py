"""What the booster lowers.

Each class has trees of its own. A row's loss comes from the softmax of its worst scores: the lowest
of its label, and the highest of every other class. With odds o for its label, it is
log((o + 1) / (o + s)) / (1 − s). That is the logistic loss down to odds of about s, and is flat
below them. Regions of different classes overlap, so some rows must be lost, and a loss without
that ceiling would give up many others to lose them by less.
"""

from typing import NamedTuple

import numpy as np

_GIVE_UP_ODDS = 0.2


class Loss(NamedTuple):
    """The loss of some examples, as a function of their worst scores, (C, n).

    Attributes:
        is_label: (C, n), bool.
        give_up: (n,), float32. The odds s.
        weights: (n,), float32.
    """

    is_label: np.ndarray
    give_up: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> "Loss":
        """`shares` has each class's share of the weights."""
        # A rare class starts at low odds, and must not be given up for that.
        give_up = np.minimum(_GIVE_UP_ODDS, shares).astype(np.float32)[labels]
        return cls(labels == np.arange(len(shares))[:, None], give_up, weights)

    def of_rows(self, rows: np.ndarray) -> "Loss":
        return Loss(*(field.take(rows, axis=-1) for field in self))

    def values(self, scores: np.ndarray) -> np.ndarray:
        """(n,), without the weights."""
        _, own = self._chances(scores)
        return -np.log(own + self.give_up * (1 - own)) / (1 - self.give_up)

    def descent(self, scores: np.ndarray) -> np.ndarray:
        """(C, n): how fast the weighted loss falls as each score grows."""
        chances, own = self._chances(scores)
        factors = self.weights * own / (own + self.give_up * (1 - own))
        return factors * (self.is_label - chances)

    def _chances(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The softmax of the scores, and its value for each row's label."""
        chances = scores - scores.max(axis=0)
        # The floor keeps out subnormal numbers, which are slow.
        np.exp(np.maximum(chances, -30, out=chances), out=chances)
        chances /= chances.sum(axis=0)
        return chances, (chances * self.is_label).sum(axis=0)
