"""Compiled walks down the trees of a grid.

A point is a cell for each variable. A variable whose cell is -1 is missing, or in a category that
cannot switch, and the row's own `features` decide its nodes.
"""

import numpy as np

from lightning_robust.trees.grid import Grid
from lightning_robust.trees.loops import entry, inner


@inner
def _goes_left(grid: Grid, node: int, value: float) -> bool:
    if np.isnan(value):
        return grid.missing_left[node]
    if grid.first_member[node] == grid.first_member[node + 1]:
        return value <= grid.threshold[node]
    code = int(value)
    for at in range(grid.first_member[node], grid.first_member[node + 1]):
        if grid.members[at] >= code:
            return grid.members[at] == code
    return False


@inner
def _descend(grid: Grid, features: np.ndarray, low: np.ndarray, high: np.ndarray, node: int) -> int:
    """Follow the box from `low` to `high` down to a leaf, or to a node that splits it."""
    lefts, rights, variables, cuts = grid.left, grid.right, grid.variable, grid.cut
    while lefts[node] >= 0:
        v = variables[node]
        if v < 0 or low[v] < 0:
            left = _goes_left(grid, node, features[grid.feature[node]])
        elif grid.width[v] == 0:
            left = high[v] <= cuts[node]
            if not left and low[v] <= cuts[node]:
                break
        else:
            left = right = False
            for category in range(v, v + grid.width[v]):
                if high[category] > grid.first_cell[category]:
                    value = grid.category_features[category, grid.feature[node]]
                    if _goes_left(grid, node, value):
                        left = True
                    else:
                        right = True
            if left and right:
                break
        node = lefts[node] if left else rights[node]
    return node


@entry
def _doubled(rows: np.ndarray) -> np.ndarray:
    longer = np.empty((2 * len(rows), rows.shape[1]), np.int64)
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            longer[row, column] = rows[row, column]
    return longer


@entry
def reachable(
    grid: Grid, features: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leaves that meet a box: each tree's first, their (node, first side), and the sides."""
    low, high = low.copy(), high.copy()
    first_box = np.zeros(len(grid.roots) + 1, np.int64)
    leaves, sides = np.empty((1024, 2), np.int64), np.empty((4096, 3), np.int64)
    # Every split that is entered takes at least one cell from the box.
    depth = grid.first_cell[-1] + 2
    trail, waiting = np.empty((depth, 3), np.int64), np.empty((depth, 3), np.int64)
    written = np.full(len(low), -1, np.int64)
    count = used = 0
    for tree in range(len(grid.roots)):
        node, top, changes = grid.roots[tree], 0, 0
        while True:
            node = _descend(grid, features, low, high, node)
            left = grid.left[node] >= 0
            if left:
                waiting[top, 0], waiting[top, 1] = node, changes
                top += 1
            else:
                if count + 2 > len(leaves):
                    leaves = _doubled(leaves)
                while used + changes > len(sides):
                    sides = _doubled(sides)
                leaves[count, 0], leaves[count, 1] = node, used
                for change in range(changes):
                    v = trail[change, 0]
                    if written[v] != count:
                        written[v] = count
                        sides[used, 0], sides[used, 1], sides[used, 2] = v, low[v], high[v]
                        used += 1
                count += 1
                top -= 1
                while changes > (waiting[top, 1] if top >= 0 else 0):
                    changes -= 1
                    v = trail[changes, 0]
                    low[v], high[v] = trail[changes, 1], trail[changes, 2]
                if top < 0:
                    break
                node = waiting[top, 0]

            first = grid.variable[node]
            for v in range(first, first + max(1, grid.width[first])):
                start, end = (low[v], grid.cut[node]) if left else (grid.cut[node] + 1, high[v])
                if grid.width[first] > 0:
                    value = grid.category_features[v, grid.feature[node]]
                    if high[v] == low[v] or _goes_left(grid, node, value) == left:
                        continue
                    start = end = low[v]
                trail[changes, 0], trail[changes, 1], trail[changes, 2] = v, low[v], high[v]
                changes += 1
                low[v], high[v] = start, end
            node = grid.left[node] if left else grid.right[node]
        first_box[tree + 1] = count
    leaves[count, 1] = used
    return first_box, leaves[: count + 1], sides[:used]


@inner
def _score(scores: np.ndarray, leaf: int, place: int) -> int:
    return scores[leaf, place] if 0 <= place < scores.shape[1] else 0


@entry
def gains(
    grid: Grid, first_box: np.ndarray, leaves: np.ndarray, label: int, rival: int
) -> np.ndarray:
    """The most that each reachable leaf can add to the rival's lead over the label."""
    found, scores = np.empty(first_box[-1], np.int64), grid.scores
    for tree in range(len(grid.roots)):
        first = grid.first_class[tree]
        for box in range(first_box[tree], first_box[tree + 1]):
            leaf = leaves[box, 0]
            lead = _score(scores, leaf, rival - first) - _score(scores, leaf, label - first)
            found[box] = lead + grid.doubt[leaf]
    return found


@entry
def totals(grid: Grid, features: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(N, C + 1): each class's score at each point, and then the doubt about their differences."""
    found = np.empty((len(points), len(grid.base) + 1), np.int64)
    for row in range(len(points)):
        own, point = features[row], points[row]
        for label in range(len(grid.base)):
            found[row, label] = grid.base[label]
        found[row, -1] = grid.base_doubt
        for tree in range(len(grid.roots)):
            leaf = _descend(grid, own, point, point, grid.roots[tree])
            found[row, -1] += grid.doubt[leaf]
            for place in range(grid.scores.shape[1]):
                found[row, grid.first_class[tree] + place] += grid.scores[leaf, place]
    return found


@entry
def pull_back(
    grid: Grid,
    features: np.ndarray,
    own: np.ndarray,
    point: np.ndarray,
    order: np.ndarray,
    classes: tuple[int, int],
) -> bool:
    """Say if the rival surely beats the label, and move the point towards `own` while it does.

    Args:
        order: The variables to move, one after the other. A category stands for its column.
        classes: The label and the rival.
    """
    label, rival = classes
    trees, scores = len(grid.roots), grid.scores
    needed = grid.base[label] - grid.base[rival] + grid.base_doubt + (rival > label)
    trial, v, near, far, turn = point.copy(), 0, 0, 0, -1
    while True:
        lead = 0
        for tree in range(trees):
            leaf, first = (
                _descend(grid, features, trial, trial, grid.roots[tree]),
                grid.first_class[tree],
            )
            lead += _score(scores, leaf, rival - first) - _score(scores, leaf, label - first)
            lead -= grid.doubt[leaf]
        wins = lead >= needed
        if turn < 0 and not wins:
            return False
        if turn >= 0:
            near, far = (near, trial[v]) if wins else (trial[v], far)
            for each in range(v, v + max(1, grid.width[v])):
                point[each] = trial[each] = trial[each] if wins else point[each]
            if abs(far - near) > 1:
                trial[v] = (near + far) // 2
                continue
        turn += 1
        if turn == len(order):
            return True
        v = order[turn]
        near, far = own[v], point[v]
        for each in range(v, v + max(1, grid.width[v])):
            trial[each] = own[each]


@entry
def same_leaves(
    grid: Grid, features: np.ndarray, point: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The box around a point in which every tree reaches the same leaf as there."""
    low, high = point.copy(), point.copy()
    for v in range(len(grid.category_features), len(point)):
        if point[v] >= 0:
            low[v], high[v] = grid.first_cell[v], grid.first_cell[v + 1] - 1
    for root in grid.roots:
        node = _descend(grid, features, low, high, root)
        while grid.left[node] >= 0:
            v = grid.variable[node]
            if point[v] <= grid.cut[node]:
                high[v] = grid.cut[node]
            else:
                low[v] = grid.cut[node] + 1
            node = _descend(grid, features, low, high, node)
    return low, high
