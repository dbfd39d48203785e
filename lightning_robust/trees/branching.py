"""Branch and bound: is there a point whose boxes, one from each group, gain enough?

No point gains more than the sum of each group's best box. What that sum would lose if a variable
stayed below a cell, or above it, removes hopeless cells and chooses the next split.
"""

import numpy as np

from lightning_robust.trees.boxes import Boxes
from lightning_robust.trees.loops import entry, inner
from lightning_robust.trees.state import (
    AGREED_HIGH,
    AGREED_LOW,
    CHANGES,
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
    ranges, counts, top = state.ranges, state.counts, 0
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
                v, cut, below_first = _choose_split(state, agreed > budget)
                if v < 0:
                    return FOUND
                now, later = (ranges[v, LOW], cut), (cut + 1, ranges[v, HIGH])
                if not below_first:
                    now, later = later, now
                stack[top, 0], stack[top, 1], stack[top, 2] = v, later[0], later[1]
                stack[top, 3], stack[top, 4] = counts[CHANGES], counts[UNLINKED]
                top += 1
                _narrow(state, v, now[0], now[1])
                continue
        if top == 0:
            return SAFE
        top -= 1
        _go_back(state, stack[top, 3], stack[top, 4])
        _narrow(state, stack[top, 0], stack[top, 1], stack[top, 2])
    return UNKNOWN


@inner
def _narrow(state: State, v: int, low: int, high: int) -> None:
    ranges, trail, at = state.ranges, state.trail, state.counts[CHANGES]
    trail[at, 0], trail[at, 1], trail[at, 2] = v, ranges[v, LOW], ranges[v, HIGH]
    ranges[v, LOW], ranges[v, HIGH], state.counts[CHANGES] = low, high, at + 1


@inner
def _go_back(state: State, changes: int, links: int) -> None:
    ranges, trail, counts = state.ranges, state.trail, state.counts
    for at in range(counts[CHANGES] - 1, changes - 1, -1):
        ranges[trail[at, 0], LOW], ranges[trail[at, 0], HIGH] = trail[at, 1], trail[at, 2]
    for at in range(counts[UNLINKED] - 1, links - 1, -1):
        state.following[state.unlinked[at, 0]] = state.unlinked[at, 1]
    counts[CHANGES], counts[UNLINKED] = changes, links


@inner
def _prices(state: State) -> tuple[float, float]:
    """The price of the cheapest allowed point, and of the cheapest in all best boxes."""
    ranges, prices, cheapest, agreed = state.ranges, state.prices, 0.0, 0.0
    for v in range(len(ranges) if len(prices) else 0):
        own = ranges[v, OWN]
        cheapest += prices[min(max(own, ranges[v, LOW]), ranges[v, HIGH])]
        agreed += prices[min(max(own, ranges[v, AGREED_LOW]), ranges[v, AGREED_HIGH])]
    return cheapest, agreed


@inner
def _next_box(state: State, after: int, spare: float) -> int:
    """The next box of a list that an allowed point lies in, or -1. Others are unlinked."""
    ranges, sides, prices, counts = state.ranges, state.sides, state.prices, state.counts
    while state.following[after] >= 0:
        box, extra = state.following[after], 0.0
        for side in range(state.first_side[box], state.first_side[box + 1]):
            v = sides[side, 0]
            low, high = max(sides[side, 1], ranges[v, LOW]), min(sides[side, 2], ranges[v, HIGH])
            if low > high:
                extra = np.inf
                break
            if len(prices):
                now = min(max(ranges[v, OWN], ranges[v, LOW]), ranges[v, HIGH])
                extra += prices[min(max(now, low), high)] - prices[now]
        counts[WORK] += 4
        if extra <= spare:
            return box
        state.unlinked[counts[UNLINKED], 0], state.unlinked[counts[UNLINKED], 1] = after, box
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
    ranges, sides, losses, ends = state.ranges, state.sides, state.losses, state.open_ends
    for v in range(len(ranges)):
        ranges[v, AGREED_LOW], ranges[v, AGREED_HIGH] = ranges[v, LOW], ranges[v, HIGH]
        for cell in range(ranges[v, LOW], ranges[v, HIGH] + 1):
            losses[cell, LOW] = losses[cell, HIGH] = 0
        state.counts[WORK] += 1 + ranges[v, HIGH] - ranges[v, LOW]
    for start in range(len(state.gains), len(state.following)):
        box = best = state.following[start]
        count = lost = 0
        for side in range(state.first_side[best], state.first_side[best + 1]):
            v, low, high = sides[side, 0], sides[side, 1], sides[side, 2]
            if low > ranges[v, LOW]:
                ranges[v, AGREED_LOW] = max(ranges[v, AGREED_LOW], low)
                ends[count, 0], ends[count, 1], ends[count, 2] = v, LOW, low
                count += 1
            if high < ranges[v, HIGH]:
                ranges[v, AGREED_HIGH] = min(ranges[v, AGREED_HIGH], high)
                ends[count, 0], ends[count, 1], ends[count, 2] = v, HIGH, high
                count += 1
        while count:
            box = _next_box(state, box, spare)
            loss = slack + 1 if box < 0 else min(slack + 1, state.gains[best] - state.gains[box])
            kept = 0
            for at in range(count):
                v, end, cell = ends[at, 0], ends[at, 1], ends[at, 2]
                losses[cell - 1 if end == LOW else cell + 1, end] += loss - lost
                if loss > slack:
                    continue
                for side in range(state.first_side[box], state.first_side[box + 1]):
                    if sides[side, 0] == v:
                        cell = (
                            min(cell, sides[side, 1]) if end == LOW else max(cell, sides[side, 2])
                        )
                        if cell > ranges[v, LOW] if end == LOW else cell < ranges[v, HIGH]:
                            ends[kept, 0], ends[kept, 1], ends[kept, 2] = v, end, cell
                            kept += 1
                        break
            state.counts[WORK] += 4 * count
            count, lost = kept, loss


@inner
def _trim(state: State, slack: int) -> int:
    """Sum the losses, and drop each variable's outer cells that lose more than the slack."""
    ranges, losses, outcome = state.ranges, state.losses, _SAME_BEST
    for v in range(len(ranges)):
        low, high = ranges[v, LOW], ranges[v, HIGH]
        if ranges[v, AGREED_LOW] == low and ranges[v, AGREED_HIGH] == high:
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
        if low > ranges[v, LOW] or high < ranges[v, HIGH]:
            _narrow(state, v, low, high)
            if low > ranges[v, AGREED_HIGH] or high < ranges[v, AGREED_LOW]:
                outcome = _OTHER_BEST
            ranges[v, AGREED_LOW] = max(ranges[v, AGREED_LOW], low)
            ranges[v, AGREED_HIGH] = min(ranges[v, AGREED_HIGH], high)
    return outcome


@inner
def _choose_split(state: State, too_dear: bool) -> tuple[int, int, bool]:
    """A variable, the last cell of its lower half, and whether that half is the more hopeful.

    The variable is -1 if the best boxes share a point that the budget allows.
    """
    ranges, losses, prices = state.ranges, state.losses, state.prices
    chosen, chosen_cut, below_first, highest = -1, -1, False, -1.0
    for v in range(len(ranges)):
        first, last = ranges[v, AGREED_HIGH], ranges[v, AGREED_LOW]
        if first >= last:
            continue
        cheapest = first
        for cut in range(first, last):
            if (
                losses[cut + 1, LOW] + losses[cut + 1, HIGH]
                < losses[cheapest, LOW] + losses[cheapest, HIGH]
            ):
                cheapest = cut + 1
            merit = (losses[cut, LOW] + 1.0) * (losses[cut + 1, HIGH] + 1.0)
            if merit > highest:
                chosen, chosen_cut, highest = v, cut, merit
        if chosen == v:
            below_first = cheapest <= chosen_cut
    if not too_dear:
        return chosen, chosen_cut, below_first
    # Staying loses gain, and moving spends the budget. Such splits come before all others.
    highest = -1.0
    for v in range(len(ranges)):
        now = min(max(ranges[v, OWN], ranges[v, LOW]), ranges[v, HIGH])
        rising = ranges[v, AGREED_LOW] > now
        for step in range(ranges[v, AGREED_LOW] - now if rising else now - ranges[v, AGREED_HIGH]):
            stay, move = (now + step, now + step + 1) if rising else (now - step, now - step - 1)
            merit = (losses[stay, LOW if rising else HIGH] + 1.0) * (prices[move] - prices[now])
            if merit > highest:
                chosen, chosen_cut, below_first, highest = v, min(stay, move), not rising, merit
    return chosen, chosen_cut, below_first
