"""Branch and bound: is there a point whose boxes, one from each group, gain enough?

No point gains more than the sum of each group's best box. What that sum would lose if a variable
stayed below a cell, or above it, removes hopeless cells and chooses the next split. Under
`Curves` the same is done for each part, and its losses count by how far they lower its curve.
"""

from typing import NamedTuple

import numpy as np

from lightning_robust.trees.boxes import FIRST, LAST, VARIABLE, Boxes
from lightning_robust.trees.loops import entry, inner
from lightning_robust.trees.state import (
    AFTER,
    AGREED_HIGH,
    AGREED_LOW,
    BOX,
    CELL,
    CHANGES,
    END,
    HIGH,
    LOW,
    ORIGIN,
    OWN,
    STEP_BITS,
    UNLINKED,
    WORK,
    Curves,
    Question,
    State,
    prepare,
)

SAFE, FOUND, UNKNOWN = range(3)
_EMPTY, _SAME_BEST, _OTHER_BEST = range(3)
_NO_POINT = -(2**62)
# The stack's columns after those of a range: the counts to go back to.
_OLD_CHANGES, _OLD_UNLINKED = range(LAST + 1, 5)


class _Parts(NamedTuple):
    """`Curves`, and the room to work on them.

    Attributes:
        depths: (M,). How far below 0 each part's best sum lies.
        losses: Like the state's, for one part at a time. All 0 in between.
        hints: The same for all parts, as if their curves were straight. They only choose splits.
    """

    first_group: np.ndarray
    tops: np.ndarray
    heights: np.ndarray
    depths: np.ndarray
    losses: np.ndarray
    hints: np.ndarray


def solve(
    boxes: Boxes, question: Question, work: float, stop: np.ndarray, curves: Curves | None = None
) -> tuple[int, np.ndarray, int]:
    """The outcome, the point if one was found, and the work spent. Setting `stop[0]` ends it."""
    state, nearest = prepare(boxes, question)
    stack = np.empty((len(state.trail), 5), np.int64)
    parts = None
    if curves is not None:
        parts = _Parts(*curves, curves.tops.copy(), state.losses.copy(), state.losses.copy())
    outcome = _search(state, parts, stack, int(question.needed), question.budget, float(work), stop)
    point = question.own.copy()
    if outcome == FOUND:
        ranges = state.ranges.T
        cells = np.minimum(np.maximum(ranges[OWN], ranges[AGREED_LOW]), ranges[AGREED_HIGH])
        point[ranges[ORIGIN]] = nearest[cells]
    return outcome, point, int(state.counts[WORK]) + len(boxes.sides)


@entry
def _search(
    state: State,
    parts: _Parts | None,
    stack: np.ndarray,
    needed: int,
    budget: float,
    work: float,
    stop: np.ndarray,
) -> int:
    """Depth first. The stack holds the other half of each split, and the counts to go back to."""
    ranges = state.ranges
    counts = state.counts
    groups = len(state.following) - len(state.gains)
    first = groups - groups  # Numba would compile the loops once more for a literal 0.
    top = 0
    while counts[WORK] <= work and not stop[0]:
        spare = budget - _prices(state)[0]
        if parts is None:
            slack = _best_sum(state, first, groups, spare) - needed
        else:
            slack = _best_height(state, parts, spare) - needed
        if spare >= 0 and slack >= 0:
            _clear(state)
            if parts is None:
                _record_losses(state, state.losses, first, groups, spare, slack)
            else:
                _record_drops(state, parts, spare, slack)
            outcome = _trim(state, slack)
            cheapest, agreed = _prices(state)
            if outcome == _OTHER_BEST or (outcome == _SAME_BEST and cheapest > budget):
                continue
            if outcome == _SAME_BEST:
                if parts is not None:
                    _add_hints(state, parts)
                variable, cut, below_first = _choose_split(state, agreed > budget)
                if variable < 0:
                    return FOUND
                stack[top, VARIABLE] = variable
                stack[top, FIRST] = cut + 1 if below_first else ranges[variable, LOW]
                stack[top, LAST] = ranges[variable, HIGH] if below_first else cut
                stack[top, _OLD_CHANGES] = counts[CHANGES]
                stack[top, _OLD_UNLINKED] = counts[UNLINKED]
                top += 1
                low = ranges[variable, LOW] if below_first else cut + 1
                high = cut if below_first else ranges[variable, HIGH]
                _narrow(state, variable, low, high)
                continue
        if top == 0:
            return SAFE
        top -= 1
        _go_back(state, stack[top, _OLD_CHANGES], stack[top, _OLD_UNLINKED])
        _narrow(state, stack[top, VARIABLE], stack[top, FIRST], stack[top, LAST])
    return UNKNOWN


@inner
def _narrow(state: State, variable: int, low: int, high: int) -> None:
    ranges = state.ranges
    trail = state.trail
    at = state.counts[CHANGES]
    trail[at, VARIABLE] = variable
    trail[at, FIRST] = ranges[variable, LOW]
    trail[at, LAST] = ranges[variable, HIGH]
    ranges[variable, LOW] = low
    ranges[variable, HIGH] = high
    state.counts[CHANGES] = at + 1


@inner
def _go_back(state: State, changes: int, links: int) -> None:
    ranges = state.ranges
    trail = state.trail
    counts = state.counts
    for at in range(counts[CHANGES] - 1, changes - 1, -1):
        ranges[trail[at, VARIABLE], LOW] = trail[at, FIRST]
        ranges[trail[at, VARIABLE], HIGH] = trail[at, LAST]
    for at in range(counts[UNLINKED] - 1, links - 1, -1):
        state.following[state.unlinked[at, AFTER]] = state.unlinked[at, BOX]
    counts[CHANGES] = changes
    counts[UNLINKED] = links


@inner
def _prices(state: State) -> tuple[float, float]:
    """The price of the cheapest allowed point, and of the cheapest in all best boxes."""
    ranges = state.ranges
    prices = state.prices
    cheapest = 0.0
    agreed = 0.0
    for variable in range(len(ranges) if len(prices) else 0):
        own = ranges[variable, OWN]
        cheapest += prices[min(max(own, ranges[variable, LOW]), ranges[variable, HIGH])]
        agreed += prices[min(max(own, ranges[variable, AGREED_LOW]), ranges[variable, AGREED_HIGH])]
    return cheapest, agreed


@inner
def _next_box(state: State, after: int, spare: float) -> int:
    """The next box of a list that an allowed point lies in, or -1. Others are unlinked."""
    ranges = state.ranges
    sides = state.sides
    prices = state.prices
    counts = state.counts
    while state.following[after] >= 0:
        box = state.following[after]
        extra = 0.0
        for side in range(state.first_side[box], state.first_side[box + 1]):
            variable = sides[side, VARIABLE]
            low = max(sides[side, FIRST], ranges[variable, LOW])
            high = min(sides[side, LAST], ranges[variable, HIGH])
            if low > high:
                extra = np.inf
                break
            if len(prices):
                now = min(max(ranges[variable, OWN], ranges[variable, LOW]), ranges[variable, HIGH])
                extra += prices[min(max(now, low), high)] - prices[now]
        counts[WORK] += 4
        if extra <= spare:
            return box
        state.unlinked[counts[UNLINKED], AFTER] = after
        state.unlinked[counts[UNLINKED], BOX] = box
        counts[UNLINKED] += 1
        state.following[after] = state.following[box]
    return -1


@inner
def _best_sum(state: State, first: int, end: int, spare: float) -> int:
    """Of the groups from `first` up to `end`."""
    total = 0
    for start in range(len(state.gains) + first, len(state.gains) + end):
        best = _next_box(state, start, spare)
        if best < 0:
            return _NO_POINT
        total += state.gains[best]
    return total


@inner
def _clear(state: State) -> None:
    ranges = state.ranges
    losses = state.losses
    for variable in range(len(ranges)):
        ranges[variable, AGREED_LOW] = ranges[variable, LOW]
        ranges[variable, AGREED_HIGH] = ranges[variable, HIGH]
        for cell in range(ranges[variable, LOW], ranges[variable, HIGH] + 1):
            losses[cell, LOW] = losses[cell, HIGH] = 0
        state.counts[WORK] += 1 + ranges[variable, HIGH] - ranges[variable, LOW]


@inner
def _record_losses(
    state: State, losses: np.ndarray, first: int, end_group: int, spare: float, slack: int
) -> None:
    """Find the cells that some groups' best boxes all hold, and the steps in which losses rise.

    Past an end of its best box, a group loses the gap to the best box that reaches further.
    """
    ranges = state.ranges
    sides = state.sides
    ends = state.open_ends
    for start in range(len(state.gains) + first, len(state.gains) + end_group):
        best = state.following[start]
        box = best
        count = 0
        lost = 0
        for side in range(state.first_side[best], state.first_side[best + 1]):
            variable = sides[side, VARIABLE]
            low = sides[side, FIRST]
            high = sides[side, LAST]
            if low > ranges[variable, LOW]:
                ranges[variable, AGREED_LOW] = max(ranges[variable, AGREED_LOW], low)
                ends[count, VARIABLE] = variable
                ends[count, END] = LOW
                ends[count, CELL] = low
                count += 1
            if high < ranges[variable, HIGH]:
                ranges[variable, AGREED_HIGH] = min(ranges[variable, AGREED_HIGH], high)
                ends[count, VARIABLE] = variable
                ends[count, END] = HIGH
                ends[count, CELL] = high
                count += 1
        while count:
            box = _next_box(state, box, spare)
            loss = slack + 1 if box < 0 else min(slack + 1, state.gains[best] - state.gains[box])
            kept = 0
            side = state.first_side[best]
            for at in range(count):
                variable = ends[at, VARIABLE]
                end = ends[at, END]
                cell = ends[at, CELL]
                losses[cell - 1 if end == LOW else cell + 1, end] += loss - lost
                if loss > slack:
                    continue
                # It goes on from the last side found, as boxes list many categories in one order.
                for _ in range(state.first_side[box], state.first_side[box + 1]):
                    side += 1
                    if not state.first_side[box] <= side < state.first_side[box + 1]:
                        side = state.first_side[box]
                    if sides[side, VARIABLE] == variable:
                        if end == LOW:
                            cell = min(cell, sides[side, FIRST])
                            is_open = cell > ranges[variable, LOW]
                        else:
                            cell = max(cell, sides[side, LAST])
                            is_open = cell < ranges[variable, HIGH]
                        if is_open:
                            ends[kept, VARIABLE] = variable
                            ends[kept, END] = end
                            ends[kept, CELL] = cell
                            kept += 1
                        break
            state.counts[WORK] += 4 * count
            count = kept
            lost = loss


@inner
def _height(parts: _Parts, part: int, loss: int) -> int:
    """A part's curve, if it loses so much of its best sum."""
    return parts.heights[
        part, min((parts.depths[part] + loss) >> STEP_BITS, parts.heights.shape[1] - 1)
    ]


@inner
def _best_height(state: State, parts: _Parts, spare: float) -> int:
    total = 0
    for part in range(len(parts.tops)):
        best = _best_sum(state, parts.first_group[part], parts.first_group[part + 1], spare)
        if best == _NO_POINT:
            return _NO_POINT
        parts.depths[part] = -best - parts.tops[part]
        total += _height(parts, part, 0)
    return total


@inner
def _record_drops(state: State, parts: _Parts, spare: float, slack: int) -> None:
    """As `_record_losses`, with the drops of the parts' curves in place of their losses."""
    ranges = state.ranges
    heights = parts.heights
    steps = heights.shape[1]
    for variable in range(len(ranges)):
        for cell in range(ranges[variable, LOW], ranges[variable, HIGH] + 1):
            parts.hints[cell, LOW] = parts.hints[cell, HIGH] = 0
    for part in range(len(parts.tops)):
        height = _height(parts, part, 0)
        if height == heights[part, steps - 1]:
            continue  # It has nothing to lose, so its boxes need not agree.
        allowed = 0
        too_low = steps
        while too_low - allowed > 1:
            middle = (allowed + too_low) // 2
            if heights[part, middle] >= height - slack:
                allowed = middle
            else:
                too_low = middle
        own_slack = (too_low << STEP_BITS) - 1 - parts.depths[part]
        first = parts.first_group[part]
        _record_losses(state, parts.losses, first, parts.first_group[part + 1], spare, own_slack)
        for variable in range(len(ranges)):
            low = ranges[variable, LOW]
            high = ranges[variable, HIGH]
            if ranges[variable, AGREED_LOW] != low or ranges[variable, AGREED_HIGH] != high:
                _add_drops(state, parts, part, low, high)


@inner
def _add_drops(state: State, parts: _Parts, part: int, low: int, high: int) -> None:
    """Move one variable's steps from the part's losses to the state's."""
    own = parts.losses
    steps = parts.heights.shape[1]
    slope = (parts.heights[part, 0] - parts.heights[part, steps - 1]) / (steps << STEP_BITS)
    lost = 0
    last = _height(parts, part, 0)
    for cell in range(high, low - 1, -1):
        lost += own[cell, LOW]
        own[cell, LOW] = lost
        height = _height(parts, part, lost)
        state.losses[cell, LOW] += last - height
        parts.hints[cell, LOW] += int(slope * lost)
        last = height
    # Two losses together may drop a curve by less than both alone, so the second counts on top.
    lost = 0
    last = 0
    for cell in range(low, high + 1):
        lost += own[cell, HIGH]
        drop = _height(parts, part, own[cell, LOW]) - _height(parts, part, own[cell, LOW] + lost)
        state.losses[cell, HIGH] += drop - last
        parts.hints[cell, HIGH] += int(slope * lost)
        last = drop
        own[cell, LOW] = own[cell, HIGH] = 0
    state.counts[WORK] += 2 * (1 + high - low)


@inner
def _add_hints(state: State, parts: _Parts) -> None:
    """On a flat piece of a curve, no split would look better than another."""
    for variable in range(len(state.ranges)):
        for cell in range(state.ranges[variable, LOW], state.ranges[variable, HIGH] + 1):
            state.losses[cell, LOW] += parts.hints[cell, LOW]
            state.losses[cell, HIGH] += parts.hints[cell, HIGH]


@inner
def _trim(state: State, slack: int) -> int:
    """Sum the losses, and drop each variable's outer cells that lose more than the slack."""
    ranges = state.ranges
    losses = state.losses
    outcome = _SAME_BEST
    for variable in range(len(ranges)):
        low = ranges[variable, LOW]
        high = ranges[variable, HIGH]
        if ranges[variable, AGREED_LOW] == low and ranges[variable, AGREED_HIGH] == high:
            continue
        for step in range(1, high - low + 1):
            losses[high - step, LOW] += losses[high - step + 1, LOW]
            losses[low + step, HIGH] += losses[low + step - 1, HIGH]
        while low <= high and losses[low, LOW] + losses[low, HIGH] > slack:
            low += 1
        if low > high:
            return _EMPTY
        while losses[high, LOW] + losses[high, HIGH] > slack:
            high -= 1
        if low > ranges[variable, LOW] or high < ranges[variable, HIGH]:
            _narrow(state, variable, low, high)
            if low > ranges[variable, AGREED_HIGH] or high < ranges[variable, AGREED_LOW]:
                outcome = _OTHER_BEST
            ranges[variable, AGREED_LOW] = max(ranges[variable, AGREED_LOW], low)
            ranges[variable, AGREED_HIGH] = min(ranges[variable, AGREED_HIGH], high)
    return outcome


@inner
def _choose_split(state: State, too_dear: bool) -> tuple[int, int, bool]:
    """A variable, the last cell of its lower half, and whether that half is the more hopeful.

    The variable is -1 if the best boxes share a point that the budget allows.
    """
    ranges = state.ranges
    losses = state.losses
    prices = state.prices
    chosen = -1
    chosen_cut = -1
    below_first = False
    highest = -1.0
    for variable in range(len(ranges)):
        first = ranges[variable, AGREED_HIGH]
        last = ranges[variable, AGREED_LOW]
        if first >= last:
            continue
        cheapest = first
        for cut in range(first, last):
            loss = losses[cut + 1, LOW] + losses[cut + 1, HIGH]
            if loss < losses[cheapest, LOW] + losses[cheapest, HIGH]:
                cheapest = cut + 1
            merit = (losses[cut, LOW] + 1.0) * (losses[cut + 1, HIGH] + 1.0)
            if merit > highest:
                chosen = variable
                chosen_cut = cut
                highest = merit
        if chosen == variable:
            below_first = cheapest <= chosen_cut
    if not too_dear:
        return chosen, chosen_cut, below_first
    # Staying loses gain, and moving spends the budget. Such splits come before all others.
    highest = -1.0
    for variable in range(len(ranges)):
        now = min(max(ranges[variable, OWN], ranges[variable, LOW]), ranges[variable, HIGH])
        rising = ranges[variable, AGREED_LOW] > now
        for step in range(
            ranges[variable, AGREED_LOW] - now if rising else now - ranges[variable, AGREED_HIGH]
        ):
            stay = now + step if rising else now - step
            move = stay + 1 if rising else stay - 1
            merit = (losses[stay, LOW if rising else HIGH] + 1.0) * (prices[move] - prices[now])
            if merit > highest:
                chosen = variable
                chosen_cut = min(stay, move)
                below_first = not rising
                highest = merit
    return chosen, chosen_cut, below_first
