"""What is known so far about each input's radius. Every witness enters through `offer`."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lightning_robust.core.checks import check_seconds
from lightning_robust.core.errors import ContradictionError
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.results.radii import Radii
from lightning_robust.threat import Threat
from lightning_robust.threat.balls import Balls

OVERSHOOT = 2e-6  # how far past an exact radius its witness may lie, in `unit`s
ROUND_DOWN = 1 - 1e-11


@dataclass(frozen=True, kw_only=True)
class Goal:
    """When a search for radii may stop.

    Attributes:
        max_radius: A bracket is done once the closed ball of this radius is proved safe.
        decide: It is also done, however wide, once a witness lies in that ball.
        tolerance: The width at which a bracket is closed. None suits the training set's range.
        time_budget: Further seconds, after the fixed effort, for the brackets still open.
        progress: Whether long work shows a progress bar.
    """

    max_radius: float = math.inf
    decide: bool = False
    tolerance: float | None = None
    time_budget: float | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if not self.max_radius >= 0:
            raise ValueError(f"max_radius must not be negative, but is {self.max_radius}.")
        check_seconds(self.time_budget)
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise ValueError(f"tolerance must be a finite number above 0, not {self.tolerance}.")


class Brackets:
    """Lower bounds, which the methods raise, and the nearest checked witnesses."""

    def __init__(self, vote: WeightedVote, balls: Balls, y: np.ndarray, goal: Goal) -> None:
        self.vote, self.balls, self.x, self.y = vote, balls, balls.centers, y
        self.max_radius, self.decide = goal.max_radius, goal.decide
        self.extent = vote.extent
        self.tolerance = goal.tolerance or 1e-4 * self.extent
        # A bound that reaches the cutoff stays above max_radius when it is rounded down.
        self.cutoff = self.max_radius * (1 + 1e-9) + 1e-12 * self.extent
        self.lower, self.upper = np.zeros(len(y)), np.full(len(y), math.inf)
        self.witness = np.full(self.x.shape, math.nan)
        self.solved = np.zeros(len(y), dtype=bool)  # an exact method has set the lower bound

    def offer(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Clip points to the box, keep each row's nearest error, and say which were errors."""
        points = points.clip(*self.balls.limits(rows))
        wrong = self.vote.predict(points) != self.y[rows]
        distances = np.where(wrong, self.balls.lengths(points - self.x[rows]), math.inf)
        np.minimum.at(self.upper, rows, distances)
        best = wrong & (distances == self.upper[rows])
        self.witness[rows[best]] = points[best]
        return wrong

    def raise_lower(self, rows: np.ndarray | int, bounds: np.ndarray | float) -> None:
        self.lower[rows] = np.fmax(self.lower[rows], bounds)

    def unit(self, rows: np.ndarray | int) -> np.ndarray:
        """The length that the step past a boundary is measured in."""
        return np.maximum(self.lower[rows], min(1.0, self.extent))

    def met(self, rows: np.ndarray) -> np.ndarray:
        """Whether the witness confirms that the lower bound is the radius."""
        return self.upper[rows] <= self.lower[rows] + OVERSHOOT * self.unit(rows)

    def worth_proving(self, rows: np.ndarray | int) -> np.ndarray:
        """The lower bound that would finish each row, as its witness stands."""
        upper = self.upper[rows]
        closing = 0.0 if self.decide else upper - 0.99 * self.tolerance
        # With max_radius inside the bracket the question is unanswered, however narrow that is.
        return np.where(upper > self.max_radius, self.cutoff, closing)

    def open(self, rows: np.ndarray) -> np.ndarray:
        """The rows that further work could still help."""
        lower, upper = self.lower[rows], self.upper[rows]
        wide = (upper > lower + self.tolerance) & (not self.decide)
        return rows[(wide | (upper > self.max_radius)) & (lower < self.cutoff)]

    def settled_lower(self) -> np.ndarray:
        """The lower bounds, rounded down. One above its witness, beyond rounding, is a bug."""
        lower = self.lower * ROUND_DOWN
        rounding = 1e-9 * self.upper + 1e-12 * self.extent
        rounding += 4 * self.balls.lengths(np.spacing(self.x))
        for row in np.flatnonzero(lower > self.upper + rounding)[:1]:
            raise ContradictionError(
                f"example {row} is proved safe up to radius {lower[row]:.10g}, but has a witness "
                f"at {self.upper[row]:.10g}"
            )
        return np.minimum(lower, self.upper)

    def result(self, threat: Threat) -> Radii:
        lower = self.settled_lower()
        upper = np.where(self.solved & self.met(np.arange(len(lower))), lower, self.upper)
        low, high, witness, distance = map(
            torch.from_numpy, (lower, upper, self.witness, self.upper)
        )
        return Radii.under(threat, low, high, witness, distance)
