"""The convex set around a region that proofs are about."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Enclosure(NamedTuple):
    """For each of N inputs a box and, under L2, an ellipsoid that cuts it. All are (N, d).

    The ellipsoid holds the points `center + axes * u` with ‖u‖ ≤ 1.
    """

    low: Tensor
    high: Tensor
    center: Tensor | None = None
    axes: Tensor | None = None


def round_outward(low: Tensor, high: Tensor, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    """The smallest box around [low, high] whose ends are values of `precision`, in float64."""

    def down(values: Tensor) -> Tensor:
        near = values.to(precision)
        below = torch.nextafter(near, near.new_tensor(-math.inf))
        return torch.where(near.double() > values, below, near).double()

    return down(low), -down(-high)
