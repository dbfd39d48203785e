"""Which raw column each of a model's features comes from, and how.

Only the structure is read here. Values always come from the transformers' own `transform`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from numbers import Number
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.fitted import library_of

_DIVIDING = preprocessing.StandardScaler, preprocessing.RobustScaler, preprocessing.MaxAbsScaler
_ENCODERS = preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder
_BENDING = (
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.Binarizer,
)


class Shape(IntEnum):
    """How a feature follows its column's value. Each is a special case of the next."""

    COPY = 0
    AFFINE = 1
    RISING = 2
    ANY = 3


@dataclass(frozen=True)
class Feature:
    """A function of one raw column.

    Attributes:
        slope: It is 0 if the feature is the same for all values.
        cause: The step that gave it its shape.
        scalings: How many steps compute with it, and so round it.
    """

    column: int
    shape: Shape = Shape.COPY
    slope: float = 1.0
    cause: str = ""
    scalings: int = 0

    def through(self, step: Any, shape: Shape, factor: float = 1.0) -> "Feature":
        cause = type(step).__name__ if shape > self.shape else self.cause
        scalings = self.scalings + (shape > Shape.COPY)
        return Feature(self.column, max(self.shape, shape), self.slope * factor, cause, scalings)


def require_traced(features: Sequence[Feature], count: int) -> None:
    """Refuse a lineage that does not give as many features as the classifier really receives."""
    if len(features) != count:
        raise NoProofError(
            f"its classifier receives {count} features, and we traced {len(features)} back to the "
            "table's columns."
        )


class Lineage:
    """The features that a pipeline's steps make of a table's columns.

    Args:
        steps: The fitted transformers.
        columns: The table's position of each column that they were fitted on.
        incomplete: The positions of the columns in which a value is missing.

    Attributes:
        encoded: The categories of each raw column that reaches an encoder.
        obstacle: Why `features` could not be found, or None.
    """

    def __init__(self, steps: Sequence[Any], columns: Sequence[int], incomplete: set[int]) -> None:
        self.encoded: dict[int, list[Any]] = {}
        self.obstacle: str | None = None
        self._incomplete = incomplete
        self.features = self._try(steps, [Feature(column) for column in columns])

    def _try(self, steps: Sequence[Any], features: list[Feature]) -> list[Feature]:
        """An unknown step ends its own branch only, so that every encoder is still found."""
        try:
            for step in steps:
                before = self.obstacle
                features = self._follow(step, features)
                if self.obstacle != before:
                    return []
        except NoProofError as error:
            self.obstacle = f"{self.obstacle}, and {error}" if self.obstacle else str(error)
            return []
        return features

    def _follow(self, step: Any, features: list[Feature]) -> list[Feature]:
        if step is None or isinstance(step, str):
            return [] if step == "drop" else features
        unknown = NoProofError(
            f"we cannot yet follow columns through its {type(step).__name__}, only through "
            "scikit-learn's scalers, imputers, selectors and encoders"
        )
        if library_of(step) != "sklearn":
            raise unknown
        if isinstance(step, Pipeline):
            return self._try([part for _, part in step.steps], features)
        if getattr(step, "n_features_in_", len(features)) != len(features):
            raise NoProofError(f"we could not trace the columns of its {type(step).__name__}")
        if isinstance(step, ColumnTransformer):
            return self._branch(step, features)
        if isinstance(step, preprocessing.FunctionTransformer) and step.func is None:
            return features
        if isinstance(step, SelectorMixin):
            return [features[at] for at in step.get_support(indices=True)]
        if isinstance(step, (*_DIVIDING, preprocessing.MinMaxScaler)):
            return _scale(step, features)
        if isinstance(step, _BENDING):
            return [feature.through(step, Shape.ANY) for feature in features]
        if isinstance(step, _ENCODERS):
            return self._encode(step, features)
        if type(step).__name__ in ("SimpleImputer", "KNNImputer", "IterativeImputer"):
            return self._impute(step, features)
        raise unknown

    def _branch(self, step: ColumnTransformer, features: list[Feature]) -> list[Feature]:
        found = []
        for name, part, _ in step.transformers_:
            if chosen := [features[at] for at in step._transformer_to_input_indices[name]]:
                weight = (step.transformer_weights or {}).get(name, 1)
                shape = Shape.COPY if weight == 1 else Shape.AFFINE if weight > 0 else Shape.ANY
                found += [made.through(step, shape, weight) for made in self._try([part], chosen)]
        return found

    def _encode(self, step: Any, features: list[Feature]) -> list[Feature]:
        widths = [1] * len(features)
        if isinstance(step, preprocessing.OneHotEncoder):
            widths = step._n_features_outs
        elif getattr(step, "target_type_", None) == "multiclass":
            widths = [len(step.classes_)] * len(features)
        found = []
        for feature, categories, width in zip(features, step.categories_, widths, strict=True):
            if feature.shape == Shape.COPY and feature.slope:
                self.encoded[feature.column] = categories.tolist()
            found += [feature.through(step, Shape.ANY)] * width
        return found

    def _impute(self, step: Any, features: list[Feature]) -> list[Feature]:
        marker = step.missing_values
        if isinstance(marker, Number) and marker == marker:
            # One ordinary value is replaced, which no longer follows its neighbours.
            features = [feature.through(step, Shape.ANY) for feature in features]
            flags = features
        else:
            flags = [replace(feature, slope=0.0) for feature in features]
        kept = features
        if not isinstance(step, SimpleImputer):
            if any(f.column in self._incomplete or f.shape == Shape.ANY for f in features):
                raise NoProofError(
                    f"we cannot yet follow its {type(step).__name__} where it fills gaps from "
                    "other columns. Rows without gaps can be proved"
                )
        elif step.strategy != "constant" and not step.keep_empty_features:
            kept = [f for f, fill in zip(features, step.statistics_, strict=True) if fill == fill]
        return kept + [flags[at] for at in (step.indicator_.features_ if step.indicator_ else ())]


def _scale(step: Any, features: list[Feature]) -> list[Feature]:
    scale = np.ones(len(features)) if step.scale_ is None else step.scale_.astype(np.float64)
    factors = 1 / scale if isinstance(step, _DIVIDING) else scale
    shape = Shape.RISING if getattr(step, "clip", False) else Shape.AFFINE
    return [f.through(step, shape, by) for f, by in zip(features, factors, strict=True)]
