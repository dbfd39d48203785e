"""What the search is asked, and the compact state in which it works."""

from typing import NamedTuple

import numpy as np

from lightning_robust.trees.boxes import Boxes
from lightning_robust.trees.loops import entry, inner

LOW, HIGH, OWN, AGREED_LOW, AGREED_HIGH = range(5)


class Question(NamedTuple):
    """The cells that a point may take, and what it must gain.

    Attributes:
        own, low, high: (V,). Each variable's own cell, and its first and last allowed one.
        prices: (cells,). They rise away from the own cell, and a point's must sum to at most
            `budget`. Empty if there is no such limit.
    """

    own: np.ndarray
    low: np.ndarray
    high: np.ndarray
    prices: np.ndarray
    budget: float
    needed: int


class State(NamedTuple):
    """The question on the variables and cuts that some box uses.

    Attributes:
        ranges: (V, 5). A variable's allowed and own cells, and those that all best boxes hold.
        following: Each group's boxes as a linked list, best first. Entry B + g starts group g.
        unlinked: (B, 2). The links that were changed, to restore on the way back.
        losses: (cells, 2). What the bound loses if a variable is at most, or at least, a cell.
        open_ends: Room for the (variable, end, cell) of the sides of one best box.
        counts: The entries of `unlinked` in use, and the work done.
    """

    first_side: np.ndarray
    sides: np.ndarray
    gains: np.ndarray
    ranges: np.ndarray
    prices: np.ndarray
    following: np.ndarray
    unlinked: np.ndarray
    losses: np.ndarray
    open_ends: np.ndarray
    counts: np.ndarray


@entry
def prepare(
    boxes: Boxes, gains: np.ndarray, question: Question
) -> tuple[State, np.ndarray, np.ndarray]:
    """The state, each of its variables in the grid, and each of its cells' nearest grid cell."""
    sides, own, low, high = boxes.sides.copy(), question.own, question.low, question.high
    renamed, end = np.full(len(own), -1, np.int64), 0
    for v in range(len(own)):
        end = max(end, high[v] + 2)
    merged = np.zeros(end, np.int64)
    for side in range(len(sides)):
        renamed[sides[side, 0]] = 0
        merged[sides[side, 1]] = merged[sides[side, 2] + 1] = 1
    variables, ranges = np.empty(len(own), np.int64), np.empty((len(own), 5), np.int64)
    nearest, prices, used, cells = np.empty(end, np.int64), np.zeros(end), 0, 0
    for v in range(len(own)):
        if renamed[v] < 0:
            continue
        for cell in range(low[v], high[v] + 1):
            begins = cell == low[v] or merged[cell] == 1
            cells += begins
            if begins or cell <= own[v]:
                nearest[cells - 1] = cell
                prices[cells - 1] = question.prices[cell] if len(question.prices) else 0.0
            merged[cell] = cells - 1
        ranges[used, LOW], ranges[used, HIGH] = merged[low[v]], merged[high[v]]
        ranges[used, OWN], variables[used], renamed[v] = merged[own[v]], v, used
        used += 1
    for side in range(len(sides)):
        sides[side, 0] = renamed[sides[side, 0]]
        sides[side, 1], sides[side, 2] = merged[sides[side, 1]], merged[sides[side, 2]]

    count, groups = len(gains), len(boxes.first_box) - 1
    following, order = np.full(count + groups, -1, np.int64), np.empty(count, np.int64)
    for group in range(groups):
        start, stop = boxes.first_box[group], boxes.first_box[group + 1]
        _sort(gains, order, start, stop)
        last = count + group
        for place in range(start, stop):
            following[last] = order[place]
            last = order[place]
    state = State(
        boxes.first_side,
        sides,
        gains,
        ranges[:used],
        prices[: cells if len(question.prices) else 0],
        following,
        np.empty((count, 2), np.int64),
        np.zeros((cells, 2), np.int64),
        np.empty((2 * used, 3), np.int64),
        np.zeros(2, np.int64),
    )
    return state, variables[:used], nearest


@inner
def _sort(gains: np.ndarray, order: np.ndarray, start: int, stop: int) -> None:
    """Shell's sort, best first: Numba takes seconds to compile NumPy's."""
    for place in range(start, stop):
        order[place] = place
    gap = 1
    while gap < (stop - start) // 4:
        gap = 3 * gap + 1
    while gap:
        for place in range(start + gap, stop):
            box, at = order[place], place
            while at - gap >= start and gains[order[at - gap]] < gains[box]:
                order[at] = order[at - gap]
                at -= gap
            order[at] = box
        gap //= 3
