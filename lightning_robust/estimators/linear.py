"""Linear classifiers and regressors, whose worst point in a region has a closed form.

Every bound allows for the model's own rounding, in the precision in which it really computes.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.base import is_regressor

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators import black_box
from lightning_robust.estimators.affine import EPS, AffineFeatures
from lightning_robust.estimators.bracketing import Methods, bracket
from lightning_robust.estimators.copies import EstimatorCopy, Scores, clear_winners
from lightning_robust.estimators.fitted import dense, per_class
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.mixing import best_mixtures
from lightning_robust.threat.columns import as_table
from lightning_robust.threat.specification import Rows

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

    @property
    def has_alternatives(self) -> bool:
        """Whether some group has several functions, of which each point may need another."""
        return bool((np.diff(np.sort(self.groups, axis=0), axis=0) == 0).any())

    def mixed(self, mixtures: np.ndarray) -> "_Conditions":
        """One function for each row: the sum of its K, with the factors (N, K)."""
        return _Conditions(
            weights=np.einsum("nk,knf->nf", mixtures, self.weights),
            offsets=np.einsum("nk,kn->n", mixtures, self.offsets),
            rounding=np.einsum("nk,knf->nf", mixtures, self.rounding),
            groups=self.groups[0],
        )

    def of_groups(self, margins: np.ndarray) -> np.ndarray:
        """(K, N): each margin where it is the best of its group, and infinity elsewhere."""
        places = self.groups, np.arange(margins.shape[1])
        best = np.full((self.groups.max(initial=0) + 1, margins.shape[1]), -math.inf)
        np.maximum.at(best, places, margins)
        return np.where(margins < best[places], math.inf, margins)


class LinearScores:
    """A model's C scores: weights (C, F) times the features, plus biases (C,).

    A classifier's single score is the lead of class 1. A regressor's are its outputs, or their
    logarithms if `is_logarithmic`.

    Attributes:
        feature_rounding: (C, F). What rounding may add to a score, for a unit of a feature's size.
        bias_rounding: (C,). The same for the biases.
    """

    def __init__(self, features: AffineFeatures, model: Any) -> None:
        self.features = features
        self.is_regressor = is_regressor(model)
        self.is_logarithmic = _is_logarithmic(model)
        self._model = model
        self.weights = np.atleast_2d(dense(model.coef_))
        self.biases = np.broadcast_to(dense(model.intercept_), len(self.weights))
        terms = self.weights.shape[1] + 2
        sizes = np.abs(self.weights)
        if hasattr(model, "dual_coef_") and hasattr(model, "support_vectors_"):
            # An SVC adds a product for each support vector, and those largely cancel.
            sizes = np.abs(dense(model.dual_coef_)) @ np.abs(dense(model.support_vectors_))
            terms += model.dual_coef_.shape[1]
        if not self.is_regressor:
            classes = len(model.classes_)
            if classes == 2 and len(self.weights) == 1:
                self.weights = np.pad(self.weights, ((1, 0), (0, 0)))
                self.biases = np.pad(self.biases, (1, 0))
                sizes = np.pad(sizes, ((1, 0), (0, 0)))
            if len(self.weights) != classes or classes < 2:
                raise NoProofError("we can only read a linear model with one score for each class.")
        if self.weights.shape[1] != features.own.shape[1]:
            raise NoProofError("we can only read a linear model with one weight for each feature.")
        # A sum of n terms errs by at most n half-units of their total size. Ours are in float64.
        eps = self._eps()
        summing = terms * (eps / 2 + 2 * EPS)
        self.feature_rounding = sizes * (features.relative_error + summing)
        self.bias_rounding = np.abs(self.biases) * summing
        if self.is_logarithmic:
            # The model's exponential, and our logarithm of a number that a float can hold.
            self.bias_rounding = self.bias_rounding + 8 * eps + 4 * 750 * EPS

    @property
    def slopes(self) -> np.ndarray:
        """(C, d): each score's slope in each raw column. It is 0 unless the column is straight."""
        return self.weights @ self.features.jacobian

    @property
    def bent(self) -> np.ndarray:
        """(d,), bool: the moving columns whose terms are not affine."""
        return self.features.bent

    def real(self, table: Any) -> np.ndarray:
        """(n, C): the model's own scores for rows in the user's container."""
        outputs = self._outputs(table)
        if not self.is_regressor:
            return per_class(outputs)
        outputs = outputs.astype(np.float64).reshape(len(outputs), -1)
        with np.errstate(divide="ignore"):
            return np.log(outputs) if self.is_logarithmic else outputs

    def at(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(n, C) twice: the scores at points around these rows, and the rounding allowed there."""
        values = self.features.at(rows, points) @ self.weights.T + self.biases
        sizes = self.features.sizes(rows, points)
        return values, sizes @ self.feature_rounding.T + self.bias_rounding

    def rounding(self, rows: np.ndarray) -> np.ndarray:
        """(n, C): the rounding allowed anywhere within the threat's radius."""
        radius = np.full(len(rows), self.features.job.region.threat.radius)
        sizes = self.features.sizes_within(rows, radius)
        return sizes @ self.feature_rounding.T + self.bias_rounding

    def term_range(
        self, row: int, columns: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(C, m) twice: bounds on each score's change, if one of m bent columns moves alone.

        Each goes from the row's value to anywhere from `low` to `high`. Columns may repeat.
        """
        least = np.empty((len(self.weights), len(columns)))
        most = np.empty_like(least)
        for column in np.unique(columns).tolist():
            at = columns == column
            ends = self.features.term_range(row, self.weights, column, low[at], high[at])
            least[:, at], most[:, at] = ends
        return least, most

    def _outputs(self, table: Any) -> np.ndarray:
        method = self._model.predict if self.is_regressor else self._model.decision_function
        return np.asarray(self.features.job.fitted.through_steps(method, table))

    def _eps(self) -> float:
        """The precision of the model's product, for the rows as they are passed."""
        job = self.features.job
        row = job.real.given(np.zeros(1, np.int64))
        inputs = np.asarray(as_table(job.fitted.transform(row))).dtype
        product = np.result_type(inputs if inputs.kind in "fiub" else bool, self._model.coef_.dtype)
        kinds = product, self._outputs(row).dtype
        return float(max(np.finfo(kind).eps for kind in kinds if kind.kind == "f"))


def _is_logarithmic(model: Any) -> bool:
    """Whether it is a generalised linear model that answers with the exponential of its score."""
    link = getattr(getattr(model, "_base_loss", None), "link", None)
    return is_regressor(model) and type(link).__name__ == "LogLink"


def _on_logarithms(wanted: Rows) -> Rows:
    """Limits on positive outputs, as limits on their logarithms."""
    signs = wanted.weights.sum(dim=-1)
    if not ((signs.abs() == 1) & (wanted.weights.count_nonzero(dim=-1) == 1)).all():
        raise NoProofError("behind a logarithmic link we can only prove an OutputRange.")
    limits = -signs * wanted.offsets
    return replace(wanted, offsets=-signs * limits.clamp(min=0).log())


class LinearCopy(EstimatorCopy):
    """The job's final model, with the search for its worst points."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.features = AffineFeatures(job)
        self.scores = LinearScores(self.features, job.fitted.final)
        self.weights = self.scores.weights

    def real_scores(self, table: Any) -> np.ndarray:
        return self.scores.real(table)

    def own_scores(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        values, allowed = self.scores.at(rows, points)
        if self.scores.is_regressor:
            return Scores(values, allowed)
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
        self._record_margins(rows, margins[worst, each])
        safe = margins[worst, each] > 0
        job.evidence.prove(rows[safe], job.evidence.radius, METHOD)
        is_exact = self.features.is_exact and not conditions.has_alternatives
        if job.measures and not safe.all():
            self._measure(rows[~safe], conditions[:, ~safe], margins[:, ~safe], is_exact)
        if not is_exact:
            bracket(job, self._further_methods(conditions), rows)

    def _record_margins(self, rows: np.ndarray, margins: np.ndarray) -> None:
        if not self.scores.is_logarithmic:  # There they are not in the outputs' units.
            self.job.evidence.raise_margins(rows, margins, METHOD)

    def _further_methods(self, conditions: _Conditions) -> Methods:
        """For the rows whose bound no point reaches."""
        last_attack = partial(black_box.attack, self.job, rounds=8)
        is_one_group = (conditions.groups == conditions.groups[:1]).all()
        if conditions.has_alternatives and is_one_group and np.isfinite(conditions.offsets).all():
            return Methods(name=METHOD, attack=self._mix, proves=self._mix, last_attack=last_attack)
        return Methods(attack=self._try_corners, last_attack=last_attack)

    def _try_corners(self, rows: np.ndarray, radius: np.ndarray) -> None:
        if len(rows):
            margins, points = self._margins(rows, self._conditions(rows), radius)
            worst = points[margins.argmin(axis=0), np.arange(len(rows))]
            self.job.offer(rows, self.job.region[rows].project(worst, radius))

    def _mix(self, rows: np.ndarray, radius: np.ndarray) -> np.ndarray:
        """(n,), bool: where a mixture of the one group's conditions proves the row."""
        if not len(rows):
            return np.zeros(0, bool)
        conditions = self._conditions(rows)

        def respond(
            at: np.ndarray, mixtures: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            part = conditions[:, at]
            bounds, points = self._margins(rows[at], part.mixed(mixtures), radius[at])
            points = self.job.region[rows[at]].project(points, radius[at])
            values = (part.weights * self.features.at(rows[at], points)).sum(axis=-1)
            return bounds, points, (values + part.offsets).T

        bounds = best_mixtures(self.job, rows, radius, len(conditions.weights), respond)
        whole = radius == self.job.evidence.radius
        self._record_margins(rows[whole], bounds[whole])
        return bounds > 0

    def _measure(
        self, rows: np.ndarray, conditions: _Conditions, margins: np.ndarray, is_exact: bool
    ) -> None:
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
        job.evidence.raise_lower(rows, lower, METHOD, solved=is_exact)

    def _conditions(self, rows: np.ndarray) -> _Conditions:
        """The specification's rows through the model, without those that always hold."""
        wanted = self.job.specification[rows].rows(len(self.weights))
        if self.scores.is_logarithmic:
            wanted = _on_logarithms(wanted)
        always = wanted.offsets == math.inf
        count = max(1, int((~always).sum(1).max()))
        kept = always.int().argsort(dim=1, stable=True)[:, :count].T
        places = torch.arange(len(rows)), kept
        mix = csr_array(wanted.weights[places].flatten(0, 1).numpy())
        shape = tuple(kept.shape)
        biases = mix @ self.scores.biases - abs(mix) @ self.scores.bias_rounding
        return _Conditions(
            weights=(mix @ self.weights).reshape(*shape, -1),
            offsets=wanted.offsets[places].numpy() + biases.reshape(shape),
            rounding=(abs(mix) @ self.scores.feature_rounding).reshape(*shape, -1),
            groups=wanted.groups[kept].numpy(),
        )

    def _margins(
        self, rows: np.ndarray, conditions: _Conditions, radius: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A lower bound on each condition within a radius, and the point that reaches it."""
        values, points = self.features.least(rows, conditions.weights, radius)
        rounding = (conditions.rounding * self.features.sizes_within(rows, radius)).sum(axis=-1)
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
        stepwise |= self.features.bent
        low = np.zeros(len(rows))
        at_low, _ = self._margins(rows, condition, low)
        at_high, points = self._margins(rows, condition, unsafe)
        high = np.where(at_low > 0, unsafe, 0)

        def secant(shift: float) -> np.ndarray:
            share = at_low.clip(0) / np.maximum(at_low.clip(0) - at_high, 1e-300)
            return (low + (high - low) * share.clip(0, 1)) * (1 + shift)

        def last_step(before: bool) -> np.ndarray:
            """Whole numbers, bins and categories make the margin jump."""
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
