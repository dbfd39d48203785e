"""CROWN (Zhang et al., 2018) on a batch: a range for each layer in turn, then the outputs' rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.graph.curves import Staircase
from lightning_robust.networks.verification.linear.coefficients import Coefficients
from lightning_robust.networks.verification.linear.deviations import Deviations
from lightning_robust.networks.verification.linear.program import Nonlinear, Program, Value
from lightning_robust.networks.verification.linear.relaxations import Range, Relaxation, relu
from lightning_robust.networks.verification.linear.steps import Linear, Scale, Step
from lightning_robust.networks.verification.linear.substitution import Targets, walk
from lightning_robust.threat.enclosure import Enclosure

# The multiplications that one example may spend on one layer: some tens of seconds of a core.
LAYER_ALLOWANCE = 5e11
_HUGE = 1e150  # A larger value counts as infinite, so that no product of two overflows unseen.


class _Box(NamedTuple):
    """A step's values lie within `spread` of `middle`, up to rounding.

    `size` bounds the magnitudes of all the terms since the last nonlinear steps.
    """

    middle: Tensor
    spread: Tensor
    size: Tensor

    @classmethod
    def around(cls, values: Range) -> "_Box":
        return cls(values.middle, (values.high - values.low) / 2, values.magnitude)


class Bounds:
    """Ranges and planes for every nonlinear step, over B enclosures, in exact arithmetic.

    The planes are over their input steps, without the constants, and allow for all rounding.

    Args:
        enclosure: Its parts are (B, d).
        known: For some steps, a range that their first operand is known or taken to lie in.
        allowance: A layer that would take more multiplications an example is left to intervals.

    Attributes:
        ranges: Those of each nonlinear step's operands.
        complete: Whether no layer was left to intervals for its cost.
    """

    def __init__(
        self,
        program: Program,
        enclosure: Enclosure,
        deadline: Deadline,
        known: Mapping[Step, Range] | None = None,
        allowance: float | None = None,
    ) -> None:
        self.program = program
        self.inputs = enclosure.map(lambda part: part.T.contiguous())
        self.deadline = deadline
        self.ranges: dict[Step, list[Range]] = {}
        self.complete = True
        self._allowance = LAYER_ALLOWANCE if allowance is None else allowance
        self._like = enclosure.low
        self._substituted: dict[Value, Range] = {}
        self._parallel: dict[Step, Relaxation] = {}

        box = Range(self.inputs.low, self.inputs.high)
        self.planes: dict[Step, Relaxation] = {program.source: Relaxation.flat(box)}
        self._boxes = {program.source: _Box.around(box)}
        self._deviations = Deviations(program, self.inputs, self.planes, self.ranges)
        for step in program.steps[1:]:
            if isinstance(step, Linear):
                self._boxes[step] = self._through(step)
            elif isinstance(step, Nonlinear):
                self._relax(step, (known or {}).get(step))

    def interval(self, value: Value) -> Range:
        """From the ranges of the latest nonlinear steps."""
        box = self._boxes[value.step]
        middle = box.middle + value.offset
        spread = box.spread + self.rounding(value)
        return Range(_finite_or(middle - spread, -math.inf), _finite_or(middle + spread, math.inf))

    def rounding(self, value: Value) -> Tensor:
        """What the linear steps before a value can err by, for each unit of its coefficient."""
        size = self._boxes[value.step].size + value.offset_size
        return self.program.error * size.masked_fill_(size > _HUGE, math.inf)

    def parallel_planes(self) -> Mapping[Step, Relaxation]:
        """Planes with no tilt, so that one backward pass bounds a function from both sides."""
        for step, planes in self.planes.items():
            if step in self._parallel:
                continue
            if isinstance(step, Nonlinear) and planes.tilt is not None:
                planes = self._over_steps(step, step.parallel(*self.ranges[step]))
            self._parallel[step] = planes
        return self._parallel

    def touch_at(self, points: Tensor) -> None:
        """Give each open ReLU the lower line that is exact at these inputs (B, d)."""
        values = self.program.values_at(points)
        for step in self.program.nonlinear:
            if step.is_relu:
                [z] = self.ranges[step]
                active = (values[step] > 0).where(z.unstable, z.high > 0)
                self.planes[step] = self._over_steps(step, relu(z, active))

    def row_bounds(self, weights: Tensor, offsets: Tensor, wanted: Tensor | None = None) -> Tensor:
        """(B, R): lower bounds on weights (B, R, C) @ outputs + offsets, or -inf if not wanted."""
        always = offsets == math.inf
        wanted = ~always if wanted is None else wanted & ~always
        targets = Targets(self.program.output.step, wanted.T, self._like, weights)
        [least] = self._substitute(targets, self._least)
        middle, doubt = self.row_constants(weights, offsets)
        return _finite_or(least.T + middle - doubt, -math.inf).masked_fill(always, math.inf)

    def row_constants(self, weights: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """(B, R) each: what the rows add to their function of the last step, and its rounding."""
        output = self.program.output
        middle = weights @ output.offset[:, 0] + offsets
        doubt = (weights.abs() @ self.rounding(output).T[:, :, None])[:, :, 0]
        return middle, doubt + self.program.error * offsets.abs()

    def over_inputs(self, start: Step, a: Coefficients) -> tuple[Coefficients | None, Tensor]:
        """Planes below these functions: their slopes over the input, if any, and constants."""
        constants = a.values.new_zeros(a.values.shape[1:])
        for step, own in walk(self.program, start, a, self.planes):
            if step is self.program.source:
                return own, constants
            if isinstance(step, Nonlinear):
                constants += self.planes[step].least(own)
        return None, constants

    def _through(self, step: Linear) -> _Box:
        boxes = (self._boxes[read] for read in step.inputs)
        middle, spread, size = (reduce(torch.add, parts) for parts in zip(*boxes, strict=True))
        spread, size = step.forward(torch.cat([spread, size], 1), absolute=True).chunk(2, 1)
        return _Box(step.forward(middle), spread, size)

    def _relax(self, step: Nonlinear, known: Range | None) -> None:
        ranges = [self.interval(value) for value in step.operands]
        if known is not None:
            ranges[0] = ranges[0].within(known)
        if isinstance(step.curve, Staircase) and step.curve.is_input:
            ranges[0] = ranges[0].within(self._copied(step.inputs[0]))
        if step.is_relu:
            ranges = [self._relu_range(step.operands[0], ranges[0])]
        else:
            ranges = list(map(self._whole_range, step.operands, ranges))
        self.ranges[step] = ranges
        planes = step.relax(*ranges)
        self.planes[step] = self._over_steps(step, planes)
        self._boxes[step] = _Box.around(planes.range)

    def _copied(self, step: Step) -> Range:
        """The range of copies of inputs. An allowance for rounding would move it across a step."""
        if isinstance(step, Linear):
            return Range(*map(step.forward, self._copied(step.inputs[0])))
        return Range(self.inputs.low, self.inputs.high)

    def _over_steps(self, step: Nonlinear, planes: Relaxation) -> Relaxation:
        """Take the operands' constants into the planes, and move those apart to cover rounding."""
        middle = planes.middle
        spread = planes.spread + self.program.error * (middle.abs() + planes.spread.abs())
        for slope, value in zip(planes.slopes, step.operands, strict=False):
            rounding = self.rounding(value)
            middle = middle + slope.forward(value.offset)
            spread += slope.forward(rounding, absolute=True)
            if planes.tilt is not None:
                spread += planes.tilt * value.offset + planes.tilt.abs() * rounding
        return replace(planes, middle=middle, spread=spread)

    def _relu_range(self, value: Value, z: Range) -> Range:
        """Only a ReLU whose sign is open gains from a tighter range."""
        if not self._is_worth_substituting(value, z.unstable):
            return z
        # The end that may settle the sign goes first. Most neurons then need no second pass.
        from_below = torch.zeros_like(z.unstable)
        if self._deviations.covers(value.step):
            from_below = self._deviations.around(value).middle > 0
        z = z.within(self._ends(value, z.unstable, from_below, both=True))
        return z.within(self._ends(value, z.unstable, ~from_below))

    def _whole_range(self, value: Value, z: Range) -> Range:
        if value.repeats is not None:
            smaller, places = value.repeats
            inner = self._whole_range(smaller, self.interval(smaller))
            return z.within(Range(inner.low[places], inner.high[places]))
        if value not in self._substituted:
            varies = z.high - z.low > 4 * self.rounding(value).clamp(max=_HUGE)
            if self._is_worth_substituting(value, varies):
                for from_below in (torch.zeros_like(varies), torch.ones_like(varies)):
                    z = z.within(self._ends(value, varies, from_below))
            self._substituted[value] = z
        return z.within(self._substituted[value])

    def _is_worth_substituting(self, value: Value, wanted: Tensor) -> bool:
        if not self._allowance or self._intervals_are_exact(value.step) or not wanted.any():
            return False
        if self.deadline.expired:  # Even measuring the effort takes a backward pass.
            return False
        effort = Targets(value.step, wanted, self._like).effort(self.program, self.planes)
        affordable = int(wanted.sum(0).max()) * effort.products <= self._allowance
        self.complete &= affordable
        return affordable

    def _intervals_are_exact(self, step: Step) -> bool:
        """As they are for the first layer over a box, and for a curve whose own range is known."""
        mixing = 0
        while isinstance(step, Linear) and len(step.inputs) == 1:
            mixing += not isinstance(step, Scale)
            step = step.inputs[0]
        if isinstance(step, Nonlinear) and step.curve is not None and not mixing:
            return True
        return step is self.program.source and mixing <= 1 and self.inputs.axes is None

    def _ends(self, value: Value, wanted: Tensor, from_below: Tensor, both: bool = False) -> Range:
        """A tight lower or upper end for each. With `both`, a loose other one where it is cheap."""
        signs = from_below.to(self._like) * 2 - 1
        if self._deviations.covers(value.step):
            targets = Targets(value.step, wanted, self._like.float(), signs=signs.float())
            near, far = self._substitute(targets, partial(self._deviations.reach, both=both), 2)
            low, high = self._deviations.around(value)
            low, high = low - near.where(from_below, far), high + far.where(from_below, near)
        else:
            targets = Targets(value.step, wanted, self._like, signs=signs)
            [least] = self._substitute(targets, self._least)
            low = value.offset + least.where(from_below, -math.inf)
            high = value.offset - least.where(~from_below, -math.inf)
        rounding = self.rounding(value)
        return Range(_finite_or(low - rounding, -math.inf), _finite_or(high + rounding, math.inf))

    def _substitute(
        self, targets: Targets, bound: Callable[[Step, Coefficients], Tensor], results: int = 1
    ) -> Tensor:
        """(results, m, B): what `bound` gives each target. NaN if not wanted, or out of time."""
        count, examples = targets.wanted.shape
        found = self._like.new_full((results, count + 1, examples), math.nan)
        effort = targets.effort(self.program, self.planes)
        parts = targets.each_part(partial(bound, targets.step), effort, self.deadline)
        for functions, owners, values in parts:
            found[:, functions, owners[:, None]] = values
        return found[:, :count]

    def _least(self, start: Step, a: Coefficients) -> Tensor:
        slopes, constants = self.over_inputs(start, a)
        if slopes is None:
            return constants
        box = self.planes[self.program.source]
        least = slopes.dot(box.middle) - slopes.absolute_dot(box.spread)
        if self.inputs.center is not None:
            least = least.maximum(slopes.dot(self.inputs.center) - self._ball_reach(slopes))
        return constants + least

    def _ball_reach(self, slopes: Coefficients) -> Tensor:
        """By Cauchy-Schwarz. The floor covers squares that underflow."""
        assert self.inputs.axes is not None
        return slopes.norms(self.inputs.axes) * (1 + self.program.error) + 1 / _HUGE


def _finite_or(values: Tensor, fallback: float) -> Tensor:
    return values.nan_to_num(fallback, fallback, fallback)
