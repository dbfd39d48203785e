"""Which of a table's columns are features, and why the others are not."""

import re

import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from lightning_robust.auditing.tables.columns import (
    decimal_mark,
    holds_dates,
    may_be_thousands,
    read_numbers,
)
from lightning_robust.auditing.tables.labels import spelling_key
from lightning_robust.auditing.tables.reading import (
    Findings,
    ReadOptions,
    find_column,
    listed,
    plain_name,
)

MAX_CATEGORIES = 100

_ID_NAME = re.compile(r"(.* )?(id|uuid)|index|idx|row|row ?(id|no\.?|number)|unnamed: ?\d+|#|")

Columns = dict[str, pd.Series]


def read_features(columns: Columns, options: ReadOptions, findings: Findings) -> Columns:
    """Each feature as float64, with NaN where a value is missing, or as text."""
    needed = _needed(columns, options, findings)
    columns = columns if needed is None else needed
    marks = _decimal_marks(columns, options, findings)
    features: Columns = {}
    for name, cells in columns.items():
        if needed is None and _named_as_id(name):
            findings.notes.append(f"Left out column {name!r}: its name marks an ID.")
            continue
        is_text = len(features) in options.text or _is_switch(cells, options)
        numbers = None if is_text else read_numbers(cells, name, marks[name], findings)
        values = _as_text(cells) if numbers is None else numbers
        if needed is None and (reason := _no_feature(values, options)):
            findings.notes.append(f"Left out column {name!r}: {reason}.")
            continue
        features[name] = values
        if numbers is None:
            _note_spellings(values, name, findings)
        elif needed is None and len(values) >= 50 and _are_distinct_integers(values):
            findings.notes.append(f"Column {name!r} never repeats. If it is an ID, --ignore it.")
    if isinstance(options.needed, int) and len(features) != options.needed:
        findings.problems.append(
            f"the model takes {options.needed} columns and does not name them, and the table has "
            f"{len(features)}: {listed(list(features), 30)}. Give it the model's columns in their "
            "order, and leave out others with --ignore."
        )
    elif not features and not findings.problems:
        kind = "column of numbers or categories" if options.categories else "numeric column"
        findings.problems.append(" ".join([f"it has no {kind} beside the label.", *findings.notes]))
    return features


def _needed(columns: Columns, options: ReadOptions, findings: Findings) -> Columns | None:
    """A model's columns, in its order and under its names, if they can be told."""
    names = options.needed
    if names is None or isinstance(names, int):
        return columns if names == len(columns) else None
    if options.header is False and len(names) == len(columns) and set(names) != set(columns):
        findings.notes.append("The columns were given the model's names, in their order.")
        return dict(zip(names, columns.values(), strict=True))
    found, lacking = {}, []
    for name in names:
        try:
            found[name] = find_column(columns, name)
        except ValueError:
            lacking.append(repr(name))
    if lacking:
        findings.problems.append(
            f"the model takes the columns {listed(lacking, 30)}, which it lacks. Beside the label "
            f"it has {listed([repr(name) for name in columns], 30)}."
        )
    if unused := [repr(name) for name in columns if name not in found.values()]:
        findings.notes.append(f"Left out columns that the model does not take: {listed(unused)}.")
    return {name: columns[own] for name, own in found.items()}


def _decimal_marks(
    columns: Columns, options: ReadOptions, findings: Findings
) -> dict[str, str | None]:
    """Each column's own mark, or else the one that the other columns agree on."""
    marks = {name: options.decimal or decimal_mark(cells) for name, cells in columns.items()}
    found = set(marks.values()) - {None}
    if "," in found and options.decimal is None:
        findings.notes.append("Commas in numbers were read as decimal marks.")
    shared = found.pop() if len(found) == 1 else None
    findings.problems += [
        f"column {name!r} has points that may separate thousands. Pass --decimal ',' if they do, "
        "or --decimal '.' if they are decimal marks."
        for name, mark in marks.items()
        if not (mark or shared) and may_be_thousands(columns[name])
    ]
    return {name: mark or shared for name, mark in marks.items()}


def _is_switch(cells: pd.Series, options: ReadOptions) -> bool:
    """True and false are categories where there are any, and else 1 and 0."""
    if not options.categories or is_any_real_numeric_dtype(cells):
        return False
    return bool(cells.str.lower().isin(("true", "false", "")).all())


def _as_text(cells: pd.Series) -> pd.Series:
    text = cells.astype("string").fillna("")
    return text.str.removesuffix(".0") if is_any_real_numeric_dtype(cells) else text


def _named_as_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(plain_name(re.sub("(?<=[a-z])(?=I[dD]$)", " ", name))))


def _no_feature(values: pd.Series, options: ReadOptions) -> str | None:
    if is_any_real_numeric_dtype(values):
        counts_rows = values.min() in (0, 1) and values.max() - values.min() == len(values) - 1
        if len(values) >= 20 and counts_rows and _are_distinct_integers(values):
            return "it numbers the rows, as an ID does"
        return None
    example, distinct = f"such as {values.max()[:40]!r}", values.nunique()
    if holds_dates(values):
        return f"it holds dates, {example}. To use them, turn them into numbers"
    if not options.categories:
        return f"it holds text, {example}"
    if distinct > min(MAX_CATEGORIES, max(10, len(values) // 2)) or distinct == len(values):
        return f"it holds {distinct:,} different texts, {example}, too many for categories"
    return None


def _are_distinct_integers(numbers: pd.Series) -> bool:
    return numbers.is_unique and bool((numbers % 1 == 0).all())


def _note_spellings(text: pd.Series, name: str, findings: Findings) -> None:
    spellings: dict[str, str] = {}
    for value in text.unique():
        if (first := spellings.setdefault(spelling_key(value), value)) != value:
            findings.notes.append(
                f"Column {name!r} holds both {first[:40]!r} and {value[:40]!r}, which count as two "
                "categories. If they are one, spell it in one way."
            )
            return
