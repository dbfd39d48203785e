import gzip
import operator
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_robust.exchange import vnnlib
from lightning_robust.exchange.vnnlib import parse_vnnlib, read_vnnlib
from tests.exchange.files import box, declarations

HEAD = declarations(2, 2) + f"(assert {box([-2, -2], [2, 2])})\n"  # Five lines.
RELATIONS = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "=": operator.eq,
}
# Whole numbers, so that many points lie exactly on an edge.
GRID = np.stack(np.meshgrid(*[np.arange(-2.0, 3)] * 4), -1).reshape(-1, 4)


def is_unsafe(stated, x, y):
    unsafe = np.zeros(len(x), bool)
    for boxes in stated.boxes:
        for place, (low, high) in enumerate(zip(boxes.low, boxes.high, strict=True)):
            met = boxes.specification[[place] * len(x)].is_met(torch.tensor(y)).numpy()
            unsafe |= ((low <= x) & (x <= high)).all(1) & ~met
    return unsafe


def random_term(chance, depth):
    """Its text, and its values on the grid."""
    kind = chance.choice("ny" if depth == 0 else "ny+-*/~")
    if kind == "n":
        number = chance.randint(-2, 2)
        return chance.choice(["{}", "{}.0", "{}0e-1"]).format(number), number
    if kind == "y":
        place = chance.randrange(2)
        return f"Y_{place}", GRID[:, 2 + place]
    text, values = random_term(chance, depth - 1)
    other, others = random_term(chance, depth - 1)
    return {
        "+": (f"(+ {text} {other})", values + others),
        "-": (f"(- {text} {other} 1)", values - others - 1),
        "*": (f"(* -2 {text} 3)", -6 * values),
        "/": (f"(/ {text} (- 4))", values / -4),
        "~": (f"(- {text})", -values),
    }[kind]


def random_formula(chance, depth):
    kind = chance.choice(["x", "y"] if depth == 0 else ["and", "or", "or", "not", "y"])
    if kind == "not":
        text, holds = random_formula(chance, depth - 1)
        return f"(not {text})", ~holds
    if kind in ("and", "or"):
        parts = [random_formula(chance, depth - 1) for _ in range(chance.randint(1, 3))]
        texts, holds = zip(*parts, strict=True)
        return f"({kind}\n{' '.join(texts)})", (np.all if kind == "and" else np.any)(holds, 0)
    place = chance.randrange(2)
    sides = [(f"X_{place}", GRID[:, place]), random_term(chance, 0)]
    if kind == "y" or "Y" in sides[1][0]:
        sides = [random_term(chance, 2), random_term(chance, 1)]
    chance.shuffle(sides)
    (left, lefts), (right, rights) = sides
    relation = chance.choice(list(RELATIONS))
    holds = RELATIONS[relation](lefts, rights)
    return f"({relation} {left} {right})", np.broadcast_to(holds, len(GRID))


def test_random_formulas_mean_what_they_say():
    chance = random.Random(0)
    compared = 0
    for _ in range(150):
        formulas = [random_formula(chance, 2), random_formula(chance, 2), ("(< Y_0 9)", True)]
        text = HEAD + "".join(f"(assert {formula}) ; a (comment\n" for formula, _ in formulas)
        expected = formulas[0][1] & formulas[1][1]
        try:
            found = is_unsafe(parse_vnnlib(text), GRID[:, :2], GRID[:, 2:])
        except ValueError as error:
            found = np.full(len(GRID), "no value of X_" not in str(error))
        assert np.array_equal(found, expected), text
        compared += 0 < expected.mean() < 1
    assert compared > 50


def test_damaged_text_is_read_or_refused_with_its_line():
    chance = random.Random(0)
    extra = ["(", ")", "()", "X_7", "1e999", "1e-999", "nan", "0", '"', ";", "é", "or", "*", "/"]
    refusals = []
    for _ in range(1000):
        text = f"{HEAD}(assert (< Y_0 9))(assert {random_formula(chance, 2)[0]})"
        tokens = re.findall(r"[()\n]|[^\s()]+", text)
        for _ in range(chance.randint(1, 2)):
            place = chance.randrange(len(tokens))
            new = chance.choices(extra + tokens, k=chance.randint(0, 1))
            tokens[place : place + chance.randint(0, 1)] = new
        try:
            parse_vnnlib(" ".join(tokens))
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 500
    assert [text for text in refusals if not re.match(r"line \d+: |it (decl|asse)", text)] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n(assert (<= Y_0 Y_1)", "line 7: this bracket is never closed"),
        ("(assert (<= Y_0 Y_1)))", r"line 6: .* found '\)'"),
        ("(assert (<= Y_0\n Y_2))", "line 7: 'Y_2' is neither a number nor a declared variable"),
        ("(assert (<= Y_0 0,5))", "line 6: '0,5' is neither"),
        ("(assert (<= Y_0 1e400))", "line 6: the number .* is beyond the range"),
        ("(assert (<= (* Y_0 Y_1) 1))", "line 6: it is not linear"),
        ("(assert (<= (/ Y_0 0) 1))", "line 6: it divides by 0"),
        ("(assert (<= X_0 Y_1))", "line 6: it relates X_0 to Y_1"),
        ("(declare-const Y_1 Real)", "line 6: Y_1 is already declared on line 4"),
        ("(declare-const Y_3 Real)", "line 6: Y_3 is declared, but Y_2 is not"),
        ("(declare-const X_2 Int)", "line 6: expected an input or an output"),
        ("(declare-network net)", "line 6: .* VNN-LIB 1"),
        ("(declare-const X_2 Real)(assert (<= 0 X_2))(assert (<= Y_0 0))", "6: X_2 has no upper"),
        ("(assert (>= X_1 3))(assert (<= Y_0 0))", "line 2: no value of X_1"),
        ("", "asserts nothing of the outputs"),
        pytest.param("(" * 10**6, "line 6: brackets are nested beyond the limit", id="deep"),
        pytest.param("(assert (or (< Y_0 0) (< Y_1 0)))" * 40, "6: multiplied out", id="wide"),
    ],
)
def test_an_error_names_its_line(text, message):
    with pytest.raises(ValueError, match=message):
        parse_vnnlib(HEAD + text)


def test_constants_are_summed_exactly():
    [boxes] = parse_vnnlib(HEAD + "(assert (<= Y_0 (- (+ 1e30 0.1) 1e30)))").boxes
    assert boxes.specification.rows(2).offsets.item() == -0.1


def test_files_may_be_compressed_or_from_windows_but_not_too_large(monkeypatch):
    text = f"; Größe\n{HEAD}(assert (<= Y_0 1))(check-sat)".replace("\n", "\r\n")
    Path("a.vnnlib").write_bytes(text.encode("utf-8-sig"))
    Path("b.vnnlib").write_bytes(text.encode("cp1252"))
    Path("c.vnnlib.gz").write_bytes(gzip.compress(text.encode() + b" " * 10**5))
    for name in "abc":
        assert read_vnnlib(f"{name}.vnnlib").boxes[0].high.tolist() == [[2, 2]]
    Path("d.vnnlib.gz").write_bytes(gzip.compress(text.encode())[:-9])
    with pytest.raises(ValueError, match=r"d.vnnlib.gz: it is truncated"):
        read_vnnlib("d.vnnlib")
    monkeypatch.setattr(vnnlib, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="over the limit of 1,000 bytes"):
        read_vnnlib("c.vnnlib")
