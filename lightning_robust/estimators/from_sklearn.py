"""scikit-learn's trees, forests and boosted trees."""

from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.conversion import Conversion, boosted_classes, set_bits
from lightning_robust.estimators.fitted import dense, per_class
from lightning_robust.trees.ensemble import Ensemble, Nodes, through_float32
from lightning_robust.trees.grid import SCORE_BITS


def convert_tree(model: Any) -> Conversion:
    # Shares that the search holds exactly, so that it settles a leaf's ties as the tree does.
    unit = 2.0**-SCORE_BITS
    exact = model.tree_.value[:, 0]
    shares = np.rint(exact / unit) * unit
    winners = exact.argmax(axis=1)
    merged = np.flatnonzero(shares.argmax(axis=1) != winners)
    shares[merged, winners[merged]] += unit
    ensemble = Ensemble.of([_nodes(model.tree_, shares)], np.zeros(shares.shape[1]), [0])
    return Conversion(ensemble=ensemble, scores=model.predict_proba)


def convert_forest(model: Any) -> Conversion:
    trees = [_nodes(tree.tree_, tree.tree_.value[:, 0]) for tree in model.estimators_]
    return Conversion(
        ensemble=Ensemble.of(trees, np.zeros(len(model.classes_)), [0] * len(trees)),
        scores=model.predict_proba,
        divisor=len(trees),
    )


def convert_boosting(model: Any) -> Conversion:
    start = model.init_
    if start != "zero" and not (type(start) is DummyClassifier and start.strategy == "prior"):
        raise NoProofError(f"we cannot yet read trees that start from init={type(start).__name__}.")
    base = per_class(model._raw_predict_init(np.zeros((1, model.n_features_in_))))[0]
    trees = [
        _nodes(tree.tree_, model.learning_rate * tree.tree_.value[:, 0])
        for tree in model.estimators_.ravel()
    ]
    classes = boosted_classes(len(trees), model.estimators_.shape[1])
    return Conversion(
        ensemble=Ensemble.of(trees, base, classes, link_error=0.0), scores=model.decision_function
    )


def convert_histogram_boosting(model: Any) -> Conversion:
    trees = [_histogram_nodes(tree) for round_ in model._predictors for tree in round_]
    classes = boosted_classes(len(trees), model.n_trees_per_iteration_)
    base = per_class(model._baseline_prediction)[0]
    order = None
    if model.is_categorical_ is not None:
        # The model encodes its categories itself, and moves them to the front.
        order = np.argsort(~model.is_categorical_, kind="stable").tolist()
    return Conversion(
        ensemble=Ensemble.of(trees, base, classes, link_error=0.0),
        scores=model.decision_function,
        read=lambda x: dense(x if order is None else model._preprocess_X(x, reset=False)),
        order=order,
        categorical=range(0 if order is None else model.is_categorical_.sum()),
    )


def _nodes(tree: Any, scores: np.ndarray) -> Nodes:
    return Nodes(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        threshold=through_float32(tree.threshold),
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
