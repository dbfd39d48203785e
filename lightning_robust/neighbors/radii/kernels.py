"""Radii of Euclidean Gaussian and exponential kernels, in any dimension."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.threads import in_parallel
from lightning_robust.neighbors.radii import attack
from lightning_robust.neighbors.radii.kernel_margins import Kernel, Patches, leads, margins
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KernelWeights

METHOD = "chords"
# Work is counted in training points × (features + POINT_COST), about a nanosecond each.
POINT_COST = 20
ROW_WORK = 10**7  # for splitting boxes, on each input; more where one radius is to be decided
CALL_WORK = 5 * 10**7  # between two chances to hear Ctrl-C
BOXES = range(32, 4097)  # fewer are not worth splitting
OPEN_BOXES = 512  # that are bounded in one round
STRIDES = (8, 8, 2, 2, 0.5, 0.5, 0.12, 0, 0, 0)  # of the attack, in radii
SECANT_STEPS = 6
TRIALS = 4
PULL = 0.5  # how far towards the likeliest error the tangent touches


class Boxes(NamedTuple):
    owners: np.ndarray
    low: np.ndarray
    high: np.ndarray
    aims: np.ndarray  # the points most likely to be errors

    def pick(self, chosen: Any) -> "Boxes":
        return Boxes(*(part[chosen] for part in self))


class KernelSearch:
    """Attacks along the gradient, and proves by tangents and chords."""

    def __init__(self, problem: Problem, weighting: KernelWeights) -> None:
        self.problem = problem
        self.balls = problem.balls
        vote = problem.vote
        order = vote.labels.argsort(kind="stable")
        classes, starts = np.unique(vote.labels[order], return_index=True)
        self._kernel = Kernel(
            vote.points,
            order,
            np.append(starts, len(order)),
            weighting.bandwidth,
            weighting.power == 2,
        )
        self._y = classes.searchsorted(problem.y)
        self._cost = len(order) * (vote.points.shape[1] + POINT_COST)

    def bracket(self, rows: np.ndarray) -> None:
        """The fixed effort without splitting, on inputs that are classified correctly."""
        problem = self.problem
        if len(self._kernel.starts) == 2:
            problem.raise_lower(rows, math.inf, METHOD)
            return
        if math.isfinite(problem.cutoff):
            self._prove(rows, np.full(len(rows), problem.cutoff))
        rows = problem.open(rows)
        self._climb(rows, np.zeros_like(problem.x[rows]))
        # A narrow kernel has many local optima, like 1-NN.
        left = problem.open(rows)
        before = problem.evidence.distances[left]
        attack.walk_to_rivals(problem, left, halvings=3)
        left = left[problem.evidence.distances[left] < 0.999 * before]
        self._climb(left, problem.evidence.points[left] - problem.x[left])
        self._widen(rows[problem.evidence.lower[rows] <= problem.evidence.radius])

    def default_boxes(self) -> int:
        boxes = ROW_WORK * (8 if self.problem.decide else 1) // self._cost
        return min(boxes, BOXES[-1]) if boxes >= BOXES[0] else 0

    def split(self, rows: np.ndarray, boxes: int) -> None:
        """Under L∞, try a few radii by branch and bound, with `boxes` for each input in all."""
        problem = self.problem
        failed = np.full(len(self._y), math.inf)
        trials = 1 if problem.decide else TRIALS
        for _ in range(trials if boxes else 0):
            rows = problem.open(rows)
            goals = self._goals(rows)
            halfway = (problem.evidence.lower[rows] + failed[rows]) / 2
            radii = np.where(failed[rows] <= goals, halfway, goals)
            proved = self._branch(rows, radii, boxes // trials)
            problem.raise_lower(rows[proved], radii[proved], METHOD)
            failed[rows[~proved]] = radii[~proved]

    def split_until_closed(self, rows: np.ndarray) -> None:
        """Ever more boxes for each input, so that the easy ones are finished first."""
        boxes = BOXES[-1]
        while self.problem.is_open(rows).any() and not self.problem.deadline.expired:
            self.split(rows, boxes)
            boxes = min(4 * boxes, 2**40)

    def _goals(self, rows: np.ndarray) -> np.ndarray:
        """The radii worth proving. Where nothing limits them, a few times the data's range."""
        problem = self.problem
        goals = problem.worth_proving(rows)
        far = 4 * problem.x.shape[1] * problem.extent
        return np.where(np.isinf(goals), far, goals).clip(min=0)

    def _climb(self, rows: np.ndarray, steps: np.ndarray) -> None:
        """Slide along the gradient, and come back to where the tangent puts the boundary."""
        x = self.problem.x[rows]
        balls = self.balls
        if len(rows) == 0 or self.problem.deadline.expired:
            return
        low, high = (end - x for end in balls.limits(rows))
        best = np.zeros_like(x)
        nearest = np.full(len(rows), math.inf)
        for stride in (*STRIDES, None):
            lead, slopes = self._leads(rows, x + steps)
            lengths = balls.lengths(steps)
            nearer = (lead > 1e-10) & (lengths < nearest)
            best[nearer] = steps[nearer]
            nearest[nearer] = lengths[nearer]
            if stride is None or self.problem.deadline.expired:
                break
            need = (slopes * steps).sum(axis=1) - lead + 0.02 * np.abs(lead) + 1e-7
            slopes_left = slopes * np.where(slopes > 0, steps < high, steps > low)
            scale = np.maximum(lengths, need / balls.gain(slopes).clip(min=1e-100))
            scale = np.minimum(scale, 100 * self.problem.extent) * stride
            push = slopes_left * (scale / balls.lengths(slopes_left).clip(min=1e-100))[:, None]
            steps = self._reaching(
                (2 * steps if stride == 0 else steps + push).clip(low, high), slopes, need
            )
        found = np.isfinite(nearest)
        self.problem.offer(rows[found], x[found] + best[found])

    def _leads(self, rows: np.ndarray, at: np.ndarray) -> list[np.ndarray]:
        y = self._y[rows]
        return self._in_parts(len(rows), lambda part: leads(self._kernel, at[part], y[part]))

    def _reaching(self, steps: np.ndarray, slopes: np.ndarray, need: np.ndarray) -> np.ndarray:
        """The steps, shortened for as long as they gain what is needed."""
        radii = change = self.balls.lengths(steps)
        # Not `bisect`, whose bookkeeping would cost several times as much as these trials.
        for _ in range(22):
            change = change / 2
            enough = (self.balls.shorten(steps, radii - change) * slopes).sum(axis=1) >= need
            radii = radii - change * enough
        return self.balls.shorten(steps, radii)

    def _widen(self, rows: np.ndarray) -> None:
        """Find the largest radius that one bound proves, by the Illinois secant method."""
        deadline = self.problem.deadline
        if deadline.expired:
            return
        high = self._goals(rows)
        high_margin = self._prove(rows, high)
        failed = high_margin <= 0
        rows = rows[failed]
        high = high[failed]
        high_margin = high_margin[failed]
        low = np.zeros(len(rows))
        low_margin = self._prove(rows, low)
        last_failed = None
        for _ in range(SECANT_STEPS):
            if deadline.expired:
                return
            share = np.nan_to_num(low_margin / (low_margin - high_margin).clip(min=1e-300))
            radii = low + (high - low) * share.clip(0.02, 0.999)
            found = self._prove(rows, radii)
            failed = found <= 0
            # An end that stays twice in a row counts for half.
            weight = 1.0 if last_failed is None else np.where(failed == last_failed, 0.5, 1.0)
            low_margin = np.where(failed, low_margin * weight, found)
            high_margin = np.where(failed, found, high_margin * weight)
            low = np.where(failed, low, radii)
            high = np.where(failed, radii, high)
            last_failed = failed

    def _prove(self, rows: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Bound the margins on whole balls, and keep the radii at which they are positive."""
        found = self._margins(self._whole(rows, radii), radii)[0]
        self.problem.raise_lower(rows[found > 0], radii[found > 0], METHOD)
        return found

    def _whole(self, rows: np.ndarray, radii: np.ndarray) -> Boxes:
        x = self.problem.x[rows]
        steps = self.problem.evidence.points[rows] - x
        return Boxes(rows, *self.balls.hull(rows, radii), x + self.balls.shorten(steps, radii))

    def _margins(self, boxes: Boxes, radii: np.ndarray | None = None) -> list[np.ndarray]:
        """`margins` on boxes that, if there are radii, the balls cut."""
        origins = (boxes.low + boxes.high) / 2
        cut = np.full(len(boxes.owners), math.inf)
        if radii is not None and not self.balls.are_boxes:
            origins = self.problem.x[boxes.owners]
            cut = radii
        low = boxes.low - origins
        high = boxes.high - origins
        reach = np.linalg.norm(np.maximum(high, -low), axis=1)
        reach = np.minimum(reach, cut * self.balls.stretch("l2"))
        anchors = PULL * (boxes.aims - origins).clip(low, high)
        y = self._y[boxes.owners]

        def bound(part: slice) -> Any:
            box = origins[part], low[part], high[part]
            patches = Patches(*box, cut[part], self.balls.dual_order, reach[part], anchors[part])
            return margins(self._kernel, patches, y[part])

        return self._in_parts(len(y), bound)

    def _branch(self, rows: np.ndarray, radii: np.ndarray, allowance: int) -> np.ndarray:
        """Which balls are proved within the allowance of boxes. It goes depth first."""
        problem = self.problem
        stack = self._whole(rows, radii)
        left = np.zeros(len(self._y), np.int64)
        left[rows] = allowance
        while len(stack.owners) and not problem.deadline.expired:
            size = max(torch.get_num_threads(), min(OPEN_BOXES, 16 * CALL_WORK // self._cost))
            boxes = stack.pick(slice(-size, None))
            stack = stack.pick(slice(-size))
            found, slopes, sides = self._margins(boxes)
            failed = ~(found > 0)
            boxes = boxes.pick(failed)
            found = found[failed]
            slopes = slopes[failed]
            sides = sides[failed]
            boxes = boxes._replace(aims=np.where(slopes > 0, boxes.high, boxes.low))
            np.subtract.at(left, boxes.owners, 2)
            order = found.argsort(kind="stable")
            worst = boxes.pick(order[np.unique(boxes.owners[order], return_index=True)[1]])
            left[worst.owners[problem.offer(worst.owners, worst.aims)]] = -1
            stack = Boxes(*map(np.concatenate, zip(stack, *_halves(boxes, sides), strict=True)))
            stack = stack.pick(left[stack.owners] >= 0)
        left[stack.owners] = -1
        return left[rows] >= 0

    def _in_parts(self, count: int, work: Callable[[slice], Any]) -> list[np.ndarray]:
        """The joined results of work on slices, which the threads share."""
        size = max(1, min(CALL_WORK // self._cost, -(-count // torch.get_num_threads())))
        parts = [slice(start, start + size) for start in range(0, max(count, 1), size)]
        if torch.get_num_threads() > 1 and count * self._cost > CALL_WORK // 20:
            done = sorted(in_parallel(work, parts, Deadline()), key=lambda pair: pair[0].start)
            results = [result for _, result in done]
        else:
            results = [work(part) for part in parts]
        return [np.concatenate(column) for column in zip(*results, strict=True)]


def _halves(boxes: Boxes, sides: np.ndarray) -> tuple[Boxes, Boxes]:
    middle = (boxes.low + boxes.high) / 2
    cut = sides[:, None] == np.arange(boxes.low.shape[1])
    lower = boxes._replace(high=np.where(cut, middle, boxes.high))
    return lower, boxes._replace(low=np.where(cut, middle, boxes.low))
