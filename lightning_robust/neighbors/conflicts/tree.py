"""A k-d tree that finds a point's conflicts on demand, so that no edge is ever stored."""

from typing import NamedTuple

import numpy as np

from lightning_robust.threat.footprints import Footprints

LEAF_SIZE = 16
BEST_KEY, BEST_LABEL, OTHER_KEY = range(3)  # the columns of `Tree.summary`


class Tree(NamedTuple):
    """A balanced tree in heap layout: the root is node 1, and node i has children 2i and 2i + 1.

    Leaf j is node `len(starts) - 1 + j`, and holds the points `starts[j]:starts[j + 1]`.
    """

    points: np.ndarray
    tops: np.ndarray  # with `points`, the corners of each footprint
    labels: np.ndarray
    starts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    # Per node: the highest key below it, that point's label, and the highest key of any other
    # label. So a search can skip a node for a query of any class. Each walk fills it.
    summary: np.ndarray
    power: float
    reach: float


def build_tree(footprints: Footprints, labels: np.ndarray) -> tuple[np.ndarray, Tree]:
    """The order that the tree puts the points in, and the tree."""
    n, features = footprints.low.shape
    depth = ((n - 1) // LEAF_SIZE).bit_length()
    low, high = np.zeros((2, 2 << depth, features))
    # Budgets give each column its own unit, in which a spread is worth splitting or not.
    widths = (footprints.high - footprints.low).mean(axis=0)
    order = np.arange(n, dtype=np.int64)
    for level in range(depth + 1):
        starts = (np.arange((1 << level) + 1, dtype=np.int64) * n) >> level
        nodes = slice(1 << level, 2 << level)
        ordered = footprints.rows(order)
        low[nodes] = np.minimum.reduceat(ordered.low, starts[:-1])
        high[nodes] = np.maximum.reduceat(ordered.high, starts[:-1])
        if level < depth:
            owner = np.repeat(np.arange(1 << level), np.diff(starts))
            widest = ((high[nodes] - low[nodes]) / widths.clip(min=1e-100)).argmax(axis=1)
            order = order[np.lexsort((ordered.low[np.arange(n), widest[owner]], owner))]
    summary = np.zeros((2 << depth, 3), np.int64)
    return order, Tree(
        points=ordered.low,
        tops=ordered.high,
        labels=labels[order],
        starts=starts,
        low=low,
        high=high,
        summary=summary,
        power=ordered.order,
        reach=ordered.reach,
    )
