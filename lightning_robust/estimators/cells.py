"""The cells into which a pipeline's trees cut the values that the raw columns can hold."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.followed import Read, option_features, separated
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.pieces import Prober
from lightning_robust.estimators.preprocessing import Feature, Shape
from lightning_robust.trees.ensemble import NODE_FIELDS, Ensemble, Nodes
from lightning_robust.trees.grid import Wiring, build_grid

# Once rounded, a logarithm or a quantile may fall by a last digit. So on each side of its
# threshold this many values are asked one by one.
NEIGHBOURS = 8
MAX_CATEGORIES = 2048  # that one column may switch among. Each row's search takes their square.


@dataclass(frozen=True)
class _Tests:
    """Distinct tests of the trees, as functions of one raw column each.

    Attributes:
        column: (T,).
        starts_left: (T,), bool. Where the column's lowest value goes.
        flip_of: (n,), rising. The test to which each flip belongs.
        flip_after: (n,). The raw value after which that test changes sides, rising within it.
    """

    column: np.ndarray
    starts_left: np.ndarray
    flip_of: np.ndarray
    flip_after: np.ndarray

    def __add__(self, later: "_Tests") -> "_Tests":
        return _Tests(
            np.append(self.column, later.column),
            np.append(self.starts_left, later.starts_left),
            np.append(self.flip_of, later.flip_of + len(self.column)),
            np.append(self.flip_after, later.flip_after),
        )


class Cells:
    """The grid of one call, and the way between its cells and the table's values.

    Only the cuts that some row can cross are kept.

    Attributes:
        columns: (V,). The raw column of each variable, or the first of a group of dummies.
        categories: How many variables, at the start, are categories.
        least, greatest: (cells,). The ends of each cell, as raw values.
        lowest, highest: (d,). No row's region passes these, and the cells say nothing beyond them.
    """

    def __init__(self, job: Job, ensemble: Ensemble, features: list[Feature], read: Read) -> None:
        self._job = job
        self._region = job.region
        self._switches = [switch for switch in job.region.switching if len(switch.options)]
        for switch in self._switches:
            if len(switch.options) > MAX_CATEGORIES:
                raise NoProofError(
                    f"{job.region.columns.title(int(switch.columns[0]))} may switch among more "
                    f"than {MAX_CATEGORIES:,} categories. List fewer in its budget."
                )
        features = separated(job, features, read)
        self._prober = Prober(job, features, read)
        self.lowest = self._prober.lowest
        self.highest = self._prober.highest
        nodes = ensemble.nodes
        # One more entry serves the leaves of a model without features.
        source = np.array([*(feature.column for feature in features), 0])
        shape = np.array([*(feature.shape for feature in features), 0])
        follows = np.array([*(feature.slope != 0 for feature in features), False])
        follows &= job.moving[source]

        rises = follows & (shape <= Shape.RISING)
        rising = np.flatnonzero(ensemble.tests_numbers & rises[nodes.feature])
        tests, test_of_node = self._rising_tests(nodes, rising, features)
        deciding = rising
        is_stepped = (nodes.left >= 0) & (follows & ~rises)[nodes.feature]
        for column in np.unique(source[nodes.feature[is_stepped]]).tolist():
            stepped = np.flatnonzero(is_stepped & (source[nodes.feature] == column))
            more, test_of_stepped = self._stepped_tests(nodes, stepped, column)
            deciding = np.append(deciding, stepped)
            test_of_node = np.append(test_of_node, test_of_stepped + len(tests.column))
            tests += more
        self._cuts = np.unique(_keys(tests.column[tests.flip_of], tests.flip_after))

        first_cell, first_variable, width = self._number_cells()
        switching = [column for switch in self._switches for column in switch.columns]
        switches = np.isin(source, switching)[nodes.feature]
        variable = np.where(switches, first_variable[source[nodes.feature]], -1)
        variable[deciding] = first_variable[tests.column[test_of_node]]
        nodes, variable, cut = self._wire(nodes, variable, tests, deciding, test_of_node)
        tables = [option_features(job, switch, read) for switch in self._switches]
        table = np.concatenate(tables or [np.empty((0, len(features)))])
        wiring = Wiring(first_cell, width, table, variable, cut)
        self.grid = build_grid(replace(ensemble, nodes=nodes), wiring)

    def of(self, points: np.ndarray) -> np.ndarray:
        """(N, V): the cells of (N, d) values, or -1 for a value that has none."""
        values = points[:, self.columns]
        found = np.where(np.isnan(values), -1, self._cell(self.columns, values))
        for switch, variables in zip(self._switches, self._variables, strict=True):
            held = switch.index(points)[:, None]
            is_held = held == np.arange(len(variables))
            found[:, variables] = np.where(held < 0, -1, 2 * variables + is_held)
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
        for switch, variables in zip(self._switches, self._variables, strict=True):
            is_held = cells[:, variables] == 2 * variables + 1
            switch.put(points, is_held.argmax(axis=1), is_held.any(axis=1))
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

    def _rising_tests(
        self, nodes: Nodes, chosen: np.ndarray, features: list[Feature]
    ) -> tuple[_Tests, np.ndarray]:
        """The tests of nodes whose features rise with their columns, and each node's test."""
        keys = _keys(nodes.feature[chosen], nodes.threshold[chosen])
        distinct, test_of_node = np.unique(keys, return_inverse=True)
        tested = distinct.real.astype(np.int64)
        limit = distinct.imag
        column = np.array([feature.column for feature in features], np.int64)[tested]
        if self._job.fitted.steps and len(distinct):
            raw = self._prober.thresholds(tested, column, limit)
        else:
            raw = self._job.precision.down(limit, column)
        starts_left = raw >= self.lowest[column]
        flips = starts_left & (raw < self.highest[column])
        flip_of = np.flatnonzero(flips)
        flip_after = raw[flip_of]

        is_curved = np.array([bool(feature.curves) for feature in features], bool)
        curved = np.flatnonzero(is_curved[tested])
        if len(curved):
            values = self._around(raw[curved], column[curved])
            left = self._prober.are_within(tested[curved], column[curved], limit[curved], values)
            # These replace the bisection's one flip, if they join up with it at both ends.
            joins = (left[0] == starts_left[curved]) & (left[-1] == (raw[curved] == np.inf))
            place, at = np.nonzero((left[:-1] != left[1:]) & joins)
            kept = ~np.isin(flip_of, curved[joins])
            flip_of = np.append(flip_of[kept], curved[at])
            flip_after = np.append(flip_after[kept], values[place, at])
        order = np.lexsort((flip_after, flip_of))
        return _Tests(column, starts_left, flip_of[order], flip_after[order]), test_of_node

    def _around(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """(2 NEIGHBOURS + 1, n): consecutive values of the columns, as far as the rows reach."""
        precision = self._job.precision
        lowest = self.lowest[columns]
        highest = self.highest[columns]
        found = [values.clip(lowest, highest)]
        for _ in range(NEIGHBOURS):
            below = precision.down(np.nextafter(found[0], -np.inf), columns)
            found = [below, *found, precision.above(found[-1], columns)]
        return np.clip(found, lowest, highest)

    def _stepped_tests(
        self, nodes: Nodes, chosen: np.ndarray, column: int
    ) -> tuple[_Tests, np.ndarray]:
        """The same for nodes that test the bins of one column, or a lookup of its whole numbers."""
        places, place_of_node = np.unique(nodes.feature[chosen], return_inverse=True)
        pieces = self._prober.pieces(column, places)
        known: dict[tuple[int, float | bytes], int] = {}
        starts_left = []
        flips = []
        test_of_node = []
        for node, place in zip(chosen.tolist(), place_of_node.tolist(), strict=True):
            codes = nodes.categories.get(node)
            key = place, nodes.threshold[node] if codes is None else np.asarray(codes).tobytes()
            if key not in known:
                known[key] = len(known)
                values = pieces.first[:, place]
                if codes is None:
                    left = values <= nodes.threshold[node]
                else:
                    left = np.isin(np.trunc(values), codes)
                starts_left.append(left[0])
                flips.append(pieces.greatest[:-1][left[:-1] != left[1:]])
            test_of_node.append(known[key])
        flip_of = np.repeat(np.arange(len(known)), [len(values) for values in flips])
        columns = np.full(len(known), column)
        tests = _Tests(columns, np.array(starts_left), flip_of, np.concatenate(flips))
        return tests, np.array(test_of_node)

    def _wire(
        self,
        nodes: Nodes,
        variable: np.ndarray,
        tests: _Tests,
        deciding: np.ndarray,
        test_of_node: np.ndarray,
    ) -> tuple[Nodes, np.ndarray, np.ndarray]:
        """The nodes, and for each its variable and the last cell that goes left.

        A node can only send the cells up to one cut to the left. Any other test becomes a chain of
        new nodes, one for each flip, which hangs on the node's right and shares its children.
        """
        counts = np.bincount(tests.flip_of, minlength=len(tests.column))
        first_flip = (counts.cumsum() - counts)[test_of_node]
        counts = counts[test_of_node]
        starts_left = tests.starts_left[test_of_node]
        flip_cell = self._cell(tests.column[tests.flip_of], tests.flip_after)
        is_plain = starts_left & (counts == 1)
        cut = np.full(len(variable), -1)  # No cell goes left.
        cut[deciding[starts_left & (counts == 0)]] = len(self.least)
        cut[deciding[is_plain]] = flip_cell[first_flip[is_plain]]
        chained = np.flatnonzero(~is_plain & (counts > 0))
        if not len(chained):
            return nodes, variable, cut

        lengths = counts[chained]
        owner = np.repeat(chained, lengths)
        head = deciding[owner]
        turn = np.arange(len(owner)) - np.repeat(lengths.cumsum() - lengths, lengths)
        link = len(variable) + np.arange(len(owner))
        is_left = starts_left[owner] ^ (turn % 2 == 1)
        this_side = np.where(is_left, nodes.left[head], nodes.right[head])
        other_side = np.where(is_left, nodes.right[head], nodes.left[head])
        order = np.append(np.arange(len(variable)), head)
        new = {name: getattr(nodes, name)[order] for name in NODE_FIELDS}
        new["right"][head[turn == 0]] = link[turn == 0]
        new["left"][link] = this_side
        new["right"][link] = np.where(turn == counts[owner] - 1, other_side, link + 1)
        # A row without a cell takes the head's own test. If that fails, it must end on the right.
        new["threshold"][link] = np.where(is_left, -np.inf, np.inf)
        new["missing_left"][link] = ~is_left
        cut = np.append(cut, flip_cell[first_flip[owner] + turn])
        return replace(nodes, **new), variable[order], cut

    def _number_cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Lay out the variables. Gives their first cells, each column's first, and their widths."""
        widths = [len(switch.options) for switch in self._switches]
        self.categories = sum(widths)
        cut_columns = self._cuts.real.astype(np.int64)
        numeric, counts = np.unique(cut_columns, return_counts=True)
        leads = [switch.columns[0] for switch in self._switches]
        self.columns = np.append(np.repeat(leads, widths), numeric).astype(np.int64)
        first_cell = np.cumsum([0, *[2] * self.categories, *counts + 1])
        first_variable = np.full(self._region.columns.count, -1)
        first_variable[numeric] = self.categories + np.arange(len(numeric))
        width = np.zeros(len(self.columns), np.int64)
        self._variables = []
        for switch, start in zip(self._switches, np.cumsum([0, *widths]), strict=False):
            first_variable[switch.columns] = start
            width[start] = len(switch.options)
            self._variables.append(start + np.arange(len(switch.options)))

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


def _keys(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Pairs as complex numbers, which NumPy sorts by their real part first."""
    keys = np.empty(np.shape(values), np.complex128)
    keys.real = columns
    keys.imag = values
    return keys
