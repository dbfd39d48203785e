"""What a threat allows around each input. No code outside this package knows its geometry."""

import copy
import math

import torch
from torch import Tensor

from lightning_robust.threat.ball_geometry import BallGeometry
from lightning_robust.threat.budget_geometry import BudgetGeometry
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.geometry import Geometry
from lightning_robust.threat.model import Threat, check_inputs
from lightning_robust.threat.randomness import Randomness
from lightning_robust.threat.units import Normalization, Units, plain_normalization

__all__ = ["Normalization", "Region", "plain_normalization"]


class Region:
    """What a threat allows around each of N inputs. Points are flat: (N, d) or (n, N, d).

    Points are in the network's units, and lengths in the threat's: raw units, or multiples of the
    budgets. Points may be kept in `center`'s precision, which is at least float32, but only
    `project` makes them valid. Float64 results are on the CPU if the device has no float64.

    With `lazy`, a ball's ends are worked out only for the rows that are used. That suits many
    inputs, of which a few are taken at a time.
    """

    def __init__(
        self,
        x: Tensor,
        threat: Threat,
        normalized: Normalization | None = None,
        *,
        lazy: bool = False,
    ) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"inputs must be a floating-point tensor, not {found}. Convert them.")
        check_inputs(x)
        self.threat = threat
        self.dtype = x.dtype
        self.shape = x.shape[1:]
        self._units = Units(x, normalized)
        center = x.detach().reshape(len(x), math.prod(self.shape))
        kind = BallGeometry if threat.is_ball else BudgetGeometry
        self._geometry: Geometry = kind(
            center.to(self._units.working, copy=True), threat, self._units
        )
        if not lazy:
            self._geometry.extent()

    @property
    def center(self) -> Tensor:
        """(N, d): the inputs."""
        return self._geometry.center

    @property
    def low(self) -> Tensor:
        """(N, d): the least value of each feature that the inputs' precision can hold."""
        return self._geometry.low

    @property
    def high(self) -> Tensor:
        """(N, d): the greatest."""
        return self._geometry.high

    def __len__(self) -> int:
        return len(self.center)

    def __getitem__(self, rows: Tensor | slice) -> "Region":
        return self._with(self._geometry.rows(rows))

    def at(self, radii: Tensor) -> "Region":
        """The region with a radius of its own (N,) for each input. `threat` stays as it is."""
        return self._with(self._geometry.at(radii))

    def enclosure(self, precision: torch.dtype | None = None) -> Enclosure:
        """The set that proofs cover, in float64: the region, rounded outward to `precision`.

        It holds every real point of the region and its nearest value in that precision, which is
        the inputs' own by default. It also holds the values between integers and categories.
        """
        return self._geometry.enclosure(precision or self.dtype)

    def distances(self, points: Tensor) -> Tensor:
        """(N,), float64: the radius at which the threat first allows each point."""
        return self._geometry.distances(points)

    def project(self, points: Tensor) -> Tensor:
        """The nearest allowed points, in the inputs' dtype. Rounding never leaves the threat."""
        points = torch.where(points.isnan(), self.center.to(points.device), points)
        return self._geometry.project(points).to(self.dtype)

    def step(self, points: Tensor, gradient: Tensor, length: float | Tensor) -> Tensor:
        """Go `length` in the steepest direction, and come back to the threat up to rounding."""
        return self._geometry.step(points, gradient, length)

    def sample(self, randomness: Randomness, stream: int, n: int = 1) -> Tensor:
        """(n, N, d): uniform points of the ball, clipped to the box, or uniform valid rows."""
        return self._geometry.sample(randomness, stream, n)

    def shift(self, points: Tensor, change: Tensor, size: float) -> Tensor:
        """Add `size * change`, which is in raw units."""
        return torch.addcmul(points, change, size / self._units.working_std)

    def to_raw(self, points: Tensor) -> Tensor:
        """Points in raw units, as float64."""
        return self._units.to_raw(points)

    def from_raw(self, raw: Tensor) -> Tensor:
        """Raw points in the network's units, as float64."""
        return self._units.from_raw(raw)

    def _with(self, geometry: Geometry) -> "Region":
        other = copy.copy(self)
        other._geometry = geometry
        return other
