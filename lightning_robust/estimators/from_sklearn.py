"""scikit-learn's trees, forests and boosted trees."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.conversion import Conversion, Link, boosted_classes, set_bits
from lightning_robust.estimators.fitted import dense, per_class, unwrap
from lightning_robust.trees.ensemble import Ensemble, Nodes
from lightning_robust.trees.grid import SCORE_BITS


def convert_tree(model: Any) -> Conversion:
    # Shares that the search holds exactly, so that it settles a leaf's ties as the tree does.
    unit = 2.0**-SCORE_BITS
    exact = model.tree_.value[:, 0]
    shares = np.rint(exact / unit) * unit
    winners = exact.argmax(axis=1)
    merged = np.flatnonzero(shares.argmax(axis=1) != winners)
    shares[merged, winners[merged]] += unit
    ensemble = _ensemble([_nodes(model.tree_, shares)], np.zeros(shares.shape[1]), [0])
    return Conversion(
        ensemble=ensemble, scores=model.predict_proba, link="identity", share_error=2 * unit
    )


def convert_forest(model: Any) -> Conversion:
    trees = [_nodes(tree.tree_, tree.tree_.value[:, 0]) for tree in model.estimators_]
    return Conversion(
        ensemble=_ensemble(trees, np.zeros(len(model.classes_)), [0] * len(trees)),
        scores=model.predict_proba,
        divisor=len(trees),
        link="identity",
    )


def convert_regression_forest(model: Any) -> Conversion:
    """Also a single tree."""
    members = getattr(model, "estimators_", [model])
    trees = [_nodes(tree.tree_, tree.tree_.value[:, :, 0]) for tree in members]
    return Conversion(
        ensemble=_ensemble(trees, np.zeros(model.n_outputs_), [0] * len(trees)),
        scores=model.predict,
        divisor=len(trees),
        link="identity",
    )


def convert_bagging(model: Any) -> Conversion:
    """Each tree has its own columns, and its sample may lack a class."""
    regresses = is_regressor(model)
    trees = []
    for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        tree = unwrap(member)[1]
        if regresses:
            scores = tree.tree_.value[:, :, 0]
        else:
            scores = np.zeros((tree.tree_.node_count, len(model.classes_)))
            scores[:, tree.classes_.astype(np.int64)] = tree.tree_.value[:, 0]
        nodes = _nodes(tree.tree_, scores)
        trees.append(replace(nodes, feature=columns[nodes.feature.clip(0)]))
    return Conversion(
        ensemble=_ensemble(trees, np.zeros(scores.shape[1]), [0] * len(trees)),
        scores=model.predict if regresses else model.predict_proba,
        divisor=len(trees),
        link="identity",
    )


def convert_adaboost(model: Any) -> Conversion:
    """A tree gives its weight to its answer, and takes as much from the other classes together."""
    count = len(model.classes_)
    if count < 2 or getattr(model, "algorithm", None) == "SAMME.R":
        raise NoProofError("we can only read AdaBoost with algorithm='SAMME' and several classes.")
    weights = model.estimator_weights_ / model.estimator_weights_.sum()
    trees = []
    for member, weight in zip(model.estimators_, weights, strict=False):
        tree = unwrap(member)[1]
        answers = tree.classes_[tree.tree_.value[:, 0].argmax(axis=1)]
        scores = np.where(answers[:, None] == model.classes_, weight, -weight / (count - 1))
        trees.append(_nodes(tree.tree_, 2 * scores[:, 1:] if count == 2 else scores))
    first_class = [int(count == 2)] * len(trees)
    return Conversion(
        ensemble=_ensemble(trees, np.zeros(count), first_class, link_error=0.0),
        scores=model.decision_function,
        link_scale=1 / (count - 1),
    )


def convert_boosting(model: Any) -> Conversion:
    start = model.init_
    is_constant = type(start) is DummyRegressor or (
        type(start) is DummyClassifier and start.strategy == "prior"
    )
    if start != "zero" and not is_constant:
        raise NoProofError(
            f"we cannot yet read trees that start from init={type(start).__name__}. Fit them "
            "without init."
        )
    base = model._raw_predict_init(np.zeros((1, model.n_features_in_)))
    trees = [
        _nodes(tree.tree_, model.learning_rate * tree.tree_.value[:, 0])
        for tree in model.estimators_.ravel()
    ]
    if is_regressor(model):
        ensemble = _ensemble(trees, base[0], [0] * len(trees), link_error=0.0)
        return Conversion(ensemble=ensemble, scores=model.predict, link="identity")
    classes = boosted_classes(len(trees), model.estimators_.shape[1])
    return Conversion(
        ensemble=_ensemble(trees, per_class(base)[0], classes, link_error=0.0),
        scores=model.decision_function,
        link_scale=2.0 if model.loss == "exponential" else 1.0,
    )


def convert_histogram_boosting(model: Any) -> Conversion:
    trees = [_histogram_nodes(tree) for round_ in model._predictors for tree in round_]
    classes = boosted_classes(len(trees), model.n_trees_per_iteration_)
    base = per_class(model._baseline_prediction)[0]
    link: Link = "softmax"
    if is_regressor(model):
        classes = np.zeros_like(classes)
        base = base[1:]
        link = "exp" if type(model._loss.link).__name__ == "LogLink" else "identity"
    order = None
    if model.is_categorical_ is not None:
        # The model encodes its categories itself, and moves them to the front.
        order = np.argsort(~model.is_categorical_, kind="stable").tolist()
    return Conversion(
        ensemble=Ensemble.of(trees, base, classes, link_error=0.0),
        scores=model._raw_predict,
        link=link,
        read=lambda x: dense(x if order is None else model._preprocess_X(x, reset=False)),
        order=order,
        categorical=range(0 if order is None else model.is_categorical_.sum()),
    )


def _ensemble(
    trees: list[Nodes], base: np.ndarray, first_class: Any, link_error: float | None = None
) -> Ensemble:
    """Of trees from `_nodes`, which read their inputs as float32."""
    return Ensemble.of(trees, base, first_class, link_error=link_error).in_float32()


def _nodes(tree: Any, scores: np.ndarray) -> Nodes:
    return Nodes(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        threshold=tree.threshold,
        missing_left=tree.missing_go_to_left.astype(bool),
        scores=scores,
    )


def _histogram_nodes(tree: Any) -> Nodes:
    nodes = tree.nodes
    categorical = np.flatnonzero(nodes["is_categorical"] & (1 - nodes["is_leaf"]))
    return Nodes(
        left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
        right=nodes["right"].astype(np.int64),
        feature=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_left=nodes["missing_go_to_left"].astype(bool),
        scores=nodes["value"][:, None],
        categories={
            int(node): set_bits(tree.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
            for node in categorical
        },
    )
