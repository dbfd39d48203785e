"""A user's table as features and class indices, with every treatment stated."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from lightning_robust.auditing.tables.columns import tidy, without_column
from lightning_robust.auditing.tables.features import Columns, Feature, read_features
from lightning_robust.auditing.tables.files import read_cells, required_label
from lightning_robust.auditing.tables.labels import label_names, read_classes
from lightning_robust.auditing.tables.reading import (
    Cells,
    Container,
    Findings,
    ReadOptions,
    check_size,
    find_column,
    listed,
    option,
    other_rows,
    plain_name,
)
from lightning_robust.core.printing import counted
from lightning_robust.threat.columns import as_table, is_other_frame, take_rows

NO_CATEGORY = ("", "?")  # "none" and "NA" may well be categories.
_WHOLE = r"[-+]?[0-9]{1,18}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    """Features `x` (N, d) in the source's units, and `y` (N,), which indexes `classes`.

    Attributes:
        x: A missing number is NaN, and a column in `categories` holds indices into its texts.
        rows: Each row's name in the source.
        notes: What was left out or interpreted.
        rows_read: The rows of data in the source, before any were left out.
        train_rows: So many of the last rows came from a training table.
        container: What a program that opened the source would hold.
        given: By feature, the source's rows in the type that such a program would have, where
            that is known. It is kept only for a fitted model.
        native: For a fitted model, the source's rows of the features as a sparse matrix or a frame
            such as polars', if that is the container.
        originals: By feature, its cells as they were read, unless `x` holds them just as well.
        left_out: The same for each column that is neither a feature nor the label, such as an ID.
    """

    x: np.ndarray
    y: np.ndarray
    features: tuple[str, ...]
    classes: tuple[str, ...]
    categories: Mapping[str, tuple[str, ...]]
    label: str
    rows: pd.Index
    notes: tuple[str, ...]
    rows_read: int
    train_rows: int
    container: Container
    given: Mapping[str, pd.Series] = field(default_factory=dict)
    native: Any = None
    originals: Mapping[str, pd.Series] = field(default_factory=dict)
    left_out: Mapping[str, pd.Series] = field(default_factory=dict)
    units: str = "the table's own units"

    @property
    def numeric(self) -> np.ndarray:
        """(d,), bool: the features that are not categories."""
        return np.array([name not in self.categories for name in self.features])

    @property
    def is_numbers(self) -> bool:
        """Whether it has neither categories nor gaps."""
        return not (self.categories or np.isnan(self.x).any())

    def frame(self, x: np.ndarray) -> pd.DataFrame:
        """Rows like those of `self.x`, with named columns and each category as its text."""
        frame = pd.DataFrame(x, columns=list(self.features))
        for name, texts in self.categories.items():
            values = np.array(texts, dtype=object)[frame[name].to_numpy().astype(int)]
            frame[name] = pd.Series(values, dtype=object)
        return frame


@dataclass(frozen=True, eq=False)
class _Source:
    """A source without its empty rows and columns.

    Attributes:
        frame: What is left, tidy.
        rows, columns: Where its rows, and by name its columns, are among `cells`.
    """

    cells: Cells
    frame: pd.DataFrame
    label: str
    rows: np.ndarray
    columns: Mapping[str, int]

    def as_read(self, name: str) -> pd.Series:
        return self.cells.frame.iloc[self.rows, self.columns[name]]


def read_table(
    source: Any, label: str | int | None = None, *, train: Any = None, **options: Any
) -> Table:
    """Read a labelled file or frame, and then the rows of `train`. `options` are `ReadOptions`."""
    settings = ReadOptions(**options)
    findings = Findings()
    label = None if label is None else str(label)
    with _naming(source):
        tested = _read(source, label, settings, findings)
    frame = tested.frame
    trained = None
    if train is not None:
        with _naming(train):
            trained = _read(train, label, settings, findings)
            frame = _joined(frame, trained.frame)
    with _naming(source, train):
        check_size(*frame.shape)
        return _interpret(frame, tested, trained, settings, findings)


@contextmanager
def _naming(*sources: Any) -> Iterator[None]:
    names = [
        str(source) if isinstance(source, str | Path) else "the table"
        for source in sources
        if source is not None
    ]
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {' with '.join(names)}: {error}") from error


def _open(source: Any, label: str | None, options: ReadOptions, findings: Findings) -> Cells:
    if isinstance(source, str | Path):
        return read_cells(Path(source).expanduser(), label, options, findings)
    if isinstance(source, pd.DataFrame):
        return Cells(source, required_label(label), "pandas")
    if not is_other_frame(source):
        raise ValueError(
            f"it is a {type(source).__name__}, and not a file's path or a DataFrame. Make it a "
            "pandas or polars DataFrame that has the labels as a column."
        )
    return Cells(as_table(source), required_label(label), "other frame", native=source)


def _read(source: Any, label: str | None, options: ReadOptions, findings: Findings) -> _Source:
    cells = _open(source, label, options, findings)
    check_size(*cells.frame.shape)
    ignored = [options.ignore] if isinstance(options.ignore, str) else list(options.ignore)
    headers = [str(header).strip() for header in cells.frame]
    needed = _needed_even_if_empty(headers, len(ignored), options)
    columns: Columns = {}
    positions = {}
    empty = []
    filled = np.zeros(len(cells.frame), dtype=bool)
    for position, header in enumerate(headers):
        column = tidy(cells.frame.iloc[:, position])
        present = column.notna() if is_any_real_numeric_dtype(column) else column != ""
        filled |= present.to_numpy(dtype=bool)
        name = header or f"Unnamed: {position + 1}"
        if not present.any() and plain_name(header) not in needed:
            if header:
                empty.append(header)
        elif name in columns:
            findings.problems.append(f"two columns are named {name!r}. Rename or remove one.")
        else:
            columns[name] = column
            positions[name] = position
    if not filled.any():
        findings.raise_problems()
        raise ValueError("it has no rows of data.")
    findings.notes += [f"Left out column {name!r}: it is empty." for name in empty]
    if not filled.all():
        findings.notes.append(f"Skipped empty rows: {listed(cells.frame.index[~filled])}.")
    label = find_column(columns, cells.label)
    for name in ignored:
        try:
            columns.pop(find_column(sorted({*headers, *columns} - {label}), str(name)), None)
        except ValueError as error:
            findings.problems.append(str(error))
    frame = pd.DataFrame(
        {name: column.reset_index(drop=True) for name, column in columns.items()}, copy=False
    )
    frame = frame.set_axis(cells.frame.index)[filled]
    return _Source(cells, frame, label, np.flatnonzero(filled), positions)


def _needed_even_if_empty(headers: list[str], ignored: int, options: ReadOptions) -> set[str]:
    """The plain names of a model's columns. If it names none, their number must tell."""
    names = options.needed or ()
    count = names if isinstance(names, int) else len(names)
    named = [header for header in headers if header]
    if isinstance(names, int) or options.header is False:
        names = named if len(named) == count + ignored + 1 else ()
    return {plain_name(name) for name in names}


def _joined(test: pd.DataFrame, train: pd.DataFrame) -> pd.DataFrame:
    """Read as one, so that a column is of one kind in both, and a class has one index."""
    train = train[[find_column(list(train), name) for name in test]].set_axis(test.columns, axis=1)
    train.index = [f"train {row}" for row in train.index]
    joined = pd.concat([test, train])
    for name in joined.columns[joined.dtypes == np.dtype(object)]:
        joined[name] = tidy(joined[name])
    return joined


def _interpret(
    frame: pd.DataFrame,
    source: _Source,
    trained: _Source | None,
    options: ReadOptions,
    findings: Findings,
) -> Table:
    label = source.label
    labels = label_names(frame[label], findings)
    keep = labels.notna().to_numpy().copy()
    if not keep.all() and not (options.drop_missing or options.fill_missing):
        findings.problems.append(_lacks_value(label, frame.index[~keep]) + ".")
    if not keep.any():
        raise ValueError(f"column {label!r} has no labels.")
    # A total or a footnote has no label, and its words say nothing of a column's kind.
    columns = {name: cells[keep] for name, cells in frame.items() if name != label}
    declared = _declared_categories(source) if options.own_model and options.categories else set()
    features = read_features(columns, declared, source.cells.separator, options, findings)
    complete = _complete_rows(features, int(keep.sum()), options, findings)
    keep[keep] = complete
    if not keep.all():
        findings.notes.append(f"Left out rows with missing values: {listed(frame.index[~keep])}.")
    rows_read = len(source.frame)
    train_rows = int(keep[rows_read:].sum())
    learned = train_rows > 0 or not options.own_model
    y, classes = read_classes(labels[keep], label, findings, learned=learned)
    findings.raise_problems()

    x = np.empty((len(y), len(features)))
    categories = {}
    for position, (name, feature) in enumerate(features.items()):
        if feature.is_numeric:
            x[:, position] = feature.values[complete]
        else:
            x[:, position], texts = pd.factorize(feature.values[complete], sort=True)
            categories[name] = tuple(texts)
    used = {label, *(feature.column for feature in features.values())}
    originals = {
        name: _original(feature.column, source, trained, keep)
        for name, feature in features.items()
        if not feature.is_numeric or source.as_read(feature.column).dtype.kind in "iub"
    }
    return Table(
        x=x,
        y=y,
        features=tuple(features),
        classes=classes,
        categories=categories,
        label=label,
        rows=frame.index[keep],
        notes=tuple(findings.notes),
        rows_read=rows_read,
        train_rows=train_rows,
        container=source.cells.container,
        given=_given(source, features, keep[:rows_read]) if options.own_model else {},
        native=_native(source, features, keep[:rows_read]) if options.own_model else None,
        originals=originals,
        left_out={
            name: _original(name, source, trained, keep)
            for name in source.columns
            if name not in used
        },
    )


def _original(name: str, source: _Source, trained: _Source | None, keep: np.ndarray) -> pd.Series:
    """A column's cells in the rows that stay, numbered from 0."""
    cells = source.as_read(name)
    if trained is not None:
        same = [other for other in trained.columns if plain_name(other) == plain_name(name)]
        more = trained.as_read(same[0]) if same else pd.Series([None] * len(trained.rows))
        if more.dtype != cells.dtype:  # A shared type of number could round an ID.
            cells = cells.astype(object)
            more = more.astype(object)
        cells = pd.concat([cells, more])
    return cells[keep].reset_index(drop=True)


def _declared_categories(source: _Source) -> set[str]:
    if source.cells.container == "text":
        return set()
    dtypes = source.cells.frame.dtypes.tolist()
    return {
        name for name, at in source.columns.items() if isinstance(dtypes[at], pd.CategoricalDtype)
    }


def _given(source: _Source, features: Mapping[str, Feature], keep: np.ndarray) -> Columns:
    """Text has no types, but as in pandas a column of it that spells whole numbers is int64."""
    given = {}
    for name, feature in features.items():
        cells = source.as_read(feature.column)[keep]
        if source.cells.container != "text":
            given[name] = cells
        elif feature.is_numeric and (feature.values % 1 == 0).all():
            text = cells.astype("string").str.strip()
            if text.str.fullmatch(_WHOLE, na=False).all():
                given[name] = text.astype(np.int64)
    return given


def _native(source: _Source, features: Mapping[str, Feature], keep: np.ndarray) -> Any:
    if source.cells.native is None:
        return None
    columns = [source.columns[feature.column] for feature in features.values()]
    return take_columns(take_rows(source.cells.native, source.rows[keep]), columns)


def take_columns(native: Any, positions: list[int], names: list[str] | None = None) -> Any:
    """Some columns of a sparse matrix, or of a frame such as polars' and then under `names`."""
    if not is_other_frame(native):
        return native[:, positions]
    frame = nw.from_native(native, eager_only=True)[:, positions]
    return frame.rename(dict(zip(frame.columns, names or frame.columns, strict=True))).to_native()


def _complete_rows(
    features: Mapping[str, Feature], count: int, options: ReadOptions, findings: Findings
) -> np.ndarray:
    """The rows that stay, given the treatment of missing values."""
    complete = np.ones(count, dtype=bool)
    for name, feature in features.items():
        values = feature.values
        missing = (values.isna() if feature.is_numeric else values.isin(NO_CATEGORY)).to_numpy()
        if not missing.any():
            continue
        if options.drop_missing and missing.all():
            findings.problems.append(
                f"column {name!r} is empty, so {option('drop_missing')} would leave no row. Fill "
                "it in, or leave out that setting."
            )
        elif options.drop_missing:
            complete &= ~missing
        elif feature.is_numeric and not options.fill_missing:
            problem = _lacks_value(name, values.index[missing])
            findings.problems.append(f"{problem}{without_column(options)}.")
        elif not feature.is_numeric and not options.own_model:
            findings.notes.append(
                f"Column {name!r} lacks {counted(missing.sum(), 'value')}. Missing counts as a "
                "category."
            )
    return complete


def _lacks_value(column: str, rows: pd.Index) -> str:
    return (
        f"row {rows[0]}, column {column!r} has no value{other_rows(rows)}. Remove the row if it is "
        f"a note or a total. Otherwise pass {option('fill_missing', True)} or "
        f"{option('drop_missing', True)}"
    )
