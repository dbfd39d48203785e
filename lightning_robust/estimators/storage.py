"""Estimators as bytes, in the skops format, which runs no code when it is read."""

import copy
import zipfile
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import skops.io

_SELECTING = "imblearn.under_sampling._prototype_selection"
_HELD_BY_ESTIMATORS = {
    "catboost.core": ["CatBoostClassifier"],
    "collections": ["OrderedDict", "defaultdict"],
    "functools": ["partial"],
    "imblearn.combine._smote_enn": ["SMOTEENN"],
    "imblearn.combine._smote_tomek": ["SMOTETomek"],
    "imblearn.ensemble._bagging": ["BalancedBaggingClassifier"],
    "imblearn.ensemble._forest": ["BalancedRandomForestClassifier"],
    "imblearn.over_sampling._adasyn": ["ADASYN"],
    "imblearn.over_sampling._random_over_sampler": ["RandomOverSampler"],
    "imblearn.over_sampling._smote.base": ["SMOTE", "SMOTENC"],
    "imblearn.pipeline": ["Pipeline"],
    f"{_SELECTING}._edited_nearest_neighbours": ["EditedNearestNeighbours"],
    f"{_SELECTING}._random_under_sampler": ["RandomUnderSampler"],
    f"{_SELECTING}._tomek_links": ["TomekLinks"],
    "lightgbm.basic": ["Booster"],
    "lightgbm.sklearn": ["LGBMClassifier"],
    "lightning_robust.estimators.robust_boosting": ["RobustBoostingClassifier"],
    "numpy": ["dtype"],
    "sklearn.calibration": ["_CalibratedClassifier", "_SigmoidCalibration", "_TemperatureScaling"],
    "sklearn.compose._column_transformer": ["make_column_selector", "_RemainderColsList"],
    "sklearn.ensemble._hist_gradient_boosting.predictor": ["TreePredictor"],
    "sklearn.feature_selection._univariate_selection": ["chi2", "f_classif"],
    "sklearn.metrics._dist_metrics": [
        f"{name}Distance64" for name in ("Chebyshev", "Euclidean", "Manhattan", "Minkowski")
    ],
    "sklearn.metrics._scorer": ["_CurveScorer", "_PassthroughScorer", "_Scorer"],
    "sklearn.metrics._classification": ["accuracy_score", "balanced_accuracy_score", "f1_score"],
    "sklearn.metrics._ranking": ["roc_auc_score"],
    "sklearn.model_selection._split": ["KFold", "StratifiedKFold"],
    "sklearn.neighbors._ball_tree": ["BallTree"],
    "sklearn.neighbors._kd_tree": ["KDTree"],
    "sklearn.neural_network._stochastic_optimizers": ["AdamOptimizer", "SGDOptimizer"],
    "sklearn.tree._tree": ["Tree"],
    "sklearn.utils._bunch": ["Bunch"],
    "sklearn.utils._metadata_requests": ["MetadataRequest", "MethodMetadataRequest"],
    "sklearn.utils.validation": ["check_array"],
    "xgboost.core": ["Booster"],
    "xgboost.sklearn": ["XGBClassifier", "XGBRFClassifier"],
}
# Beyond what skops trusts itself.
TRUSTED_TYPES = tuple(f"{at}.{name}" for at, names in _HELD_BY_ESTIMATORS.items() for name in names)
# skops cannot store these, which `frame.select_dtypes(...).columns` and the like give.
_PANDAS_LISTS = pd.Index, pd.Series, pd.api.extensions.ExtensionArray
_STORED_NA = {"lightning_robust": "pandas.NA"}


def dump_estimator(estimator: Any) -> bytes:
    """Refuses an estimator that `load_estimator` could not read, even with `trusted`."""
    plain: dict[int, Any] = {}
    for part, _ in _parts(estimator, 0, set()):
        if part is pd.NA:
            plain[id(part)] = dict(_STORED_NA)
        elif isinstance(part, _PANDAS_LISTS):
            plain[id(part)] = [
                dict(_STORED_NA) if item is pd.NA else item for item in part.tolist()
            ]
    try:
        stored = _with_replaced(estimator, plain)
        data = skops.io.dumps(stored, compression=zipfile.ZIP_DEFLATED, compresslevel=1)
        found = skops.io.get_untrusted_types(data=data)
        if {*found} - {*TRUSTED_TYPES}:
            skops.io.loads(data, trusted=found)
    except Exception as error:  # What fails depends on the object that skops cannot handle.
        raise ValueError(
            f"this {type(estimator).__name__} holds something that the skops format cannot store "
            f"({type(error).__name__}: {error}). Give its settings as plain lists, numbers and "
            "text, and its functions by name, not as lambdas."
        ) from error
    return data


def load_estimator(data: bytes, trusted: Sequence[str] = ()) -> Any:
    """Refuses every type but those that ordinary estimators hold, and those `trusted`."""
    found = skops.io.get_untrusted_types(data=data)
    if unknown := sorted({*found} - {*TRUSTED_TYPES, *trusted}):
        raise ValueError(
            f"the stored estimator holds {', '.join(unknown)}, and loading a type can run its "
            f"code. If you trust the file, pass trusted={unknown}."
        )
    estimator = skops.io.loads(data, trusted=found)
    missing = {}
    for part, features in _parts(estimator, 0, set()):
        _check_tree(part, features)
        if isinstance(part, dict) and part.keys() == _STORED_NA.keys():
            missing[id(part)] = pd.NA
    return _with_replaced(estimator, missing)


def _with_replaced(estimator: Any, by_id: dict[int, Any]) -> Any:
    """A copy with other objects for some parts: `deepcopy` takes them for copies that it made."""
    return copy.deepcopy(estimator, dict(by_id)) if by_id else estimator


def _parts(part: Any, features: int, seen: set[int]) -> Iterator[tuple[Any, int]]:
    """Every object inside, with the number of features of the estimator that holds it."""
    if id(part) in seen:
        return
    seen.add(id(part))
    if isinstance(part, np.ndarray):
        held = list(part.flat) if part.dtype == object else []
    elif isinstance(part, list | tuple | dict):
        held = list(part.values() if isinstance(part, dict) else part)
    elif isinstance(part, (type, ModuleType, pd.DataFrame, *_PANDAS_LISTS)):
        held = []
    else:
        fields = getattr(part, "__dict__", {})
        features = fields.get("n_features_in_", features)
        held = list(fields.values())
    yield part, features
    for each in held:
        yield from _parts(each, features, seen)


def _check_tree(part: Any, features: int) -> None:
    """scikit-learn follows a tree's indices unchecked, so a damaged one would crash Python."""
    if type(part).__name__ == "Tree":
        leaves = part.children_left == -1
        _check_nodes(leaves, part.children_left, part.children_right, part.feature, features)
    elif type(part).__name__ == "TreePredictor":
        nodes = part.nodes
        _check_nodes(
            nodes["is_leaf"], nodes["left"], nodes["right"], nodes["feature_idx"], features
        )


def _check_nodes(
    leaves: np.ndarray, left: np.ndarray, right: np.ndarray, tested: np.ndarray, features: int
) -> None:
    splits = np.flatnonzero(leaves == 0)
    children = np.stack([left, right])[:, splits]
    tested = tested[splits]
    whole = (splits < children) & (children < len(leaves)) & (tested >= 0) & (tested < features)
    if not len(leaves) or not whole.all():
        raise ValueError("the stored estimator is damaged: a tree points outside itself.")
