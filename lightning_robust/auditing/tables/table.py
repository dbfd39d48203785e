"""A user's table as features and class indices, with every treatment stated."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from lightning_robust.auditing.tables.features import Columns, read_features
from lightning_robust.auditing.tables.files import read_cells, required_label
from lightning_robust.auditing.tables.labels import label_names, read_classes
from lightning_robust.auditing.tables.reading import (
    Findings,
    ReadOptions,
    check_size,
    find_column,
    listed,
    other_rows,
)

NO_CATEGORY = ("", "?")  # "none" and "NA" may well be categories.

Source: TypeAlias = str | Path | pd.DataFrame


@dataclass(frozen=True, eq=False)
class Table:
    """Features `x` (N, d) in the source's units, and `y` (N,), which indexes `classes`.

    A missing number is NaN, and a column in `categories` holds indices into its texts. `rows` names
    each row as the source does, and `notes` says what was left out or interpreted. The last
    `train_rows` rows came from a training table, and the other table had `rows_read` of data.
    """

    x: np.ndarray
    y: np.ndarray
    features: tuple[str, ...]
    classes: tuple[str, ...]
    rows: pd.Index
    notes: tuple[str, ...]
    units: str = "the table's own units"
    categories: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    label: str = "label"
    rows_read: int = 0
    train_rows: int = 0

    @property
    def numeric(self) -> np.ndarray:
        """(d,), bool: the features that are not categories."""
        return np.array([name not in self.categories for name in self.features])

    def frame(self, x: np.ndarray) -> pd.DataFrame:
        """Rows like those of `self.x`, with named columns and each category as its text."""
        frame = pd.DataFrame(x, columns=list(self.features))
        for name, texts in self.categories.items():
            values = np.array(texts, dtype=object)[frame[name].to_numpy().astype(int)]
            frame[name] = pd.Series(values, dtype=object)
        return frame

    def subset(self, keep: np.ndarray, note: str) -> Self:
        """The rows where `keep` is true."""
        train_rows = int(keep[len(keep) - self.train_rows :].sum())
        parts = {"x": self.x[keep], "y": self.y[keep], "rows": self.rows[keep]}
        return replace(self, **parts, train_rows=train_rows, notes=(*self.notes, note))


def read_table(
    source: Source, label: str | int | None = None, *, train: Source | None = None, **options: Any
) -> Table:
    """Read a labelled table, and after its rows those of `train`. `options` are `ReadOptions`."""
    settings, findings = ReadOptions(**options), Findings()
    label = None if label is None else str(label)
    with _naming(source):
        frame, column = _cells(source, label, settings, findings)
    rows_read = len(frame)
    if train is not None:
        with _naming(train):
            frame = _joined(frame, _cells(train, label, settings, findings)[0])
    with _naming(source, train):
        check_size(*frame.shape)
        return _interpret(frame, column, rows_read, settings, findings)


@contextmanager
def _naming(*sources: Source | None) -> Iterator[None]:
    names = [
        "the table" if isinstance(s, pd.DataFrame) else str(s) for s in sources if s is not None
    ]
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {' with '.join(names)}: {error}") from error


def _cells(
    source: Source, label: str | None, options: ReadOptions, findings: Findings
) -> tuple[pd.DataFrame, str]:
    """Each column as numbers or as trimmed text, without the rows and columns that are empty."""
    if isinstance(source, pd.DataFrame):
        frame, label = source, required_label(label)
    else:
        frame, label = read_cells(Path(source).expanduser(), label, options, findings)
    check_size(*frame.shape)
    columns: Columns = {}
    empty = []
    filled = np.zeros(len(frame), dtype=bool)
    for position, (header, cells) in enumerate(frame.items(), start=1):
        name = str(header).strip()
        if is_any_real_numeric_dtype(cells):
            present = cells.notna().to_numpy()
        else:
            cells = cells.astype("string").fillna("").str.strip()
            present = (cells != "").to_numpy(dtype=bool)
        filled |= present
        if not present.any() and not (name and _is_needed(name, options)):
            empty += [name] * bool(name)
        elif (name := name or f"Unnamed: {position}") in columns:
            findings.problems.append(f"two columns are named {name!r}. Rename or remove one.")
        else:
            columns[name] = cells
    if not filled.any():
        findings.raise_problems()
        raise ValueError("it has no rows of data.")
    findings.notes += [f"Left out column {name!r}: it is empty." for name in empty]
    if not filled.all():
        findings.notes.append(f"Skipped empty rows: {listed(frame.index[~filled])}.")
    label = find_column(columns, label)
    for name in [options.ignore] if isinstance(options.ignore, str) else options.ignore:
        try:
            known = sorted({str(header).strip() for header in frame}.union(columns) - {label})
            columns.pop(find_column(known, str(name)), None)
        except ValueError as error:
            findings.problems.append(str(error))
    arrays = {name: cells.array for name, cells in columns.items()}
    return pd.DataFrame(arrays, frame.index, copy=False)[filled], label


def _is_needed(name: str, options: ReadOptions) -> bool:
    return not isinstance(options.needed, int | None) and name in options.needed


def _joined(test: pd.DataFrame, train: pd.DataFrame) -> pd.DataFrame:
    """Read as one, so that a column is of one kind in both, and a class has one index."""
    train = train[[find_column(list(train), name) for name in test]].set_axis(test.columns, axis=1)
    train.index = [f"train {row}" for row in train.index]
    for name in test:
        if is_any_real_numeric_dtype(test[name]) != is_any_real_numeric_dtype(train[name]):
            test, train = (
                part.assign(**{name: part[name].astype("string").fillna("")})
                for part in (test, train)
            )
    return pd.concat([test, train])


def _interpret(
    frame: pd.DataFrame, label: str, rows_read: int, options: ReadOptions, findings: Findings
) -> Table:
    labels = label_names(frame[label], findings)
    keep = labels.notna().to_numpy().copy()
    if not keep.all() and not (options.drop_missing or options.fill_missing):
        findings.problems.append(_lacks_value(label, frame.index[~keep]))
    if not keep.any():
        raise ValueError(f"column {label!r} has no labels.")
    # A total or a footnote has no label, and its words say nothing of a column's kind.
    columns = {name: cells[keep] for name, cells in frame.items() if name != label}
    features = read_features(columns, options, findings)
    complete = _complete_rows(features, int(keep.sum()), options, findings)
    keep[keep] = complete
    if not keep.all():
        findings.notes.append(f"Left out rows with missing values: {listed(frame.index[~keep])}.")
    train_rows = int(keep[rows_read:].sum())
    learned = options.learned or train_rows > 0
    y, classes = read_classes(labels[keep], label, findings, learned=learned)
    findings.raise_problems()

    x, categories = np.empty((len(y), len(features))), {}
    for position, (name, values) in enumerate(features.items()):
        if is_any_real_numeric_dtype(values):
            x[:, position] = values[complete]
        else:
            x[:, position], texts = pd.factorize(values[complete], sort=True)
            categories[name] = tuple(texts)
    table = Table(x, y, tuple(features), classes, frame.index[keep], tuple(findings.notes))
    return replace(
        table, categories=categories, label=label, rows_read=rows_read, train_rows=train_rows
    )


def _complete_rows(
    features: Columns, count: int, options: ReadOptions, findings: Findings
) -> np.ndarray:
    """The rows that stay, given the treatment of missing values."""
    complete = np.ones(count, dtype=bool)
    for name, values in features.items():
        numeric = is_any_real_numeric_dtype(values)
        absent = (values.isna() if numeric else values.isin(NO_CATEGORY)).to_numpy()
        if options.drop_missing:
            complete &= ~absent
        elif absent.any() and numeric and not options.fill_missing:
            findings.problems.append(_lacks_value(name, values.index[absent]))
        elif absent.any() and not numeric and options.learned:
            findings.notes.append(
                f"Column {name!r} lacks {absent.sum():,} value(s). Missing counts as a category."
            )
    return complete


def _lacks_value(column: str, rows: pd.Index) -> str:
    return (
        f"row {rows[0]}, column {column!r} has no value{other_rows(rows)}. Remove the row if it is "
        "a note or a total. Otherwise pass --fill-missing true or --drop-missing true, or leave "
        "out the column with --ignore."
    )
