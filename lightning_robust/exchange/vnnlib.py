"""Reading a VNN-LIB file, which says when a network is unsafe, as boxes with a specification."""

import decimal
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_robust.exchange.expressions import Expression, expressions
from lightning_robust.exchange.files import existing, read_text
from lightning_robust.exchange.formulas import (
    Bound,
    Conjunction,
    Row,
    disjuncts,
    multiplied_out,
    require_few,
)
from lightning_robust.threat.specification import LinearSpecification

MAX_BYTES = 2**27
MAX_VALUES = 2**24  # Of boxes × inputs, and of rows × outputs.
MAX_ROWS = 100_000  # For one box.
_VARIABLE = re.compile(r"[XY]_(0|[1-9][0-9]{0,8})")
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")
_DIGITS = 700  # A sum of any two numbers within float64's range is then exact.
_ALWAYS = Row((), -1.0)

# The weights of each row of each conjunction.
_Form = tuple[tuple[tuple[tuple[int, float], ...], ...], ...]


@dataclass(frozen=True)
class Boxes:
    """N boxes of inputs, (N, d) in float64, and what must hold on each."""

    low: np.ndarray
    high: np.ndarray
    specification: LinearSpecification


@dataclass(frozen=True)
class Property:
    """The network is safe if it is on all the boxes. Those with like rows are held together."""

    inputs: int
    outputs: int
    boxes: list[Boxes]


def read_vnnlib(path: str | Path) -> Property:
    path = existing(path, "VNN-LIB file")
    try:
        return parse_vnnlib(read_text(path, MAX_BYTES))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def parse_vnnlib(text: str) -> Property:
    declared: dict[str, Expression] = {}
    common: list[Bound | Row] = []
    choices: list[list[Conjunction]] = []
    size = 0
    where = Expression(1, "", [])
    # Without traps, an overflow ends as a number that is refused with its line.
    with decimal.localcontext(decimal.Context(_DIGITS, traps=[])):
        for command in expressions(text):
            if command.operator in ("declare-const", "declare-fun"):
                _declare(command, declared)
            elif command.operator == "assert":
                if len(command.operands) != 1:
                    raise command.error("assert takes one formula. A bracket may be missing")
                found = disjuncts(command.operands[0], declared)
                size += sum(map(len, found))
                require_few(size, command)
                if len(found) == 1:
                    common += found[0]
                else:
                    choices.append(found)
                    where = command
            elif command.operator not in _IGNORED:
                raise command.error(
                    f"expected declare-const or assert, as in VNN-LIB 1, but found {command.shown}"
                )
    return _property(declared, common, multiplied_out(choices, where), where)


def _declare(command: Expression, declared: dict[str, Expression]) -> None:
    name, *rest = [part.word for part in command.operands] or [""]
    kind = ["Real"] if command.operator == "declare-const" else ["", "Real"]
    if rest != kind or not _VARIABLE.fullmatch(name):
        raise command.error("expected an input or an output, as in (declare-const X_0 Real) or Y_0")
    if name in declared:
        raise command.error(f"{name} is already declared on line {declared[name].line}")
    declared[name] = command


def _count(letter: str, declared: dict[str, Expression]) -> int:
    names = [name for name in declared if name[0] == letter]
    if not names:
        raise ValueError(f"it declares no {letter}_0.")
    missing = next((i for i in range(len(names)) if f"{letter}_{i}" not in declared), None)
    if missing is not None:
        last = max(names, key=lambda name: int(name[2:]))
        raise declared[last].error(f"{last} is declared, but {letter}_{missing} is not")
    return len(names)


def _property(
    declared: dict[str, Expression],
    common: Conjunction,
    cases: list[Conjunction],
    where: Expression,
) -> Property:
    """The common inequalities stay apart from the cases, since they may bound a whole image."""
    inputs = _count("X", declared)
    outputs = _count("Y", declared)
    common_bounds, common_rows = _by_kind(common)
    by_bounds: dict[tuple[Bound, ...], list[tuple[Row, ...]]] = {}
    row_count = 0
    for case in cases:
        bounds, rows = _by_kind(case)
        row_count += len(common_rows) + len(rows)
        require_few(row_count, where)
        by_bounds.setdefault(bounds, []).append(common_rows + rows or (_ALWAYS,))
    if not row_count:
        raise ValueError("it asserts nothing of the outputs, so it may be truncated.")
    if max(len(by_bounds) * inputs, row_count * outputs) > MAX_VALUES:
        raise where.error(f"multiplied out, it has more than {MAX_VALUES:,} numbers")

    shared = _narrowed(np.repeat([[-math.inf], [math.inf]], inputs, 1), common_bounds)
    by_form: dict[_Form, list[tuple[np.ndarray, list[float]]]] = {}
    for bounds, conjunctions in by_bounds.items():
        if sum(map(len, conjunctions)) > MAX_ROWS:
            raise where.error(
                f"multiplied out, a box has more than {MAX_ROWS:,} inequalities on outputs"
            )
        box = _narrowed(shared, bounds)
        is_empty = box[0] > box[1]
        if is_empty.any():
            continue
        if not np.isfinite(box).all():
            place, end = np.argwhere(~np.isfinite(box.T))[0]
            raise declared[f"X_{place}"].error(f"X_{place} has no {('lower', 'upper')[end]} bound")
        form = tuple(tuple(row.weights for row in rows) for rows in conjunctions)
        offsets = [row.offset for rows in conjunctions for row in rows]
        by_form.setdefault(form, []).append((box, offsets))
    if not by_form:  # Any network would be safe, which is never what was meant.
        name = f"X_{is_empty.argmax()}"
        raise declared[name].error(f"no value of {name} meets all of its bounds")
    return Property(inputs, outputs, [_boxes(*each, outputs) for each in by_form.items()])


def _by_kind(conjunction: Conjunction) -> tuple[tuple[Bound, ...], tuple[Row, ...]]:
    bounds = tuple(each for each in conjunction if isinstance(each, Bound))
    return bounds, tuple(each for each in conjunction if isinstance(each, Row))


def _narrowed(box: np.ndarray, bounds: tuple[Bound, ...]) -> np.ndarray:
    """(2, d): the lower and the upper ends."""
    box = box.copy()
    for place, low, high in bounds:
        box[0, place] = max(box[0, place], low)
        box[1, place] = min(box[1, place], high)
    return box


def _boxes(form: _Form, members: list[tuple[np.ndarray, list[float]]], outputs: int) -> Boxes:
    """A conjunction is a group of rows: it fails, and so is safe, where one of them is positive."""
    groups = [group for group, rows in enumerate(form) for _ in rows]
    weights = np.zeros((len(groups), outputs))
    for index, row in enumerate(row for rows in form for row in rows):
        for place, weight in row:
            weights[index, place] = weight
    ends, offsets = map(np.array, zip(*members, strict=True))
    return Boxes(ends[:, 0], ends[:, 1], LinearSpecification(weights, offsets, groups))
