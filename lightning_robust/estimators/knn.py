"""scikit-learn's nearest neighbours."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators import black_box
from lightning_robust.estimators.affine import AffineFeatures
from lightning_robust.estimators.bracketing import Methods, bracket
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.knn_boxes import Ballot
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.model import NeighborsModel
from lightning_robust.neighbors.weights import KNNWeights
from lightning_robust.threat import NORM_ORDERS

_METRICS = {"euclidean": "l2", "l2": "l2", "manhattan": "l1", "l1": "l1", "chebyshev": "linf"}


def search_neighbors(job: Job) -> None:
    evidence = job.evidence
    model, region = evidence.fitted.final, evidence.region
    metric = _METRICS.get(model.effective_metric_) if isinstance(model.metric, str) else None
    if metric is None or (model.metric_params or {}).get("w") is not None:
        raise NoProofError(f"its metric is {model.effective_metric_}")
    if callable(model.weights):
        raise NoProofError("its weights are a function")
    features, points, labels = AffineFeatures(job), dense(model._fit_X), model._y.astype(np.int64)
    k, uniform = model.n_neighbors, model.weights != "distance" or model.n_neighbors == 1
    ballot = Ballot(points, labels, k, k // 2 + 1 if uniform else k, NORM_ORDERS[metric])
    probes, predicted = features.probes
    for probe, label in zip(probes[:32], predicted[:32], strict=True):
        rivals = np.flatnonzero(model.classes_ != label)
        if any(ballot.is_safe(probe, probe, rival) for rival in rivals[:10]):
            raise NoProofError("our copy of it does not predict as it does")

    # Our own k-NN breaks ties in distance differently. Euclidean ties have no volume, unless two
    # training points coincide.
    plain = not evidence.fitted.steps and region.threat.is_ball and not region.columns.categories
    if plain and uniform and metric == "l2" and not _has_clashing_copies(points, labels):
        vote = WeightedVote(KNNWeights(k, metric), points, labels, len(model.classes_))
        _use_own_neighbors(job, NeighborsModel(lambda: vote, "k-NN"))
        return

    def proves(rows: np.ndarray, radius: np.ndarray) -> np.ndarray:
        owners, sets = features.enclosures(rows, radius)
        safe, classes = np.ones(len(rows), bool), evidence.classes[rows]
        axes = itertools.repeat(None) if sets.axes is None else sets.axes.numpy()
        for at, low, high, ball in zip(
            owners, sets.low.numpy(), sets.high.numpy(), axes, strict=False
        ):
            around = None if ball is None else (features.own[rows[at]], ball)
            safe[at] = (
                safe[at] and job.has_time() and ballot.is_safe(low, high, classes[at], around)
            )
        return safe

    attack = partial(features.ascend, ballot.towards_rivals)
    last_attack = partial(black_box.attack, job, rounds=4)
    for rows in job.chunks("Nearest neighbours", points.shape[1], most=256):
        bracket(job, Methods(attack=attack, proves=proves, last_attack=last_attack), rows)


def _has_clashing_copies(points: np.ndarray, labels: np.ndarray) -> bool:
    classes: dict[bytes, int] = {}
    pairs = zip(points + 0.0, labels.tolist(), strict=True)
    return any(classes.setdefault(point.tobytes(), label) != label for point, label in pairs)


def _use_own_neighbors(job: Job, neighbors: NeighborsModel) -> None:
    evidence, rows = job.evidence, np.flatnonzero(job.evidence.correct)
    x, y, threat = evidence.region.values[rows], evidence.classes[rows], evidence.region.threat
    search = replace(job.search, method=None, deadline=Deadline(job.seconds_left()))
    if job.measures:
        radii = neighbors.radii(x, y, threat, search)
        evidence.lower[rows], evidence.solved[rows] = radii.lower.numpy(), radii.exact.numpy()
        found, witness = radii.upper.isfinite().numpy(), radii.witness.numpy()
    else:
        verdicts = neighbors.verdicts(x, y, threat, search)
        evidence.prove(rows[verdicts.proved.numpy()], threat.radius)
        found, witness = verdicts.refuted.numpy(), verdicts.witness
    rows, x, witness = rows[found], x[found], witness[found]
    # scikit-learn rounds distances more than we do, and may need a longer step past a boundary.
    for stretch in (1, 1 + 1e-7, 1 + 1e-4):
        points = x + (witness - x) * stretch if stretch > 1 else witness
        part = evidence.region[rows]
        missed = ~evidence.offer(rows, points.clip(part.floor, part.ceiling))
        rows, x, witness = rows[missed], x[missed], witness[missed]
