"""Exact radii of a histogram: the distance to the nearest cell with another prediction.

Cells are treated as closed sets of floats: an open upper face is the float just below it.
"""

import heapq
import itertools
import math

import numpy as np

from lightning_robust.neighbors.histogram import HistogramWeights
from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.radii.brackets import Brackets

DEPTH = 4e-7  # how far into the cell the witness lies, so that it survives float32


def histogram_radii(brackets: Brackets, histogram: HistogramWeights, rows: np.ndarray) -> None:
    votes = histogram.leaf_votes(brackets.vote.labels, brackets.vote.classes)
    predicted = np.ravel(votes.argmax(axis=1))
    found, witnesses = [], []
    for row in rows:
        search = _Search(brackets, histogram, predicted, row)
        search.run()
        brackets.lower[row] = search.best
        if search.cell is not None:
            low, high = search.cell
            spread = brackets.balls.lengths(np.ones_like(low))
            inset = np.minimum(DEPTH * brackets.unit(row) / spread, (high - low) / 4)
            found.append(row)
            witnesses.append(brackets.x[row].clip(low + inset, high - inset))
    brackets.solved[rows] = True
    if found:
        brackets.offer(np.array(found), np.array(witnesses))


class _Search:
    """Best-first descent for one input. `cell` is the nearest wrong cell, cut to the box."""

    def __init__(
        self, brackets: Brackets, histogram: HistogramWeights, predicted: np.ndarray, row: int
    ) -> None:
        self.histogram, self.predicted, self.points = histogram, predicted, brackets.vote.points
        self.x, self.y, self.lengths = brackets.x[row], brackets.y[row], brackets.balls.lengths
        self.box = brackets.balls.limits(row)
        self.best = brackets.cutoff
        self.cell: tuple[np.ndarray, np.ndarray] | None = None

    def run(self) -> None:
        low, high, levels = self.histogram.low, self.histogram.high, self.histogram.levels
        if self.y != 0:
            self._consider_outside(low, high)
        if len(levels) == 1:
            if self.predicted[0] != self.y:
                self._consider(low, high)
            return
        ticket = itertools.count()
        # Distance, a tie-break, depth, position, corners, and the last floats inside.
        heap = [(0.0, next(ticket), 0, 0, low, high, high)]
        while heap and heap[0][0] < self.best:
            _, _, depth, position, low, high, last = heapq.heappop(heap)
            level, middle = levels[depth + 1], (low + high) / 2
            # Row 0 describes the lower half of each axis, and row 1 the upper.
            starts, ends = np.array([low, middle]), np.array([middle, high])
            lasts = np.array([np.minimum(np.nextafter(middle, -math.inf), last), last])
            gaps, axes = self._gaps(starts, lasts), np.arange(len(middle))
            children = np.arange(*level.parent.searchsorted([position, position + 1]))
            occupied: set[bytes] = set()
            for part in chunks(len(children), len(middle)):
                upper = self.points[level.example[children[part]]] >= middle
                occupied.update(map(bytes, np.packbits(upper, axis=1)))
                distances = self.lengths(np.where(upper, gaps[1], gaps[0]))
                for j in distances.argsort():
                    if distances[j] >= self.best:
                        break
                    child, half = children[part][j], (upper[j].astype(int), axes)
                    if level.leaf[child] < 0:
                        cell = (starts[half], ends[half], lasts[half])
                        heapq.heappush(heap, (distances[j], next(ticket), depth + 1, child, *cell))
                    elif self.predicted[level.leaf[child]] != self.y:
                        self._consider(starts[half], lasts[half])
            if self.y != 0 and len(occupied) < 2 ** len(middle):
                self._consider_empty(starts, lasts, gaps, occupied)

    def _consider_empty(
        self, starts: np.ndarray, lasts: np.ndarray, gaps: np.ndarray, occupied: set[bytes]
    ) -> None:
        """Leave the nearest child one axis at a time, through occupied children only."""
        nearest, axes = gaps.argmin(axis=0), np.arange(gaps.shape[1])
        order = gaps.max(axis=0).argsort()
        stack = [(nearest, 0)]
        while stack:
            half, first = stack.pop()
            if self.lengths(gaps[half, axes]) >= self.best:
                continue
            if bytes(np.packbits(half)) not in occupied:
                self._consider(starts[half, axes], lasts[half, axes])
                continue
            for rank in range(len(order) - 1, first - 1, -1):
                if gaps[:, order[rank]].max() < self.best:
                    stack.append((half ^ (axes == order[rank]), rank + 1))

    def _consider_outside(self, low: np.ndarray, high: np.ndarray) -> None:
        everywhere = np.full(len(low), math.inf)
        below = (-everywhere, np.nextafter(low, -math.inf))
        above = (np.nextafter(high, math.inf), everywhere)
        for start, last in (below, above):
            axis = np.arange(len(low)) == self._gaps(start, last).argmin()
            self._consider(np.where(axis, start, -math.inf), np.where(axis, last, math.inf))

    def _consider(self, start: np.ndarray, last: np.ndarray) -> None:
        distance = float(self.lengths(self._gaps(start, last)))
        if distance < self.best:
            self.best = distance
            self.cell = np.maximum(start, self.box[0]), np.minimum(last, self.box[1])

    def _gaps(self, start: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Per axis, the distance to the part of [start, last] that is in the box."""
        start, last = np.maximum(start, self.box[0]), np.minimum(last, self.box[1])
        return np.where(start <= last, np.maximum(start - self.x, self.x - last).clip(0), math.inf)
