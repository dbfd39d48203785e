"""Proofs for k-NN on a box of any shape, whichever way ties and close calls in distance go."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from lightning_robust.estimators.knn_rounding import EPS, Rounding

MAX_BOXES = 48  # into which one box is split
CHUNK_DISTANCES = 2**22


class Ellipsoid(NamedTuple):
    center: np.ndarray
    axes: np.ndarray


class Box(NamedTuple):
    low: np.ndarray
    high: np.ndarray

    @property
    def center(self) -> np.ndarray:
        return (self.low + self.high) / 2

    @property
    def half(self) -> np.ndarray:
        """How far it reaches from its rounded center, rounded up."""
        center = self.center
        return np.nextafter(np.maximum(self.high - center, center - self.low), np.inf)

    def halves(self, axis: int) -> tuple["Box", "Box"]:
        cut = np.arange(len(self.low)) == axis
        below = Box(self.low, np.where(cut, self.center, self.high))
        above = Box(np.where(cut, self.center, self.low), self.high)
        return below, above

    def meets(self, ball: Ellipsoid) -> bool:
        gap = np.maximum(self.low - ball.center, ball.center - self.high).clip(0) * (1 - 4 * EPS)
        return bool(np.linalg.norm(gap / ball.axes) <= 1 + 1e-9)


@dataclass(frozen=True, kw_only=True)
class NearestPoints:
    """A class wins wherever `needed` of the k nearest points are its own.

    So a rival point does no harm if `needed` own points are nearer all over a box: whenever it is
    among the k nearest, so are they. The box is safe if at most k - `needed` others are left.
    With `avoids`, a label names the rivals, and the points of all other classes are own.
    """

    points: np.ndarray
    labels: np.ndarray
    k: int
    needed: int
    order: float
    rounding: Rounding
    avoids: bool = False

    def is_safe(self, box: Box, label: int, ball: Ellipsoid | None = None) -> bool:
        """Whether the label wins on the part of a box that lies in the ellipsoid."""
        harmless = self.k - self.needed
        distances = self._distances(box.center[None])[0]
        reach = np.linalg.norm(box.half, self.order)
        size = np.linalg.norm(np.abs(box.center) + box.half, self.order)
        # No point that is further from the center than this is a neighbour anywhere in the box.
        limit = np.partition(distances, self.k - 1)[self.k - 1] + 2 * reach
        slack = float(self.rounding.slack(size, limit))
        limit += 2 * slack ** (1 / self.rounding.power)
        is_own = (self.labels == label) != self.avoids
        own = np.flatnonzero((distances <= limit) & is_own)
        own = self.points[own[np.argsort(distances[own])[: 2 * self.k + 14]]]
        rivals = self.points[(distances <= limit) & ~is_own]
        if len(own) < self.needed or rivals.size * len(own) > CHUNK_DISTANCES:
            return len(rivals) <= harmless

        if ball is not None and self.order == 2:
            gains = 2 * np.linalg.norm((rivals[:, None] - own) * ball.axes, axis=2)
            rivals = rivals[self._harmful(_square_excess(own, rivals, ball.center) + gains, slack)]
        waiting = [(box, rivals)]
        for _ in range(MAX_BOXES):
            box, rivals = waiting.pop()
            if ball is None or box.meets(ball):
                at_center, at_worst = self._excess(own, rivals, box)
                if ball is None and self._harmful(at_center, slack).sum() > harmless:
                    return False
                rivals = rivals[self._harmful(at_worst, slack)]
                if len(rivals) > harmless:
                    spread = np.abs(rivals[:8, None] - own[: self.needed]).sum(axis=(0, 1))
                    axis = int((box.half * spread).argmax())
                    waiting += [(half, rivals) for half in box.halves(axis)]
            if not waiting:
                return True
        return False

    def towards_rivals(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(N, F): from the nearest own points to the nearest rivals, as many as turn the vote."""
        found = np.zeros_like(features)
        step = max(1, CHUNK_DISTANCES // len(self.points))
        for start in range(0, len(features), step):
            rows = slice(start, start + step)
            distances = self._distances(features[rows])
            own = (self.labels == labels[rows, None]) != self.avoids
            found[rows] -= self._mean_of_nearest(np.where(own, distances, np.inf), self.k)
            found[rows] += self._mean_of_nearest(np.where(own, np.inf, distances), self.k // 2 + 1)
        return found

    def _mean_of_nearest(self, distances: np.ndarray, count: int) -> np.ndarray:
        return self.points[np.argpartition(distances, count - 1, axis=1)[:, :count]].mean(axis=1)

    def _distances(self, features: np.ndarray) -> np.ndarray:
        return cdist(features, self.points, "minkowski", p=self.order)

    def _harmful(self, excess: np.ndarray, slack: float) -> np.ndarray:
        """The rivals than which fewer than `needed` own points are clearly nearer."""
        return (excess < -slack).sum(axis=1) < self.needed

    def _excess(
        self, own: np.ndarray, rivals: np.ndarray, box: Box
    ) -> tuple[np.ndarray, np.ndarray]:
        """(rivals, own): how much greater the own point's key is at the center, and at most."""
        center = box.center
        half = box.half
        if self.order == 2:
            # The difference of the squares is linear, so this bound is reached.
            excess = _square_excess(own, rivals, center)
            return excess, excess + 2 * np.abs(rivals[:, None] - own) @ half

        def bound(half: np.ndarray) -> np.ndarray:
            furthest = np.linalg.norm(np.abs(own - center) + half, self.order, axis=1)
            nearest = np.linalg.norm((np.abs(rivals - center) - half).clip(0), self.order, axis=1)
            return furthest - nearest[:, None]

        return bound(0 * half), bound(half)


def _square_excess(own: np.ndarray, rivals: np.ndarray, at: np.ndarray) -> np.ndarray:
    return ((own - at) ** 2).sum(axis=1) - ((rivals - at) ** 2).sum(axis=1)[:, None]
