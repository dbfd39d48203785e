"""The L2 distance to a cell, by Newton's method on the dual, adding constraints lazily.

For given multipliers the best step is their sum of normals, clipped to the box. So the box adds
no constraints, and the systems are as small as the number of active neighbours.
"""

import math

import numpy as np

from lightning_robust.neighbors.cells.constraints import Query, certify, compiled, most_violated


@compiled
def solve_quadratic(
    q: Query, targets: np.ndarray, margin: float, cutoff: float, step: np.ndarray, core: np.ndarray
) -> float:
    """As `solve_linear`, under L2."""
    d = len(step)
    slots = len(core)
    normals = np.empty((slots, d))
    total = np.zeros(d)
    turn = np.zeros(d)
    needs = np.zeros(slots)
    multipliers = np.zeros(slots)
    direction = np.zeros(slots)
    rows = 0
    bound = 0.0
    residual = math.inf
    tiny = 1e-13 * q.distances[targets[0]]

    for _ in range(1000 + 50 * d):
        for j in range(d):
            step[j] = min(max(total[j], q.low[j]), q.high[j])
        previous = residual
        residual = 0.0
        for i in range(rows):
            direction[i] = _shortfall(normals[i], needs[i], step)
            residual = max(residual, abs(direction[i]))
        if residual <= tiny or previous / 2 <= residual <= 1e4 * tiny:
            if rows == slots:
                break
            core[rows], needs[rows] = most_violated(q, targets, margin, step, normals[rows])
            direction[rows] = _shortfall(normals[rows], needs[rows], step)
            if core[rows] < 0 or direction[rows] <= 10 * residual:
                break
            multipliers[rows] = 0.0
            rows = rows + 1
            residual = math.inf

        _solve_in_place(q, normals, total, direction[:rows])
        longest = 1.0
        blocking = -1
        pull = 0.0
        for j in range(d):
            turn[j] = 0.0
        for i in range(rows):
            if multipliers[i] + longest * direction[i] < 0:
                longest = -multipliers[i] / direction[i]
                blocking = i
            pull += direction[i] * needs[i]
            for j in range(d):
                turn[j] += direction[i] * normals[i, j]
        length = _line_search(q, total, turn, pull, longest)
        for i in range(rows):
            multipliers[i] += length * direction[i]
        if blocking >= 0 and length == longest:
            rows -= 1
            needs[blocking] = needs[rows]
            multipliers[blocking] = multipliers[rows]
            core[blocking] = core[rows]
            core[rows] = -1
            for j in range(d):
                normals[blocking, j] = normals[rows, j]
        bound = certify(q, normals, needs, multipliers[:rows], total, cutoff)
        if bound >= cutoff:
            break
    return bound


@compiled
def _shortfall(normal: np.ndarray, need: float, step: np.ndarray) -> float:
    for j in range(len(step)):
        need -= normal[j] * step[j]
    return need


@compiled
def _solve_in_place(q: Query, normals: np.ndarray, total: np.ndarray, side: np.ndarray) -> None:
    """Divide `side` by the normals' Gram matrix over the unclipped coordinates (Cholesky)."""
    rows = len(side)
    d = len(total)
    factor = np.empty((rows, rows))
    free = np.zeros(d)
    for i in range(rows):
        for j in range(d):
            free[j] = normals[i, j] * ((q.low[j] <= total[j]) & (total[j] <= q.high[j]))
        for other in range(i + 1):
            entry = 0.0
            for j in range(d):
                entry += free[j] * normals[other, j]
            for j in range(other):
                entry -= factor[i, j] * factor[other, j]
            if other < i:
                factor[i, other] = entry / factor[other, other]
                side[i] -= factor[i, other] * side[other]
            else:  # a dependent row gives a long direction, which ends when another row drops
                factor[i, i] = math.sqrt(max(entry, 1e-13))
                side[i] /= factor[i, i]
    for i in range(rows - 1, -1, -1):
        for other in range(i + 1, rows):
            side[i] -= factor[other, i] * side[other]
        side[i] /= factor[i, i]


@compiled
def _line_search(
    q: Query, total: np.ndarray, turn: np.ndarray, pull: float, longest: float
) -> float:
    """Maximise the dual up to `longest`. Its slope is piecewise linear and falling."""
    start = 0.0
    end = longest
    length = longest
    for _ in range(100):
        slope = pull
        curvature = 0.0
        size = 0.0
        for j in range(len(total)):
            free = total[j] + length * turn[j]
            clipped = min(max(free, q.low[j]), q.high[j])
            slope -= turn[j] * clipped
            size += abs(turn[j] * clipped)
            curvature += turn[j] * turn[j] * (free == clipped)
        if abs(slope) <= 1e-14 * size or (slope > 0 and length == longest):
            break
        start, end = (length, end) if slope > 0 else (start, length)
        length += slope / curvature
        if not start < length < end:
            length = (start + end) / 2
    return length
