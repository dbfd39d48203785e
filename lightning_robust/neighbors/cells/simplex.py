"""The L∞ or L1 distance to a cell, by a dual simplex method that adds constraints lazily.

The variables are the step (split by sign under L1), a violation v shared by all constraints, and
one surplus per constraint. Under L1 the cost is the norm, and v is prohibitive. Under L∞ the cost
is v, within a cube whose radius is raised to the certified bound after every pivot.
"""

import math

import numpy as np

from lightning_robust.neighbors.cells.constraints import Query, certify, compiled, most_violated


@compiled
def solve_linear(
    q: Query, targets: np.ndarray, margin: float, cutoff: float, step: np.ndarray, core: np.ndarray
) -> float:
    """A lower bound on the distance, which is exact if below `cutoff`.

    Fills `step`, and `core` with the blockers that the bound rests on, padded with -1.
    """
    d = len(step)
    slots = len(core)
    cube = q.order > 1
    n = d + 1 if cube else 2 * d + 1
    # Row 0 holds the reduced costs; each other row, a basic variable in terms of the nonbasic.
    tableau = np.empty((slots + 1, n))
    normals = np.empty((slots, d))
    needs = np.zeros(slots)
    multipliers = np.zeros(slots)
    value = np.zeros(n + slots)
    lower = np.zeros(n + slots)
    upper = np.zeros(n + slots)
    move = np.zeros(n)
    ratios = np.zeros(n)
    gains = np.zeros(n)
    total = np.zeros(d)
    basic = np.empty(slots + 1, np.int64)
    nonbasic = np.arange(n)
    columns = np.arange(n)
    for j in range(n - 1):
        tableau[0, j] = 0.0 if cube else 1.0
        upper[j] = 0.0 if cube else q.high[j] if j < d else -q.low[j - d]
    for j in range(n - 1, n + slots):
        upper[j] = math.inf
    tableau[0, n - 1], lower[n - 1] = (1.0, -math.inf) if cube else (1e9, 0.0)
    rows = 1
    bound = 0.0
    radius = 0.0
    tiny = 1e-13 * q.distances[targets[0]]

    for _ in range(1000 + 50 * d):
        for j in range(d):
            step[j] = value[j] if cube else value[j] - value[d + j]
        row = 0
        gap = tiny
        for i in range(1, rows):
            excess = max(lower[basic[i]] - value[basic[i]], value[basic[i]] - upper[basic[i]])
            if excess > gap:
                row = i
                gap = excess
        if row == 0:
            slot = 0
            while slot < slots and core[slot] >= 0:
                slot += 1
            if slot == slots or rows > slots:
                break
            normal = normals[slot]
            core[slot], needs[slot] = most_violated(q, targets, margin, step, normal)
            gap = needs[slot] - value[n - 1]
            for j in range(d):
                gap -= normal[j] * step[j]
            if core[slot] < 0 or gap <= 0:
                break
            row = rows
            rows = rows + 1
            basic[row] = n + slot
            value[n + slot] = -gap
            for j in range(n):
                tableau[row, j] = _coefficient(normal, nonbasic[j], n)
            for i in range(1, row):
                factor = _coefficient(normal, basic[i], n)
                for j in range(n):
                    tableau[row, j] += factor * tableau[i, j]

        leaving = basic[row]
        sign = 1.0 if value[leaving] < lower[leaving] else -1.0
        count = 0
        for j in range(n):
            slope = sign * tableau[row, j]
            variable = nonbasic[j]
            room = (upper[variable] if slope > 0 else lower[variable]) - value[variable]
            if abs(slope) > 1e-10 and slope * room > 0:
                # Costs are kept slightly off zero, and unequal, so that ties cannot cycle.
                cost = max(tableau[0, j] if slope > 0 else -tableau[0, j], 1e-13 * (1 + j / n))
                tableau[0, j] = cost if slope > 0 else -cost
                ratios[j] = cost / abs(slope)
                gains[j] = slope * room
                columns[count] = j
                count += 1
        flips = _cheapest(columns, count, ratios, gains, gap)
        if flips == count:
            break
        for j in columns[:flips]:
            variable = nonbasic[j]
            gap = gap - gains[j]
            end = upper[variable] if sign * tableau[row, j] > 0 else lower[variable]
            # Exactly at its bound: with any room left, it would seem to have a cost of wrong sign.
            move[j] = end - value[variable]
            value[variable] = end
        column = columns[flips]
        move[column] = gap / (sign * tableau[row, column])
        value[nonbasic[column]] += move[column]
        _follow(tableau, rows, basic, value, move)
        value[leaving] = lower[leaving] if sign > 0 else upper[leaving]
        _pivot(tableau, rows, row, column)
        basic[row] = nonbasic[column]
        nonbasic[column] = leaving
        if basic[row] >= n:  # a constraint with a surplus is dropped; it returns if violated
            core[basic[row] - n] = -1
            multipliers[basic[row] - n] = 0.0
            rows -= 1
            basic[row] = basic[rows]
            for j in range(n):
                tableau[row, j] = tableau[rows, j]

        for j in range(n):
            if nonbasic[j] >= n:
                multipliers[nonbasic[j] - n] = tableau[0, j]
        bound = certify(q, normals, needs, multipliers, total, cutoff)
        if bound >= cutoff:
            return bound
        if cube:
            radius = max(radius, bound)
            for j in range(d):
                lower[j] = max(q.low[j], -radius)
                upper[j] = min(q.high[j], radius)
            for j in range(n):
                variable = nonbasic[j]
                if variable < d and abs(tableau[0, j]) > 1e-11:
                    end = lower[variable] if tableau[0, j] > 0 else upper[variable]
                    move[j] = end - value[variable]
                    value[variable] = end
            _follow(tableau, rows, basic, value, move)
    return bound


@compiled
def _coefficient(normal: np.ndarray, variable: int, n: int) -> float:
    if variable >= n - 1:
        return 1.0 if variable == n - 1 else 0.0
    return normal[variable] if variable < len(normal) else -normal[variable - len(normal)]


@compiled
def _cheapest(
    columns: np.ndarray, count: int, ratios: np.ndarray, gains: np.ndarray, gap: float
) -> int:
    """Quickselect: put first the cheapest columns whose gains stay below the gap; count them."""
    start = 0
    end = count
    while start < end:
        middle = (start + end) // 2
        pivot = columns[middle]
        columns[middle] = columns[end - 1]
        split = start
        gained = 0.0
        for i in range(start, end - 1):
            column = columns[i]
            if ratios[column] < ratios[pivot]:
                columns[i] = columns[split]
                columns[split] = column
                split = split + 1
                gained = gained + gains[column]
        columns[end - 1] = columns[split]
        columns[split] = pivot
        if gained >= gap:
            end = split
        elif gained + gains[pivot] >= gap:
            return split
        else:
            start = split + 1
            gap = gap - gained - gains[pivot]
    return start


@compiled
def _follow(
    tableau: np.ndarray, rows: int, basic: np.ndarray, value: np.ndarray, move: np.ndarray
) -> None:
    """Let the basic variables follow a move of the nonbasic ones, and clear `move`."""
    for i in range(1, rows):
        change = 0.0
        for j in range(len(move)):
            change += tableau[i, j] * move[j]
        value[basic[i]] += change
    for j in range(len(move)):
        move[j] = 0.0


@compiled
def _pivot(tableau: np.ndarray, rows: int, row: int, column: int) -> None:
    solved = tableau[row]
    inverse = -1 / solved[column]
    solved[column] = -1.0
    for j in range(len(solved)):
        solved[j] *= inverse
    for i in range(rows):
        if i != row:
            other = tableau[i]
            factor = other[column]
            other[column] = 0.0
            for j in range(len(solved)):
                other[j] += factor * solved[j]
