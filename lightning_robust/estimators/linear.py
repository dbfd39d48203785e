"""Linear classifiers, whose worst point in a region has a closed form."""

import itertools
import math
from functools import partial

import numpy as np

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.affine import EPS, AffineFeatures
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.job import Job

PRECISION = 1e-10  # of a radius, relative to itself
MAX_ROUNDS = 200


def solve_linear(job: Job) -> None:
    model = _Linear(job)
    for rows in job.chunks("Linear model", model.weights.shape[1]):
        model.solve(rows)


class _Linear:
    def __init__(self, job: Job) -> None:
        self.job, self.evidence, self.features = job, job.evidence, AffineFeatures(job)
        model, classes = job.evidence.fitted.final, len(np.asarray(job.evidence.fitted.classes))
        weights = np.atleast_2d(dense(model.coef_))
        biases = np.broadcast_to(dense(model.intercept_), len(weights))
        if classes == 2 and len(weights) == 1:
            weights, biases = np.vstack([0 * weights, weights]), np.append(0, biases)
        if len(weights) != classes or classes < 2:
            raise NoProofError("it does not have one score for each class")
        self.weights, self.biases = weights, biases
        self.features.require_same_labels(self.features.probes[0] @ weights.T + biases)

    def solve(self, rows: np.ndarray) -> None:
        evidence, everyone = self.evidence, np.arange(len(rows))
        scores = self.features.own[rows] @ self.weights.T + self.biases
        scores[everyone, evidence.classes[rows]] = -math.inf
        lower = np.full(len(rows), math.nextafter(evidence.radius, math.inf))
        nearest, beyond = np.zeros(len(rows), np.int64), np.zeros(len(rows))
        for turn, rivals in enumerate(np.argsort(-scores, axis=1).T[:-1]):
            left = everyone[
                (lower > 0) & (self.job.measures | (evidence.distances[rows] > evidence.radius))
            ]
            radius = np.minimum(lower[left], evidence.radius)
            leads, points = self._lead(rows[left], rivals[left], radius)
            # The likeliest rival's point is tried in safe regions too, to test the proof.
            tried = (leads >= 0) | (turn == 0)
            self._offer(rows[left[tried]], points[tried], radius[tried])
            broken, radius = left[leads >= 0], radius[leads >= 0]
            if self.job.measures and len(broken):
                lower[broken], beyond[broken] = self._root(rows[broken], rivals[broken], radius)
                nearest[broken] = rivals[broken]
            else:
                lower[broken] = 0
        evidence.lower[rows], evidence.solved[rows] = lower, True
        left = everyone[(lower <= evidence.radius) & self.job.measures]
        for overshoot in (0, 1e-12, 1e-9, 1e-7, 1e-6):
            radius = beyond[left] + overshoot * np.maximum(beyond[left], min(1, evidence.radius))
            _, points = self._lead(rows[left], nearest[left], radius)
            left = left[~self._offer(rows[left], points, radius)]

    def _offer(self, rows: np.ndarray, points: np.ndarray, radius: np.ndarray) -> np.ndarray:
        return self.evidence.offer(rows, self.evidence.region[rows].project(points, radius))

    def _lead(
        self, rows: np.ndarray, rivals: np.ndarray, radius: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """An upper bound on each rival's lead within a radius, and the point that reaches it."""
        labels, features = self.evidence.classes[rows], self.features
        weights = self.weights[rivals] - self.weights[labels]
        points = features.best(rows, weights, radius)
        leads = (weights * features.at(rows, points)).sum(axis=1)
        sizes = np.abs(self.weights[rivals]) + np.abs(self.weights[labels])
        error = (sizes * features.error(rows, points)).sum(axis=1)
        error += EPS * (np.abs(self.biases[rivals]) + np.abs(self.biases[labels]))
        leads += self.biases[rivals] - self.biases[labels] + error * (2 + weights.shape[1] / 4)
        return leads, points

    def _root(
        self, rows: np.ndarray, rivals: np.ndarray, unsafe: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A lower bound on the radius at which each lead reaches 0, and a radius just past it."""
        region = self.evidence.region
        stepwise = region.integer | np.isin(np.arange(region.columns.count), list(region.choices))
        ends, leads = np.stack([0 * unsafe, unsafe]), np.empty((2, len(rows)))
        leads[0], _ = self._lead(rows, rivals, ends[0])
        leads[1], points = self._lead(rows, rivals, ends[1])
        ends[1, leads[0] >= 0] = 0

        def secant(shift: float) -> np.ndarray:
            share = leads[0] / np.minimum(leads[0] - leads[1], -1e-300)
            return (ends[0] + (ends[1] - ends[0]) * share.clip(0, 1)) * (1 + shift)

        def last_step(before: bool) -> np.ndarray:
            """Whole numbers and categories make the lead jump."""
            reach = region[rows].reach(points)[:, stepwise].max(axis=1)
            return np.nextafter(reach, 0) if before else reach

        guesses = [partial(secant, shift * PRECISION / 4) for shift in (-1, 1)]
        guesses += [partial(last_step, before) for before in (False, True) if stepwise.any()]
        guesses.append(partial(ends.mean, axis=0))
        for guess in itertools.islice(itertools.cycle(guesses), MAX_ROUNDS * len(guesses)):
            radius, wide = guess(), ends[1] - ends[0] > PRECISION * ends[1]
            if not wide.any():
                break
            at = np.flatnonzero(wide & (ends[0] < radius) & (radius < ends[1]))
            found, moved = self._lead(rows[at], rivals[at], radius[at])
            side = (found >= 0).astype(int)
            ends[side, at], leads[side, at] = radius[at], found
            points[at[found >= 0]] = moved[found >= 0]
        return np.where(leads[0] < 0, np.nextafter(ends[0], math.inf), 0), ends[1]
