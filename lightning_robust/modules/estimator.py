"""A scikit-learn, XGBoost or LightGBM classifier as a LightningModule."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.content import content_fingerprint
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.data.seen import remember_fit, restore_history, stored_history
from lightning_robust.modules.lazy_learner import LazyLearner
from lightning_robust.neighbors import pruning as adversarial
from lightning_robust.results.pruning import Pruning
from lightning_robust.search.model import RobustModel
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.threat.columns import as_table, row_count, take_rows
from lightning_robust.tracking.artifacts import log_model, writes_to_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.privacy import estimator_holds_rows
from lightning_robust.tracking.status import best_effort


class EstimatorModule(LazyLearner):
    """Brings pruning, the Trainer, `AttackCallback` and MLflow to an estimator or a pipeline.

    A checkpoint holds the fitted estimator in the skops format, with whatever rows that keeps, as
    k-NN and SVC do. It also holds a hash of each training row, so that certificates refuse them.

    Args:
        estimator: It is copied. One that is already fitted can be used at once, and `fit` starts
            afresh from its settings. A checkpoint brings its own.
        prune: Fit on the largest subset of the rows that is separated under this threat.
        trusted: Your own classes and functions that a checkpoint may hold, by their full names.
            Pass them to `load_from_checkpoint`: a file cannot name them itself.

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
        self.estimator = copy.deepcopy(estimator)
        self._prune = prune
        self._trusted = tuple(trusted)
        self.pruning: Pruning | None = None
        self._example: Any = None
        self._fingerprint: str | None = None
        self._log_hyperparams = False  # logged after the fit, with the estimator's own
        self.hparams["prune"] = None if prune is None else threat_to_dict(prune)

    @property
    def holds_rows(self) -> bool:  # type: ignore[override]
        """Whether the estimator may keep training rows, so that its checkpoint is private."""
        return estimator_holds_rows(self.estimator)

    def _for_sharing(self) -> Self:
        # With the rows' hashes, a reader could tell whether a known person's row was among them.
        twin = copy.copy(self)
        restore_history(twin, None)
        return twin

    def fit(self, x: Any, y: Any) -> Self:
        """Fit without a Trainer, replacing any earlier fit, and return the model.

        Args:
            x: A frame, a sparse matrix, or (n, ...) inputs, which are flattened.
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
        labels = own_labels(y, row_count(table))
        classes = np.unique(labels, return_inverse=True)[1]
        pruning = None
        kept = table
        if self._prune is not None:
            pruning = adversarial.prune(as_table(table), classes, self._prune)
            kept = take_rows(table, pruning.keep)
            labels = take_rows(labels, pruning.keep)
        estimator = clone(self.estimator, safe=False)  # a failed fit leaves the last one whole
        estimator.fit(kept, labels)
        remember_fit(self, table)
        self.estimator = estimator
        self.pruning = pruning
        self._example = copy.deepcopy(take_rows(kept, slice(2)))
        self._fingerprint = _fingerprint(table, classes)
        return self

    def forward(self, x: Any) -> Tensor:
        """The estimator's class probabilities (N, C), in the order of its `classes_`."""
        from lightning_robust.estimators.fitted import Fitted
        from lightning_robust.estimators.model import flattened

        return _like(Fitted(self._fitted()).call("predict_proba", flattened(x)), x)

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
        state["seen"] = stored_history(self)
        if self.pruning is not None:
            state["pruning"] = vars(self.pruning) | {"threat": threat_to_dict(self.pruning.threat)}
        return state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        from lightning_robust.estimators.storage import load_estimator

        self.estimator = load_estimator(state["estimator"].cpu().numpy().tobytes(), self._trusted)
        self.pruning = self._example = self._fingerprint = None
        restore_history(self, state.get("seen"))
        saved = state.get("pruning")
        if saved:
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

    def _count(self, loader: int, batch: Any) -> None:
        from lightning_robust.estimators.native import as_fitted

        if not as_fitted(self._fitted()).is_regressor:  # A regressor has no accuracy.
            super()._count(loader, batch)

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


def _fingerprint(table: Any, classes: np.ndarray) -> str:
    """An array gets the name that it has in every other module's runs."""
    if isinstance(table, np.ndarray) and table.dtype.kind != "O":
        return fingerprint(table, classes)
    return content_fingerprint((table, classes))


def _like(result: np.ndarray, x: Any) -> Tensor:
    return torch.tensor(result).to(x.device if isinstance(x, Tensor) else "cpu")
