"""The cells of a Parquet, LIBSVM or NPZ file, as a DataFrame indexed by row number."""

import io
import itertools
import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from lightning_robust.auditing.tables.reading import (
    Cells,
    ReadOptions,
    check_bytes,
    check_size,
    option,
    plain_name,
)

_NPZ_FEATURES = ("x", "data", "features", "embeddings", "arr_0")
_NPZ_LABELS = ("y", "label", "labels", "target", "arr_1")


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


def read_parquet(path: Path) -> pd.DataFrame:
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


def read_libsvm(text: str, options: ReadOptions) -> Cells:
    from sklearn.datasets import load_svmlight_file

    content = text.encode()
    check_size(content.count(b"\n"), 1)
    try:
        x, y = load_svmlight_file(io.BytesIO(content), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"it is not in LIBSVM format, which is plain text like '+1 1:0.5 2:3' ({error})."
        ) from error
    first = _first_index(bool((x.indices == 0).any()), x.shape[1] - 1, options)
    width = x.shape[1] - first
    if isinstance(options.needed, int):
        width = max(width, options.needed)  # No row of this file need hold the last features.
    check_size(x.shape[0], width)
    entries = x.tocoo()
    # Stored zeros stay stored: to XGBoost they are values, and absent entries are missing.
    places = entries.row.astype(np.int32), (entries.col - first).astype(np.int32)
    rows = csr_matrix((entries.data, places), shape=(x.shape[0], width))
    return Cells(frame_of_arrays(rows.toarray(), y, first), "label", "sparse", native=rows)


def _first_index(has_zero: bool, highest: int, options: ReadOptions) -> int:
    """LIBSVM counts features from 1, and scikit-learn and XGBoost write them from 0."""
    if has_zero and options.first_index == 1:
        raise ValueError(f"it holds the index 0, so leave out {option('first_index')}.")
    if options.first_index is not None:
        return options.first_index
    if has_zero:
        return 0
    if isinstance(options.needed, int) and highest < options.needed:
        raise ValueError(
            f"the model takes {options.needed} features, and no row holds the index 0 or one "
            f"above {highest}. Pass {option('first_index', 0)} or {option('first_index', 1)} to "
            "say which index is the model's first feature."
        )
    return 1


def read_npz(path: Path, label: str | None) -> pd.DataFrame:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {plain_name(name.removesuffix(".npy")): name for name in archive.namelist()}
            x = _read_array(archive, _member(members, _NPZ_FEATURES))
            y = _read_array(archive, _member(members, _NPZ_LABELS if label is None else (label,)))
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
        check_bytes(math.prod(shape) * dtype.itemsize)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
