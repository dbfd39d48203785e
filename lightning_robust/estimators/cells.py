"""The cells into which a pipeline's trees cut the raw columns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Feature
from lightning_robust.trees.ensemble import Ensemble
from lightning_robust.trees.grid import Wiring, build_grid

PROBE_VALUES = 2**17  # in each table that looks for the raw thresholds
_SIGN = np.int64(-(2**63))


class Cells:
    """The grid of one call, and the way between its cells and the table's values.

    Only the cuts that some row can cross are kept.

    Attributes:
        columns: (V,). The raw column of each variable.
        least, greatest: (cells,). The ends of each cell, as raw values.
        categories: How many variables, at the start, are categories.
    """

    def __init__(
        self,
        job: Job,
        ensemble: Ensemble,
        features: list[Feature],
        read: Callable[[Any], np.ndarray],
    ) -> None:
        self._job, self._region, self._read = job, job.evidence.region, read
        region, nodes, moving = self._region, ensemble.nodes, job.moving
        source = np.array([feature.column for feature in features])
        follows = np.array([feature.slope != 0 for feature in features]) & moving[source]
        tests = np.flatnonzero(ensemble.tests_numbers & follows[nodes.feature])
        low, high = region.box()
        ends = np.fmin.reduce(low, axis=0), np.fmax.reduce(high, axis=0)
        pairs, pair = np.unique(
            _keys(nodes.feature[tests], nodes.threshold[tests]), return_inverse=True
        )
        tested, raw = pairs.real.astype(np.int64), pairs.imag
        column = source[tested]
        if job.evidence.fitted.steps and len(pairs):
            raw = self._raw_thresholds(tested, column, raw, ends)
        raw = np.where(region.integer[column], np.floor(raw), raw)
        self._cuts = np.unique(
            _keys(column, raw)[(ends[0][column] <= raw) & (raw < ends[1][column])]
        )

        switching = job.category_features(read)
        self._codes = np.concatenate([[], *(region.choices[at] for at in switching)])
        self.categories = len(self._codes)
        numeric, counts = np.unique(self._cuts.real.astype(np.int64), return_counts=True)
        widths = [len(region.choices[at]) for at in switching]
        self.columns = np.append(np.repeat(list(switching), widths), numeric).astype(np.int64)
        first_cell = np.cumsum([0, *[2] * self.categories, *counts + 1])
        owners, firsts = np.unique(self.columns, return_index=True)
        first_variable = np.full(region.columns.count, -1)
        first_variable[owners] = firsts
        width = np.zeros(len(self.columns), np.int64)
        width[first_variable[list(switching)]] = widths

        # A cut's cell is its rank, plus one last cell for each earlier numeric variable.
        self._shift = first_variable + self.categories
        cells = np.arange(len(self._cuts)) + self._shift[self._cuts.real.astype(np.int64)]
        self.least, self.greatest = (np.full(first_cell[-1], end) for end in (-np.inf, np.inf))
        self.greatest[cells] = cuts = self._cuts.imag
        whole = region.integer[self._cuts.real.astype(np.int64)]
        self.least[cells + 1] = np.where(whole, cuts + 1, np.nextafter(cuts, np.inf))

        switches = np.isin(source, list(switching))[nodes.feature]
        variable = np.where(switches, first_variable[source[nodes.feature]], -1)
        variable[tests] = first_variable[column[pair]]
        cut = np.zeros(len(variable), np.int64)
        cut[tests] = (self._cell(column, raw) - (raw < ends[0][column]))[pair]
        table = np.concatenate([np.empty((0, len(features))), *switching.values()])
        self.grid = build_grid(ensemble, Wiring(first_cell, width, table, variable, cut))

    def of(self, points: np.ndarray) -> np.ndarray:
        """(N, V): the cells of (N, d) values, or -1 for a value that has none."""
        values, count = points[:, self.columns], self.categories
        found = np.where(np.isnan(values), -1, self._cell(self.columns, values))
        found[:, :count] = 2 * np.arange(count) + (values[:, :count] == self._codes)
        for first in np.flatnonzero(self.grid.width):
            block = found[:, first : first + self.grid.width[first]]
            block[~(block % 2).any(axis=1)] = -1
        return found

    def ranges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(N, V) each: the rows' own cells, and the first and last that the radius allows."""
        own, low, high = map(self.of, (self._region.values, *self._region.box()))
        for at, column in enumerate(self.columns[: self.categories]):
            free = self._region.switches(column)
            low[free, at], high[free, at] = 2 * at, 2 * at + 1
        return own, low, high

    def values(self, rows: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """(N, d): the points of these cells that are nearest to the rows."""
        points, count = self._region.values[rows], self.categories
        columns, numeric = self.columns[count:], cells[:, count:]
        points[:, columns] = points[:, columns].clip(self.least[numeric], self.greatest[numeric])
        row, at = np.nonzero(cells[:, :count] == 2 * np.arange(count) + 1)
        points[row, self.columns[at]] = self._codes[at]
        return points

    def costs(self, row: int, own: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """(cells,): the radius from which a row may take each cell from `low` to `high`."""
        costs, count = np.full(len(self.least) + 1, np.inf), self.categories
        span = (high - low)[count:].max(initial=0) + 1
        cells = np.minimum(low + np.arange(span)[:, None], high)
        cells[:, :count] = own[:count]
        points = self.values(np.full(span, row), cells)
        reach = self._region[row : row + 1].reach(points[:, None])[:, 0, self.columns]
        costs[cells] = reach.clip(min=np.finfo(float).smallest_subnormal)
        costs[: 2 * count] = np.repeat(np.where(low < high, 1.0, np.inf)[:count], 2)
        costs[own] = 0
        return costs[:-1]  # the spare entry took what was written for the cell -1

    def _cell(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._cuts, _keys(columns, values)) + self._shift[columns]

    def _raw_thresholds(
        self,
        features: np.ndarray,
        columns: np.ndarray,
        thresholds: np.ndarray,
        ends: tuple[np.ndarray, np.ndarray],
    ) -> np.ndarray:
        """The greatest raw value that the pipeline itself maps to at most each threshold.

        Inverting the scalers would miss it by a rounding, which is where rows often lie.
        """
        order = np.argsort(columns, kind="stable")
        place = np.empty_like(order)
        place[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        height, region = place.max() + 1, self._region

        def go_left(values: np.ndarray) -> np.ndarray:
            rows = np.zeros(height * len(values), np.int64)
            points, at = region.values[rows], place + height * np.arange(len(values))[:, None]
            points[at, columns] = values
            return self._read(self._job.inputs(rows, points))[at, features] <= thresholds

        low, high = ends[0][columns], ends[1][columns]
        ever, always = go_left(np.stack([low, high]))
        low, high = _ranks(low), _ranks(high)
        ways = int(np.clip(PROBE_VALUES // (height * region.columns.count), 2, 64))
        while (high > low + 1).any():
            # Unsigned, since two ranks can be more than 2**63 apart.
            gap = (high - low).view(np.uint64)
            steps = np.arange(ways + 1, dtype=np.uint64)[:, None] * (gap // np.uint64(ways)).clip(1)
            tried = low + np.minimum(steps, gap).view(np.int64)
            tried[-1] = high
            count = go_left(_floats(tried[1:-1])).sum(axis=0)
            low, high = (tried[count + step, np.arange(len(low))] for step in (0, 1))
        return np.where(always, np.inf, np.where(ever, _floats(low), -np.inf))


def _keys(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Pairs as complex numbers, which NumPy sorts by their real part first."""
    keys = np.empty(np.shape(values), np.complex128)
    keys.real, keys.imag = columns, values
    return keys


def _ranks(values: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the float64 values, with no gaps."""
    bits = np.ascontiguousarray(values).view(np.int64)
    return np.where(bits < 0, _SIGN - bits, bits)


def _floats(ranks: np.ndarray) -> np.ndarray:
    return np.where(ranks < 0, _SIGN - ranks, ranks).view(np.float64)
