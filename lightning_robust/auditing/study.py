"""What all models of one audit share: the rows, their split, and the threat."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.auditing.split import Split, typical_margin
from lightning_robust.auditing.tables.reading import listed, option, quoted
from lightning_robust.auditing.tables.table import Table
from lightning_robust.auditing.threat_file import match_table
from lightning_robust.auditing.views import View, as_budgets
from lightning_robust.auditing.whole_columns import (
    notes_on_whole_numbers,
    settle_whole_numbers,
    takes_a_step,
    whole_budgets,
    whole_columns,
)
from lightning_robust.core.printing import counted
from lightning_robust.threat import NORM_NAMES, Threat
from lightning_robust.threat.table import TableRegion

_GRID = np.arange(21) / 5  # In radii. It holds 1 exactly.


@dataclass(frozen=True, eq=False)
class Study:
    """`threat` is in the units of `split.x`. Each step adds what it decides to `notes`.

    Attributes:
        scaled: If the budgets stand for an L∞ ball that keeps whole numbers whole, the split in
            that ball's units. `split` is then in the table's own.
    """

    table: Table
    split: Split
    threat: Threat
    seed: int
    notes: list[str]
    scaled: Split | None = None

    @property
    def grid(self) -> np.ndarray:
        """The radii of the curves."""
        return np.unique(self.threat.radius * _GRID)

    @property
    def scaling(self) -> pd.DataFrame:
        features = pd.Index(self.table.features, name="feature")
        return pd.DataFrame({"offset": self.split.offset, "unit": self.split.unit}, features)

    @cached_property
    def is_plain(self) -> bool:
        """Whether all features are numbers, and all can move within one ball."""
        return self.threat.is_ball and self.table.is_numbers

    @cached_property
    def view(self) -> View:
        """The scaled rows: an array if they are plain, and else a DataFrame."""
        table = self.table
        split = self.split
        return View(
            x=split.x if self.is_plain else table.frame(split.x).set_axis(table.rows),
            labels=np.arange(len(table.classes)),
            threat=self.threat,
            features=table.features,
            unit=split.unit if split.is_scaled else None,
        )

    @property
    def own_threat(self) -> Threat:
        """The threat in the table's own units."""
        if not self.split.is_scaled or not self.table.numeric.any():
            return self.threat
        if self.threat.norm != "linf":
            raise ValueError(
                f"your own model is measured in its columns' own units, where an "
                f"{NORM_NAMES[self.threat.norm]} ball cannot be scaled. Pass "
                f"{option('scale', 'none')}."
            )
        return as_budgets(self.threat, _units(self.table, self.split))

    def groups(self, features: Sequence[str]) -> dict[str, list[int]]:
        """By name, the positions among `features` of each column. Dummies count as one column."""
        titles: dict[str | int, str] = {}
        for budget in self.threat.budgets or ():
            title = str(budget.column)
            if title in self.table.features:
                title += " (dummies)"
            titles |= dict.fromkeys(budget.one_hot, title)
        groups: dict[str, list[int]] = {}
        for at, name in enumerate(features):
            groups.setdefault(titles.get(name, str(name)), []).append(at)
        return groups


def _units(table: Table, split: Split) -> dict[str, float]:
    """For each numeric feature, what one scaled unit is in its own."""
    units = zip(table.features, split.unit.tolist(), table.numeric, strict=True)
    return {name: unit for name, unit, moves in units if moves}


def plan_study(
    table: Table,
    split: Split,
    threat: Threat | str,
    known: Mapping[str, Sequence[Any]],
    seed: int,
    *,
    is_default: bool,
    keep_whole: bool,
) -> Study:
    """`threat` may be a norm alone, whose radius is then chosen. `known` is as in `match_table`.

    Args:
        is_default: Whether the threat is the audit's own ball, and not one that the user wrote.
        keep_whole: Whether whole numbers stay whole, where the threat leaves that open.
    """
    notes = [*_describe(table, split), *table.notes, *_gaps(table, split)]
    chooses_radius = isinstance(threat, str)
    if isinstance(threat, str):
        threat = Threat(threat, _choose_radius(table, split, threat, notes))
    if threat.is_ball and table.categories:
        notes.append(
            f"{counted(len(table.categories), 'feature holds', 'features hold')} categories, which "
            "cannot change. A threat file can free them."
        )
    if is_default and keep_whole and threat.norm == "linf" and whole_columns(table):
        threat = threat.with_budgets(whole_budgets(table, _units(table, split), notes))
        threat = _moving_something(threat, notes) if chooses_radius else threat
        study = Study(table, _unscaled(table, split), threat, seed, notes, scaled=split)
    else:
        threat = settle_whole_numbers(match_table(threat, table, known), table, keep_whole)
        study = Study(table, split, threat, seed, notes)
    notes += notes_on_whole_numbers(threat, table)
    _require_valid_rows(study)
    return study


def _unscaled(table: Table, split: Split) -> Split:
    """Scaled numbers are not whole, so all models take the table's own."""
    offset = np.zeros_like(split.offset)
    return replace(split, x=table.x, offset=offset, unit=offset + 1, is_scaled=False)


def _moving_something(threat: Threat, notes: list[str]) -> Threat:
    """A radius that we chose must not be so small that every right answer counts as robust."""
    free = [budget for budget in threat.budgets if budget.up.size]
    if not free or any(not b.integer or takes_a_step(b, threat.radius) for b in free):
        return threat
    radius = 1 / max(budget.up.size for budget in free)
    notes.append(
        f"No whole number can move at that radius, so it was raised to {radius:.3g}, where the "
        "first column can."
    )
    return threat.with_radius(radius)


def _describe(table: Table, split: Split) -> list[str]:
    counts = np.bincount(table.y, minlength=len(table.classes))
    classes = [
        f"{name[:30]!r} ({count:,})" for name, count in zip(table.classes, counts, strict=True)
    ]
    sizes = f"{len(split.train):,} rows train and {counted(len(split.test), 'tests', 'test')}."
    notes = [
        f"{counted(len(table.y), 'row')}, {counted(len(table.features), 'feature')} and "
        f"{counted(len(classes), 'class', 'classes')}: {listed(classes)}. "
        + (sizes if len(split.train) else "Every row is a test row.")
    ]
    part = "training" if len(split.train) else "test"
    rows = counted(len(split.prior), f"{part} row")
    measured = f", measured on {rows}" if split.is_scaled else ""
    notes.append(f"Distances are in {split.units}{measured}.")
    flat = np.flatnonzero(split.constant & table.numeric)
    if split.is_scaled and len(flat):
        notes.append(
            "Features that are constant on those rows keep their own units: "
            f"{quoted(table.features[at] for at in flat)}."
        )
    for absent in np.setdiff1d(table.y, table.y[split.train]) if len(split.train) else ():
        notes.append(f"Class {table.classes[absent]!r} has no training row, so no model knows it.")
    return notes


def _gaps(table: Table, split: Split) -> list[str]:
    counts = np.isnan(table.x).sum(axis=0)
    gaps = [f"{name!r} ({n:,})" for name, n in zip(table.features, counts, strict=True) if n]
    if not gaps:
        return []
    treatment = (
        "The models that the audit trains take the median of the training rows in their place."
        if len(split.train)
        else "The model receives them as missing."
    )
    return [f"Numbers are missing in {listed(gaps)}. {treatment} A missing value cannot change."]


def _choose_radius(table: Table, split: Split, norm: str, notes: list[str]) -> float:
    if not table.numeric.any():
        notes.append("No feature is a number, so nothing moves, and astuteness is just accuracy.")
        return 0.0
    margin = typical_margin(split, table.numeric, norm)
    if math.isnan(margin):
        raise ValueError(
            "too few distinct rows of different classes to choose a radius. Give one with "
            f"{option('radius')}."
        )
    radius = float(f"{margin / 2:.2g}")
    notes.append(
        f"No radius was given. A typical row is {margin:.3g} from the boundary of 1-NN, so the "
        f"audit takes half of that, {radius:g}, and the range 0 to {_GRID[-1] * radius:g}."
    )
    return radius


def _require_valid_rows(study: Study) -> None:
    """Refuse a row that breaks its own budget now, and not after the first model's training."""
    threat = study.threat
    table = study.table
    if threat.bounds is not None or not threat.is_ball:
        TableRegion(table.frame(table.x).set_axis(table.rows), threat)
