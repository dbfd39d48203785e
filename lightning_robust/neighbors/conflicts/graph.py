"""Chooses how to hold the conflict graph, builds it, and refuses one that is too large."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array

from lightning_robust.neighbors.conflicts.screen import (
    MAX_WORK,
    PAIR_OVERHEAD,
    Screen,
    screening_work,
)
from lightning_robust.neighbors.conflicts.search import Edges, pairs_meet
from lightning_robust.neighbors.conflicts.sweep import Sweep
from lightning_robust.neighbors.conflicts.tree import Tree, build_tree
from lightning_robust.threat.footprints import Footprints

FEW_FEATURES = 4  # up to here the tree always wins
MAX_TREE_VALUES = 10_000_000
MAX_EDGES = 100_000_000
SAMPLED_PAIRS = 20_000


@dataclass(frozen=True)
class Graph:
    """Joins differently labelled points whose regions meet.

    Its point i is the caller's point `order[i]`. Either `tree` or `edges` is None.
    """

    order: np.ndarray
    footprints: Footprints
    labels: np.ndarray
    tree: Tree | None
    edges: Edges | None


def conflict_graph(footprints: Footprints, labels: np.ndarray, progress: bool) -> Graph:
    """List the edges where there are many features and few enough edges; else build a tree."""
    n, features = footprints.low.shape
    sweep = None if footprints.are_points or features <= FEW_FEATURES else Sweep(footprints)
    work = sweep.pairs * PAIR_OVERHEAD if sweep else screening_work(footprints.low, labels)
    if features <= FEW_FEATURES:
        obstacle = f"the limit is {MAX_TREE_VALUES // features:,} points"
    elif work > MAX_WORK:
        obstacle = f"comparing all pairs takes more than the limit of {MAX_WORK:.0e} operations"
        if features > 2 * FEW_FEATURES:
            raise _too_large(footprints.low, obstacle)
    elif (edges := _estimate_edges(footprints, labels)) > MAX_EDGES:
        obstacle = f"about {edges:.1e} pairs conflict at this radius, above {MAX_EDGES:.0e}"
    elif sweep:
        labels = labels[sweep.order]
        return Graph(
            sweep.order, sweep.boxes, labels, None, _edges(sweep.conflicts(labels, progress), n)
        )
    else:
        order = np.argsort(labels, kind="stable")
        footprints = footprints.rows(order)
        labels = labels[order]
        return Graph(
            order, footprints, labels, None, _edges(_screened(footprints, labels, progress), n)
        )
    if n * features > MAX_TREE_VALUES:
        raise _too_large(footprints.low, obstacle)
    order, tree = build_tree(footprints, labels)
    return Graph(
        order, footprints._replace(low=tree.points, high=tree.tops), tree.labels, tree, None
    )


def _too_large(points: np.ndarray, obstacle: str) -> ValueError:
    return ValueError(
        f"cannot prune {len(points):,} points of {points.shape[1]:,} features: {obstacle}. "
        "Prune a random subset."
    )


def _estimate_edges(footprints: Footprints, labels: np.ndarray) -> float:
    first, second = np.random.default_rng(0).integers(len(labels), size=(2, SAMPLED_PAIRS))
    joined = pairs_meet(footprints, first, second) & (labels[first] != labels[second])
    return len(labels) ** 2 / 2 * float(joined.mean())


def _screened(footprints: Footprints, labels: np.ndarray, progress: bool) -> np.ndarray:
    screen = Screen(footprints.low, labels, footprints.order)
    found = (screen.within(*block, footprints.reach) for block in screen.blocks(progress))
    return np.hstack([np.array(pairs, np.int32) for pairs in found])


def _edges(pairs: np.ndarray, n: int) -> Edges:
    upper = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(n, n)).tocsr()
    del pairs
    both = upper + upper.T
    return Edges(both.indptr, both.indices)
