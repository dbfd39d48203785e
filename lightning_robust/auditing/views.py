"""The table's rows as one model takes them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.auditing.tables.labels import value_text
from lightning_robust.auditing.tables.table import Table
from lightning_robust.threat import Threat
from lightning_robust.threat.columns import take_rows
from lightning_robust.threat.table import TableRegion


@dataclass(frozen=True, eq=False, kw_only=True)
class View:
    """A model's inputs, labels and threat, and the way back to the table's units.

    Attributes:
        x: Any container, with a row for each of the table's, or at least for its first rows up to
            the last test row.
        labels: The model's own label for each of the table's classes.
        threat: The audit's threat in the units of `x`. Its radius is the same.
        features: The table's column behind each of the first columns of `x`. Others cannot move.
        unit: If `x` is scaled, one of its units in the table's, for each of those columns.
    """

    x: Any
    labels: np.ndarray
    threat: Threat
    features: Sequence[str]
    unit: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> Any:
        return take_rows(self.x, rows)

    def class_names(self, predicted: np.ndarray, table: Table) -> np.ndarray:
        names = dict(zip(self.labels.tolist(), table.classes, strict=True))
        return np.array([names.get(p, value_text(p)) for p in predicted.tolist()], dtype=object)

    def changed(self, rows: pd.DataFrame, region: TableRegion, points: np.ndarray) -> pd.DataFrame:
        """The table's rows, changed as `points` change the rows of `region`."""
        rows = rows.copy()
        moved = (points != region.values) & ~np.isnan(points)
        for at in np.flatnonzero(moved.any(axis=0)).tolist():
            cells = rows[self.features[at]].to_numpy(copy=True)
            where = moved[:, at]
            values = region.columns.categories.get(at)
            if cells.dtype == object:
                found = points[where, at].tolist()
                cells[where] = [value_text(values[int(p)] if values else p) for p in found]
            elif values:  # Dummies that the model takes as booleans.
                cells[where] = [float(values[int(p)]) for p in points[where, at]]
            elif self.unit is None:
                cells[where] = points[where, at]
            else:
                cells[where] += (points - region.values)[where, at] * self.unit[at]
            rows[self.features[at]] = pd.Series(cells, rows.index, dtype=cells.dtype)
        return rows


def as_budgets(ball: Threat, units: dict[Any, float]) -> Threat:
    """An L∞ ball over these columns alone, each measured in its unit. The radius is the same."""
    budgets = {column: {"change": float(unit), "integer": False} for column, unit in units.items()}
    return replace(ball, budgets=budgets)


def without(threat: Threat, columns: Collection[str | int]) -> Threat | None:
    """Budgets as they act on a model that lacks some columns. None if nothing is left to move."""
    budgets = []
    for budget in threat.budgets:
        left = tuple(column for column in budget.columns if column not in columns)
        if len(left) == len(budget.columns):
            budgets.append(budget)
        elif left:  # A row in the category of a dummy that is gone has all zeros.
            budgets.append(replace(budget, one_hot=left, drop_first=True))
    return threat.with_budgets(budgets) if budgets else None
