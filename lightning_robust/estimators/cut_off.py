"""A model of two classes that is deployed with a cut-off on its probability."""

from typing import Any

import numpy as np

from lightning_robust.estimators.native import as_fitted


class CutOff:
    """Answers with the second class where its probability is at least `threshold`.

    Unlike scikit-learn's `FixedThresholdClassifier`, it also takes a native Booster.
    """

    def __init__(self, estimator: Any, threshold: float) -> None:
        self.estimator = estimator
        self.threshold = threshold
        fitted = as_fitted(estimator)
        self.classes_ = fitted.classes
        self._probabilities = fitted.probabilities
        if hasattr(estimator, "n_features_in_"):
            self.n_features_in_ = estimator.n_features_in_
        if fitted.names is not None:
            self.feature_names_in_ = fitted.names

    def predict_proba(self, x: Any) -> np.ndarray:
        return self._probabilities(x)

    def predict(self, x: Any) -> np.ndarray:
        reaches = self.predict_proba(x)[:, 1] >= self.threshold
        return np.asarray(self.classes_)[reaches.astype(np.int64)]


def with_threshold(model: Any, threshold: float) -> CutOff:
    """The model, answering with its second class from this probability on."""
    if not 0 < threshold < 1:
        raise ValueError(f"the threshold is a probability between 0 and 1, not {threshold}.")
    if not hasattr(model, "predict"):
        raise ValueError(
            f"a threshold needs a fitted classifier or Booster, not a {type(model).__name__}."
        )
    fitted = as_fitted(model)
    if fitted.classes is None or len(fitted.classes) != 2:
        count = "no" if fitted.classes is None else len(fitted.classes)
        raise ValueError(f"a threshold needs two classes, but this {fitted.title} names {count}.")
    if hasattr(fitted.final, "best_threshold_") or hasattr(fitted.final, "threshold"):
        raise ValueError(f"this {fitted.title} has a threshold of its own. Leave yours out.")
    if not fitted.gives_probabilities:
        raise ValueError(
            f"this {fitted.title} gives no probabilities. For a cut-off on its score, wrap it in "
            "scikit-learn's FixedThresholdClassifier."
        )
    return CutOff(model, float(threshold))
