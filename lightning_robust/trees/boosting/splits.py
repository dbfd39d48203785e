"""The best split of each leaf against an attacker, from histograms of the regions' two ends.

A row whose region holds the cut is undecided, and the attacker sends it to the child that is worse
for it. Which child that is depends only on the order of the two values, so both orders are tried.
With P and N the weights of the positive and negative rows that then arrive, a child's value is
(P − N) / (P + N + λ), and its gain is that value times P − N.

That is too gloomy for a deep tree, where a later split can still decide the row: boosting stops
early, since no first split pays alone. So a share of the undecided weight can be spared.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from lightning_robust.trees.boosting.bins import HIGH, LOW, Regions
from lightning_robust.trees.boosting.memory import LINE, prefetch
from lightning_robust.trees.loops import entry, inner

NEGATIVE, POSITIVE = 0, 1
_AHEAD = 6  # entries
_ONE = np.uint64(1)


class Sample(NamedTuple):
    """The rows that one tree learns from.

    Attributes:
        rows: (m,), uint32. Places in the table.
        positive: (m,), uint8. Whether each wants a high score.
        weights: (m,), float32. How fast the loss falls as each one's margin grows.
    """

    rows: np.ndarray
    positive: np.ndarray
    weights: np.ndarray


class Members(NamedTuple):
    """The sampled rows whose regions reach each leaf. A row can be in several.

    Attributes:
        starts: (leaves + 1,). Leaf k holds the entries from starts[k] up to starts[k + 1].
        rows: (entries,), uint32. Places in the sample.
        shares: (entries,), float32. How much of its weight the row has in this leaf.
    """

    starts: np.ndarray
    rows: np.ndarray
    shares: np.ndarray


class Candidates(NamedTuple):
    """The best cut of each leaf in each column of its window, as (leaves, sides, width).

    The second axis sends missing values left and, if the table has any, right. Cuts from `first`
    to `last` gain the same, since no region ends between them.
    """

    gain: np.ndarray
    first: np.ndarray
    last: np.ndarray


class Scoring(NamedTuple):
    """How splits are compared. Both are float32.

    Attributes:
        penalty: λ, which draws the values of light leaves towards 0.
        spared: The share of an undecided row's weight that goes to the better child.
    """

    penalty: np.float32
    spared: np.float32


def find_candidates(
    regions: Regions,
    sample: Sample,
    members: Members,
    windows: np.ndarray,
    width: int,
    scoring: Scoring,
) -> Candidates:
    """Search `width` neighbours in the regions' order of columns, which wraps around.

    Args:
        windows: (leaves,). Where each leaf's window starts, or -1 to leave it alone.
    """
    size = (len(windows), 1 + regions.has_missing, width)
    found = Candidates(*(np.zeros(size, kind) for kind in (np.float32, np.int32, np.int32)))
    histogram = np.empty((2, 2, regions.cuts + 2, width), np.float32)
    _search(regions, sample, members, windows, scoring, histogram, found)
    return found


@entry
def _search(
    regions: Regions,
    sample: Sample,
    members: Members,
    windows: np.ndarray,
    scoring: Scoring,
    histogram: np.ndarray,
    found: Candidates,
) -> None:
    """The histogram's axes are a row's sign, the end of its region, the bin and the column.

    The last bin holds the missing values, and the one before it stays empty.
    """
    columns = len(regions.order)
    for leaf in range(len(windows)):
        start = windows[leaf]
        if start < 0:
            continue
        stop = start + histogram.shape[3]
        for at in range(histogram.size):
            histogram.flat[at] = 0
        positive = 0.0
        total = 0.0
        for at in range(members.starts[leaf], members.starts[leaf + 1]):
            ahead = min(at + _AHEAD, len(members.rows) - 1)
            if members.shares[ahead] != 0:
                _prefetch_window(regions, sample.rows[members.rows[ahead]], start, stop)
            if members.shares[at] == 0:
                continue
            member = members.rows[at]
            weight = sample.weights[member] * members.shares[at]
            positive += weight * sample.positive[member]
            total += weight
            bins = regions.by_row[sample.rows[member]]
            marks = regions.marks[sample.rows[member]]
            own = histogram[sample.positive[member]]
            _add(bins, marks, start, min(stop, columns), -start, weight, own)
            if stop > columns:
                _add(bins, marks, 0, stop - columns, columns - start, weight, own)
        _accumulate(histogram)
        p = np.float32(positive)
        n = np.float32(total - positive)
        for side in range(found.gain.shape[1]):
            best = Candidates(
                found.gain[leaf, side], found.first[leaf, side], found.last[leaf, side]
            )
            _scan(histogram, p, n, np.float32(side), scoring, best)


@inner
def _prefetch_window(regions: Regions, row: int, start: int, stop: int) -> None:
    columns = len(regions.order)
    prefetch(regions.marks[row], start >> 3)  # type: ignore[call-arg]
    for column in range(start, stop + LINE // 2, LINE // 2):
        prefetch(regions.by_row[row], 2 * (column - columns * (column >= columns)))


@inner
def _add(
    bins: np.ndarray,
    marks: np.ndarray,
    start: int,
    stop: int,
    shift: int,
    weight: float,
    histogram: np.ndarray,
) -> None:
    """Add a row's marked columns. Unsigned indices spare the check for negative ones."""
    missing = np.uint64(histogram.shape[1] - 1)
    for word in range(start >> 6, ((stop - 1) >> 6) + 1):
        first = word << 6
        bits = marks[word]
        if start > first:
            bits &= ~((_ONE << np.uint64(start - first)) - _ONE)
        if stop < first + 64:
            bits &= (_ONE << np.uint64(stop - first)) - _ONE
        while bits:
            column = first + np.int64(trailing_zeros(bits))  # type: ignore[call-arg]
            bits &= bits - _ONE
            low = min(np.uint64(bins[np.uint64(column), LOW]), missing)
            high = min(np.uint64(bins[np.uint64(column), HIGH]), missing)
            histogram[LOW, low, np.uint64(column + shift)] += weight
            histogram[HIGH, high, np.uint64(column + shift)] += weight


@inner
def _accumulate(histogram: np.ndarray) -> None:
    """Add all higher bins to each, but for that of the missing values. Bin 0 is never read."""
    for sign in range(2):
        for end in range(2):
            for at in range(histogram.shape[2] - 3, 0, -1):
                higher = histogram[sign, end, at + 1]
                here = histogram[sign, end, at]
                for column in range(len(here)):
                    here[column] += higher[column]


@inner
def _scan(
    sums: np.ndarray, p: float, n: float, missing_right: float, scoring: Scoring, best: Candidates
) -> None:
    """A row may go right if its high end does, and must if its low end does."""
    gains, first, last = best
    penalty, spared = scoring
    missing_positive = sums[POSITIVE, LOW, -1]
    missing_negative = sums[NEGATIVE, LOW, -1]
    unsplit = (p - n) * (p - n) / (p + n + penalty)
    for cut in range(sums.shape[2] - 2):
        may_positive = sums[POSITIVE, HIGH, cut + 1]
        may_negative = sums[NEGATIVE, HIGH, cut + 1]
        must_positive = sums[POSITIVE, LOW, cut + 1]
        must_negative = sums[NEGATIVE, LOW, cut + 1]
        for at in range(len(gains)):
            spared_p = spared * (may_positive[at] - must_positive[at])
            spared_n = spared * (may_negative[at] - must_negative[at])
            missing_p = missing_right * missing_positive[at]
            missing_n = missing_right * missing_negative[at]
            least_p = missing_p + must_positive[at] + spared_p
            least_n = missing_n + must_negative[at] + spared_n
            most_p = missing_p + may_positive[at] - spared_p
            most_n = missing_n + may_negative[at] - spared_n
            rising = _gain(least_p, most_n, p, n, penalty)
            # The other order is the same one with the classes exchanged.
            falling = _gain(least_n, most_p, n, p, penalty)
            gain = max(rising, falling) - unsplit
            better = gain > gains[at]
            same_run = (gain == gains[at]) & (last[at] == cut - 1)
            # A choice would compile to masked stores, which are slow on AMD's processors.
            first[at] = max(first[at], np.int32(cut * better))
            last[at] = max(last[at], np.int32(cut * (better | same_run)))
            gains[at] = np.fmax(gains[at], gain)


@inner
def _gain(right_p: float, right_n: float, p: float, n: float, penalty: float) -> float | np.float32:
    """Of both children, or 0 if the right value is not the higher one after all."""
    left_p = p - right_p
    left_n = n - right_n
    left = (left_p - left_n) / (left_p + left_n + penalty)
    right = (right_p - right_n) / (right_p + right_n + penalty)
    gain = left * (left_p - left_n) + right * (right_p - right_n)
    return gain if right > left else np.float32(0)
