"""A pipeline's features around each row, where they are affine in the columns that move."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Shape
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.steepest import steepest

EPS = float(np.finfo(np.float64).eps)
MAX_COMBINATIONS = 64  # of categories that get a proof each; further columns share one box
ASCENT_STEPS = 12


class AffineFeatures:
    """Checked against the pipeline's own `transform` at random points of the regions.

    Attributes:
        own: (N, F). The rows' own features.
    """

    def __init__(self, job: Job) -> None:
        features, self._evidence = job.features(Shape.AFFINE), job.evidence
        self._region = region = job.evidence.region
        job.evidence.wide, rows = True, np.arange(len(region))
        self.own = dense(job.inputs(rows, region.values))
        if self.own.shape[1] != len(features):
            raise NoProofError("its features could not be traced to the table's columns")
        self._columns = columns = np.array([feature.column for feature in features])
        self._slopes = np.array([feature.slope for feature in features]) * job.moving[columns]
        shape = len(features), region.columns.count
        self._jacobian = csr_array((self._slopes, (np.arange(len(features)), columns)), shape)
        self._categories = {
            column: (np.flatnonzero(columns == column), table[:, columns == column])
            for column, table in job.category_features(dense).items()
        }
        self.probes = self._probe(job, rows[:256])

    def at(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(N, F): the features of valid points around these rows."""
        change = np.nan_to_num(points - self._region.values[rows])
        found = self.own[rows] + change[:, self._columns] * self._slopes
        for column, (features, table) in self._categories.items():
            moved = np.flatnonzero(change[:, column])
            codes = np.searchsorted(self._region.choices[column], points[moved, column])
            found[moved[:, None], features] = table[codes]
        return found

    def error(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(N, F): a bound on the rounding in `at`, and in the pipeline itself."""
        raw = np.nan_to_num(np.abs(points) + np.abs(self._region.values[rows]))
        sizes = np.abs(self.own[rows]) + raw[:, self._columns] * self._slopes
        for features, table in self._categories.values():
            sizes[:, features] += np.abs(table).max(axis=0)
        return 8 * EPS * sizes

    def best(self, rows: np.ndarray, weights: np.ndarray, radius: np.ndarray) -> np.ndarray:
        """(N, d): the allowed points with the greatest sum of weight × feature, up to rounding."""
        part = self._region[rows]
        points = part.values + steepest(part, weights @ self._jacobian, radius)
        for column, (features, table) in self._categories.items():
            gains = weights[:, features] @ table.T
            own = (weights[:, features] * self.own[rows][:, features]).sum(axis=1)
            free = part.switches(column, radius) & (gains.max(axis=1) > own)
            points[free, column] = part.choices[column][gains.argmax(axis=1)[free]]
        return points

    def ascend(
        self, gradient: Callable[..., np.ndarray], rows: np.ndarray, radius: np.ndarray
    ) -> None:
        """Attack by Frank and Wolfe's method. `gradient` takes features and class indices."""
        evidence, points = self._evidence, self._region.values[rows]
        for step in range(ASCENT_STEPS):
            if not len(rows):
                return
            weights = gradient(self.at(rows, points), evidence.classes[rows])
            corners = self.best(rows, weights, radius)
            points += (corners - points) * 2 / (step + 2)
            points[:, list(self._categories)] = corners[:, list(self._categories)]
            points = self._region[rows].project(points, radius)
            left = ~evidence.offer(rows, points)
            rows, radius, points = rows[left], radius[left], points[left]

    def enclosures(self, rows: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, Enclosure]:
        """Sets of features that together cover the regions, and the position in `rows` of each."""
        part = self._region[rows]
        ends = part.box(radius)
        error = np.maximum(*(self.error(rows, end) for end in ends))
        low, high = self.at(rows, ends[0]) - error, self.at(rows, ends[1]) + error
        owners = np.arange(len(rows))
        sizes = (len(table) for _, table in self._categories.values())
        for (column, (features, table)), combinations in zip(
            self._categories.items(), itertools.accumulate(sizes, lambda a, b: a * b), strict=True
        ):
            free = part.switches(column, radius)[owners]
            least, most = table.min(axis=0), table.max(axis=0)
            if combinations <= MAX_COMBINATIONS:
                copies = np.repeat(np.arange(len(owners)), np.where(free, len(table), 1))
                least = most = np.tile(table, (free.sum(), 1))
                owners, low, high, free = owners[copies], low[copies], high[copies], free[copies]
            low[np.ix_(free, features)], high[np.ix_(free, features)] = least, most
        box = torch.from_numpy(low), torch.from_numpy(high)
        if part.threat.norm == "linf":
            return owners, Enclosure(*box)
        # An L1 ball lies in the L2 ball. A column that feeds n features moves n times over.
        repeats = np.bincount(self._columns, self._slopes != 0)[self._columns]
        # The sum of ellipsoids with axes a and b lies in that with (1 + s)(a² + b² / s) squared.
        exact, rounding = radius[:, None] * self._slopes, error * math.sqrt(len(self._slopes))
        axes = np.sqrt((1 + 1e-6) * (exact**2 * repeats + 1e6 * rounding**2)) + 1e-150
        return owners, Enclosure(*box, torch.from_numpy(self.own[rows]), torch.from_numpy(axes))

    def _probe(self, job: Job, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features of random points, with the model's own labels there."""
        part, generator = self._region[rows], np.random.default_rng(0)
        low, high = part.box()
        points = low + (high - low) * generator.random(low.shape)
        for column in self._categories:
            points[:, column] = generator.choice(part.choices[column], len(rows))
        points = part.project(points)
        found = dense(job.inputs(rows, points))
        if not (np.abs(found - self.at(rows, points)) <= self.error(rows, points)).all():
            raise NoProofError("its pipeline does not scale the columns as it says")
        return found, self._evidence.fitted.predict(self._evidence.table(rows, points))

    def require_same_labels(self, scores: np.ndarray) -> None:
        """Refuse a copy of the model whose scores for `probes` clearly give other labels."""
        classes, ordered = np.asarray(self._evidence.fitted.classes), np.sort(scores, axis=1)
        clear = ordered[:, -1] - ordered[:, -2] > 1e-6 * (1 + np.abs(scores).max(axis=1))
        if (classes[scores.argmax(axis=1)] != self.probes[1])[clear].any():
            raise NoProofError("our copy of it does not predict as it does")
