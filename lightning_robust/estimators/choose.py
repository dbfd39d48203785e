"""Which method measures which estimator."""

import math
from collections.abc import Callable
from typing import Any

from sklearn.dummy import DummyClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators import linear, tree_search
from lightning_robust.estimators.fitted import final_step, library_of
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.kept_rows import kept_rows
from lightning_robust.estimators.kinds import is_linear, is_sum_of_trees
from lightning_robust.estimators.knn import search_neighbors
from lightning_robust.estimators.members import prove_members
from lightning_robust.estimators.mlp import verify_perceptron
from lightning_robust.estimators.model import NO_METHOD, EstimatorModel, Method
from lightning_robust.estimators.native import as_fitted
from lightning_robust.estimators.wrappers import is_wrapper
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel, Search, TrainingRows
from lightning_robust.threat import Threat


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
    if is_sum_of_trees(model) or is_wrapper(model):
        return Method(tree_search.METHOD, prove_members)
    if is_linear(model):
        return Method(linear.METHOD, linear.solve_linear)
    if library_of(model) != "sklearn":
        return Method(NO_METHOD, _no_proof)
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


def _constant(job: Job) -> None:
    job.evidence.raise_lower(job.open_rows(), math.inf, "constant")


def _no_proof(job: Job) -> None:
    model = job.fitted.final
    if library_of(model) is None:
        raise NoProofError(
            "we cannot read code that replaces a library's own way to predict. If it applies a "
            "cut-off, use scikit-learn's FixedThresholdClassifier instead."
        )
    raise NoProofError(
        f"we have no method of proof for {job.fitted.title} yet. We have for tree ensembles, "
        "linear models, nearest neighbours and perceptrons, so fit one of those to get a proof."
    )
