"""What a model computes from the scores of the trees and linear models inside it.

A formula is made of sums and of monotone curves. Its bounds hold for the number that the model
itself computes, so each part says by how much it may round.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

EPS = float(np.finfo(np.float64).eps)
LARGEST = 1e100  # No score is beyond it.
_KNOTS = np.linspace(0, 1, 129)  # along a curve, between which a line is kept above it
_TILTS = np.array([0.01, 0.25, 0.5, 0.75, 1, 1.3, 1.7, 2.5])  # lines to try, by the chord's slope
_SIGN_BIT = np.int64(-(2**63))


class Range(NamedTuple):
    """Two numbers, or two arrays of one shape."""

    low: Any
    high: Any


class Ranges:
    """The range of each formula, where score s lies from `low[s]` to `high[s]`."""

    def __init__(self, low: Any = (), high: Any = ()) -> None:
        self.scores = Range(low, high)
        self._known: dict[Formula, Range] = {}

    @classmethod
    def given(cls, formula: "Formula", low: Any, high: Any) -> "Ranges":
        """Those of the formulas that depend on this one alone."""
        ranges = cls()
        ranges._known[formula] = Range(low, high)
        return ranges

    def __getitem__(self, formula: "Formula") -> Range:
        if formula not in self._known:
            self._known[formula] = formula.range(self)
        return self._known[formula]


@dataclass
class Line:
    """`slopes` times the scores, plus `offset`. It is at least the formulas that were added to it.

    Attributes:
        ranges: Where that holds.
        near: A point at which it should be tight, if one is known.
        gaps: For each score, how far it lies above the curves that the score passes through.
    """

    ranges: Ranges
    near: Ranges | None = None
    offset: float = 0.0
    slopes: np.ndarray = field(init=False)
    gaps: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.slopes = np.zeros(len(self.ranges.scores.low))
        self.gaps = np.zeros_like(self.slopes)


class Formula(ABC):
    """One number. Call its methods with NumPy's warnings off: ranges may overflow.

    Attributes:
        scores: The places of the scores that it depends on.
        root: The innermost formula of which it is a monotone function, perhaps itself.
    """

    scores: list[int]
    root: "Formula"

    @abstractmethod
    def range(self, ranges: Ranges) -> Range:
        """An end is NaN if nothing is known of it."""

    @abstractmethod
    def add_to(self, line: Line, weight: float) -> None:
        """Add something linear that is at least `weight` times this."""


class Score(Formula):
    """One score of one of the models inside."""

    def __init__(self, place: int) -> None:
        self.place = place
        self.scores = [place]
        self.root = self

    def range(self, ranges: Ranges) -> Range:
        return Range(ranges.scores.low[self.place], ranges.scores.high[self.place])

    def add_to(self, line: Line, weight: float) -> None:
        line.slopes[self.place] += weight


class Sum(Formula):
    """The terms times their weights, plus `offset`, and all over a positive `divisor`.

    Args:
        rounding: The model's error, as a share of the terms' total size. With 0, it computes
            just as we do.
    """

    def __init__(
        self,
        terms: Sequence[Formula],
        weights: Any = 1.0,
        offset: float = 0.0,
        divisor: float = 1.0,
        rounding: float = 0.0,
    ) -> None:
        self.terms = list(terms)
        self.weights: list[float] = np.broadcast_to(weights, len(terms)).astype(float).tolist()
        self.offset = float(offset)
        self.divisor = float(divisor)
        self.rounding = rounding
        self.scores = sorted({place for term in terms for place in term.scores})
        self.root = terms[0].root if len(terms) == 1 else self

    def range(self, ranges: Ranges) -> Range:
        low = self.offset - self.rounding * abs(self.offset)
        high = self.offset + self.rounding * abs(self.offset)
        for term, weight in zip(self.terms, self.weights, strict=True):
            ends = ranges[term]
            least = weight * (ends.low if weight > 0 else ends.high)
            most = weight * (ends.high if weight > 0 else ends.low)
            if self.rounding:
                least = least - self.rounding * abs(least)
                most = most + self.rounding * abs(most)
            low = low + least
            high = high + most
        return Range(low / self.divisor, high / self.divisor)

    def add_to(self, line: Line, weight: float) -> None:
        weight /= self.divisor
        size = abs(self.offset)
        for term, own in zip(self.terms, self.weights, strict=True):
            ends = line.ranges[term]
            size += abs(own) * (abs(ends.low) + abs(ends.high))
            term.add_to(line, weight * own)
        rounding = self.rounding + (len(self.terms) + 4) * EPS
        line.offset += weight * self.offset + abs(weight) * size * rounding


class Curve(Formula):
    """A function that never falls, of another formula. It takes arrays and infinities.

    Args:
        error: How far the model's value may be from the function's.
        rounding: The same, as a share of the value.
        lower: Another such function, if the model's value lies between the two.
    """

    def __init__(
        self,
        inner: Formula,
        function: Callable[[Any], Any],
        error: float = 0.0,
        rounding: float = 0.0,
        lower: Callable[[Any], Any] | None = None,
    ) -> None:
        self.inner = inner
        self.lower = lower or function
        self.function = function
        self.error = error
        self.rounding = rounding
        self.scores = inner.scores
        self.root = inner.root

    def range(self, ranges: Ranges) -> Range:
        ends = ranges[self.inner]
        low = self.lower(np.fmax(ends.low, -np.inf))
        high = self.function(np.fmin(ends.high, np.inf))
        if self.rounding:
            # As factors, so that an exponential that overflows stays infinite, and is not NaN.
            low = low * (1 - self.rounding * np.sign(low))
            high = high * (1 + self.rounding * np.sign(high))
        return Range(low - self.error, high + self.error)

    def add_to(self, line: Line, weight: float) -> None:
        """Curves that follow each other are bounded as one, between knots along their root."""
        first, last = line.ranges[self.root]
        ends = line.ranges[self]
        most = weight * (ends.high if weight > 0 else ends.low)
        if not 0 < last - first < np.inf or ends.low == ends.high:
            line.offset += most
            return
        knots = np.minimum(first + (last - first) * _KNOTS, last)
        knots[-1] = last
        pieces = Ranges.given(self.root, knots[:-1], knots[1:])[self]
        tops = weight * (pieces.high if weight > 0 else pieces.low)
        bottoms = weight * (pieces.low if weight > 0 else pieces.high)
        rises = tops[-1] + bottoms[-1] > tops[0] + bottoms[0]
        slopes = _TILTS * ((most - bottoms.min()) / (last - first) * (1 if rises else -1))
        offsets = (tops - slopes[:, None] * (knots[:-1] if rises else knots[1:])).max(axis=1)

        # Without a better guess, the worst point lies towards the curve's high end.
        share = 0.7 if rises else 0.3
        if line.near is not None:
            share = min(1.0, max(0.0, (line.near[self.root].low - first) / (last - first)))
        piece = int(share * (len(tops) - 1))
        heights = offsets + slopes * knots[piece]
        best = heights.argmin()
        if not np.isfinite(heights[best]):
            line.offset += most
            line.gaps[self.scores] += abs(weight)
            return
        slope = float(slopes[best])
        size = abs(most) + abs(offsets[best]) + abs(slope) * (abs(first) + abs(last))
        line.offset += offsets[best] + 8 * EPS * size
        line.gaps[self.scores] += abs(heights[best] - bottoms[piece])
        self.root.add_to(line, slope)


class Doubt(Formula):
    """0 where `flag` is 0, and anything from −1 to 1 where it is 1."""

    def __init__(self, flag: Formula) -> None:
        self.flag = flag
        self.scores = flag.scores
        self.root = self

    def range(self, ranges: Ranges) -> Range:
        size = ranges[self.flag].high
        return Range(-size, size)

    def add_to(self, line: Line, weight: float) -> None:
        size = abs(weight) * line.ranges[self.flag].high
        line.offset += size
        line.gaps[self.scores] += size


def constant(value: float) -> Formula:
    return Sum([], offset=value)


def lead(first: Formula, second: Formula) -> Formula:
    """The first less the second. Rounding never changes the sign of a difference."""
    if isinstance(second, Sum) and not second.terms:
        return Sum([first], 1.0, -second.offset)
    if isinstance(first, Sum) and not first.terms:
        return Sum([second], -1.0, first.offset)
    return Sum([first, second], [1.0, -1.0])


def is_positive(formula: Formula, or_zero: bool = False) -> Formula:
    """1 or 0."""
    return Curve(formula, lambda value: np.heaviside(value, float(or_zero)))


def all_of(flags: Sequence[Formula]) -> Formula:
    """1 or 0, from formulas that are 1 or 0."""
    return flags[0] if len(flags) == 1 else is_positive(Sum(flags, offset=0.5 - len(flags)))


def score_pair(formula: Formula) -> tuple[int, int] | None:
    """The places of the scores whose difference it is. A second place of −1 stands for 0."""
    if isinstance(formula, Score):
        return formula.place, -1
    if not isinstance(formula, Sum) or formula.weights != [1.0, -1.0]:
        return None
    first, second = formula.terms
    is_plain = formula.offset == 0 and formula.divisor == 1 and formula.rounding == 0
    if is_plain and isinstance(first, Score) and isinstance(second, Score):
        return first.place, second.place
    return None


def direction(formula: Formula) -> int:
    """−1 if it falls as its root rises, and else 1."""
    probes = np.array([-LARGEST, LARGEST])
    ends = Ranges.given(formula.root, probes, probes)[formula]
    return -1 if ends.high[1] < ends.low[0] else 1


class Crossing(NamedTuple):
    """Where a formula passes n levels, in terms of `sign` times its root.

    Attributes:
        before: (n,). Up to here it surely has not passed.
        after: (n,). From here on it surely has.
    """

    sign: int
    before: np.ndarray
    after: np.ndarray


@np.errstate(all="ignore")
def crossing(formula: Formula, levels: np.ndarray, or_equal: bool = False) -> Crossing:
    """Where the formula is above each level, by bisection over the float64 values of its root."""
    largest = np.full(len(levels), LARGEST)
    sign = direction(formula)
    passes = np.greater_equal if or_equal else np.greater
    stays = np.less if or_equal else np.less_equal

    def between(low: np.ndarray, high: np.ndarray) -> Range:
        root = Range(low, high) if sign > 0 else Range(-high, -low)
        return Ranges.given(formula.root, *root)[formula]

    before = _last(lambda end: stays(between(-largest, end).high, levels), largest)
    after = -_last(lambda end: passes(between(-end, largest).low, levels), largest)
    return Crossing(sign, before, after)


def _last(holds: Callable[[np.ndarray], np.ndarray], largest: np.ndarray) -> np.ndarray:
    """The greatest values at which something holds, or minus `largest` if it never does."""
    high = largest.view(np.int64)  # The bits of a positive float64 are its rank among them.
    low = -high
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        held = holds(_with_rank(middle))
        low = np.where(held, middle, low)
        high = np.where(held, high, middle)
    return _with_rank(low)


def _with_rank(ranks: np.ndarray) -> np.ndarray:
    return np.where(ranks < 0, _SIGN_BIT - ranks, ranks).view(np.float64)
