"""Activation functions: their range on an interval, and lines that enclose them there."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Torch's exp, erf and tanh are taken to err by less than this many units, times 1 + |z|.
_LIBRARY_UNITS = 512
_TINY = torch.finfo(torch.float64).tiny
# The real network's rounding is taken to move a result, or a term, by less than this many units.
STEP_UNITS = 16
_LARGEST_WHOLE = 2**31 - 1
_EVEN_KNOTS = 9
_POSITIVE_KNOTS = (0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 200)


@dataclass(frozen=True)
class Curve:
    """A function of one value that rises, or has one turning point at `turn`.

    No value of it is below `lowest`.
    """

    function: Callable[[Tensor], Tensor]
    turn: float | None = None
    lowest: float = field(default=-math.inf, kw_only=True)

    def range(self, low: Tensor, high: Tensor, unit: float) -> tuple[Tensor, Tensor]:
        least = self.function(low)
        most = self.function(high)
        if self.turn is not None:
            inner = self.function(low.clamp(min=self.turn).minimum(high))
            ends = (least, most)
            least = ends[0].minimum(ends[1]).minimum(inner)
            most = ends[0].maximum(ends[1]).maximum(inner)
        if not unit:
            return least, most
        return least - self.error(low, least, unit), most + self.error(high, most, unit)

    def error(self, z: Tensor, value: Tensor, unit: float) -> Tensor:
        """How far the computed `value` may lie from the function at z."""
        return _LIBRARY_UNITS * unit * (1 + z.abs() + value.abs())


@dataclass(frozen=True, kw_only=True)
class Hinged(Curve):
    """shift + slope * z + Σ weight * relu(z - knot), for each (knot, weight) of `hinges`."""

    hinges: tuple[tuple[float, Tensor | float], ...]
    slope: Tensor | float = 0.0
    shift: float = 0.0

    def error(self, z: Tensor, value: Tensor, unit: float) -> Tensor:
        return unit * value.abs()


@dataclass(frozen=True, kw_only=True)
class Smooth(Curve):
    """Between the knots, |f''(z)| ≤ min(curvature, 2 * stretch * exp(-|z| / 2)).

    `jump` bounds any step in torch's version of the function.
    """

    curvature: float
    stretch: float = 1.0
    jump: float = 0.0

    def error(self, z: Tensor, value: Tensor, unit: float) -> Tensor:
        return super().error(z, value, unit) + self.jump

    def lines(self, low: Tensor, high: Tensor, unit: float) -> tuple[Tensor, ...]:
        """The slope and intercept of a line below the function on [low, high], then of one above.

        Between two knots h apart, a function strays from its chord by at most max |f''| h² / 8.
        """
        fixed = low.new_tensor(_POSITIVE_KNOTS)
        low = low[..., None]
        high = high[..., None]
        even = torch.lerp(low, high, torch.linspace(0, 1, _EVEN_KNOTS).to(low))
        knots = torch.cat([-fixed, fixed.new_zeros(1), fixed]).clamp(low, high)
        z = torch.cat([even, knots], -1).sort(-1).values
        values = self.function(z)
        nearest = z.abs()[..., 1:].minimum(z.abs()[..., :-1])
        bend = (2 * self.stretch * torch.exp(-nearest / 2)).clamp(max=self.curvature)
        sag = functional.pad(bend * z.diff().square() / 8, (1, 1))
        room = sag[..., 1:].maximum(sag[..., :-1]) + 2 * self.error(z, values, unit)

        ends = even[..., :: _EVEN_KNOTS // 2]
        left, right = (self.function(ends).diff() / ends.diff()).nan_to_num(0, 0, 0).unbind(-1)
        slopes = torch.stack([(left + right) / 2, left, right, torch.zeros_like(left)], -1)
        slopes = slopes.clamp(-2 * self.stretch, 2 * self.stretch)
        lines: list[Tensor] = []
        for side in (1, -1):
            gaps = (side * (values - slope[..., None] * z) - room for slope in slopes.unbind(-1))
            intercepts = side * torch.stack([gap.amin(-1) for gap in gaps], -1)
            best = (side * (slopes * (low + high) / 2 + intercepts)).argmax(-1, keepdim=True)
            lines += [slopes.gather(-1, best)[..., 0], intercepts.gather(-1, best)[..., 0]]
        return tuple(lines)


class Domain(NamedTuple):
    """The arguments at which the real network computes a finite value.

    They lie between `least` and `most`, and at least `gap` away from 0.
    """

    least: float = -math.inf
    most: float = math.inf
    gap: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Bent(Curve):
    """A function that is monotone, and convex or concave, on each side of 0.

    A range that may leave the domain gives NaN, which proves nothing.

    Attributes:
        convex: Whether it is so above 0.
        odd: Whether it bends the other way below 0.
        known: Ends that the argument cannot pass, by the way in which it was computed.
        kink: The function is flat up to here, and only bends as it says beyond.
        lenient: For training, which needs finite numbers. A range is cut to the domain.
    """

    derivative: Callable[[Tensor], Tensor]
    convex: bool = True
    odd: bool = False
    domain: Domain = field(default_factory=Domain)
    known: tuple[float, float] = (-math.inf, math.inf)
    kink: float = -math.inf
    lenient: bool = False

    def error(self, z: Tensor, value: Tensor, unit: float) -> Tensor:
        return _LIBRARY_UNITS * (unit * value.abs() + _TINY)

    def range(self, low: Tensor, high: Tensor, unit: float) -> tuple[Tensor, Tensor]:
        crosses_zero = (low < 0) & (high > 0)
        low, high = self.within_domain(low, high)
        least, most = self._extremes(low, high)
        if self.lenient and self.odd and self.domain.gap:
            most = torch.where(crosses_zero, most.maximum(-least), most)
            least = torch.where(crosses_zero, -most, least)
        if not unit:
            return least, most
        return least - self.error(low, least, unit), most + self.error(high, most, unit)

    def within_domain(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The ends to use for this range of arguments."""
        is_bounded = low.isfinite() & high.isfinite()  # An infinite end may stand for a NaN.
        low = low.clamp(*self.known)
        high = high.clamp(*self.known)
        least, most, gap = self.domain
        if not self.lenient:
            inside = is_bounded & (low >= least) & (high <= most)
            if gap:
                inside = inside & ((low >= gap) | (high <= -gap))
            return low.where(inside, math.nan), high.where(inside, math.nan)
        low = low.clamp(least, most)
        high = high.clamp(least, most)
        if not gap:
            return low, high
        above = low + high >= 0
        low = torch.where(above, low.clamp(min=gap), low.clamp(max=-gap))
        return low, torch.where(above, high.clamp(min=gap), high.clamp(max=-gap))

    def lines(self, low: Tensor, high: Tensor, unit: float) -> tuple[Tensor, ...]:
        """The chord on one side, and the tangent at the middle on the other."""
        low, high = self.within_domain(low, high)
        middle = (low + high) / 2
        at_low, at_middle, at_high = map(self.function, (low, middle, high))
        tangent = self.derivative(middle)
        chord = torch.where(high > low, (at_high - at_low) / (high - low), tangent)
        convex = (high <= 0) ^ self.convex if self.odd else torch.full_like(low, self.convex).bool()

        # Both ends count, so the chord holds however its slope was rounded.
        from_low = at_low - chord * low
        from_high = at_high - chord * high
        touching = at_middle - tangent * middle
        size = at_low.abs() + at_high.abs() + (chord.abs() + tangent.abs()) * high.maximum(-low)
        room = 4 * self.error(middle, size, unit)
        lines = (
            torch.where(convex, tangent, chord),
            torch.where(convex, touching, from_low.minimum(from_high)) - room,
            torch.where(convex, chord, tangent),
            torch.where(convex, from_low.maximum(from_high), touching) + room,
        )
        usable = room.isfinite() & (low > self.kink)
        if self.odd:
            usable &= (low >= 0) | (high <= 0)
        least, most = self.range(low, high, unit)
        flat = (torch.zeros_like(least), least, torch.zeros_like(most), most)
        return tuple(torch.where(usable, *pair) for pair in zip(lines, flat, strict=True))

    def _extremes(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        at_low = self.function(low)
        at_high = self.function(high)
        least = at_low.minimum(at_high)
        if self.turn is not None:
            least = least.minimum(self.function(low.clamp(min=self.turn).minimum(high)))
        return least, at_low.maximum(at_high)


@dataclass(frozen=True, kw_only=True)
class Power(Bent):
    exponent: float


@dataclass(frozen=True, kw_only=True)
class OddPower(Power):
    """z³, z⁵ and so on, whose lines may have to cross 0."""

    def lines(self, low: Tensor, high: Tensor, unit: float) -> tuple[Tensor, ...]:
        one_sided = super().lines(low, high, unit)
        low, high = self.within_domain(low, high)
        slope = (self.function(high) - self.function(low)) / (high - low)
        # The distance from a line of this slope is greatest at an end, or where both are parallel.
        parallel = (slope / self.exponent) ** (1 / (self.exponent - 1))
        z = torch.stack([low, high, parallel, -parallel]).clamp(low, high)
        values = self.function(z)
        shifts = values - slope * z
        room = 4 * self.error(z, values.abs() + slope * z.abs(), unit).amax(0)
        across = (slope, shifts.amin(0) - room, slope, shifts.amax(0) + room)
        crosses = (low < 0) & (high > 0)
        return tuple(torch.where(crosses, *pair) for pair in zip(across, one_sided, strict=True))


@dataclass(frozen=True, kw_only=True)
class Staircase(Curve):
    """A rounding to whole numbers, which no value leaves by 1 or more.

    Attributes:
        dtype: The lowest precision in which the real network holds the argument.
        is_input: Whether that is a value of the network's input, and so exactly one of `dtype`.
            Any other carries the network's own rounding, which can move it across a step.
    """

    dtype: torch.dtype
    is_input: bool

    def range(self, low: Tensor, high: Tensor, unit: float) -> tuple[Tensor, Tensor]:
        if self.is_input:
            low, high = _rounded_up(low, self.dtype), -_rounded_up(-high, self.dtype)
            low = low.minimum(high)
        elif unit:
            share = STEP_UNITS * torch.finfo(self.dtype).eps
            low = low - share * (1 + low.abs())
            high = high + share * (1 + high.abs())
        fits = high.maximum(-low) < _LARGEST_WHOLE
        return self.function(low).where(fits, math.nan), self.function(high).where(fits, math.nan)

    def lines(self, low: Tensor, high: Tensor, unit: float) -> tuple[Tensor, ...]:
        """Flat ones over a few steps, and over many the diagonal."""
        least, most = self.range(low, high, unit)
        many = most - least > 2
        slope = many.to(low)
        return slope, least.masked_fill(many, -1), slope, most.masked_fill(many, 1)

    def edge(self, low: Tensor, high: Tensor) -> Tensor:
        """The last number before the step in the middle of a range, or NaN if it has no step."""
        least = self.function(low)
        most = self.function(high)
        level = ((least + most) / 2).floor()
        steps = torch.stack([level, level + 0.5, level + 1])
        near = torch.cat([steps, steps.nextafter(steps - 1)])
        last = near.where(self.function(near) <= level, -math.inf).amax(0)
        return last.where((low <= last) & (last < high), math.nan)


def _rounded_up(values: Tensor, dtype: torch.dtype) -> Tensor:
    plain = values.detach()
    near = plain.to(dtype)
    above = near.nextafter(torch.full_like(near, math.inf))
    return torch.where(near.to(plain) < plain, above, near).to(plain)


RELU = Hinged(torch.relu, hinges=((0.0, 1.0),), lowest=0.0)
ABS = Hinged(torch.abs, 0.0, hinges=((0.0, 2.0),), slope=-1.0, lowest=0.0)
SQUARE = Bent(torch.square, 0.0, derivative=lambda z: 2 * z, lowest=0.0)
# A probability, from its logarithm.
PROBABILITY = Bent(torch.exp, derivative=torch.exp, known=(-math.inf, 0.0), lowest=0.0)
SMOOTH = {
    "sigmoid": Smooth(torch.sigmoid, curvature=0.1, lowest=0.0),
    "erf": Smooth(torch.erf, curvature=0.97),
    "tanh": Smooth(torch.tanh, curvature=0.77),
    "softplus": Smooth(functional.softplus, curvature=0.25, jump=5e-9, lowest=0.0),
    "silu": Smooth(functional.silu, -1.2784645427610738, curvature=0.5),
    "mish": Smooth(functional.mish, -1.1924312145154952, curvature=0.65),
    "hardswish": Smooth(functional.hardswish, -1.5, curvature=0.34),
    "gelu": Smooth(functional.gelu, -0.7517915246935645, curvature=0.8),
    "gelu_tanh": Smooth(
        partial(functional.gelu, approximate="tanh"), -0.7524614220710162, curvature=0.8
    ),
}


def leaky(slope: Tensor | float) -> Hinged:
    """z above 0, and slope * z below."""
    hinges = ((0.0, 1 - slope),)
    if isinstance(slope, Tensor):
        return Hinged(lambda z: torch.where(z > 0, z, slope * z), 0.0, hinges=hinges, slope=slope)
    function = partial(functional.leaky_relu, negative_slope=slope)
    return Hinged(function, 0.0 if slope < 0 else None, hinges=hinges, slope=slope)


def clamped(low: float | None, high: float | None) -> Hinged:
    ends = ((low, 1.0), (high, -1.0))
    hinges = tuple((knot, weight) for knot, weight in ends if knot is not None)
    function = partial(torch.clamp, min=low, max=high)
    lowest = -math.inf if low is None else low
    slope = float(low is None)
    return Hinged(function, hinges=hinges, slope=slope, shift=low or 0.0, lowest=lowest)


def elu(alpha: float) -> Smooth:
    return Smooth(partial(functional.elu, alpha=alpha), curvature=alpha, stretch=max(1.0, alpha))
