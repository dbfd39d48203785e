"""L∞ and L2 balls around a network's inputs, cut by the threat's box."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from lightning_robust.threat.enclosure import Enclosure, round_outward
from lightning_robust.threat.geometry import Geometry
from lightning_robust.threat.model import NORM_ORDERS, Threat, check_inputs, feature_bounds
from lightning_robust.threat.randomness import Randomness
from lightning_robust.threat.units import EPS, Units


class BallGeometry(Geometry):
    def __init__(self, center: Tensor, threat: Threat, units: Units) -> None:
        self.center = center
        self.units = units
        self.norm = threat.norm
        self.radius: float | Tensor = threat.radius  # or (N, 1), float64
        self.box = None
        if threat.bounds is not None:
            # Each end is (d,), or (N, d) with a box for each example.
            self.box = tuple(map(units.from_raw, feature_bounds(threat, units.shape, len(center))))
            self._require_inside(threat)
        self._ends: tuple[Tensor, Tensor] | None = None

    def extent(self) -> tuple[Tensor, Tensor]:
        if self._ends is None:
            self._ends = self.ends(self.radius)
        return self._ends

    def rows(self, rows: Tensor | slice) -> Self:
        part = copy.copy(self)
        part.center = self.center[rows]
        if self._ends is not None:
            part._ends = (self.low[rows], self.high[rows])
        on_cpu = rows.cpu() if isinstance(rows, Tensor) else rows
        if isinstance(self.radius, Tensor):
            part.radius = self.radius[on_cpu]
        if self.box is not None:
            part.box = tuple(end[on_cpu] if end.ndim == 2 else end for end in self.box)
        return part

    def at(self, radii: Tensor) -> Self:
        other = copy.copy(self)
        other.radius = self.units.exact(radii)[:, None]
        other._ends = None
        return other

    def ends(self, radius: float | Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest value of each feature, in the inputs' precision."""
        units = self.units
        center = units.exact(self.center)
        reach = radius / units.std
        down = -reach
        up = reach
        if self.box is not None:
            down = (self.box[0] - center).clamp_(min=-reach).clamp_(max=0)
            up = (self.box[1] - center).clamp_(max=reach).clamp_(min=0)
        low, high = (units.to_working(units.inward(center, change)) for change in (down, up))
        if self.box is not None and units.dtype == torch.float64:
            # Here x + (bound - x) is itself rounded, and may pass the bound.
            low = low.maximum(self.box[0].minimum(center))
            high = high.minimum(self.box[1].maximum(center))
        return low, high

    def enclosure(self, precision: torch.dtype) -> Enclosure:
        center = self.units.exact(self.center)
        mean = self.units.mean
        std = self.units.std
        reach = self.radius / std
        error = 2 * EPS * (center.abs() + reach) * (reach > 0)
        low = center - reach - error
        high = center + reach + error
        if self.box is not None:
            floor, ceiling = self.box
            error = 2 * EPS * ((mean != 0) | (std != 1)).double()
            low = low.maximum(floor - (error * floor.abs()).nan_to_num(0)).minimum(center)
            high = high.minimum(ceiling + (error * ceiling.abs()).nan_to_num(0)).maximum(center)
        low, high = round_outward(low, high, precision)
        if self.norm != "l2" or not reach.any():
            return Enclosure(low, high)
        # Below the smallest normal number, rounding is no longer relative.
        sizes = low.abs().maximum(high.abs()).clamp(min=torch.finfo(precision).tiny)
        rounding = torch.finfo(precision).eps / 2 * sizes * std
        radius = self.radius + rounding.norm(dim=1, keepdim=True)
        return Enclosure(low, high, center, (radius / std * (1 + 1e-12)).expand_as(center))

    def distances(self, points: Tensor) -> Tensor:
        change = (self.units.exact(points) - self.units.exact(self.center)) * self.units.std
        return change.norm(NORM_ORDERS[self.norm], dim=-1)

    def project(self, points: Tensor) -> Tensor:
        units = self.units
        if self.norm == "l2":
            center = units.exact(self.center)
            change = units.exact(points).nan_to_num(posinf=1e100, neginf=-1e100) - center
            # Just inside, so that a norm summed in the inputs' own precision agrees.
            inside = 1 - (1e-12 if units.dtype == torch.float64 else 1e-6)
            points = units.inward(center, self._shorten(change, self.radius * inside))
        return units.to_working(points).clamp(self.low, self.high)

    def step(self, points: Tensor, gradient: Tensor, length: float | Tensor) -> Tensor:
        std = self.units.working_std
        if self.norm == "linf":
            return torch.addcmul(points, gradient.sign(), length / std).clamp_(self.low, self.high)
        blocked = torch.where(gradient > 0, points >= self.high, points <= self.low)
        direction = _unit(gradient.masked_fill(blocked, 0) / std)
        change = points - self.center + direction * (length / std)
        return self.center + self._shorten(change, self.radius)

    def sample(self, randomness: Randomness, stream: int, n: int) -> Tensor:
        d = self.center.shape[1]
        if self.norm == "linf":
            change = randomness.uniform(stream, n, d)
        else:
            # A uniform point of the sphere in d + 2 dimensions is one of the ball in d.
            change = _unit(randomness.normal(stream, n, d + 2))[..., :d]
        reach = _like(self.radius, self.center) / self.units.working_std
        return torch.addcmul(self.center, change.transpose(0, 1), reach).clamp_(self.low, self.high)

    def _require_inside(self, threat: Threat) -> None:
        units, shape = self.units, (len(self.center), *self.units.shape)
        if not units.is_normalized:
            check_inputs(self.center.to(units.dtype).view(shape), threat)
        elif self.center.numel():
            raw = units.to_raw(self.center)
            slack = units.rounding(raw).amax(0).cpu().numpy()
            check_inputs(raw.view(shape), threat, slack, normalized=True)

    def _shorten(self, change: Tensor, radius: float | Tensor) -> Tensor:
        """Project onto the L2 ball within the box, which gives clip(t * change) for a t ≤ 1."""
        std, center, radius = (
            _like(each, change) for each in (self.units.std, self.center, radius)
        )
        raw = change * std
        t = (radius / raw.norm(dim=-1, keepdim=True)).nan_to_num(1.0).clamp(max=1)
        if self.box is None:
            return change * t
        down, up = (end.to(center.device) - center for end in (self.low, self.high))
        wanted, room = raw.square(), (torch.where(raw > 0, up, down) * std).square()
        # The squared norm is concave in t², so Newton's steps from below stay inside the ball.
        square = t.square()
        for _ in range(3):
            used = torch.minimum(square * wanted, room)
            slope = (wanted * (used < room)).sum(-1, keepdim=True)
            spare = (radius**2 - used.sum(-1, keepdim=True)).clamp(min=0)
            square = (square + (spare / slope).nan_to_num(0.0)).clamp(max=1)
        return (change * square.sqrt()).clamp(down, up)


def _like(value: float | Tensor, other: Tensor) -> Any:
    """In the other's precision and on its device, with float64 never on a device that lacks it."""
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.float64:
        return value.to(other.dtype).to(other.device)
    return value.to(other.device).to(other.dtype)


def _unit(vectors: Tensor) -> Tensor:
    """Scale to unit L2 norm, by way of the largest entry so that squares cannot underflow."""
    tiny = torch.finfo(vectors.dtype).tiny
    vectors = vectors / vectors.abs().amax(-1, keepdim=True).clamp(min=tiny)
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp(min=tiny)
