"""The thresholds that trees may use, and each row's reach among them.

A value goes left at a cut if its nearest float32 is below the cut, as in XGBoost. Its bin is the
number of cuts at which it goes right. Rounding keeps the order of values, so every value between
two others has a bin between theirs.
"""

from typing import NamedTuple

import numpy as np

from lightning_robust.trees.loops import entry

MISSING = 255
MAX_CUTS = 253
LOW, HIGH = 0, 1
_LARGEST = float(np.finfo(np.float32).max)


def as_float32(values: np.ndarray) -> np.ndarray:
    """The values as the trees read them: finite or NaN, in rows."""
    return np.ascontiguousarray(np.clip(values, -_LARGEST, _LARGEST), np.float32)


def choose_cuts(
    low: np.ndarray, high: np.ndarray, labels: np.ndarray, most: np.ndarray
) -> np.ndarray:
    """(d, B), float32: each column's rising cuts, filled up with at least one infinity.

    The infinite cut parts the missing values from all others.

    Args:
        low, high: (n, d). The ends of some rows' regions.
        labels: (n,). Their class indices.
        most: (d,). How many cuts each column may have.
    """
    # Half of the weight goes to all classes alike, so that a rare one has cuts around its rows.
    counts = np.bincount(labels)
    weights = (1 / len(labels) + 1 / (counts[labels] * np.count_nonzero(counts))) / 2
    ends = zip(as_float32(low).T, as_float32(high).T, most.tolist(), strict=True)
    found = [_column_cuts(*column, weights) for column in ends]
    cuts = np.full((len(found), max(map(len, found)) + 1), np.inf, np.float32)
    for row, own in zip(cuts, found, strict=True):
        row[: len(own)] = own
    return cuts


def _column_cuts(low: np.ndarray, high: np.ndarray, most: int, weights: np.ndarray) -> np.ndarray:
    present = ~np.isnan(low)
    ends = np.concatenate([low[present], high[present]])
    # A cut only helps if some region lies wholly on each side of it.
    first = high[present].min(initial=np.inf)
    last = low[present].max(initial=-np.inf)
    useful = (first <= ends) & (ends <= last)
    ends, places = np.unique(ends[useful], return_inverse=True)
    middles = (ends[:-1] / 2 + ends[1:] / 2).astype(np.float32)
    cuts = np.where(middles > ends[:-1], middles, ends[1:])
    if len(cuts) <= most:
        return cuts
    # Quantiles, where a very common value counts for no more than one bin.
    masses = np.bincount(places, np.tile(weights[present], 2)[useful])
    ranks = np.minimum(masses, 1 / most).cumsum()[:-1]
    groups = np.searchsorted(np.linspace(ranks[0], ranks[-1], most - 1), ranks[1:-1])
    # Each takes its widest gap, which is where well separated classes part.
    widest_first = np.lexsort((ends[1:-2] / 2 - ends[2:-1] / 2, groups))
    chosen = widest_first[np.unique(groups[widest_first], return_index=True)[1]]
    return np.concatenate([cuts[:1], cuts[1:-1][chosen], cuts[-1:]])


def to_bins(low: np.ndarray, high: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """(n, d, 2), uint8: the bins of both ends of each region."""
    bins = np.empty((*low.shape, 2), np.uint8)
    _fill_bins(as_float32(low), cuts, bins, LOW)
    _fill_bins(as_float32(high), cuts, bins, HIGH)
    return bins


@entry
def _fill_bins(values: np.ndarray, cuts: np.ndarray, bins: np.ndarray, end: int) -> None:
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            value = values[row, column]
            passed = 0
            for at in range(cuts.shape[1]):
                passed += cuts[column, at] <= value
            bins[row, column, end] = MISSING if np.isnan(value) else passed


def by_column(bins: np.ndarray) -> np.ndarray:
    """(d, n, 2): the same bins, with each column in one piece of memory."""
    pairs = bins.view(np.uint16)[:, :, 0]
    return np.ascontiguousarray(pairs.T)[:, :, None].view(np.uint8)


class Regions(NamedTuple):
    """The training rows' regions as bins, in the layouts that the loops read fastest.

    Attributes:
        by_column: (d, n, 2).
        order: The columns that can be split, shuffled, so that neighbours are a random sample.
        by_row: (n, len(order), 2). Those columns, in that order.
        marks: (n, words), uint64. A bit for each of them, set where the region leaves bin 0.
            Histograms skip the others, which are most of an image or of a table of dummies.
        cuts: The most cuts that a column has.
    """

    by_column: np.ndarray
    order: np.ndarray
    by_row: np.ndarray
    marks: np.ndarray
    cuts: int
    has_missing: bool

    @classmethod
    def of(cls, bins: np.ndarray, cuts: np.ndarray, generator: np.random.Generator) -> "Regions":
        columns = by_column(bins)
        incomplete = columns.max(axis=(1, 2)) == MISSING
        order = generator.permutation(np.flatnonzero(incomplete | np.isfinite(cuts[:, 0])))
        pairs = bins.view(np.uint16).take(order, axis=1)
        octets = np.packbits(pairs[:, :, 0] != 0, axis=1, bitorder="little")
        octets = np.pad(octets, ((0, 0), (0, 8 - octets.shape[1] % 8)))
        return cls(
            by_column=columns,
            order=order,
            by_row=pairs.view(np.uint8),
            marks=octets.view("<u8").astype(np.uint64),
            cuts=cuts.shape[1],
            has_missing=bool(incomplete.any()),
        )
