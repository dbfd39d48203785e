"""scikit-learn's nearest neighbours."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators import black_box
from lightning_robust.estimators.affine import AffineFeatures
from lightning_robust.estimators.bracketing import Methods, bracket
from lightning_robust.estimators.copies import EstimatorCopy, Scores
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.knn_boxes import Ballot
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.model import NeighborsModel
from lightning_robust.neighbors.weights import KNNWeights
from lightning_robust.threat import NORM_ORDERS

_METRICS = {"euclidean": "l2", "l2": "l2", "manhattan": "l1", "l1": "l1", "chebyshev": "linf"}


class _FeaturesCopy(EstimatorCopy):
    """Its scores are the features that the pipeline hands to the classifier."""

    def __init__(self, job: Job, features: AffineFeatures) -> None:
        super().__init__(job)
        self._features = features

    def real_scores(self, table: Any) -> np.ndarray:
        return dense(self.job.fitted.transform(table))

    def own_scores(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        return Scores(self._features.at(rows, points), self._features.error(rows, points))


def search_neighbors(job: Job) -> None:
    model, region = job.fitted.final, job.region
    metric = _METRICS.get(model.effective_metric_) if isinstance(model.metric, str) else None
    if metric is None or (model.metric_params or {}).get("w") is not None:
        raise NoProofError(f"we cannot yet bound the metric {model.effective_metric_}.")
    if callable(model.weights):
        raise NoProofError("we cannot read weights that are a function.")
    features, points, labels = AffineFeatures(job), dense(model._fit_X), model._y.astype(np.int64)
    k, uniform = model.n_neighbors, model.weights != "distance" or model.n_neighbors == 1
    ballot = Ballot(points, labels, k, k // 2 + 1 if uniform else k, NORM_ORDERS[metric])
    some = job.open_rows()[:256]
    _FeaturesCopy(job, features).check_regions(some)
    drawn = job.random_points(some)
    probes, predicted = features.at(some, drawn), job.fitted.predict(job.real.table(some, drawn))
    for probe, label in zip(probes[:32], predicted[:32], strict=True):
        rivals = np.flatnonzero(model.classes_ != label)
        if any(ballot.is_safe(probe, probe, rival) for rival in rivals[:10]):
            raise NoProofError("our copy of it does not predict as it does.")

    # Our own k-NN breaks ties in distance differently. Euclidean ties have no volume, unless two
    # training points coincide.
    plain = not job.fitted.steps and region.threat.is_ball and not region.columns.categories
    if plain and uniform and metric == "l2" and not _has_clashing_copies(points, labels):
        vote = WeightedVote(KNNWeights(k, metric), points, labels, len(model.classes_))
        _use_own_neighbors(job, NeighborsModel(lambda: vote, "k-NN"))
        return

    def proves(rows: np.ndarray, radius: np.ndarray) -> np.ndarray:
        owners, sets = features.enclosures(rows, radius)
        safe, classes = np.ones(len(rows), bool), job.specification.classes[rows]
        axes = itertools.repeat(None) if sets.axes is None else sets.axes.numpy()
        for at, low, high, ball in zip(
            owners, sets.low.numpy(), sets.high.numpy(), axes, strict=False
        ):
            around = None if ball is None else (features.own[rows[at]], ball)
            safe[at] = (
                safe[at]
                and not job.deadline.expired
                and ballot.is_safe(low, high, classes[at], around)
            )
        return safe

    attack = partial(features.ascend, ballot.towards_rivals)
    last_attack = partial(black_box.attack, job, rounds=4)
    for rows in job.chunks("Nearest neighbours", points.shape[1], most=256):
        bracket(
            job,
            Methods(name="geometry", attack=attack, proves=proves, last_attack=last_attack),
            rows,
        )


def _has_clashing_copies(points: np.ndarray, labels: np.ndarray) -> bool:
    classes: dict[bytes, int] = {}
    pairs = zip(points + 0.0, labels.tolist(), strict=True)
    return any(classes.setdefault(point.tobytes(), label) != label for point, label in pairs)


def _use_own_neighbors(job: Job, neighbors: NeighborsModel) -> None:
    evidence, rows = job.evidence, job.open_rows()
    x, y, threat = job.region.values[rows], job.specification.classes[rows], job.region.threat
    search = replace(job.search, method=None, journal=None, positions=None)
    if job.measures:
        radii = neighbors.radii(x, y, threat, search)
        evidence.raise_lower(rows, radii.lower.numpy(), "geometry", radii.exact.numpy())
        found, witness = radii.upper.isfinite().numpy(), radii.witness.numpy()
    else:
        verdicts = neighbors.verdicts(x, y, threat, search)
        evidence.prove(rows[verdicts.proved.numpy()], threat.radius, "geometry")
        found, witness = verdicts.refuted.numpy(), verdicts.witness
    rows, x, witness = rows[found], x[found], witness[found]
    # scikit-learn rounds distances more than we do, and may need a longer step past a boundary.
    for stretch in (1, 1 + 1e-7, 1 + 1e-4):
        points = x + (witness - x) * stretch if stretch > 1 else witness
        part = job.region[rows]
        missed = ~job.offer(rows, points.clip(part.floor, part.ceiling))
        rows, x, witness = rows[missed], x[missed], witness[missed]
