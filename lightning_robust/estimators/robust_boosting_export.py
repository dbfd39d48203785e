"""The robust booster's trees as an XGBoost model."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.core.extras import import_extra
from lightning_robust.estimators.robust_boosting_table import Categories
from lightning_robust.trees.boosting.forest import Forest
from lightning_robust.trees.boosting.tree import BinnedTree

_NO_PARENT = 2**31 - 1


def to_xgboost(
    forest: Forest, names: Sequence[str] | None, categories: Categories, labels: np.ndarray
) -> Any:
    """XGBoost writes a model with the right columns, and our trees take the place of its own."""
    xgboost = import_extra("xgboost")
    if categories and not hasattr(xgboost.Booster, "get_categories"):
        raise ImportError(
            "only XGBoost 3.1 and later store which category has which code, and this model reads "
            "categories: pip install --upgrade xgboost"
        )
    classes = len(forest.base)
    settings: dict[str, Any] = {"objective": "binary:logistic", "base_score": 0.5}
    if classes > 2:
        settings = {"objective": "multi:softprob", "num_class": classes, "base_score": 0.0}
    example = _example(len(forest.cuts), names, categories)
    matrix = xgboost.DMatrix(example, label=[0], enable_categorical=True)
    document = json.loads(xgboost.train(settings | {"nthread": 1}, matrix, 1).save_raw("json"))

    rounds = _rounds(forest)
    trees = [tree for trees in rounds for tree in trees]
    model = document["learner"]["gradient_booster"]["model"]
    model["trees"] = [_tree(at, tree, forest, categories) for at, tree in enumerate(trees)]
    model["tree_info"] = list(range(len(rounds[0]))) * len(rounds)
    model["iteration_indptr"] = list(range(0, len(trees) + 1, len(rounds[0])))
    model["gbtree_model_param"]["num_trees"] = str(len(trees))
    document["learner"]["attributes"] = {"classes": json.dumps(labels.tolist(), default=str)}
    if names is None:
        document["learner"]["feature_names"] = []

    exported = xgboost.XGBClassifier(enable_categorical=bool(categories))
    exported.load_model(bytearray(json.dumps(document, ensure_ascii=False).encode()))
    return exported


def _example(count: int, names: Sequence[str] | None, categories: Categories) -> Any:
    if names is None and not categories:
        return np.zeros((1, count))
    columns = {
        at: pd.Categorical.from_codes([0], categories[at]) if categories.get(at) else [0.0]
        for at in range(count)
    }
    frame = pd.DataFrame(columns)
    return frame if names is None else frame.set_axis(list(names), axis=1)


def _rounds(forest: Forest) -> list[list[BinnedTree]]:
    """A tree for each scored class in each round. The first round holds the base, exactly."""
    if len(forest.base) == 1:
        return [[_leaf(-1024.0)]]
    own: dict[int, list[BinnedTree]] = {
        label: [_leaf(forest.base[label])]
        for label in range(int(len(forest.base) == 2), len(forest.base))
    }
    for label, tree in forest.trees():
        own[label].append(tree)
    return [
        [trees[turn] if turn < len(trees) else _leaf(0.0) for trees in own.values()]
        for turn in range(max(map(len, own.values())))
    ]


def _leaf(value: float) -> BinnedTree:
    return BinnedTree.of_leaves(1)._replace(value=np.array([value], np.float32))


def _tree(number: int, tree: BinnedTree, forest: Forest, categories: Categories) -> dict[str, Any]:
    count = len(tree.left)
    splits = tree.left >= 0
    limits = forest.limits(tree)
    parents = np.full(count, _NO_PARENT)
    parents[tree.left[splits]] = np.flatnonzero(splits)
    parents[tree.left[splits] + 1] = np.flatnonzero(splits)
    # XGBoost explains predictions by the weight that reached each node. All leaves count alike.
    cover = np.ones(count)
    for node in np.flatnonzero(splits)[::-1]:
        cover[node] = cover[tree.left[node]] + cover[tree.left[node] + 1]

    is_set = splits & np.isin(tree.column, list(categories))
    going_right = []
    for node in np.flatnonzero(is_set):
        size = len(categories[tree.column[node]])
        # It refuses an empty set, so that one holds a code that no category has.
        going_right.append(np.flatnonzero(np.arange(size) >= limits[node]).tolist() or [size])
    sizes = [len(codes) for codes in going_right]
    return {
        "id": number,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(forest.cuts)),
            "num_nodes": str(count),
            "size_leaf_vector": "1",
        },
        "left_children": tree.left.tolist(),
        "right_children": np.where(splits, tree.left + 1, -1).tolist(),
        "parents": parents.tolist(),
        "split_indices": np.where(splits, tree.column, 0).tolist(),
        "split_conditions": np.where(splits & ~is_set, limits, tree.value).tolist(),
        "split_type": is_set.astype(int).tolist(),
        "default_left": tree.missing_left.astype(int).tolist(),
        "base_weights": tree.value.tolist(),
        "loss_changes": splits.astype(float).tolist(),
        "sum_hessian": cover.tolist(),
        "categories": [code for codes in going_right for code in codes],
        "categories_nodes": np.flatnonzero(is_set).tolist(),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
    }
