"""Proofs of one example by splitting its inputs, which pays where those are few."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.seeds import stream
from lightning_robust.networks.graph.curves import Staircase
from lightning_robust.networks.verification.branch import halfspaces
from lightning_robust.networks.verification.branch.duality import BARELY
from lightning_robust.networks.verification.branch.frontier import Frontier, pick, twice
from lightning_robust.networks.verification.branch.halfspaces import Box, HalfSpaces
from lightning_robust.networks.verification.branch.problem import Problem
from lightning_robust.networks.verification.branch.work import Pace, cost_of_boxes
from lightning_robust.networks.verification.linear.bounds import Bounds
from lightning_robust.networks.verification.linear.coefficients import Coefficients
from lightning_robust.networks.verification.linear.program import Nonlinear
from lightning_robust.networks.verification.linear.relaxations import Range
from lightning_robust.networks.verification.linear.steps import Linear, Step
from lightning_robust.networks.verification.linear.substitution import walk
from lightning_robust.networks.verification.memory import in_parts, values_at_once
from lightning_robust.threat.enclosure import Enclosure

MOST_ROWS = 2048  # Of a specification. Mixing them takes time and memory in their square.
_NARROWEST = 1e-10  # Of an input's range. A box that is this narrow all round is left open.
_SLOPE_WEIGHT = 0.2
_WIDTH_WEIGHT = 0.1
_SAMPLES_A_BOX = 3


class Boxes(NamedTuple):
    """One row for each. Together they hold every counterexample.

    Attributes:
        bound: The least of its margins.
        margins: (G,). What is proved of each group in it.
        low, high: Its ends, in the inputs that can move.
        hidden_low, hidden_high: The ranges of all nonlinear steps in it, one after another.
        choice: The input to split next.
    """

    bound: Tensor
    depth: Tensor
    margins: Tensor
    low: Tensor
    high: Tensor
    hidden_low: Tensor
    hidden_high: Tensor
    choice: Tensor


class _Remainder(NamedTuple):
    """What planes leave of each box: `margins` (B, G), and the `box` that is still open.

    Attributes:
        weights, slopes: The worst group's mixed row, over the outputs, and its plane's slopes.
    """

    margins: Tensor
    box: Box
    weights: Tensor
    slopes: Tensor

    @property
    def worst_corners(self) -> Tensor:
        return self.box.low.where(self.slopes > 0, self.box.high)


class InputSplitting:
    """What it finds goes to the problem. Its boxes last from one `run` to the next.

    Attributes:
        exhausted: Whether more work cannot lead to a proof.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._program = problem.program
        self._enclosure = problem.enclosure
        self._moving = (problem.enclosure.high > problem.enclosure.low)[0].nonzero()[:, 0]
        self._widths = (problem.enclosure.high - problem.enclosure.low)[:, self._moving]
        self._hidden_sizes = [step.inputs[0].size for step in self._program.nonlinear]
        curves = (step.curve for step in self._program.nonlinear)
        self._staircase = next((c for c in curves if isinstance(c, Staircase) and c.is_input), None)
        self._frontier: Frontier[Boxes] | None = None
        self._pace = Pace()
        self._generator = stream("boxes")
        self.exhausted = False

    @property
    def bytes(self) -> int:
        return 0 if self._frontier is None else self._frontier.bytes

    def release(self) -> None:
        self._frontier = None
        self._pace = Pace()

    def remaining(self, spent: float) -> float:
        """The work that a proof is likely to need still. The bound rises fast near its end."""
        return min(self._pace.remaining, 4 * spent)

    def run(self, work: float, deadline: Deadline) -> float:
        """It returns the work done."""
        problem = self._problem
        spent = 0.0
        if self._frontier is None:
            root = self._root()
            self._frontier = Frontier(root)
            self._frontier.add(root)
        frontier = self._frontier
        size = self._program.size + len(problem.offsets) * self._program.source.size
        most = max(16, 4 * values_at_once(problem.offsets) // size)
        mixing = len(problem.offsets) * len(problem.margins) // 8
        at_once = max(1, 16 * values_at_once(problem.offsets) // (size + mixing))
        while len(frontier) and spent < work:
            if problem.is_decided or deadline.expired or self.exhausted:
                break
            parents = frontier.take(frontier.worst(most, frontier.slots.bound))
            worst = None if frontier.crowded else parents.bound[0].item()
            children = self._halves(parents)
            count = len(children.bound)
            bounded = partial(self._bounded, children, deadline=deadline)
            for _, boxes in in_parts(bounded, count, at_once):
                frontier.add(pick(boxes, boxes.bound <= 0))
            cost = cost_of_boxes(self._program, count)
            self._pace.record(cost, worst)
            spent += cost
        # What was closed or clipped away has margins above 0, but by how much is not kept.
        margins = frontier.slots.margins[frontier.slots.bound < math.inf]
        least = torch.cat([margins, torch.full_like(problem.margins, BARELY)[None]]).amin(0)
        problem.margins = problem.margins.maximum(least)
        return spent

    def _root(self) -> Boxes:
        margins = self._problem.margins[None].clone()
        low, high = (end[:, self._moving] for end in self._enclosure[:2])
        hidden = margins.new_full((1, sum(self._hidden_sizes)), math.inf)
        zero = self._moving.new_zeros(1)
        return Boxes(margins.amin(1), zero, margins, low, high, -hidden, hidden, zero)

    def _halves(self, parents: Boxes) -> Boxes:
        children = twice(parents)
        count = len(parents.bound)
        choice = parents.choice[:, None]
        low = parents.low.gather(1, choice)
        high = parents.high.gather(1, choice)
        end = start = (low + high) / 2
        if self._staircase is not None:  # Halving would never part one code from the next.
            edge = self._staircase.edge(low, high)
            end = end.where(edge.isnan(), edge)
            start = start.where(edge.isnan(), edge.nextafter(high))
        children.high[:count].scatter_(1, choice, end)
        children.low[count:].scatter_(1, choice, start)
        return children._replace(depth=children.depth + 1)

    def _bounded(self, all_boxes: Boxes, part: slice, deadline: Deadline) -> Boxes:
        problem = self._problem
        boxes = Boxes(*(values[part] for values in all_boxes))
        box = Box(boxes.low, boxes.high)
        enclosure = Enclosure(self._inputs(box.low), self._inputs(box.high))
        bounds = Bounds(self._program, enclosure, deadline, self._known(boxes))
        left = self._remainder(bounds, box, boxes.margins.maximum(problem.margins))
        if any(step.is_relu for step in self._program.nonlinear):
            # Lines that are exact where the first planes are least save up to 95% of the boxes.
            bounds.touch_at(self._inputs(left.worst_corners))
            left = self._remainder(bounds, left.box, left.margins)
        self._attack(left)
        margins, clipped = left[:2]
        scores = self._scores(bounds, left.weights, left.slopes, clipped)
        ranges = [bounds.ranges[step][0] for step in self._program.nonlinear]
        hidden = (torch.cat([box.low.T[:0], *ends]).T for ends in zip(*ranges, strict=True))
        hidden_low, hidden_high = hidden if ranges else (boxes.hidden_low, boxes.hidden_high)
        is_narrow = (clipped.high - clipped.low <= _NARROWEST * self._widths).all(1)
        was_narrow = (box.high - box.low <= _NARROWEST * self._widths).all(1)
        self.exhausted |= bool((is_narrow & was_narrow & (margins.amin(1) <= 0)).any())
        return Boxes(
            margins.amin(1),
            boxes.depth,
            margins,
            *clipped,
            hidden_low,
            hidden_high,
            scores.argmax(1),
        )

    def _remainder(self, bounds: Bounds, box: Box, margins: Tensor) -> _Remainder:
        problem = self._problem
        rows = self._over_inputs(bounds)
        ball = self._tangent(box)
        found = halfspaces.decide(rows, problem.groups, len(problem.margins), ball, box)
        margins = margins.maximum(found.bounds)
        clipped = halfspaces.hull(found.boxes, margins <= 0, box)
        weights = found.weights * (problem.groups == margins.argmin(1)[:, None])
        slopes = (weights[:, :, None] * rows.slopes).sum(1)
        return _Remainder(margins, clipped, weights @ problem.weights, slopes)

    def _inputs(self, moving: Tensor) -> Tensor:
        """(B, d), from the inputs that can move."""
        return self._enclosure.low.repeat(len(moving), 1).index_copy_(1, self._moving, moving)

    def _known(self, boxes: Boxes) -> dict[Step, Range]:
        ends = (end.T.contiguous().split(self._hidden_sizes) for end in boxes[5:7])
        return dict(zip(self._program.nonlinear, map(Range, *ends), strict=True))

    def _over_inputs(self, bounds: Bounds) -> HalfSpaces:
        """Planes below the rows in each box."""
        problem = self._problem
        count = bounds.inputs.low.shape[1]
        weights = problem.weights.expand(count, -1, -1)
        start = Coefficients(weights.permute(2, 0, 1).contiguous(), self._indices(count))
        slopes, constants = bounds.over_inputs(self._program.output.step, start)
        middle, doubt = bounds.row_constants(weights, problem.offsets.expand(count, -1))
        constants = constants + middle - doubt
        if slopes is None:
            return HalfSpaces(weights.new_zeros(*constants.shape, len(self._moving)), constants)
        values = slopes.whole().values.permute(1, 2, 0)
        fixed = self._enclosure.low[0].index_fill(0, self._moving, 0)
        return HalfSpaces(values[:, :, self._moving], constants + values @ fixed)

    def _indices(self, count: int) -> Tensor:
        return torch.arange(count, device=self._moving.device)

    def _tangent(self, box: Box) -> HalfSpaces | None:
        center, axes = self._enclosure.center, self._enclosure.axes
        if center is None or axes is None:
            return None
        return halfspaces.tangent(center[:, self._moving], axes[:, self._moving], box)

    def _attack(self, left: _Remainder) -> None:
        """Try the worst corner and the middle of each open box, and random points of the region.

        The worst boxes are only the loosest ones, and a counterexample may lie far from them all.
        """
        is_open = left.margins.amin(1) <= 0
        if not is_open.any():
            return
        middles = (left.box.low + left.box.high) / 2
        shape = (_SAMPLES_A_BOX * len(middles), len(self._moving))
        # A third of the values lie at an end.
        shares = (1.5 * torch.rand(shape, generator=self._generator) - 0.25).clamp(0, 1)
        samples = self._enclosure.low[:, self._moving] + shares.to(middles) * self._widths
        points = self._inputs(torch.cat([left.worst_corners[is_open], middles[is_open], samples]))
        center, axes = self._enclosure.center, self._enclosure.axes
        if center is not None and axes is not None:
            lengths = ((points - center) / axes).nan_to_num(0).norm(dim=1, keepdim=True)
            points = center + (points - center) / lengths.clamp(min=1)
        self._problem.look_at(points)

    def _scores(self, bounds: Bounds, weights: Tensor, slopes: Tensor, box: Box) -> Tensor:
        """(B, moving inputs): about what a split of each would gain.

        What a neuron's planes lose is shared among the inputs by how far each one moves it.
        """
        widths = (box.high - box.low).T
        moves = self._moves(bounds, widths)
        scores = _SLOPE_WEIGHT * slopes.T.abs() * widths
        start = Coefficients(weights.T[:, :, None].contiguous(), self._indices(len(weights)))
        planes = bounds.parallel_planes()
        for step, a in walk(self._program, self._program.output.step, start, planes):
            if isinstance(step, Nonlinear):
                loss = a.whole().magnitudes[:, :, 0] * planes[step].spread
                reach = moves[step]
                scores += (reach * (loss / (reach.sum(1) + 1e-300))[:, None]).sum(0)
        # The widest gets a small lead, so that no input is left unsplit for ever.
        shares = widths / self._widths.T
        scores = scores.nan_to_num(0, 0, 0)
        shares = shares / shares.amax(0).clamp(min=1e-300)
        return (scores + (_WIDTH_WEIGHT * scores.sum(0) + 1e-300) * shares).T

    def _moves(self, bounds: Bounds, widths: Tensor) -> dict[Step, Tensor]:
        """(n, moving inputs, B): how far each input moves the operands of each nonlinear step."""
        planes = bounds.parallel_planes()
        count = len(widths)
        start = widths.new_zeros(self._program.source.size, *widths.shape)
        start[self._moving, self._indices(count)] = widths
        values = {self._program.source: start}
        moves = {}
        for step in self._program.steps[1:]:
            inputs = [values[read] for read in step.inputs]
            if isinstance(step, Linear):
                flat = step.evaluate(*(x.flatten(1) for x in inputs))
                values[step] = flat.unflatten(1, widths.shape)
                continue
            parts = [
                torch.stack([slope.forward(column) for column in x.unbind(1)], 1)
                for slope, x in zip(planes[step].slopes, inputs, strict=False)
            ]
            overall = inputs[0].abs().mean(0).expand(step.size, -1, -1)
            if isinstance(step, Nonlinear) and isinstance(step.curve, Staircase):
                outputs = planes[step].range
                parts = [inputs[0] * (outputs.high > outputs.low)[:, None]]
            spread = planes[step].spread[:, None]
            values[step] = sum(parts[1:], parts[0]) if parts else overall * spread
            is_curve = isinstance(step, Nonlinear) and step.curve is not None
            moves[step] = inputs[0].abs() if is_curve else sum(map(torch.abs, parts), overall / 8)
        return moves
