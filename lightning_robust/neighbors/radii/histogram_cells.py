"""Exact radii of a histogram: the distance to the nearest cell with another prediction.

Cells are treated as closed sets of floats: an open upper face is the float just below it.
"""

import heapq
import itertools
import math
from typing import NamedTuple

import numpy as np

from lightning_robust.neighbors.histogram import HistogramWeights
from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.radii.problem import Problem

METHOD = "histogram cells"
DEPTH = 4e-7  # how far into the cell the witness lies, so that it survives float32


def histogram_radii(problem: Problem, histogram: HistogramWeights, rows: np.ndarray) -> None:
    votes = histogram.leaf_votes(problem.vote.labels, problem.vote.classes)
    predicted = np.ravel(votes.argmax(axis=1))
    lower = np.zeros(len(rows))
    solved = np.zeros(len(rows), bool)
    found = []
    witnesses = []
    for at, row in enumerate(rows):
        if problem.deadline.expired:
            break
        search = _Search(problem, histogram, predicted, row)
        lower[at] = search.run()
        solved[at] = lower[at] == search.best
        if search.cell is not None:
            low, high = search.cell
            spread = problem.balls.lengths(np.ones_like(low))
            inset = np.minimum(DEPTH * problem.unit(search.best) / spread, (high - low) / 4)
            found.append(row)
            witnesses.append(problem.x[row].clip(low + inset, high - inset))
    if found:
        problem.offer(np.array(found), np.array(witnesses))
    done = solved | (lower > 0)
    problem.raise_lower(rows[done], lower[done], METHOD, solved[done])


class _Node(NamedTuple):
    """A cell that is split. The heap orders them by their first two fields."""

    distance: float
    ticket: int
    depth: int
    position: int
    low: np.ndarray
    high: np.ndarray
    last: np.ndarray  # the greatest floats inside


class _Search:
    """Best-first descent for one input. `cell` is the nearest wrong cell, cut to the box."""

    def __init__(
        self, problem: Problem, histogram: HistogramWeights, predicted: np.ndarray, row: int
    ) -> None:
        self.histogram = histogram
        self.predicted = predicted
        self.points = problem.vote.points
        self.x = problem.x[row]
        self.y = problem.y[row]
        self.lengths = problem.balls.lengths
        self.box = problem.balls.limits(row)
        self.deadline = problem.deadline
        self.best = problem.cutoff
        self.cell: tuple[np.ndarray, np.ndarray] | None = None

    def run(self) -> float:
        """A lower bound on the radius, which is `best` unless time ran out."""
        low = self.histogram.low
        high = self.histogram.high
        levels = self.histogram.levels
        if self.y != 0:
            self._consider_outside(low, high)
        if len(levels) == 1:
            if self.predicted[0] != self.y:
                self._consider(low, high)
            return self.best
        ticket = itertools.count()
        heap = [_Node(0.0, next(ticket), 0, 0, low, high, high)]
        while heap and heap[0].distance < self.best:
            if self.deadline.expired:
                return heap[0].distance
            _, _, depth, position, low, high, last = heapq.heappop(heap)
            level = levels[depth + 1]
            middle = (low + high) / 2
            # Row 0 describes the lower half of each axis, and row 1 the upper.
            starts = np.array([low, middle])
            ends = np.array([middle, high])
            lasts = np.array([np.minimum(np.nextafter(middle, -math.inf), last), last])
            gaps = self._gaps(starts, lasts)
            axes = np.arange(len(middle))
            children = np.arange(*level.parent.searchsorted([position, position + 1]))
            occupied: set[bytes] = set()
            for part in chunks(len(children), len(middle)):
                upper = self.points[level.example[children[part]]] >= middle
                occupied.update(map(bytes, np.packbits(upper, axis=1)))
                distances = self.lengths(np.where(upper, gaps[1], gaps[0]))
                for j in distances.argsort():
                    if distances[j] >= self.best:
                        break
                    child = children[part][j]
                    half = (upper[j].astype(int), axes)
                    if level.leaf[child] < 0:
                        cell = (starts[half], ends[half], lasts[half])
                        node = _Node(distances[j], next(ticket), depth + 1, child, *cell)
                        heapq.heappush(heap, node)
                    elif self.predicted[level.leaf[child]] != self.y:
                        self._consider(starts[half], lasts[half])
            if self.y != 0 and len(occupied) < 2 ** len(middle):
                self._consider_empty(starts, lasts, gaps, occupied)
        return self.best

    def _consider_empty(
        self, starts: np.ndarray, lasts: np.ndarray, gaps: np.ndarray, occupied: set[bytes]
    ) -> None:
        """Leave the nearest child one axis at a time, through occupied children only."""
        nearest = gaps.argmin(axis=0)
        axes = np.arange(gaps.shape[1])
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
        start = np.maximum(start, self.box[0])
        last = np.minimum(last, self.box[1])
        return np.where(start <= last, np.maximum(start - self.x, self.x - last).clip(0), math.inf)
