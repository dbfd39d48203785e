"""Linear classifiers, whose worst point in a region has a closed form.

Every bound allows for the model's own rounding, in the precision in which it really computes.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.affine import EPS, AffineFeatures
from lightning_robust.estimators.copies import EstimatorCopy, Scores, clear_winners
from lightning_robust.estimators.fitted import dense, per_class
from lightning_robust.estimators.job import Job
from lightning_robust.threat.columns import as_table

METHOD = "closed form"
PRECISION = 1e-10  # of a radius, relative to itself
MAX_ROUNDS = 200
MAX_PASSES = 64  # over all conditions, each of which settles one that is violated
# How far past a radius its witness is looked for. Only float32 needs the last ones.
OVERSHOOTS = (0, 1e-12, 1e-9, 1e-7, 1e-6, 1.9e-6, 1e-5, 1e-4, 1e-3, 1e-2)


def solve_linear(job: Job) -> None:
    model = LinearCopy(job)
    classes, features = model.weights.shape
    for rows in job.chunks("Linear model", classes * max(classes, features) // 4):
        model.check_regions(rows)
        model.solve(rows)


@dataclass(frozen=True)
class _Conditions:
    """K affine functions of the features for each of N rows, which must stay positive.

    Attributes:
        weights: (K, N, F).
        offsets: (K, N). Less the allowance for the rounding of the biases.
        rounding: (K, N, F). The allowance for each unit of a feature's size.
        groups: (K, N). One positive function is enough for its group.
    """

    weights: np.ndarray
    offsets: np.ndarray
    rounding: np.ndarray
    groups: np.ndarray

    def __getitem__(self, index: Any) -> "_Conditions":
        return _Conditions(*(values[index] for values in vars(self).values()))

    def of_groups(self, margins: np.ndarray) -> np.ndarray:
        """(K, N): each margin where it is the best of its group, and infinity elsewhere."""
        places = self.groups, np.arange(margins.shape[1])
        best = np.full((self.groups.max(initial=0) + 1, margins.shape[1]), -math.inf)
        np.maximum.at(best, places, margins)
        return np.where(margins < best[places], math.inf, margins)


class LinearCopy(EstimatorCopy):
    """Scores are weights (C, F) times the features, plus biases (C,)."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        model = job.fitted.final
        self.features = AffineFeatures(job)
        self.weights = np.atleast_2d(dense(model.coef_))
        self.biases = np.broadcast_to(dense(model.intercept_), len(self.weights))
        terms = self.weights.shape[1] + 2
        sizes = np.abs(self.weights)
        if hasattr(model, "dual_coef_") and hasattr(model, "support_vectors_"):
            # An SVC adds a product for each support vector, and those largely cancel.
            sizes = np.abs(dense(model.dual_coef_)) @ np.abs(dense(model.support_vectors_))
            terms += model.dual_coef_.shape[1]
        classes = len(np.asarray(job.fitted.classes))
        if classes == 2 and len(self.weights) == 1:
            self.weights = np.pad(self.weights, ((1, 0), (0, 0)))
            self.biases = np.pad(self.biases, (1, 0))
            sizes = np.pad(sizes, ((1, 0), (0, 0)))
        if len(self.weights) != classes or classes < 2:
            raise NoProofError("we can only read a linear model with one score for each class.")
        # A sum of n terms errs by at most n half-units of their total size. Ours are in float64.
        summing = terms * (self._eps() / 2 + 2 * EPS)
        self._rounding = sizes * (self.features.relative_error + summing)
        self._bias_rounding = np.abs(self.biases) * summing

    def real_scores(self, table: Any) -> np.ndarray:
        return per_class(self.job.fitted.call("decision_function", table))

    def own_scores(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        values = self.features.at(rows, points) @ self.weights.T + self.biases
        allowed = self.features.sizes(rows, points) @ self._rounding.T + self._bias_rounding
        return Scores(values, allowed, clear_winners(values, 2 * allowed.max(axis=1)))

    def solve(self, rows: np.ndarray) -> None:
        job = self.job
        each = np.arange(len(rows))
        conditions = self._conditions(rows)
        radius = np.full(len(rows), job.evidence.radius)
        margins, points = self._margins(rows, conditions, radius)
        margins = conditions.of_groups(margins)
        worst = margins.argmin(axis=0)
        # The worst point is tried in safe regions too, to test the proof.
        corners = job.rounded(rows, job.region[rows].project(points[worst, each]))
        self.check(rows, corners)
        job.evidence.offer(rows, corners)
        job.evidence.raise_margins(rows, margins[worst, each], METHOD)
        safe = margins[worst, each] > 0
        job.evidence.prove(rows[safe], job.evidence.radius, METHOD)
        if job.measures and not safe.all():
            self._measure(rows[~safe], conditions[:, ~safe], margins[:, ~safe])

    def _measure(self, rows: np.ndarray, conditions: _Conditions, margins: np.ndarray) -> None:
        """Shrink each radius to where a violated condition begins to hold, until all of them do."""
        job = self.job
        each = np.arange(len(rows))
        radius = np.full(len(rows), job.evidence.radius)
        lower = np.zeros(len(rows))
        beyond = np.zeros(len(rows))
        nearest = np.zeros(len(rows), np.int64)
        at_rows = (conditions.weights * self.features.own[rows]).sum(axis=-1) + conditions.offsets
        left = each
        for _ in range(MAX_PASSES):
            # The one that would reach 0 first, if it fell in a straight line.
            start = at_rows[:, left].clip(1e-300, 1e300)
            shares = np.where(margins > 0, math.inf, start / (start - margins.clip(max=0)))
            nearest[left] = shares.argmin(axis=0)
            chosen = conditions[nearest[left], left]
            radius[left], beyond[left] = self._root(rows[left], chosen, radius[left])
            part = conditions[:, left]
            margins = part.of_groups(self._margins(rows[left], part, radius[left])[0])
            safe = (margins > 0).all(axis=0)
            lower[left[safe]] = np.nextafter(radius[left[safe]], math.inf)
            going = ~safe & (radius[left] > 0)
            margins = margins[:, going]
            left = left[going]
            if not len(left):
                break

        left = each
        for overshoot in OVERSHOOTS:
            reach = beyond[left] + overshoot * np.maximum(beyond[left], min(1, job.evidence.radius))
            points = self.features.best(rows[left], -conditions.weights[nearest[left], left], reach)
            left = left[~job.offer(rows[left], job.region[rows[left]].project(points, reach))]
            if not len(left):
                break
        job.evidence.raise_lower(rows, lower, METHOD, solved=True)

    def _conditions(self, rows: np.ndarray) -> _Conditions:
        """The specification's rows through the model, without those that always hold."""
        wanted = self.job.specification[rows].rows(len(self.weights))
        always = wanted.offsets == math.inf
        kept = always.int().argsort(dim=1, stable=True)[:, : int((~always).sum(1).max())].T
        places = torch.arange(len(rows)), kept
        mix = csr_array(wanted.weights[places].flatten(0, 1).numpy())
        shape = tuple(kept.shape)
        biases = mix @ self.biases - abs(mix) @ self._bias_rounding
        return _Conditions(
            weights=(mix @ self.weights).reshape(*shape, -1),
            offsets=wanted.offsets[places].numpy() + biases.reshape(shape),
            rounding=(abs(mix) @ self._rounding).reshape(*shape, -1),
            groups=wanted.groups[kept].numpy(),
        )

    def _margins(
        self, rows: np.ndarray, conditions: _Conditions, radius: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A lower bound on each condition within a radius, and the point that reaches it."""
        features = self.features
        part = self.job.region[rows]
        points = features.best(rows, -conditions.weights, radius)
        values = (conditions.weights * features.at(rows, points)).sum(axis=-1)
        largest = np.abs(part.values) + np.maximum(part.down, part.up) * radius[:, None]
        largest = np.minimum(largest, np.maximum(np.abs(part.floor), np.abs(part.ceiling)))
        rounding = (conditions.rounding * features.sizes(rows, largest)).sum(axis=-1)
        return values + conditions.offsets - rounding, points

    def _root(
        self, rows: np.ndarray, condition: _Conditions, unsafe: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Radii just before and just past the one at which a condition for each row reaches 0.

        A margin is nearly straight, so secants find that in a few steps. Both are 0 if the
        condition fails at the row itself.
        """
        region = self.job.region
        stepwise = region.integer | np.isin(np.arange(region.columns.count), list(region.choices))
        low = np.zeros(len(rows))
        at_low, _ = self._margins(rows, condition, low)
        at_high, points = self._margins(rows, condition, unsafe)
        high = np.where(at_low > 0, unsafe, 0)

        def secant(shift: float) -> np.ndarray:
            share = at_low.clip(0) / np.maximum(at_low.clip(0) - at_high, 1e-300)
            return (low + (high - low) * share.clip(0, 1)) * (1 + shift)

        def last_step(before: bool) -> np.ndarray:
            """Whole numbers and categories make the margin jump."""
            reach = region[rows].reach(points)[:, stepwise].max(axis=1)
            return np.nextafter(reach, 0) if before else reach

        guesses: list[Any] = [partial(secant, shift * PRECISION / 4) for shift in (-1, 1)]
        guesses += [partial(last_step, before) for before in (False, True) if stepwise.any()]
        guesses.append(lambda: (low + high) / 2)
        for guess in itertools.islice(itertools.cycle(guesses), MAX_ROUNDS * len(guesses)):
            wide = high - low > PRECISION * high
            if not wide.any():
                break
            radius = guess()
            at = np.flatnonzero(wide & (low < radius) & (radius < high))
            margins, moved = self._margins(rows[at], condition[at], radius[at])
            safe = margins > 0
            low[at[safe]] = radius[at[safe]]
            at_low[at[safe]] = margins[safe]
            high[at[~safe]] = radius[at[~safe]]
            at_high[at[~safe]] = margins[~safe]
            points[at[~safe]] = moved[~safe]
        return low, high

    def _eps(self) -> float:
        """The precision of the model's product, for the rows as they are passed."""
        fitted = self.job.fitted
        row = self.job.real.given(np.zeros(1, np.int64))
        inputs = np.asarray(as_table(fitted.transform(row))).dtype
        product = np.result_type(
            inputs if inputs.kind in "fiub" else bool, fitted.final.coef_.dtype
        )
        scores = np.asarray(fitted.call("decision_function", row)).dtype
        return float(max(np.finfo(kind).eps for kind in (product, scores) if kind.kind == "f"))
