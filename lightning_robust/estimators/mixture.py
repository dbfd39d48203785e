"""Several tree ensembles and linear models over one grid, and their scores' ranges in a box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_robust.estimators.copies import Scores
from lightning_robust.estimators.fitted import Member
from lightning_robust.estimators.formulas import Ranges
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.linear import LinearScores
from lightning_robust.estimators.tree_copy import TracedTrees, TreeCopy
from lightning_robust.trees import walks
from lightning_robust.trees.boxes import Boxes
from lightning_robust.trees.ensemble import side_by_side


@dataclass(frozen=True)
class Box:
    """Some of the points around a row.

    Attributes:
        low, high: (d,). The ends of each column that moves by a distance.
        first, last: (V,). The same in the grid's cells, which also say what may switch.
    """

    low: np.ndarray
    high: np.ndarray
    first: np.ndarray
    last: np.ndarray


class Row(NamedTuple):
    """What the bounds need to know of one example.

    Attributes:
        features, cells, values: Its own, as the trees, the grid and the table hold them.
        scores: (S,). Its linear scores, and the scores from which the trees start.
        rounding: (S,). What the linear scores may be off by, anywhere in its region.
        switches: (categories, S). What the linear scores gain if it takes each category.
        columns: Those of its columns that move a linear score.
    """

    position: int
    features: np.ndarray
    cells: np.ndarray
    values: np.ndarray
    scores: np.ndarray
    rounding: np.ndarray
    switches: np.ndarray
    columns: np.ndarray


class Reach(NamedTuple):
    """What the members can score in a box.

    Attributes:
        trees: The leaves that meet the box.
        leaves: (B, W). Their scores.
        error: (S,). How far the models' own scores may be from the exact ones.
        ranges: Of the models' own scores, and so of every formula.
    """

    trees: Boxes
    leaves: np.ndarray
    error: np.ndarray
    ranges: Ranges


class _AsGiven:
    """Stands for the steps, which differ from member to member."""

    def transform(self, table: Any) -> Any:
        return table


class Mixture(TreeCopy):
    """The members' scores, end to end. There are S of them.

    Args:
        members: In the order of their scores.

    Attributes:
        places: (T, W). The score to which each tree's leaves add. Places from S on get only zeros.
        scored_by_trees: (T, S), bool. The scores to which each tree adds anything.
        switches: The variables of each column that can switch.
        is_linear: (S,), bool.
    """

    def __init__(self, job: Job, members: Sequence[TracedTrees | LinearScores]) -> None:
        starts = np.cumsum([0, *map(score_count, members)])
        self.count = int(starts[-1])
        self._members = members
        self._linear: list[tuple[slice, LinearScores]] = []
        forests: list[tuple[slice, TracedTrees]] = []
        for member, start, end in zip(members, starts, starts[1:], strict=False):
            if isinstance(member, TracedTrees):
                forests.append((slice(start, end), member))
            else:
                self._linear.append((slice(start, end), member))
        joint = _joint_job(job, forests)
        super().__init__(joint, _joint_trees(joint, forests, self.count))

        grid = self.cells.grid
        self.places = grid.first_class[:, None] + np.arange(grid.scores.shape[1])
        adds = np.zeros((len(grid.roots), len(grid.base)), bool)
        np.put_along_axis(adds, self.places, np.logical_or.reduceat(grid.scores, grid.roots), 1)
        self.scored_by_trees = adds[:, : self.count]
        self.switches = [first + np.arange(grid.width[first]) for first in grid.width.nonzero()[0]]
        self._first_trees = np.cumsum([0, *(len(each.ensemble.roots) for _, each in forests)])[:-1]
        # (members, S): each one's error, which exact leaves avoid if it only adds them up.
        self._tree_errors = np.zeros((len(forests), self.count))
        self._always_errs = np.array([each.ensemble.link_error is not None for _, each in forests])
        self._divisors = np.ones(self.count)
        for turn, (places, trees) in enumerate(forests):
            to_grid = (len(trees.ensemble.roots) + 1) * grid.unit
            self._tree_errors[turn, places] = trees.ensemble.rounding_error() + to_grid
            self._divisors[places] = trees.divisor
            trees.require_readable(self.cells)

        self.is_linear = np.zeros(self.count, bool)
        self._slopes = np.zeros((self.count, job.region.columns.count))
        self._moves = np.zeros(job.region.columns.count, bool)
        for places, model in self._linear:
            self.is_linear[places] = True
            self._slopes[places] = model.slopes
            self._moves |= model.bent
        self._moves |= self._slopes.any(axis=0)
        self._bent = [(places, model) for places, model in self._linear if model.bent.any()]

    def real_scores(self, table: Any) -> np.ndarray:
        return np.hstack([member.real(table) for member in self._members])

    def own_scores(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        sums, _ = self.totals(rows, points)
        values = sums[:, : self.count] * self.cells.grid.unit / self._divisors
        allowed = np.tile(2 * self._tree_errors.sum(axis=0) / self._divisors, (len(rows), 1))
        for places, model in self._linear:
            values[:, places], allowed[:, places] = model.at(rows, points)
        return Scores(values, allowed)

    def rows(self, rows: np.ndarray) -> list[Row]:
        cells = self.cells
        values = self.job.region.values[rows]
        own = cells.of(values)
        scores = np.tile(cells.grid.base[: self.count] * cells.grid.unit, (len(rows), 1))
        rounding = np.zeros_like(scores)
        switches = np.zeros((len(rows), cells.categories, self.count))
        for places, model in self._linear:
            scores[:, places] = model.at(rows, values)[0]
            # Once for the model at the point, and again for each score that we start from.
            rounding[:, places] = (2 + 2 * len(self.switches)) * model.rounding(rows)
        for variables in self.switches if self._linear else ():
            for variable in variables:
                switched = own.copy()
                switched[:, variables] = 2 * variables + (variables == variable)
                points = cells.values(rows, switched)
                for places, model in self._linear:
                    switches[:, variable, places] = model.at(rows, points)[0] - scores[:, places]
        moves = self._moves & ~np.isnan(values)
        fields = self.numbers(rows), own, values, scores, rounding, switches
        return [
            Row._make([row, *(field[at] for field in fields), np.flatnonzero(moves[at])])
            for at, row in enumerate(rows.tolist())
        ]

    def regions(self, rows: np.ndarray, radius: float) -> list[Box]:
        """The box around each of these rows."""
        part = self.job.region[rows]
        low, high = part.box(radius)
        low = self.job.precision.up(low)
        high = self.job.precision.down(high)
        first = self.cells.of(low)
        last = self.cells.of(high)
        for variables in self.switches:
            if len(variables) > 1:
                free = np.ix_(part.switches(self.cells.columns[variables[0]], radius), variables)
                first[free] = 2 * variables
                last[free] = 2 * variables + 1
        return [Box(*ends) for ends in zip(low, high, first, last, strict=True)]

    def reach(self, row: Row, box: Box) -> Reach:
        grid = self.cells.grid
        trees, nodes = walks.reachable(grid, row.features, box.first, box.last)
        starts = trees.first_box[:-1]
        leaves = grid.scores[nodes] * grid.unit
        low = row.scores + self._by_score(np.minimum.reduceat(leaves, starts))
        high = row.scores + self._by_score(np.maximum.reduceat(leaves, starts))
        error = row.rounding
        if len(self._first_trees):
            inexact = np.maximum.reduceat(grid.doubt[nodes], starts[self._first_trees]) > 0
            error = error + (inexact | self._always_errs) @ self._tree_errors
        if self._linear:
            least, most = self.terms(row, row.columns, box.low[row.columns], box.high[row.columns])
            low += least.sum(axis=1)
            high += most.sum(axis=1)
            for allowed in self.allowed_categories(box):
                low += row.switches[allowed].min(axis=0)
                high += row.switches[allowed].max(axis=0)
        return Reach(trees, leaves, error, Ranges(low - error, high + error))

    def leaf_gains(self, reach: Reach, weights: np.ndarray) -> np.ndarray:
        """(B,): what each leaf adds to a weighted sum of the scores."""
        padded = np.append(weights, np.zeros(self.places.shape[1]))
        by_leaf = np.repeat(padded[self.places], np.diff(reach.trees.first_box), axis=0)
        return np.einsum("bw,bw->b", reach.leaves, by_leaf)

    def allowed_categories(self, box: Box) -> list[np.ndarray]:
        """For each column that has a category among the grid's, the variables that it may take."""
        allowed = [each[box.last[each] == 2 * each + 1] for each in self.switches]
        return [each for each in allowed if len(each)]

    def terms(
        self, row: Row, columns: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(S, m) twice: the least and the most that each score gains from each of m columns."""
        at_low = self._slopes[:, columns] * (low - row.values[columns])
        at_high = self._slopes[:, columns] * (high - row.values[columns])
        least, most = self._bent_terms(row, columns, low, high)
        return least + np.minimum(at_low, at_high), most + np.maximum(at_low, at_high)

    def gains(
        self, row: Row, weights: np.ndarray, columns: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """(m,): the most that a weighted sum of the scores gains from each of m columns."""
        slopes = weights @ self._slopes[:, columns]
        gains = slopes * (np.where(slopes > 0, high, low) - row.values[columns])
        if self._bent:
            least, most = self._bent_terms(row, columns, low, high)
            gains += np.maximum(weights, 0) @ most + np.minimum(weights, 0) @ least
        return gains

    def _bent_terms(
        self, row: Row, columns: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        least = np.zeros((self.count, len(columns)))
        most = np.zeros_like(least)
        for places, model in self._bent:
            bent = model.bent[columns]
            ends = model.term_range(row.position, columns[bent], low[bent], high[bent])
            least[places, bent], most[places, bent] = ends
        return least, most

    def _by_score(self, values: np.ndarray) -> np.ndarray:
        """(S,): the sums of (T, W) values. They are whole units, so nothing is rounded."""
        return np.bincount(self.places.ravel(), values.ravel(), self.count)[: self.count]


def score_count(member: TracedTrees | LinearScores) -> int:
    return len(member.ensemble.base if isinstance(member, TracedTrees) else member.biases)


def _joint_job(job: Job, forests: list[tuple[slice, TracedTrees]]) -> Job:
    """The job of a model that gets the user's table, and runs each member's steps itself."""
    has_steps = any(trees.fitted.steps for _, trees in forests)
    return job.about(Member([_AsGiven()] if has_steps else [], job.fitted.final), job.lineage)


def _joint_trees(job: Job, forests: list[tuple[slice, TracedTrees]], count: int) -> TracedTrees:
    def read(table: Any) -> np.ndarray:
        parts = [trees.fitted.through_steps(trees.read, table) for _, trees in forests]
        return np.hstack(parts or [np.empty((table.shape[0], 0))])

    ensemble = side_by_side(
        [trees.ensemble for _, trees in forests],
        [len(trees.features) for _, trees in forests],
        [places.start for places, _ in forests],
        count,
    )
    features = [feature for _, trees in forests for feature in trees.features]
    return TracedTrees(fitted=job.fitted, ensemble=ensemble, features=features, read=read)
