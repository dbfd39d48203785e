"""The smallest distance between classes."""

import math
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from lightning_robust.neighbors.arrays import as_labels, as_points
from lightning_robust.threat import NORM_ORDERS, Threat

TREE_FEATURES = 8
QUERIES_AT_ONCE = 1024


def separation(x: Any, y: Any, norm: str = "linf", *, progress: bool = True) -> float:
    """The exact smallest distance between differently labelled points; infinite for one class.

    Pruning drops nothing exactly when the radius is below half of it.

    Args:
        x: (N, ...) points, as a tensor or an array.
        y: (N,) class indices.
        norm: "linf", "l2" or "l1".
        progress: Whether to show a bar once the work has taken two seconds.

    >>> separation([[0, 0], [1, 1], [4, 5]], [0, 0, 1], norm="l2")
    5.0
    """
    power = NORM_ORDERS[Threat(norm, 0).norm]
    points = as_points(x)
    classes, labels = np.unique(as_labels(y, len(points)), return_inverse=True)
    if len(classes) < 2:
        return math.inf
    if points.shape[1] <= TREE_FEATURES:
        return _by_tree(points, labels, power)
    return _by_screen(points, labels, power, progress)


def _by_tree(points: np.ndarray, labels: np.ndarray, power: float) -> float:
    from lightning_robust.neighbors.conflicts.search import pair_distances

    best = math.inf
    # Two labels differ in some bit, so a search per bit covers all pairs of classes.
    for bit in range(int(labels.max()).bit_length()):
        side = (labels >> bit) % 2 == 1
        queries = np.flatnonzero(side)
        others = np.flatnonzero(~side)
        # A k-d tree cannot split copies of a point, and would scan them all.
        distinct, firsts = np.unique(points[others], axis=0, return_index=True)
        tree = KDTree(distinct)
        for start in range(0, len(queries), QUERIES_AT_ONCE):
            chunk = queries[start : start + QUERIES_AT_ONCE]
            _, nearest = tree.query(points[chunk], p=power, distance_upper_bound=best * (1 + 1e-9))
            found = nearest < len(distinct)
            distances = pair_distances(points, chunk[found], others[firsts[nearest[found]]], power)
            best = float(distances.min(initial=best))
    return best


def _by_screen(points: np.ndarray, labels: np.ndarray, power: float, progress: bool) -> float:
    from lightning_robust.neighbors.conflicts.screen import MAX_WORK, Screen, screening_work
    from lightning_robust.neighbors.conflicts.search import pair_distances

    if screening_work(points, labels) > MAX_WORK:
        raise ValueError(
            f"comparing all pairs of {len(points):,} points of {points.shape[1]:,} features takes "
            f"more than the limit of {MAX_WORK:.0e} operations. Use a random subset."
        )
    order = np.argsort(labels, kind="stable")
    screen = Screen(points[order], labels[order], power)
    best = math.inf
    for i, j, lower in screen.blocks(progress):
        # The block's likeliest pair first, so that few others remain to be measured.
        row, column = np.divmod([lower.argmin()], lower.shape[1])
        best = float(pair_distances(screen.points, i + row, j + column, power).min(initial=best))
        rivals = screen.within(i, j, lower, best)
        best = float(pair_distances(screen.points, *rivals, power).min(initial=best))
        if best == 0:
            break
    return best
