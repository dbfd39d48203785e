"""What a threat allows around each input. No other code knows a threat's geometry."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_robust.threat.enclosure import Enclosure, round_outward
from lightning_robust.threat.model import NORM_ORDERS, Threat, check_inputs, require_ball
from lightning_robust.threat.randomness import Randomness

Normalization = tuple[float | Sequence[float], float | Sequence[float]]
_EPS = torch.finfo(torch.float64).eps


def plain_normalization(normalized: Any) -> Normalization | None:
    """A checked (mean, std), as floats or lists that a checkpoint can hold."""
    if normalized is None:
        return None
    try:
        mean, std = (torch.as_tensor(part, dtype=torch.float64) for part in normalized)
    except (TypeError, ValueError) as error:
        raise ValueError(f"normalized must be (mean, std), not {normalized!r}.") from error
    if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
        raise ValueError(f"normalized needs a finite mean and a positive std, not {normalized!r}.")
    return mean.tolist(), std.tolist()


class Region:
    """What a threat allows around each of N inputs. Points are flat: (N, d) or (n, N, d).

    Points are in the network's units, and lengths in the threat's raw units. Points may be kept
    in `center`'s precision, which is at least float32, but only `project` makes them valid.
    """

    def __init__(self, x: Tensor, threat: Threat, normalized: Normalization | None = None) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"inputs must be a floating-point tensor, not {found}. Convert them.")
        require_ball(threat, "a network")
        self.threat, self.dtype, self.shape = threat, x.dtype, x.shape[1:]
        exact = x.detach().reshape(len(x), math.prod(x.shape[1:])).double()
        self.center = exact.to(torch.promote_types(x.dtype, torch.float32), copy=True)
        mean, self._std = (_per_feature(part, x) for part in normalized or (0.0, 1.0))
        self._mean = mean
        self._scale = self._std.to(self.center.dtype)
        if normalized is None:
            check_inputs(x, threat)
        elif x.numel():
            raw = self.to_raw(exact)
            # Normalising rounded the inputs, perhaps in float32 before a cast to float64.
            eps = max(torch.finfo(x.dtype).eps, torch.finfo(torch.float32).eps)
            check_inputs(raw, threat, slack=2 * eps * float(raw.abs().max() + mean.abs().max()))

        reach = threat.radius / self._std
        down, up = -reach, reach
        if threat.bounds is not None:
            low, high = ((bound - mean) / self._std for bound in threat.bounds)
            down = (low - exact).clamp_(min=-reach).clamp_(max=0)
            up = (high - exact).clamp_(max=reach).clamp_(min=0)
        self.low, self.high = (self._inward(exact, d).to(self.center.dtype) for d in (down, up))
        if threat.bounds is not None and x.dtype == torch.float64:
            # Here x + (bound - x) is itself rounded, and may pass the bound.
            self.low = self.low.maximum(low.minimum(exact))
            self.high = self.high.minimum(high.maximum(exact))

    def __len__(self) -> int:
        return len(self.center)

    def __getitem__(self, rows: Tensor | slice) -> "Region":
        part = copy.copy(self)
        part.center, part.low, part.high = self.center[rows], self.low[rows], self.high[rows]
        return part

    def enclosure(self, precision: torch.dtype | None = None) -> Enclosure:
        """The set that proofs cover, in float64: the region, rounded outward to `precision`.

        It holds every real point of the region and its nearest value in that precision, which is
        the inputs' own by default.
        """
        precision, center = precision or self.dtype, self.center.double()
        reach = self.threat.radius / self._std
        error = 2 * _EPS * (center.abs() + reach) * (reach > 0)
        low, high = center - reach - error, center + reach + error
        if self.threat.bounds is not None:
            floor, ceiling = (self.from_raw(center.new_tensor(end)) for end in self.threat.bounds)
            error = 2 * _EPS * ((self._mean != 0) | (self._std != 1)).double()
            low = low.maximum(floor - (error * floor.abs()).nan_to_num(0)).minimum(center)
            high = high.minimum(ceiling + (error * ceiling.abs()).nan_to_num(0)).maximum(center)
        low, high = round_outward(low, high, precision)
        if self.threat.norm != "l2" or self.threat.radius == 0:
            return Enclosure(low, high)
        rounding = torch.finfo(precision).eps / 2 * low.abs().maximum(high.abs()) * self._std
        radius = self.threat.radius + rounding.norm(dim=1, keepdim=True)
        return Enclosure(low, high, center, (radius / self._std * (1 + 1e-12)).expand_as(center))

    def distances(self, points: Tensor) -> Tensor:
        """(N,), float64: the radius at which the threat first allows each point."""
        change = (points.double() - self.center.double()) * self._std
        return change.norm(NORM_ORDERS[self.threat.norm], dim=-1)

    def project(self, points: Tensor) -> Tensor:
        """The nearest allowed points, in the inputs' dtype. Rounding never leaves the threat."""
        points = torch.where(points.isnan(), self.center, points)
        if self.threat.norm == "l2":
            center = self.center.double()
            change = points.double().nan_to_num(posinf=1e100, neginf=-1e100) - center
            # Just inside, so that a norm summed in the inputs' own precision agrees.
            inside = 1 - (1e-12 if self.dtype == torch.float64 else 1e-6)
            points = self._inward(center, self._shorten(change, self.threat.radius * inside))
        return points.clamp(self.low, self.high).to(self.dtype)

    def step(self, points: Tensor, gradient: Tensor, length: float | Tensor) -> Tensor:
        """Go `length` in the steepest direction, and come back to the threat up to rounding."""
        if self.threat.norm == "linf":
            moved = torch.addcmul(points, gradient.sign(), length / self._scale)
            return moved.clamp_(self.low, self.high)
        blocked = torch.where(gradient > 0, points >= self.high, points <= self.low)
        direction = _unit(gradient.masked_fill(blocked, 0) / self._scale)
        change = points - self.center + direction * (length / self._scale)
        return self.center + self._shorten(change, self.threat.radius)

    def sample(self, randomness: Randomness, stream: int, n: int = 1) -> Tensor:
        """(n, N, d): uniform points of the ball, clipped to the box."""
        d = self.center.shape[1]
        if self.threat.norm == "linf":
            change = randomness.uniform(stream, n, d)
        else:
            # A uniform point of the sphere in d + 2 dimensions is one of the ball in d.
            change = _unit(randomness.normal(stream, n, d + 2))[..., :d]
        points = self.shift(self.center, change.transpose(0, 1), self.threat.radius)
        return points.clamp_(self.low, self.high)

    def shift(self, points: Tensor, change: Tensor, size: float) -> Tensor:
        """Add `size * change`, which is in raw units."""
        return torch.addcmul(points, change, size / self._scale)

    def to_raw(self, points: Tensor) -> Tensor:
        """Points in the threat's units, as float64."""
        return points.double() * self._std + self._mean

    def from_raw(self, raw: Tensor) -> Tensor:
        return (raw - self._mean) / self._std

    def _shorten(self, change: Tensor, radius: float) -> Tensor:
        """Project onto the L2 ball within the box, which gives clip(t * change) for a t ≤ 1."""
        std, center = self._std.to(change.dtype), self.center.to(change.dtype)
        raw = change * std
        t = (radius / raw.norm(dim=-1, keepdim=True)).nan_to_num(1.0).clamp(max=1)
        if self.threat.bounds is None:
            return change * t
        down, up = self.low - center, self.high - center
        wanted, room = raw.square(), (torch.where(raw > 0, up, down) * std).square()
        # The squared norm is concave in t², so Newton's steps from below stay inside the ball.
        square = t.square()
        for _ in range(3):
            used = torch.minimum(square * wanted, room)
            slope = (wanted * (used < room)).sum(-1, keepdim=True)
            spare = (radius**2 - used.sum(-1, keepdim=True)).clamp(min=0)
            square = (square + (spare / slope).nan_to_num(0.0)).clamp(max=1)
        return (change * square.sqrt()).clamp(down, up)

    def _inward(self, center: Tensor, change: Tensor) -> Tensor:
        """center + change, both float64, rounded to the inputs' dtype towards the center."""
        points = (center + change).to(self.dtype)
        beyond = (points.double() - center).abs_() > change.abs()
        return torch.where(beyond, torch.nextafter(points, center.to(self.dtype)), points)


def _unit(vectors: Tensor) -> Tensor:
    """Scale to unit L2 norm, by way of the largest entry so that squares cannot underflow."""
    tiny = torch.finfo(vectors.dtype).tiny
    vectors = vectors / vectors.abs().amax(-1, keepdim=True).clamp(min=tiny)
    return vectors / vectors.norm(dim=-1, keepdim=True).clamp(min=tiny)


def _per_feature(values: float | Sequence[float], x: Tensor) -> Tensor:
    """A number, one value per channel or an array that fits an example, as () or (d,)."""
    given = torch.tensor(values, dtype=torch.float64, device=x.device)
    if given.numel() == 1:
        return given.reshape(())
    shaped = given.reshape(-1, *[1] * (x.ndim - 2)) if given.ndim == 1 else given
    try:
        return shaped.expand(1, *x.shape[1:]).reshape(-1)
    except RuntimeError as error:
        raise ValueError(
            f"normalized= holds values of shape {tuple(given.shape)}, which do not fit inputs of "
            f"shape {tuple(x.shape)}. Give one mean and std, or one per channel (dimension 1)."
        ) from error
