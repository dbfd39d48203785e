"""Compiled walks over a conflict graph, whose edges are either listed or found in a tree.

All rest on one step, `_take`: find a neighbour whose key is high enough, and clear that key.
A point is taken once per walk, so on a tree a walk costs a search per point, however many edges
there are. Of the arguments `tree` and `edges` one is None, and Numba compiles its branch away.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from lightning_robust.core.jit import jit
from lightning_robust.neighbors.conflicts.tree import BEST_KEY, BEST_LABEL, OTHER_KEY, Tree
from lightning_robust.threat.footprints import Footprints

NOBODY = -1

compiled = jit()
# Inlined, since a call would count references to every array of the tree.
inlined = njit(inline="always")


class Edges(NamedTuple):
    """The neighbours of point u are `targets[starts[u]:starts[u + 1]]`."""

    starts: np.ndarray
    targets: np.ndarray


@inlined
def _distance(
    points: np.ndarray,
    tops: np.ndarray,
    u: int,
    low: np.ndarray,
    high: np.ndarray,
    box: int,
    power: float,
) -> float:
    """From u's footprint to a box. Rounding is monotone, so nothing in the box comes out nearer."""
    total = largest = 0.0
    for j in range(points.shape[1]):
        gap = max(low[box, j] - tops[u, j], points[u, j] - high[box, j], 0.0)
        largest = max(largest, gap)
        total += gap * gap if power == 2 else gap
    if power == 2:
        return max(math.sqrt(total), largest)  # tiny squares underflow
    return total if power == 1 else largest


def pair_distances(
    points: np.ndarray, first: np.ndarray, second: np.ndarray, power: float
) -> np.ndarray:
    """The float64 distance of each listed pair: the one figure that decides a conflict."""
    return _gaps(points, points, first, second, power)


def pairs_meet(footprints: Footprints, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low, high, power, reach = footprints
    return _gaps(low, high, first, second, power) <= reach


@compiled
def _gaps(
    low: np.ndarray, high: np.ndarray, first: np.ndarray, second: np.ndarray, power: float
) -> np.ndarray:
    gaps = np.empty(len(first))
    for i in range(len(first)):
        gaps[i] = _distance(low, high, first[i], low, high, second[i], power)
    return gaps


@inlined
def _best_key_besides(summary: np.ndarray, node: int, label: int) -> int:
    """The highest key below a node, among the points of other labels."""
    return summary[node, OTHER_KEY if summary[node, BEST_LABEL] == label else BEST_KEY]


@compiled
def _summarise(
    summary: np.ndarray, starts: np.ndarray, labels: np.ndarray, keys: np.ndarray, node: int
) -> bool:
    """Recompute one node's summary, and say whether it changed."""
    leaf = node - (len(starts) - 1)
    best = label = other = 0
    if leaf >= 0:
        for v in range(starts[leaf], starts[leaf + 1]):
            if keys[v] > best:
                other = other if labels[v] == label else best
                best = keys[v]
                label = labels[v]
            elif labels[v] != label:
                other = max(other, keys[v])
    else:
        winner = 2 * node + (summary[2 * node + 1, BEST_KEY] > summary[2 * node, BEST_KEY])
        loser = winner ^ 1
        best = summary[winner, BEST_KEY]
        label = summary[winner, BEST_LABEL]
        other = max(summary[winner, OTHER_KEY], _best_key_besides(summary, loser, label))
    changed = (
        best != summary[node, BEST_KEY]
        or label != summary[node, BEST_LABEL]
        or other != summary[node, OTHER_KEY]
    )
    summary[node, BEST_KEY] = best
    summary[node, BEST_LABEL] = label
    summary[node, OTHER_KEY] = other
    return changed


@compiled
def _arm(tree: Tree | None, edges: Edges | None, keys: np.ndarray) -> np.ndarray:
    """Start a walk with these keys. Returns, per point, where its search will resume."""
    cursors = np.ones(len(keys), np.int64)
    if tree is not None:
        for node in range(len(tree.summary) - 1, 0, -1):
            _summarise(tree.summary, tree.starts, tree.labels, keys, node)
    if edges is not None:
        for u in range(len(keys)):
            cursors[u] = edges.starts[u]
    return cursors


@compiled
def _take(
    tree: Tree | None, edges: Edges | None, keys: np.ndarray, cursors: np.ndarray, u: int, need: int
) -> int:
    """A neighbour of u with a key of at least `need`, which becomes 0. NOBODY if there is none."""
    if edges is not None:
        for i in range(cursors[u], edges.starts[u + 1]):
            v = edges.targets[i]
            if keys[v] >= need:
                keys[v] = 0
                cursors[u] = i + 1
                return v
    if tree is not None:
        points, tops, labels, starts, low, high, summary, power, reach = tree
        leaves = len(starts) - 1
        node = cursors[u]
        while node:
            best = _best_key_besides(summary, node, labels[u])
            if best >= need and _distance(points, tops, u, low, high, node, power) <= reach:
                if node < leaves:
                    node *= 2
                    continue
                for v in range(starts[node - leaves], starts[node - leaves + 1]):
                    wanted = keys[v] >= need and labels[v] != labels[u]
                    if wanted and _distance(points, tops, u, points, tops, v, power) <= reach:
                        keys[v] = 0
                        cursors[u] = node
                        while node and _summarise(summary, starts, labels, keys, node):
                            node //= 2
                        return v
            while node % 2:
                node //= 2
            node += node > 0
    return NOBODY


@compiled
def layer(
    tree: Tree | None, edges: Edges | None, roots: np.ndarray, keys: np.ndarray, mates: np.ndarray
) -> np.ndarray:
    """Breadth-first along alternating paths: each right point's depth from 1, or 0 if unreached.

    `roots` are the unmatched left points, `keys` is 1 on the right side, and `mates[v]` is the
    left point matched to v.
    """
    cursors = _arm(tree, edges, keys)
    depths = np.zeros(len(keys), np.int64)
    queue = np.empty(len(keys), np.int64)
    head = -len(roots)
    tail = 0
    while head < tail:
        if head < 0:
            u = roots[head]
            depth = 1
        else:
            u = mates[queue[head]]
            depth = depths[queue[head]] + 1
        head += 1
        while True:
            v = _take(tree, edges, keys, cursors, u, 1)
            if v == NOBODY:
                break
            depths[v] = depth
            if mates[v] != NOBODY:
                queue[tail] = v
                tail += 1
    return depths


@compiled
def augment(
    tree: Tree | None, edges: Edges | None, roots: np.ndarray, depths: np.ndarray, mates: np.ndarray
) -> None:
    """Flip a maximal set of disjoint augmenting paths through the layers. Uses up `depths`."""
    cursors = _arm(tree, edges, depths)
    path = np.empty(len(depths), np.int64)
    for root in roots:
        length = 0
        while length >= 0:
            u = mates[path[length - 1]] if length else root
            v = _take(tree, edges, depths, cursors, u, length + 1)
            if v == NOBODY:
                length -= 1
                continue
            path[length] = v
            length += 1
            if mates[v] == NOBODY:
                u = root
                for i in range(length):
                    displaced = mates[path[i]]
                    mates[path[i]] = u
                    u = displaced
                break


@compiled
def components(tree: Tree | None, edges: Edges | None, keys: np.ndarray) -> np.ndarray:
    """For each point whose key is 1, the first point of its component among those; else NOBODY."""
    cursors = _arm(tree, edges, keys)
    first = np.full(len(keys), NOBODY)
    stack = np.empty(len(keys), np.int64)
    for root in range(len(keys)):
        if not keys[root]:
            continue
        first[root] = root
        stack[0] = root
        size = 1
        while size:
            size -= 1
            u = stack[size]
            while True:
                v = _take(tree, edges, keys, cursors, u, 1)
                if v == NOBODY:
                    break
                if v != root:
                    first[v] = root
                    stack[size] = v
                    size += 1
    return first


@compiled
def keep_greedily(
    tree: Tree | None, edges: Edges | None, keys: np.ndarray, order: np.ndarray
) -> None:
    """In `order`, let each point whose key is still 1 clear the keys of its neighbours."""
    cursors = _arm(tree, edges, keys)
    for u in order:
        while keys[u] and _take(tree, edges, keys, cursors, u, 1) != NOBODY:
            pass
