"""The user's own models, and the table as each of them takes it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from lightning_robust.adapt import adapt
from lightning_robust.auditing.categories import CategoryColumn, UnseenPolicy, read_categories
from lightning_robust.auditing.model_sources import Source, open_model
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.tables.labels import as_number, find_value
from lightning_robust.auditing.tables.reading import (
    Findings,
    find_column,
    listed,
    option,
    plain_name,
    quoted,
)
from lightning_robust.auditing.tables.table import Table, take_columns
from lightning_robust.auditing.threat_file import dummies_of
from lightning_robust.auditing.views import View, as_budgets, without
from lightning_robust.auditing.wording import BASELINE
from lightning_robust.core.printing import counted
from lightning_robust.estimators.cut_off import with_threshold
from lightning_robust.estimators.inputs import ModelInputs, model_inputs
from lightning_robust.modules.estimator import EstimatorModule
from lightning_robust.threat import Threat
from lightning_robust.threat.boxes import with_boxes
from lightning_robust.threat.model import feature_bounds

_SPELLED_CLASSES = 10
_NAME_CLASSES = (
    "List the table's name for each of the model's classes, in the model's order, as in "
    "--classes '[no, yes]' (classes=['no', 'yes'])."
)


@dataclass(frozen=True, eq=False)
class OwnModel:
    """A fitted model, what it takes, where it came from, and the cut-off that we gave it."""

    model: Any
    inputs: ModelInputs
    source: Source
    threshold: float | None = None

    def known_categories(self, table: Table) -> dict[str, list[Any]]:
        features = self._features(table)
        return {features[at]: values for at, values in self.inputs.categories.items()}

    def view(self, study: Study, classes: Sequence[Any] | None, policy: UnseenPolicy) -> View:
        """The test rows, in the container and the types in which the user would pass them."""
        table = study.table
        features = self._features(table)
        read = table.frame(table.x[study.split.test]).set_axis(table.rows[study.split.test])
        categories = self._categories(read[features], study, policy)
        threat = _on_features(study.own_threat, features, table)
        columns = {}
        for name in features:
            given = table.given.get(name)
            if name in categories:
                threat = _with_values(threat, name, categories[name])
                columns[name] = self._category_cells(name, categories[name], threat, table)
            elif given is not None and is_numeric_dtype(given) and not self.inputs.is_module:
                columns[name] = given
            else:
                columns[name] = read[name]
        frame = pd.DataFrame(
            {name: cells.reset_index(drop=True) for name, cells in columns.items()}
        )
        frame = frame.set_axis(read.index)
        labels = _labels(table, self.inputs, classes, study.notes)

        parsed = [name for name in features if name not in categories and _is_text(table, name)]
        is_unchanged = not parsed and not any(each.respelled for each in categories.values())
        x = self._native(frame, study) if is_unchanged else None
        if x is None:
            x = self._as_served(self._container(frame, table))
            self._require_predictions(x, frame, parsed)
            self._require_same_answers(x, frame, parsed, table)
        return View(x=x, labels=labels, threat=threat.for_columns(features), features=features)

    def _features(self, table: Table) -> list[str]:
        names = self.inputs.names or table.features
        available = dict.fromkeys(table.features)
        return [find_column(available, name, "features") for name in names]

    def _as_served(self, x: Any) -> Any:
        """The rows as an MLflow model hands them to the model inside it."""
        layout = self.source.layout
        if layout is None:
            return x
        return layout.restore(pd.DataFrame(x) if layout.columns else x)

    def _categories(
        self, read: pd.DataFrame, study: Study, policy: UnseenPolicy
    ) -> dict[str, CategoryColumn]:
        table = study.table
        known = self.known_categories(table)
        # CatBoost knows a category by its text, so a file's cells are not read as numbers.
        coded = read.iloc[:, list(self.inputs.coded)]
        given = {**coded.mask(coded == ""), **table.given}
        findings = Findings(notes=study.notes)
        categories = {
            name: read_categories(read[name], given.get(name), known.get(name), policy, findings)
            for name in read
            if name in table.categories
        }
        try:
            findings.raise_problems()
        except ValueError as error:
            raise ValueError(f"the table does not fit the model: {error}") from None
        return categories

    def _category_cells(
        self, name: str, column: CategoryColumn, threat: Threat, table: Table
    ) -> pd.Series:
        cells = column.cells
        known = self.known_categories(table).get(name)
        if self.inputs.wants_categorical and known is not None:
            # Boosted trees take a category that they never saw as a missing value.
            return cells.astype(object).where(cells.isin(known)).astype(pd.CategoricalDtype(known))
        if self.inputs.wants_categorical and not is_bool_dtype(cells):
            cells = cells.astype("category")
        if cells.dtype == "category":
            freed = [v for b in threat.budgets or () if b.column == name for v in b.one_of]
            cells = cells.cat.add_categories([v for v in freed if v not in cells.cat.categories])
        return cells

    def _takes_array(self, table: Table) -> bool:
        """Without names, a DataFrame is only wanted where an array would lose a column's type."""
        inputs = self.inputs
        if inputs.is_module:
            return True
        if inputs.names or (inputs.wants_categorical and inputs.categories):
            return False
        return bool(inputs.count) or table.container in ("array", "sparse")

    def _container(self, frame: pd.DataFrame, table: Table) -> Any:
        if not self._takes_array(table):
            return frame.set_axis(self.inputs.names or frame.columns, axis=1)
        if not all(is_numeric_dtype(dtype) for dtype in frame.dtypes):
            return frame.to_numpy()
        common = np.result_type(*{getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes})
        if common.kind == "f":
            return frame.to_numpy(common, na_value=np.nan)
        if common.kind == "b" or frame.isna().any(axis=None):
            return frame.to_numpy(np.float64, na_value=np.nan)
        return frame.to_numpy(common)

    def _native(self, frame: pd.DataFrame, study: Study) -> Any:
        """The rows as a sparse matrix or a frame such as polars', if the model takes that."""
        table = study.table
        is_sparse = table.container == "sparse"
        layout = self.source.layout
        if layout is not None and not (is_sparse and layout.container == "sparse"):
            return None
        if table.native is None or self.inputs.is_module:
            return None
        takes_array = self._takes_array(table)
        if is_sparse and not takes_array:
            return None
        places = {name: at for at, name in enumerate(table.features)}
        names = self.inputs.names or list(frame)
        native = take_columns(table.native, [places[name] for name in frame], names)
        if takes_array and not is_sparse:
            self._require_one_reading(native, self._container(frame, table))
            return None
        answers = self._answers(native)
        if answers is None:
            return None
        dense_answers = self._answers(native.toarray()) if is_sparse else None
        changed = 0 if dense_answers is None else int((dense_answers != answers).sum())
        if changed:
            study.notes.append(
                "The model receives sparse rows, and does not read an absent entry as 0. That "
                f"changes {changed:,} of its answers. If you pass it dense rows, audit those, as "
                "an NPZ or CSV file."
            )
        return native

    def _require_one_reading(self, native: Any, array: np.ndarray) -> None:
        """scikit-learn widens a polars frame but not an array, and a split can tell them apart."""
        if array.dtype in (np.float16, np.float32) and self._answers(native) is not None:
            raise ValueError(
                "the model has no feature names, so it is unclear whether you call it with this "
                f"frame or with a {array.dtype} array, and it may round the two differently. For "
                "the frame, cast its columns to Float64. For the array, pass frame.to_pandas()."
            )

    def _answers(self, x: Any) -> np.ndarray | None:
        """The model's labels, or None if it refuses these rows."""
        try:
            return np.asarray(adapt(self.model).predict(x))
        except Exception:  # It is the user's code, whatever it raises.
            return None

    def _require_predictions(self, x: Any, frame: pd.DataFrame, parsed: list[str]) -> None:
        try:
            adapt(self.model).predict(x)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"the model cannot predict these rows ({cause}). {_likely_cause(frame, parsed)}"
            ) from error

    def _require_same_answers(
        self, x: Any, frame: pd.DataFrame, parsed: list[str], table: Table
    ) -> None:
        """Text in a frame may stand in for numbers only if the model reads it as we do."""
        if not parsed:
            return
        as_given = frame.assign(**{name: table.given[name].array for name in parsed})
        answers = self._answers(self._container(as_given, table))
        if answers is not None and (answers != self._answers(x)).any():
            raise ValueError(f"the model answers your frame otherwise. {_as_text(parsed)}")


def own_models(
    given: Any,
    baseline: Any,
    *,
    threshold: float | None,
    baseline_threshold: float | None,
    allow_code_execution: bool,
    downloads: ExitStack,
) -> dict[str, OwnModel]:
    """By name, the report's subject first. A single model is called "model"."""
    if given is None:
        return {}
    named = given if isinstance(given, Mapping) else {"model": given}
    if baseline is not None and BASELINE in named:
        raise ValueError(f"the baseline is called {BASELINE!r}. Give your model another name.")
    models = {}
    for name, model in named.items():
        source = open_model(model, allow_code_execution, downloads)
        models[str(name)] = _own_model(source, threshold)
    if baseline is not None:
        source = open_model(baseline, allow_code_execution, downloads)
        models[BASELINE] = _baseline(source, threshold, baseline_threshold)
    return models


def _own_model(source: Source, threshold: float | None) -> OwnModel:
    model = source.model.estimator if isinstance(source.model, EstimatorModule) else source.model
    if threshold is not None:
        model = with_threshold(model, threshold)
    return OwnModel(model, model_inputs(model), source, threshold)


def _baseline(source: Source, shared: float | None, own: float | None) -> OwnModel:
    """It has the model's threshold, unless it is given another or can take none."""
    if own is not None or shared is None:
        return _own_model(source, own)
    try:
        return _own_model(source, shared)
    except ValueError:  # It has a cut-off of its own, or no probabilities. The report says which.
        return _own_model(source, None)


def read_options(models: Sequence[OwnModel]) -> dict[str, Any]:
    """How to read a table that tests these models, which may take different columns."""
    names: dict[str, str] = {}
    counts = set()
    text: list[int | str] = []
    for inputs in (model.inputs for model in models):
        for name in inputs.names or ():
            names.setdefault(plain_name(name) if len(models) > 1 else name, name)
        if not inputs.names:
            counts.add(inputs.count)
        positions = [*inputs.categories, *inputs.coded]
        text += [inputs.names[at] if inputs.names else at for at in positions]
    if len(counts - {None}) > 1:
        raise ValueError(
            "the models take different numbers of columns and do not name them, so one table "
            "cannot serve them. Fit them on DataFrames."
        )
    # A model without names takes all columns in the file's order, among which others find theirs.
    needed = next(iter(counts - {None}), None) if counts else list(names.values())
    options = {"own_model": True, "needed": needed, "text": text}
    takes_numbers = any(model.inputs.is_module for model in models)
    return options | {"categories": False} if takes_numbers else options


def known_categories(models: Sequence[OwnModel], table: Table) -> dict[str, list[Any]]:
    """By feature, the categories that any of the models learned."""
    known: dict[str, list[Any]] = {}
    for model in models:
        for name, values in model.known_categories(table).items():
            known[name] = list(dict.fromkeys([*known.get(name, ()), *values]))
    return known


def _on_features(threat: Threat, features: Sequence[str], table: Table) -> Threat:
    """The threat, less the budgets and bounds of columns that only another model takes."""
    if threat.bounds is not None and any(np.ndim(end) for end in threat.bounds):
        places = [table.features.index(name) for name in features]
        ends = feature_bounds(threat, [len(table.features)])
        threat = with_boxes(threat, tuple(tuple(end[places].tolist()) for end in ends))
    if threat.is_ball:
        return threat
    _require_same_categories(threat, features, table)
    left = without(threat, set(table.features) - set(features))
    if left is not None:
        return left
    # Nothing that this model reads can move. A ball moves no category.
    ball = Threat("linf", threat.radius)
    numbers = [name for name in features if name not in table.categories]
    return as_budgets(ball, {numbers[0]: 0.0}) if numbers else ball


def _require_same_categories(threat: Threat, features: Sequence[str], table: Table) -> None:
    """Refuse a switch that would mean less, or more, to this model than to the other."""
    named = {column for budget in threat.budgets for column in budget.columns}
    unnamed = {plain_name(name): name for name in features if name not in named}
    for budget in threat.budgets:
        lacking = [name for name in budget.columns if name not in features]
        if not budget.switches or not lacking:
            continue
        other_form = [str(budget.column)] if budget.one_hot else dummies_of(budget)
        still = [unnamed[key] for key in map(plain_name, other_form) if key in unnamed]
        if still:
            raise ValueError(
                f"the threat lets {quoted(lacking)} switch, but the model takes {quoted(still)} in "
                "that place, which would stay still. Give the column a one_of and, under another "
                "key, its dummies a one_hot."
            )
        if len(lacking) < len(budget.one_hot) and not budget.drop_first:
            dummies = table.x[:, [table.features.index(name) for name in budget.one_hot]]
            if (dummies == 0).all(axis=1).any():
                raise ValueError(
                    f"the model does not take {quoted(lacking)}, so we cannot tell its rows that "
                    f"may switch within {budget.column!r} from those in other categories. Name all "
                    "of its categories in the threat."
                )


def _is_text(table: Table, name: str) -> bool:
    """Whether the user's frame holds this feature as anything but numbers."""
    return name in table.given and not is_numeric_dtype(table.given[name])


def _as_text(parsed: list[str]) -> str:
    return (
        f"The text in {quoted(parsed)} was read as numbers. Convert it as the model does, or give "
        "it the dtype 'category' to have it passed as text."
    )


def _likely_cause(frame: pd.DataFrame, parsed: list[str]) -> str:
    gaps = frame.isna()
    empty = frame.columns[gaps.all()]
    if len(empty):
        return f"No row has a value in {quoted(empty)}. Fill that in."
    if parsed:
        return _as_text(parsed)
    if gaps.any(axis=None):
        return (
            f"Values are missing in {quoted(frame.columns[gaps.any()])}. If the model cannot take "
            f"that, give it an imputer, or pass {option('drop_missing', True)}."
        )
    return f"It was given the columns {quoted(frame.columns, 30)}."


def _with_values(threat: Threat, name: str, column: CategoryColumn) -> Threat:
    """The threat, with this column's `one_of` in the model's own values."""
    if threat.is_ball:
        return threat
    budgets = []
    for budget in threat.budgets:
        if budget.column == name:
            values = [column.values.get(text, text) for text in budget.one_of]
            if any(pd.isna(value) for value in values):
                raise ValueError(
                    f"the one_of of {name!r} names what the model reads as missing, and a missing "
                    "value cannot change. Remove it from the list."
                )
            budget = replace(budget, one_of=tuple(dict.fromkeys(values)))
        budgets.append(budget)
    return replace(threat, budgets=budgets)


def _are_names(classes: Sequence[Any], names: Sequence[Any]) -> bool:
    """Whether a model calls its classes by these names already, and not by indices."""
    return all(
        as_number(each) is None and find_value(each, names, any_spelling=True) is not None
        for each in classes
    )


def _naming_advice(names: Sequence[str], own: Sequence[Any]) -> str:
    """The setting in the table's own words, with what it would mean."""
    if len(names) != len(own) or len(own) > _SPELLED_CLASSES:
        return _NAME_CLASSES
    meaning = ", ".join(f"{each!r} is {name!r}" for each, name in zip(own, names, strict=True))
    words = [name if name.isalnum() else json.dumps(name, ensure_ascii=False) for name in names]
    flag = shlex.quote(f"[{', '.join(words)}]")
    return (
        f"Only you know which is which. If {meaning}, pass --classes {flag} "
        f"(classes={list(names)!r}). Otherwise list them in the model's order."
    )


def _labels(
    table: Table, inputs: ModelInputs, given: Sequence[Any] | None, notes: list[str]
) -> np.ndarray:
    """The model's label for each class. Which class an index stands for is never guessed."""
    own = None if inputs.classes is None else inputs.classes.tolist()
    if given is not None and own is not None and _are_names(own, given):
        given = None  # They are meant for another model, whose order this one need not share.
    if given is not None:
        own = list(range(len(given))) if own is None else own
        if len(given) != len(own):
            raise ValueError(
                f"{option('classes')} names {counted(len(given), 'class', 'classes')}, but the "
                f"model has {len(own)}. {_NAME_CLASSES}"
            )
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
            f"column {table.label!r} holds {quoted(table.classes)}, but the model's classes are "
            f"{quoted(names)}. {_naming_advice(table.classes, own)}"
        )
    if unknown:
        notes.append(f"The model has no class {listed(unknown)}, so those rows count as errors.")
    is_text = isinstance(own[0], str)
    labels = []
    for turn, (name, at) in enumerate(zip(table.classes, found, strict=True)):
        if at is not None:
            labels.append(own[at])
        else:  # A label that the model never answers.
            labels.append(name if is_text else max(own) + 1 + turn)
    return np.array(labels, dtype=object if is_text else None)
