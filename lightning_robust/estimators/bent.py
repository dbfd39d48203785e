"""The term that one moving column adds to a linear function, where it is not a straight line."""

from dataclasses import dataclass

import numpy as np

from lightning_robust.estimators.pieces import Pieces

BLOCK_VALUES = 2**21  # that are compared at a time


@dataclass(frozen=True)
class Stretch:
    """An interval of one column for each of N rows.

    Attributes:
        own, low, high: (N,). The row's value, and the ends, which the column can hold.
        at_low, at_high: (N, f). The column's features at the ends.
    """

    pieces: Pieces
    own: np.ndarray
    low: np.ndarray
    high: np.ndarray
    at_low: np.ndarray
    at_high: np.ndarray

    def least(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(..., N) twice: a lower bound on the sum of weight × feature, and the best value found.

        Within a piece no feature falls, so each is least at one end and greatest at the other. The
        bound is reached, unless features that rise in one piece have weights of both signs.

        Args:
            weights: (..., N, f).
        """
        bound = np.full(weights.shape[:-1], np.inf)
        lowest = bound.copy()
        best = np.broadcast_to(self.own, bound.shape)
        first = self.pieces.index(self.low)[:, None]
        last = self.pieces.index(self.high)[:, None]
        width = int((last - first).max(initial=0)) + 1
        block = max(1, BLOCK_VALUES // max(1, bound.size + self.at_low.size))
        for start in range(0, width, block):
            chosen = np.minimum(first + np.arange(start, min(start + block, width)), last)
            left = np.maximum(self.pieces.least[chosen], self.low[:, None])
            right = np.minimum(self.pieces.greatest[chosen], self.high[:, None])
            nearest = self.own[:, None].clip(left, right)
            if self.pieces.is_flat:
                values = _products(weights, self.pieces.first[chosen])
                bounds = values
                places = np.broadcast_to(nearest, values.shape)
            else:
                is_first = (chosen == first)[..., None]
                is_last = (chosen == last)[..., None]
                at_left = np.where(is_first, self.at_low[:, None], self.pieces.first[chosen])
                at_right = np.where(is_last, self.at_high[:, None], self.pieces.last[chosen])
                from_left = _products(weights, at_left)
                from_right = _products(weights, at_right)
                values = np.minimum(from_left, from_right)
                falls = _products(weights.clip(max=0), at_right - at_left)
                bounds = np.minimum(values, from_left + falls)
                ends = np.where(from_left < from_right, left, right)
                places = np.where(from_left == from_right, nearest, ends)
            bound = np.minimum(bound, bounds.min(axis=-1))
            found = np.take_along_axis(places, values.argmin(axis=-1)[..., None], -1)[..., 0]
            best = np.where(values.min(axis=-1) < lowest, found, best)
            lowest = np.minimum(lowest, values.min(axis=-1))
        return bound, best

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """(N, f) twice: the least and the greatest of each feature."""
        low = np.minimum(self.at_low, self.at_high)
        high = np.maximum(self.at_low, self.at_high)
        first = self.pieces.index(self.low)
        last = self.pieces.index(self.high)
        for row in np.flatnonzero(first < last):
            before = self.pieces.last[first[row] : last[row]]
            after = self.pieces.first[first[row] + 1 : last[row] + 1]
            low[row] = np.minimum(low[row], np.minimum(before, after).min(axis=0))
            high[row] = np.maximum(high[row], np.maximum(before, after).max(axis=0))
        return low, high


def _products(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """(..., N, P), from weights (..., N, f) and the features (N, P, f) of P pieces."""
    return np.einsum("...nf,npf->...np", weights, features)
