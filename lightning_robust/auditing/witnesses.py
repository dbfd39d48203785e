"""One model's witnesses in the table's own units, and what they say of its rows and columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.auditing.measure import Audited
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.tables.features import named_as_id
from lightning_robust.auditing.tables.table import Table
from lightning_robust.core.deadline import Deadline

WEAKEST_ROWS = 10
_MAX_TRIMMED_COLUMNS = 200


@dataclass(frozen=True, eq=False)
class Witnesses:
    """For each test row: the row, its witness, and the model's answers to both.

    Without a witness, `after` is the row itself. `order` puts the weakest rows first, and
    `points` are the witnesses in the codes of the model's region.
    """

    audited: Audited
    points: np.ndarray
    before: pd.DataFrame
    after: pd.DataFrame
    predicted: np.ndarray
    fooled: np.ndarray
    order: np.ndarray

    @property
    def found(self) -> np.ndarray:
        return self.audited.radii.upper.isfinite().numpy()

    @property
    def moved(self) -> pd.DataFrame:
        return (self.before != self.after) & self.before.notna()


def witnesses_of(audited: Audited, study: Study, deadline: Deadline) -> Witnesses:
    table = study.table
    rows = study.split.test
    view = audited.trained.view
    groups = list(study.groups(view.features).values())
    points = _trimmed(audited, view.labels[table.y[rows]], groups, deadline)
    before = table.frame(table.x[rows])
    return Witnesses(
        audited=audited,
        points=points,
        before=before,
        after=view.changed(before, audited.region, points),
        predicted=view.class_names(audited.predict(audited.region.values), table),
        fooled=view.class_names(audited.predict(points), table),
        order=np.lexsort((audited.radii.lower.numpy(), audited.radii.upper.numpy())),
    )


def _trimmed(
    audited: Audited, y: np.ndarray, groups: list[list[int]], deadline: Deadline
) -> np.ndarray:
    """The witnesses, with each change taken back that the model errs without.

    Dummies go back together, since half of a switch is no possible row.
    """
    points = audited.points.copy()
    values = audited.region.values
    moved = (points != values) & ~np.isnan(values)
    groups = [columns for columns in groups if moved[:, columns].any()]
    for columns in groups if len(groups) <= _MAX_TRIMMED_COLUMNS else ():
        if deadline.expired:
            break
        rows = np.flatnonzero(moved[:, columns].any(axis=1))
        trial = points[rows]
        trial[:, columns] = values[rows[:, None], columns]
        needless = audited.predict(trial, rows) != y[rows]
        points[rows[needless]] = trial[needless]
    return points


def moved_columns(witnesses: Witnesses, study: Study) -> list[dict[str, Any]]:
    """How often each column moves in the witnesses that overturn a right answer."""
    verdicts = witnesses.audited.verdicts
    moves = []
    moved = witnesses.moved.to_numpy()
    overturned = (verdicts.refuted & verdicts.correct).numpy()
    for name, columns in study.groups(study.table.features).items():
        rows = moved[:, columns].any(axis=1) & overturned
        if not rows.any():
            continue
        move = {"column": name, "witnesses": int(rows.sum())}
        if name in witnesses.before and witnesses.before[name].dtype != object:
            before = witnesses.before[name][rows]
            after = witnesses.after[name][rows]
            change = after - before
            move |= {"up": int((change > 0).sum()), "down": int((change < 0).sum())}
            move["median_change"] = float(change.abs().median())
        moves.append(move)
    return sorted(moves, key=lambda move: -move["witnesses"])


def weakest_rows(witnesses: Witnesses, study: Study) -> list[dict[str, Any]]:
    """The correctly classified rows with the nearest witnesses."""
    audited = witnesses.audited
    moved = witnesses.moved.to_numpy()
    groups = study.groups(study.table.features)
    shown = audited.verdicts.correct.numpy() & witnesses.found
    ids = _id_column(study.table)
    return [
        {
            "row": str(study.table.rows[study.split.test[at]]),
            "id": None if ids is None else str(ids[study.split.test[at]]),
            "label": witnesses.predicted[at],
            "becomes": witnesses.fooled[at],
            "radius": float(audited.radii.upper[at]),
            "within_threat": bool(audited.verdicts.refuted[at]),
            "changes": [
                _change(witnesses, at, name, columns)
                for name, columns in groups.items()
                if moved[at, columns].any()
            ],
        }
        for at in witnesses.order[shown[witnesses.order]][:WEAKEST_ROWS]
    ]


def _change(witnesses: Witnesses, row: int, name: str, columns: list[int]) -> dict[str, Any]:
    """A group of dummies is shown as the one that is set."""

    def value(rows: pd.DataFrame) -> Any:
        if name in rows:
            return rows.at[row, name]
        cells = rows.iloc[row, columns]
        return next(iter(cells.index[cells == 1]), "none of them")

    return {"column": name, "before": value(witnesses.before), "after": value(witnesses.after)}


def _id_column(table: Table) -> pd.Series | None:
    return next((cells for name, cells in table.left_out.items() if named_as_id(name)), None)
