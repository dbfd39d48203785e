"""Branch and bound on the inputs, for a model that is no plain sum of trees.

In a box, each member's scores have a range, and over those ranges a line lies above the wrong
class's lead. A line in the scores is again a sum of trees, which the tree search decides exactly.
If its point does not fool the model, the box is split, and the lines get tighter. A `Separable`
lead needs no line, since the tree search follows its curves.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from lightning_robust.estimators.bracketing import RELATIVE_TOLERANCE
from lightning_robust.estimators.formulas import Line, Ranges, score_pair
from lightning_robust.estimators.head import Goal, Lead
from lightning_robust.estimators.mixture import Box, Mixture, Reach, Row
from lightning_robust.estimators.separable import NO_TERM, Separable
from lightning_robust.trees.boxes import Boxes, joined, one_category
from lightning_robust.trees.branching import FOUND, SAFE, solve
from lightning_robust.trees.search import CLOSED
from lightning_robust.trees.state import NO_PRICES, Curves, Question

LINES = 3  # that are tried in a box, each tight at the point that the last one led to
LINE_WORK = 150_000  # what the Python around one line costs
MODEL_WORK = 3_000_000  # and one call of the model itself
GAIN_BITS = 46  # A sum of gains fits in these, and the grid's own scores stay whole.
SLACK = 1e-12  # of the size of a line's terms, for our own rounding


class _Outcome(Enum):
    SAFE = auto()
    FOUND = auto()
    OPEN = auto()
    OUT_OF_WORK = auto()


@dataclass(kw_only=True)
class MixtureSearch:
    """What is known about one correctly classified row. Each call goes on from there.

    Attributes:
        region: The box that the threat's radius allows.
        errs_at: Asks the model itself whether it is wrong at a point.
        separable: Gives a lead as a sum of curves, if it is one.
        tolerance: The width at which bisection ends. With 0 it is a share of the radius.
        lower: No point that is nearer than this is misclassified.
        upper, point: The nearest misclassified point found, and its distance.
        corner: The last point that a line found worst, and that was no error.
    """

    row: int
    mixture: Mixture
    own: Row
    region: Box
    goals: list[Goal]
    separable: Callable[[Lead], Separable | None]
    radius: float
    errs_at: Callable[[np.ndarray], bool]
    stop: np.ndarray
    tolerance: float = 0.0
    lower: float = 0.0
    upper: float = math.inf
    point: np.ndarray | None = None
    corner: np.ndarray | None = None
    margin: float = math.nan
    _work: float = 0.0
    # The radius that is being decided, the boxes that wait, and whether rounding decides some box.
    _tried: float = math.nan
    _waiting: list[tuple[Box, Goal]] = field(default_factory=list)
    _stuck: bool = False
    _tried_just_below: bool = False

    def decide(self, work: float) -> bool:
        """Prove or refute the row at the radius, and say if no more work would help."""
        self._work = work
        return self._ask(self.radius, 0.0) is not _Outcome.OUT_OF_WORK

    def measure(self, work: float) -> bool:
        """Close the bracket on the row's radius, and say if no more work would help."""
        self._work = work
        steps = self._steps()
        too_hard = math.inf
        is_final = True
        turn = 0
        while self._work > 0 and not self.stop[0]:
            radius = self._next_radius(steps, too_hard, turn)
            if radius is None:
                return is_final or self.lower >= self.upper * (1 - CLOSED)
            # Half of the work is kept for easier radii, unless there is no other left to try.
            is_last = steps is not None and radius == self.lower
            outcome = self._ask(radius, 0.0 if is_last else self._work / 2)
            if outcome is _Outcome.SAFE and steps is not None:
                self.lower = float(steps[np.searchsorted(steps, self.lower)])
            elif outcome in (_Outcome.OPEN, _Outcome.OUT_OF_WORK):
                too_hard = radius
                is_final = is_final and outcome is _Outcome.OPEN
            turn += 1
        return False

    def _steps(self) -> np.ndarray | None:
        """The radii at which the model can begin to err, if it has only so many."""
        if len(self.own.columns) or self._is_ball:
            return None
        box = self.region
        costs = self.mixture.cells.costs(self.row, self.own.cells, box.first, box.last)
        steps = np.unique(costs[(costs > 0) & (costs <= self.radius)])
        return np.append(steps, math.nextafter(self.radius, math.inf))

    def _next_radius(self, steps: np.ndarray | None, too_hard: float, turn: int) -> float | None:
        if self.lower > self.radius:
            return None
        ceiling = min(self.upper, too_hard)
        # Without a witness the radius grows by doubling, since small boxes are quick.
        if steps is not None:
            first, end = np.searchsorted(steps, [self.lower, ceiling])
            self.lower = min(float(steps[first]), self.upper)
            if ceiling > self.radius:
                return min(
                    float(steps[min(2 * first + len(steps) // 16, len(steps) - 1)]), self.radius
                )
            return float(steps[(first + end) // 2]) if first < end else None
        if ceiling > self.radius:
            return min(max(2 * self.lower, self.radius / 16), self.radius)
        width = ceiling - self.lower
        if width <= max(CLOSED * ceiling, 1e-12 * self.radius):
            return None
        # A witness at a threshold or at a whole number is often the nearest one.
        are_whole = not self._is_ball and self.mixture.job.region.integer[self.own.columns].all()
        if are_whole and ceiling == self.upper:
            return math.nextafter(ceiling, 0) if turn % 2 else (self.lower + ceiling) / 2
        is_narrow = width <= (self.tolerance or RELATIVE_TOLERANCE * ceiling)
        if ceiling == self.upper and (turn % 4 == 3 or is_narrow) and not self._tried_just_below:
            self._tried_just_below = is_narrow
            return ceiling * (1 - CLOSED / 2)
        return None if is_narrow else (self.lower + ceiling) / 2

    @property
    def _is_ball(self) -> bool:
        """Whether the region is smaller than its box."""
        return self.mixture.job.region.threat.norm != "linf"

    @np.errstate(all="ignore")
    def _ask(self, radius: float, reserve: float) -> _Outcome:
        """Is a point within this radius misclassified? It stops once only `reserve` is left."""
        if radius != self._tried:
            box = self.region
            if radius != self.radius:
                box = self.mixture.regions(np.array([self.row]), radius)[0]
            self._tried = radius
            self._waiting = [(box, goal) for goal in self.goals]
            self._stuck = False
        last_box = None
        while self._waiting:
            if self._work <= reserve or self.stop[0]:
                return _Outcome.OUT_OF_WORK
            box, goal = self._waiting.pop()
            if box is not last_box:
                last_box = box
                reach = self.mixture.reach(self.own, box)
            outcome = self._settle(box, reach, goal, reserve)
            if outcome is _Outcome.OUT_OF_WORK:
                self._waiting.append((box, goal))
                return outcome
            if outcome is _Outcome.FOUND:
                self._tried = math.nan
                return outcome
        if self._stuck:
            return _Outcome.OPEN
        self.lower = max(self.lower, math.nextafter(radius, math.inf))
        return _Outcome.SAFE

    def _settle(self, box: Box, reach: Reach, goal: Goal, reserve: float) -> _Outcome:
        """Prove the box, find an error in it, or put its halves on the waiting list."""
        self._work -= LINE_WORK + len(reach.leaves)
        if not all(lead.is_possible(reach.ranges) for lead in goal):
            return _Outcome.SAFE
        if self._is_ball and self._distance(self._nearest(box)) > self._tried:
            return _Outcome.SAFE
        near = None
        curves = self.separable(goal[0]) if len(goal) == 1 else None
        if curves is not None:
            outcome, cells = self._along_curves(box, reach, curves, reserve)
            if outcome != FOUND:
                return _Outcome.SAFE if outcome == SAFE else _Outcome.OUT_OF_WORK
            point = self._point(box, cells, curves.weights.sum(axis=0))
            near = self._ranges_at(point)
            if self._accept(point, near, goal):
                return _Outcome.FOUND
            self.corner = point
            # Only a line sees that two linear models want a column at different ends.
            if curves.is_linear.sum() < 2:
                line = Line(reach.ranges, near)
                goal[0].formula.add_to(line, 1.0)
                self._waiting += [(half, goal) for half in self._halves(box, reach, line, point)]
                return _Outcome.OPEN
        tried: list[Lead] = []
        for _ in range(LINES + (len(goal) > 1)):
            # Where all leads of a goal are positive, so is the sum of any of them.
            weakest = min(goal, key=lambda lead: (near or reach.ranges)[lead.formula].high)
            tried = [*tried, weakest] if len(goal) > 1 else [weakest]
            line = Line(reach.ranges, near)
            outcome, cells = self._above(box, reach, line, tried, reserve)
            if outcome != FOUND:
                return _Outcome.SAFE if outcome == SAFE else _Outcome.OUT_OF_WORK
            point = self._point(box, cells, line.slopes)
            near = self._ranges_at(point)
            if self._accept(point, near, goal):
                return _Outcome.FOUND
            is_same = self.corner is not None and np.array_equal(point, self.corner, equal_nan=True)
            self.corner = point
            if is_same or (len(goal) == 1 and not line.gaps.any()):
                break
        halves = self._halves(box, reach, line, point)
        self._waiting += [(half, goal) for half in halves]
        return _Outcome.OPEN

    def _above(
        self, box: Box, reach: Reach, line: Line, leads: list[Lead], reserve: float
    ) -> tuple[int, np.ndarray]:
        """Put the line above the sum of the leads, and search for cells in which it reaches 0."""
        mixture = self.mixture
        for lead in leads:
            lead.formula.add_to(line, 1.0)
        weights = line.slopes
        parts, linear_gains, fixed = self._linear_groups(box, weights)
        boxes = joined([reach.trees, *parts])
        gains = np.concatenate([mixture.leaf_gains(reach, weights), *linear_gains])
        starts = boxes.first_box[:-1]
        best = np.maximum.reduceat(gains, starts)
        worst = np.minimum.reduceat(gains, starts)
        size = np.maximum(best, -worst).sum() + np.abs(weights * self.own.scores).sum()
        error = np.abs(weights) @ reach.error
        start = weights @ self.own.scores + fixed.sum()

        # A difference of exact sums needs no allowance, so that its ties can be proved.
        is_exact = len(set(leads)) == 1 and score_pair(leads[0].formula) is not None
        is_exact = is_exact and error == 0 and not weights[mixture.is_linear].any()
        if not is_exact:
            start += line.offset + error + SLACK * (size + np.abs(fixed).sum() + abs(line.offset))
        own = self._own_cells(box)
        if not np.isfinite(start + size) or start > 2 * size:
            start = 2 * size + 1e-300
        if start < -2 * size:
            return SAFE, own
        if not np.isfinite(size):
            return FOUND, own
        unit = 2.0 ** (math.frexp(max(size, 1e-280))[1] - GAIN_BITS)
        needed = math.floor(-start / unit) + (is_exact and not leads[0].wins_tie)
        whole = np.ceil(gains / unit).astype(np.int64)
        is_rule = np.arange(len(starts)) >= len(mixture.places)
        searched = (worst < best) | is_rule
        needed -= int(whole[starts[~searched]].sum())
        groups = np.flatnonzero(searched)
        question = Question(own, box.first, box.last, NO_PRICES, 0.0, groups, whole, needed)
        return self._solve(boxes, question, reserve)

    def _along_curves(
        self, box: Box, reach: Reach, lead: Separable, reserve: float
    ) -> tuple[int, np.ndarray]:
        """Search for cells in which the curves may add up to enough."""
        mixture = self.mixture
        count = len(lead.terms)
        parts = [reach.trees]
        all_gains = [mixture.leaf_gains(reach, lead.weights[~lead.is_linear].sum(axis=0))]
        all_owners = [lead.owners]
        tops = lead.weights @ self.own.scores
        sizes = np.abs(tops)
        for term in np.flatnonzero(lead.is_linear):
            more, gains_of_more, fixed = self._linear_groups(box, lead.weights[term])
            parts += more
            all_gains += gains_of_more
            all_owners += [np.full(len(part.first_box) - 1, term) for part in more]
            tops[term] += fixed.sum()
            sizes[term] += np.abs(fixed).sum()
        for allowed in mixture.allowed_categories(box):
            if len(allowed) > 1:
                parts.append(one_category(allowed, mixture.cells.grid.first_cell))
                all_gains.append(np.zeros(len(allowed)))
                all_owners.append(np.array([count]))
        boxes = joined(parts)
        gains = np.concatenate(all_gains)
        owners = np.concatenate(all_owners)

        def by_term(values: np.ndarray) -> np.ndarray:
            return np.bincount(owners - NO_TERM, values, count + 2)[1:-1]

        best = np.maximum.reduceat(gains, boxes.first_box[:-1])
        spans = best - np.minimum.reduceat(gains, boxes.first_box[:-1])
        # Sums of leaves are exact, so that their ties can be proved.
        rounding = SLACK * lead.is_linear * (sizes + by_term(np.abs(best) + spans))
        tops += by_term(best) + np.abs(lead.weights) @ reach.error + rounding
        tables = lead.tables(reach.ranges, tops, by_term(spans))
        own = self._own_cells(box)
        if tables is None:
            return FOUND, own
        groups = np.flatnonzero((spans > 0) & (owners != NO_TERM) | (owners == count))
        groups = groups[np.argsort(owners[groups], kind="stable")]
        counts = np.diff(boxes.first_box)
        units = np.append(tables.units, 1.0)[owners]
        whole = np.ceil((gains - np.repeat(best, counts)) / np.repeat(units, counts))
        question = Question(
            own, box.first, box.last, NO_PRICES, 0.0, groups, whole.astype(np.int64), tables.needed
        )
        return self._solve(boxes, question, reserve, tables.curves(owners[groups]))

    def _solve(
        self, boxes: Boxes, question: Question, reserve: float, curves: Curves | None = None
    ) -> tuple[int, np.ndarray]:
        work = self._work - reserve + LINE_WORK
        outcome, cells, spent = solve(boxes, question, work, self.stop, curves)
        self._work -= spent + LINE_WORK
        return outcome, cells

    def _linear_groups(
        self, box: Box, weights: np.ndarray
    ) -> tuple[list[Boxes], list[np.ndarray], np.ndarray]:
        """The weighted linear scores as groups of boxes, their gains, and the gains without a box.

        A linear model's term in a column is like a tree with a leaf for each cell.
        """
        mixture = self.mixture
        cells = mixture.cells
        parts = []
        gains: list[np.ndarray] = []
        fixed = [np.zeros(1)]
        for allowed in mixture.allowed_categories(box):
            if len(allowed) > 1:
                parts.append(one_category(allowed, cells.grid.first_cell))
            (gains if len(allowed) > 1 else fixed).append(self.own.switches[allowed] @ weights)

        columns = self.own.columns
        if len(columns):
            is_cut = (box.first < box.last) & np.isin(cells.columns, columns)
            variables = np.flatnonzero(is_cut)
            uncut = np.setdiff1d(columns, cells.columns[variables]) if len(variables) else columns
            fixed.append(mixture.gains(self.own, weights, uncut, box.low[uncut], box.high[uncut]))
            if len(variables):
                each_cell = _each_cell(variables, box)
                variable, cell, _ = each_cell.sides.T
                column = cells.columns[variable]
                low = np.maximum(box.low[column], cells.least[cell])
                high = np.minimum(box.high[column], cells.greatest[cell])
                parts.append(each_cell)
                gains.append(mixture.gains(self.own, weights, column, low, high))
        return parts, gains, np.concatenate(fixed)

    def _own_cells(self, box: Box) -> np.ndarray:
        """The cells of the box that are nearest to the row."""
        cells = np.minimum(np.maximum(self.own.cells, box.first), box.last)
        for allowed in self.mixture.allowed_categories(box):
            if not (cells[allowed] % 2).any():
                cells[allowed[0]] += 1
        return cells

    def _nearest(self, box: Box, cells: np.ndarray | None = None) -> np.ndarray:
        """The point of the box, or of some of its cells, that is nearest to the row."""
        cells = self._own_cells(box) if cells is None else cells
        point = self.mixture.cells.values(np.array([self.row]), cells[None])[0]
        return np.where(self.mixture.job.moving, point.clip(box.low, box.high), point)

    def _point(self, box: Box, cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The point of these cells that the linear models' weighted scores like best."""
        mixture = self.mixture
        point = self._nearest(box, cells)
        columns = self.own.columns
        if len(columns):
            numeric = slice(mixture.cells.categories, None)
            cut = mixture.cells.columns[numeric]
            low = box.low.copy()
            high = box.high.copy()
            low[cut] = np.maximum(low[cut], mixture.cells.least[cells[numeric]])
            high[cut] = np.minimum(high[cut], mixture.cells.greatest[cells[numeric]])
            tries = np.stack([point[columns], low[columns], high[columns]])
            flat = tries.ravel()
            gains = mixture.gains(self.own, weights, np.tile(columns, 3), flat, flat)
            point[columns] = tries[gains.reshape(3, -1).argmax(axis=0), np.arange(len(columns))]
        if self._is_ball:
            rows = np.array([self.row])
            inside = mixture.job.region[rows].project(point[None], self._tried)
            point = mixture.job.rounded(rows, inside)[0]
        return point

    def _ranges_at(self, point: np.ndarray) -> Ranges:
        cells = self.mixture.cells.of(point[None])[0]
        return self.mixture.reach(self.own, Box(point, point, cells, cells)).ranges

    def _distance(self, point: np.ndarray) -> float:
        return float(self.mixture.job.region[self.row : self.row + 1].distances(point[None])[0])

    def _accept(self, point: np.ndarray, ranges: Ranges, goal: Goal) -> bool:
        """Keep the point if it is misclassified. Close calls go to the model itself."""
        if not all(lead.is_possible(ranges) for lead in goal):
            return False
        if not all(lead.is_certain(ranges) for lead in goal):
            self._work -= MODEL_WORK
            if not self.errs_at(point):
                return False
        distance = self._distance(point)
        if distance < self.upper:
            self.point = point
            self.upper = distance
        return True

    def _halves(self, box: Box, reach: Reach, line: Line, point: np.ndarray) -> list[Box]:
        """Split where that narrows the scores most that keep the line loose. The point's is last.

        There are no halves if the members score the whole box alike: the point then stands for it.
        """
        mixture = self.mixture
        cells = mixture.cells
        low, high = reach.ranges.scores
        widths = np.maximum(high - low, 1e-300)
        looseness = np.nan_to_num(line.gaps + 0.05 * np.abs(line.slopes) * widths, posinf=1.0)
        weights = (looseness + 1e-9 * looseness.max() + 1e-100) / widths

        # Each tree with several leaves votes for the variable that it tests first.
        first_box, first_side, sides = reach.trees
        starts = first_box[:-1]
        spans = np.maximum.reduceat(reach.leaves, starts) - np.minimum.reduceat(
            reach.leaves, starts
        )
        padded = np.append(weights, np.zeros(mixture.places.shape[1]))
        voters = np.flatnonzero(np.diff(first_box) > 1)
        votes = (spans * padded[mixture.places]).sum(axis=1)[voters] + 1e-300
        tested, _, cuts = sides[first_side[starts[voters]]].T
        merits = np.zeros(len(box.first) + 1)
        np.add.at(merits, tested, votes)
        for allowed in mixture.allowed_categories(box):
            changes = self.own.switches[allowed]
            if (changes != changes[0]).any():
                outlier = (np.abs(changes - changes.mean(axis=0)) @ weights).argmax()
                merits[allowed[outlier]] += np.ptp(changes, axis=0) @ weights + 1e-300

        columns = self.own.columns[box.low[self.own.columns] < box.high[self.own.columns]]
        if len(columns):
            least, most = mixture.terms(self.own, columns, box.low[columns], box.high[columns])
            effects = weights @ (most - least)
            if ((most - least).sum(axis=1) > reach.error).any() and effects.max() > merits.max():
                column = columns[effects.argmax()]
                return self._cut(box, column, box.low[column] / 2 + box.high[column] / 2, point)
        variable = int(merits.argmax())
        if merits[variable] == 0:
            # What is left of a linear score is its rounding, of which one point says nothing.
            self._stuck = self._stuck or len(columns) > 0
            return []
        if variable < cells.categories:
            return self._choose(box, variable, point)
        cut = cuts[np.where(tested == variable, votes, 0).argmax()]
        return self._cut(box, cells.columns[variable], cells.greatest[cut], point)

    def _cut(self, box: Box, column: int, value: float, point: np.ndarray) -> list[Box]:
        """The parts of the box in which a column is at most a value, and above it."""
        mixture = self.mixture
        at = np.array([column])
        below_end = np.array([min(value, math.nextafter(box.high[column], -math.inf))])
        below_end = mixture.job.precision.down(below_end, at)
        high = box.high.copy()
        low = box.low.copy()
        high[column] = below_end[0]
        low[column] = mixture.job.precision.above(below_end, at)[0]
        first, last = mixture.cells.of(np.stack([low, high]))
        categories = slice(mixture.cells.categories)
        first[categories] = box.first[categories]
        last[categories] = box.last[categories]
        below = replace(box, high=high, last=last)
        above = replace(box, low=low, first=first)
        return [above, below] if point[column] <= high[column] else [below, above]

    def _choose(self, box: Box, variable: int, point: np.ndarray) -> list[Box]:
        """The parts of the box with one category, and without it."""
        allowed = next(each for each in self.mixture.allowed_categories(box) if variable in each)

        def among(kept: np.ndarray) -> Box:
            first = box.first.copy()
            last = box.last.copy()
            last[allowed] = 2 * allowed
            last[kept] += 1
            first[kept] += len(kept) == 1
            return replace(box, first=first, last=last)

        halves = [among(allowed[allowed != variable]), among(np.array([variable]))]
        has_it = self.mixture.cells.of(point[None])[0, variable] % 2 == 1
        return halves if has_it else halves[::-1]


def _each_cell(variables: np.ndarray, box: Box) -> Boxes:
    """A group for each of these variables, with a box for each of its cells."""
    counts = box.last[variables] - box.first[variables] + 1
    first_box = np.append(0, counts.cumsum())
    cells = np.arange(first_box[-1]) + np.repeat(box.first[variables] - first_box[:-1], counts)
    sides = np.stack([np.repeat(variables, counts), cells, cells], axis=1)
    return Boxes(first_box, np.arange(len(cells) + 1), sides)
