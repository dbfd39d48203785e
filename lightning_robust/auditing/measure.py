"""A model's bracket on the test rows, and the ceiling above every model's."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_robust.adapt import adapt
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.views import View
from lightning_robust.neighbors.pruning import prune
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.threat import Threat
from lightning_robust.threat.columns import is_frame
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


def measure(trained: Trained, study: Study, time_budget: float | None) -> Audited:
    """Bracket each row's radius, and then spend more on the rows still open at the threat's."""
    view, rows = trained.view, study.split.test
    threat, x, y = view.threat, view.take(rows), view.labels[study.table.y[rows]]
    options: dict[str, Any] = {"method": trained.method, "across_ranks": False}
    options["progress"] = sys.stderr.isatty()
    options["time_budget"] = None if time_budget is None else time_budget / 2
    widest = threat.with_radius(max(study.grid[-1], trained.reach))
    tolerance = threat.radius * _TOLERANCE or None
    radii = robust_radii(trained.model, x, y, widest, tolerance=tolerance, **options)

    region = TableRegion(x, threat)
    found = radii.upper.isfinite().numpy()
    points = np.where(found[:, None], region.columns.encode(radii.witness), region.values)
    undecided = ~(radii.proved(threat.radius) | radii.refuted(threat.radius))
    # One row at least, since the verdicts also name the model and its method.
    again = np.union1d(undecided.nonzero()[:, 0].numpy(), [0])
    verdicts = verify(trained.model, view.take(rows[again]), y[again], threat, **options)
    radii, points = _narrowed(radii, points, region, again, verdicts)

    refuted = radii.refuted(threat.radius)
    verdicts = replace(
        verdicts,
        proved=radii.proved(threat.radius),
        refuted=refuted,
        witness=region.rows(np.where(refuted.numpy()[:, None], points, region.values)),
        correct=torch.from_numpy(np.asarray(adapt(trained.model).predict(x)) == y),
        labels=study.table.y[rows],
        alpha=verdicts.alpha + radii.alpha,
        refuted_by={},
    )
    return Audited(trained, radii, verdicts, region, points)


def _narrowed(
    radii: Radii, points: np.ndarray, region: TableRegion, rows: np.ndarray, verdicts: Verdicts
) -> tuple[Radii, np.ndarray]:
    """The brackets and witnesses, with what the verdicts on some rows add to them."""
    radius, points = region.threat.radius, points.copy()
    lower, upper = radii.lower.clone(), radii.upper.clone()
    distances = upper.clone() if radii.witness_distance is None else radii.witness_distance.clone()
    proved = rows[verdicts.proved.numpy()]
    lower[proved] = lower[proved].clamp(min=math.nextafter(radius, math.inf))
    new = (verdicts.refuted & ~radii.refuted(radius)[rows]).numpy()
    broken = rows[new]
    points[broken] = region.columns.encode(verdicts.witness)[new]
    distances[broken] = torch.from_numpy(region[broken].distances(points[broken]).clip(max=radius))
    upper[broken] = upper[broken].minimum(distances[broken])

    found, witness = upper.isfinite().numpy()[:, None], region.rows(points)
    if is_frame(witness):
        witness = witness.where(np.broadcast_to(found, witness.shape))
    else:
        witness = np.where(found, witness, np.nan)
        witness = witness if witness.dtype == object else torch.from_numpy(witness)
    ends: dict[str, Any] = {"lower": lower, "upper": upper, "witness_distance": distances}
    return replace(radii, **ends, witness=witness), points


def ceiling(study: Study, own_units: bool) -> pd.Series:
    """By radius, an upper bound on any classifier's astuteness on the test rows."""
    table, rows = study.table, study.split.test
    x, threat = study.view.take(rows), study.threat
    if own_units:  # Scaling rounds, and may decide a pair of rows at the very limit otherwise.
        x, threat = table.frame(table.x[rows]), study.own_threat
    if len(rows) > CEILING_ROWS:
        study.notes.append(
            f"The ceiling compares rows within random blocks of at most {CEILING_ROWS:,}. It is "
            "still an upper bound, but may be higher than it need be."
        )
    order = np.random.default_rng(study.seed).permutation(len(rows))
    blocks = np.array_split(order, math.ceil(len(rows) / CEILING_ROWS))
    x, y = getattr(x, "iloc", x), table.y[rows]

    def most(block: np.ndarray, threat: Threat) -> int:
        return round(prune(x[block], y[block], threat, progress=False).ceiling * len(block))

    shares = [sum(most(b, threat.with_radius(r)) for b in blocks) / len(rows) for r in study.grid]
    # A bound at one radius holds at every larger one, where an inexact search may do worse.
    return pd.Series(shares, pd.Index(study.grid, name="radius"), name="ceiling").cummin()
