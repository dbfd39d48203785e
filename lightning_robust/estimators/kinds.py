"""Which fitted models are sums of trees, and which are linear."""

from collections.abc import Callable
from typing import Any

from sklearn import ensemble, svm, tree
from sklearn.linear_model._base import LinearClassifierMixin, LinearModel
from sklearn.linear_model._glm import _GeneralizedLinearRegressor
from sklearn.linear_model._stochastic_gradient import BaseSGDRegressor

from lightning_robust.estimators import from_lightgbm, from_sklearn, from_xgboost
from lightning_robust.estimators.conversion import Conversion
from lightning_robust.estimators.fitted import library_of, unwrap
from lightning_robust.estimators.from_catboost import convert_catboost
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.robust_boosting import (
    RobustBoostingClassifier,
    convert_robust_boosting,
)

Converter = Callable[[Any], Conversion]

_LIBRARIES: dict[str | None, Converter] = {
    "xgboost": from_xgboost.convert_xgboost,
    "lightgbm": from_lightgbm.convert_lightgbm,
}
_TREES: dict[type, Converter] = {
    tree.DecisionTreeClassifier: from_sklearn.convert_tree,
    tree.DecisionTreeRegressor: from_sklearn.convert_regression_forest,
    ensemble.RandomForestClassifier: from_sklearn.convert_forest,
    ensemble.RandomForestRegressor: from_sklearn.convert_regression_forest,
    ensemble.ExtraTreesClassifier: from_sklearn.convert_forest,
    ensemble.ExtraTreesRegressor: from_sklearn.convert_regression_forest,
    ensemble.GradientBoostingClassifier: from_sklearn.convert_boosting,
    ensemble.GradientBoostingRegressor: from_sklearn.convert_boosting,
    ensemble.HistGradientBoostingClassifier: from_sklearn.convert_histogram_boosting,
    ensemble.HistGradientBoostingRegressor: from_sklearn.convert_histogram_boosting,
}
# These are sums of trees if each member is one tree.
_OF_TREES: dict[type[Any], Converter] = {
    ensemble.BaggingClassifier: from_sklearn.convert_bagging,
    ensemble.BaggingRegressor: from_sklearn.convert_bagging,
    ensemble.AdaBoostClassifier: from_sklearn.convert_adaboost,
}


def is_sum_of_trees(model: Any) -> bool:
    return library_of(model) == "catboost" or _converter_of(model) is not None


def convert_trees(job: Job) -> Conversion | None:
    """The trees of the job's final model, if it is a sum of trees."""
    model = job.fitted.final
    if library_of(model) == "catboost":
        return convert_catboost(job)
    convert = _converter_of(model)
    return None if convert is None else convert(model)


def _converter_of(model: Any) -> Converter | None:
    library = library_of(model)
    if library == "lightning_robust" and isinstance(model, RobustBoostingClassifier):
        return convert_robust_boosting
    if library != "sklearn":
        return _LIBRARIES.get(library)
    for kind, convert in _TREES.items():
        if isinstance(model, kind):
            return convert
    for kind, convert in _OF_TREES.items():
        if isinstance(model, kind) and all(map(_is_one_tree, model.estimators_)):
            return convert
    return None


def is_linear(model: Any) -> bool:
    if library_of(model) != "sklearn":
        return False
    if isinstance(model, svm.SVC | svm.NuSVC):
        return model.kernel == "linear" and len(model.classes_) == 2
    if isinstance(model, svm.SVR | svm.NuSVR):
        return model.kernel == "linear"
    regressors = LinearModel | BaseSGDRegressor | _GeneralizedLinearRegressor
    return isinstance(model, LinearClassifierMixin | regressors)


def _is_one_tree(model: Any) -> bool:
    steps, final = unwrap(model)
    return not steps and library_of(final) == "sklearn" and isinstance(final, tree.BaseDecisionTree)
