"""A lead that is a sum of monotone curves, each of one member's score.

Calibrated folds, votes and stacks of two classes are such sums. The tree search takes the curves
as tables, and so bounds them itself at every node.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_robust.estimators.formulas import (
    EPS,
    Curve,
    Formula,
    Ranges,
    Sum,
    crossing,
    direction,
    score_pair,
)
from lightning_robust.estimators.head import Lead
from lightning_robust.estimators.mixture import Mixture
from lightning_robust.trees.state import STEP_BITS, Curves

KNOTS = 2048  # in each table
HEIGHT_BITS = 44
NO_TERM = -1
_IMPOSSIBLE = -(2**50)


class Tables(NamedTuple):
    """The curves for `Curves`, whose last one is for the groups that are rules.

    Attributes:
        units: (M,). In which each term's gains are counted.
        needed: The least sum of heights at which the lead may win.
    """

    units: np.ndarray
    tops: np.ndarray
    heights: np.ndarray
    needed: int

    def curves(self, owners: np.ndarray) -> Curves:
        """For groups whose terms are these, in rising order."""
        first_group = np.searchsorted(owners, np.arange(len(self.tops) + 1))
        return Curves(first_group, self.tops, self.heights)


@dataclass(frozen=True)
class Separable:
    """The lead can only win where its M terms add up to `level`, give or take their rounding.

    Attributes:
        terms: Each rises with its root, times its sign.
        weights: (M, S). Those signed roots, as weights on the scores.
        owners: (T,). The term to which each tree adds.
        is_linear: (M,), bool. The terms of linear models.
        rounding: As a share of the terms' sizes.
    """

    terms: list[Formula]
    signs: list[int]
    weights: np.ndarray
    owners: np.ndarray
    is_linear: np.ndarray
    level: float
    rounding: float

    def tables(self, ranges: Ranges, tops: np.ndarray, spans: np.ndarray) -> Tables | None:
        """For signed roots that lie at most `spans` below `tops`. None if a curve is unbounded."""
        sizes = np.maximum(np.maximum(spans, np.abs(tops) * 2.0**-40), 1e-280)
        steps = np.ldexp(1.0, np.frexp(sizes / (KNOTS - 2))[1])
        units = steps * 2.0**-STEP_BITS
        # One knot lies at 0, where a member's vote changes.
        anchors = np.ceil(tops / steps) * steps
        knots = np.minimum(anchors[:, None] - steps[:, None] * np.arange(KNOTS), tops[:, None])
        heights = np.empty_like(knots)
        size = 0.0
        for at, (term, sign) in enumerate(zip(self.terms, self.signs, strict=True)):
            low, high = ranges[term.root]
            if sign > 0:
                part = Ranges.given(term.root, low, np.maximum(knots[at], low))
            else:
                part = Ranges.given(term.root, np.minimum(-knots[at], high), high)
            heights[at] = part[term].high
            size += abs(ranges[term].low) + abs(ranges[term].high)
        size += np.abs(heights).max(axis=1).sum()
        if not 0 < size < math.inf:
            return None
        unit = 2.0 ** (math.frexp(size)[1] - HEIGHT_BITS)
        whole = np.full((len(heights) + 1, KNOTS), _IMPOSSIBLE)
        whole[:-1] = np.minimum.accumulate(np.ceil(heights / unit), axis=1)
        whole[-1, 0] = 0
        offsets = np.append(np.ceil(tops / units) - anchors / units, 1 - 2**STEP_BITS)
        level = min(max(self.level - self.rounding * size, -2 * size), 2 * size)
        return Tables(units, offsets.astype(np.int64), whole, math.floor(level / unit))


@np.errstate(all="ignore")
def separable(mixture: Mixture, lead: Lead) -> Separable | None:
    """None if it is no such sum, or if a line serves as well."""
    found = crossing(lead.formula, np.zeros(1), or_equal=lead.wins_tie)
    terms: list[Formula] = []
    offsets: list[float] = []
    rounding = 0.0
    waiting: list[tuple[Formula, float]] = [(lead.formula.root, found.sign)]
    while waiting:
        formula, weight = waiting.pop()
        if score_pair(formula.root) is not None:
            terms.append(Sum([formula], weight))
        elif isinstance(formula, Sum):
            weight /= formula.divisor
            offsets.append(weight * formula.offset)
            rounding += 2 * formula.rounding + (len(formula.terms) + 8) * EPS
            pairs = zip(formula.terms, formula.weights, strict=True)
            waiting += [(term, weight * own) for term, own in pairs]
        else:
            return None

    signs = [direction(term) for term in terms]
    weights = np.zeros((len(terms), mixture.count + 1))
    for at, (term, sign) in enumerate(zip(terms, signs, strict=True)):
        weights[at, score_pair(term.root)] = sign, -sign
    weights = weights[:, :-1]
    adds = mixture.scored_by_trees @ (weights != 0).T
    if not any(map(_bends, terms)) or adds.sum(axis=1).max() != 1:
        return None
    before = float(found.before[0])
    return Separable(
        terms=terms,
        signs=signs,
        weights=weights,
        owners=np.where(adds.any(axis=1), adds.argmax(axis=1), NO_TERM),
        is_linear=np.any(weights[:, mixture.is_linear], axis=1),
        level=before - sum(offsets) - rounding * (abs(before) + sum(map(abs, offsets))),
        rounding=rounding,
    )


def _bends(formula: Formula) -> bool:
    if isinstance(formula, Curve):
        return formula.function is not np.positive or _bends(formula.inner)
    return isinstance(formula, Sum) and any(map(_bends, formula.terms))
