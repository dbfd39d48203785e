"""Float32 brackets on the distances between classes, a block at a time, for many dimensions."""

from collections.abc import Iterator

import numpy as np
from tqdm.auto import tqdm

from lightning_robust.neighbors.conflicts.search import compiled, pair_distances

BLOCK = 1024
CACHED_FEATURES = 8  # of a block's columns, so many fit in the processor's first cache
MAX_WORK = 2 * 10**13  # pairs × features
PAIR_OVERHEAD = 64  # what a pair costs besides its features
UNDERFLOW = 1e-30


def count_pairs(labels: np.ndarray) -> int:
    """The number of pairs with different labels."""
    return (len(labels) ** 2 - int(np.square(np.bincount(labels), dtype=np.int64).sum())) // 2


def screening_work(points: np.ndarray, labels: np.ndarray) -> int:
    """What it costs to compare all pairs with different labels, in the units of MAX_WORK."""
    return count_pairs(labels) * (points.shape[1] + PAIR_OVERHEAD)


class Screen:
    """Compares all pairs of differently labelled points. The points are sorted by label.

    Float32 settles a pair only where its rounding error cannot matter; float64 decides the rest.
    """

    def __init__(self, points: np.ndarray, labels: np.ndarray, power: float) -> None:
        self.points = points
        self.labels = labels
        self.power = power
        # Centred and scaled, since float32 cancels far from the origin and overflows early.
        low = points.min(axis=0)
        high = points.max(axis=0)
        centre = points.mean(axis=0).clip(low, high)
        self.scale = float((high - low).max()) or 1.0
        self.coarse = np.empty(points.shape, np.float32)
        sizes = np.empty(len(points))
        for start in range(0, len(points), BLOCK):
            rows = slice(start, start + BLOCK)
            self.coarse[rows] = (points[rows] - centre) / self.scale
            sizes[rows] = np.linalg.norm(self.coarse[rows].astype(float), power, axis=1)
        self.exponent = 2 if power == 2 else 1
        sizes **= self.exponent
        # A pair's score, its distance to that exponent, is off by at most the sum of two errors.
        # That is twice the worst case of a float32 sum over the features, in any order.
        self.errors = 2 * (points.shape[1] + 8) * float(np.finfo(np.float32).eps) * sizes
        self.errors += UNDERFLOW
        self.offsets = ((sizes if power == 2 else 0) - self.errors).astype(np.float32)

    def blocks(self, progress: bool) -> Iterator[tuple[int, int, np.ndarray]]:
        """First row, first column, and lower bounds on the scores. A pair appears once."""
        n = len(self.labels)
        class_ends = np.searchsorted(self.labels, self.labels, side="right")
        corners = [(i, j) for i in range(0, n, BLOCK) for j in range(class_ends[i], n, BLOCK)]
        for i, j in tqdm(corners, "Comparing points", delay=2, leave=False, disable=not progress):
            rows = slice(i, i + BLOCK)
            columns = slice(j, j + BLOCK)
            lower = self._raw_scores(self.coarse[rows], self.coarse[columns])
            lower += self.offsets[rows, None]
            lower += self.offsets[columns]
            if self.labels[rows][-1] >= self.labels[j]:
                lower[self.labels[rows, None] >= self.labels[columns]] = np.inf
            yield i, j, lower

    def within(
        self, i: int, j: int, lower: np.ndarray, reach: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The pairs of a block at distance `reach` or less."""
        limit = min(reach / self.scale, 2.0 * self.points.shape[1]) ** self.exponent
        found = np.flatnonzero(lower <= np.nextafter(np.float32(limit), np.float32(np.inf)))
        first, second = np.divmod(found, lower.shape[1])
        first = first + i
        second = second + j
        close = lower.ravel()[found] + 2 * (self.errors[first] + self.errors[second]) < limit
        unsure = ~close
        distances = pair_distances(self.points, first[unsure], second[unsure], self.power)
        close[unsure] = distances <= reach
        return first[close], second[close]

    def _raw_scores(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if self.power == 2:
            return (-2 * rows) @ columns.T
        return _unsquared_distances(rows, np.ascontiguousarray(columns.T), self.power == 1)


@compiled
def _unsquared_distances(rows: np.ndarray, transposed: np.ndarray, add: bool) -> np.ndarray:
    """L1 if `add`, else L∞. Unlike faiss's `pairwise_distances`, it vectorises over columns."""
    distances = np.zeros((len(rows), transposed.shape[1]), np.float32)
    for first in range(0, len(transposed), CACHED_FEATURES):
        for i in range(len(rows)):
            out = distances[i]
            for feature in range(first, min(first + CACHED_FEATURES, len(transposed))):
                value = rows[i, feature]
                others = transposed[feature]
                for j in range(len(out)):
                    gap = abs(value - others[j])
                    out[j] = out[j] + gap if add else max(out[j], gap)
    return distances
