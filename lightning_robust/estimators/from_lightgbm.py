"""LightGBM's classifier, its regressor and its native Booster, read from their text format."""

from typing import Any

import numpy as np
from sklearn.base import is_regressor

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.conversion import (
    Conversion,
    Link,
    boosted_classes,
    set_bits,
    with_codes,
)
from lightning_robust.estimators.fitted import Fitted
from lightning_robust.trees.ensemble import Ensemble, Nodes

_OBJECTIVES = ("binary", "cross_entropy", "multiclass", "multiclassova")
_REGRESSING: dict[str, Link] = {
    "regression": "identity",
    "regression_l1": "identity",
    "huber": "identity",
    "fair": "identity",
    "quantile": "identity",
    "mape": "identity",
    "poisson": "exp",
    "gamma": "exp",
    "tweedie": "exp",
    "cross_entropy": "sigmoid",
}
_ZERO = float(np.float32(1e-35))  # LightGBM reads anything this small as 0
_LINK_ERROR = 1e-9
# The bits of a split's decision_type, and the values of the two bits above them.
_CATEGORICAL = 1
_DEFAULT_LEFT = 2
_NEVER_MISSING = 0
_ZERO_MISSING = 1


class FittedLightGBMBooster(Fitted):
    """A Booster's labels are class indices."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        objective = _objective(_fields(model.model_to_string(num_iteration=1).split("Tree=")[0]))
        if objective == "custom":
            raise TypeError(
                "this Booster's objective is custom, so we cannot tell what its scores mean. Wrap "
                "it in a class whose predict returns what you act on."
            )
        self.names = model.feature_name()
        self.is_regressor = objective not in _OBJECTIVES
        if not self.is_regressor:
            self.classes = np.arange(max(2, model.num_model_per_iteration()))

    @property
    def gives_probabilities(self) -> bool:
        return not self.is_regressor

    def probabilities(self, table: Any) -> np.ndarray:
        output = self.call("predict", table)
        return output if output.ndim == 2 else np.column_stack([1 - output, output])

    def _labels(self, table: Any) -> np.ndarray:
        output = self.model.predict(table)
        if self.is_regressor:
            return output
        return output.argmax(axis=1) if output.ndim == 2 else (output > 0.5).astype(np.int64)


def convert_lightgbm(model: Any) -> Conversion:
    booster = getattr(model, "booster_", model)
    # By default this ends at the best iteration, as `predict` does.
    text = booster.model_to_string().split("\nend of trees")[0]
    header, *trees = map(_fields, text.split("\nTree="))
    objective = _objective(header)
    regresses = objective not in _OBJECTIVES if booster is model else is_regressor(model)
    known = _REGRESSING if regresses else _OBJECTIVES
    if objective not in known:
        raise NoProofError(
            f"we cannot yet read the objective {objective}. Fit with one of {', '.join(known)}."
        )
    if booster.params.get("pred_early_stop"):
        raise NoProofError(
            "we add up all trees, and so cannot follow pred_early_stop. Turn it off."
        )
    if not trees or any(tree.get("is_linear", "0") != "0" for tree in trees):
        raise NoProofError(
            "we can only read trees with constant leaves, so fit without linear_tree."
        )

    outputs = int(header["num_tree_per_iteration"])
    classes = boosted_classes(len(trees), outputs)
    base = np.zeros(max(2, outputs))
    options = dict(word.partition(":")[::2] for word in header["objective"].split())
    link: Link = "sigmoid" if objective == "multiclassova" else "softmax"
    if regresses:
        classes = np.zeros_like(classes)
        base = base[1:]
        link = "signed square" if "sqrt" in options else _REGRESSING[objective]
    # A random forest's link takes the mean of its trees, though its raw scores are their sum.
    rounds = len(trees) // outputs if "average_output" in header else 1
    # Separate sigmoids lose more as they near 1.
    link_error = 1e-3 if objective == "multiclassova" else _LINK_ERROR
    ensemble = Ensemble.of([_nodes(tree) for tree in trees], base, classes, link_error=link_error)
    kinds, features = (
        np.concatenate([_array(tree, name) for tree in trees])
        for name in ("decision_type", "split_feature")
    )
    zero_missing = ((kinds >> 2 & 3) == _ZERO_MISSING) & (kinds & _CATEGORICAL == 0)
    if zero_missing.any():
        ensemble = ensemble.with_missing(-_ZERO, _ZERO, features[zero_missing])
    return Conversion(
        ensemble=ensemble,
        scores=lambda x: model.predict(x, raw_score=True),
        link=link,
        link_scale=float(options.get("sigmoid", 1)) / rounds,
        read=lambda x: with_codes(x, lambda: booster.pandas_categorical),
        rounds_integers=True,
    )


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.splitlines())


def _objective(header: dict[str, str]) -> str:
    return header.get("objective", "custom").split()[0]


def _array(tree: dict[str, str], name: str, kind: type = np.int64) -> np.ndarray:
    return np.array(tree.get(name, "").split(), dtype=kind)


def _nodes(tree: dict[str, str]) -> Nodes:
    """The splits come first, and then the leaves, which LightGBM numbers -1, -2 and so on."""
    kinds = _array(tree, "decision_type")
    written = _array(tree, "threshold", np.float64)
    values = _array(tree, "leaf_value", np.float64)
    left, right = (_array(tree, f"{side}_child") for side in ("left", "right"))
    left, right = (np.where(child < 0, len(kinds) + ~child, child) for child in (left, right))
    near_zero = np.where(written < 0, np.nextafter(-_ZERO, -1), _ZERO)
    threshold = np.where(np.abs(written) <= _ZERO, near_zero, written)
    as_zero = (kinds >> 2 & 3) == _NEVER_MISSING
    missing_left = np.where(as_zero, written >= 0, kinds & _DEFAULT_LEFT > 0)
    categorical = kinds & _CATEGORICAL > 0
    starts = _array(tree, "cat_boundaries")
    words = _array(tree, "cat_threshold")
    return Nodes(
        left=np.append(left, np.full(len(values), -1)),
        right=np.append(right, np.full(len(values), -1)),
        feature=np.append(_array(tree, "split_feature"), np.zeros(len(values), np.int64)),
        threshold=np.append(threshold, np.zeros(len(values))),
        missing_left=np.append(missing_left & ~categorical, np.zeros(len(values), bool)),
        scores=np.append(np.zeros(len(kinds)), values)[:, None],
        categories={
            int(node): set_bits(words[starts[int(written[node])] : starts[int(written[node]) + 1]])
            for node in np.flatnonzero(categorical)
        },
    )
