"""The distance to one cell, and to the nearest of many."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_robust.core.deadline import Deadline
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
FIRST_POOL = 32
POOL = 1024


class Solution(NamedTuple):
    bound: float  # never above the distance, and equal to it if below the cutoff
    step: np.ndarray
    core: np.ndarray  # the blockers that the bound rests on


class Nearest(NamedTuple):
    lower: float  # no rival's cell is nearer; it equals `distance` unless time ran out
    distance: float  # of the nearest cell that was found, or else the cutoff
    target: int  # that cell's rival, or -1


def make_query(
    index: NeighborIndex,
    balls: Balls,
    row: int,
    distances: np.ndarray,
    blockers: np.ndarray,
    slack: float,
) -> Query:
    """A query whose pool starts with the nearest blockers, in order."""
    pool = np.full(POOL, -1)
    count = min(FIRST_POOL, len(blockers))
    if count:
        nearest = blockers[distances[blockers].argpartition(count - 1)[:count]]
        pool[:count] = nearest[distances[nearest].argsort()]
    excused = np.zeros(len(distances), dtype=bool)
    x = balls.centers[row]
    order = balls.order
    low, high = (end - x for end in balls.limits(row))
    return Query(
        index.points,
        *index.sketch,
        x,
        low,
        high,
        order,
        distances,
        blockers,
        excused,
        pool,
        float(slack),
    )


def solve(
    q: Query, targets: Sequence[int], cutoff: float = math.inf, margin: float = 0.0
) -> Solution:
    """The nearest point at which every target is nearer than every blocker."""
    # Chosen here, outside compiled code, so that a user compiles only the solver they need.
    solver: Callable[..., float] = solve_quadratic if q.order == 2 else solve_linear
    step = np.empty(len(q.x))
    core = np.full(min(len(q.x), MAX_ACTIVE) + 3, -1)
    bound = solver(q, np.array(targets), float(margin), float(cutoff), step, core)
    return Solution(bound, step, core[core >= 0])


def nearest_cell(q: Query, rivals: np.ndarray, cutoff: float, deadline: Deadline) -> Nearest:
    """The nearest rival's cell below the cutoff."""
    best = -1
    bounds = np.zeros(len(rivals))
    target = rivals[q.distances[rivals].argmin()]
    rivals = rivals.copy()
    anchors = q.pool[: min(4, len(q.blockers))]
    while True:
        bound, _, core = solve(q, [target], cutoff)
        if bound < cutoff:
            best = target
            cutoff = bound
        # The blockers of one cell tend to block the cells behind it too.
        count, target = _sift(q, rivals, bounds, target, core, anchors, cutoff)
        if count == 0:
            return Nearest(cutoff, cutoff, best)
        if deadline.expired:
            return Nearest(float(bounds[:count].min()), cutoff, best)
        rivals = rivals[:count]
        anchors = anchors[:0]


@compiled
def pair_bounds(q: Query, rivals: np.ndarray, blockers: np.ndarray, cutoff: float) -> np.ndarray:
    """Lower bounds on the distance to where each rival (row) is nearer than each blocker."""
    bounds = np.empty((len(rivals), len(blockers)))
    normal = np.zeros(len(q.x))
    for row, z in enumerate(rivals):
        for column, i in enumerate(blockers):
            bounds[row, column] = _pair_bound(q, z, i, normal, cutoff)
    return bounds


@compiled
def _pair_bound(q: Query, z: int, i: int, normal: np.ndarray, cutoff: float) -> float:
    stretch = math.sqrt(len(normal)) if q.order > 2 else 1.0
    both = q.distances[z] + q.distances[i]
    gap = q.distances[z] * (1 - 1e-9) - q.distances[i]
    if q.slack > 0:
        gap -= q.slack / max(both, 1e-150)
    triangle = gap / (2 * stretch)
    if triangle >= cutoff:
        return triangle
    # Most rivals end at a bound from the sketch, which reads an eighth of the memory.
    rival = q.sketch[z]
    own = q.sketch[i]
    steepness = 0
    if q.order == 2:
        for j in range(len(rival)):
            span = int(abs(np.int64(rival[j]) - np.int64(own[j]))) + 1
            steepness += span * span
    else:
        for j in range(len(rival)):
            span = int(abs(np.int64(rival[j]) - np.int64(own[j]))) + 1
            steepness = steepness + span if q.order > 2 else max(steepness, span)
    dual_norm = q.grain * (math.sqrt(steepness) if q.order == 2 else steepness)
    if gap * both / 2 > cutoff * dual_norm:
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
    normal = np.zeros(len(q.x))
    count = 0
    likeliest = -1
    least = math.inf
    distances = q.distances
    stretch = math.sqrt(len(normal)) if q.order > 2 else 1.0
    reach = (distances[q.pool[0]] + 2 * stretch * cutoff + math.sqrt(q.slack)) * (1 + 1e-9)
    for row in range(len(rivals)):
        z = rivals[row]
        bound = bounds[row]
        if distances[z] > reach:
            continue
        for blockers in (anchors, core):
            for i in blockers:
                if bound < cutoff:
                    bound = max(bound, _pair_bound(q, z, i, normal, cutoff))
        if bound < cutoff and z != solved:
            rivals[count] = z
            bounds[count] = bound
            count = count + 1
            if bound < least:
                likeliest = z
                least = bound
    return count, likeliest
