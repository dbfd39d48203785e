"""Activation functions: their range on an interval, and lines that enclose them there."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

# Torch's exp, erf and tanh are taken to err by less than this many units, times 1 + |z|.
_LIBRARY_UNITS = 512
_EVEN_KNOTS = 9
_POSITIVE_KNOTS = (0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 200)


@dataclass(frozen=True)
class Curve:
    """A function of one value that rises, or has one turning point at `turn`."""

    function: Callable[[Tensor], Tensor]
    turn: float | None = None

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


EXP = Curve(torch.exp)  # It has an interval rule only.
RELU = Hinged(torch.relu, hinges=((0.0, 1.0),))
SMOOTH = {
    "sigmoid": Smooth(torch.sigmoid, curvature=0.1),
    "tanh": Smooth(torch.tanh, curvature=0.77),
    "softplus": Smooth(functional.softplus, curvature=0.25, jump=5e-9),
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
    return Hinged(function, hinges=hinges, slope=float(low is None), shift=low or 0.0)


def elu(alpha: float) -> Smooth:
    return Smooth(partial(functional.elu, alpha=alpha), curvature=alpha, stretch=max(1.0, alpha))
