"""A k-d tree that finds a point's conflicts on demand, so that no edge is ever stored."""

from typing import NamedTuple

import numpy as np

LEAF_SIZE = 16


class Tree(NamedTuple):
    """A balanced tree in heap layout: the root is node 1, and node i has children 2i and 2i + 1.

    Leaf j is node `len(starts) - 1 + j`, and holds the points `starts[j]:starts[j + 1]`.
    """

    points: np.ndarray
    labels: np.ndarray
    starts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    # Per node: the highest key below it, that point's label, and the highest key of any other
    # label. So a search can skip a node for a query of any class. Each walk fills it.
    summary: np.ndarray
    power: float
    reach: float


def build_tree(
    points: np.ndarray, labels: np.ndarray, power: float, reach: float
) -> tuple[np.ndarray, Tree]:
    """The order that the tree puts the points in, and the tree."""
    n, features = points.shape
    depth = ((n - 1) // LEAF_SIZE).bit_length()
    low, high = np.zeros((2, 2 << depth, features))
    order = np.arange(n, dtype=np.int64)
    for level in range(depth + 1):
        starts = (np.arange((1 << level) + 1, dtype=np.int64) * n) >> level
        nodes = slice(1 << level, 2 << level)
        ordered = points[order]
        low[nodes] = np.minimum.reduceat(ordered, starts[:-1])
        high[nodes] = np.maximum.reduceat(ordered, starts[:-1])
        if level < depth:
            owner = np.repeat(np.arange(1 << level), np.diff(starts))
            widest = (high[nodes] - low[nodes]).argmax(axis=1)
            order = order[np.lexsort((ordered[np.arange(n), widest[owner]], owner))]
    summary = np.zeros((2 << depth, 3), np.int64)
    return order, Tree(ordered, labels[order], starts, low, high, summary, power, reach)
