"""Compiled walks down the trees of a grid.

A point is a cell for each variable. A variable whose cell is -1 is missing, or in a category that
cannot switch, and the row's own `features` decide its nodes.
"""

import numpy as np

from lightning_robust.trees.boxes import FIRST, LAST, VARIABLE, Boxes
from lightning_robust.trees.grid import Grid
from lightning_robust.trees.loops import entry, inner

# The columns of the splits whose right sides wait: the node, and the trail's length before it.
_NODE, _CHANGES = range(2)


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
    lefts = grid.left
    rights = grid.right
    variables = grid.variable
    cuts = grid.cut
    while lefts[node] >= 0:
        variable = variables[node]
        if variable < 0 or low[variable] < 0:
            left = _goes_left(grid, node, features[grid.feature[node]])
        elif grid.width[variable] == 0:
            left = high[variable] <= cuts[node]
            if not left and low[variable] <= cuts[node]:
                break
        else:
            left = right = False
            for category in range(variable, variable + grid.width[variable]):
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


def reachable(
    grid: Grid, features: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[Boxes, np.ndarray]:
    """The leaves that meet a box, as one group of boxes for each tree, and their nodes."""
    first_box = np.zeros(len(grid.roots) + 1, np.int64)
    # Every split that is entered takes at least one cell from the box.
    trail, waiting = np.empty((2, grid.first_cell[-1] + 2, 3), np.int64)
    room = 4096
    while True:
        first_side, leaves = np.zeros((2, room), np.int64)
        boxes = Boxes(first_box, first_side, np.empty((6 * room, 3), np.int64))
        written = np.full(len(low), -1, np.int64)
        if _collect(
            grid, features, low.copy(), high.copy(), boxes, leaves, trail, waiting, written
        ):
            count = first_box[-1]
            sides = boxes.sides[: first_side[count]]
            return Boxes(first_box, first_side[: count + 1], sides), leaves[:count]
        room *= 6


@entry
def _collect(
    grid: Grid,
    features: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    boxes: Boxes,
    leaves: np.ndarray,
    trail: np.ndarray,
    waiting: np.ndarray,
    written: np.ndarray,
) -> bool:
    """Fill `boxes` and `leaves` depth first, and say if they had enough room."""
    first_box, first_side, sides = boxes
    count = 0
    used = 0
    for tree in range(len(grid.roots)):
        node = grid.roots[tree]
        top = 0
        changes = 0
        while True:
            node = _descend(grid, features, low, high, node)
            left = grid.left[node] >= 0
            if left:
                waiting[top, _NODE] = node
                waiting[top, _CHANGES] = changes
                top += 1
            else:
                if count + 2 > len(leaves) or used + changes > len(sides):
                    return False
                for change in range(changes):
                    variable = trail[change, VARIABLE]
                    if written[variable] != count:
                        written[variable] = count
                        sides[used, VARIABLE] = variable
                        sides[used, FIRST] = low[variable]
                        sides[used, LAST] = high[variable]
                        used += 1
                leaves[count] = node
                first_side[count + 1] = used
                count += 1
                top -= 1
                while changes > (waiting[top, _CHANGES] if top >= 0 else 0):
                    changes -= 1
                    variable = trail[changes, VARIABLE]
                    low[variable] = trail[changes, FIRST]
                    high[variable] = trail[changes, LAST]
                if top < 0:
                    break
                node = waiting[top, _NODE]
            changes += _enter(grid, low, high, node, left, trail[changes:])
            node = grid.left[node] if left else grid.right[node]
        first_box[tree + 1] = count
    return True


@inner
def _enter(
    grid: Grid, low: np.ndarray, high: np.ndarray, node: int, left: bool, trail: np.ndarray
) -> int:
    """Narrow the box to one side of a node. The old ranges go on the trail, and are counted."""
    first = grid.variable[node]
    changes = 0
    for variable in range(first, first + max(1, grid.width[first])):
        start = low[variable] if left else grid.cut[node] + 1
        end = grid.cut[node] if left else high[variable]
        if grid.width[first] > 0:
            value = grid.category_features[variable, grid.feature[node]]
            if high[variable] == low[variable] or _goes_left(grid, node, value) == left:
                continue
            start = end = low[variable]
        trail[changes, VARIABLE] = variable
        trail[changes, FIRST] = low[variable]
        trail[changes, LAST] = high[variable]
        changes += 1
        low[variable] = start
        high[variable] = end
    return changes


@inner
def _lead(grid: Grid, tree: int, leaf: int, rising: int, falling: int) -> int:
    """What a leaf adds to one score less another. No leaf adds to the place -1."""
    first = grid.first_class[tree]
    width = grid.scores.shape[1]
    lead = 0
    if 0 <= rising - first < width:
        lead += grid.scores[leaf, rising - first]
    if 0 <= falling - first < width:
        lead -= grid.scores[leaf, falling - first]
    return lead


def gains(
    grid: Grid, boxes: Boxes, leaves: np.ndarray, rising: int, falling: int
) -> tuple[int, np.ndarray, np.ndarray]:
    """The most that the trees can add to one score less another.

    Returns:
        That sum, what each leaf adds less its tree's best, and the trees in which leaves differ.
    """
    found = np.empty(boxes.first_box[-1], np.int64)
    differ = np.zeros(len(grid.roots), bool)
    most = _gains(grid, boxes.first_box, leaves, rising, falling, found, differ)
    return most, found, differ.nonzero()[0]


@entry
def _gains(
    grid: Grid,
    first_box: np.ndarray,
    leaves: np.ndarray,
    rising: int,
    falling: int,
    found: np.ndarray,
    differ: np.ndarray,
) -> int:
    most = 0
    for tree in range(len(differ)):
        best = -(2**62)
        for box in range(first_box[tree], first_box[tree + 1]):
            found[box] = _lead(grid, tree, leaves[box], rising, falling) + grid.doubt[leaves[box]]
            best = max(best, found[box])
        for box in range(first_box[tree], first_box[tree + 1]):
            found[box] -= best
            differ[tree] |= found[box] < 0
        most += best
    return most


def towards_best(
    grid: Grid, boxes: Boxes, gains: np.ndarray, trees: np.ndarray, own: np.ndarray
) -> np.ndarray:
    """The point that `own` becomes if its numbers move into each tree's best box in turn."""
    point = own.copy()
    _enter_best(boxes, gains, trees, len(grid.category_features), point)
    return point


@entry
def _enter_best(
    boxes: Boxes, gains: np.ndarray, trees: np.ndarray, categories: int, point: np.ndarray
) -> None:
    first_box, first_side, sides = boxes
    for turn in range(len(trees)):
        box = first_box[trees[turn]]
        while gains[box] < 0:
            box += 1
        for side in range(first_side[box], first_side[box + 1]):
            variable = sides[side, VARIABLE]
            if variable >= categories:
                point[variable] = min(max(point[variable], sides[side, FIRST]), sides[side, LAST])


def totals(grid: Grid, features: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's score at each point, (N, C), and the doubt about their differences, (N,)."""
    scores = np.tile(grid.base, (len(points), 1))
    doubt = np.full(len(points), grid.base_doubt)
    _add_leaves(grid, features, np.ascontiguousarray(points), scores, doubt)
    return scores, doubt


@entry
def _add_leaves(
    grid: Grid, features: np.ndarray, points: np.ndarray, scores: np.ndarray, doubt: np.ndarray
) -> None:
    for tree in range(len(grid.roots)):
        for row in range(len(points)):
            leaf = _descend(grid, features[row], points[row], points[row], grid.roots[tree])
            doubt[row] += grid.doubt[leaf]
            for place in range(grid.scores.shape[1]):
                scores[row, grid.first_class[tree] + place] += grid.scores[leaf, place]


def pull_back(
    grid: Grid,
    features: np.ndarray,
    own: np.ndarray,
    point: np.ndarray,
    order: np.ndarray,
    scores: tuple[int, int],
    needed: int,
) -> bool:
    """Say if the trees surely gain enough, and move the point towards `own` while they do.

    Args:
        order: The variables to move, one after the other. A category stands for its column.
        scores: The trees' gain is what they add to the first of these less the second.
    """
    rising, falling = scores
    return _pull_back(grid, features, own, point, point.copy(), order, rising, falling, needed)


@entry
def _pull_back(
    grid: Grid,
    features: np.ndarray,
    own: np.ndarray,
    point: np.ndarray,
    trial: np.ndarray,
    order: np.ndarray,
    rising: int,
    falling: int,
    needed: int,
) -> bool:
    """Bisect each variable between a cell that is `near` the row and one that wins."""
    variable = 0
    near = 0
    far = 0
    turn = -1
    while True:
        lead = 0
        for tree in range(len(grid.roots)):
            leaf = _descend(grid, features, trial, trial, grid.roots[tree])
            lead += _lead(grid, tree, leaf, rising, falling) - grid.doubt[leaf]
        wins = lead >= needed
        if turn < 0 and not wins:
            return False
        if turn >= 0:
            if wins:
                far = trial[variable]
            else:
                near = trial[variable]
            for each in range(variable, variable + max(1, grid.width[variable])):
                if wins:
                    point[each] = trial[each]
                else:
                    trial[each] = point[each]
            if abs(far - near) > 1:
                trial[variable] = (near + far) // 2
                continue
        turn += 1
        if turn == len(order):
            return True
        variable = order[turn]
        near = own[variable]
        far = point[variable]
        for each in range(variable, variable + max(1, grid.width[variable])):
            trial[each] = own[each]


def same_leaves(
    grid: Grid, features: np.ndarray, point: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The box around a point in which every tree reaches the same leaf as there."""
    free = (np.arange(len(point)) >= len(grid.category_features)) & (point >= 0)
    low, high = np.where(free, [grid.first_cell[:-1], grid.first_cell[1:] - 1], point)
    _close_in(grid, features, point, low, high)
    return low, high


@entry
def _close_in(
    grid: Grid, features: np.ndarray, point: np.ndarray, low: np.ndarray, high: np.ndarray
) -> None:
    for tree in range(len(grid.roots)):
        node = _descend(grid, features, low, high, grid.roots[tree])
        while grid.left[node] >= 0:
            variable = grid.variable[node]
            if point[variable] <= grid.cut[node]:
                high[variable] = grid.cut[node]
            else:
                low[variable] = grid.cut[node] + 1
            node = _descend(grid, features, low, high, node)
