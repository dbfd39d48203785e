"""The recursive histogram, stored level by level with its occupied cells only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.weights import BuiltinWeights, resolve_count

MAX_DEPTH = 64  # beyond float64's resolution of the root cell


@dataclass(frozen=True)
class Level:
    """The occupied cells of one size, sorted by parent."""

    keys: np.ndarray  # bytes: the parent's position, then one bit per axis for the upper half
    parent: np.ndarray  # position in the level above
    example: np.ndarray  # a training point inside the cell
    leaf: np.ndarray  # the leaf's number, or -1 if the cell is split


class HistogramWeights(BuiltinWeights):
    """Equal weights within the input's cell. A cell includes its lower faces only.

    The root cell includes all of its faces.
    """

    title = "histogram classifier"

    def __init__(self, k: int | Callable[[int], float], root: Sequence[float] | None) -> None:
        if root is not None and not (len(root) == 2 and -np.inf < root[0] < root[1] < np.inf):
            raise ValueError(f"root must be (low, high), finite and with low < high, not {root}.")
        self._rule = k if callable(k) else resolve_count(k, 0)
        self._root = root

    def fit(self, points: np.ndarray) -> None:
        k = resolve_count(self._rule, len(points))
        self.low, self.high = self._root_cell(points)
        self.k = k
        self.leaves = 0
        self.levels: list[Level] = []
        self.leaf_of = np.empty(len(points), dtype=np.int64)
        rows = np.arange(len(points))
        low, high = (np.broadcast_to(end, points.shape) for end in (self.low, self.high))
        cell = np.zeros(len(points), dtype=np.int64)
        keys = np.zeros(len(points), dtype="S1")
        while len(rows):
            parent = cell
            keys, first, cell, count = np.unique(keys, True, True, True)
            differs = (points != points[first[cell]]).any(axis=1)
            split = (count > k) & (np.bincount(cell, differs) > 0) & (len(self.levels) < MAX_DEPTH)
            leaf = np.where(split, -1, self.leaves + np.cumsum(~split) - 1)
            self.levels.append(Level(keys, parent[first], rows[first], leaf))
            self.leaves += int((~split).sum())
            self.leaf_of[rows] = leaf[cell]
            rows, cell, points, low, high = (
                a[split[cell]] for a in (rows, cell, points, low, high)
            )
            keys, low, high = _descend(points, cell, low, high)

    def weights(self, x: np.ndarray) -> csr_array:
        n = len(self.leaf_of)
        share = 1 / np.bincount(self.leaf_of)[self.leaf_of]
        # The spare last row, which is empty, serves the inputs that are in no leaf.
        members = csr_array((share, (self.leaf_of, np.arange(n))), shape=(self.leaves + 1, n))
        return members[self.locate(x)]

    def locate(self, x: np.ndarray) -> np.ndarray:
        """Each input's leaf, or -1 in an empty cell and outside the root."""
        return np.concatenate([self._locate(x[rows]) for rows in chunks(len(x), x.shape[1])])

    def leaf_votes(self, labels: np.ndarray, classes: int) -> csr_array:
        """Class counts per leaf, and a last row of zeros for leaf -1."""
        entries = (np.ones(len(labels)), (self.leaf_of, labels))
        return csr_array(entries, shape=(self.leaves + 1, classes))

    def _locate(self, x: np.ndarray) -> np.ndarray:
        found = np.full(len(x), -1)
        rows = np.flatnonzero(((x >= self.low) & (x <= self.high)).all(axis=1))
        low, high = (np.broadcast_to(end, (len(rows), len(end))) for end in (self.low, self.high))
        keys = np.zeros(len(rows), dtype="S1")
        for level in self.levels:
            cell = np.searchsorted(level.keys, keys).clip(max=len(level.keys) - 1)
            occupied = level.keys[cell] == keys
            found[rows[occupied]] = level.leaf[cell[occupied]]
            deeper = occupied & (level.leaf[cell] < 0)
            rows = rows[deeper]
            keys, low, high = _descend(x[rows], cell[deeper], low[deeper], high[deeper])
        return found

    def _root_cell(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low = points.min(axis=0)
        high = points.max(axis=0)
        if self._root is None:
            spare = (((high - low).max() or 1.0) - (high - low)) / 2
            return low - spare, high + spare
        # With float32's slack: its 0.1 is above the float64 bound 0.1.
        start, end = self._root
        if low.min() < start - 1e-7 * abs(start) or high.max() > end + 1e-7 * abs(end):
            raise ValueError(
                f"the training points range from {low.min():.4g} to {high.max():.4g}, outside "
                f"root=({start:g}, {end:g}). Widen it, or leave it out."
            )
        return np.minimum(low, start), np.maximum(high, end)

    def votes(self, x: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
        return self.leaf_votes(labels, classes)[self.locate(x)].toarray()

    def settings(self) -> dict[str, Any]:
        return {"k": self.k}


def _descend(
    x: np.ndarray, cell: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The key and the corners of the child of each cell that holds x."""
    middle = (low + high) / 2
    upper = x >= middle
    parent = cell.astype(">u4").view(np.uint8).reshape(-1, 4)
    packed = np.hstack([parent, np.packbits(upper, axis=1)])
    keys = packed.view(f"S{packed.shape[1]}")[:, 0]
    return keys, np.where(upper, middle, low), np.where(upper, high, middle)
