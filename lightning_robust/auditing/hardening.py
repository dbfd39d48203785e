"""For each column, how much of a model would be proved if that column could not move."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.adapt import adapt
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.tables.reading import option
from lightning_robust.auditing.views import as_budgets, without
from lightning_robust.auditing.witnesses import Witnesses
from lightning_robust.auditing.wording import is_exact
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import MaskedGradientWarning, NoProofWarning
from lightning_robust.modules.nonparametric import NonParametricModule
from lightning_robust.threat import Threat
from lightning_robust.workflows.verify import verify

MAX_COLUMNS = 40
MIN_SEARCHES = 20_000  # Of a row, for all columns together. A larger table gets more.
_SEARCHES_PER_ROW = 4


@dataclass(frozen=True, eq=False)
class _Column:
    """A column or a group of dummies, and the right rows whose witnesses move it."""

    name: str
    positions: list[int]
    witnessed: np.ndarray


def hardening(witnesses: Witnesses, study: Study, time_budget: float | None) -> dict[str, Any]:
    """The entry of report.json: `columns`, the best first, and the `limits` that were met.

    Fixing a column shrinks the threat, so a proof stands. So does a witness that leaves the column
    alone. Only the other witnesses' rows are searched again. An undecided row may take the search's
    whole effort for every column, so it is tried only within a time budget.
    """
    audited = witnesses.audited
    obstacle = _obstacle(witnesses)
    if obstacle is not None:
        return {"columns": [], "limits": [f"No column was tried, since {obstacle}."]}
    view = audited.trained.view
    threat = view.threat
    if threat.is_ball:
        numeric = [name not in study.table.categories for name in view.features]
        if not any(numeric):
            return {"columns": [], "limits": []}
        threat = as_budgets(threat, dict.fromkeys(np.flatnonzero(numeric).tolist(), 1.0))
    threat = threat.for_columns(view.features)

    columns = _columns(witnesses, study)
    limits = []
    if len(columns) > MAX_COLUMNS:
        limits.append(
            f"Of {len(columns):,} columns, the {MAX_COLUMNS} that most witnesses move were tried."
        )
    columns = columns[:MAX_COLUMNS]
    verdicts = audited.verdicts
    retried = verdicts.undecided.numpy() & (time_budget is not None)
    most = max(MIN_SEARCHES, _SEARCHES_PER_ROW * len(verdicts)) // max(1, len(columns))
    deadline = Deadline(time_budget)
    entries = []
    for turn, column in enumerate(columns):
        rows = _in_turns(column.witnessed | retried, verdicts.labels)
        rows = np.sort(rows[: 0 if deadline.expired else most])
        seconds = deadline.left / (len(columns) - turn) if deadline.timed else None
        fixed = without(threat, column.positions)
        entries.append(_entry(column, rows, fixed, witnesses, study, seconds))
    if not all(map(is_exact, entries)):
        limits.append(
            f"A range means that rows were left undecided. At most {most:,} rows are searched "
            f"again for each column, and undecided ones only with {option('time_budget')}."
        )
    return {"columns": sorted(entries, key=lambda entry: -entry["proved"]), "limits": limits}


def _obstacle(witnesses: Witnesses) -> str | None:
    trained = witnesses.audited.trained
    if witnesses.audited.verdicts.obstacle is not None:
        return "the model is beyond our proofs"
    if trained.view.threat.norm != "linf":
        return "only an L∞ ball and budgets can hold one column still"
    if isinstance(trained.model, NonParametricModule) or adapt(trained.model).alpha:
        return "this model is only proved under a ball, which moves every column"
    return None


def _columns(witnesses: Witnesses, study: Study) -> list[_Column]:
    """Those that can move, with the ones that most witnesses move first."""
    audited = witnesses.audited
    verdicts = audited.verdicts
    region = audited.region
    low, high = region.hull()
    can_move = np.any(low < high, axis=0)
    moved = (witnesses.points != region.values) & ~np.isnan(region.values)
    overturned = (verdicts.refuted & verdicts.correct).numpy()
    columns = [
        _Column(name, positions, overturned & moved[:, positions].any(axis=1))
        for name, positions in study.groups(audited.trained.view.features).items()
        if can_move[positions].any()
    ]
    return sorted(columns, key=lambda column: -column.witnessed.sum())


def _in_turns(mask: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The rows of a mask, with the classes taking turns, so that a limit spares a rare one."""
    rows = np.flatnonzero(mask)
    turns = pd.Series(rows).groupby(labels[rows]).cumcount().to_numpy()
    return rows[np.argsort(turns, kind="stable")]


def _entry(
    column: _Column,
    rows: np.ndarray,
    threat: Threat | None,
    witnesses: Witnesses,
    study: Study,
    seconds: float | None,
) -> dict[str, Any]:
    trained = witnesses.audited.trained
    before = witnesses.audited.verdicts
    proved = before.proved.numpy().copy()
    refuted = before.refuted.numpy() & ~column.witnessed
    if threat is None:  # Nothing else moves.
        proved = before.correct.numpy()
    elif len(rows):
        with warnings.catch_warnings():
            # What they would say is in the figure, which is then a range.
            warnings.simplefilter("ignore", NoProofWarning)
            warnings.simplefilter("ignore", MaskedGradientWarning)
            after = verify(
                trained.model,
                trained.view.take(study.split.test[rows]),
                trained.view.labels[before.labels[rows]],
                threat,
                method=trained.method,
                time_budget=seconds,
                progress=False,
                across_ranks=False,
            )
        proved[rows] = after.proved.numpy()
        refuted[rows] = after.refuted.numpy()
    classes = {
        study.table.classes[label]: _bracket(proved, refuted, before.labels == label)
        for label in np.unique(before.labels).tolist()
    }
    every = np.ones(len(proved), bool)
    return {"column": column.name} | _bracket(proved, refuted, every) | {"classes": classes}


def _bracket(proved: np.ndarray, refuted: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
    count = int(rows.sum())
    return {
        "astuteness_lower": int(proved[rows].sum()) / count,
        "astuteness_upper": int((~refuted)[rows].sum()) / count,
        "rows": count,
        "proved": int(proved[rows].sum()),
        "refuted": int(refuted[rows].sum()),
    }
