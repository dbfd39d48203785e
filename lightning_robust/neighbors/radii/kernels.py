"""Radii of Euclidean Gaussian and exponential kernels, in any dimension."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_robust.neighbors.radii import attack
from lightning_robust.neighbors.radii.brackets import Brackets
from lightning_robust.neighbors.radii.kernel_margins import Kernel, Patches, leads, margins
from lightning_robust.neighbors.threads import each
from lightning_robust.neighbors.weights import KernelWeights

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

    def __init__(self, brackets: Brackets, weighting: KernelWeights) -> None:
        self.brackets, self.balls, vote = brackets, brackets.balls, brackets.vote
        order = vote.labels.argsort(kind="stable")
        classes, starts = np.unique(vote.labels[order], return_index=True)
        self._kernel = Kernel(
            vote.points,
            order,
            np.append(starts, len(order)),
            weighting.bandwidth,
            weighting.power == 2,
        )
        self._y = classes.searchsorted(brackets.y)
        self._cost = len(order) * (vote.points.shape[1] + POINT_COST)

    def bracket(self, rows: np.ndarray) -> None:
        """The fixed effort without splitting, on inputs that are classified correctly."""
        brackets = self.brackets
        if len(self._kernel.starts) == 2:
            brackets.raise_lower(rows, math.inf)
            return
        if math.isfinite(brackets.cutoff):
            self._prove(rows, np.full(len(rows), brackets.cutoff))
        rows = brackets.open(rows)
        self._climb(rows, np.zeros_like(brackets.x[rows]))
        # A narrow kernel has many local optima, like 1-NN.
        left = brackets.open(rows)
        before = brackets.upper[left]
        attack.walk_to_rivals(brackets, left, halvings=3)
        left = left[brackets.upper[left] < 0.999 * before]
        self._climb(left, brackets.witness[left] - brackets.x[left])
        self._widen(rows[brackets.lower[rows] < brackets.cutoff])

    def default_boxes(self) -> int:
        boxes = ROW_WORK * (8 if self.brackets.decide else 1) // self._cost
        return min(boxes, BOXES[-1]) if boxes >= BOXES[0] else 0

    def split(self, rows: np.ndarray, boxes: int, deadline: float = math.inf) -> None:
        """Under L∞, try a few radii by branch and bound, with `boxes` for each input in all."""
        brackets, failed = self.brackets, np.full(len(self._y), math.inf)
        trials = 1 if brackets.decide else TRIALS
        for _ in range(trials if boxes else 0):
            rows = brackets.open(rows)
            goals = self._goals(rows)
            halfway = (brackets.lower[rows] + failed[rows]) / 2
            radii = np.where(failed[rows] <= goals, halfway, goals)
            proved = self._branch(rows, radii, boxes // trials, deadline)
            brackets.raise_lower(rows[proved], radii[proved])
            failed[rows[~proved]] = radii[~proved]

    def split_until(self, rows: np.ndarray, deadline: float) -> None:
        """Ever more boxes for each input, so that the easy ones are finished first."""
        boxes = BOXES[-1]
        while len(self.brackets.open(rows)) and time.monotonic() < deadline:
            self.split(rows, boxes, deadline)
            boxes = min(4 * boxes, 2**40)

    def _goals(self, rows: np.ndarray) -> np.ndarray:
        """The radii worth proving. Where nothing limits them, a few times the data's range."""
        brackets = self.brackets
        goals = np.minimum(brackets.upper[rows] - 0.99 * brackets.tolerance, brackets.cutoff)
        goals = np.where(brackets.upper[rows] > brackets.max_radius, brackets.cutoff, goals)
        far = 4 * brackets.x.shape[1] * brackets.extent
        return np.where(np.isinf(goals), far, goals).clip(min=0)

    def _climb(self, rows: np.ndarray, steps: np.ndarray) -> None:
        """Slide along the gradient, and come back to where the tangent puts the boundary."""
        x, balls = self.brackets.x[rows], self.balls
        if len(rows) == 0:
            return
        low, high = (end - x for end in balls.limits(rows))
        best, nearest = np.zeros_like(x), np.full(len(rows), math.inf)
        for stride in (*STRIDES, None):
            lead, slopes = self._leads(rows, x + steps)
            lengths = balls.lengths(steps)
            nearer = (lead > 1e-10) & (lengths < nearest)
            best[nearer], nearest[nearer] = steps[nearer], lengths[nearer]
            if stride is None:
                break
            need = (slopes * steps).sum(axis=1) - lead + 0.02 * np.abs(lead) + 1e-7
            slopes_left = slopes * np.where(slopes > 0, steps < high, steps > low)
            scale = np.maximum(lengths, need / balls.gain(slopes).clip(min=1e-100))
            scale = np.minimum(scale, 100 * self.brackets.extent) * stride
            push = slopes_left * (scale / balls.lengths(slopes_left).clip(min=1e-100))[:, None]
            steps = self._reaching(
                (2 * steps if stride == 0 else steps + push).clip(low, high), slopes, need
            )
        found = np.isfinite(nearest)
        self.brackets.offer(rows[found], x[found] + best[found])

    def _leads(self, rows: np.ndarray, at: np.ndarray) -> list[np.ndarray]:
        y = self._y[rows]
        return self._in_parts(len(rows), lambda part: leads(self._kernel, at[part], y[part]))

    def _reaching(self, steps: np.ndarray, slopes: np.ndarray, need: np.ndarray) -> np.ndarray:
        """The steps, shortened for as long as they gain what is needed."""
        radii = change = self.balls.lengths(steps)
        for _ in range(22):
            change = change / 2
            enough = (self.balls.shorten(steps, radii - change) * slopes).sum(axis=1) >= need
            radii = radii - change * enough
        return self.balls.shorten(steps, radii)

    def _widen(self, rows: np.ndarray) -> None:
        """Find the largest radius that one bound proves, by the Illinois secant method."""
        radii = self._goals(rows)
        ends, values = np.stack([0 * radii, radii]), np.stack([radii, self._prove(rows, radii)])
        rows, ends, values = (
            rows[values[1] <= 0],
            ends[:, values[1] <= 0],
            values[:, values[1] <= 0],
        )
        values[0], last = self._prove(rows, ends[0]), np.full(len(rows), -1)
        for _ in range(SECANT_STEPS):
            share = np.nan_to_num(values[0] / (values[0] - values[1]).clip(min=1e-300))
            radii = ends[0] + (ends[1] - ends[0]) * share.clip(0.02, 0.999)
            found = self._prove(rows, radii)
            side, each_row = (found <= 0).astype(np.int64), np.arange(len(rows))
            values[1 - side, each_row] /= 1 + (side == last)
            ends[side, each_row], values[side, each_row], last = radii, found, side

    def _prove(self, rows: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Bound the margins on whole balls, and keep the radii at which they are positive."""
        found = self._margins(self._whole(rows, radii), radii)[0]
        self.brackets.raise_lower(rows[found > 0], radii[found > 0])
        return found

    def _whole(self, rows: np.ndarray, radii: np.ndarray) -> Boxes:
        x = self.brackets.x[rows]
        steps = np.nan_to_num(self.brackets.witness[rows] - x)
        return Boxes(rows, *self.balls.hull(rows, radii), x + self.balls.shorten(steps, radii))

    def _margins(self, boxes: Boxes, radii: np.ndarray | None = None) -> list[np.ndarray]:
        """`margins` on boxes that, if there are radii, the balls cut."""
        origins, cut = (boxes.low + boxes.high) / 2, np.full(len(boxes.owners), math.inf)
        if radii is not None and not self.balls.are_boxes:
            origins, cut = self.brackets.x[boxes.owners], radii
        low, high = boxes.low - origins, boxes.high - origins
        reach = np.linalg.norm(np.maximum(high, -low), axis=1)
        reach = np.minimum(reach, cut * self.balls.stretch("l2"))
        anchors, y = PULL * (boxes.aims - origins).clip(low, high), self._y[boxes.owners]

        def bound(part: slice) -> Any:
            box = origins[part], low[part], high[part]
            patches = Patches(*box, cut[part], self.balls.dual_order, reach[part], anchors[part])
            return margins(self._kernel, patches, y[part])

        return self._in_parts(len(y), bound)

    def _branch(
        self, rows: np.ndarray, radii: np.ndarray, allowance: int, deadline: float
    ) -> np.ndarray:
        """Which balls are proved within the allowance of boxes. It goes depth first."""
        brackets = self.brackets
        stack, left = self._whole(rows, radii), np.zeros(len(self._y), np.int64)
        left[rows] = allowance
        while len(stack.owners) and time.monotonic() < deadline:
            size = max(torch.get_num_threads(), min(OPEN_BOXES, 16 * CALL_WORK // self._cost))
            stack, boxes = stack.pick(slice(-size)), stack.pick(slice(-size, None))
            found, slopes, sides = self._margins(boxes)
            failed = ~(found > 0)
            boxes = boxes.pick(failed)
            found, slopes, sides = found[failed], slopes[failed], sides[failed]
            boxes = boxes._replace(aims=np.where(slopes > 0, boxes.high, boxes.low))
            np.subtract.at(left, boxes.owners, 2)
            order = found.argsort(kind="stable")
            worst = boxes.pick(order[np.unique(boxes.owners[order], return_index=True)[1]])
            left[worst.owners[brackets.offer(worst.owners, worst.aims)]] = -1
            stack = Boxes(*map(np.concatenate, zip(stack, *_halves(boxes, sides), strict=True)))
            stack = stack.pick(left[stack.owners] >= 0)
        left[stack.owners] = -1
        return left[rows] >= 0

    def _in_parts(self, count: int, work: Callable[[slice], Any]) -> list[np.ndarray]:
        """The joined results of work on slices, which the threads share."""
        size = max(1, min(CALL_WORK // self._cost, -(-count // torch.get_num_threads())))
        parts = [slice(start, start + size) for start in range(0, max(count, 1), size)]
        results = each(work, parts, threaded=count * self._cost > CALL_WORK // 20)
        return [np.concatenate(column) for column in zip(*results, strict=True)]


def _halves(boxes: Boxes, sides: np.ndarray) -> tuple[Boxes, Boxes]:
    middle, cut = (boxes.low + boxes.high) / 2, sides[:, None] == np.arange(boxes.low.shape[1])
    lower = boxes._replace(high=np.where(cut, middle, boxes.high))
    return lower, boxes._replace(low=np.where(cut, middle, boxes.low))
