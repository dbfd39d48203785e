"""A column of labels as classes, refusing those that may be slips of the pen."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.auditing.tables.columns import MISSING
from lightning_robust.auditing.tables.reading import Findings, listed
from lightning_robust.core.printing import counted

MAX_CLASSES = 1000


def label_names(cells: pd.Series, findings: Findings) -> pd.Series:
    """Labels as text, with NaN where missing. Among numbers, 1, 1.0 and +1 are one class."""
    text = cells.astype("string").fillna("").str.normalize("NFC")
    numbers = pd.to_numeric(text.mask(text.str.lower().isin(MISSING)), errors="coerce")
    if numbers.notna().any() and (numbers.notna() | text.str.lower().isin(MISSING)).all():
        for spellings in text.groupby(numbers).unique():
            if len(spellings) > 1:
                findings.notes.append(
                    f"The labels {listed(spellings)} are one number, and so one class."
                )
        return numbers.astype("string").str.removesuffix(".0")
    return text.mask(text == "")


def spelling_key(name: str) -> str:
    """What two spellings of one word share. Signs stay, since "A+" is not "A-"."""
    name = unicodedata.normalize("NFKC", name)
    bare = re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)", " ", name.strip(" .,;:!'\"")) or name
    # Single letters keep their case: "a" and "A" are two classes of handwriting.
    return bare.casefold() if len(bare) > 1 else bare


def value_text(value: Any) -> str:
    """A model's label or category as a table would hold it."""
    return str(value).strip().removesuffix(".0" if isinstance(value, float) else "")


def as_number(value: Any) -> float | None:
    """The finite number that a value spells, if any. True is 1."""
    text = value_text(value).lower()
    try:
        number = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def find_value(value: Any, among: Sequence[Any], *, any_spelling: bool = False) -> int | None:
    """The position of the one value with the same text, or else number, or else spelling."""
    keys: list[Callable[[Any], Any]] = [value_text, as_number]
    if any_spelling:
        keys.append(lambda each: spelling_key(value_text(each)))
    for key in keys:
        wanted = key(value)
        if wanted is not None:
            found = [at for at, each in enumerate(among) if key(each) == wanted]
            if len(found) == 1:
                return found[0]
    return None


def read_classes(
    labels: pd.Series, column: str, findings: Findings, *, learned: bool
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's class index, and the classes in order. `learned`: models train on them."""
    counts = labels.value_counts()
    least = 2 if learned else 1
    if not least <= len(counts) <= MAX_CLASSES:
        findings.problems.append(
            f"column {column!r} has {counted(len(counts), 'distinct value')}, and a label needs "
            f"{least} to {MAX_CLASSES:,} classes."
        )
        return np.zeros(len(labels), dtype=np.int64), ()
    spellings: dict[str, str] = {}
    for name, count in counts.items():
        where = f"row {(labels == name).idxmax()}, column {column!r}"
        first = spellings.setdefault(spelling_key(name), name)
        if first != name:
            findings.problems.append(
                f"{where} holds {name!r}, and other rows hold {first!r}. Spell one class in one "
                "way, or two classes differently."
            )
        elif count == 1 and learned:
            findings.problems.append(
                f"{where} holds the only {name[:40]!r}. A class with one row cannot be both "
                "learned and tested: correct the label, or remove the row."
            )
        if name.lower() in MISSING:
            findings.notes.append(
                f"The label {name!r} counts as a class. Empty it if it means missing."
            )
    names = counts.index.sort_values()
    numbers = pd.to_numeric(names, errors="coerce")
    names = names if numbers.hasnans else names[numbers.argsort()]
    return names.get_indexer(labels).astype(np.int64), tuple(names)
