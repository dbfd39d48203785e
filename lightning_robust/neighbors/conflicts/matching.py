"""The largest independent set between two sides of a conflict graph."""

import numpy as np
from tqdm.auto import tqdm

from lightning_robust.neighbors.conflicts.graph import Graph
from lightning_robust.neighbors.conflicts.search import NOBODY, augment, layer


def independent_sides(
    graph: Graph, left: np.ndarray, right: np.ndarray, bar: tqdm
) -> tuple[np.ndarray, np.ndarray]:
    """The parts of two masks, as large together as can be, with no edge from one to the other.

    By König's theorem: the left points that an alternating path reaches from an unmatched one,
    and the right points that none reaches. Of all the largest answers, it has most right points.
    """
    mates, reached = maximum_matching(graph, left, right, bar)
    return _without(left, mates[~reached]), right & ~reached


def maximum_matching(
    graph: Graph, left: np.ndarray, right: np.ndarray, bar: tqdm
) -> tuple[np.ndarray, np.ndarray]:
    """Each right point's mate or NOBODY, and whether an alternating path reaches that point.

    Hopcroft and Karp's algorithm, except that a phase takes paths of every length.
    """
    mates = np.full(len(left), NOBODY)
    while True:
        roots = np.flatnonzero(_without(left, mates))
        depths = layer(graph.tree, graph.edges, roots, right.astype(np.int64), mates)
        if (mates[depths > 0] != NOBODY).all():
            return mates, depths > 0
        augment(graph.tree, graph.edges, roots, depths, mates)
        bar.update()


def _without(mask: np.ndarray, points: np.ndarray) -> np.ndarray:
    rest = mask.copy()
    rest[points[points != NOBODY]] = False
    return rest
