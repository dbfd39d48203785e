"""A user's fitted model, asked in its own way."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from lightning_robust.threat.columns import as_table, is_frame, is_other_frame, row_count

_WRAPPERS = {
    "GridSearchCV": "best_estimator_",
    "RandomizedSearchCV": "best_estimator_",
    "HalvingGridSearchCV": "best_estimator_",
    "HalvingRandomSearchCV": "best_estimator_",
}
_PREDICTING = ("predict", "predict_proba", "decision_function", "transform", "kneighbors")


class Fitted:
    """A classifier or a regressor with `predict`.

    Attributes:
        steps: The transformers of a pipeline, in order.
        final: The model behind them.
        names: The columns that it was fitted on, or None.
        classes: Its labels, or None if it does not say.
        is_regressor: Whether it answers with numbers, and not with labels.
        behind_module: Whether an `EstimatorModule` calls it, which turns tensors into arrays.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.behind_module = False
        self.steps, self.final = unwrap(model)
        self.is_regressor = False
        if isinstance(self.final, BaseEstimator):
            self.is_regressor = is_regressor(self.final)
            # A threshold around a fitted model works without a fit of its own.
            is_own = library_of(self.final) in ("sklearn", "xgboost", "lightgbm")
            if is_own and not (hasattr(self.final, "threshold") and hasattr(model, "classes_")):
                check_is_fitted(self.final)
        names = getattr(model, "feature_names_in_", None)
        classes = getattr(model, "classes_", None)
        if library_of(self.final) == "catboost":
            if not self.final.is_fitted():
                raise ValueError(f"this {self.title} is not fitted yet. Call its fit first.")
            self.is_regressor = not len(self.final.classes_)
            classes = None if self.is_regressor else classes
        self.names = None if names is None else list(names)
        if isinstance(classes, list) and classes and np.ndim(classes[0]):
            raise ValueError(f"{self.title} predicts several labels for a row. Fit one model each.")
        self.classes = None if classes is None else np.asarray(classes)

    @property
    def title(self) -> str:
        return type(self.final).__name__

    @property
    def gives_probabilities(self) -> bool:
        return hasattr(self.model, "predict_proba")

    def predict(self, table: Any) -> np.ndarray:
        """The model's own labels (N,), or a regressor's outputs (N,) or (N, K)."""
        self.require_own_order(table)
        with _by_position():
            labels = np.asarray(self._labels(table))
        count = row_count(table)
        if self.is_regressor and labels.ndim == 2 and labels.shape[1] > 1:
            return labels
        if labels.shape not in ((count,), (count, 1)):
            raise self.no_labels(f"shape {labels.shape} for {count} rows")
        return labels.reshape(count)

    def scores(self, table: Any) -> np.ndarray | None:
        """(N, C): numbers that rise as a class gets likelier, if the model gives any.

        A regressor's scores are its outputs.
        """
        if self.is_regressor:
            outputs = self.predict(table).astype(np.float64)
            return outputs.reshape(len(outputs), -1)
        for name in ("decision_function", "predict_proba") if self.classes is not None else ():
            if hasattr(self.model, name):
                scores = per_class(self.call(name, table))
                if scores.shape[1] == len(np.asarray(self.classes)):
                    return scores
        return None

    def probabilities(self, table: Any) -> np.ndarray:
        """(N, C), in the model's own precision."""
        return np.asarray(self.call("predict_proba", table))

    def call(self, method: str, table: Any) -> Any:
        """The output of one of the whole model's methods."""
        self.require_own_order(table)
        with _by_position():
            return getattr(self.model, method)(table)

    def transform(self, table: Any) -> Any:
        """What the final classifier receives."""
        with _by_position():
            for step in self.steps:
                table = step.transform(table)
        return table

    def through_steps(self, final: Callable[[Any], Any], table: Any) -> Any:
        """An output of the final classifier that its pipeline or wrapper may not pass on."""
        with _by_position():
            return final(self.transform(table))

    def takes_tensor(self, x: Any) -> bool:
        """Whether x must stay a tensor: scalers read one as float64, but an array as it is."""
        if self.behind_module or not self.steps or not torch.is_tensor(x) or x.ndim != 2:
            return False
        try:
            self.transform(x[:1].detach().cpu())
        except (TypeError, ValueError, AttributeError):
            return False  # Then its user, too, has to pass arrays.
        return True

    def class_indices(self, labels: np.ndarray) -> np.ndarray:
        """(N,): each label's place among the classes, or -1."""
        known = [] if self.classes is None else self.classes.tolist()
        place = {label: at for at, label in enumerate(known)}
        codes, distinct = pd.factorize(labels, use_na_sentinel=False)
        return np.array([place.get(label, -1) for label in distinct.tolist()], np.int64)[codes]

    def require_classifier(self) -> None:
        if self.is_regressor:
            raise ValueError(
                f"{self.title} is a regressor, but only a classifier has labels. Call verify with "
                "OutputRange(low, high) in their place."
            )

    def no_labels(self, returned: str) -> ValueError:
        """The error for a `predict` that returned something else than labels."""
        custom = callable(getattr(self.final, "objective", None))
        return ValueError(
            f"{self.title}.predict must return one of its labels for each row, but returned "
            f"{returned}. {'With a custom objective it gives raw scores. ' if custom else ''}"
            "Wrap it in a class whose predict turns that into the labels that you act on."
        )

    def _labels(self, table: Any) -> Any:
        return self.model.predict(table)

    def require_own_order(self, table: Any) -> None:
        """LightGBM reads a frame by position, whatever its names. It stores a space as _."""
        if self.steps or not hasattr(table, "columns") or library_of(self.final) != "lightgbm":
            return
        own = {str(name).replace(" ", "_"): at for at, name in enumerate(self.names or ())}
        for at, name in enumerate(table.columns):
            trained = own.get(str(name).replace(" ", "_"), at)
            if trained != at:
                raise ValueError(
                    f"column {name!r} stands at position {at}, but {self.title} was fitted with "
                    f"it at {trained}, and reads columns by position. Pass them in the order of "
                    f"its fit: {', '.join(list(own)[:30])}."
                )


class Member(Fitted):
    """A model inside a wrapper, with all the steps that lead to it from the user's table."""

    def __init__(self, steps: list[Any], final: Any) -> None:
        super().__init__(final)
        self.steps = steps
        if steps:
            names = getattr(steps[0], "feature_names_in_", None)
            self.names = None if names is None else list(names)

    def call(self, method: str, table: Any) -> Any:
        return self.through_steps(getattr(self.final, method), table)

    def _labels(self, table: Any) -> Any:
        return self.call("predict", table)


def per_class(scores: Any) -> np.ndarray:
    """(N, C). A single score is the lead of class 1."""
    scores = np.asarray(scores, dtype=np.float64).reshape(len(scores), -1)
    return np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores


def dense(table: Any) -> np.ndarray:
    """A table of numbers as float64."""
    if is_frame(table) or is_other_frame(table):
        return as_table(table).to_numpy(np.float64, na_value=np.nan)
    return np.asarray(table.toarray() if issparse(table) else table, dtype=np.float64)


def library_of(model: Any) -> str | None:
    """The package whose code makes the predictions, or None if a user has replaced any of it."""
    if any(name in getattr(model, "__dict__", ()) for name in _PREDICTING):
        return None
    unseen = set(_PREDICTING)
    packages = set()
    for kind in type(model).__mro__:
        if own := unseen.intersection(kind.__dict__):
            packages.add(kind.__module__.partition(".")[0])
            unseen -= own
    return packages.pop() if len(packages) == 1 else None


def final_step(model: Any) -> Any:
    """The model inside pipelines and searches, also before they are fitted."""
    final = unwrap(model)[1]
    return final_step(final.estimator) if type(final).__name__ in _WRAPPERS else final


def unwrap(model: Any) -> tuple[list[Any], Any]:
    """The transformers and the final model, through pipelines, searches and frozen models."""
    if type(model).__module__.startswith("sklearn.frozen"):
        return unwrap(model.estimator)  # It has no methods of its own, and passes every call on.
    if library_of(model) not in ("sklearn", "imblearn"):
        return [], model
    if isinstance(model, Pipeline):
        steps, final = unwrap(model.steps[-1][1])
        own = [step for _, step in model.steps[:-1] if _acts_at_prediction(step)]
        return own + steps, final
    inner = getattr(model, _WRAPPERS.get(type(model).__name__, ""), None)
    return ([], model) if inner is None else unwrap(inner)


def _acts_at_prediction(step: Any) -> bool:
    """A sampler of imbalanced-learn changes the training rows only."""
    return step not in (None, "passthrough") and not hasattr(step, "fit_resample")


@contextmanager
def _by_position() -> Iterator[None]:
    """An array for a model with column names is not worth a warning at each of many calls."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        warnings.filterwarnings("ignore", "X has feature names, but")
        warnings.filterwarnings("ignore", "Found unknown categories")
        yield
