"""The cells of a file, read by the library that its suffix calls for."""

import bz2
import csv
import gzip
import lzma
import re
import zlib
from pathlib import Path
from typing import IO, Any

import pandas as pd

from lightning_robust.auditing.tables.arrays import read_libsvm, read_npz, read_parquet
from lightning_robust.auditing.tables.grids import LONGEST_LINE, read_delimited, read_excel
from lightning_robust.auditing.tables.reading import (
    Cells,
    Findings,
    ReadOptions,
    check_bytes,
    check_size,
    option,
)

_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BINARY = (".npz", ".parquet", ".pq", ".xlsx", ".xlsm")
_UNREAD = (".xls", ".ods", ".json", ".npy", ".pkl", ".pt", ".zip", ".tar", ".tgz")
_LIBSVM_LINE = re.compile(r"[-+.\deE]+(\s+\d+:\S+)+\s*(#.*)?\s*")


def read_cells(path: Path, label: str | None, options: ReadOptions, findings: Findings) -> Cells:
    check_bytes(path.stat().st_size)
    unpack = _UNPACKERS.get(path.suffix.lower())
    suffix = (Path(path.stem) if unpack else path).suffix.lower()
    if suffix in _UNREAD or (unpack and suffix in _BINARY):
        raise ValueError(
            f"{'packed ' * bool(unpack)}{suffix} files are not read. Use CSV, TSV, ARFF or LIBSVM, "
            "which may be gzipped, or .xlsx, Parquet or NPZ."
        )
    if suffix == ".npz":
        return Cells(read_npz(path, label), "label", "array")
    if suffix in (".parquet", ".pq"):
        return Cells(read_parquet(path), required_label(label), "pandas")
    if suffix in _BINARY:
        return read_excel(path, required_label(label), options)
    try:
        with (unpack or open)(path, "rt", encoding=options.encoding) as file:
            lines = _count_lines(file)
            if suffix == ".arff":
                check_size(lines, 1)
                return _read_arff(file, label, findings)
            if suffix in (".libsvm", ".svm", ".svmlight") or _starts_as_libsvm(file):
                return read_libsvm(file.read(), options)
            return read_delimited(file, lines, required_label(label), options, findings)
    except UnicodeError as error:
        raise ValueError(
            f"it is not {options.encoding.removesuffix('-sig')} text. Save it as UTF-8, or name "
            f"its encoding, as in {option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
        ) from error
    except (gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError) as error:
        raise ValueError(f"it is truncated or not a {path.suffix} file ({error}).") from error
    except (csv.Error, LookupError) as error:
        raise ValueError(str(error)) from error


def required_label(label: str | None) -> str:
    if label is None:
        raise ValueError(f"name the column that holds the classes, with {option('label')}.")
    return label


def _count_lines(file: IO[str]) -> int:
    """It also stops a small archive that unpacks to a huge text."""
    lines = 0
    size = 0
    while piece := file.read(2**22):
        lines += piece.count("\n")
        size += len(piece)
        check_bytes(size)
    file.seek(0)
    return lines


def _starts_as_libsvm(file: IO[str]) -> bool:
    """LIBSVM's own files come without a suffix."""
    first = file.readline(LONGEST_LINE)
    file.seek(0)
    return _LIBSVM_LINE.fullmatch(first) is not None


def _read_arff(file: IO[str], label: str | None, findings: Findings) -> Cells:
    from scipy.io import arff

    try:
        records, meta = arff.loadarff(file)
    except UnicodeDecodeError:
        raise
    except (arff.ArffError, NotImplementedError, ValueError, IndexError, StopIteration) as error:
        raise ValueError(
            f"SciPy's ARFF reader refuses it ({error or 'it has no @data'}). That reader takes "
            "dense rows of numeric, date and nominal attributes in ASCII. Save others as CSV."
        ) from error
    frame = pd.DataFrame(records, index=range(1, len(records) + 1))
    for name, kind in zip(meta.names(), meta.types(), strict=True):
        if kind == "nominal":
            values = frame[name].str.decode("ascii")
            frame[name] = values.mask(values == "?").astype("category")
    if label is None:
        label = meta.names()[-1]
        findings.notes.append(f"The label is the last attribute, {label!r}, as in Weka.")
    return Cells(frame, label)
