"""What the search is asked, and the compact state in which it works."""

from typing import NamedTuple

import numpy as np

from lightning_robust.trees.boxes import Boxes
from lightning_robust.trees.loops import entry, inner

LOW, HIGH, OWN, AGREED_LOW, AGREED_HIGH, ORIGIN = range(6)
UNLINKED, CHANGES, WORK = range(3)


class Question(NamedTuple):
    """The cells that a point may take, and what it must gain.

    Attributes:
        own, low, high: (V,). Each variable's own cell, and its first and last allowed one.
        prices: (cells,). They rise away from the own cell, and a point's must sum to at most
            `budget`. Empty if there is no such limit.
        groups: The groups of boxes that matter.
        gains: (B,). What each box gains.
    """

    own: np.ndarray
    low: np.ndarray
    high: np.ndarray
    prices: np.ndarray
    budget: float
    groups: np.ndarray
    gains: np.ndarray
    needed: int


class State(NamedTuple):
    """The question on the variables and cuts that some box uses.

    Attributes:
        ranges: (V, 6). A variable's allowed and own cells, those that all best boxes hold, and its
            number in the grid.
        following: Each group's boxes as a linked list, best first. Entry B + g starts group g.
        unlinked: (B, 2). The links that were changed, to restore on the way back.
        trail: The (variable, low, high) of the ranges that were narrowed, likewise.
        losses: (cells, 2). What the bound loses if a variable is at most, or at least, a cell.
        open_ends: Room for the (variable, end, cell) of the sides of one best box.
        counts: The entries of `unlinked` and of `trail` that are in use, and the work done.
    """

    first_side: np.ndarray
    sides: np.ndarray
    gains: np.ndarray
    ranges: np.ndarray
    prices: np.ndarray
    following: np.ndarray
    unlinked: np.ndarray
    trail: np.ndarray
    losses: np.ndarray
    open_ends: np.ndarray
    counts: np.ndarray


def prepare(boxes: Boxes, question: Question) -> tuple[State, np.ndarray]:
    """The state, and for each of its cells the grid's cell that is nearest to the row."""
    count, room = len(question.gains), question.high.max(initial=0) + 2
    sides, ranges = np.empty_like(boxes.sides), np.empty((len(question.own), 6), np.int64)
    following = np.empty(count + len(question.groups), np.int64)
    renamed, merged, nearest = (np.zeros(size, np.int64) for size in (len(ranges), room, room))
    _link(boxes, question, following, np.empty(count, np.int64), renamed, merged)
    used, cells = _merge(boxes, question, renamed, merged, nearest, ranges, sides)
    state = State(
        first_side=boxes.first_side,
        sides=sides,
        gains=question.gains,
        ranges=ranges[:used],
        prices=question.prices[nearest[:cells]] if len(question.prices) else question.prices,
        following=following,
        unlinked=np.empty((count, 2), np.int64),
        # Each entry takes at least one cell from some variable.
        trail=np.empty((cells + 1, 3), np.int64),
        losses=np.zeros((cells, 2), np.int64),
        open_ends=np.empty((2 * used, 3), np.int64),
        counts=np.zeros(3, np.int64),
    )
    return state, nearest


@entry
def _link(
    boxes: Boxes,
    question: Question,
    following: np.ndarray,
    order: np.ndarray,
    tested: np.ndarray,
    begins: np.ndarray,
) -> None:
    """List each group's boxes, and mark the variables and the cuts that their sides use."""
    first_box, first_side, sides = boxes
    for turn in range(len(question.groups)):
        start, stop = first_box[question.groups[turn]], first_box[question.groups[turn] + 1]
        _sort(question.gains, order, start, stop)
        last = len(order) + turn
        for place in range(start, stop):
            following[last] = order[place]
            last = order[place]
        following[last] = -1
        for side in range(first_side[start], first_side[stop]):
            tested[sides[side, 0]] = begins[sides[side, 1]] = begins[sides[side, 2] + 1] = 1


@entry
def _merge(
    boxes: Boxes,
    question: Question,
    renamed: np.ndarray,
    merged: np.ndarray,
    nearest: np.ndarray,
    ranges: np.ndarray,
    sides: np.ndarray,
) -> tuple[int, int]:
    """Turn the marks into new numbers, and count the variables and the cells that are left."""
    own, low, high, used, cells = question.own, question.low, question.high, 0, 0
    for v in range(len(own)):
        if renamed[v]:
            merged[low[v]] = 1
            for cell in range(low[v], high[v] + 1):
                cells += merged[cell]
                if merged[cell] or cell <= own[v]:
                    nearest[cells - 1] = cell
                merged[cell] = cells - 1
            ranges[used, LOW] = ranges[used, AGREED_LOW] = merged[low[v]]
            ranges[used, HIGH] = ranges[used, AGREED_HIGH] = merged[high[v]]
            ranges[used, OWN], ranges[used, ORIGIN], renamed[v] = merged[own[v]], v, used
            used += 1
    old = boxes.sides
    for side in range(len(old)):
        sides[side, 0] = renamed[old[side, 0]]
        sides[side, 1], sides[side, 2] = merged[old[side, 1]], merged[old[side, 2]]
    return used, cells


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
