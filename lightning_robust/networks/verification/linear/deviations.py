"""Backward passes in float32, with a bound on their rounding.

Each value is written as its deviation from one reference point, which is found in float64. The
rounding is then a small share of the region's size, however large the values themselves are.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.verification.linear.coefficients import Coefficients
from lightning_robust.networks.verification.linear.program import Nonlinear, Program, Value
from lightning_robust.networks.verification.linear.relaxations import Diagonal, Range, Relaxation
from lightning_robust.networks.verification.linear.steps import Linear, Step
from lightning_robust.networks.verification.linear.substitution import walk
from lightning_robust.threat.enclosure import Enclosure

# One operation errs by half of eps, and so m in a row by less than m units, up to the most terms.
_UNIT = 0.55 * torch.finfo(torch.float32).eps
_MOST_TERMS = 2**20
# Beyond these sizes float64 is used. Within them, the floor covers whatever underflows.
_SMALLEST, _LARGEST = 1e-6, 1e9
_FLOOR = 1e-12
_LINE_TERMS = 6  # For the next line's casts, products and sum.


class _Deviation(NamedTuple):
    """Of one step, (n, B) each.

    Attributes:
        size: A bound on the magnitudes of the deviation's terms, since the last nonlinear steps.
        terms: How many roundings a coefficient meets on its way back to those.
    """

    point: Tensor
    size: Tensor
    terms: int

    @property
    def rounding(self) -> Tensor:
        """For each unit of a coefficient on this step."""
        return self.size * (self.terms * _UNIT)


class Deviations:
    """Bounds on the steps that only elementwise curves come before.

    Args:
        inputs: Its parts are (d, B).
        planes, ranges: As in `Bounds`, which goes on to fill them.
    """

    def __init__(
        self,
        program: Program,
        inputs: Enclosure,
        planes: Mapping[Step, Relaxation],
        ranges: Mapping[Step, list[Range]],
    ) -> None:
        self._program = program
        self._inputs = inputs
        self._planes = planes
        self._ranges = ranges
        self._lines: dict[Step, Relaxation] = {}
        self._far: dict[Step, Tensor] = {}
        self._known: dict[Step, _Deviation | None] = {}
        self._readers = Counter(read for step in program.steps for read in step.inputs)

    def covers(self, wanted: Step) -> bool:
        """Whether float32 will do for this step, whose earlier ones must all have their planes."""
        for step in self._program.steps[len(self._known) :]:
            if wanted in self._known:
                break
            self._known[step] = self._deviation(step)
        return self._known[wanted] is not None

    def around(self, value: Value) -> Range:
        """The value at the reference point, with room for the rounding of `reach`."""
        own = self._known[value.step]
        assert own is not None
        point, room = own.point + value.offset, own.rounding + _FLOOR
        return Range(point - room, point + room)

    def reach(self, start: Step, a: Coefficients, both: bool) -> Tensor:
        """(2, P, T): how far the functions can fall from the reference, and with `both` rise."""
        reach = a.values.new_zeros(2, *a.values.shape[1:], dtype=torch.float64)
        for step, own in walk(self._program, start, a, self._lines):
            if isinstance(step, Linear):
                continue
            rounded_up = 1 + (len(own.values) + 4) * _UNIT
            spread = self._lines[step].spread
            if step is not self._program.source:
                reach[0].add_(own.absolute_dot(spread), alpha=rounded_up)
                if both:
                    reach[1].add_(own.absolute_dot(self._far[step]), alpha=rounded_up)
            elif self._inputs.center is None:
                own.values.abs_()  # The walk ends here.
                reach.add_(own.dot(spread), alpha=rounded_up)
            else:
                reach += self._reach_in_ball(own)
        if not both:
            reach[1] = torch.inf
        return reach

    def _reach_in_ball(self, slopes: Coefficients) -> Tensor:
        """Downwards and upwards from the center, within the ellipsoid and within the box."""
        slopes = slopes.with_values(slopes.values.double())
        box = self._planes[self._program.source]
        assert self._inputs.center is not None
        assert self._inputs.axes is not None
        shift = slopes.dot(box.middle - self._inputs.center)
        in_box = slopes.absolute_dot(box.spread)
        in_ball = slopes.norms(self._inputs.axes) * (1 + self._program.error)
        return torch.stack([in_box - shift, in_box + shift]).minimum(in_ball)

    def _deviation(self, step: Step) -> _Deviation | None:
        reads = [found for read in step.inputs if (found := self._known[read]) is not None]
        if len(reads) < len(step.inputs):
            return None
        if isinstance(step, Linear):
            own = self._through(step, reads)
        elif step is self._program.source:
            planes, center = self._planes[step], self._inputs.center
            self._lines[step] = replace(planes, spread=(planes.spread + _FLOOR).float())
            own = self._about(planes.middle if center is None else center, planes.range)
        elif isinstance(step, Nonlinear) and step.curve is not None:
            own = self._through_lines(step, *reads)
        else:
            return None
        # Where paths meet, their coefficients are added.
        own = own._replace(terms=own.terms + self._readers[step])
        fits = max(own.terms, step.size) < _MOST_TERMS
        return own if fits and _SMALLEST < own.size.max() < _LARGEST else None

    def _through(self, step: Linear, reads: list[_Deviation]) -> _Deviation:
        point = step.evaluate(*(read.point for read in reads))
        size = step.forward(sum((read.size for read in reads[1:]), reads[0].size), absolute=True)
        return _Deviation(point, size + _FLOOR, max(read.terms for read in reads) + step.fan_out)

    def _through_lines(self, step: Nonlinear, read: _Deviation) -> _Deviation:
        """The reference moves along the middle between the lines, so no constant is left."""
        planes = self._planes[step]
        [slope], [value], [z] = planes.slopes, step.operands, self._ranges[step]
        assert isinstance(slope, Diagonal)
        tilt = torch.zeros_like(planes.spread) if planes.tilt is None else planes.tilt
        rounding = read.rounding + self._program.error * value.offset_size
        spread = planes.spread.addcmul(tilt, read.point)
        spread.addcmul_(slope.values.abs() + tilt.abs(), rounding).clamp_(min=0).add_(_FLOOR)
        slopes = (Diagonal(slope.values.float()),)
        self._lines[step] = replace(planes, slopes=slopes, spread=spread.float(), tilt=tilt.float())
        # A function lies above the line that stands in for it by at most the lines' distance.
        here = read.point + value.offset
        widest = (tilt * (z.low - here)).maximum(tilt * (z.high - here))
        widest.addcmul_(tilt.abs(), rounding).clamp_(min=0)
        self._far[step] = spread.add_(widest, alpha=2).float()
        return self._about(planes.middle.addcmul(slope.values, read.point), planes.range)

    def _about(self, point: Tensor, values: Range) -> _Deviation:
        """The size also covers the rounding of the later steps' reference points."""
        size = (values.high - point).maximum(point - values.low).abs_()
        size.add_(point.abs(), alpha=self._program.error / _UNIT).add_(_FLOOR)
        return _Deviation(point, size, _LINE_TERMS)
