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
    HIGH,
    LOW,
    OWN,
    Question,
    State,
    prepare,
)

SAFE, FOUND, UNKNOWN = range(3)


def solve(
    boxes: Boxes, gains: np.ndarray, question: Question, work: float, stop: np.ndarray
) -> tuple[int, np.ndarray, int]:
    """The outcome, the point if one was found, and the work spent. Setting `stop[0]` ends it."""
    state, variables, nearest = prepare(boxes, gains, question)
    outcome = _search(state, question.needed, question.budget, float(work), stop)
    point = question.own.copy()
    if outcome == FOUND:
        ranges = state.ranges.T
        point[variables] = nearest[ranges[OWN].clip(ranges[AGREED_LOW], ranges[AGREED_HIGH])]
    return outcome, point, int(state.counts[1]) + len(boxes.sides)


@entry
def _search(state: State, needed: int, budget: float, work: float, stop: np.ndarray) -> int:
    """Depth first. Each entry of the trail and of the stack takes a cell from some variable."""
    ranges, counts, unlinked = state.ranges, state.counts, state.unlinked
    trail = np.empty((len(state.losses) + 1, 3), np.int64)
    stack = np.empty((len(state.losses) + 1, 5), np.int64)
    changes = top = 0
    while counts[1] <= work and not stop[0]:
        spare = budget - _price(state, LOW, HIGH)
        slack = _best_sum(state, spare) - needed
        v = low = high = -1
        if spare >= 0 and slack >= 0:
            _record_losses(state, spare, slack)
            changes, outcome = _trim(state, slack, trail, changes)
            if outcome > 0 or (outcome == 0 and _price(state, LOW, HIGH) > budget):
                continue
            if outcome == 0:
                too_dear = _price(state, AGREED_LOW, AGREED_HIGH) > budget
                v, cut, below_first = _choose_split(state, too_dear)
                if v < 0:
                    return FOUND
                low, high = (ranges[v, LOW], cut) if below_first else (cut + 1, ranges[v, HIGH])
                later = stack[top]
                later[0], later[1], later[2] = changes, counts[0], v
                later[3], later[4] = (
                    (cut + 1, ranges[v, HIGH]) if below_first else (ranges[v, LOW], cut)
                )
                top += 1
        if v < 0:
            if top == 0:
                return SAFE
            top -= 1
            while changes > stack[top, 0]:
                changes -= 1
                v = trail[changes, 0]
                ranges[v, LOW], ranges[v, HIGH] = trail[changes, 1], trail[changes, 2]
            while counts[0] > stack[top, 1]:
                counts[0] -= 1
                state.following[unlinked[counts[0], 0]] = unlinked[counts[0], 1]
            v, low, high = stack[top, 2], stack[top, 3], stack[top, 4]
        trail[changes, 0], trail[changes, 1], trail[changes, 2] = v, ranges[v, LOW], ranges[v, HIGH]
        changes += 1
        ranges[v, LOW], ranges[v, HIGH] = low, high
    return UNKNOWN


@inner
def _price(state: State, low: int, high: int) -> float:
    """The price of the cheapest point between two columns of `ranges`."""
    ranges, total = state.ranges, 0.0
    if len(state.prices):
        for v in range(len(ranges)):
            total += state.prices[min(max(ranges[v, OWN], ranges[v, low]), ranges[v, high])]
    return total


@inner
def _next_box(state: State, after: int, spare: float) -> int:
    """The next box of a list that an allowed point lies in, or -1. Others are unlinked."""
    while state.following[after] >= 0:
        box, fits, extra = state.following[after], True, 0.0
        for side in range(state.first_side[box], state.first_side[box + 1]):
            v = state.sides[side, 0]
            low = max(state.sides[side, 1], state.ranges[v, LOW])
            high = min(state.sides[side, 2], state.ranges[v, HIGH])
            if low > high:
                fits = False
                break
            if len(state.prices):
                now = min(max(state.ranges[v, OWN], state.ranges[v, LOW]), state.ranges[v, HIGH])
                extra += state.prices[min(max(now, low), high)] - state.prices[now]
        state.counts[1] += 4
        if fits and extra <= spare:
            return box
        state.unlinked[state.counts[0], 0], state.unlinked[state.counts[0], 1] = after, box
        state.counts[0] += 1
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
        state.counts[1] += 1 + ranges[v, HIGH] - ranges[v, LOW]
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
            state.counts[1] += 4 * count
            count, lost = kept, loss


@inner
def _trim(state: State, slack: int, trail: np.ndarray, changes: int) -> tuple[int, int]:
    """Sum the losses, and drop each variable's outer cells that lose more than the slack.

    Returns:
        The trail's new length, and -1 if no cell is left, 1 if a best box went, or else 0.
    """
    ranges, losses, outcome = state.ranges, state.losses, 0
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
            return changes, -1
        while losses[high, LOW] + losses[high, HIGH] > slack:
            high -= 1
        if low > ranges[v, LOW] or high < ranges[v, HIGH]:
            trail[changes, 0], trail[changes, 1], trail[changes, 2] = (
                v,
                ranges[v, LOW],
                ranges[v, HIGH],
            )
            changes += 1
            ranges[v, LOW], ranges[v, HIGH] = low, high
            if low > ranges[v, AGREED_HIGH] or high < ranges[v, AGREED_LOW]:
                outcome = 1
            ranges[v, AGREED_LOW] = max(ranges[v, AGREED_LOW], low)
            ranges[v, AGREED_HIGH] = min(ranges[v, AGREED_HIGH], high)
    return changes, outcome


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
