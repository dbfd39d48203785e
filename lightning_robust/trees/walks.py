"""Compiled walks down the trees of a grid.

A point is a cell for each variable. A variable whose cell is -1 is missing, or in a category that
cannot switch, and the row's own `features` decide its nodes.
"""

import numpy as np

from lightning_robust.trees.boxes import Boxes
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
        box, written = np.stack([low, high]), np.full(len(low), -1, np.int64)
        if _collect(grid, features, box[0], box[1], boxes, leaves, trail, waiting, written):
            count = first_box[-1]
            return Boxes(
                first_box, first_side[: count + 1], boxes.sides[: first_side[count]]
            ), leaves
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
                if count + 2 > len(leaves) or used + changes > len(sides):
                    return False
                for change in range(changes):
                    v = trail[change, 0]
                    if written[v] != count:
                        written[v] = count
                        sides[used, 0], sides[used, 1], sides[used, 2] = v, low[v], high[v]
                        used += 1
                leaves[count], first_side[count + 1] = node, used
                count += 1
                top -= 1
                while changes > (waiting[top, 1] if top >= 0 else 0):
                    changes -= 1
                    v = trail[changes, 0]
                    low[v], high[v] = trail[changes, 1], trail[changes, 2]
                if top < 0:
                    break
                node = waiting[top, 0]
            changes += _enter(grid, low, high, node, left, trail[changes:])
            node = grid.left[node] if left else grid.right[node]
        first_box[tree + 1] = count
    return True


@inner
def _enter(
    grid: Grid, low: np.ndarray, high: np.ndarray, node: int, left: bool, trail: np.ndarray
) -> int:
    """Narrow the box to one side of a node. The old ranges go on the trail, and are counted."""
    first, changes = grid.variable[node], 0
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
    return changes


@inner
def _lead(grid: Grid, tree: int, leaf: int, label: int, rival: int) -> int:
    """What a leaf adds to the rival's lead over the label."""
    first, width = grid.first_class[tree], grid.scores.shape[1]
    lead = grid.scores[leaf, rival - first] if 0 <= rival - first < width else 0
    return lead - (grid.scores[leaf, label - first] if 0 <= label - first < width else 0)


def gains(
    grid: Grid, boxes: Boxes, leaves: np.ndarray, label: int, rival: int
) -> tuple[int, np.ndarray, np.ndarray]:
    """The most that the trees can add to the rival's lead over the label.

    Returns:
        That sum, what each leaf adds less its tree's best, and the trees in which leaves differ.
    """
    found, differ = np.empty(boxes.first_box[-1], np.int64), np.zeros(len(grid.roots), bool)
    most = _gains(grid, boxes.first_box, leaves, label, rival, found, differ)
    return most, found, differ.nonzero()[0]


@entry
def _gains(
    grid: Grid,
    first_box: np.ndarray,
    leaves: np.ndarray,
    label: int,
    rival: int,
    found: np.ndarray,
    differ: np.ndarray,
) -> int:
    most = 0
    for tree in range(len(differ)):
        best = -(2**62)
        for box in range(first_box[tree], first_box[tree + 1]):
            found[box] = _lead(grid, tree, leaves[box], label, rival) + grid.doubt[leaves[box]]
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
            v = sides[side, 0]
            if v >= categories:
                point[v] = min(max(point[v], sides[side, 1]), sides[side, 2])


def totals(grid: Grid, features: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's score at each point, (N, C), and the doubt about their differences, (N,)."""
    scores, doubt = np.tile(grid.base, (len(points), 1)), np.full(len(points), grid.base_doubt)
    _add_leaves(grid, features, np.ascontiguousarray(points), scores, doubt)
    return scores, doubt


@entry
def _add_leaves(
    grid: Grid, features: np.ndarray, points: np.ndarray, scores: np.ndarray, doubt: np.ndarray
) -> None:
    for row in range(len(points)):
        for tree in range(len(grid.roots)):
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
    classes: tuple[int, int],
) -> bool:
    """Say if the rival surely beats the label, and move the point towards `own` while it does.

    Args:
        order: The variables to move, one after the other. A category stands for its column.
        classes: The label and the rival.
    """
    label, rival = classes
    needed = int(grid.base[label] - grid.base[rival]) + grid.base_doubt + (rival > label)
    return _pull_back(grid, features, own, point, point.copy(), order, label, rival, needed)


@entry
def _pull_back(
    grid: Grid,
    features: np.ndarray,
    own: np.ndarray,
    point: np.ndarray,
    trial: np.ndarray,
    order: np.ndarray,
    label: int,
    rival: int,
    needed: int,
) -> bool:
    """Bisect each variable between a cell that is `near` the row and one that wins."""
    v, near, far, turn = 0, 0, 0, -1
    while True:
        lead = 0
        for tree in range(len(grid.roots)):
            leaf = _descend(grid, features, trial, trial, grid.roots[tree])
            lead += _lead(grid, tree, leaf, label, rival) - grid.doubt[leaf]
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
            v = grid.variable[node]
            if point[v] <= grid.cut[node]:
                high[v] = grid.cut[node]
            else:
                low[v] = grid.cut[node] + 1
            node = _descend(grid, features, low, high, node)
