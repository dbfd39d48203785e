"""What every method for radii works on, and when an input's bracket is good enough."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_robust.core.deadline import Deadline
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.search.evidence import OVERSHOOT, Evidence
from lightning_robust.threat.balls import Balls

NO_LIMIT = sys.float_info.max  # The radius of a threat that asks for whole radii.
ROUND_DOWN = 1 - 1e-11  # Covers the rounding of every method's last steps.


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A vote, the balls around N inputs, and the evidence that the methods add to.

    Attributes:
        y: (N,). The class that must win around each input, or with `avoids`, that must not.
        decide: Whether a witness inside the threat's ball finishes an input, however far it is.
        tolerance: The width at which a bracket is closed.
        slack: (N,). A Euclidean k-NN may take a point for the nearer of two although its squared
            distance is this much greater. Proofs allow for it. It is 0 for our own classifiers.
    """

    vote: WeightedVote
    balls: Balls
    y: np.ndarray
    evidence: Evidence
    deadline: Deadline
    decide: bool
    tolerance: float
    slack: np.ndarray
    avoids: bool = False

    @property
    def x(self) -> np.ndarray:
        return self.balls.centers

    @property
    def extent(self) -> float:
        return self.vote.extent

    @property
    def cutoff(self) -> float:
        """A bound that reaches this stays above the threat's radius when it is rounded down."""
        return self.evidence.radius * (1 + 1e-9) + 1e-12 * self.extent

    def is_error(self, classes: np.ndarray, y: np.ndarray | int) -> np.ndarray:
        """Where these answers, or the labels of these training points, go against entries of y."""
        return (classes == y) if self.avoids else (classes != y)

    def offer(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Offer points as witnesses, clipped to the box, and say which are errors."""
        return self.evidence.offer(rows, points.clip(*self.balls.limits(rows)))

    def raise_lower(self, rows: Any, bounds: Any, method: str, solved: Any = False) -> None:
        """Record lower bounds, rounded down."""
        self.evidence.raise_lower(rows, bounds * ROUND_DOWN, method, solved)

    def unit(self, radii: np.ndarray | float) -> np.ndarray:
        """The length that the step past a boundary at each radius is measured in."""
        return np.maximum(radii, min(1.0, self.extent))

    def is_reached(self, rows: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Whether each row's witness lies at its radius, or just past it."""
        return self.evidence.distances[rows] <= radii + OVERSHOOT * self.unit(radii)

    def worth_proving(self, rows: np.ndarray | int) -> np.ndarray:
        """The lower bound that would close each bracket, as its witness stands."""
        upper = self.evidence.distances[rows]
        # While the threat's radius is inside a bracket, its question is open.
        return np.where(upper > self.evidence.radius, self.cutoff, upper - 0.99 * self.tolerance)

    def is_open(self, rows: np.ndarray | int) -> np.ndarray:
        """Whether further work could help each row."""
        lower = self.evidence.lower[rows]
        upper = self.evidence.distances[rows]
        wanted = upper > self.evidence.radius
        if not self.decide:
            wanted |= upper > lower + self.tolerance
        return wanted & (lower <= self.evidence.radius)

    def open(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.is_open(rows)]
