"""What is known so far about each input's radius. Every witness enters through `offer`."""

import math

import numpy as np
import torch

from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.index import lengths
from lightning_robust.results.radii import Radii
from lightning_robust.threat import NORM_ORDERS

OVERSHOOT = 2e-6  # how far past an exact radius its witness may lie, in `unit`s
ROUND_DOWN = 1 - 1e-11


class Brackets:
    """Lower bounds, which the methods raise, and the nearest checked witnesses."""

    def __init__(
        self,
        vote: WeightedVote,
        x: np.ndarray,
        y: np.ndarray,
        norm: str,
        bounds: tuple[float, float] | None,
        max_radius: float,
        tolerance: float | None,
    ) -> None:
        self.vote, self.x, self.y, self.norm, self.bounds = vote, x, y, norm, bounds
        self.max_radius = max_radius
        self.extent = vote.extent
        self.tolerance = 1e-4 * self.extent if tolerance is None else tolerance
        # A bound that reaches the cutoff stays above max_radius when it is rounded down.
        self.cutoff = max_radius * (1 + 1e-9) + 1e-12 * self.extent
        self.lower, self.upper = np.zeros(len(x)), np.full(len(x), math.inf)
        self.witness = np.full(x.shape, math.nan)
        self.solved = np.zeros(len(x), dtype=bool)  # an exact method has set the lower bound

    def box(self, rows: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The attacker's limits, widened to hold an input that rounding put just outside."""
        low, high = self.bounds or (-math.inf, math.inf)
        return np.minimum(self.x[rows], low), np.maximum(self.x[rows], high)

    def offer(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Clip points to the box, keep each row's nearest error, and say which were errors."""
        points = points.clip(*self.box(rows))
        wrong = self.vote.predict(points) != self.y[rows]
        distances = np.where(wrong, lengths(points - self.x[rows], self.norm), math.inf)
        np.minimum.at(self.upper, rows, distances)
        best = wrong & (distances == self.upper[rows])
        self.witness[rows[best]] = points[best]
        return wrong

    def raise_lower(self, row: int, bound: float) -> None:
        self.lower[row] = max(self.lower[row], bound)

    def unit(self, rows: np.ndarray | int) -> np.ndarray:
        """The length that the step past a boundary is measured in."""
        return np.maximum(self.lower[rows], min(1.0, self.extent))

    def met(self, rows: np.ndarray) -> np.ndarray:
        """Whether the witness confirms that the lower bound is the radius."""
        return self.upper[rows] <= self.lower[rows] + OVERSHOOT * self.unit(rows)

    def open(self, rows: np.ndarray) -> np.ndarray:
        """The rows that further work could still help."""
        lower, upper = self.lower[rows], self.upper[rows]
        # With a max_radius inside the bracket the question is unanswered, however narrow that is.
        enough = self.max_radius if self.max_radius < math.inf else lower + self.tolerance
        return rows[(upper > enough) & (lower < self.cutoff)]

    def stretch(self, metric: str) -> float:
        """The smallest c with ‖·‖_metric <= c ‖·‖_threat."""
        return self.x.shape[1] ** max(0, 1 / NORM_ORDERS[metric] - 1 / NORM_ORDERS[self.norm])

    def result(self) -> Radii:
        lower = np.minimum(self.lower * ROUND_DOWN, self.upper)
        upper = np.where(self.solved & self.met(np.arange(len(lower))), lower, self.upper)
        ends = torch.from_numpy(lower), torch.from_numpy(upper)
        witness, distance = torch.from_numpy(self.witness), torch.from_numpy(self.upper)
        return Radii(*ends, witness, self.norm, self.bounds, distance)


def project(steps: np.ndarray, radii: np.ndarray, norm: str) -> np.ndarray:
    """The nearest point to each step (N, d) in the ball of its radius (N,)."""
    radii = radii[:, None]
    if norm == "linf":
        return steps.clip(-radii, radii)
    if norm == "l2":
        return steps * (radii / np.maximum(lengths(steps, norm)[:, None], radii).clip(min=1e-300))
    largest = np.sort(np.abs(steps))[:, ::-1].cumsum(axis=1)
    cut = ((largest - radii) / np.arange(1, steps.shape[1] + 1)).max(axis=1, keepdims=True)
    return np.sign(steps) * (np.abs(steps) - cut.clip(min=0)).clip(min=0)
