"""The models that an audit trains for comparison."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

from lightning_robust.auditing.measure import Trained
from lightning_robust.auditing.network import network_obstacle, train_network
from lightning_robust.auditing.split import Split
from lightning_robust.auditing.study import Study
from lightning_robust.auditing.tables.reading import option
from lightning_robust.auditing.wording import BALANCED, ROBUST
from lightning_robust.estimators.robust_boosting import RobustBoostingClassifier
from lightning_robust.modules.estimator import EstimatorModule
from lightning_robust.modules.nonparametric import KernelModule, KNNModule
from lightning_robust.neighbors.index import NeighborIndex
from lightning_robust.threat import Threat
from lightning_robust.tracking.status import best_effort

_BANDWIDTH_FACTORS = (2, 1, 1 / 2, 1 / 4, 1 / 8)
_TUNING_ROWS = 1000
_RARE = 0.25  # Of the commonest class's rows.

Training = Callable[[Any], Trained]  # From a model's logger to the fitted model.


def comparison(study: Study, kinds: Collection[str], k: int, kept: int) -> dict[str, Training]:
    """By name, how to train each model. Pruning keeps `kept` of the training rows."""
    trainings: dict[str, Training] = {}
    for name, (build, reach) in _neighbors(study, kinds, k, kept).items():
        for suffix, prune in (("", None), (", pruned", study.threat)):
            trainings[name + suffix] = partial(_train, build(prune), study, reach)
    for name, estimator in _estimators(study, kinds).items():
        trainings[name] = partial(_train, EstimatorModule(estimator), study, 0.0)
    if "robust" in kinds:
        for name, weights in _class_weights(study).items():
            trainings[name] = partial(_train_robust, name, weights, study)
    if "network" in kinds:
        obstacle = network_obstacle(study)
        if obstacle is not None:
            study.notes.append(f"There is no certified network, since {obstacle}.")
        else:
            trainings["network"] = partial(train_network, study)
    return trainings


def constant_model(study: Study) -> Trained:
    """Always answers the commonest class of the training rows, or without any of the test rows."""
    rows = study.split.train if len(study.split.train) else study.split.test
    model = DummyClassifier(strategy="most_frequent")
    return Trained(model.fit(study.view.take(rows), study.table.y[rows]), study.view)


def _train(module: Any, study: Study, reach: float, logger: Any) -> Trained:
    module.fit(study.view.take(study.split.train), study.table.y[study.split.train])
    if logger is not None:
        with best_effort("a fitted model"):
            module.log_fit(logger)
    return Trained(module, study.view, reach)


def _class_weights(study: Study) -> dict[str, str | None]:
    """By name, the robust boosters. The plain one may well give up a rare class, such as fraud."""
    counts = np.unique(study.table.y[study.split.train], return_counts=True)[1]
    if len(counts) < 2:
        study.notes.append("There is no robust boosting, since one class trains.")
        return {}
    is_balanced = counts.min() >= _RARE * counts.max()
    return {ROBUST: None} if is_balanced else {ROBUST: None, BALANCED: "balanced"}


def _train_robust(name: str, class_weight: str | None, study: Study, logger: Any) -> Trained:
    # An L∞ ball holds the other balls of its radius.
    threat = replace(study.threat, norm="linf")
    booster = RobustBoostingClassifier(
        threat, class_weight=class_weight, progress=False, random_state=study.seed % 2**32
    )
    with warnings.catch_warnings():
        # Its advice names arguments that an audit does not take.
        warnings.filterwarnings("ignore", "No trees beat the constant classifier")
        trained = _train(EstimatorModule(booster), study, 0.0, logger)
    if not trained.model.estimator.n_estimators_:
        study.notes.append(
            f"The model {name!r} always gives one answer, since no trees did better under this "
            "threat on held-back training rows."
        )
    return trained


def _neighbors(
    study: Study, kinds: Collection[str], k: int, kept: int
) -> dict[str, tuple[Callable[[Threat | None], Any], float]]:
    """By name, a function from the pruning's threat to the model, and how far to search it.

    All are Euclidean, which makes the radii of 1-NN exact in any norm, and at any distance.
    """

    def knn(count: int, prune: Threat | None) -> Any:
        if study.is_plain:  # Pruning may leave fewer points than `count`.
            return KNNModule(partial(min, count), prune=prune)
        count = min(count, len(study.split.train) if prune is None else kept)
        scaler = "passthrough" if study.split.is_scaled else MinMaxScaler()
        return EstimatorModule(_pipeline(study, KNeighborsClassifier(count), scaler), prune)

    models: dict[str, tuple[Callable[[Threat | None], Any], float]] = {}
    if "knn" in kinds:
        diameter = float(np.ptp(study.split.x, axis=0).sum()) if study.is_plain else 0.0
        for count in (1, k):
            models[f"{count}-NN"] = partial(knn, count), 2 * diameter if count == 1 else 0.0
    if "kernel" in kinds and study.is_plain:
        bandwidth = _bandwidth(study.split)
        models["kernel"] = lambda prune: KernelModule(bandwidth, prune=prune), 0.0
    elif "kernel" in kinds and study.scaled is not None and study.table.is_numbers:
        study.notes.append(
            "There is no kernel classifier, since it cannot keep numbers whole. "
            f"{option('whole_numbers', False)} brings it in."
        )
    elif "kernel" in kinds:
        study.notes.append(
            "There is no kernel classifier, since it takes no categories, gaps or budgets."
        )
    return models


def _bandwidth(split: Split) -> float:
    """The most accurate multiple of the training rows' typical spacing, on some held back."""
    order = np.random.default_rng(0).permutation(split.train)
    held, rest = np.split(order, [min(len(order) // 4, _TUNING_ROWS)])
    x = split.x[rest]
    y = split.y[rest]
    nearest = NeighborIndex(x, "l2").search(split.x[held], 1)[:, 0]
    distances = np.linalg.norm(split.x[held] - x[nearest], axis=1)
    spacing = float(np.median(distances[distances > 0])) if distances.any() else 0.1

    def correct(bandwidth: float) -> int:
        predicted = KernelModule(bandwidth).fit(x, y).predict(split.x[held]).numpy()
        return int((predicted == split.y[held]).sum())

    return max((float(f"{spacing * factor:.2g}") for factor in _BANDWIDTH_FACTORS), key=correct)


def _estimators(study: Study, kinds: Collection[str]) -> dict[str, Pipeline]:
    """The trees are few and shallow enough for the search to be exact on most tables."""
    seed = study.seed % 2**32
    forest = RandomForestClassifier(40, max_depth=6, min_samples_leaf=3, random_state=seed)
    boosted = HistGradientBoostingClassifier(
        max_iter=40, learning_rate=0.2, max_depth=3, early_stopping=False, random_state=seed
    )
    choices = {
        "forest": ("forest", forest, "passthrough"),
        "boosted": ("boosted trees", boosted, "passthrough"),
        "linear": ("linear", LogisticRegression(max_iter=1000), StandardScaler()),
    }
    chosen = [choice for kind, choice in choices.items() if kind in kinds]
    if chosen and len(np.unique(study.table.y[study.split.train])) < 2:
        study.notes.append("There are no trees and no linear model, since one class trains.")
        return {}
    return {name: _pipeline(study, model, scaler) for name, model, scaler in chosen}


def _pipeline(study: Study, classifier: Any, scaler: Any) -> Pipeline:
    """Medians for missing numbers, and a column for each category that trains or is freed."""
    table = study.table
    freed = {budget.column: budget.one_of for budget in study.threat.budgets or ()}
    seen = table.frame(table.x[study.split.train])
    categories = [sorted({*seen[name], *freed.get(name, ())}) for name in table.categories]
    numbers = make_pipeline(SimpleImputer(strategy="median", keep_empty_features=True), scaler)
    encoder = OneHotEncoder(categories=categories, handle_unknown="ignore", sparse_output=False)
    parts = ("numbers", numbers, table.numeric), ("categories", encoder, ~table.numeric)
    steps = [(name, step, np.flatnonzero(at).tolist()) for name, step, at in parts if at.any()]
    return make_pipeline(ColumnTransformer(steps), classifier)
