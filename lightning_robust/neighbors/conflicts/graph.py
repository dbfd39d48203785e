"""Chooses how to hold the conflict graph, builds it, and refuses one that is too large."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array

from lightning_robust.neighbors.conflicts.screen import MAX_WORK, Screen, screening_work
from lightning_robust.neighbors.conflicts.search import Edges, pair_distances
from lightning_robust.neighbors.conflicts.tree import Tree, build_tree

FEW_FEATURES = 4  # up to here the tree always wins
MAX_TREE_VALUES = 10_000_000
MAX_EDGES = 100_000_000
SAMPLED_PAIRS = 20_000


@dataclass(frozen=True)
class Graph:
    """Joins differently labelled points at distance `reach` or less, in the norm of that `power`.

    Its point i is the caller's point `order[i]`. Either `tree` or `edges` is None.
    """

    order: np.ndarray
    points: np.ndarray
    labels: np.ndarray
    power: float
    reach: float
    tree: Tree | None
    edges: Edges | None


def conflict_graph(
    points: np.ndarray, labels: np.ndarray, power: float, reach: float, progress: bool
) -> Graph:
    """List the edges where there are many features and few enough edges; else build a tree."""
    n, features = points.shape
    if features <= FEW_FEATURES:
        obstacle = f"the limit is {MAX_TREE_VALUES // features:,} points"
    elif screening_work(points, labels) > MAX_WORK:
        obstacle = f"comparing all pairs takes more than the limit of {MAX_WORK:.0e} operations"
        if features > 2 * FEW_FEATURES:
            raise _too_large(points, obstacle)
    elif (edges := _estimate_edges(points, labels, power, reach)) > MAX_EDGES:
        obstacle = f"about {edges:.1e} pairs conflict at this radius, above {MAX_EDGES:.0e}"
    else:
        order = np.argsort(labels, kind="stable")
        screen = Screen(points[order], labels[order], power)
        listed = _list_edges(screen, reach, progress)
        return Graph(order, screen.points, screen.labels, power, reach, None, listed)
    if n * features > MAX_TREE_VALUES:
        raise _too_large(points, obstacle)
    order, tree = build_tree(points, labels, power, reach)
    return Graph(order, tree.points, tree.labels, power, reach, tree, None)


def _too_large(points: np.ndarray, obstacle: str) -> ValueError:
    return ValueError(
        f"cannot prune {len(points):,} points of {points.shape[1]:,} features: {obstacle}. "
        "Prune a random subset."
    )


def _estimate_edges(points: np.ndarray, labels: np.ndarray, power: float, reach: float) -> float:
    pairs = len(points) ** 2 / 2
    first, second = np.random.default_rng(0).integers(len(points), size=(2, SAMPLED_PAIRS))
    close = pair_distances(points, first, second, power) <= reach
    return pairs * float(np.mean(close & (labels[first] != labels[second])))


def _list_edges(screen: Screen, reach: float, progress: bool) -> Edges:
    blocks = screen.blocks(progress)
    pairs = np.hstack([np.array(screen.within(*block, reach), np.int32) for block in blocks])
    n = len(screen.points)
    upper = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(n, n)).tocsr()
    del pairs
    both = upper + upper.T
    return Edges(both.indptr, both.indices)
