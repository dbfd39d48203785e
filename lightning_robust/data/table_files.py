"""The cells of a CSV, TSV, Parquet, LIBSVM or NPZ file, as a DataFrame indexed by row number."""

import csv
import io
import itertools
import math
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

MAX_BYTES = 2**31
MAX_ROWS = 1_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 100_000_000

_SEPARATORS = (",", "\t", ";", "|", " ")
_HEADER_WITHIN = 100  # Rows, since titles and comments may stand above it.
_LONGEST_LINE = 2**22
_LIBSVM_LINE = re.compile(rb"[-+.\deE]+(\s+\d+:\S+)+\s*(#.*)?\s*")
_NPZ_FEATURES = ("x", "data", "features", "embeddings", "arr_0")
_NPZ_LABELS = ("y", "label", "labels", "target", "arr_1")


def read_cells(path: Path, label: str | None, encoding: str) -> tuple[pd.DataFrame, str]:
    """Read a file in the format that its suffix names. Returns the cells and the label's column."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}. Take a sample.")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsx", ".ods", ".json", ".npy", ".pkl", ".pt", ".gz", ".bz2", ".zip"):
        raise ValueError(f"{suffix} files are not read. Use CSV, TSV, Parquet, LIBSVM or NPZ.")
    if suffix == ".npz":
        return _read_npz(path, label), "label"
    try:
        if suffix in (".libsvm", ".svm", ".svmlight") or _starts_as_libsvm(path):
            return _read_libsvm(path, encoding), "label"
        if label is None:
            raise ValueError("name the column that holds the classes, with --label or label=.")
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path), label
        return _read_delimited(path, label, encoding), label
    except UnicodeError as error:
        raise ValueError(
            f"it is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its "
            "encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from error
    except (csv.Error, LookupError) as error:
        raise ValueError(str(error)) from error


def check_size(rows: int, columns: int) -> None:
    """Refuse a table past the limits, before it is built."""
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(
            f"it has {rows:,} rows and {columns:,} columns, and the limits are {MAX_ROWS:,} rows, "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Take a sample, or fewer columns."
        )


def plain_name(name: object) -> str:
    """A column's name without its letter case and spacing."""
    return " ".join(re.split(r"[\s_-]+", str(name).casefold())).strip()


def frame_of_arrays(x: np.ndarray, y: np.ndarray, first: int = 0) -> pd.DataFrame:
    """Features numbered from `first` and a column "label", with rows numbered from 1."""
    if y.size == 0:
        raise ValueError("it is empty.")
    if x.ndim == 0 or y.size != len(x):
        raise ValueError(
            f"the features have the shape {x.shape} and the labels {y.shape}, but they must be "
            "(N, ...) and (N,)."
        )
    check_size(len(x), x.size // len(x))
    frame = pd.DataFrame(x.reshape(len(x), -1), index=range(1, len(x) + 1), copy=False)
    frame.columns = [f"x{first + column}" for column in range(frame.shape[1])]
    return frame.assign(label=y.reshape(-1).astype(str) if y.dtype.kind == "S" else y.reshape(-1))


def _read_delimited(path: Path, label: str, encoding: str) -> pd.DataFrame:
    with open(path, encoding=encoding) as file:
        above, separator, header = _find_header(file, label)
        check_size(_count_lines(file) - above - 1, len(header))
        try:
            cells = pd.read_csv(
                file,
                sep=separator,
                skiprows=above,
                header=None,
                names=range(len(header) + 1),  # One to spare, for a separator that ends each row.
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            raise ValueError(
                f"its rows do not fit its header of {len(header)} columns. Look for an open quote "
                f"or an unquoted {separator!r} ({str(error).split('error: ')[-1].strip()})."
            ) from error
    cells.index += above + 1  # As a spreadsheet numbers them.
    cells = cells.iloc[1:]
    spare = cells.pop(len(header)).str.strip()
    if (spare != "").any():
        raise ValueError(
            f"row {(spare != '').idxmax()} has more cells than the header's {len(header)}. "
            f"Look for an unquoted {separator!r}."
        )
    return cells.set_axis(header, axis=1)


def _find_header(file: IO[str], label: str) -> tuple[int, str, list[str]]:
    """The first row that names the label's column: the rows above, its separator and its cells."""
    head = file.read(_LONGEST_LINE).split("\n")[:_HEADER_WITHIN]
    # Spaces come last, since a title may have the label among its words.
    for separators in (_SEPARATORS[:-1], _SEPARATORS[-1:]):
        found = [
            (names[0].startswith("# "), above, -len(names), separator, names)
            for separator in separators
            for above, names in enumerate(_rows(head, separator))
            if sum(bool(name.strip()) for name in names) > 1
            and plain_name(label) in map(plain_name, names)
        ]
        if found:
            _, above, _, separator, names = min(found)  # A comment is the header's last resort.
            return above, separator, names
    first = next((line for line in head if line.strip()), None)
    if first is None:
        raise ValueError("it is empty.")
    raise ValueError(
        f"no header names a column {label!r} beside others. The file begins {first[:200]!r}."
    )


def _rows(lines: Iterable[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        rows.extend(
            csv.reader((f"{s}\n" for s in lines), delimiter=separator, skipinitialspace=True)
        )
    except csv.Error:
        return rows  # With the wrong separator, a wide row is one cell, too long for the reader.
    return rows


def _count_lines(file: IO[str]) -> int:
    file.seek(0)
    count = sum(piece.count("\n") for piece in iter(lambda: file.read(2**22), ""))
    file.seek(0)
    return count


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_size(file.metadata.num_rows, file.metadata.num_columns)
            for field in file.schema_arrow:
                if pyarrow.types.is_nested(field.type):
                    raise ValueError(
                        f"column {field.name!r} holds {field.type}. Give each value a column of "
                        "its own, or save the arrays as NPZ."
                    )
            frame = file.read().to_pandas()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is truncated or not a Parquet file ({error}).") from error
    return frame.set_axis(range(1, len(frame) + 1))


def _starts_as_libsvm(path: Path) -> bool:
    """LIBSVM's own files come without a suffix."""
    with open(path, "rb") as file:
        return _LIBSVM_LINE.fullmatch(file.readline(_LONGEST_LINE)) is not None


def _read_libsvm(path: Path, encoding: str) -> pd.DataFrame:
    from sklearn.datasets import load_svmlight_file

    content = path.read_text(encoding).encode()
    check_size(content.count(b"\n"), 1)
    try:
        x, y = load_svmlight_file(io.BytesIO(content), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"it is not in LIBSVM format, which is plain text like '+1 1:0.5 2:3' ({error})."
        ) from error
    first = 0 if (x.indices == 0).any() else 1
    check_size(x.shape[0], x.shape[1] - first)
    return frame_of_arrays(x[:, first:].toarray(), y, first)


def _read_npz(path: Path, label: str | None) -> pd.DataFrame:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {plain_name(name.removesuffix(".npy")): name for name in archive.namelist()}
            x, y = (
                _read_array(archive, _member(members, names))
                for names in (_NPZ_FEATURES, _NPZ_LABELS if label is None else (label,))
            )
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is truncated or not an NPZ file ({error}).") from error
    return frame_of_arrays(x, y)


def _member(members: dict[str, str], names: tuple[str, ...]) -> str:
    for name in map(plain_name, names):
        if name in members:
            return members[name]
    raise ValueError(
        f"it holds {', '.join(itertools.islice(members.values(), 20))}, and no array named "
        f"{' or '.join(names)}. Save it with numpy.savez(path, x=features, y=labels)."
    )


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    npy = np.lib.format
    with archive.open(name) as file:
        version = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(
                f"{name} holds pickled objects, which are never loaded. Save it as numbers or as "
                "text: array.astype(float) or array.astype(str)."
            )
        check_size(math.prod(shape[:1]), math.prod(shape[1:]))
        if math.prod(shape) * dtype.itemsize > MAX_BYTES:
            raise ValueError(f"{name} unpacks to more than the limit of {MAX_BYTES:,} bytes.")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
