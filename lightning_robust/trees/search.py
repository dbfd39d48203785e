"""The search around one row: at one radius, or for the smallest radius that breaks it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_robust.trees import walks
from lightning_robust.trees.boxes import Boxes, joined, one_category, outside
from lightning_robust.trees.branching import FOUND, SAFE, UNKNOWN, solve
from lightning_robust.trees.grid import Grid
from lightning_robust.trees.state import Question

MAX_CLOSE_CALLS = 64  # cells in one decision that only the model itself can settle
ASK_WORK = 20_000  # what the Python around one question costs
_NO_PRICES = np.empty(0)


@dataclass(kw_only=True)
class RowSearch:
    """What is known about one correctly classified row. Each call goes on from there.

    Attributes:
        row: Its place among the caller's rows.
        features: (F,). The model's own features of the row.
        own, low, high: (V,). Each variable's own cell, and the ends that the radius allows.
        order: The threat's norm over the variables: 1, 2 or infinity.
        rivals: The other classes, likeliest first.
        costs: Gives the radius from which each of the grid's cells is allowed.
        errs_at: Asks the model itself whether it is wrong at a point.
        lower: No point that is nearer than this is misclassified.
        upper, point: The distance of the nearest misclassified point found, and its cells.
        margin: A lower bound on the label's least lead at the radius, in the grid's unit, or NaN.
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
    label: int
    rivals: list[int]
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
        outcome = self._ask(self.low, self.high, None)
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
        unknown: list[int] = []
        while self.work > 0 and not self.stop[0]:
            self.lower = float(steps[start])
            end = min(int(np.searchsorted(steps, self.upper)), len(steps) - 1)
            if start >= end:
                return True
            # Around a radius that was too hard, the two ends close in by turns.
            hard = [at for at in unknown if start <= at < end]
            gaps = [(start, min(hard)), (max(hard) + 1, end)] if hard else [(start, end)]
            first, last = max(gaps, key=lambda gap: gap[1] - gap[0])
            at = (first + last) // 2 if first < last else end - 1
            if self.point is None and not hard:
                at = min(end - 1, 2 * start + len(steps) // 16)
            alone = first >= last or end - start == 1
            outcome = self._ask(*self._within(costs, steps[at]), costs, share=1 if alone else 1 / 3)
            if outcome == SAFE:
                start = at + 1
            elif outcome == UNKNOWN:
                unknown.append(at)
        self.lower = float(steps[start])
        return self.lower >= min(self.upper, steps[-1])

    def _bisect(self, work: float, until: float) -> bool:
        """L1 and L2: narrow the bracket until a witness is within `until`, or the ends meet."""
        costs = self.costs()
        self.work = work
        hard: list[float] = []
        radius = self.radius
        while self.work > 0 and not self.stop[0]:
            outcome = self._ask(*self._within(costs, radius), costs, radius, share=1 / 4)
            if outcome == SAFE:
                self.lower = max(self.lower, math.nextafter(radius, math.inf))
            nearer = self.upper * (1 - 1e-9)
            if self.upper <= until or self.lower > min(nearer, self.radius):
                return True
            if outcome == UNKNOWN or (outcome == FOUND and self.upper > radius):
                hard.append(radius)
                # A box is searched much faster than a ball, and its witness may lie in the ball.
                self._ask(*self._within(costs, radius / 2 ** len(hard)), costs, share=1 / 16)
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

    def _within(self, costs: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """The first and last cell of each variable whose cost is within a radius."""
        cells = np.arange(len(costs))
        starts = self.grid.first_cell[:-1]
        allowed = costs <= radius
        low = np.minimum.reduceat(np.where(allowed, cells, len(cells)), starts)
        high = np.maximum.reduceat(np.where(allowed, cells, -1), starts)
        return low.clip(self.low, self.own), high.clip(self.own, self.high)

    def _ask(
        self,
        low: np.ndarray,
        high: np.ndarray,
        costs: np.ndarray | None,
        ball: float | None = None,
        share: float = 1.0,
    ) -> int:
        """Is a point of this box, and of the ball of that radius, misclassified?"""
        grid = self.grid
        trees, leaves = walks.reachable(grid, self.features, low, high)
        parts = [trees]
        for first in np.flatnonzero((grid.width > 0) & (low < high)):
            parts.append(one_category(first + np.arange(grid.width[first]), grid.first_cell))
        boxes = joined(parts)
        prices = _NO_PRICES
        budget = 0.0
        if ball is not None and costs is not None:
            prices = (costs / (ball or 1.0)) ** self.order
            budget = 1 + 1e-11  # The allowance covers the rounding of a sum of prices.
        whole_region = costs is None or ball == self.radius
        answer = SAFE
        close_calls = 0
        least_lead = math.inf
        worst = None
        floor = self.work * (1 - share)
        for turn, rival in enumerate(self.rivals):
            most, gains, groups = walks.gains(grid, trees, leaves, self.label, rival)
            lead = grid.base[self.label] - grid.base[rival] - most - grid.base_doubt
            if lead < least_lead:
                least_lead = lead
                worst = gains, groups
            if whole_region and turn == len(self.rivals) - 1:
                self.margin = float(least_lead - 1)  # A forest rounds once more, as it divides.
            needed = lead + (rival > self.label)  # A tie goes to the lower class.
            self.work -= len(gains) + ASK_WORK
            while needed <= 0:
                question = Question(self.own, low, high, prices, budget, groups, gains, needed)
                allowed = (self.work - floor) / (1 if turn == len(self.rivals) - 1 else 2)
                outcome, point, spent = solve(
                    boxes, _with_rules(question, trees, boxes), allowed, self.stop
                )
                self.work -= spent
                if outcome != FOUND or close_calls == MAX_CLOSE_CALLS:
                    answer = answer if outcome == SAFE else UNKNOWN
                    break
                if self._accept(point, rival, costs):
                    return FOUND
                close_calls += 1
                settled = walks.same_leaves(grid, self.features, point)
                boxes = joined([boxes, outside(settled, low, high)])
        if answer == SAFE and worst is not None:
            self.corner = walks.towards_best(grid, trees, *worst, self.own)
        return answer

    def _accept(self, point: np.ndarray, rival: int, costs: np.ndarray | None) -> bool:
        """Keep a point, with as few changes as it needs, unless the model is right on it."""
        grid = self.grid
        moved = np.flatnonzero(point != self.own)
        if costs is not None:
            moved = moved[np.argsort(-costs[point[moved]], kind="stable")]
        if len(grid.category_features):
            firsts = np.flatnonzero(grid.width)
            column = firsts[np.searchsorted(firsts, moved, side="right") - 1]
            moved = np.where(moved < len(grid.category_features), column, moved)
        classes = self.label, rival
        sure = walks.pull_back(grid, self.features, self.own, point, moved, classes)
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
