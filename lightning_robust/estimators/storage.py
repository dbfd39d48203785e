"""Estimators as bytes, in the skops format, which runs no code when it is read."""

import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import skops.io

_HELD_BY_ESTIMATORS = {
    "collections": ["OrderedDict", "defaultdict"],
    "functools": ["partial"],
    "lightgbm.basic": ["Booster"],
    "lightgbm.sklearn": ["LGBMClassifier"],
    "numpy": ["dtype"],
    "sklearn.calibration": ["_CalibratedClassifier", "_SigmoidCalibration"],
    "sklearn.compose._column_transformer": ["make_column_selector", "_RemainderColsList"],
    "sklearn.ensemble._hist_gradient_boosting.predictor": ["TreePredictor"],
    "sklearn.feature_selection._univariate_selection": ["chi2", "f_classif"],
    "sklearn.metrics._dist_metrics": [
        f"{name}Distance64" for name in ("Chebyshev", "Euclidean", "Manhattan", "Minkowski")
    ],
    "sklearn.metrics._scorer": ["_PassthroughScorer", "_Scorer"],
    "sklearn.metrics._classification": ["accuracy_score", "balanced_accuracy_score", "f1_score"],
    "sklearn.metrics._ranking": ["roc_auc_score"],
    "sklearn.model_selection._split": ["KFold", "StratifiedKFold"],
    "sklearn.neighbors._ball_tree": ["BallTree"],
    "sklearn.neighbors._kd_tree": ["KDTree"],
    "sklearn.neural_network._stochastic_optimizers": ["AdamOptimizer", "SGDOptimizer"],
    "sklearn.tree._tree": ["Tree"],
    "sklearn.utils.validation": ["check_array"],
    "xgboost.core": ["Booster"],
    "xgboost.sklearn": ["XGBClassifier", "XGBRFClassifier"],
}
# Beyond what skops trusts itself.
TRUSTED_TYPES = tuple(f"{at}.{name}" for at, names in _HELD_BY_ESTIMATORS.items() for name in names)


def dump_estimator(estimator: Any) -> bytes:
    return skops.io.dumps(estimator, compression=zipfile.ZIP_DEFLATED, compresslevel=1)


def load_estimator(data: bytes, trusted: Sequence[str] = ()) -> Any:
    """Refuses every type but those that ordinary estimators hold, and those `trusted`."""
    found = skops.io.get_untrusted_types(data=data)
    if unknown := sorted({*found} - {*TRUSTED_TYPES, *trusted}):
        raise ValueError(
            f"the stored estimator holds {', '.join(unknown)}, and loading a type can run its "
            f"code. If you trust the file, pass trusted={unknown}."
        )
    estimator = skops.io.loads(data, trusted=found)
    _check_trees(estimator, 0, set())
    return estimator


def _check_trees(part: Any, features: int, seen: set[int]) -> None:
    """scikit-learn follows a tree's indices unchecked, so a damaged one would crash Python."""
    if id(part) in seen:
        return
    seen.add(id(part))
    fields = getattr(part, "__dict__", {})
    features = fields.get("n_features_in_", features)
    if type(part).__name__ == "Tree":
        leaves = part.children_left == -1
        _check_nodes(leaves, part.children_left, part.children_right, part.feature, features)
    elif type(part).__name__ == "TreePredictor":
        columns = (part.nodes[name] for name in ("is_leaf", "left", "right", "feature_idx"))
        _check_nodes(*columns, features=features)  # type: ignore[misc]
    elif isinstance(part, np.ndarray):
        fields = dict(enumerate(part.flat)) if part.dtype.hasobject else {}
    elif isinstance(part, list | tuple | dict):
        fields = part if isinstance(part, dict) else dict(enumerate(part))
    for held in fields.values():
        _check_trees(held, features, seen)


def _check_nodes(
    leaves: np.ndarray, left: np.ndarray, right: np.ndarray, tested: np.ndarray, features: int
) -> None:
    splits = np.flatnonzero(leaves == 0)
    children, tested = np.stack([left, right])[:, splits], tested[splits]
    whole = (splits < children) & (children < len(leaves)) & (tested >= 0) & (tested < features)
    if not len(leaves) or not whole.all():
        raise ValueError("the stored estimator is damaged: a tree points outside itself.")
