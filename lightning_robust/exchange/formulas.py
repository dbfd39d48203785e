"""What a VNN-LIB assertion means: a disjunction of conjunctions of linear inequalities."""

import math
import re
from collections.abc import Container, Sequence
from decimal import Decimal
from itertools import chain, pairwise, product
from typing import NamedTuple

from lightning_robust.exchange.expressions import Expression

MAX_INEQUALITIES = 10**7
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,4})?")
_NEGATIONS = {"<=": ">", "<": ">=", ">=": "<", ">": "<="}
_CONSTANT = ""
_ZERO = Decimal(0)
_ONE = Decimal(1)

# The factor of each variable, by its name, and the constant. Decimals keep sums exact.
Term = dict[str, Decimal]


class Bound(NamedTuple):
    """The input at this place lies between these ends."""

    place: int
    low: float
    high: float


class Row(NamedTuple):
    """The outputs at these places, times their weights, and the offset sum to at most 0."""

    weights: tuple[tuple[int, float], ...]
    offset: float


Conjunction = Sequence[Bound | Row]


def disjuncts(
    formula: Expression, declared: Container[str], negated: bool = False
) -> list[Conjunction]:
    """The formula holds where any of these does."""
    operator = formula.operator
    operands = formula.operands
    if operator == "not" and len(operands) == 1:
        return disjuncts(operands[0], declared, not negated)
    if operator in ("and", "or") and operands:
        needs_all = (operator == "and") != negated
        parts = []
        size = 0
        for operand in operands:
            parts.append(disjuncts(operand, declared, negated))
            size += sum(map(len, parts[-1]))
            require_few(size, formula)
    elif operator in ("=", *_NEGATIONS) and len(operands) > 1:
        needs_all = not negated
        relations = ["<=", ">="] if operator == "=" else [operator]
        terms = [_term(operand, declared) for operand in operands]
        parts = [
            [[_inequality(_NEGATIONS[relation] if negated else relation, left, right, formula)]]
            for left, right in pairwise(terms)
            for relation in relations
        ]
    else:
        raise formula.error(
            f"expected and, or, not, or a comparison of two terms, but found {formula.shown}"
        )
    return multiplied_out(parts, formula) if needs_all else list(chain.from_iterable(parts))


def multiplied_out(parts: list[list[Conjunction]], where: Expression) -> list[Conjunction]:
    """The disjuncts of a conjunction, from those of its parts."""
    count = 1
    for part in parts:
        count *= len(part)
        require_few(count, where)
    require_few(sum(count // len(part) * sum(map(len, part)) for part in parts), where)
    return [list(chain.from_iterable(choice)) for choice in product(*parts)]


def require_few(count: int, where: Expression) -> None:
    if count > MAX_INEQUALITIES:
        raise where.error(f"multiplied out, it has more than {MAX_INEQUALITIES:,} inequalities")


def _inequality(relation: str, left: Term, right: Term, where: Expression) -> Bound | Row:
    """A strict one moves by one step of float64, and so holds for the same floats."""
    smaller, larger = (left, right) if relation[0] == "<" else (right, left)
    difference = _sum([smaller, _scaled(larger, -_ONE)])
    offset = difference.pop(_CONSTANT, _ZERO)
    factors = {name: factor for name, factor in difference.items() if factor}
    is_strict = relation in ("<", ">")
    if all(name[0] == "Y" for name in factors):
        weights = sorted((int(name[2:]), _float(factor, where)) for name, factor in factors.items())
        constant = _float(offset, where)
        return Row(tuple(weights), math.nextafter(constant, math.inf) if is_strict else constant)
    if len(factors) > 1:
        raise where.error(
            f"it relates {' to '.join(list(factors)[:2])}, but an input may only be compared with "
            "a number, so that the inputs form boxes"
        )
    [(name, factor)] = factors.items()
    end = _float(-offset / factor, where)
    if factor > 0:
        return Bound(int(name[2:]), -math.inf, math.nextafter(end, -math.inf) if is_strict else end)
    return Bound(int(name[2:]), math.nextafter(end, math.inf) if is_strict else end, math.inf)


def _term(expression: Expression, declared: Container[str]) -> Term:
    word = expression.word
    if word in declared:
        return {word: _ONE}
    if _NUMBER.fullmatch(word):
        return {_CONSTANT: Decimal(word)}
    if word:
        raise expression.error(f"{expression.shown} is neither a number nor a declared variable")
    operator = expression.operator
    if operator not in ("+", "-", "*", "/") or not expression.operands:
        raise expression.error(f"expected +, -, * or / with operands, but found {expression.shown}")
    result, *rest = (_term(operand, declared) for operand in expression.operands)
    if operator == "+":
        return _sum([result, *rest])
    if operator == "-":
        return _sum([result, _scaled(_sum(rest), -_ONE)]) if rest else _scaled(result, -_ONE)
    scale = _ONE
    for other in rest:
        if operator == "*" and result.keys() == {_CONSTANT}:
            result, other = other, result
        if other.keys() != {_CONSTANT}:
            raise expression.error("it is not linear")
        factor = other[_CONSTANT]
        if operator == "/" and not factor:
            raise expression.error("it divides by 0")
        scale = scale * factor if operator == "*" else scale / factor
    return _scaled(result, scale)


def _sum(terms: list[Term]) -> Term:
    total: Term = {}
    for term in terms:
        for name, factor in term.items():
            total[name] = total.get(name, _ZERO) + factor
    return total


def _scaled(term: Term, scale: Decimal) -> Term:
    return {name: factor * scale for name, factor in term.items()}


def _float(number: Decimal, where: Expression) -> float:
    value = float(number)
    if not math.isfinite(value) or (number and not value):
        raise where.error(f"the number {number:.3g} is beyond the range of float64")
    return value
