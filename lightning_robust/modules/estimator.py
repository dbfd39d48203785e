"""A scikit-learn, XGBoost or LightGBM classifier as a LightningModule."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_robust.modules.lazy_learner import LazyLearner
from lightning_robust.neighbors import pruning as adversarial
from lightning_robust.results.pruning import Pruning
from lightning_robust.search.model import RobustModel
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.threat.columns import is_frame
from lightning_robust.tracking.artifacts import log_model, writes_to_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.status import best_effort


class EstimatorModule(LazyLearner):
    """Brings pruning, the Trainer, `AttackCallback` and MLflow to an estimator or a pipeline.

    Checkpoints hold the fitted estimator in the skops format, and no training data.

    Args:
        estimator: It is copied. One that is already fitted can be used at once, and `fit` starts
            afresh from its settings. A checkpoint brings its own.
        prune: Fit on the largest subset of the rows that is separated under this threat.
        trusted: Your own classes and functions that a checkpoint may hold, by their full names.
            Pass them to `load_from_checkpoint`.

    Attributes:
        estimator: The copy.
        pruning: What the last fit dropped, or None without `prune`.

    >>> from sklearn.tree import DecisionTreeClassifier
    >>> EstimatorModule(DecisionTreeClassifier()).fit([[0.0], [1.0]], [0, 1]).predict([[0.9]])
    tensor([1])
    """

    def __init__(
        self, estimator: Any = None, prune: Threat | None = None, *, trusted: Sequence[str] = ()
    ) -> None:
        super().__init__()
        prune = Threat(**prune) if isinstance(prune, Mapping) else prune
        if not isinstance(prune, Threat | None):
            raise TypeError(f"prune must be a Threat, such as Threat('linf', 0.1), not {prune!r}.")
        if isinstance(estimator, type) or not (estimator is None or hasattr(estimator, "predict")):
            raise TypeError(
                "estimator must be a classifier, such as RandomForestClassifier(), "
                f"not {estimator!r}."
            )
        self.estimator, self._prune, self._trusted = copy.deepcopy(estimator), prune, tuple(trusted)
        self.pruning: Pruning | None = None
        self._example: Any = None
        self._fingerprint: str | None = None
        self._log_hyperparams = False  # logged after the fit, with the estimator's own
        self.hparams["prune"] = None if prune is None else threat_to_dict(prune)

    def fit(self, x: Any, y: Any) -> Self:
        """Fit without a Trainer, replacing any earlier fit, and return the model.

        Args:
            x: A DataFrame, or (n, ...) inputs, which are flattened.
            y: (n,) labels of any kind that the estimator takes.
        """
        from sklearn.base import clone

        from lightning_robust.estimators.model import flattened, own_labels

        if not hasattr(self.estimator, "fit"):
            raise TypeError(
                f"a {type(self.estimator).__name__} has no fit(). Pass a classifier with "
                "scikit-learn's interface, such as RandomForestClassifier()."
            )
        table = flattened(x)
        labels = own_labels(y, len(table))
        classes, pruning = np.unique(labels, return_inverse=True)[1], None
        content = _fingerprint(table, labels)
        if self._prune is not None:
            pruning = adversarial.prune(table, classes, self._prune)
            table, labels = table[pruning.keep.numpy()], labels[pruning.keep.numpy()]
        estimator = clone(self.estimator, safe=False)  # a failed fit leaves the last one whole
        estimator.fit(table, labels)
        self.estimator, self.pruning = estimator, pruning
        self._example, self._fingerprint = table[:2].copy(), content
        return self

    def forward(self, x: Any) -> Tensor:
        """The estimator's class probabilities (N, C), in the order of its `classes_`."""
        from lightning_robust.estimators.model import flattened

        return _like(self._fitted().predict_proba(flattened(x)), x)

    def predict(self, x: Any) -> Any:
        """The estimator's own labels (N,): a tensor if they are numbers, and else an array."""
        labels = self.as_robust_model().predict(x)
        return _like(labels, x) if labels.dtype.kind in "biuf" else labels

    def as_robust_model(self) -> RobustModel:
        from lightning_robust.estimators.choose import RefittedModel

        return RefittedModel(self._fitted, self.estimator)

    def get_extra_state(self) -> dict[str, Any]:
        from lightning_robust.estimators.storage import dump_estimator

        stored = np.frombuffer(dump_estimator(self.estimator), np.uint8)
        state: dict[str, Any] = {"estimator": torch.from_numpy(stored.copy())}
        if (pruning := self.pruning) is not None:
            state["pruning"] = vars(pruning) | {"threat": threat_to_dict(pruning.threat)}
        return state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        from lightning_robust.estimators.storage import load_estimator

        self.estimator = load_estimator(state["estimator"].cpu().numpy().tobytes(), self._trusted)
        self.pruning = self._example = self._fingerprint = None
        if saved := state.get("pruning"):
            restored = {"threat": Threat(**saved["threat"]), "keep": saved["keep"].cpu()}
            self.pruning = Pruning(**saved | restored)

    def on_train_end(self) -> None:
        super().on_train_end()
        for logger in self.loggers if self._example is not None else ():
            with best_effort("the fitted model's summary"):
                self.log_fit(logger)

    def log_fit(self, logger: Any) -> None:
        """Log the settings, the pruning and the model, as a Trainer does after its fit."""
        own = self.estimator.get_params() if hasattr(self.estimator, "get_params") else {}
        plain = {name: v for name, v in own.items() if isinstance(v, str | int | float | None)}
        kind = type(self.estimator).__name__
        logger.log_hyperparams({**self.hparams, "estimator": {"class": kind, **plain}})
        if self.pruning is not None:
            names = ("kept", "dropped", "exact", "ceiling")
            counts = {f"pruning/{name}": float(getattr(self.pruning, name)) for name in names}
            logger.log_metrics(counts, step=self.global_step)
        if writes_to_mlflow(logger):
            log_context(logger, model_kind=type(self).__name__, fingerprint=self._fingerprint)
            log_model(logger, self, example=self._example)

    def _fitted(self) -> Any:
        from sklearn.base import BaseEstimator
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        try:
            if self.estimator is None:
                raise NotFittedError
            if isinstance(self.estimator, BaseEstimator) and self._example is None:
                check_is_fitted(self.estimator)
        except NotFittedError:
            raise RuntimeError(
                "this EstimatorModule is not fitted yet. "
                "Call model.fit(x, y) or Trainer.fit(model, loader) first."
            ) from None
        return self.estimator


def _fingerprint(table: Any, labels: np.ndarray) -> str:
    import pandas as pd

    from lightning_robust.core.fingerprint import fingerprint

    if is_frame(table) or table.dtype.kind == "O":
        table = (
            pd.util.hash_pandas_object(pd.DataFrame(table), index=False).to_numpy().view(np.int32)
        )
    return fingerprint(table, np.unique(labels, return_inverse=True)[1])


def _like(result: np.ndarray, x: Any) -> Tensor:
    return torch.tensor(result).to(x.device if isinstance(x, Tensor) else "cpu")
