"""A model's bracket on the test rows, and the ceiling above every model's."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from lightning_robust.adapt import adapt
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.views import View
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import NoProofWarning
from lightning_robust.estimators.native import as_fitted
from lightning_robust.estimators.precision import choose_fallbacks
from lightning_robust.neighbors.pruning import prune
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.joining import in_words
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.threat import Threat
from lightning_robust.threat.columns import is_frame, take_rows
from lightning_robust.threat.table import TableRegion
from lightning_robust.workflows.verify import robust_radii, verify

CEILING_ROWS = 5000
_TOLERANCE = 0.02  # In radii: the width at which a bracket is closed enough for the curves.


@dataclass(frozen=True, eq=False)
class Trained:
    """A fitted model and its view. `reach` and `method` change how far and how it is searched."""

    model: Any
    view: View
    reach: float = 0.0
    method: str | None = None
    certificate: Certificate | None = None


@dataclass(frozen=True, eq=False)
class Audited:
    """A model's results on the test rows. `points` are its witnesses, in `region`'s codes."""

    trained: Trained
    radii: Radii
    verdicts: Verdicts
    region: TableRegion
    points: np.ndarray

    def predict(self, points: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        inputs = self.region[rows].rows(points)
        return np.asarray(adapt(self.trained.model).predict(inputs))


def measure(trained: Trained, study: Study, deadline: Deadline, progress: bool) -> Audited:
    """Bracket each row's radius, and then spend more on the rows still open at the threat's."""
    view = trained.view
    rows = study.split.test
    threat = view.threat
    x = view.take(rows)
    y = view.labels[study.table.y[rows]]
    options: dict[str, Any] = {
        "method": trained.method,
        "across_ranks": False,
        "progress": progress,
    }
    radii = robust_radii(
        trained.model,
        x,
        y,
        threat.with_radius(max(study.grid[-1], trained.reach)),
        tolerance=threat.radius * _TOLERANCE or None,
        time_budget=_seconds(deadline.share(0.5)),
        **options,
    )

    region = _region(trained, x, is_proved=radii.obstacle is None)
    found = radii.upper.isfinite().numpy()
    points = np.where(found[:, None], region.columns.encode(radii.witness), region.values)
    undecided = ~(radii.proved(threat.radius) | radii.refuted(threat.radius))
    correct = np.asarray(adapt(trained.model).predict(x)) == y
    # One right row at least, since the verdicts also name the model and its method.
    again = np.union1d(np.flatnonzero(undecided.numpy()), [correct.argmax()])
    with warnings.catch_warnings():
        if radii.obstacle is not None:
            warnings.simplefilter("ignore", NoProofWarning)  # The user has just been told.
        verdicts = verify(
            trained.model,
            view.take(rows[again]),
            y[again],
            threat,
            time_budget=_seconds(deadline),
            **options,
        )
    radii, points = _narrowed(radii, points, region, again, verdicts)

    refuted = radii.refuted(threat.radius)
    verdicts = Verdicts(
        proved=radii.proved(threat.radius),
        refuted=refuted,
        witness=region.rows(np.where(refuted.numpy()[:, None], points, region.values)),
        correct=torch.from_numpy(correct),
        labels=study.table.y[rows],
        threat=threat,
        subject=verdicts.subject,
        method=_method(radii, verdicts),
        alpha=verdicts.alpha + radii.alpha,
        obstacle=radii.obstacle,
    )
    return Audited(trained, radii, verdicts, region, points)


def _region(trained: Trained, x: Any, is_proved: bool) -> TableRegion:
    """It rebuilds a witness in the types in which the search confirmed it."""
    region = TableRegion(x, trained.view.threat)
    if not isinstance(trained.model, nn.Module):
        fitted = as_fitted(trained.model)
        moving = np.any(region.down, axis=0) | np.any(region.up, axis=0)
        choose_fallbacks(region, moving, fitted.transform if fitted.steps and is_proved else None)
    return region


def _seconds(deadline: Deadline) -> float | None:
    return deadline.left if deadline.timed else None


def _method(radii: Radii, verdicts: Verdicts) -> str:
    if radii.obstacle is not None:
        return "none"
    if verdicts.method == "none" and radii.methods is not None:
        return in_words(radii.methods)
    return verdicts.method


def _narrowed(
    radii: Radii, points: np.ndarray, region: TableRegion, rows: np.ndarray, verdicts: Verdicts
) -> tuple[Radii, np.ndarray]:
    """The brackets and witnesses, with what the verdicts on some rows add to them."""
    radius = region.threat.radius
    points = points.copy()
    lower = radii.lower.clone()
    upper = radii.upper.clone()
    distances = upper.clone() if radii.witness_distance is None else radii.witness_distance.clone()

    proved = rows[verdicts.proved.numpy()]
    lower[proved] = lower[proved].clamp(min=math.nextafter(radius, math.inf))
    is_new = (verdicts.refuted & ~radii.refuted(radius)[rows]).numpy()
    broken = rows[is_new]
    points[broken] = region.columns.encode(verdicts.witness)[is_new]
    distances[broken] = torch.from_numpy(region[broken].distances(points[broken]).clip(max=radius))
    upper[broken] = upper[broken].minimum(distances[broken])

    obstacle = radii.obstacle or verdicts.obstacle
    if obstacle is not None:
        # If one search found that our copy is not the model, the other's proofs are void too.
        lower = torch.zeros_like(lower)
        upper = distances.clone()
    narrowed = replace(
        radii,
        lower=lower,
        upper=upper,
        witness=_blanked(region.rows(points), upper.isfinite().numpy()),
        witness_distance=distances,
        obstacle=obstacle,
    )
    return narrowed, points


def _blanked(witness: Any, found: np.ndarray) -> Any:
    """NaN in the rows without a witness, unless the container is sparse or another library's."""
    if is_frame(witness):
        return witness.where(np.broadcast_to(found[:, None], witness.shape))
    if not isinstance(witness, np.ndarray):
        return witness
    witness = np.where(found[:, None], witness, np.nan)
    return witness if witness.dtype == object else torch.from_numpy(witness)


def ceiling(study: Study, own_units: bool) -> pd.Series:
    """By radius, an upper bound on any classifier's astuteness on the test rows."""
    table = study.table
    rows = study.split.test
    x = study.view.take(rows)
    y = table.y[rows]
    threat = study.threat
    if own_units:  # Scaling rounds, and may decide a pair of rows at the very limit otherwise.
        x = table.frame(table.x[rows])
        threat = study.own_threat
    if len(rows) > CEILING_ROWS:
        study.notes.append(
            f"The ceiling compares rows within random blocks of at most {CEILING_ROWS:,}. It is "
            "still an upper bound, but may be higher than it need be."
        )
    order = np.random.default_rng(study.seed).permutation(len(rows))
    blocks = np.array_split(order, math.ceil(len(rows) / CEILING_ROWS))

    def most(block: np.ndarray, threat: Threat) -> int:
        pruning = prune(take_rows(x, block), y[block], threat, progress=False)
        return round(pruning.ceiling * len(block))

    shares = [sum(most(b, threat.with_radius(r)) for b in blocks) / len(rows) for r in study.grid]
    # A bound at one radius holds at every larger one, where an inexact search may do worse.
    return pd.Series(shares, pd.Index(study.grid, name="radius"), name="ceiling").cummin()
