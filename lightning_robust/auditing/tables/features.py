"""Which of a table's columns are features, and why the others are not."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from lightning_robust.auditing.tables.columns import (
    as_text,
    decimal_mark,
    doubtful_point,
    holds_dates,
    read_numbers,
)
from lightning_robust.auditing.tables.labels import spelling_key
from lightning_robust.auditing.tables.reading import (
    Findings,
    ReadOptions,
    find_column,
    listed,
    option,
    plain_name,
    quoted,
)
from lightning_robust.core.printing import counted

MAX_CATEGORIES = 100

_ID_NAME = re.compile(r"(.* )?(id|uuid)|index|idx|row|row ?(id|no\.?|number)|unnamed: ?\d+|#|")

Columns = dict[str, pd.Series]


@dataclass(frozen=True, eq=False)
class Feature:
    """`values` are float64, with NaN where one is missing, or text. `column` is their source."""

    column: str
    values: pd.Series

    @property
    def is_numeric(self) -> bool:
        return is_any_real_numeric_dtype(self.values)


def read_features(
    columns: Columns,
    declared: Collection[str],
    separator: str | None,
    options: ReadOptions,
    findings: Findings,
) -> dict[str, Feature]:
    """The features by name. `declared` are the columns that the source marks as categories."""
    needed = _needed(list(columns), options, findings)
    sources = {name: name for name in columns} if needed is None else needed
    marks = {name: options.decimal or decimal_mark(columns[name]) for name in sources.values()}
    shared = _shared_mark(set(marks.values()), options, findings)
    texts = {key if isinstance(key, int) else plain_name(key) for key in options.text}
    dummies = {plain_name(key) for key in options.dummies}
    features: dict[str, Feature] = {}
    for name, column in sources.items():
        if needed is None and named_as_id(name):
            findings.notes.append(f"Left out column {name!r}: its name marks an ID.")
            continue
        cells = columns[column]
        is_text = len(features) in texts or plain_name(name) in texts or column in declared
        is_dummy = str(len(features)) in dummies or plain_name(name) in dummies
        if not is_dummy and _is_switch(cells, options):
            is_text = True
            if not options.own_model:  # A fitted model may have learned both TRUE and true.
                cells = cells.groupby(cells.str.lower().to_numpy()).transform("first")
        mark = marks[column] or shared
        numbers = None if is_text else read_numbers(cells, name, mark, options, findings)
        if numbers is not None and marks[column] is None:
            _require_clear_points(doubtful_point(cells, shared, separator), name, findings)
        values = as_text(cells) if numbers is None else numbers
        reason = _no_feature(values, options) if needed is None else None
        if reason:
            findings.notes.append(f"Left out column {name!r}: {reason}.")
            continue
        features[name] = Feature(column, values)
        if numbers is None:
            _note_spellings(values, name, findings)
        elif needed is None and len(values) >= 50 and _are_distinct_integers(values):
            findings.notes.append(
                f"Column {name!r} never repeats. If it is an ID, leave it out with "
                f"{option('ignore')}."
            )
    if isinstance(options.needed, int) and len(features) != options.needed:
        findings.problems.append(
            f"the model takes {counted(options.needed, 'column')} and does not name them, and the "
            f"table has {len(features)}: {listed(list(features), 30)}. Give it the model's columns "
            f"in their order, and leave out others with {option('ignore')}."
        )
    elif not features and not findings.problems:
        kind = "column of numbers or categories" if options.categories else "numeric column"
        findings.problems.append(" ".join([f"it has no {kind} beside the label.", *findings.notes]))
    return features


def _needed(columns: list[str], options: ReadOptions, findings: Findings) -> dict[str, str] | None:
    """Under a model's names and in its order, the columns that it takes, if they can be told."""
    names = options.needed
    if names is None or isinstance(names, int):
        return {name: name for name in columns} if names == len(columns) else None
    if options.header is False and len(names) == len(columns) and set(names) != set(columns):
        findings.notes.append("The columns were given the model's names, in their order.")
        return dict(zip(names, columns, strict=True))
    found = {}
    available = dict.fromkeys(columns)
    for name in names:
        with suppress(ValueError):
            found[name] = find_column(available, name)
    lacking = [name for name in names if name not in found]
    if lacking:
        findings.problems.append(
            f"the model takes the columns {quoted(lacking, 30)}, which it lacks. Beside the label "
            f"it has {quoted(columns, 30)}."
        )
    used = set(found.values())
    unused = [name for name in columns if name not in used]
    if unused:
        findings.notes.append(f"Left out columns that the model does not take: {quoted(unused)}.")
    return found


def _shared_mark(marks: set[str | None], options: ReadOptions, findings: Findings) -> str | None:
    """The decimal mark that all columns with a sure one agree on."""
    sure = marks - {None}
    if "," in sure and options.decimal is None:
        findings.notes.append("Commas in numbers were read as decimal marks.")
    return sure.pop() if len(sure) == 1 else None


def _require_clear_points(doubtful: str | None, name: str, findings: Findings) -> None:
    if doubtful is not None:
        findings.problems.append(
            f"column {name!r} has points that may separate thousands, as in {doubtful!r}. Pass "
            f"{option('decimal', ',')} if they do, or {option('decimal', '.')} if they are "
            "decimal marks."
        )


def _is_switch(cells: pd.Series, options: ReadOptions) -> bool:
    """True and false are categories where there are any, and else 1 and 0."""
    if not options.categories or is_any_real_numeric_dtype(cells):
        return False
    words = as_text(cells).str.lower()
    return bool(words.isin(("true", "false", "")).all() and (words != "").any())


def named_as_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(plain_name(re.sub("(?<=[a-z])(?=I[dD]$)", " ", name))))


def _no_feature(values: pd.Series, options: ReadOptions) -> str | None:
    if is_any_real_numeric_dtype(values):
        counts_rows = values.min() in (0, 1) and values.max() - values.min() == len(values) - 1
        if len(values) >= 20 and counts_rows and _are_distinct_integers(values):
            return "it numbers the rows, as an ID does"
        return None
    example = f"such as {values.max()[:40]!r}"
    distinct = values.nunique()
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
        first = spellings.setdefault(spelling_key(value), value)
        if first != value:
            findings.notes.append(
                f"Column {name!r} holds both {first[:40]!r} and {value[:40]!r}, which count as two "
                "categories. If they are one, spell it in one way."
            )
            return
