"""Which raw columns each of a model's features comes from, and how.

Only the structure is read here. Values always come from the transformers' own `transform`.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from scipy import special
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import _safe_indexing, check_array

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.fitted import library_of

_DIVIDING = preprocessing.StandardScaler, preprocessing.RobustScaler, preprocessing.MaxAbsScaler
_ENCODERS = preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder
# No sample can show that a function never falls, so these are known by identity.
_RISING = (
    *(np.log, np.log1p, np.log2, np.log10, np.sqrt, np.cbrt, np.exp, np.expm1, np.exp2),
    *(np.arcsinh, np.sinh, np.tanh, np.arctan, np.sign, np.clip),
    *(np.floor, np.ceil, np.rint, np.trunc, np.round, np.around),
    *(special.log1p, special.expit, special.logit, special.ndtr, special.ndtri),
)
_RISING_SETTINGS = {"a_min", "a_max", "min", "max", "decimals"}

Path = tuple[Callable[[Any], Any], ...]


class Shape(IntEnum):
    """How a feature follows its column's value."""

    COPY = 0
    AFFINE = 1  # with a slope that is not negative
    RISING = 2  # it never falls
    BINNED = 3  # constant within each of the column's bins
    ANY = 4


@dataclass(frozen=True, eq=False)
class Selection:
    """The step in which bagging or AdaBoost hands a member its columns."""

    columns: np.ndarray

    def transform(self, table: Any) -> Any:
        # All columns decide the array's type, and so how the member rounds its own.
        return check_array(table, ["csr", "csc"], dtype=None, ensure_all_finite=False)[
            :, self.columns
        ]


@dataclass(frozen=True, eq=False)
class Tap:
    """The output of one step inside a pipeline. `path` leads to it from the user's table."""

    step: Any
    path: Path

    @property
    def title(self) -> str:
        return _title(self.step)

    def __call__(self, table: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            for call in self.path:
                table = call(table)
        return table


@dataclass(frozen=True)
class Bins:
    """The number of a column's bin, from 0 to `count` - 1, is output `at` of the tap."""

    tap: Tap
    at: int
    count: int


@dataclass(frozen=True)
class Feature:
    """A function of one raw column, and of `others` if a step has mixed them.

    Attributes:
        slope: It is 0 if the feature is the same for all values.
        cause: The step that gave it its shape.
        scalings: How many steps compute with it, and so round it.
        bins: What a BINNED feature depends on.
        curves: The rising functions that it went through, each with its place in their output.
            They rise only where they are defined.
        unknown: The steps that it went through, and that we cannot read.
    """

    column: int
    shape: Shape = Shape.COPY
    slope: float = 1.0
    cause: str = ""
    scalings: int = 0
    others: frozenset[int] = frozenset()
    bins: tuple[Bins, ...] = ()
    curves: tuple[tuple[Tap, int], ...] = ()
    unknown: tuple[Tap, ...] = ()

    @property
    def sources(self) -> frozenset[int]:
        return self.others | {self.column}

    def through(self, step: Any, shape: Shape, factor: float = 1.0) -> "Feature":
        """The feature after a step that reads it alone."""
        if self.shape == Shape.BINNED:
            return self  # Any function of a bin is constant within it.
        return replace(
            self,
            shape=max(self.shape, shape),
            slope=self.slope * factor,
            cause=_title(step) if shape > self.shape else self.cause,
            scalings=self.scalings + (shape > Shape.COPY),
        )


@dataclass(frozen=True)
class _Alike:
    """Outputs of which we know neither the number nor more than this feature says of each."""

    feature: Feature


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
        every_feature: If an unknown step reads the whole table, what holds of all its outputs.
            `features` is then empty.
        encoded: The categories of each raw column that reaches an encoder.
        obstacle: Why `features` could not be found, or None.
    """

    def __init__(self, steps: Sequence[Any], columns: Sequence[int], incomplete: set[int]) -> None:
        self.encoded: dict[int, list[Any]] = {}
        self.obstacle: str | None = None
        self.features: list[Feature] = []
        self.every_feature: Feature | None = None
        self._incomplete = incomplete
        try:
            found = self._chain(steps, [Feature(column) for column in columns], ())
        except NoProofError as error:
            self.obstacle = str(error)
            return
        if isinstance(found, _Alike):
            self.every_feature = found.feature
        else:
            self.features = found

    def _chain(
        self, steps: Sequence[Any], features: list[Feature], path: Path
    ) -> list[Feature] | _Alike:
        steps = [step for step in steps if step is not None and step != "passthrough"]
        for turn, step in enumerate(steps):
            if not features or step == "drop":
                return []
            found = self._follow(step, features, path)
            if found is None or isinstance(found, _Alike):
                # Whatever the later steps do, they read nothing but these columns.
                tap = Tap(step, (*path, *(partial(_transform, later) for later in steps[turn:])))
                mixed = _mixed(step, features) if found is None else found.feature
                return _Alike(replace(mixed, unknown=(*mixed.unknown, tap)))
            features = found
            path = (*path, step.transform)
        return features

    def _follow(
        self, step: Any, features: list[Feature], path: Path
    ) -> list[Feature] | _Alike | None:
        """None for a step that we cannot read."""
        if type(step).__module__.startswith("sklearn.frozen"):
            return self._follow(step.estimator, features, path)
        if isinstance(step, Selection):
            return [features[at] for at in step.columns]
        library = library_of(step)
        if library == "category_encoders":
            return _encode_by_name(step, features, path)
        if library != "sklearn":
            return None
        if isinstance(step, Pipeline):
            return self._chain([part for _, part in step.steps], features, path)
        if getattr(step, "n_features_in_", len(features)) != len(features):
            return None
        if isinstance(step, ColumnTransformer):
            return self._branch(step, features, path)
        if isinstance(step, FeatureUnion):
            return self._unite(step, features, path)
        if isinstance(step, preprocessing.FunctionTransformer):
            if step.func is None:
                return features
            return _curve(step, features, path) if _is_rising(step) else None
        if isinstance(step, SelectorMixin):
            return [features[at] for at in step.get_support(indices=True)]
        if isinstance(step, (*_DIVIDING, preprocessing.MinMaxScaler)):
            return _scale(step, features)
        if isinstance(step, preprocessing.PowerTransformer | preprocessing.QuantileTransformer):
            return _curve(step, features, path)
        if isinstance(step, preprocessing.KBinsDiscretizer | preprocessing.Binarizer):
            return _bin(step, features, path)
        if isinstance(step, preprocessing.SplineTransformer):
            width = step.n_features_out_ // len(features)
            return [f.through(step, Shape.ANY) for f in features for _ in range(width)]
        if isinstance(step, preprocessing.PolynomialFeatures):
            return [_product(step, features, powers) for powers in step.powers_]
        if isinstance(step, _ENCODERS):
            return self._encode(step, features)
        if type(step).__name__ in ("SimpleImputer", "KNNImputer", "IterativeImputer"):
            return self._impute(step, features)
        return None

    def _branch(
        self, step: ColumnTransformer, features: list[Feature], path: Path
    ) -> list[Feature]:
        found = []
        for name, part, columns in step.transformers_:
            positions = step._transformer_to_input_indices[name]
            select = partial(_select, step, columns, positions)
            made = self._chain([part], [features[at] for at in positions], (*path, select))
            width = step.output_indices_[name].stop - step.output_indices_[name].start
            if isinstance(made, _Alike):
                made = [made.feature] * width
            if len(made) != width:
                raise NoProofError(f"we could not trace the columns of its branch {name!r}")
            found += _weighted(step, name, made)
        return found

    def _unite(
        self, step: FeatureUnion, features: list[Feature], path: Path
    ) -> list[Feature] | None:
        found = []
        for name, part in step.transformer_list:
            made = self._chain([part], features, path)
            if isinstance(made, _Alike):
                width = _width(part)
                if width is None:
                    return None
                made = [made.feature] * width
            found += _weighted(step, name, made)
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

    def _impute(self, step: Any, features: list[Feature]) -> list[Feature] | None:
        marker = step.missing_values
        if isinstance(marker, Number) and marker == marker:
            # One ordinary value is replaced, which no longer follows its neighbours.
            features = [feature.through(step, Shape.ANY) for feature in features]
        # A value that moves never goes missing, unless an earlier step may lose it.
        flags = [f if f.shape >= Shape.BINNED else replace(f, slope=0.0) for f in features]
        kept = features
        if not isinstance(step, SimpleImputer):
            if any(f.column in self._incomplete or f.shape >= Shape.BINNED for f in features):
                return None  # It fills gaps from the other columns.
        elif step.strategy != "constant" and not step.keep_empty_features:
            kept = [f for f, fill in zip(features, step.statistics_, strict=True) if fill == fill]
        return kept + [flags[at] for at in (step.indicator_.features_ if step.indicator_ else ())]


def _title(step: Any) -> str:
    if isinstance(step, preprocessing.FunctionTransformer):
        return f"FunctionTransformer({getattr(step.func, '__name__', type(step.func).__name__)})"
    return type(step).__name__


def _transform(step: Any, table: Any) -> Any:
    return table if hasattr(step, "fit_resample") else step.transform(table)


def _select(step: ColumnTransformer, columns: Any, positions: list[int], table: Any) -> Any:
    """What a branch receives: by name where there are names, and flat for a single key."""
    chosen = positions
    if hasattr(step, "feature_names_in_") and hasattr(table, "columns"):
        chosen = step.feature_names_in_[positions].tolist()
    elif not hasattr(table, "columns") and not hasattr(table, "toarray"):
        table = np.asarray(table)
    return _safe_indexing(table, chosen[0] if np.isscalar(columns) else chosen, axis=1)


def _width(step: Any) -> int | None:
    """How many outputs a step says that it has."""
    last = step.steps[-1][1] if isinstance(step, Pipeline) else step
    try:
        return len(last.get_feature_names_out())
    except (AttributeError, TypeError, ValueError):
        return None


def _mixed(step: Any, features: Sequence[Feature]) -> Feature:
    """Any function of these features."""
    sources = frozenset().union(*(feature.sources for feature in features))
    column = min(sources)
    binned = len(sources) == 1 and all(feature.shape == Shape.BINNED for feature in features)
    return Feature(
        column,
        Shape.BINNED if binned else Shape.ANY,
        cause=_title(step),
        others=sources - {column},
        bins=tuple(dict.fromkeys(bins for f in features for bins in f.bins)),
        curves=tuple(dict.fromkeys(curve for f in features for curve in f.curves)),
        unknown=tuple(dict.fromkeys(tap for f in features for tap in f.unknown)),
    )


def _weighted(step: Any, name: str, features: list[Feature]) -> list[Feature]:
    weight = (step.transformer_weights or {}).get(name, 1)
    if weight == 1:
        return features
    shape = Shape.AFFINE if weight >= 0 else Shape.ANY
    return [feature.through(step, shape, weight) for feature in features]


def _product(step: Any, features: list[Feature], powers: np.ndarray) -> Feature:
    factors = [features[at] for at in np.flatnonzero(powers)]
    if not factors:
        return Feature(features[0].column, Shape.AFFINE, slope=0.0)
    return factors[0] if powers.sum() == 1 else _mixed(step, factors)


def _scale(step: Any, features: list[Feature]) -> list[Feature]:
    scale = np.ones(len(features)) if step.scale_ is None else step.scale_.astype(np.float64)
    factors = 1 / scale if isinstance(step, _DIVIDING) else scale
    shape = Shape.RISING if getattr(step, "clip", False) else Shape.AFFINE
    return [f.through(step, shape, by) for f, by in zip(features, factors, strict=True)]


def _is_rising(step: preprocessing.FunctionTransformer) -> bool:
    settings = step.kw_args or {}
    constants = all(value is None or isinstance(value, Number) for value in settings.values())
    known = any(step.func is function for function in _RISING)
    return known and constants and set(settings) <= _RISING_SETTINGS


def _curve(step: Any, features: list[Feature], path: Path) -> list[Feature]:
    tap = Tap(step, (*path, step.transform))
    found = []
    for at, feature in enumerate(features):
        made = feature.through(step, Shape.RISING)
        if made.shape == Shape.RISING:
            made = replace(made, curves=(*made.curves, (tap, at)))
        found.append(made)
    return found


def _bin(step: Any, features: list[Feature], path: Path) -> list[Feature]:
    numbering = step
    counts = [2] * len(features)
    widths = [1] * len(features)
    if isinstance(step, preprocessing.KBinsDiscretizer):
        numbering = copy.copy(step)
        numbering.encode = "ordinal"
        numbering._sklearn_output_config = {"transform": "default"}
        counts = step.n_bins_.tolist()
        widths = widths if step.encode == "ordinal" else counts
    tap = Tap(step, (*path, numbering.transform))
    found = []
    for at, feature in enumerate(features):
        made = feature.through(step, Shape.BINNED)
        if feature.shape <= Shape.RISING:
            made = replace(made, bins=(Bins(tap, at, counts[at]),))
        found += [made] * widths[at]
    return found


def _encode_by_name(step: Any, features: list[Feature], path: Path) -> list[Feature] | None:
    """An encoder of category_encoders changes its `cols`, and passes the other columns on."""
    inputs = getattr(step, "feature_names_in_", None)
    outputs = getattr(step, "feature_names_out_", None)
    if inputs is None or outputs is None or not getattr(step, "cols", None):
        return None
    by_name = dict(zip(map(str, inputs), features, strict=False))
    encoded = set(map(str, step.cols))
    if not len(by_name) == len(inputs) == len(features) or not encoded <= set(by_name):
        return None
    tap = Tap(step, (*path, step.transform))
    found = []
    for name in map(str, outputs):
        if name in by_name and name not in encoded:
            found.append(by_name[name])
            continue
        # A lookup keeps its column's name. Any other output may come from all the columns.
        read = [name] if name in encoded else sorted(encoded)
        mixed = _mixed(step, [by_name[each] for each in read])
        found.append(replace(mixed, unknown=(*mixed.unknown, tap)))
    return found
