"""A user's table as numeric features and class indices, with every treatment stated."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from lightning_robust.data.table_files import check_size, plain_name, read_cells

MAX_CLASSES = 1000
MAX_VALUE = 1e30  # Its square, summed over all columns, must fit a float.

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".")
_ID_NAME = re.compile(r"(.* )?(id|uuid)|index|idx|row|row ?(id|no\.?|number)|unnamed: ?\d+|#|")
_NUMBER_LIKE = r"[^A-Za-z]*\d[^A-Za-z]*([eE][-+]?\d+)?"
# "1,234" may be a thousand and more; "0,234", "1,5" and "1234,567" cannot.
_DECIMAL_COMMA = r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?"


@dataclass(frozen=True, eq=False)
class Table:
    """Features `x` (N, d) in the source's units, and `y` (N,), which indexes `classes`.

    `rows` names each row as the source does, and `notes` says what was left out or interpreted.
    """

    x: np.ndarray
    y: np.ndarray
    features: tuple[str, ...]
    classes: tuple[str, ...]
    rows: pd.Index
    notes: tuple[str, ...]
    units: str = "the table's own units"


def read_table(
    source: str | Path | pd.DataFrame,
    label: str | None = None,
    *,
    ignore: Sequence[str] = (),
    drop_missing: bool = False,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Table:
    """Read a labelled table. `audit` documents the arguments."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    name = "the table" if isinstance(source, pd.DataFrame) else source
    try:
        if not isinstance(source, pd.DataFrame):
            source, label = read_cells(Path(source).expanduser(), label, encoding)
        elif label is None:
            raise ValueError("name the column that holds the classes, with label=.")
        check_size(*source.shape)
        ignore = [ignore] if isinstance(ignore, str) else ignore
        return _interpret(source, label, ignore, drop_missing, decimal)
    except ValueError as error:
        raise ValueError(f"cannot read {name}: {error}") from error


def _interpret(
    frame: pd.DataFrame, label: str, ignore: Sequence[str], drop_missing: bool, decimal: str | None
) -> Table:
    notes: list[str] = []
    columns = _filled_columns(frame, notes)
    label = _column(columns, label)
    labels = columns.pop(label)
    every = {str(name).strip() for name in frame} - {label} | columns.keys()
    for name in ignore:
        columns.pop(_column(sorted(every), name), None)
    if decimal is None and _has_decimal_commas(columns):
        decimal = ","
        notes.append("Commas in numbers were read as decimal marks.")
    features = _features(columns, decimal or ".", notes)
    labels = _label_names(labels, notes)

    absent = {name: v.isna() for name, v in (*features.items(), (label, labels)) if v.hasnans}
    keep = np.ones(len(labels), dtype=bool)
    for name, rows in absent.items():
        if not drop_missing:
            raise ValueError(
                f"row {rows.idxmax()}, column {name!r} has no value ({rows.sum()} in this column). "
                "Remove the row if it is a note or a total. Otherwise fill such cells, leave out "
                "their rows with --drop-missing true, or leave out the column with --ignore."
            )
        keep &= ~rows.to_numpy()
    if absent:
        notes.append(f"Left out rows with missing values: {_listed(labels.index[~keep])}.")
    y, classes = _classes(labels[keep], label, notes)
    x = np.column_stack(list(features.values()))[keep]
    return Table(x, y, tuple(features), classes, labels.index[keep], tuple(notes))


def _filled_columns(frame: pd.DataFrame, notes: list[str]) -> dict[str, pd.Series]:
    """Each column as numbers or as trimmed text, without the rows and columns that are empty."""
    columns: dict[str, pd.Series] = {}
    filled = np.zeros(len(frame), dtype=bool)
    for position, (header, cells) in enumerate(frame.items(), start=1):
        name = str(header).strip()
        if is_any_real_numeric_dtype(cells):
            present = cells.notna().to_numpy()
        else:
            cells = cells.astype("string").fillna("").str.strip()
            present = (cells != "").to_numpy(dtype=bool)
        if present.any():
            if (name := name or f"Unnamed: {position}") in columns:
                raise ValueError(f"two columns are named {name!r}. Rename or remove one.")
            columns[name] = cells
            filled |= present
        elif name and len(frame):
            notes.append(f"Left out column {name!r}: it is empty.")
    if not filled.any():
        raise ValueError("it has no rows of data.")
    if not filled.all():
        notes.append(f"Skipped empty rows: {_listed(frame.index[~filled])}.")
        columns = {name: cells[filled] for name, cells in columns.items()}
    return columns


def _column(columns: Collection[str], wanted: str) -> str:
    if wanted in columns:
        return wanted
    matches = [name for name in columns if plain_name(name) == plain_name(wanted)]
    if len(matches) != 1:
        raise ValueError(
            f"{len(matches) or 'no'} columns with values are named {wanted!r}. "
            f"Choose among {_listed([repr(name) for name in matches or columns], 30)}."
        )
    return matches[0]


def _has_decimal_commas(columns: dict[str, pd.Series]) -> bool:
    texts = [cells for cells in columns.values() if not is_any_real_numeric_dtype(cells)]
    return not any(cells.str.fullmatch(r"[-+]?\d*\.\d+").any() for cells in texts) and any(
        cells.str.fullmatch(_DECIMAL_COMMA).any() for cells in texts
    )


def _features(
    columns: dict[str, pd.Series], decimal: str, notes: list[str]
) -> dict[str, pd.Series]:
    features = {}
    for name, cells in columns.items():
        if _ID_NAME.fullmatch(plain_name(re.sub("(?<=[a-z])(?=I[dD]$)", " ", name))):
            notes.append(f"Left out column {name!r}: its name marks an ID.")
        elif (numbers := _numbers(cells, name, decimal)) is None:
            notes.append(f"Left out column {name!r}: it holds text, such as {cells.max()[:40]!r}.")
        elif _counts_rows(numbers):
            notes.append(f"Left out column {name!r}: it numbers the rows, as an ID does.")
        else:
            features[name] = numbers
            if len(numbers) >= 50 and numbers.is_unique and (numbers % 1 == 0).all():
                notes.append(f"Column {name!r} never repeats. If it is an ID, --ignore it.")
    if not features:
        raise ValueError(" ".join(["it has no numeric column beside the label.", *notes]))
    return features


def _numbers(cells: pd.Series, name: str, decimal: str) -> pd.Series | None:
    """A column as float64, with NaN where a value is missing. None for a column of text."""
    if is_any_real_numeric_dtype(cells):
        numbers, unreadable = cells.astype(float), False
    else:
        text = cells.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        text = text.mask(text.isin(_MISSING))
        if decimal == ",":
            text = text.str.replace(".", "?").str.replace(",", ".")
        valid = text.str.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", na=False)
        if not valid.any() and not text.str.fullmatch(_NUMBER_LIKE, na=False).any():
            return None
        numbers = text.where(valid).astype("float64[pyarrow]").astype(float)
        unreadable = ~valid & text.notna()
    wrong = np.asarray(unreadable | (numbers.abs() > MAX_VALUE), dtype=bool)
    if wrong.any():
        value = str(cells.iloc[wrong.argmax()])
        hint = " For decimal commas pass --decimal ','." if "," in value and decimal == "." else ""
        raise ValueError(
            f"row {cells.index[wrong.argmax()]}, column {name!r} holds {value[:40]!r}, which is "
            f"not a plain number within ±{MAX_VALUE:g}. Correct it (no units or thousands "
            f"separators), or leave out the column with --ignore.{hint}"
        )
    return numbers


def _counts_rows(numbers: pd.Series) -> bool:
    count = len(numbers)
    if count < 20 or numbers.min() not in (0, 1) or numbers.max() - numbers.min() != count - 1:
        return False
    return numbers.is_unique and bool((numbers % 1 == 0).all())


def _label_names(cells: pd.Series, notes: list[str]) -> pd.Series:
    """Labels as text, with NaN where missing. Among numbers, 1, 1.0 and +1 are one class."""
    text = cells.astype("string").fillna("").str.normalize("NFC")
    numbers = pd.to_numeric(text.mask(text.str.lower().isin(_MISSING)), errors="coerce")
    if numbers.notna().any() and (numbers.notna() | text.str.lower().isin(_MISSING)).all():
        for spellings in text.groupby(numbers).unique():
            if len(spellings) > 1:
                notes.append(f"The labels {_listed(spellings)} are one number, and so one class.")
        return numbers.astype("string").str.removesuffix(".0")
    return text.mask(text == "")


def _classes(
    labels: pd.Series, column: str, notes: list[str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    counts = labels.value_counts()
    if not 2 <= len(counts) <= MAX_CLASSES:
        raise ValueError(
            f"column {column!r} has {len(counts):,} distinct values, and a label needs 2 to "
            f"{MAX_CLASSES:,} classes."
        )
    spellings: dict[str, str] = {}
    for name, count in counts.items():
        where = f"row {(labels == name).idxmax()}, column {column!r}"
        # Single letters are exempt: "a" and "A" are two classes of handwriting.
        if (first := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
            raise ValueError(
                f"{where} holds {name!r}, and other rows hold {first!r}. Spell one class in one "
                "way, or two classes differently."
            )
        if count == 1:
            raise ValueError(
                f"{where} holds the only {name[:40]!r}. A class with one row cannot be both "
                "learned and tested: correct the label, or remove the row."
            )
        if name.lower() in _MISSING:
            notes.append(f"The label {name!r} counts as a class. Empty it if it means missing.")
    names = counts.index.sort_values()
    numbers = pd.to_numeric(names, errors="coerce")
    names = names if numbers.hasnans else names[numbers.argsort()]
    return names.get_indexer(labels).astype(np.int64), tuple(names)


def _listed(items: Sequence[object] | pd.Index, most: int = 10) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
