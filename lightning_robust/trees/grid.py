"""An ensemble over the cells into which its tests cut the columns that an attacker can move.

A *variable* is such a column, whose cells lie between its cuts, or one category of a column that
can switch, whose two cells mean "no" and "yes". Cells are numbered across all variables. Scores
are whole numbers of a small unit, so the search itself never rounds.
"""

import math
from typing import NamedTuple

import numpy as np

from lightning_robust.trees.ensemble import Ensemble

SCORE_BITS = 44  # leaves room to add the scores of MAX_TREES trees in int64
MAX_TREES = 2**17


class Wiring(NamedTuple):
    """How the variables decide an ensemble's nodes.

    Attributes:
        first_cell: (V + 1,). Where each variable's cells begin.
        width: (V,). For the first category of a column, how many it has. Otherwise 0.
        category_features: (categories, F). The model's features under each category. Categories
            are the first variables.
        variable: (nodes,). The variable that a node tests, or the first of its column's
            categories, or -1 if the feature cannot move.
        cut: (nodes,). The last cell that goes left.
    """

    first_cell: np.ndarray
    width: np.ndarray
    category_features: np.ndarray
    variable: np.ndarray
    cut: np.ndarray


class Grid(NamedTuple):
    """The arrays of `Ensemble` and `Wiring`, in the types that the compiled loops take.

    Attributes:
        members: The codes that go left at node n are members[first_member[n]:first_member[n + 1]].
        doubt: (nodes,). How far the library's rounding may move a lead if this leaf is reached.
        base_doubt: The same for every point.
    """

    roots: np.ndarray
    first_class: np.ndarray
    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    first_member: np.ndarray
    members: np.ndarray
    scores: np.ndarray
    base: np.ndarray
    doubt: np.ndarray
    base_doubt: int
    unit: float
    first_cell: np.ndarray
    width: np.ndarray
    category_features: np.ndarray
    variable: np.ndarray
    cut: np.ndarray


def build_grid(ensemble: Ensemble, wiring: Wiring) -> Grid:
    nodes = ensemble.nodes
    trees = len(ensemble.roots)
    if trees > MAX_TREES:
        raise ValueError(f"the model has {trees:,} trees, above the limit of {MAX_TREES:,}.")
    total = ensemble.largest_scores.sum() + np.abs(ensemble.base).max()
    unit = 2.0 ** (math.ceil(math.log2(max(total, 1.0))) - SCORE_BITS)
    scores = np.rint(nodes.scores / unit)
    error = math.ceil(ensemble.rounding_error() / unit) + trees + 1
    # Sums of multiples of the unit are exact in float64, so a forest's tied votes need no doubt.
    inexact = (scores * unit != nodes.scores).any(axis=1) & (ensemble.link_error is None)

    counts = np.zeros(len(nodes.left) + 1, np.int64)
    # A code that no value has keeps an empty set apart from a test of numbers.
    members = [np.unique([-(2**62), *codes]) for _, codes in sorted(nodes.categories.items())]
    counts[np.array(sorted(nodes.categories), np.int64) + 1] = [len(codes) for codes in members]
    return Grid(
        roots=_whole(ensemble.roots),
        first_class=_whole(ensemble.first_class),
        left=_whole(nodes.left),
        right=_whole(nodes.right),
        feature=_whole(nodes.feature),
        threshold=np.ascontiguousarray(nodes.threshold, np.float64),
        missing_left=np.ascontiguousarray(nodes.missing_left, bool),
        first_member=counts.cumsum(),
        members=_whole(np.concatenate([counts[:0], *members])),
        scores=_whole(scores),
        base=_whole(np.rint(ensemble.base / unit)),
        doubt=_whole(inexact * error),
        base_doubt=0 if ensemble.link_error is None else error,
        unit=unit,
        first_cell=_whole(wiring.first_cell),
        width=_whole(wiring.width),
        category_features=np.ascontiguousarray(wiring.category_features, np.float64),
        variable=_whole(wiring.variable),
        cut=_whole(wiring.cut),
    )


def _whole(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.int64)
