"""The user's own models, and the table as each of them takes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.adapt import adapt
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.tables.columns import MISSING
from lightning_robust.auditing.tables.labels import as_number, find_value, value_text
from lightning_robust.auditing.tables.reading import find_column, listed
from lightning_robust.auditing.tables.table import Table
from lightning_robust.auditing.views import View
from lightning_robust.estimators.files import load_model
from lightning_robust.estimators.inputs import ModelInputs, model_inputs
from lightning_robust.modules.estimator import EstimatorModule
from lightning_robust.threat import Threat


@dataclass(frozen=True, eq=False)
class OwnModel:
    """A fitted model, what it takes, and the file or import path that it came from."""

    model: Any
    inputs: ModelInputs
    source: str | None

    def read_options(self) -> dict[str, Any]:
        """How to read a table that tests this model."""
        inputs = self.inputs
        options = {"needed": inputs.names or inputs.count, "text": list(inputs.categories)}
        return options | {"learned": False} | ({"categories": False} if inputs.is_module else {})

    def known_categories(self, table: Table) -> dict[str, list[Any]]:
        features = self._features(table)
        return {features[at]: values for at, values in self.inputs.categories.items()}

    def view(self, study: Study, classes: Sequence[Any] | None) -> View:
        table, known = study.table, self.known_categories(study.table)
        features, threat = self._features(table), study.own_threat
        frame = table.frame(table.x)[features].set_axis(table.rows)
        for name in [name for name in features if name in table.categories]:
            values = _model_values(name, table.categories[name], known.get(name), study.notes)
            cells = frame[name].map(values).astype(object).infer_objects()
            if self.inputs.wants_categorical and (name in known or cells.dtype != bool):
                cells = _categorical(cells, known.get(name))
            frame[name] = cells
            threat = _with_values(threat, name, values)
        # Without names, a DataFrame is only wanted where an array would lose the columns' types.
        typed = self.inputs.wants_categorical and bool(known)
        plain = self.inputs.is_module or (self.inputs.count and not self.inputs.names and not typed)
        x = frame.to_numpy() if plain else frame.set_axis(self.inputs.names or features, axis=1)
        labels = _labels(table, self.inputs, classes, study.notes)
        view = View(x=x, labels=labels, threat=threat.for_columns(features), features=features)
        self._require_predictions(view, study)
        return view

    def _features(self, table: Table) -> list[str]:
        names = self.inputs.names or table.features
        return [find_column(table.features, name, "features") for name in names]

    def _require_predictions(self, view: View, study: Study) -> None:
        table, rows = study.table, study.split.test
        try:
            adapt(self.model).predict(view.take(rows))
        except Exception as error:  # It is the user's code, whatever it raises.
            cause = str(error).strip().partition("\n")[0]
            gaps = np.isnan(table.x[rows]).any(axis=0)
            lacking = [repr(name) for name, gap in zip(table.features, gaps, strict=True) if gap]
            advice = f"It was given the columns {listed(list(map(repr, view.features)), 30)}."
            if lacking:
                advice = f"Values are missing in {listed(lacking)}. If the model cannot take "
                advice += "that, give it an imputer, or pass --drop-missing true."
            raise ValueError(f"the model cannot predict these rows ({cause}). {advice}") from error


def own_models(given: Any, allow_code_execution: bool) -> dict[str, OwnModel]:
    """By name. A single model is called "model"."""
    models = {}
    named = given if isinstance(given, Mapping) else {} if given is None else {"model": given}
    for name, model in named.items():
        source = str(model) if isinstance(model, str | Path) else None
        if source is not None:
            model = load_model(source, allow_code_execution)
        if isinstance(model, EstimatorModule):
            model = model.estimator
        models[str(name)] = OwnModel(model, model_inputs(model), source)
    return models


def _model_values(
    name: str, texts: Sequence[str], known: list[Any] | None, notes: list[str]
) -> dict[str, Any]:
    """Each category as the model knows it, which may be a number, a boolean or padded text."""
    if known is None:
        switches = {"true": True, "false": False, "": np.nan}
        is_switch = all(text.lower() in switches for text in texts)
        return {text: switches[text.lower()] if is_switch or not text else text for text in texts}
    present = [value for value in known if not pd.isna(value)]
    missing = next((value for value in known if pd.isna(value)), np.nan)
    numeric = not any(isinstance(value, str) for value in present)
    values, unseen = {value_text(value): value for value in present}, []
    for text in texts:
        if (at := find_value(text, present)) is not None:
            values[text] = present[at]
        elif text.lower() in MISSING:
            values[text] = missing
        else:
            number = as_number(text) if numeric else None
            values[text] = text if number is None else number
            unseen.append(repr(text[:40]))
    if unseen:
        notes.append(
            f"Column {name!r} holds categories that the model never saw: {listed(unseen)}."
        )
    return values


def _categorical(cells: pd.Series, known: list[Any] | None) -> pd.Series:
    """Boosted trees take a category that they never saw as a missing value."""
    if known is None:
        return cells.astype("category")
    return cells.astype(object).where(cells.isin(known)).astype(pd.CategoricalDtype(known))


def _with_values(threat: Threat, name: str, values: dict[str, Any]) -> Threat:
    if threat.is_ball:
        return threat
    budgets = []
    for budget in threat.budgets:
        if budget.column == name:
            if any(pd.isna(values[text]) for text in budget.one_of):
                raise ValueError(f"the one_of of {name!r} names what the model reads as missing.")
            budget = replace(budget, one_of=tuple(values[text] for text in budget.one_of))
        budgets.append(budget)
    return replace(threat, budgets=budgets)


def _labels(
    table: Table, inputs: ModelInputs, given: Sequence[Any] | None, notes: list[str]
) -> np.ndarray:
    """The model's label for each class. Which class an index stands for is never guessed."""
    own = None if inputs.classes is None else inputs.classes.tolist()
    if given is not None:
        own = list(range(len(given))) if own is None else own
        if len(given) != len(own):
            raise ValueError(f"--classes names {len(given)} classes, but the model has {len(own)}.")
    if own is None:
        numbers = [as_number(name) for name in table.classes]
        if all(number is not None and number.is_integer() for number in numbers):
            return np.array(numbers, dtype=np.int64)
        if not inputs.is_module:
            return np.array(table.classes, dtype=object)
        own = list(range(len(table.classes)))
    names = own if given is None else list(given)
    found = [find_value(name, names, any_spelling=True) for name in table.classes]
    unknown = [name for name, at in zip(table.classes, found, strict=True) if at is None]
    if unknown and len(table.classes) - len(unknown) < len(own):
        raise ValueError(
            f"column {table.label!r} holds {listed(list(map(repr, table.classes)))}, but the "
            f"model's classes are {listed(list(map(repr, names)))}. If those stand for these, "
            "name them in the model's order, as in --classes '[no, yes]'."
        )
    if unknown:
        notes.append(f"The model has no class {listed(unknown)}, so those rows count as errors.")
    is_text = isinstance(own[0], str)
    labels = [
        own[at] if at is not None else name if is_text else max(own) + 1 + turn
        for turn, (name, at) in enumerate(zip(table.classes, found, strict=True))
    ]
    return np.array(labels, dtype=object if is_text else None)
