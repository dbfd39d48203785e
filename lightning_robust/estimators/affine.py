"""A pipeline's features around each row, where they are affine in the columns that move."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Shape, require_traced
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.steepest import steepest

EPS = float(np.finfo(np.float64).eps)
MAX_COMBINATIONS = 64  # of categories that get a proof each; further columns share one box
ASCENT_STEPS = 12


class _Switch(NamedTuple):
    """The features of a column that can switch, and (categories, features) their values."""

    features: np.ndarray
    values: np.ndarray


class AffineFeatures:
    """Points are (N, d) or (n, N, d), around N rows.

    Attributes:
        own: (N, F). The rows' own features, from the pipeline's own `transform`.
    """

    def __init__(self, job: Job) -> None:
        features = job.features(Shape.AFFINE)
        region = job.region
        self._job = job
        self._region = region
        self.own = dense(job.inputs(np.arange(len(region)), region.values))
        require_traced(features, self.own.shape[1])
        columns = np.array([feature.column for feature in features])
        self._columns = columns
        self._slopes = np.array([feature.slope for feature in features]) * job.moving[columns]
        places = np.arange(len(features)), columns
        self._jacobian = csr_array((self._slopes, places), (len(features), region.columns.count))
        self._switches = {
            column: _Switch(np.flatnonzero(columns == column), table[:, columns == column])
            for column, table in job.category_features(dense).items()
        }
        # Each scaling rounds twice, in the column's own precision, at the row and at the point.
        scalings = np.array([feature.scalings for feature in features]) * (self._slopes != 0)
        self._pipeline_eps = 2 * scalings * job.precision.eps[columns]

    def at(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(..., N, F): the features of valid points around these rows."""
        change = points - self._region.values[rows]
        change[np.isnan(change)] = 0
        found = self.own[rows] + change[..., self._columns] * self._slopes
        for column, switch in self._switches.items():
            codes = np.searchsorted(self._region.choices[column], points[..., column])
            switched = switch.values[codes.clip(max=len(switch.values) - 1)]
            moved = change[..., column, None] != 0
            found[..., switch.features] = np.where(moved, switched, found[..., switch.features])
        return found

    def sizes(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(N, F): a bound on the features, and on their terms, at points no larger than these."""
        raw = np.nan_to_num(np.abs(points) + np.abs(self._region.values[rows]))
        sizes = np.abs(self.own[rows]) + raw[:, self._columns] * self._slopes
        for switch in self._switches.values():
            sizes[:, switch.features] += np.abs(switch.values).max(axis=0)
        return sizes

    @property
    def relative_error(self) -> np.ndarray:
        """(F,): the rounding in `at` and in the pipeline itself, as a share of `sizes`."""
        return 8 * EPS + self._pipeline_eps

    def error(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(N, F): a bound on that rounding at points no larger than these."""
        return self.relative_error * self.sizes(rows, points)

    def best(self, rows: np.ndarray, weights: np.ndarray, radius: np.ndarray) -> np.ndarray:
        """(..., N, d): the allowed points with the greatest sum of weight × feature.

        That holds up to rounding, so `region.project` must make them valid.
        """
        part = self._region[rows]
        slopes = weights.reshape(-1, weights.shape[-1]) @ self._jacobian
        slopes = slopes.reshape(*weights.shape[:-1], part.columns.count)
        points = part.values + steepest(part, slopes, radius)
        for column, switch in self._switches.items():
            gains = weights[..., switch.features] @ switch.values.T
            own = (weights[..., switch.features] * self.own[rows][:, switch.features]).sum(axis=-1)
            free = part.switches(column, radius) & (gains.max(axis=-1) > own)
            chosen = part.choices[column][gains.argmax(axis=-1)]
            points[..., column] = np.where(free, chosen, points[..., column])
        return points

    def ascend(
        self, gradient: Callable[..., np.ndarray], rows: np.ndarray, radius: np.ndarray
    ) -> None:
        """Attack by Frank and Wolfe's method. `gradient` takes features and class indices."""
        job = self._job
        points = self._region.values[rows]
        switching = list(self._switches)
        for step in range(ASCENT_STEPS):
            if not len(rows) or job.deadline.expired:
                return
            weights = gradient(self.at(rows, points), job.specification.classes[rows])
            corners = self.best(rows, weights, radius)
            points += (corners - points) * 2 / (step + 2)
            points[:, switching] = corners[:, switching]
            points = self._region[rows].project(points, radius)
            left = ~job.offer(rows, points)
            rows = rows[left]
            radius = radius[left]
            points = points[left]

    def enclosures(self, rows: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, Enclosure]:
        """Sets of features that together cover the regions, and the position in `rows` of each."""
        part = self._region[rows]
        first, last = part.box(radius)
        error = self.error(rows, np.maximum(np.abs(first), np.abs(last)))
        low = self.at(rows, first) - error
        high = self.at(rows, last) + error
        owners = np.arange(len(rows))
        combinations = 1
        for column, switch in self._switches.items():
            free = part.switches(column, radius)[owners]
            least = switch.values.min(axis=0)
            most = switch.values.max(axis=0)
            combinations *= len(switch.values)
            if combinations <= MAX_COMBINATIONS:
                copies = np.repeat(np.arange(len(owners)), np.where(free, len(switch.values), 1))
                least = most = np.tile(switch.values, (free.sum(), 1))
                owners, low, high, free = (each[copies] for each in (owners, low, high, free))
            low[np.ix_(free, switch.features)] = least
            high[np.ix_(free, switch.features)] = most
        box = torch.from_numpy(low), torch.from_numpy(high)
        if part.threat.norm == "linf":
            return owners, Enclosure(*box)
        # An L1 ball lies in the L2 ball. A column that feeds n features moves n times over.
        repeats = np.bincount(self._columns, self._slopes != 0)[self._columns]
        # The sum of ellipsoids with axes a and b lies in that with (1 + s)(a² + b² / s) squared.
        exact = radius[:, None] * self._slopes
        rounding = error * math.sqrt(len(self._slopes))
        s = max(1e-6, float(self._pipeline_eps.max()) ** 0.5)
        axes = np.sqrt((1 + s) * (exact**2 * repeats + rounding**2 / s)) + 1e-150
        return owners, Enclosure(*box, torch.from_numpy(self.own[rows]), torch.from_numpy(axes))
