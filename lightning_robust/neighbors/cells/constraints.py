"""The half-spaces that bound a cell, and the lower bounds that they prove.

A cell is where every target point is nearer than every blocking point. The solvers only propose
multipliers. `certify` turns any multipliers into a lower bound, however inaccurate they are.
"""

import math
from typing import NamedTuple

import numpy as np

from lightning_robust.core.jit import jit

compiled = jit(error_model="numpy", fastmath={"reassoc", "contract", "nsz"})

ROUNDING = 1e-13  # every constraint is relaxed by this share of the squared distances in it
FEASIBLE = 1e-11  # a smaller violation, as a share of the same, counts as none


class Query(NamedTuple):
    """One input, and the training points that keep it safe."""

    points: np.ndarray
    sketch: np.ndarray  # the points, rounded to one byte a feature
    grain: float  # the sketch's unit of length
    x: np.ndarray
    low: np.ndarray  # the box around x, as limits on the step: low <= 0 <= high
    high: np.ndarray
    order: float  # of the threat's norm
    distances: np.ndarray  # Euclidean, from x to every point
    blockers: np.ndarray
    excused: np.ndarray  # a mask on the points: blockers that may be nearer than the targets
    pool: np.ndarray  # the blockers to try first, ended by -1; it grows as others turn up
    slack: float  # a target counts as nearer even if its squared distance is this much greater


@compiled
def halfspace_distance(q: Query, normal: np.ndarray, need: float, cutoff: float) -> float:
    """The shortest step in the box with normal · step >= need, or a lower bound >= cutoff."""
    if need <= 0:
        return 0.0
    low = q.low
    high = q.high
    if q.order == 1:  # spend on the steepest coordinates first
        length = 0.0
        ceiling = math.inf
        while length < cutoff:
            steepest = 0.0
            room = 0.0
            for j in range(len(normal)):
                slope = abs(normal[j])
                if steepest <= slope < ceiling:
                    room = (room if slope == steepest else 0) + (
                        high[j] if normal[j] > 0 else -low[j]
                    )
                    steepest = slope
            if steepest == 0:
                return math.inf
            if need <= steepest * room:
                return length + need / steepest
            length = length + room
            need = need - steepest * room
            ceiling = steepest
        return length
    # Coordinates move at one speed (L∞) or at their slope (L2) until they meet the box. The gain
    # is concave in time, so Newton's method rises to the answer, and every iterate is a bound.
    euclidean = q.order == 2
    time = 0.0
    length = 0.0
    for _ in range(100):
        gained = 0.0
        rate = 0.0
        spent = 0.0
        for j in range(len(normal)):
            slope = abs(normal[j])
            above = high[j]
            below = -low[j]
            room = above if normal[j] > 0 else below
            speed = slope if euclidean else 1.0
            stopped = room <= time * speed
            moved = room if stopped else 0.0
            gained += slope * moved
            spent += moved * moved
            rate += 0.0 if stopped else slope * speed
        if rate == 0:
            return math.inf if gained < need else length
        previous = time
        time = (need - gained) / rate
        if time <= previous * (1 + 1e-14):
            break
        length = math.sqrt(spent + time * time * rate) if euclidean else time
        if length >= cutoff:
            break
    return length


# Regrouping its sums would undo their centring on x, and overstate a radius far from the origin.
@jit(error_model="numpy", fastmath=False)
def bisector(q: Query, target: int, blocker: int, normal: np.ndarray) -> float:
    """Fill `normal` and return `need`: the target is nearer where normal · step >= need."""
    z = q.points[target]
    own = q.points[blocker]
    x = q.x
    need = 0.0
    for j in range(len(x)):
        normal[j] = z[j] - own[j]
        need += normal[j] * ((z[j] - x[j]) + (own[j] - x[j]))
    far = q.distances[target]
    near = q.distances[blocker]
    return (need - q.slack) / 2 - ROUNDING * (far * far + near * near)


@compiled
def squared_distance(q: Query, point: int, step: np.ndarray) -> float:
    z = q.points[point]
    x = q.x
    total = 0.0
    for j in range(len(x)):
        offset = (z[j] - x[j]) - step[j]
        total += offset * offset
    return total


@compiled
def most_violated(
    q: Query, targets: np.ndarray, margin: float, step: np.ndarray, normal: np.ndarray
) -> tuple[int, float]:
    """The blocker that most keeps x + step out of the cell, or -1, and its unit half-space.

    Each target must be nearer by `margin`, in squared distance.
    """
    target = -1
    farthest = -1.0
    scale = 0.0
    moved = 0.0
    for z in targets:
        squared = squared_distance(q, z, step)
        if squared > farthest or (squared == farthest and z > target):
            target = z
            farthest = squared
        scale = max(scale, q.distances[z])
    for j in range(len(step)):
        moved += step[j] * step[j]
    reach = (math.sqrt(farthest + margin) + math.sqrt(moved)) * (1 + 1e-9)
    worst = -1
    nearest = farthest + margin - q.slack - FEASIBLE * scale * scale
    pooled = 0
    for everyone in (False, True):
        for i in q.blockers if everyone else q.pool:
            if i < 0:
                break
            if not everyone:
                pooled += 1
            if q.excused[i] or q.distances[i] > reach:
                continue
            squared = squared_distance(q, i, step)
            if squared == farthest and q.slack == 0:
                differences = 0
                for j in range(len(step)):
                    differences += q.points[i, j] != q.points[target, j]
                if differences == 0 and i > target:
                    continue
                if differences == 0:  # an earlier copy of the target wins everywhere
                    squared = -1.0
            if squared < nearest:
                worst = i
                nearest = squared
                if everyone and pooled < len(q.pool):
                    q.pool[pooled] = i
                    pooled += 1
        if worst >= 0:
            need = bisector(q, target, worst, normal) + margin / 2
            size = 0.0
            for j in range(len(normal)):
                size += normal[j] * normal[j]
            if size == 0:
                return worst, 1.0
            for j in range(len(normal)):
                normal[j] /= math.sqrt(size)
            return worst, need / math.sqrt(size)
    return -1, 0.0


@compiled
def certify(
    q: Query,
    normals: np.ndarray,
    needs: np.ndarray,
    multipliers: np.ndarray,
    total: np.ndarray,
    cutoff: float,
) -> float:
    """The distance to a weighted sum of half-spaces, which holds the cell. Fills `total`."""
    need = 0.0
    for j in range(len(total)):
        total[j] = 0.0
    for i in range(len(multipliers)):
        weight = multipliers[i]
        if weight > 0:
            need += weight * needs[i]
            for j in range(len(total)):
                total[j] += weight * normals[i, j]
    return halfspace_distance(q, total, need, cutoff)
