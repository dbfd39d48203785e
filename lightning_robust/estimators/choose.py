"""Which method measures which estimator."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from sklearn import ensemble
from sklearn.dummy import DummyClassifier
from sklearn.linear_model._base import LinearClassifierMixin, LinearModel
from sklearn.linear_model._glm import _GeneralizedLinearRegressor
from sklearn.linear_model._stochastic_gradient import BaseSGDRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVC, SVR, NuSVC, NuSVR
from sklearn.tree import DecisionTreeClassifier

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators import (
    from_lightgbm,
    from_sklearn,
    from_xgboost,
    linear,
    tree_search,
)
from lightning_robust.estimators.fitted import final_step, library_of
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.kept_rows import kept_rows
from lightning_robust.estimators.knn import search_neighbors
from lightning_robust.estimators.mlp import verify_perceptron
from lightning_robust.estimators.model import NO_METHOD, EstimatorModel, Method
from lightning_robust.estimators.native import as_fitted
from lightning_robust.estimators.robust_boosting import (
    RobustBoostingClassifier,
    convert_robust_boosting,
)
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel, Search, TrainingRows
from lightning_robust.threat import Threat

_LIBRARIES = {"xgboost": from_xgboost.convert_xgboost, "lightgbm": from_lightgbm.convert_lightgbm}
_TREES = {
    DecisionTreeClassifier: from_sklearn.convert_tree,
    ensemble.RandomForestClassifier: from_sklearn.convert_forest,
    ensemble.ExtraTreesClassifier: from_sklearn.convert_forest,
    ensemble.GradientBoostingClassifier: from_sklearn.convert_boosting,
    ensemble.HistGradientBoostingClassifier: from_sklearn.convert_histogram_boosting,
}


def adapt_estimator(model: Any) -> RobustModel:
    """A fitted classifier, pipeline or native Booster behind the common interface."""
    fitted = as_fitted(model)
    return EstimatorModel(fitted, _method(fitted.final))


class RefittedModel(RobustModel):
    """The estimator that a module holds now. A callback adapts a module before it is fitted."""

    gives_radii = True

    def __init__(self, estimator: Callable[[], Any], unfitted: Any) -> None:
        self._estimator = estimator
        self.subject = type(unfitted).__name__
        self.takes_verifier = isinstance(final_step(unfitted), MLPClassifier | MLPRegressor)

    def predict(self, x: Any) -> Any:
        return self._current().predict(x)

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        return self._current().verdicts(x, y, threat, search)

    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        return self._current().radii(x, y, threat, search)

    def proofs(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        return self._current().proofs(x, y, threat, search)

    def training_rows(self) -> list[TrainingRows]:
        return kept_rows(self._estimator())

    def _current(self) -> RobustModel:
        fitted = as_fitted(self._estimator())
        fitted.behind_module = True
        return EstimatorModel(fitted, _method(fitted.final))


def _method(model: Any) -> Method:
    library = library_of(model)
    if library in _LIBRARIES:
        return Method(tree_search.METHOD, partial(tree_search.search_trees, _LIBRARIES[library]))
    if library == "lightning_robust" and isinstance(model, RobustBoostingClassifier):
        search = partial(tree_search.search_trees, convert_robust_boosting)
        return Method(tree_search.METHOD, search)
    if library != "sklearn":
        return Method(NO_METHOD, _no_proof)
    for kind, convert in _TREES.items():
        if isinstance(model, kind):
            return Method(tree_search.METHOD, partial(tree_search.search_trees, convert))
    if _is_linear(model):
        return Method(linear.METHOD, linear.solve_linear)
    if isinstance(model, KNeighborsClassifier):
        return Method("geometry", search_neighbors)
    if isinstance(model, MLPClassifier | MLPRegressor):
        return Method("linear", verify_perceptron, takes_verifier=True)
    if isinstance(model, DummyClassifier):
        if model.strategy in ("stratified", "uniform"):
            raise ValueError(
                f"DummyClassifier(strategy={model.strategy!r}) guesses at random, so it has no "
                "label to measure. Use strategy='most_frequent'."
            )
        return Method("constant", _constant)
    return Method(NO_METHOD, _no_proof)


def _is_linear(model: Any) -> bool:
    if isinstance(model, SVC | NuSVC):
        return model.kernel == "linear" and len(model.classes_) == 2
    if isinstance(model, SVR | NuSVR):
        return model.kernel == "linear"
    regressors = LinearModel | BaseSGDRegressor | _GeneralizedLinearRegressor
    return isinstance(model, LinearClassifierMixin | regressors)


def _constant(job: Job) -> None:
    job.evidence.raise_lower(job.open_rows(), math.inf, "constant")


def _no_proof(job: Job) -> None:
    model = job.fitted.final
    if library_of(model) is None:
        raise NoProofError("we cannot read code that replaces a library's own way to predict.")
    raise NoProofError(
        f"we have no method of proof for {job.fitted.title} yet. We have for tree ensembles, "
        "linear models, nearest neighbours and perceptrons."
    )
