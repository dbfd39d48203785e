"""The convex set around a region that proofs are about."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_ROOM = 1e-10  # For float64's rounding.


class Enclosure(NamedTuple):
    """For each of N inputs a box and, under L2, an ellipsoid that cuts it. All are (N, d).

    The ellipsoid holds the points `center + axes * u` with ‖u‖ ≤ 1.
    """

    low: Tensor
    high: Tensor
    center: Tensor | None = None
    axes: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Enclosure":
        """The same function of each part, such as a cast or a choice of rows."""
        center, axes = (None if part is None else function(part) for part in self[2:])
        return Enclosure(function(self.low), function(self.high), center, axes)

    def standardized(self) -> tuple[Tensor, Tensor, "UnitSet"]:
        """For one input's parts: (origin, scale, unit), with each point origin + scale * u."""
        if self.center is None or self.axes is None:
            origin = torch.lerp(self.low, self.high, 0.5)
            scale = (self.high - origin).maximum(origin - self.low) * (1 + _ROOM)
            return origin, scale, UnitSet()
        ends = ((end - self.center) / self.axes * (1 + _ROOM) for end in (self.low, self.high))
        low, high = (end.nan_to_num(0).clamp(-1, 1)[:, None] for end in ends)
        return self.center, self.axes, UnitSet(low, high)


class UnitSet(NamedTuple):
    """The cube [-1, 1]^d or, given a box (d, 1) that holds 0, the part of the unit ball in it."""

    low: Tensor | None = None
    high: Tensor | None = None

    def to(self, like: Tensor) -> "UnitSet":
        return UnitSet(*(None if end is None else end.to(like) for end in self))

    def minimize(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For each column a of `rows`, a lower bound on a·u, and a point that about attains it."""
        if self.low is None or self.high is None:
            return -rows.abs().sum(0), rows.sign().neg_()
        tiny = torch.finfo(rows.dtype).tiny ** 0.5
        wanted, room = rows.square(), torch.where(rows > 0, self.low, self.high).square()
        # The minimiser is clip(-t a). Newton's steps on t² approach the sphere from inside.
        square = 1 / wanted.sum(0).clamp(min=tiny)
        for _ in range(4):
            used = (square * wanted).minimum(room)
            slope = (wanted * (used < room)).sum(0).clamp(min=tiny)
            square = square + (1 - used.sum(0)).clamp(min=0) / slope
        t = square.clamp(max=1 / tiny).sqrt()
        point = (-t * rows).clamp(self.low, self.high)
        # The Lagrangian of ‖u‖² ≤ 1 at the multiplier 1/2t, which is a bound for any t.
        return (rows * point).sum(0) + (point.square().sum(0) - 1 - _ROOM) / (2 * t), point


def round_outward(low: Tensor, high: Tensor, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    """The smallest box around [low, high] whose ends are values of `precision`, in float64."""

    def down(values: Tensor) -> Tensor:
        near = values.to(precision)
        below = torch.nextafter(near, near.new_tensor(-math.inf))
        return torch.where(near.double() > values, below, near).double()

    return down(low), -down(-high)
