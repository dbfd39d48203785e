"""A pipeline's features around each row, as a sum of what each column or switch does alone.

A moving column is *straight* if its features are affine in it, and *bent* if it has `Pieces`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from lightning_robust.estimators.bent import Stretch
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.followed import (
    features_at,
    followed_features,
    option_features,
    separated,
)
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.pieces import Pieces, Prober
from lightning_robust.estimators.preprocessing import Shape, require_traced
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.steepest import steepest
from lightning_robust.threat.switches import Switch

EPS = float(np.finfo(np.float64).eps)
MAX_COMBINATIONS = 64  # of categories that get a proof each; further columns share one box
ASCENT_STEPS = 12
# What a step other than a scaler may err by, relative to its feature's largest value: so many
# units of its columns' precision, and at least this share.
STEP_UNITS = 16
STEP_ERROR = 2.0**-30


class _Lookup(NamedTuple):
    """The features that a switch decides, and (options, features) their values."""

    switch: Switch
    features: np.ndarray
    values: np.ndarray


class AffineFeatures:
    """Points are (N, d) or (n, N, d), around N rows.

    Attributes:
        own: (N, F). The rows' own features, from the pipeline's own `transform`.
        jacobian: (F, d), sparse. Each feature's slope in its column, if that is straight.
        bent: (d,), bool. The bent columns.
        is_exact: Whether the points of `least` reach its bounds.
    """

    def __init__(self, job: Job) -> None:
        region = job.region
        self.job = job
        self._region = region
        features = separated(job, followed_features(job), dense)
        self.own = dense(job.inputs(np.arange(len(region)), region.values))
        require_traced(features, self.own.shape[1])
        columns = np.array([feature.column for feature in features])
        self._columns = columns.clip(min=0)
        slopes = np.array([feature.slope for feature in features]) * job.moving[columns]
        is_affine = np.array([feature.shape <= Shape.AFFINE for feature in features])
        self.bent = np.isin(np.arange(region.columns.count), columns[~is_affine & (slopes != 0)])
        in_bent = self.bent[columns] & (slopes != 0)
        self._slopes = np.where(in_bent, 0.0, slopes)
        places = np.arange(len(features)), self._columns
        self.jacobian = csr_array((self._slopes, places), (len(features), region.columns.count))

        self._lookups = []
        for switch in region.switching:
            if len(switch.options):
                decided = np.flatnonzero(np.isin(columns, switch.columns))
                values = option_features(job, switch, dense)[:, decided]
                self._lookups.append(_Lookup(switch, decided, values))
        self._pieces: dict[int, Pieces] = {}
        self.is_exact = not self.bent.any() or region.threat.norm == "linf"
        if not is_affine.all():
            prober = Prober(job, features, dense)
            for column in np.flatnonzero(self.bent).tolist():
                pieces = prober.pieces(column, np.flatnonzero(in_bent & (columns == column)))
                self._pieces[column] = pieces
                self.is_exact &= bool((pieces.first != pieces.last).sum(axis=1).max() <= 1)

        # Each scaling rounds twice, in the column's own precision, at the row and at the point.
        scalings = np.array([feature.scalings for feature in features]) * (self._slopes != 0)
        self._pipeline_eps = 2 * scalings * job.precision.eps[columns]
        self._largest = np.zeros(len(features))
        for at, feature in enumerate(features):
            if in_bent[at] or feature.unknown:
                eps = job.precision.eps[list(feature.sources)].max()
                self._pipeline_eps[at] = max(STEP_ERROR, STEP_UNITS * eps)
                self._largest[at] = np.abs(self.own[:, at]).max()
        for pieces in self._pieces.values():
            self._largest[pieces.features] = np.abs([pieces.first, pieces.last]).max(axis=(0, 1))

    def at(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(..., N, F): the features of valid points around these rows."""
        found = self._without_bends(rows, points)
        if not self._pieces:
            return found
        flat_rows = np.broadcast_to(rows, points.shape[:-1]).ravel()
        flat_points = self.job.rounded(flat_rows, points.reshape(len(flat_rows), points.shape[-1]))
        for column, values in self._bent_features(flat_rows, flat_points).items():
            places = self._pieces[column].features
            values = values.reshape(*points.shape[:-1], len(places))
            missing = np.isnan(points[..., column, None])
            found[..., places] = np.where(missing, found[..., places], values)
        return found

    def sizes(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(N, F): a bound on the features, and on their terms, at points no larger than these."""
        raw = np.nan_to_num(np.abs(points) + np.abs(self._region.values[rows]))
        sizes = np.abs(self.own[rows]) + raw[:, self._columns] * self._slopes + self._largest
        for lookup in self._lookups:
            sizes[:, lookup.features] += np.abs(lookup.values).max(axis=0)
        return sizes

    def sizes_within(self, rows: np.ndarray, radius: np.ndarray) -> np.ndarray:
        """(N, F): the same anywhere in the regions of these radii."""
        part = self._region[rows]
        largest = np.abs(part.values) + np.maximum(part.down, part.up) * radius[:, None]
        largest = np.minimum(largest, np.maximum(np.abs(part.floor), np.abs(part.ceiling)))
        return self.sizes(rows, largest)

    @property
    def relative_error(self) -> np.ndarray:
        """(F,): the rounding in `at` and in the pipeline itself, as a share of `sizes`."""
        return 8 * EPS + self._pipeline_eps

    def error(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(N, F): a bound on that rounding at points no larger than these."""
        return self.relative_error * self.sizes(rows, points)

    def least(
        self, rows: np.ndarray, weights: np.ndarray, radius: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A lower bound (..., N) on the sum of weight × feature, and the best points (..., N, d).

        Both hold up to rounding, so `region.project` must make the points valid. Under L1 and L2
        a bent column gets the whole radius for itself.
        """
        part = self._region[rows]
        slopes = weights.reshape(-1, weights.shape[-1]) @ self.jacobian
        slopes = slopes.reshape(*weights.shape[:-1], part.columns.count)
        points = part.values + steepest(part, -slopes, radius)
        for switch, places, values in self._lookups:
            terms = weights[..., places] @ values.T
            own = (weights[..., places] * self.own[rows][:, places]).sum(axis=-1)
            free = part.switches(switch.columns[0], radius) & (terms.min(axis=-1) < own)
            switch.put(points, terms.argmin(axis=-1), free)
        bounds = (weights * self._without_bends(rows, points)).sum(axis=-1)
        if self._pieces:
            for column, stretch in self._stretches(rows, *part.box(radius)).items():
                places = stretch.pieces.features
                own = (weights[..., places] * self.own[rows][:, places]).sum(axis=-1)
                term, value = stretch.least(weights[..., places])
                falls = (term < own) & ~np.isnan(part.values[:, column])
                bounds = bounds + np.where(falls, term - own, 0)
                points[..., column] = np.where(falls, value, part.values[:, column])
        return bounds, points

    def best(self, rows: np.ndarray, weights: np.ndarray, radius: np.ndarray) -> np.ndarray:
        """(..., N, d): the points of `least` for the greatest sum."""
        return self.least(rows, -weights, radius)[1]

    def term_range(
        self, row: int, weights: np.ndarray, column: int, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(C, m) twice: bounds on the change of C sums, as one bent column moves to m intervals."""
        rows = np.full(len(low), row)
        first = self._region.values[rows]
        last = first.copy()
        if np.isnan(first[:, column]).any():
            return np.zeros((len(weights), len(low))), np.zeros((len(weights), len(low)))
        first[:, column] = low
        last[:, column] = high
        stretch = self._stretches(rows, first, last)[column]
        own_weights = weights[:, stretch.pieces.features]
        own = own_weights @ self.own[row, stretch.pieces.features]
        each = np.repeat(own_weights[:, None], len(low), axis=1)
        return stretch.least(each)[0] - own[:, None], -stretch.least(-each)[0] - own[:, None]

    def ascend(
        self,
        gradient: Callable[..., np.ndarray],
        rows: np.ndarray,
        radius: np.ndarray,
        goals: np.ndarray,
    ) -> None:
        """Attack by Frank and Wolfe's method.

        Args:
            gradient: It takes features, and the goal of each row.
            goals: One for each of the job's rows.
        """
        job = self.job
        points = self._region.values[rows]
        switching = list(self._region.choices)
        for step in range(ASCENT_STEPS):
            if not len(rows) or job.deadline.expired:
                return
            weights = gradient(self.at(rows, points), goals[rows])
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
        low = self._without_bends(rows, first)
        high = self._without_bends(rows, last)
        for column, stretch in self._stretches(rows, first, last).items():
            present = ~np.isnan(part.values[:, column])
            places = np.ix_(present, stretch.pieces.features)
            least, most = stretch.box()
            low[places] = least[present]
            high[places] = most[present]
        error = self.error(rows, np.maximum(np.abs(first), np.abs(last)))
        low -= error
        high += error
        owners = np.arange(len(rows))
        combinations = 1
        for switch, features, values in self._lookups:
            free = part.switches(switch.columns[0], radius)[owners]
            least = values.min(axis=0)
            most = values.max(axis=0)
            combinations *= len(values)
            if combinations <= MAX_COMBINATIONS:
                copies = np.repeat(np.arange(len(owners)), np.where(free, len(values), 1))
                least = most = np.tile(values, (free.sum(), 1))
                owners, low, high, free = (each[copies] for each in (owners, low, high, free))
            low[np.ix_(free, features)] = least
            high[np.ix_(free, features)] = most
        box = torch.from_numpy(low), torch.from_numpy(high)
        if part.threat.norm == "linf" or self._pieces:
            return owners, Enclosure(*box)
        # An L1 ball lies in the L2 ball. A column that feeds n features moves n times over.
        repeats = np.bincount(self._columns, self._slopes != 0)[self._columns]
        # The sum of ellipsoids with axes a and b lies in that with (1 + s)(a² + b² / s) squared.
        exact = radius[:, None] * self._slopes
        rounding = error * math.sqrt(len(self._slopes))
        s = max(1e-6, float(self._pipeline_eps.max()) ** 0.5)
        axes = np.sqrt((1 + s) * (exact**2 * repeats + rounding**2 / s)) + 1e-150
        return owners, Enclosure(*box, torch.from_numpy(self.own[rows]), torch.from_numpy(axes))

    def _without_bends(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """As `at`, with the bent columns left at the rows' own values."""
        values = self._region.values[rows]
        change = points - values
        change[np.isnan(change)] = 0
        found = self.own[rows] + change[..., self._columns] * self._slopes
        for switch, features, table in self._lookups:
            moved = (change[..., switch.columns] != 0).any(axis=-1, keepdims=True)
            switched = table[switch.index(points)]
            found[..., features] = np.where(moved, switched, found[..., features])
        return found

    def _bent_features(self, rows: np.ndarray, points: np.ndarray) -> dict[int, np.ndarray]:
        """For each bent column, (n, f): its features at (n, d) rounded points.

        The real steps give them, and they are kept to what their piece allows. So the check of
        the copy fails wherever a step does not behave as the proof takes it to.
        """
        found = {}
        curved = [column for column, pieces in self._pieces.items() if not pieces.is_flat]
        asked = self._region.values[rows]
        for column in curved:
            pieces = self._pieces[column]
            asked[:, column] = points[:, column].clip(pieces.least[0], pieces.greatest[-1])
        if curved:
            places = np.concatenate([self._pieces[column].features for column in curved])
            real = features_at(self.job, rows, asked, dense, places)
        for column, pieces in self._pieces.items():
            piece = pieces.index(points[:, column])
            found[column] = pieces.first[piece]
            if not pieces.is_flat:
                own, real = np.split(real, [len(pieces.features)], axis=1)
                found[column] = own.clip(pieces.first[piece], pieces.last[piece])
        return found

    def _stretches(self, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> dict[int, Stretch]:
        """For each bent column, the values that it can hold from `low` to `high`, both (N, d)."""
        if not self._pieces:
            return {}
        own = self._region.values[rows]
        # An interval that holds no such value gets its two neighbours.
        ends = np.sort([self.job.precision.up(low), self.job.precision.down(high)], axis=0)
        for column, pieces in self._pieces.items():
            present = np.nan_to_num(ends[..., column], nan=pieces.least[0])
            ends[..., column] = present.clip(pieces.least[0], pieces.greatest[-1])
        at_ends = self._bent_features(np.tile(rows, 2), np.concatenate(ends))
        return {
            column: Stretch(
                pieces, own[:, column], *ends[..., column], *np.split(at_ends[column], 2)
            )
            for column, pieces in self._pieces.items()
        }
