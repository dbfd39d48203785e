"""A large independent set for three classes or more, and a bound on the largest."""

import numpy as np
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import coo_array
from tqdm.auto import tqdm

from lightning_robust.neighbors.conflicts import search
from lightning_robust.neighbors.conflicts.graph import Graph
from lightning_robust.neighbors.conflicts.matching import independent_sides

SMALL_COMPONENT = 100  # distinct points
MAX_BRANCHES = 1000  # not seconds, so that the result is the same on every machine
MAX_SWEEPS = 10
MAX_SWEPT_CLASSES = 200


def independent_set(graph: Graph, bar: tqdm) -> tuple[np.ndarray, int]:
    """A maximal independent set, and a number of points that no independent set exceeds."""
    # Matching the graph against a copy of itself solves the linear relaxation in 0, ½ and 1.
    # Some largest set holds all the 1s and none of the 0s (Nemhauser and Trotter, 1975), and it
    # holds at most half of each component of the rest.
    everything = np.ones(len(graph.labels), bool)
    left, right = independent_sides(graph, everything, everything, bar)
    certain = left & right
    undecided = left ^ right
    keep = certain | _sweep_classes(graph, undecided, bar)
    bound = int(certain.sum())
    for members in _components(graph, undecided):
        most = len(members) // 2
        if keep[members].sum() < most and (best := _solve_small(graph, members)) is not None:
            keep[members] = best
            most = int(best.sum())
            bar.update()
        bound += most
    keys = everything.astype(np.int64)
    search.keep_greedily(graph.tree, graph.edges, keys, np.argsort(~keep, kind="stable"))
    return keys > 0, bound


def _sweep_classes(graph: Graph, candidates: np.ndarray, bar: tqdm) -> np.ndarray:
    """Local search: a whole class against the rest of the set is a two-class problem."""
    classes, sizes = np.unique(graph.labels[candidates], return_counts=True)
    keep = np.zeros_like(candidates)
    for _ in range(MAX_SWEEPS):
        before = keep.sum()
        for label in classes[np.argsort(-sizes, kind="stable")][:MAX_SWEPT_CLASSES]:
            own = graph.labels == label
            others, added = independent_sides(graph, keep & ~own, candidates & own, bar)
            keep = others | added
        if keep.sum() == before:
            break
    return keep


def _components(graph: Graph, mask: np.ndarray) -> list[np.ndarray]:
    first = search.components(graph.tree, graph.edges, mask.astype(np.int64))
    members = np.flatnonzero(mask)[np.argsort(first[mask], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(first[members])) + 1)


def _solve_small(graph: Graph, members: np.ndarray) -> np.ndarray | None:
    """Which members a largest independent set keeps, or None if that is too hard to prove."""
    # Copies of a point with one label stand or fall together, so they are one weighted point.
    copies: dict[tuple[int, bytes], int] = {}
    group = np.empty(len(members), np.int64)
    for i, u in enumerate(members):
        corners = graph.footprints.low[u].tobytes() + graph.footprints.high[u].tobytes()
        group[i] = copies.setdefault((graph.labels[u], corners), len(copies))
        if len(copies) > SMALL_COMPONENT:
            return None
    _, firsts, weights = np.unique(group, return_index=True, return_counts=True)
    pairs = np.array(np.triu_indices(len(weights), 1))
    u, v = members[firsts][pairs]
    close = search.pairs_meet(graph.footprints, u, v)
    ends = pairs[:, close & (graph.labels[u] != graph.labels[v])].T.ravel()
    incidence = coo_array((np.ones(len(ends)), (np.arange(len(ends)) // 2, ends)))
    solution = milp(
        -weights,
        integrality=1,
        bounds=(0, 1),
        constraints=LinearConstraint(incidence, ub=1),
        options={"node_limit": MAX_BRANCHES, "mip_rel_gap": 0},
    )
    return solution.x[group] > 0.5 if solution.success else None
