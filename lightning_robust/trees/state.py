"""What the search is asked, and the compact state in which it works."""

from typing import NamedTuple

import numpy as np

from lightning_robust.trees.boxes import FIRST, LAST, VARIABLE, Boxes
from lightning_robust.trees.loops import entry, inner

# The columns of `State.ranges`, of `unlinked` and of `open_ends`, and the entries of `counts`.
LOW, HIGH, OWN, AGREED_LOW, AGREED_HIGH, ORIGIN = range(6)
AFTER, BOX = range(2)
END, CELL = range(VARIABLE + 1, 3)
UNLINKED, CHANGES, WORK = range(3)
NO_PRICES = np.empty(0)
STEP_BITS = 36  # A step of a curve is 2 to this power in gains.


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


class Curves(NamedTuple):
    """The groups form M parts. What counts is the sum of a rising curve of each part's gains.

    Attributes:
        first_group: (M + 1,). Where each part begins among the question's groups.
        tops: (M,). What is added to each part's gains. The sum is never above 0.
        heights: (M, K). The curve's height, if that sum is at least so many steps below 0.
    """

    first_group: np.ndarray
    tops: np.ndarray
    heights: np.ndarray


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
    count = len(question.gains)
    room = question.high.max(initial=0) + 2
    sides = np.empty_like(boxes.sides)
    ranges = np.empty((len(question.own), 6), np.int64)
    following = np.empty(count + len(question.groups), np.int64)
    renamed = np.zeros(len(ranges), np.int64)
    merged = np.zeros(room, np.int64)
    nearest = np.zeros(room, np.int64)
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
        start = first_box[question.groups[turn]]
        stop = first_box[question.groups[turn] + 1]
        _sort(question.gains, order, start, stop)
        last = len(order) + turn
        for place in range(start, stop):
            following[last] = order[place]
            last = order[place]
        following[last] = -1
        for side in range(first_side[start], first_side[stop]):
            tested[sides[side, VARIABLE]] = 1
            begins[sides[side, FIRST]] = 1
            begins[sides[side, LAST] + 1] = 1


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
    own = question.own
    low = question.low
    high = question.high
    used = 0
    cells = 0
    for variable in range(len(own)):
        if renamed[variable]:
            merged[low[variable]] = 1
            for cell in range(low[variable], high[variable] + 1):
                cells += merged[cell]
                if merged[cell] or cell <= own[variable]:
                    nearest[cells - 1] = cell
                merged[cell] = cells - 1
            ranges[used, LOW] = ranges[used, AGREED_LOW] = merged[low[variable]]
            ranges[used, HIGH] = ranges[used, AGREED_HIGH] = merged[high[variable]]
            ranges[used, OWN] = merged[own[variable]]
            ranges[used, ORIGIN] = variable
            renamed[variable] = used
            used += 1
    old = boxes.sides
    for side in range(len(old)):
        sides[side, VARIABLE] = renamed[old[side, VARIABLE]]
        sides[side, FIRST] = merged[old[side, FIRST]]
        sides[side, LAST] = merged[old[side, LAST]]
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
            box = order[place]
            at = place
            while at - gap >= start and gains[order[at - gap]] < gains[box]:
                order[at] = order[at - gap]
                at -= gap
            order[at] = box
        gap //= 3
