"""What a model does with its members' scores, and where that breaks a specification."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.fitted import Fitted
from lightning_robust.estimators.formulas import (
    EPS,
    Formula,
    Ranges,
    Sum,
    crossing,
    lead,
    score_pair,
)
from lightning_robust.estimators.outputs import Outputs
from lightning_robust.threat.specification import (
    KeepsLabel,
    NeverClass,
    OutputRange,
    Specification,
)


class Limit(NamedTuple):
    """One score less another must not get too high. A place of −1 stands for a score of 0.

    Attributes:
        safe: The specification holds up to this difference, as far as this limit goes.
        broken: From here on it surely fails. In between, the model's rounding decides.
    """

    rising: int
    falling: int
    safe: float
    broken: float


class Lead(NamedTuple):
    """How far a class is ahead of another, and whether it wins if that is 0."""

    formula: Formula
    wins_tie: bool

    def is_possible(self, ranges: Ranges) -> bool:
        most = ranges[self.formula].high
        return not (most < 0 or (most == 0 and not self.wins_tie))

    def is_certain(self, ranges: Ranges) -> bool:
        least = ranges[self.formula].low
        return least > 0 or (least == 0 and self.wins_tie)


# The model gives a wrong answer where all of these lead.
Goal = tuple[Lead, ...]


class _Compared(NamedTuple):
    """What a model returns for a table, and our formulas for the same."""

    real: Callable[[Any], Any]
    formulas: list[Formula]


class Head:
    """The formulas that the shared check compares with the model's own outputs.

    Args:
        divisors: (S,). By what the copies have divided the scores that the formulas take.
    """

    def __init__(self, compared: list[_Compared], divisors: np.ndarray) -> None:
        self._compared = compared
        self._formulas = [formula for each in compared for formula in each.formulas]
        self._divisors = divisors

    def real_outputs(self, table: Any) -> list[np.ndarray]:
        """Columns to put beside the members' real scores."""
        return [np.asarray(each.real(table)) for each in self._compared]

    @np.errstate(all="ignore")
    def own_outputs(
        self, scores: np.ndarray, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """(n, K) twice: the outputs and the rounding allowed. Then the classes, as in `Scores`."""
        least = (scores - allowed) * self._divisors
        most = (scores + allowed) * self._divisors
        ranges = Ranges(least.T, most.T)
        low = np.empty((len(scores), len(self._formulas)))
        high = np.empty_like(low)
        for place, formula in enumerate(self._formulas):
            low[:, place], high[:, place] = ranges[formula]
        middle = (low + high) / 2
        return middle, (high - low) / 2 + 4 * EPS * np.abs(middle), self._classes(ranges)

    def limits(self, specification: Specification) -> list[list[Limit]] | None:
        """For each example, the limits that decide it, or None if no such limits do."""
        raise NotImplementedError

    def _classes(self, ranges: Ranges) -> np.ndarray | None:
        return None


class RegressionHead(Head):
    """Each output is a rising function of one score."""

    def __init__(self, fitted: Fitted, outputs: list[Formula], divisors: np.ndarray) -> None:
        super().__init__([_Compared(fitted.predict, outputs)], divisors)

    def limits(self, specification: Specification) -> list[list[Limit]]:
        if not isinstance(specification, OutputRange):
            raise NoProofError("of a regressor's trees we can only prove an OutputRange.")
        shape = len(specification), len(self._formulas)
        found: list[list[Limit]] = [[] for _ in range(shape[0])]
        for side, ends in ((1, specification.high), (-1, specification.low)):
            levels = side * np.broadcast_to(ends.numpy(), shape)
            for place, output in enumerate(self._formulas):
                limits = _limits(Sum([output], side), levels[:, place], or_equal=False)
                for row in np.flatnonzero(levels[:, place] < np.inf).tolist():
                    found[row].append(limits[row])
        return found


class ClassifierHead(Head):
    """The class that ranks highest is the answer.

    Args:
        outputs: The model's, and those of the wrappers in it. All are compared, since a vote
            shows little of what its members compute.
    """

    def __init__(
        self, fitted: Fitted, outputs: dict[Fitted, Outputs], divisors: np.ndarray
    ) -> None:
        compared: list[_Compared] = []
        for model, own in outputs.items():
            found = _numbers_of(model, own)
            # A cut-off passes its model's numbers on.
            if found and not any(found.formulas is each.formulas for each in compared):
                compared.append(found)
        super().__init__(compared, divisors)
        self._outputs = outputs[fitted]
        self._count = len(self._outputs.ranking)
        self._leads: dict[tuple[int, int], Lead] = {}
        self._limits: dict[tuple[int, int], Limit | None] = {}

    def goals(self, specification: Specification, row: int) -> list[Goal]:
        """Each way in which this example can be answered wrongly."""
        return [
            tuple(self._lead(*pair) for pair in pairs)
            for pairs in self._contests(specification, row)
        ]

    def limits(self, specification: Specification) -> list[list[Limit]] | None:
        if isinstance(specification, NeverClass) and self._count > 2:
            return None
        named = self._named(specification)
        by_class = {}
        for place, row in zip(*np.unique(named, return_index=True), strict=True):
            pairs = [pairs[0] for pairs in self._contests(specification, row) if pairs]
            found = [self._limit(*pair) for pair in pairs]
            if None in found:
                return None
            by_class[place] = [limit for limit in found if limit is not None]
        return [by_class[place] for place in named]

    def _named(self, specification: Specification) -> np.ndarray:
        if not isinstance(specification, KeepsLabel | NeverClass):
            raise NoProofError("of a classifier we can only prove labels, or NeverClass.")
        return specification.classes

    def _contests(self, specification: Specification, row: int) -> list[list[tuple[int, int]]]:
        """The goals, as pairs of a class and one that it must beat."""
        named = int(self._named(specification)[row])
        if named < 0:
            return []  # The model is wrong on the example itself.
        others = [other for other in range(self._count) if other != named]
        if isinstance(specification, NeverClass):
            return [[(named, other) for other in others]]
        return [[(other, named)] for other in others]

    def _lead(self, one: int, other: int) -> Lead:
        if (one, other) not in self._leads:
            ranking = self._outputs.ranking
            ahead = lead(ranking[one], ranking[other])
            self._leads[one, other] = Lead(ahead, self._outputs.wins_tie(one, other))
        return self._leads[one, other]

    def _limit(self, one: int, other: int) -> Limit | None:
        if (one, other) not in self._limits:
            formula, wins_tie = self._lead(one, other)
            pair = score_pair(formula.root)
            found = None
            if pair is not None and formula.root is formula:
                safe = -np.finfo(float).smallest_subnormal if wins_tie else 0.0
                found = Limit(*pair, safe, float(np.nextafter(safe, 1)))
            elif pair is not None:
                found = _limits(formula, np.zeros(1), or_equal=wins_tie)[0]
            self._limits[one, other] = found
        return self._limits[one, other]

    def _classes(self, ranges: Ranges) -> np.ndarray:
        count = len(ranges.scores.low[0])
        low = np.empty((self._count, count))
        high = np.empty_like(low)
        for place, formula in enumerate(self._outputs.ranking):
            low[place], high[place] = ranges[formula]
        best = low.argmax(axis=0)
        high[best, np.arange(count)] = -np.inf
        return np.where(low.max(axis=0) > high.max(axis=0), best, -1)


def _numbers_of(fitted: Fitted, outputs: Outputs) -> _Compared | None:
    """A classifier's probabilities, or else its decision function, if it has either."""
    methods = {"predict_proba": outputs.probabilities, "decision_function": outputs.decision}
    for method, formulas in methods.items():
        if formulas is not None and hasattr(fitted.model, method):
            return _Compared(partial(fitted.call, method), formulas)
    return None


def _limits(formula: Formula, levels: np.ndarray, or_equal: bool) -> list[Limit]:
    """The limits that keep a monotone function of a pair of scores from passing each level."""
    pair = score_pair(formula.root)
    assert pair is not None
    found = crossing(formula, levels, or_equal)
    rising, falling = pair[:: found.sign]
    ends = zip(found.before.tolist(), found.after.tolist(), strict=True)
    return [Limit(rising, falling, safe, broken) for safe, broken in ends]
