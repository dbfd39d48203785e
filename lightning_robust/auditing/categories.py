"""A column of categories as a fitted model receives it, refusing those that it may misread."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.auditing.tables.columns import MISSING
from lightning_robust.auditing.tables.labels import as_number, find_value, spelling_key, value_text
from lightning_robust.auditing.tables.reading import Findings, option, quoted
from lightning_robust.core.printing import counted

_SWITCHES = {"true": True, "false": False, "": np.nan}


@dataclass(frozen=True)
class UnseenPolicy:
    """What to do about categories that the model never saw. `audit` documents both."""

    respell: bool = False
    allow: bool = False


@dataclass(frozen=True, eq=False)
class CategoryColumn:
    """The cells that the model receives, and its value for each of the table's texts."""

    cells: pd.Series
    values: dict[str, Any]
    respelled: bool


def read_categories(
    texts: pd.Series,
    given: pd.Series | None,
    known: Sequence[Any] | None,
    policy: UnseenPolicy,
    findings: Findings,
) -> CategoryColumn:
    """One column, named as `texts` is.

    Args:
        texts: The test rows' categories as the table holds them.
        given: The same cells as the user's frame holds them. They reach the model unchanged.
        known: The categories that the model learned, if it says.
    """
    present = [value for value in known or () if not pd.isna(value)]
    values = {value_text(value): value for value in present}
    if given is None:
        values |= _values_of_texts(texts.unique().tolist(), known)
        cells = texts.map(values).astype(object).infer_objects()
    else:
        values |= dict(zip(texts.tolist(), given.tolist(), strict=True))
        cells = given.set_axis(texts.index).rename(texts.name)
    if cells.isna().all():
        findings.notes.append(f"Column {texts.name!r} is empty, so every value is missing.")
        if any(isinstance(value, str) for value in present) and cells.dtype != "category":
            cells = cells.astype(object)  # An encoder of text fails on a column of floats.
    if known is None:
        return CategoryColumn(cells, values, respelled=False)

    spellings = _other_spellings(cells, present)
    respelled = bool(spellings) and (policy.respell or not policy.allow)
    if respelled and not policy.respell:
        found, own = next(iter(spellings.items()))
        findings.problems.append(
            f"column {texts.name!r} holds {found!r}, where the model learned {own!r}. Pass "
            f"{option('respell_categories', True)} to give the model its own spelling, or "
            f"{option('allow_unseen_categories', True)} to give it these as they are."
        )
    if respelled:
        cells = cells.astype(object).map(lambda cell: spellings.get(cell, cell)).infer_objects()
        values = {text: spellings.get(value, value) for text, value in values.items()}
        findings.notes.append(
            f"In column {texts.name!r}, {quoted(spellings)} were respelled as the model knows them."
        )
    _check_unseen(cells, present, policy, findings)
    return CategoryColumn(cells, values, respelled)


def _values_of_texts(texts: list[str], known: Sequence[Any] | None) -> dict[str, Any]:
    """A file holds only text, where a model may know a number, a boolean or padded text."""
    if known is None:
        if all(text.lower() in _SWITCHES for text in texts):
            return {text: _SWITCHES[text.lower()] for text in texts}
        numbers = {text: as_number(text) if text else np.nan for text in texts}
        if None not in numbers.values():  # They are categories only to another model.
            return numbers
        return {text: text or np.nan for text in texts}
    present = [value for value in known if not pd.isna(value)]
    missing = next((value for value in known if pd.isna(value)), np.nan)
    numeric = not any(isinstance(value, str) for value in present)
    by_text = {value_text(value): value for value in present}
    keys = {_loose_key(value) for value in present}
    values = {}
    for text in texts:
        if text in by_text:
            values[text] = by_text[text]
        elif (at := find_value(text, present)) is not None:
            values[text] = present[at]
        elif text.lower() in MISSING and _loose_key(text) not in keys:
            values[text] = missing
        else:
            number = as_number(text) if numeric else None
            values[text] = text if number is None else number
    return values


def _loose_key(value: Any) -> str:
    return spelling_key(value_text(value)).casefold()


def _other_spellings(cells: pd.Series, present: list[Any]) -> dict[Any, Any]:
    """For each unseen category that is one known one spelled otherwise, that known one."""
    alike: dict[str, list[Any]] = {}
    for value in present:
        alike.setdefault(_loose_key(value), []).append(value)
    spellings = {}
    for value in _unseen(cells, present).unique().tolist():
        matches = alike.get(_loose_key(value), [])
        if len(matches) == 1:
            spellings[value] = matches[0]
    return spellings


def _unseen(cells: pd.Series, present: list[Any]) -> pd.Series:
    filled = cells.dropna().astype(object)
    return filled[~filled.isin(present)]


def _check_unseen(
    cells: pd.Series, present: list[Any], policy: UnseenPolicy, findings: Findings
) -> None:
    unseen = _unseen(cells, present)
    if unseen.empty:
        return
    finding = (
        f"{cells.name!r} holds categories that the model never saw in {len(unseen):,} of "
        f"{counted(len(cells), 'row')}: {quoted(unseen.unique().tolist())}."
    )
    if policy.allow or 2 * len(unseen) <= cells.count():
        findings.notes.append(f"Column {finding}")
    else:
        findings.problems.append(
            f"column {finding} It learned {quoted(present)}. Correct the column, or pass "
            f"{option('allow_unseen_categories', True)} if the model really receives these."
        )
