"""scikit-learn's nearest neighbours. Proofs hold however its search rounds and breaks ties."""

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from lightning_robust.core.errors import NoProofError, RoundingWarning
from lightning_robust.core.jit import interruptible
from lightning_robust.estimators import black_box
from lightning_robust.estimators.affine import AffineFeatures
from lightning_robust.estimators.bracketing import Methods, bracket
from lightning_robust.estimators.copies import EstimatorCopy, Scores
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.knn_boxes import Box, Ellipsoid, NearestPoints
from lightning_robust.estimators.knn_rounding import Rounding
from lightning_robust.neighbors.arrays import MAX_VALUES
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.model import Voter, pose
from lightning_robust.neighbors.radii.closed_form import fewest_to_win
from lightning_robust.neighbors.radii.dispatch import search_radii
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KNNWeights
from lightning_robust.threat import NORM_ORDERS
from lightning_robust.threat.balls import Balls, lengths
from lightning_robust.threat.specification import AboutClasses, NeverClass

METHOD = "geometry"
CHUNK_WORK = 2**27  # rows × training values, between two looks at the deadline
COARSE = 1e-3  # Rounding by this share of a neighbour's squared distance costs many proofs.
# scikit-learn rounds more than we do, and may need a longer step past a boundary.
STRETCHES = (1, 1 + 1e-7, 1 + 1e-6, 1 + 1e-4)
_METRICS = {"euclidean": "l2", "l2": "l2", "manhattan": "l1", "l1": "l1", "chebyshev": "linf"}


class NeighborsCopy(EstimatorCopy):
    """Its scores are the distances of the k nearest points, in rising order.

    Attributes:
        uniform: Whether the neighbours weigh the same. If not, only a unanimous vote is known.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        model = job.fitted.final
        self.metric = _metric(model)
        if math.prod(model._fit_X.shape) > MAX_VALUES:
            raise NoProofError(
                f"its training set has more than {MAX_VALUES:,} values, zeros included."
            )
        self.k = model.n_neighbors
        self.uniform = model.weights != "distance" or self.k == 1
        self.features = AffineFeatures(job)
        self._weights = KNNWeights(self.k, self.metric)
        points = np.ascontiguousarray(dense(model._fit_X))
        self.vote = WeightedVote(
            self._weights, points, model._y.astype(np.int64), len(model.classes_)
        )
        first = np.arange(1)
        sparse = issparse(job.inputs(first, job.region.values[first]))
        self.rounding = Rounding.of(model, points, NORM_ORDERS[self.metric], sparse)

    def real_scores(self, table: Any) -> np.ndarray:
        fitted = self.job.fitted
        distances, _ = fitted.through_steps(fitted.final.kneighbors, table)
        return distances.astype(np.float64)

    def own_scores(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        k = self.k
        features = self.features.at(rows, points)
        distances, labels = self.nearest(features)
        allowed = self.rounding.distance_error(lengths(features, self.metric)[:, None], distances)
        allowed += lengths(self.features.error(rows, points), self.metric)[:, None]
        winners = np.array([np.bincount(own).argmax() for own in labels[:, :k]])
        known = (labels[:, :k] == winners[:, None]).all(axis=1) | self.uniform
        if distances.shape[1] > k:
            known &= distances[:, k] - distances[:, k - 1] > allowed[:, k] + allowed[:, k - 1]
        return Scores(distances[:, :k], allowed[:, :k], np.where(known, winners, -1))

    def nearest(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rising distances and the labels of the k + 1 nearest points, if there are so many."""
        points = self.vote.points
        found = self._weights.index.search(features, min(self.k + 1, len(points)))
        distances = np.empty(found.shape)
        for part in chunks(len(found), found.shape[1] * points.shape[1]):
            distances[part] = lengths(points[found[part]] - features[part, None], self.metric)
        order = distances.argsort(axis=1)
        labels = self.vote.labels[np.take_along_axis(found, order, axis=1)]
        return np.take_along_axis(distances, order, axis=1), labels


def search_neighbors(job: Job) -> None:
    copy = NeighborsCopy(job)
    wanted = job.specification
    assert isinstance(wanted, AboutClasses)
    coarse = _warn_of_coarse_rounding(job, copy)
    region = job.region
    plain = not job.fitted.steps and region.threat.is_ball and not region.columns.categories
    # Elsewhere ties in distance fill whole regions, in which a search for cells finds no witness.
    few_ties = copy.metric == "l2" and not coarse
    if plain and copy.uniform and few_ties and not _has_clashing_copies(copy.vote):
        with interruptible():
            _search_cells(job, copy, wanted)
    else:
        _search_boxes(job, copy, wanted)


def _metric(model: Any) -> str:
    settings = model.metric_params or {}
    metric = _METRICS.get(model.effective_metric_) if isinstance(model.metric, str) else None
    if metric is None or settings.get("w") is not None:
        raise NoProofError(f"we cannot yet bound the metric {model.effective_metric_}.")
    if settings.get("p", model.p) != model.p:
        raise NoProofError(
            "its p and the p of its metric_params differ, and scikit-learn uses now one and now "
            "the other. Set only p."
        )
    if callable(model.weights):
        raise NoProofError("we cannot read weights that are a function.")
    return metric


def _warn_of_coarse_rounding(job: Job, copy: NeighborsCopy) -> bool:
    if not copy.rounding.expansion:
        return False
    features = copy.features.own[job.open_rows()[:32]]
    distances, _ = copy.nearest(features)
    typical = float(np.median(distances[:, -1]))
    slack = float(np.median(copy.rounding.slack(lengths(features, "l2"), typical)))
    if typical == 0 or slack < COARSE * typical**2:
        return False
    warnings.warn(
        f"The features reach {np.abs(features).max():.3g}, so scikit-learn's brute-force search "
        f"may round a squared distance by {slack:.2g}, where a neighbour's is about "
        f"{typical**2:.2g}. Rounding can then decide its answers, and little can be proved. Put a "
        "StandardScaler before it, or fit it with algorithm='kd_tree'.",
        RoundingWarning,
        stacklevel=2,
    )
    return True


def _has_clashing_copies(vote: WeightedVote) -> bool:
    classes: dict[int, int] = {}
    for point, label in zip(vote.points, vote.labels.tolist(), strict=True):
        if classes.setdefault(hash((point + 0.0).tobytes()), label) != label:
            return True
    return False


def _search_boxes(job: Job, copy: NeighborsCopy, wanted: AboutClasses) -> None:
    """For any metric, pipeline and threat."""
    features = copy.features
    nearest = NearestPoints(
        points=copy.vote.points,
        labels=copy.vote.labels,
        k=copy.k,
        needed=copy.k // 2 + 1 if copy.uniform else copy.k,
        order=NORM_ORDERS[copy.metric],
        rounding=copy.rounding,
    )

    avoids = isinstance(wanted, NeverClass)
    asked = nearest
    if avoids:
        enough = fewest_to_win(copy.k, copy.vote.classes) if copy.uniform else 1
        asked = replace(nearest, needed=copy.k - enough + 1, avoids=True)

    def is_safe(row: int, box: Box, ball: Ellipsoid | None) -> bool:
        label = wanted.classes[row]
        if asked.is_safe(box, label, ball):
            return True
        if not avoids:
            return False
        # A class is avoided too where another one keeps the majority.
        [answer] = copy.vote.predict(box.center[None])
        return answer != label and nearest.is_safe(box, answer, ball)

    def proves(rows: np.ndarray, radius: np.ndarray) -> np.ndarray:
        owners, sets = features.enclosures(rows, radius)
        low = sets.low.numpy()
        high = sets.high.numpy()
        safe = np.ones(len(rows), bool)
        for at, owner in enumerate(owners):
            if job.deadline.expired:
                safe[owner] = False
            elif safe[owner]:
                row = rows[owner]
                ball = None
                if sets.axes is not None:
                    ball = Ellipsoid(features.own[row], sets.axes[at].numpy())
                safe[owner] = is_safe(row, Box(low[at], high[at]), ball)
        return safe

    methods = Methods(
        name=METHOD,
        attack=partial(features.ascend, asked.towards_rivals, goals=wanted.classes),
        proves=proves,
        last_attack=partial(black_box.attack, job, rounds=4),
    )
    most = int(np.clip(CHUNK_WORK // nearest.points.size, 4, 256))
    for rows in job.chunks("Nearest neighbours", nearest.points.shape[1], most):
        copy.check_regions(rows)
        bracket(job, methods, rows)


def _search_cells(job: Job, copy: NeighborsCopy, wanted: AboutClasses) -> None:
    """Our own k-NN's methods, for a Euclidean model of the raw columns under a ball.

    They ask our quicker vote, and so gather evidence of their own, which is then handed over.
    """
    region = job.region
    limits = (np.broadcast_to(end, region.values.shape) for end in (region.floor, region.ceiling))
    balls = Balls(np.ascontiguousarray(region.values), region.threat.norm, *limits)
    vote = copy.vote
    by_index = type(wanted)(wanted.classes)
    voter = Voter("k-NN", vote.predict, balls, by_index)
    search = replace(job.search, journal=None)
    problem = pose(vote, voter, job.evidence.correct, region.threat, search, not job.measures)
    problem.evidence.seconds[:] = job.evidence.seconds
    covered = np.zeros(len(region))  # the radius up to which each row's slack holds
    diameter = lengths(np.ptp(vote.points, axis=0), "l2")

    def prepare(rows: np.ndarray) -> None:
        copy.check_regions(rows)
        x = balls.centers[rows]
        distances, _ = copy.nearest(x)
        kth = distances[:, copy.k - 1]
        # The slack grows with the radius, which a ball around all training points need not pass.
        covered[rows] = np.minimum(problem.cutoff, 2 * math.sqrt(x.shape[1]) * (kth + diameter))
        reach = covered[rows] * balls.stretch("l2")
        problem.slack[rows] = copy.rounding.slack(lengths(x, "l2") + reach, kth + reach)
        if np.isinf(problem.slack[rows]).any():
            raise NoProofError("its squared distances may overflow. Rescale the features.")

    offered = np.full(len(region), math.inf)
    for rows in search_radii(problem, job.open_rows(), prepare, search.progress):
        found = problem.evidence
        fresh = rows[found.distances[rows] < offered[rows]]
        offered[fresh] = found.distances[fresh]
        _confirm(job, problem, fresh)
        job.evidence.seconds[rows] = found.seconds[rows]
        rows = rows[found.lower[rows] > 0]
        lower = np.minimum(found.lower[rows], covered[rows])
        exact = found.solved[rows] & (lower == found.lower[rows])
        job.evidence.raise_lower(rows, lower, METHOD, exact)


def _confirm(job: Job, problem: Problem, rows: np.ndarray) -> None:
    """Offer scikit-learn the witnesses against our vote, in the columns' own precision."""
    for stretch in STRETCHES:
        for outward in (False, True):
            if not len(rows):
                return
            x = problem.x[rows]
            points = problem.evidence.points[rows]
            if stretch > 1:
                points = x + (points - x) * stretch
            if outward:
                points = np.where(points > x, job.precision.up(points), job.precision.down(points))
            rows = rows[~job.offer(rows, points.clip(*problem.balls.limits(rows)))]
