"""Balls of any radius around float64 points, for the searches that bracket a radius."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from lightning_robust.threat.model import (
    NORM_ORDERS,
    Threat,
    check_inputs,
    feature_bounds,
    require_ball,
)

DUAL_ORDERS = {1.0: math.inf, 2.0: 2.0, math.inf: 1.0}
Rows = np.ndarray | slice | int


def lengths(vectors: np.ndarray, norm: str) -> np.ndarray:
    """The norms along the last axis."""
    return np.linalg.norm(vectors, NORM_ORDERS[norm], axis=-1)


def require_inside(points: np.ndarray, threat: Threat, given: Any) -> tuple[np.ndarray, np.ndarray]:
    """The threat's flat bounds. `given` is the user's input, if `points` is a flat copy of it."""
    shape = np.shape(points if given is None else given)[1:]
    floor, ceiling = feature_bounds(threat, shape, len(points))
    if threat.bounds is not None and len(points):
        checked = points if floor.ndim == 2 else np.stack([points.min(axis=0), points.max(axis=0)])
        inputs = given if torch.is_tensor(given) else torch.tensor(checked).reshape(-1, *shape)
        # Scaling to the box, or float32, can leave a value one rounding error outside it.
        sizes = np.nan_to_num(np.abs([floor, ceiling]), posinf=0).max(axis=0)
        check_inputs(inputs, threat, np.finfo(np.float32).eps * sizes)
    return floor, ceiling


@dataclass(frozen=True)
class Balls:
    """Around each of N points, the balls of one norm, cut by a box. The arrays are (N, d)."""

    centers: np.ndarray
    norm: str
    floor: np.ndarray
    ceiling: np.ndarray

    @classmethod
    def around(cls, points: np.ndarray, threat: Threat, given: object = None) -> Self:
        """The threat's balls. `given` is the user's input, if `points` is a flat copy of it."""
        require_ball(threat, "this search")
        floor, ceiling = require_inside(points, threat, given)
        return cls(
            points, threat.norm, *(np.broadcast_to(e, points.shape) for e in (floor, ceiling))
        )

    @classmethod
    def within(cls, points: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[Self, float]:
        """Balls that fill the given boxes from some radius on, and a radius at which they do."""
        widest = np.maximum(high - points, points - low).max(initial=0)
        return cls(points, "linf", low, high), float(widest) * (1 + 1e-9)

    @property
    def order(self) -> float:
        return NORM_ORDERS[self.norm]

    @property
    def dual_order(self) -> float:
        return DUAL_ORDERS[self.order]

    @property
    def are_boxes(self) -> bool:
        return self.norm == "linf"

    def limits(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The box, widened to hold a center that rounding put just outside."""
        centers = self.centers[rows]
        return np.minimum(centers, self.floor[rows]), np.maximum(centers, self.ceiling[rows])

    def hull(self, rows: Rows, radii: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """A box around each ball, rounded outward."""
        (low, high) = self.limits(rows)
        reach = np.expand_dims(radii, -1)
        return (
            np.maximum(low, np.nextafter(self.centers[rows] - reach, -math.inf)),
            np.minimum(high, np.nextafter(self.centers[rows] + reach, math.inf)),
        )

    def sample(self, rows: np.ndarray, radius: float, generator: np.random.Generator) -> np.ndarray:
        """A random point of each of these balls."""
        centers = self.centers[rows]
        steps = generator.uniform(-radius, radius, centers.shape)
        return (centers + self.shorten(steps, np.full(len(rows), radius))).clip(*self.limits(rows))

    def lengths(self, steps: np.ndarray) -> np.ndarray:
        """The radius that each step, along the last axis, needs."""
        return lengths(steps, self.norm)

    def gain(self, slopes: np.ndarray) -> np.ndarray:
        """The most that a step of length 1 adds to each linear function, with no box."""
        if self.are_boxes:  # Called for each input, where np.linalg.norm's checks would count.
            return np.abs(slopes).sum(axis=-1)
        return np.linalg.norm(slopes, self.dual_order, axis=-1)

    def stretch(self, metric: str) -> float:
        """The longest that a step of length 1 can be in `metric`."""
        return self.centers.shape[1] ** max(0, 1 / NORM_ORDERS[metric] - 1 / self.order)

    def shorten(self, steps: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """The nearest step to each of (n, d) whose length is within its radius (n,)."""
        radii = radii[:, None]
        if self.norm == "linf":
            return steps.clip(-radii, radii)
        if self.norm == "l2":
            longest = np.maximum(self.lengths(steps)[:, None], radii)
            return steps * (radii / longest.clip(min=1e-300))
        largest = np.sort(np.abs(steps))[:, ::-1].cumsum(axis=1)
        cut = ((largest - radii) / np.arange(1, steps.shape[1] + 1)).max(axis=1, keepdims=True)
        return np.sign(steps) * (np.abs(steps) - cut.clip(min=0)).clip(min=0)
