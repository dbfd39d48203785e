"""Branch and bound: is there a point whose boxes, one from each group, gain enough?

No point gains more than the sum of each group's best box. What that sum would lose if a variable
stayed below a cell, or above it, removes hopeless cells and chooses the next split.
"""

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
    UNLINKED,
    WORK,
    Question,
    State,
    prepare,
)

SAFE, FOUND, UNKNOWN = range(3)
_EMPTY, _SAME_BEST, _OTHER_BEST = range(3)
# The stack's columns after those of a range: the counts to go back to.
_OLD_CHANGES, _OLD_UNLINKED = range(LAST + 1, 5)


def solve(
    boxes: Boxes, question: Question, work: float, stop: np.ndarray
) -> tuple[int, np.ndarray, int]:
    """The outcome, the point if one was found, and the work spent. Setting `stop[0]` ends it."""
    state, nearest = prepare(boxes, question)
    stack = np.empty((len(state.trail), 5), np.int64)
    outcome = _search(state, stack, int(question.needed), question.budget, float(work), stop)
    point = question.own.copy()
    if outcome == FOUND:
        ranges = state.ranges.T
        cells = np.minimum(np.maximum(ranges[OWN], ranges[AGREED_LOW]), ranges[AGREED_HIGH])
        point[ranges[ORIGIN]] = nearest[cells]
    return outcome, point, int(state.counts[WORK]) + len(boxes.sides)


@entry
def _search(
    state: State, stack: np.ndarray, needed: int, budget: float, work: float, stop: np.ndarray
) -> int:
    """Depth first. The stack holds the other half of each split, and the counts to go back to."""
    ranges = state.ranges
    counts = state.counts
    top = 0
    while counts[WORK] <= work and not stop[0]:
        spare = budget - _prices(state)[0]
        slack = _best_sum(state, spare) - needed
        if spare >= 0 and slack >= 0:
            _record_losses(state, spare, slack)
            outcome = _trim(state, slack)
            cheapest, agreed = _prices(state)
            if outcome == _OTHER_BEST or (outcome == _SAME_BEST and cheapest > budget):
                continue
            if outcome == _SAME_BEST:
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
def _best_sum(state: State, spare: float) -> int:
    total = 0
    for start in range(len(state.gains), len(state.following)):
        best = _next_box(state, start, spare)
        if best < 0:
            return -(2**62)
        total += state.gains[best]
    return total


@inner
def _record_losses(state: State, spare: float, slack: int) -> None:
    """Find the cells that all best boxes hold, and the steps in which the losses rise.

    Past an end of its best box, a group loses the gap to the best box that reaches further.
    """
    ranges = state.ranges
    sides = state.sides
    losses = state.losses
    ends = state.open_ends
    for variable in range(len(ranges)):
        ranges[variable, AGREED_LOW] = ranges[variable, LOW]
        ranges[variable, AGREED_HIGH] = ranges[variable, HIGH]
        for cell in range(ranges[variable, LOW], ranges[variable, HIGH] + 1):
            losses[cell, LOW] = losses[cell, HIGH] = 0
        state.counts[WORK] += 1 + ranges[variable, HIGH] - ranges[variable, LOW]
    for start in range(len(state.gains), len(state.following)):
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
            for at in range(count):
                variable = ends[at, VARIABLE]
                end = ends[at, END]
                cell = ends[at, CELL]
                losses[cell - 1 if end == LOW else cell + 1, end] += loss - lost
                if loss > slack:
                    continue
                for side in range(state.first_side[box], state.first_side[box + 1]):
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
