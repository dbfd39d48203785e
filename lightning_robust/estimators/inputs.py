"""Which columns, categories and labels a fitted model knows."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from lightning_robust.estimators.cut_off import CutOff
from lightning_robust.estimators.fitted import Fitted, library_of
from lightning_robust.estimators.native import as_fitted
from lightning_robust.estimators.preprocessing import Lineage, Shape
from lightning_robust.estimators.robust_boosting import RobustBoostingClassifier
from lightning_robust.estimators.wrappers import members_of

Categories = dict[int, list[Any]]


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """What a model says of the table that it was fitted on. None is what it does not say.

    Attributes:
        categories: By position, the values of each column that it reads as categories.
        coded: The positions of further such columns, whose values it does not keep. They must
            hold text or integers.
        wants_categorical: Whether `categories`, and any text, must have pandas' categorical type.
        is_module: Whether it takes an array of numbers, and class indices as labels.
    """

    names: list[str] | None = None
    count: int | None = None
    classes: np.ndarray | None = None
    categories: Categories = field(default_factory=dict)
    coded: tuple[int, ...] = ()
    wants_categorical: bool = False
    is_module: bool = False


def model_inputs(model: Any) -> ModelInputs:
    if isinstance(model, nn.Module):
        return ModelInputs(is_module=True)
    if not hasattr(model, "predict") or isinstance(model, type):
        raise ValueError(
            f"the model must be a fitted classifier or a torch.nn.Module, not {model!r:.80}."
        )
    fitted = as_fitted(model.estimator if isinstance(model, CutOff) else model)
    fitted.require_classifier()
    count = getattr(model, "n_features_in_", None)
    categories: Categories = {}
    members = members_of(fitted)
    names = fitted.names
    if names is None and not members[0].steps:
        names = as_fitted(members[0].final).names  # No wrapper passes CatBoost's on.
    for member in members:
        count, own = _columns(member, count)
        for at, values in own.items():
            # Members that were fitted on folds may each lack a rare category.
            categories[at] = list(dict.fromkeys([*categories.get(at, ()), *values]))
    if names == [f"Column_{at}" for at in range(count or 0)]:
        names = None  # LightGBM's own names for the columns of an array.
    libraries = {library_of(member.final) for member in members if not member.steps}
    return ModelInputs(
        names=names,
        count=count,
        classes=fitted.classes,
        categories=categories,
        coded=tuple(sorted({at for member in members for at in _coded(member, count)})),
        wants_categorical=bool(libraries & {"xgboost", "lightgbm"}),
    )


def _columns(fitted: Fitted, count: int | None) -> tuple[int | None, Categories]:
    """How many columns a model takes, if it knows better than `count`, and its categories."""
    final = fitted.final
    if fitted.steps:
        return count, Lineage(fitted.steps, range(count or 0), set()).encoded
    if library_of(final) == "xgboost":
        return _xgboost(final)
    if library_of(final) == "lightgbm":
        return _lightgbm(final)
    if library_of(final) == "catboost":
        return len(final.feature_names_), {}
    if isinstance(final, RobustBoostingClassifier):
        return count, final.categories_
    if getattr(final, "is_categorical_", None) is None:
        return count, {}
    encoder = final._preprocessor.named_transformers_["encoder"]
    positions = np.flatnonzero(final.is_categorical_).tolist()
    return count, dict(zip(positions, map(list, encoder.categories_), strict=True))


def _coded(fitted: Fitted, count: int | None) -> list[int]:
    """The columns that reach CatBoost's `cat_features` as they are."""
    if library_of(fitted.final) != "catboost":
        return []
    features = Lineage(fitted.steps, range(count or 0), set()).features
    coded = [features[at] for at in fitted.final.get_cat_feature_indices() if at < len(features)]
    return [feature.column for feature in coded if feature.shape == Shape.COPY]


def _xgboost(model: Any) -> tuple[int, Categories]:
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    categories: Categories = {}
    if "c" in (booster.feature_types or ()):
        stored = hasattr(booster, "get_categories") and booster.get_categories(export_to_arrow=True)
        if not stored or stored.empty():
            raise ValueError(
                "this XGBoost model reads categories by their codes, and does not store which "
                "code is which. Fit it on a DataFrame with XGBoost 3.1 or later, or call verify "
                "with the DataFrame that it takes."
            )
        columns = enumerate(values for _, values in stored.to_arrow())
        categories = {at: values.to_pylist() for at, values in columns if values is not None}
    return booster.num_features(), categories


def _lightgbm(model: Any) -> tuple[int, Categories]:
    booster = getattr(model, "booster_", model)
    text = booster.model_to_string(num_iteration=1)
    declared = re.search(r"\[categorical_feature: ([\d,]*)\]", text)
    positions = sorted(map(int, re.findall(r"\d+", declared[1]))) if declared else []
    stored = booster.pandas_categorical or []
    # It does not say where an ordered categorical stands. Its own predict finds those.
    found = dict(zip(positions, stored, strict=True)) if len(positions) == len(stored) else {}
    return booster.num_feature(), found
