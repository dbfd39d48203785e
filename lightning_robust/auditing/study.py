"""What all models of one audit share: the rows, their split, and the threat."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.auditing.split import Split, typical_margin
from lightning_robust.auditing.tables.reading import listed, option
from lightning_robust.auditing.tables.table import Table
from lightning_robust.auditing.threat_file import match_table
from lightning_robust.auditing.views import View, as_budgets
from lightning_robust.threat import NORM_NAMES, Threat
from lightning_robust.threat.table import TableRegion

_GRID = np.arange(21) / 5  # In radii. It holds 1 exactly.


@dataclass(frozen=True, eq=False)
class Study:
    """`threat` is in the units of `split.x`. Each step adds what it decides to `notes`."""

    table: Table
    split: Split
    threat: Threat
    seed: int
    notes: list[str]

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
        return self.threat.is_ball and not (self.table.categories or np.isnan(self.table.x).any())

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
        units = zip(self.table.features, self.split.unit, self.table.numeric, strict=True)
        return as_budgets(self.threat, {name: unit for name, unit, moves in units if moves})


def plan_study(
    table: Table,
    split: Split,
    threat: Threat | str,
    known: Mapping[str, Sequence[Any]],
    seed: int,
) -> Study:
    """`threat` may be a norm alone, whose radius is then chosen. `known` is as in `match_table`."""
    notes = [*_describe(table, split), *table.notes, *_gaps(table, split)]
    if isinstance(threat, str):
        threat = Threat(threat, _choose_radius(table, split, threat, notes))
    study = Study(table, split, match_table(threat, table, known), seed, notes)
    if study.threat.is_ball and table.categories:
        notes.append(
            f"{len(table.categories)} feature(s) are categories, which cannot change. A threat "
            "file can free them."
        )
    _require_valid_rows(study)
    return study


def _describe(table: Table, split: Split) -> list[str]:
    counts = np.bincount(table.y, minlength=len(table.classes))
    classes = [
        f"{name[:30]!r} ({count:,})" for name, count in zip(table.classes, counts, strict=True)
    ]
    sizes = f"{len(split.train):,} rows train and {len(split.test):,} test."
    notes = [
        f"{len(table.y):,} rows, {len(table.features):,} features and {len(classes)} classes: "
        f"{listed(classes)}. " + (sizes if len(split.train) else "Every row is a test row.")
    ]
    part = "training" if len(split.train) else "test"
    measured = f", measured on {len(split.prior):,} {part} rows" if split.is_scaled else ""
    notes.append(f"Distances are in {split.units}{measured}.")
    flat = np.flatnonzero(split.constant & table.numeric)
    if split.is_scaled and len(flat):
        notes.append(
            f"{len(flat)} feature(s), such as {table.features[flat[0]]!r}, are constant on those "
            "rows, and keep their own units."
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
