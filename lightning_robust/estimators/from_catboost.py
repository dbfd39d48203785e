"""CatBoost's classifiers and regressors, read from their JSON format.

It reads categories through hashes and statistics of the target, also of several columns at once.
We repeat none of that. The model itself says how each such split goes, on every combination of
values that the threat can reach.
"""

import json
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logit

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.catboost_splits import (
    FALSE,
    TRUE,
    CatBoostInputs,
    CategorySplit,
    CategorySplits,
    Test,
)
from lightning_robust.estimators.conversion import Conversion, Link
from lightning_robust.estimators.fitted import Fitted
from lightning_robust.estimators.job import Job
from lightning_robust.trees.ensemble import Ensemble, Nodes

MAX_NODES = 2**23
_TWO_CLASSES = ("Logloss", "CrossEntropy", "Focal")
_CLASSIFYING = (*_TWO_CLASSES, "MultiClass", "MultiClassOneVsAll")
_LINK_ERROR = 1e-9


class FittedCatBoost(Fitted):
    """The base class `CatBoost` predicts raw scores, unless it is asked for a class."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        names = model.feature_names_
        self.names = None if names == [str(at) for at in range(len(names))] else names

    @property
    def gives_probabilities(self) -> bool:
        return not self.is_regressor

    def probabilities(self, table: Any) -> np.ndarray:
        return self.model.predict(table, prediction_type="Probability")

    def _labels(self, table: Any) -> np.ndarray:
        if self.is_regressor:
            return self.model.predict(table)
        return self.model.predict(table, prediction_type="Class")


def convert_catboost(job: Job) -> Conversion:
    """It holds for this job's rows and threat only."""
    model = job.fitted.final
    exported = _exported(model)
    columns = exported["features_info"]
    if columns.keys() & {"text_features", "embedding_features"}:
        raise NoProofError("we cannot read text_features or embedding_features. Fit without them.")
    inputs = CatBoostInputs(job, columns)
    splits = CategorySplits(inputs, _category_splits(exported))
    scale, bias = model.get_scale_and_bias()
    trees = _trees(exported, splits, scale)
    base = np.broadcast_to(bias, trees[0].scores.shape[1])

    link: Link = "softmax"
    cut_off = 0.0
    first_class = 0
    if job.fitted.is_regressor:
        link = _regression_link(job)
    elif (loss := _loss(exported)) not in _CLASSIFYING:
        raise NoProofError(
            f"we cannot yet read the loss {loss}. Fit with one of {', '.join(_CLASSIFYING)}."
        )
    elif loss in _TWO_CLASSES:
        threshold = exported["model_info"].get("binclass_probability_threshold", 0.5)
        cut_off = float(logit(float(threshold)))
        if math.isinf(cut_off):
            raise NoProofError(f"its probability threshold is {threshold}. Set one inside (0, 1).")
        base = np.append(0, base - cut_off)
        first_class = 1
    elif len(base) < len(model.classes_):
        raise NoProofError(
            "it has no scores for classes that its training rows lacked. Fit it without those in "
            "class_names or classes_count."
        )
    elif loss == "MultiClassOneVsAll":
        link = "sigmoid"
    error = 0.0 if link == "identity" else _LINK_ERROR
    return Conversion(
        ensemble=Ensemble.of(
            trees, base, [first_class] * len(trees), link_error=error
        ).in_float32(),
        scores=lambda x: _raw_scores(model, x) - cut_off,
        link=link,
        link_offset=cut_off,
        read=splits.read,
        features=splits.features,
    )


def _exported(model: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.json"
        model.save_model(str(path), format="json")
        return json.loads(path.read_text(encoding="utf-8", errors="replace"))


def _loss(exported: dict[str, Any]) -> str:
    settings = exported["model_info"].get("params", {})
    return settings.get("loss_function", {}).get("type", "that it does not name")


def _raw_scores(model: Any, x: Any) -> np.ndarray:
    return model.predict(x, prediction_type="RawFormulaVal")


def _regression_link(job: Job) -> Link:
    """That depends on its loss, and also on its class and on how it was loaded."""
    model = job.fitted.final
    row = job.fitted.transform(job.real.given(np.zeros(1, np.int64)))
    raw = _raw_scores(model, row)
    outputs = model.predict(row)
    if np.array_equal(outputs, raw):
        return "identity"
    if np.allclose(outputs, np.exp(raw)):
        return "exp"
    raise NoProofError("we can only read outputs that are its scores, or their exponentials.")


def _category_splits(exported: dict[str, Any]) -> dict[int, CategorySplit]:
    """The splits of the symmetric trees that read categories, by their `split_index`."""
    columns = exported["features_info"]
    numbers = columns.get("float_features", [])
    categories = columns.get("categorical_features", [])
    statistics = [(each, border) for each in columns.get("ctrs", []) for border in each["borders"]]
    # CatBoost counts the borders of numbers, then single categories, then those of statistics.
    first = sum(len(each["borders"] or ()) for each in numbers)
    first += sum(len(each.get("values", ())) for each in categories)
    found: dict[int, CategorySplit] = {}
    for tree, written in enumerate(exported.get("oblivious_trees", ())):
        for bit, split in enumerate(written["splits"] or ()):
            index = split["split_index"]
            if split["split_type"] == "FloatFeature" or index in found:
                continue
            elements = [split]
            if split["split_type"] != "OneHotFeature":
                at = index - first
                if not 0 <= at < len(statistics) or statistics[at][1] != split["border"]:
                    raise NoProofError(f"we cannot read its splits of type {split['split_type']}.")
                elements = statistics[at][0]["elements"]
            reads: set[tuple[int, float]] = set()
            for element in elements:
                if "float_feature_index" in element:
                    column = numbers[element["float_feature_index"]]
                    reads.add((column["flat_feature_index"], float(np.float32(element["border"]))))
                else:
                    column = categories[element["cat_feature_index"]]
                    reads.add((column["flat_feature_index"], math.inf))
            found[index] = CategorySplit(tree, bit, tuple(sorted(reads)))
    return found


def _trees(exported: dict[str, Any], splits: CategorySplits, scale: float) -> list[Nodes]:
    numbers = exported["features_info"].get("float_features", [])

    def on_number(split: dict[str, Any]) -> Test:
        if split["split_type"] != "FloatFeature":
            raise NoProofError(
                "we can only read categories in symmetric trees. Fit with "
                "grow_policy='SymmetricTree', or encode the categories in a step before it."
            )
        column = numbers[split["float_feature_index"]]["flat_feature_index"]
        return Test(column, split["border"], FALSE, TRUE)

    def tests_of(split: dict[str, Any]) -> Sequence[Test] | bool:
        index = split["split_index"]
        return splits.tests[index] if index in splits.tests else [on_number(split)]

    trees = []
    count = 0
    for tree in exported.get("oblivious_trees") or exported.get("trees", ()):
        if "leaf_values" in tree:
            tests, leaves = _symmetric([*map(tests_of, tree["splits"] or ())], tree["leaf_values"])
        else:
            tests, leaves = _nested(tree, on_number)
        count += len(tests) + len(leaves)
        if count > MAX_NODES:
            raise NoProofError(
                f"its trees have more than {MAX_NODES:,} nodes under this threat. Let fewer "
                "categories switch, or fit fewer or shallower trees."
            )
        trees.append(_nodes(tests, scale * leaves, splits))
    if not trees:
        raise NoProofError("it has no trees.")
    return trees


def _symmetric(
    splits: list[Sequence[Test] | bool], values: list[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The tests (n, 4), and the leaves (m, W), which are numbered after them."""
    # The first split gives the lowest bit of a leaf's number.
    leaves = np.reshape(values, (*[2] * len(splits), -1))
    splits = splits[::-1]
    leaves = leaves[tuple(int(each) if isinstance(each, bool) else slice(None) for each in splits)]
    levels = [each for each in splits if not isinstance(each, bool)]
    # Each level has twice the copies of the one above, so the splits with many tests go on top.
    order = sorted(range(len(levels)), key=lambda at: -len(levels[at]))
    leaves = leaves.transpose(*order, -1).reshape(-1, leaves.shape[-1])
    sizes = [*(len(levels[at]) for at in order), 1]
    blocks = [np.empty((0, 4))]
    start = 0
    for depth, at in enumerate(order):
        copies = np.arange(2**depth)[:, None, None]
        end = start + len(copies) * sizes[depth]
        block = np.tile(np.array(levels[at], np.float64), (len(copies), 1, 1))
        sides = block[..., 2:]
        below = end + (2 * copies + (sides == TRUE)) * sizes[depth + 1]
        block[..., 2:] = np.where(sides < 0, below, start + copies * sizes[depth] + sides)
        blocks.append(block.reshape(-1, 4))
        start = end
    return np.concatenate(blocks), leaves


def _nested(
    root: dict[str, Any], test_of: Callable[[dict[str, Any]], Test]
) -> tuple[np.ndarray, np.ndarray]:
    """The same for a tree of any shape."""
    nodes = [root]
    for node in nodes:  # It grows meanwhile.
        if "split" in node:
            nodes += [node["left"], node["right"]]
    nodes.sort(key=lambda node: "split" not in node)
    place = {id(node): at for at, node in enumerate(nodes)}
    tests = [
        test_of(node["split"])._replace(
            left=place[id(node["left"])], right=place[id(node["right"])]
        )
        for node in nodes
        if "split" in node
    ]
    leaves = [np.atleast_1d(node["value"]) for node in nodes[len(tests) :]]
    return np.reshape(tests, (-1, 4)), np.array(leaves, np.float64)


def _nodes(tests: np.ndarray, leaves: np.ndarray, splits: CategorySplits) -> Nodes:
    feature, border, left, right = np.concatenate([tests, np.full((len(leaves), 4), -1.0)]).T
    return Nodes(
        left=left.astype(np.int64),
        right=right.astype(np.int64),
        feature=feature.astype(np.int64),
        threshold=border.astype(np.float32),
        missing_left=~np.isin(feature, splits.inputs.missing_highest),
        scores=np.concatenate([np.zeros((len(tests), leaves.shape[1])), leaves]),
    )
