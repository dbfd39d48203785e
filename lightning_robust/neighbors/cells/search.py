"""The distance to one cell, and to the nearest of many."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_robust.neighbors.cells.constraints import (
    Query,
    bisector,
    compiled,
    halfspace_distance,
)
from lightning_robust.neighbors.cells.newton import solve_quadratic
from lightning_robust.neighbors.cells.simplex import solve_linear
from lightning_robust.neighbors.index import NeighborIndex
from lightning_robust.threat.balls import Balls

MAX_ACTIVE = 2000  # constraints that one solution may rest on
FIRST_POOL, POOL = 32, 1024


class Solution(NamedTuple):
    bound: float  # never above the distance, and equal to it if below the cutoff
    step: np.ndarray
    core: np.ndarray  # the blockers that the bound rests on


def make_query(
    index: NeighborIndex, balls: Balls, row: int, distances: np.ndarray, blockers: np.ndarray
) -> Query:
    """A query whose pool starts with the nearest blockers, in order."""
    pool, count = np.full(POOL, -1), min(FIRST_POOL, len(blockers))
    if count:
        nearest = blockers[distances[blockers].argpartition(count - 1)[:count]]
        pool[:count] = nearest[distances[nearest].argsort()]
    excused = np.zeros(len(distances), dtype=bool)
    x, order = balls.centers[row], balls.order
    low, high = (end - x for end in balls.limits(row))
    return Query(
        index.points, *index.sketch, x, low, high, order, distances, blockers, excused, pool
    )


def solve(
    q: Query, targets: Sequence[int], cutoff: float = math.inf, margin: float = 0.0
) -> Solution:
    """The nearest point at which every target is nearer than every blocker."""
    # Chosen here, outside compiled code, so that a user compiles only the solver they need.
    solver: Callable[..., float] = solve_quadratic if q.order == 2 else solve_linear
    step, core = np.empty(len(q.x)), np.full(min(len(q.x), MAX_ACTIVE) + 3, -1)
    bound = solver(q, np.array(targets), float(margin), float(cutoff), step, core)
    return Solution(bound, step, core[core >= 0])


def nearest_cell(q: Query, rivals: np.ndarray, cutoff: float) -> tuple[float, int]:
    """The distance to the nearest rival's cell, and that rival; or else (cutoff, -1)."""
    best, bounds, target = -1, np.zeros(len(rivals)), rivals[q.distances[rivals].argmin()]
    rivals, anchors = rivals.copy(), q.pool[: min(4, len(q.blockers))]
    while True:
        bound, _, core = solve(q, [target], cutoff)
        if bound < cutoff:
            best, cutoff = target, bound
        # The blockers of one cell tend to block the cells behind it too.
        count, target = _sift(q, rivals, bounds, target, core, anchors, cutoff)
        if count == 0:
            return cutoff, best
        rivals, anchors = rivals[:count], anchors[:0]


@compiled
def pair_bounds(q: Query, rivals: np.ndarray, blockers: np.ndarray, cutoff: float) -> np.ndarray:
    """Lower bounds on the distance to where each rival (row) is nearer than each blocker."""
    bounds, normal = np.empty((len(rivals), len(blockers))), np.zeros(len(q.x))
    for row, z in enumerate(rivals):
        for column, i in enumerate(blockers):
            bounds[row, column] = _pair_bound(q, z, i, normal, cutoff)
    return bounds


@compiled
def _pair_bound(q: Query, z: int, i: int, normal: np.ndarray, cutoff: float) -> float:
    stretch = math.sqrt(len(normal)) if q.order > 2 else 1.0
    triangle = (q.distances[z] * (1 - 1e-9) - q.distances[i]) / (2 * stretch)
    if triangle >= cutoff:
        return triangle
    # Most rivals end at a bound from the sketch, which reads an eighth of the memory.
    rival, own, steepness = q.sketch[z], q.sketch[i], 0
    if q.order == 2:
        for j in range(len(rival)):
            span = int(abs(np.int64(rival[j]) - np.int64(own[j]))) + 1
            steepness += span * span
    else:
        for j in range(len(rival)):
            span = int(abs(np.int64(rival[j]) - np.int64(own[j]))) + 1
            steepness = steepness + span if q.order > 2 else max(steepness, span)
    dual_norm = q.grain * (math.sqrt(steepness) if q.order == 2 else steepness)
    if triangle * stretch * (q.distances[z] + q.distances[i]) > cutoff * dual_norm:
        return cutoff
    return halfspace_distance(q, normal, bisector(q, z, i, normal), cutoff)


@compiled
def _sift(
    q: Query,
    rivals: np.ndarray,
    bounds: np.ndarray,
    solved: int,
    core: np.ndarray,
    anchors: np.ndarray,
    cutoff: float,
) -> tuple[int, int]:
    """Keep in front the rivals still below the cutoff. Return their count and the likeliest."""
    normal, count, likeliest, least = np.zeros(len(q.x)), 0, -1, math.inf
    distances, stretch = q.distances, math.sqrt(len(normal)) if q.order > 2 else 1.0
    reach = (distances[q.pool[0]] + 2 * stretch * cutoff) * (1 + 1e-9)
    for row in range(len(rivals)):
        z, bound = rivals[row], bounds[row]
        if distances[z] > reach:
            continue
        for blockers in (anchors, core):
            for i in blockers:
                if bound < cutoff:
                    bound = max(bound, _pair_bound(q, z, i, normal, cutoff))
        if bound < cutoff and z != solved:
            rivals[count], bounds[count], count = z, bound, count + 1
            if bound < least:
                likeliest, least = z, bound
    return count, likeliest
