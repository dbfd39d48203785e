"""XGBoost's classifier, its regressor and its native Booster."""

import json
import re
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.conversion import Conversion, Link, with_codes
from lightning_robust.estimators.fitted import Fitted
from lightning_robust.threat.columns import is_frame, is_other_frame
from lightning_robust.trees.ensemble import Ensemble, Nodes, through_float32

_ANY_CLASSIFYING = ("binary:", "multi:")
_CLASSIFYING = ("binary:logistic", "multi:softprob", "multi:softmax")
_REGRESSING: dict[str, Link] = {
    "reg:squarederror": "identity",
    "reg:squaredlogerror": "identity",
    "reg:pseudohubererror": "identity",
    "reg:absoluteerror": "identity",
    "reg:quantileerror": "identity",
    "reg:logistic": "sigmoid",
    "count:poisson": "exp",
    "reg:gamma": "exp",
    "reg:tweedie": "exp",
}
# Statistics of the fit. They are most of a model's text, and slow to parse.
_UNREAD = re.compile(rb'"(?:base_weights|loss_changes|parents|sum_hessian)":\[[^]]*],')
_LINK_ERROR = 1e-6  # float32 probabilities cannot tell closer scores apart
_LEAST_BASE = np.float32(1e-6)


class FittedXGBooster(Fitted):
    """A Booster's labels are class indices. Like its own `predict`, it uses every tree."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        learner = json.loads(model.save_config())["learner"]
        self._objective = learner["objective"]["name"]
        self.names = model.feature_names
        self.is_regressor = not self._objective.startswith(_ANY_CLASSIFYING)
        if not self.is_regressor:
            self.classes = np.arange(max(2, int(learner["learner_model_param"]["num_class"])))

    @property
    def gives_probabilities(self) -> bool:
        return self._objective == "binary:logistic"

    def probabilities(self, table: Any) -> np.ndarray:
        second = _booster_output(self.model, table, margin=False)
        return np.column_stack([1 - second, second])

    def _labels(self, table: Any) -> np.ndarray:
        output = _booster_output(self.model, table, margin=False)
        if self.is_regressor:
            return output
        if self._objective.startswith("multi:"):
            return output.argmax(axis=1) if output.ndim == 2 else output.astype(np.int64)
        return (output > (0 if self._objective == "binary:logitraw" else 0.5)).astype(np.int64)


def convert_xgboost(model: Any) -> Conversion:
    native = not hasattr(model, "get_booster")
    booster = model if native else model.get_booster()
    if not native and booster.attr("best_iteration") is not None and model.booster != "gblinear":
        booster = booster[: booster.best_iteration + 1]
    saved = json.loads(_UNREAD.sub(b"", booster.save_raw("json")))
    learner = saved["learner"]
    release = tuple(saved["version"])  # The installed one, whichever fitted the model.
    objective = learner["objective"]["name"]
    regresses = not objective.startswith(_ANY_CLASSIFYING) if native else is_regressor(model)
    known = _REGRESSING if regresses else _CLASSIFYING
    if objective not in known:
        raise NoProofError(
            f"we cannot yet read the objective {objective}. Fit with one of {', '.join(known)}."
        )
    link = _REGRESSING[objective] if regresses else "softmax"
    ensemble = _ensemble(learner, link, release)
    if objective == "reg:quantileerror" and len(ensemble.base) > 1 and release >= (3, 4):
        raise NoProofError(
            "it sorts its quantiles where they cross, which we cannot yet follow. Fit one model "
            "for each quantile_alpha."
        )
    coded = np.unique(ensemble.nodes.feature[list(ensemble.nodes.categories)])
    marker = np.array(np.nan if native or model.missing is None else model.missing, np.float32)
    if not np.isnan(marker):
        # Every float64 that rounds to the marker is missing.
        first = np.nextafter(float(through_float32(marker, strict=True)), np.inf)
        last = float(through_float32(marker))
        ensemble = ensemble.with_missing(first, last, np.arange(booster.num_features()))

    def scores(x: Any) -> np.ndarray:
        return _booster_output(model, x, True) if native else model.predict(x, output_margin=True)

    def read(x: Any) -> np.ndarray:
        numbers = with_codes(x, lambda: _categories(model if native else model.get_booster()))
        codes = numbers[:, coded]
        # It looks for the marker among a frame's own codes, before it changes them to the fit's.
        if marker >= 0 and len(coded):
            given = with_codes(x, lambda: None)[:, coded]
            if ((given == marker) != (codes == marker)).any():
                raise NoProofError(
                    f"its missing={marker:g} stands for another category in these rows than in its "
                    "fit. Give the columns the categories that they had then, in the same order."
                )
        # It rounds a code to float32 first, and has no category below 0.
        if ((codes % 1 > 0) & ((codes < 0) | (codes.astype(np.float32) % 1 == 0))).any():
            raise NoProofError("it gets fractions as categories. Give it whole numbers there.")
        return numbers

    return Conversion(
        ensemble=ensemble, scores=scores, link=link, read=read, sparse_is_missing=True
    )


def _ensemble(learner: dict[str, Any], link: Link, release: tuple[int, ...]) -> Ensemble:
    booster = learner["gradient_booster"]
    if booster["name"] not in ("gbtree", "dart"):
        raise NoProofError(f"we cannot yet read booster={booster['name']!r}. Fit trees instead.")
    forest = booster.get("gbtree", booster)["model"]
    if not forest["trees"] or int(forest["trees"][0]["tree_param"]["size_leaf_vector"]) > 1:
        raise NoProofError(
            "we can only read trees with one score in each leaf. Fit without multi_strategy."
        )
    # DART's dropout ends with the fit, and leaves each tree a weight.
    dropped = booster.get("weight_drop") or forest.get("weight_drop")
    weights = np.array(dropped or [1] * len(forest["trees"]), np.float32)
    trees = [_nodes(tree, weight) for tree, weight in zip(forest["trees"], weights, strict=True)]

    settings = learner["learner_model_param"]
    is_binary = learner["objective"]["name"] == "binary:logistic"
    classes = np.array(forest["tree_info"]) + is_binary
    base = np.array(json.loads(settings["base_score"]), np.float32).reshape(-1)
    if is_binary or link == "sigmoid":
        if release >= (3, 2):
            base = base.clip(_LEAST_BASE, 1 - _LEAST_BASE)
        base = -np.log(1 / base - 1)
    elif link == "exp":
        base = np.log(base)
    outputs = max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    base = np.append(0, base) if is_binary else np.broadcast_to(base, outputs)
    error = 0.0 if link == "identity" else _LINK_ERROR
    if dropped:
        # It adds the base to each tree's score, takes it off again, and then multiplies.
        leaves = sum(np.abs(tree.scores[tree.left < 0]).max() for tree in trees)
        error += 4 * (weights.sum() * np.abs(base).max() + leaves) * np.finfo(np.float32).eps
    return Ensemble.of(trees, base, classes, np.float32, float(error)).in_float32(strict=True)


def _booster_output(booster: Any, table: Any, margin: bool) -> np.ndarray:
    import xgboost

    matrix = xgboost.DMatrix(table, enable_categorical=True)
    named = is_frame(table) or is_other_frame(table)
    return booster.predict(matrix, output_margin=margin, validate_features=named)


def _categories(booster: Any) -> list[list[Any]] | None:
    """From version 3.1, XGBoost codes a DataFrame's categories as they were in training."""
    if not hasattr(booster, "get_categories"):
        return None
    stored = booster.get_categories(export_to_arrow=True)
    columns = [] if stored.empty() else stored.to_arrow()
    return [values.to_pylist() for _, values in columns if values is not None]


def _nodes(tree: dict[str, Any], weight: float) -> Nodes:
    left = np.array(tree["left_children"])
    right = np.array(tree["right_children"])
    values = np.array(tree["split_conditions"], np.float32)
    missing_left = np.array(tree["default_left"], bool)
    spans = zip(tree["categories_segments"], tree["categories_sizes"], strict=True)
    categories = {
        node: np.array(tree["categories"][start : start + size], np.int64)
        for node, (start, size) in zip(tree["categories_nodes"], spans, strict=True)
        if left[node] >= 0
    }
    # XGBoost lists the categories that go right.
    if swapped := list(categories):
        left[swapped], right[swapped] = right[swapped], left[swapped]
        missing_left[swapped] = ~missing_left[swapped]
    return Nodes(
        left=left,
        right=right,
        feature=np.array(tree["split_indices"]),
        threshold=values,
        missing_left=missing_left,
        scores=values[:, None] * np.float64(weight),
        categories=categories,
    )
