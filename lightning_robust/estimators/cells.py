"""The cells into which a pipeline's trees cut the values that the raw columns can hold."""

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
        categories: How many variables, at the start, are categories.
        least, greatest: (cells,). The ends of each cell, as raw values.
        lowest, highest: (d,). No row's region passes these, and the cells say nothing beyond them.
    """

    def __init__(
        self,
        job: Job,
        ensemble: Ensemble,
        features: list[Feature],
        read: Callable[[Any], np.ndarray],
    ) -> None:
        self._job = job
        self._region = job.region
        self._read = read
        self.lowest, self.highest = _span(job)
        nodes = ensemble.nodes
        source = np.array([feature.column for feature in features])
        follows = np.array([feature.slope != 0 for feature in features]) & job.moving[source]
        tests = np.flatnonzero(ensemble.tests_numbers & follows[nodes.feature])

        # Each distinct test, as "this raw column is at most this value".
        distinct, test_of_node = np.unique(
            _keys(nodes.feature[tests], nodes.threshold[tests]), return_inverse=True
        )
        tested = distinct.real.astype(np.int64)
        column = source[tested]
        if job.fitted.steps and len(distinct):
            raw = self._raw_thresholds(tested, column, distinct.imag)
        else:
            raw = job.precision.down(distinct.imag, column)
        never_left = raw < self.lowest[column]
        self._cuts = np.unique(_keys(column, raw)[~never_left & (raw < self.highest[column])])

        switching = job.category_features(read)
        first_cell, first_variable, width = self._number_cells(list(switching))
        switches = np.isin(source, list(switching))[nodes.feature]
        variable = np.where(switches, first_variable[source[nodes.feature]], -1)
        variable[tests] = first_variable[column[test_of_node]]
        cut = np.zeros(len(variable), np.int64)
        cut[tests] = (self._cell(column, raw) - never_left)[test_of_node]
        table = np.concatenate([np.empty((0, len(features))), *switching.values()])
        self.grid = build_grid(ensemble, Wiring(first_cell, width, table, variable, cut))

    def of(self, points: np.ndarray) -> np.ndarray:
        """(N, V): the cells of (N, d) values, or -1 for a value that has none."""
        values = points[:, self.columns]
        count = self.categories
        found = np.where(np.isnan(values), -1, self._cell(self.columns, values))
        found[:, :count] = 2 * np.arange(count) + (values[:, :count] == self._codes)
        for first in np.flatnonzero(self.grid.width):
            block = found[:, first : first + self.grid.width[first]]
            block[~(block % 2).any(axis=1)] = -1
        return found

    def ranges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(N, V) each: the rows' own cells, and the first and last that the radius allows."""
        part = self._region[rows]
        first, last = part.box()
        low = self.of(self._job.precision.up(first))
        high = self.of(self._job.precision.down(last))
        for at, column in enumerate(self.columns[: self.categories]):
            free = part.switches(column)
            low[free, at] = 2 * at
            high[free, at] = 2 * at + 1
        return self.of(part.values), low, high

    def values(self, rows: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """(N, d): the points of these cells that are nearest to the rows."""
        points = self._region.values[rows]
        count = self.categories
        columns = self.columns[count:]
        numeric = cells[:, count:]
        points[:, columns] = points[:, columns].clip(self.least[numeric], self.greatest[numeric])
        row, at = np.nonzero(cells[:, :count] == 2 * np.arange(count) + 1)
        points[row, self.columns[at]] = self._codes[at]
        return points

    def costs(self, row: int, own: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """(cells,): the radius from which a row may take each cell from `low` to `high`."""
        costs = np.full(len(self.least) + 1, np.inf)
        count = self.categories
        span = (high - low)[count:].max(initial=0) + 1
        cells = np.minimum(low + np.arange(span)[:, None], high)
        cells[:, :count] = own[:count]
        points = self.values(np.full(span, row), cells)
        reach = self._region[row : row + 1].reach(points[:, None])[:, 0, self.columns]
        costs[cells] = reach.clip(min=np.finfo(float).smallest_subnormal)
        costs[: 2 * count] = np.repeat(np.where(low < high, 1.0, np.inf)[:count], 2)
        costs[own] = 0
        return costs[:-1]  # the spare entry took what was written for the cell -1

    def _number_cells(self, switching: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Lay out the variables. Gives their first cells, each column's first, and their widths."""
        choices = self._region.choices
        self._codes = np.concatenate([[], *(choices[at] for at in switching)])
        self.categories = len(self._codes)
        cut_columns = self._cuts.real.astype(np.int64)
        numeric, counts = np.unique(cut_columns, return_counts=True)
        widths = [len(choices[at]) for at in switching]
        self.columns = np.append(np.repeat(switching, widths), numeric).astype(np.int64)
        first_cell = np.cumsum([0, *[2] * self.categories, *counts + 1])
        owners, firsts = np.unique(self.columns, return_index=True)
        first_variable = np.full(self._region.columns.count, -1)
        first_variable[owners] = firsts
        width = np.zeros(len(self.columns), np.int64)
        width[first_variable[switching]] = widths

        # A cut's cell is its rank, plus one last cell for each earlier numeric variable.
        self._shift = first_variable + self.categories
        cells = np.arange(len(self._cuts)) + self._shift[cut_columns]
        self.least = np.full(first_cell[-1], -np.inf)
        self.greatest = np.full(first_cell[-1], np.inf)
        self.greatest[cells] = self._cuts.imag
        self.least[cells + 1] = self._job.precision.above(self._cuts.imag, cut_columns)
        return first_cell, first_variable, width

    def _cell(self, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._cuts, _keys(columns, values)) + self._shift[columns]

    def _raw_thresholds(
        self, features: np.ndarray, columns: np.ndarray, thresholds: np.ndarray
    ) -> np.ndarray:
        """The greatest value of each column that the pipeline maps to at most each threshold.

        Inverting the scalers would miss it by a rounding, which is where rows often lie. So the
        real steps are asked, in the columns' real types, about many values at a time.
        """
        region = self._region
        precision = self._job.precision
        # One table of this height has a cell for each test.
        order = np.argsort(columns, kind="stable")
        place = np.empty_like(order)
        place[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        height = place.max() + 1

        def go_left(values: np.ndarray) -> np.ndarray:
            rows = np.zeros(height * len(values), np.int64)
            points = region.values[rows]
            at = place + height * np.arange(len(values))[:, None]
            points[at, columns] = values
            return self._read(self._job.inputs(rows, points))[at, features] <= thresholds

        left = self.lowest[columns]
        right = self.highest[columns]
        ever, always = go_left(np.stack([left, right]))
        right = np.where(ever & ~always, right, left)
        ways = int(np.clip(PROBE_VALUES // (height * region.columns.count), 2, 64))
        each = np.arange(len(left))
        while (precision.above(left, columns) < right).any():
            tried = precision.up(_evenly(left, right, ways), columns)
            # Rounding up may have led every try to the right end. The one before it then decides.
            before = np.maximum(left, precision.down(np.nextafter(right, -np.inf), columns))
            tried[:-1] = np.minimum(tried[:-1], before)
            count = go_left(tried[1:-1]).sum(axis=0)
            left = tried[count, each]
            right = tried[count + 1, each]
        return np.where(always, np.inf, np.where(ever, left, -np.inf))


def _span(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """(d,) twice: values of each column between which all regions lie. It is quicker than `box`."""
    region = job.region
    radius = region.threat.radius * (1 + 1e-12)
    low = np.maximum(region.values - radius * region.down, region.floor)
    high = np.minimum(region.values + radius * region.up, region.ceiling)
    return job.precision.up(np.fmin.reduce(low)), job.precision.down(np.fmax.reduce(high))


def _keys(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Pairs as complex numbers, which NumPy sorts by their real part first."""
    keys = np.empty(np.shape(values), np.complex128)
    keys.real = columns
    keys.imag = values
    return keys


def _evenly(low: np.ndarray, high: np.ndarray, ways: int) -> np.ndarray:
    """(ways + 1, n): from `low` to `high`, with equally many float64 between two neighbours."""
    first = _ranks(low)
    last = _ranks(high)
    # Unsigned, since two ranks can be more than 2**63 apart.
    gap = (last - first).view(np.uint64)
    steps = np.arange(ways + 1, dtype=np.uint64)[:, None] * (gap // np.uint64(ways)).clip(1)
    ranks = first + np.minimum(steps, gap).view(np.int64)
    ranks[-1] = last
    return np.where(ranks < 0, _SIGN - ranks, ranks).view(np.float64)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the float64 values, with no gaps."""
    bits = np.ascontiguousarray(values).view(np.int64)
    return np.where(bits < 0, _SIGN - bits, bits)
