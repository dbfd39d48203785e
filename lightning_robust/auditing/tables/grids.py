"""The cells of a CSV file or a worksheet, in which the header has to be found."""

import csv
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple
from xml.etree.ElementTree import ParseError

import pandas as pd

from lightning_robust.auditing.tables.reading import (
    MAX_ROWS,
    Cells,
    Findings,
    ReadOptions,
    check_bytes,
    check_size,
    option,
    other_rows,
    plain_name,
    quoted,
)

LONGEST_LINE = 2**22

_SEPARATORS = (",", "\t", ";", "|", " ")
_HEADER_WITHIN = 100  # Rows, since titles and comments may stand above it.
_POSITION = re.compile(r"-?\d+")
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|\.\d+)\s*")
_NO_HEADER = (
    f"If the file has no header, pass {option('header', False)}, and give the label as the "
    "column's position, from 0, or from the end if negative."
)

Rows = Sequence[Sequence[str]]


class _Start(NamedTuple):
    """Where a table begins: the number of rows above its data, and its columns' names."""

    above: int
    names: list[str]
    label: str


class _Header(NamedTuple):
    """A row that names the label. The least of them is the likeliest header."""

    split_at_spaces: bool  # A title may have the label among its words.
    is_comment: bool
    above: int
    narrowness: int
    separator: str


def read_delimited(
    file: IO[str], lines: int, label: str, options: ReadOptions, findings: Findings
) -> Cells:
    """The cells of a text file of that many lines."""
    head = file.read(LONGEST_LINE).split("\n")[:_HEADER_WITHIN]
    file.seek(0)
    if not any(line.strip() for line in head):
        raise ValueError("it is empty.")
    readings = {separator: _rows(head, separator) for separator in _SEPARATORS}
    if options.header is False:
        separator = _steadiest(readings)
        start = _without_header(readings[separator], label)
    else:
        separator, above = _naming(readings, label, next(line for line in head if line.strip()))
        start = _with_header(readings[separator], above, label, options.header)
    width = len(start.names)
    skipped = start.above if options.header is False else start.above - 1
    check_size(lines - start.above, width)
    try:
        cells = pd.read_csv(
            file,
            sep=separator,
            skiprows=skipped,
            header=None,
            names=range(width + 1),  # One to spare, for a separator that ends each row.
            index_col=False,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(
            f"its rows do not fit its {width} columns. Look for an open quote or an unquoted "
            f"{separator!r} ({str(error).split('error: ')[-1].strip()})."
        ) from error
    cells.index += skipped + 1  # As a spreadsheet numbers them.
    cells = cells.iloc[start.above - skipped :]
    long = cells.pop(width).fillna("").str.strip() != ""
    if long.any():
        rows = cells.index[long]
        findings.problems.append(
            f"row {rows[0]} has more cells than the table's {width}{other_rows(rows)}. "
            f"Look for an unquoted {separator!r}."
        )
        cells = cells[~long]
    return Cells(cells.set_axis(start.names, axis=1), start.label, separator=separator)


def read_excel(path: Path, label: str, options: ReadOptions) -> Cells:
    """The cells of the one worksheet that names the label. A number stays a number."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_bytes(sum(member.file_size for member in archive.infolist()))
        with pd.ExcelFile(path, engine="openpyxl") as book:
            sheet = _choose_sheet(book, label, options)
            cells = _sheet_cells(book, sheet, MAX_ROWS + _HEADER_WITHIN)
    except (zipfile.BadZipFile, zlib.error, KeyError, ParseError) as error:
        raise ValueError(f"it is truncated or not an Excel workbook ({error}).") from error
    head = _as_rows(cells.head(_HEADER_WITHIN))
    if options.header is False:
        start = _without_header(head, label)
    else:
        first = next((", ".join(row) for row in head if any(row)), "")
        start = _with_header(head, _naming({",": head}, label, first)[1], label, options.header)
    cells.index += 1
    cells = cells.iloc[start.above :, : len(start.names)]
    return Cells(cells.set_axis(start.names, axis=1), start.label)


def _sheet_cells(book: pd.ExcelFile, sheet: str, rows: int) -> pd.DataFrame:
    cells = pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False, nrows=rows)
    return cells.mask(cells.isna(), "")  # An error cell, such as #DIV/0!, has no value.


def _as_rows(cells: pd.DataFrame) -> Rows:
    return [[str(cell) for cell in row] for row in cells.to_numpy().tolist()]


def _choose_sheet(book: pd.ExcelFile, label: str, options: ReadOptions) -> str:
    sheets = [str(name) for name in book.sheet_names]
    if options.sheet is None:
        heads = {name: _as_rows(_sheet_cells(book, name, _HEADER_WITHIN)) for name in sheets}
        filled = [name for name in sheets if heads[name]]
        if not filled:
            raise ValueError("it is empty.")
        naming = [name for name in filled if any(_names(row, label) for row in heads[name])]
        sheets = filled if options.header is False else naming or filled[:1]
        if len(sheets) == 1:
            return sheets[0]
    elif options.sheet in sheets:
        return options.sheet
    raise ValueError(f"choose one of its sheets with {option('sheet')}: {quoted(sheets)}.")


def _rows(lines: Iterable[str], separator: str) -> Rows:
    rows: list[list[str]] = []
    try:
        rows.extend(
            csv.reader((f"{s}\n" for s in lines), delimiter=separator, skipinitialspace=True)
        )
    except csv.Error:
        return rows  # With the wrong separator, a wide row is one cell, too long for the reader.
    return rows


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _names(row: Sequence[str], label: str) -> bool:
    return _filled(row) > 1 and plain_name(label) in map(plain_name, row)


def _naming(readings: dict[str, Rows], label: str, first: str) -> tuple[str, int]:
    """The first row that names the label's column: its separator, and the rows above it."""
    found = [
        _Header(separator == " ", row[0].startswith("# "), above, -len(row), separator)
        for separator, rows in readings.items()
        for above, row in enumerate(rows)
        if _names(row, label)
    ]
    if not found:
        raise ValueError(
            f"no header names a column {label!r} beside others. The file begins {first[:200]!r}. "
            + _NO_HEADER
        )
    best = min(found)
    return best.separator, best.above


def _with_header(rows: Rows, above: int, label: str, header: bool | None) -> _Start:
    names = list(rows[above])
    if header is None and _is_data(rows, above, label):
        raise ValueError(
            f"row {above + 1} holds {label!r}, but looks like data and not like a header. "
            f"{_NO_HEADER} If that row is the header, pass {option('header', True)}."
        )
    return _Start(above + 1, names, label)


def _is_data(rows: Rows, above: int, label: str) -> bool:
    """Whether the row in which the label was found may hold it as a value."""
    names = [cell.strip() for cell in rows[above]]
    below = [[cell.strip() for cell in row] for row in rows[above + 1 :] if len(row) == len(names)]
    recurs = [
        any(row[at] == name for row in below if row != names) for at, name in enumerate(names)
    ]
    if not _POSITION.fullmatch(label):
        column = [plain_name(name) for name in names].index(plain_name(label))
        has_numbers = any(_NUMBER.fullmatch(name) for name in names)
        return (has_numbers and (recurs[column] or _follows_data(rows, above))) or all(recurs)
    filled = [name for name in names if name]
    counting = any(filled == [str(n + first) for n in range(len(filled))] for first in (0, 1))
    may_be_position = -len(names) <= int(label) < len(names)
    return _follows_data(rows, above) or all(recurs) or (may_be_position and not counting)


def _follows_data(rows: Rows, above: int) -> bool:
    return any(
        _filled(row) >= _filled(rows[above]) and any(map(_NUMBER.fullmatch, row))
        for row in rows[:above]
    )


def _usual_width(rows: Rows) -> tuple[int, int]:
    """The commonest number of cells in a row that has several, and how many rows have it."""
    widths = Counter(len(row) for row in rows if _filled(row) > 1)
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _steadiest(readings: dict[str, Rows]) -> str:
    """The separator that splits the most rows alike. Commas and spaces also occur in cells."""
    return max("\t;|, ", key=lambda separator: _usual_width(readings[separator])[1])


def _without_header(rows: Rows, label: str) -> _Start:
    """Columns are named by their positions, and the data begin at the first row of full width."""
    width, _ = _usual_width(rows)
    full = [at for at, row in enumerate(rows) if len(row) == width and _filled(row) > 1]
    if not full:
        raise ValueError("no row has two cells or more.")
    if not any(rows[at][-1].strip() for at in full):
        width -= 1  # A separator ends each row.
    if not _POSITION.fullmatch(label) or not -width <= int(label) < width:
        raise ValueError(
            f"without a header, the label is a column's position, from 0 to {width - 1} or from -1 "
            f"for the last, and not {label!r}."
        )
    # A longer or shorter row of numbers above it is damaged data, which must not pass as a title.
    numeric = [
        at for at, row in enumerate(rows) if _filled(row) > 1 and any(map(_NUMBER.fullmatch, row))
    ]
    above = min(full[:1] + numeric[:1])
    return _Start(above, [str(at) for at in range(width)], str(int(label) % width))
