"""The search around one row: at one radius, or for the smallest radius that breaks it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_robust.trees import walks
from lightning_robust.trees.boxes import Boxes, joined, one_category, outside
from lightning_robust.trees.branching import FOUND, SAFE, UNKNOWN, solve
from lightning_robust.trees.grid import Grid
from lightning_robust.trees.state import NO_PRICES, Question

MAX_CLOSE_CALLS = 64  # cells in one decision that only the model itself can settle
ASK_WORK = 20_000  # what the Python around one question costs
CLOSED = 1e-8  # the relative width at which a bracket counts as an exact radius
_OUT_OF_REACH = 2**60  # of any sum of scores


class Goal(NamedTuple):
    """The model is wrong where one score leads another by enough, in the grid's unit.

    Attributes:
        rising, falling: The places of the two scores. The place -1 stands for a score of 0.
        possible: The least lead at which it may be wrong.
        certain: The least at which it surely is.
    """

    rising: int
    falling: int
    possible: int
    certain: int

    @classmethod
    def beyond(cls, unit: float, rising: int, falling: int, safe: float, broken: float) -> "Goal":
        """For a model that is right up to the lead `safe`, and wrong from `broken` on."""
        reach = _OUT_OF_REACH * unit
        possible = int(min(max(safe, -reach), reach) // unit) + 1
        certain = -int(-min(max(broken, -reach), reach) // unit)
        return cls(rising, falling, possible, certain)

    def lead(self, scores: np.ndarray) -> int:
        rising = scores[self.rising] if self.rising >= 0 else 0
        falling = scores[self.falling] if self.falling >= 0 else 0
        return int(rising - falling)

    def shortfall(self, scores: np.ndarray) -> int:
        return self.possible - self.lead(scores)


class _Query(NamedTuple):
    """The points that one question is about.

    Attributes:
        low, high: (V,). The ends of their box, as cells.
        costs: The radius from which each cell is allowed. None for the whole region's box.
        ball: The radius of a ball that they must lie in as well, if any.
    """

    low: np.ndarray
    high: np.ndarray
    costs: np.ndarray | None = None
    ball: float | None = None


@dataclass(kw_only=True)
class RowSearch:
    """What is known about one row on which the model is right. Each call goes on from there.

    Attributes:
        row: Its place among the caller's rows.
        features: (F,). The model's own features of the row.
        own, low, high: (V,). Each variable's own cell, and the ends that the radius allows.
        order: The threat's norm over the variables: 1, 2 or infinity.
        goals: The ways in which the model can be wrong, likeliest first.
        costs: Gives the radius from which each of the grid's cells is allowed.
        errs_at: Asks the model itself whether it is wrong at a point.
        lower: No point that is nearer than this is misclassified.
        upper, point: The distance of the nearest misclassified point found, and its cells.
        margin: How far all goals stay away at least, at the radius, in the grid's unit, or NaN.
        corner: The cells that looked worst in the last box that was proved.
    """

    row: int
    grid: Grid
    features: np.ndarray
    own: np.ndarray
    low: np.ndarray
    high: np.ndarray
    radius: float
    order: float
    goals: list[Goal]
    costs: Callable[[], np.ndarray]
    errs_at: Callable[[np.ndarray], bool]
    stop: np.ndarray
    lower: float = 0.0
    upper: float = math.inf
    point: np.ndarray | None = None
    margin: float = math.nan
    corner: np.ndarray | None = None
    work: float = 0.0

    def decide(self, work: float) -> bool:
        """Prove or refute the row at the radius, and say if that is done."""
        if self.order < math.inf:
            return self._bisect(work, until=self.radius)
        self.work = work
        outcome = self._ask(_Query(self.low, self.high))
        if outcome == SAFE:
            self.lower = math.nextafter(self.radius, math.inf)
        return outcome != UNKNOWN

    def measure(self, work: float) -> bool:
        """Close the bracket on the row's radius, and say if that is done."""
        if self.order < math.inf:
            return self._bisect(work, until=0.0)
        costs = self.costs()
        # The radius is the cost of some cell, so only those need trying.
        steps = np.unique(costs[(costs > 0) & (costs <= self.radius)])
        steps = np.append(steps, math.nextafter(self.radius, math.inf))
        self.work = work
        start = int(np.searchsorted(steps, self.lower))
        too_hard: list[int] = []
        while self.work > 0 and not self.stop[0]:
            self.lower = float(steps[start])
            end = min(int(np.searchsorted(steps, self.upper)), len(steps) - 1)
            if start >= end:
                return True
            # Around a radius that was too hard, the two ends close in by turns.
            hard = [at for at in too_hard if start <= at < end]
            gaps = [(start, min(hard)), (max(hard) + 1, end)] if hard else [(start, end)]
            first, last = max(gaps, key=lambda gap: gap[1] - gap[0])
            at = (first + last) // 2 if first < last else end - 1
            if self.point is None and not hard:
                # Without a witness the radius grows by doubling, since small boxes are quick.
                at = min(end - 1, 2 * start + len(steps) // 16)
            is_only_choice = first >= last or end - start == 1
            outcome = self._ask(self._within(costs, steps[at]), 1 if is_only_choice else 1 / 3)
            if outcome == SAFE:
                start = at + 1
            elif outcome == UNKNOWN:
                too_hard.append(at)
        self.lower = float(steps[start])
        return self.lower >= min(self.upper, steps[-1])

    def _bisect(self, work: float, until: float) -> bool:
        """L1 and L2: narrow the bracket until a witness is within `until`, or the ends meet."""
        costs = self.costs()
        self.work = work
        hard: list[float] = []
        radius = self.radius
        while self.work > 0 and not self.stop[0]:
            outcome = self._ask(self._within(costs, radius)._replace(ball=radius), 1 / 4)
            if outcome == SAFE:
                self.lower = max(self.lower, math.nextafter(radius, math.inf))
            nearer = self.upper * (1 - 1e-9)
            if self.upper <= until or self.lower > min(nearer, self.radius):
                return True
            if outcome == UNKNOWN or (outcome == FOUND and self.upper > radius):
                hard.append(radius)
                # A box is searched much faster than a ball, and its witness may lie in the ball.
                self._ask(self._within(costs, radius / 2 ** len(hard)), 1 / 16)
            ceiling = min([self.radius, self.upper, *(r for r in hard if r > self.lower)])
            if until:
                radius = self.radius
            elif ceiling == self.upper and (outcome == SAFE or self.lower > 0.8 * ceiling):
                radius = nearer
            else:
                radius = (self.lower + ceiling) / 2
            if len(hard) > (3 if until else 12):
                break
        return self.upper <= until

    def _within(self, costs: np.ndarray, radius: float) -> _Query:
        """The box of the cells whose cost is within a radius."""
        # The ends stand in for a variable that has no such cell.
        cells = np.concatenate(([-1], (costs <= radius).nonzero()[0], [len(costs)]))
        starts = cells.searchsorted(self.grid.first_cell)
        low = np.minimum(np.maximum(cells[starts[:-1]], self.low), self.own)
        high = np.minimum(np.maximum(cells[starts[1:] - 1], self.own), self.high)
        return _Query(low, high, costs)

    def _ask(self, query: _Query, share: float = 1.0) -> int:
        """Is the model wrong at one of these points? It spends at most a share of the work."""
        grid = self.grid
        trees, leaves = walks.reachable(grid, self.features, query.low, query.high)
        rules = [
            one_category(first + np.arange(grid.width[first]), grid.first_cell)
            for first in grid.width.nonzero()[0]
            if query.low[first] < query.high[first]
        ]
        boxes = joined([trees, *rules])
        prices = NO_PRICES
        budget = 0.0
        if query.ball is not None and query.costs is not None:
            prices = (query.costs / (query.ball or 1.0)) ** self.order
            budget = 1 + 1e-11  # The allowance covers the rounding of a sum of prices.
        is_whole_region = query.costs is None or query.ball == self.radius
        answer = SAFE
        close_calls = 0
        least_needed = math.inf
        worst = None
        reserve = self.work * (1 - share)
        for turn, goal in enumerate(self.goals):
            is_last = turn == len(self.goals) - 1
            most, gains, groups = walks.gains(grid, trees, leaves, goal.rising, goal.falling)
            # Gains count from each tree's best leaf, so none is above 0.
            needed = goal.shortfall(grid.base) - most - grid.base_doubt
            if needed < least_needed:
                least_needed = needed
                worst = gains, groups
            if is_whole_region and is_last:
                # One unit is for a tie, and one for a forest's rounding as it divides.
                self.margin = float(least_needed - 2)
            self.work -= len(gains) + ASK_WORK
            while needed <= 0:
                question = Question(
                    self.own, query.low, query.high, prices, budget, groups, gains, needed
                )
                allowed = (self.work - reserve) / (1 if is_last else 2)
                question = _with_rules(question, trees, boxes)
                outcome, point, spent = solve(boxes, question, allowed, self.stop)
                self.work -= spent
                if outcome == SAFE:
                    break
                if outcome == UNKNOWN or close_calls == MAX_CLOSE_CALLS:
                    answer = UNKNOWN
                    break
                if self._accept(point, goal, query.costs):
                    return FOUND
                # The model is right there, and so wherever the trees reach the same leaves.
                close_calls += 1
                settled = walks.same_leaves(grid, self.features, point)
                boxes = joined([boxes, outside(settled, query.low, query.high)])
        if answer == SAFE and worst is not None:
            self.corner = walks.towards_best(grid, trees, *worst, self.own)
        return answer

    def _accept(self, point: np.ndarray, goal: Goal, costs: np.ndarray | None) -> bool:
        """Keep a point, with as few changes as it needs, unless the model is right on it."""
        grid = self.grid
        moved = np.flatnonzero(point != self.own)
        if costs is not None:
            moved = moved[np.argsort(-costs[point[moved]], kind="stable")]
        if len(grid.category_features):
            firsts = np.flatnonzero(grid.width)
            column = firsts[np.searchsorted(firsts, moved, side="right") - 1]
            moved = np.where(moved < len(grid.category_features), column, moved)
        needed = goal.certain - goal.lead(grid.base) + grid.base_doubt
        scores = goal.rising, goal.falling
        sure = walks.pull_back(grid, self.features, self.own, point, moved, scores, needed)
        if not sure and not self.errs_at(point):
            return False
        distance = self.radius
        if costs is not None:
            distance = float(np.linalg.norm([0.0, *costs[point[point != self.own]]], self.order))
        if distance < self.upper:
            self.point = point
            self.upper = distance
        return True


def _with_rules(question: Question, trees: Boxes, boxes: Boxes) -> Question:
    """The groups after the trees gain nothing, but a point must lie in a box of each."""
    if boxes is trees:
        return question
    rules = np.arange(len(trees.first_box), len(boxes.first_box)) - 1
    gains = np.pad(question.gains, (0, boxes.first_box[-1] - trees.first_box[-1]))
    return question._replace(groups=np.append(question.groups, rules), gains=gains)
