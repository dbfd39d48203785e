"""One model's witnesses in the table's own units, and what they say of its rows and columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.auditing.measure import Audited
from lightning_robust.auditing.study import Study
from lightning_robust.core.deadline import Deadline
from lightning_robust.results.radii import Radii

WEAKEST_ROWS = 10
_MAX_TRIMMED_COLUMNS = 200


@dataclass(frozen=True, eq=False)
class Witnesses:
    """For each test row: the row, its witness, and the model's answers to both.

    Without a witness, `after` is the row itself. `order` puts the weakest rows first.
    """

    audited: Audited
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
    points = _trimmed(audited, view.labels[table.y[rows]], deadline)
    before = table.frame(table.x[rows])
    return Witnesses(
        audited=audited,
        before=before,
        after=view.changed(before, audited.region, points),
        predicted=view.class_names(audited.predict(audited.region.values), table),
        fooled=view.class_names(audited.predict(points), table),
        order=np.lexsort((audited.radii.lower.numpy(), audited.radii.upper.numpy())),
    )


def _trimmed(audited: Audited, y: np.ndarray, deadline: Deadline) -> np.ndarray:
    """The witnesses, with each change taken back that the model errs without."""
    points = audited.points.copy()
    values = audited.region.values
    moved = (points != values) & ~np.isnan(values)
    columns = np.flatnonzero(moved.any(axis=0))
    for at in columns if len(columns) <= _MAX_TRIMMED_COLUMNS else ():
        if deadline.expired:
            break
        rows = np.flatnonzero(moved[:, at])
        trial = points[rows]
        trial[:, at] = values[rows, at]
        needless = audited.predict(trial, rows) != y[rows]
        points[rows[needless]] = trial[needless]
    return points


def moved_columns(witnesses: Witnesses) -> list[dict[str, Any]]:
    """How often each column moves in the witnesses that overturn a right answer."""
    verdicts = witnesses.audited.verdicts
    moves = []
    overturned = (verdicts.refuted & verdicts.correct).numpy()
    for name, moved in witnesses.moved.items():
        rows = moved.to_numpy() & overturned
        if not rows.any():
            continue
        before = witnesses.before[name][rows]
        after = witnesses.after[name][rows]
        move = {"column": name, "witnesses": int(rows.sum())}
        if before.dtype != object:
            change = after - before
            move |= {"up": int((change > 0).sum()), "down": int((change < 0).sum())}
            move["median_change"] = float(change.abs().median())
        moves.append(move)
    return sorted(moves, key=lambda move: -move["witnesses"])


def weakest_rows(witnesses: Witnesses, study: Study) -> list[dict[str, Any]]:
    """The correctly classified rows with the nearest witnesses."""
    audited = witnesses.audited
    moved = witnesses.moved
    shown = audited.verdicts.correct.numpy() & witnesses.found
    return [
        {
            "row": str(study.table.rows[study.split.test[at]]),
            "label": witnesses.predicted[at],
            "becomes": witnesses.fooled[at],
            "radius": float(audited.radii.upper[at]),
            "within_threat": bool(audited.verdicts.refuted[at]),
            "changes": [
                {
                    "column": name,
                    "before": witnesses.before.at[at, name],
                    "after": witnesses.after.at[at, name],
                }
                for name in moved.columns[moved.iloc[at]]
            ],
        }
        for at in witnesses.order[shown[witnesses.order]][:WEAKEST_ROWS]
    ]


def rows_table(
    study: Study,
    radii: Mapping[str, Radii],
    subject: str,
    witnesses: Witnesses,
    kept: np.ndarray | None,
) -> pd.DataFrame:
    """Test rows by rising radius under the subject, then dropped rows, then the others."""
    table = study.table
    split = study.split
    tested: dict[str, object] = {}
    for name, bracket in radii.items():
        tested[f"lower: {name}"] = bracket.lower.numpy()
        tested[f"upper: {name}"] = bracket.upper.numpy()
    tested["witness_model"] = subject
    tested["predicted"] = witnesses.predicted
    tested["witness_predicted"] = np.where(witnesses.found, witnesses.fooled, None)  # type: ignore[call-overload]
    points = witnesses.after.set_axis(split.test)[witnesses.found].add_prefix("witness: ")

    labels = np.array(table.classes, dtype=object)[table.y]
    every = pd.DataFrame({"row": list(table.rows), "label": labels, "split": "train"})
    every.loc[split.test, "split"] = "test"
    dropped = pd.Series(pd.NA if kept is None else ~kept, split.train, dtype="boolean")
    every["dropped_by_pruning"] = dropped
    train = dropped.sort_values(ascending=False, kind="stable").index
    order = np.concatenate([split.test[witnesses.order], train])
    parts = (every, pd.DataFrame(tested, split.test), points)
    return pd.concat([part.reindex(order) for part in parts], axis=1).reset_index(drop=True)
