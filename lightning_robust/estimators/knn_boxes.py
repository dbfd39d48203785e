"""Proofs for k-NN on a box of any shape, whichever way ties in distance are broken."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from lightning_robust.estimators.affine import EPS

MAX_BOXES = 48  # into which one box is split
CHUNK_DISTANCES = 2**22

Ellipsoid = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Ballot:
    """A class wins wherever `needed` of the k nearest points are its own.

    So a rival point does no harm if `needed` own points are nearer all over a box: whenever it is
    among the k nearest, so are they. The box is safe if at most k - `needed` others are left.
    """

    points: np.ndarray
    labels: np.ndarray
    k: int
    needed: int
    order: float

    def is_safe(
        self, low: np.ndarray, high: np.ndarray, label: int, ball: Ellipsoid | None = None
    ) -> bool:
        """Whether the label wins on the part of a box that lies in the (center, axes) ellipsoid."""
        center, half = (low + high) / 2, np.nextafter((high - low) / 2, np.inf)
        # Libraries expand the squares, which loses more the further the points are from 0.
        size = max(self._size, float(np.linalg.norm(np.abs(center) + half, self.order)))
        error = 8 * (len(center) + 4) * EPS * (size**2 if self.order == 2 else size)
        distances, reach = self._distances(center[None])[0], np.linalg.norm(half, self.order)
        limit = np.partition(distances, self.k - 1)[self.k - 1] + 2 * reach
        limit += 2 * (error**0.5 if self.order == 2 else error)
        own = np.flatnonzero((distances <= limit) & (self.labels == label))
        rivals = self.points[(distances <= limit) & (self.labels != label)]
        own = self.points[own[np.argsort(distances[own])[: 2 * self.k + 14]]]
        if len(own) < self.needed or rivals.size * len(own) > CHUNK_DISTANCES:
            return len(rivals) <= self.k - self.needed

        if ball is not None and self.order == 2:
            gaps = np.linalg.norm((rivals[:, None] - own) * ball[1], axis=2)
            excess = _square_excess(own, rivals, ball[0]) + 2 * gaps
            rivals = rivals[self._harmful(excess, error)]
        waiting = [(center, half, rivals)]
        for _ in range(MAX_BOXES):
            center, half, rivals = waiting.pop()
            if ball is None or _meets(center, half, ball):
                at_center, excess = self._excess(own, rivals, center, half)
                if self._harmful(at_center, error).sum() > self.k - self.needed and ball is None:
                    return False
                rivals = rivals[self._harmful(excess, error)]
                if len(rivals) > self.k - self.needed:
                    spread = np.abs(rivals[:8, None] - own[: self.needed]).sum(axis=(0, 1))
                    step = half / 2 * (np.arange(len(half)) == (half * spread).argmax())
                    waiting += [(center + way * step, half - step, rivals) for way in (-1, 1)]
            if not waiting:
                return True
        return False

    def towards_rivals(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(N, F): from the nearest own points to the nearest rivals, as many as turn the vote."""
        found, step = np.zeros_like(features), max(1, CHUNK_DISTANCES // len(self.points))
        for start in range(0, len(features), step):
            rows = slice(start, start + step)
            distances, own = self._distances(features[rows]), self.labels == labels[rows, None]
            for sign, others, count in ((-1, ~own, self.k), (1, own, self.k // 2 + 1)):
                nearest = np.argpartition(np.where(others, np.inf, distances), count - 1, axis=1)
                found[rows] += sign * self.points[nearest[:, :count]].mean(axis=1)
        return found

    @cached_property
    def _size(self) -> float:
        return float(np.linalg.norm(self.points, self.order, axis=1).max())

    def _distances(self, features: np.ndarray) -> np.ndarray:
        return cdist(features, self.points, "minkowski", p=self.order)

    def _harmful(self, excess: np.ndarray, error: float) -> np.ndarray:
        return (excess < -error).sum(axis=1) < self.needed

    def _excess(
        self, own: np.ndarray, rivals: np.ndarray, center: np.ndarray, half: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(rivals, own): how much further the own point is at the center, and at most."""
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


def _meets(center: np.ndarray, half: np.ndarray, ball: Ellipsoid) -> bool:
    gap = (np.abs(center - ball[0]) - half - 4 * EPS * (np.abs(center) + half)).clip(0)
    return bool(np.linalg.norm(gap / ball[1]) <= 1 + 1e-9)
