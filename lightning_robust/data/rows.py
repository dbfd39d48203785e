"""Rows in the user's own container, and the numbers by which a sample's checks know them."""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_robust.threat.columns import take_rows

_CHUNK_ROWS = 2048
_CHUNK_VALUES = 2**22
_LEAST_SPARSE_ROWS = 64
_WIDEST_SPARSE = 2**14
_FOLDED_WIDTH = 1024
# Float32 holds this many codes in [0, 1) exactly.
_TEXT_CODES = 2**24


def column_names(x: Any) -> list[Any] | None:
    """The columns of a pandas or polars frame, or None for anything else."""
    return list(x.columns) if hasattr(x, "columns") else None


def take_columns(frame: Any, names: Sequence[Any]) -> Any:
    return frame[list(names)]


def indexable(x: Any) -> Any:
    """A container that `take_rows` can read. Only lists and some sparse formats change."""
    if sparse.issparse(x):
        return x if x.format in ("csr", "csc") else x.tocsr()
    if hasattr(x, "shape"):
        return x
    array = np.asarray(x)
    # NumPy turns every number of a list into text if one cell is text.
    return np.array(x, dtype=object) if array.dtype.kind in "US" else array


def rows_in_a_chunk(values_in_a_row: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // max(1, values_in_a_row)))


def in_chunks(x: Any, rows: Tensor | None = None) -> Iterator[tuple[Tensor, Any]]:
    """Some rows of an `indexable` container, or all, a chunk at a time with their numbers."""
    size = rows_in_a_chunk(math.prod(x.shape[1:]))
    if sparse.issparse(x):
        size = max(size, _LEAST_SPARSE_ROWS)
    for part in (torch.arange(x.shape[0]) if rows is None else rows).split(size):
        yield part, take_rows(x, part)


def as_numbers(x: Any) -> Tensor:
    """Equal rows give equal numbers, whatever their container and whatever other rows it holds.

    Text becomes a hash in [0, 1), and a missing value NaN. Very wide sparse rows are folded.
    """
    if isinstance(x, Tensor):
        return x.detach()
    if sparse.issparse(x):
        return torch.from_numpy(fold(x, _FOLDED_WIDTH) if _is_wide(x) else x.toarray())
    if hasattr(x, "iloc"):
        columns = [x.iloc[:, at].to_numpy() for at in range(x.shape[1])]
    elif hasattr(x, "get_columns"):
        columns = [column.to_numpy() for column in x.get_columns()]
    elif x.dtype.kind in "fiub":
        return torch.tensor(np.ascontiguousarray(x))
    else:
        columns = list(x.reshape(len(x), -1).T)
    return torch.from_numpy(np.column_stack([_column_numbers(column) for column in columns]))


def fold(rows: Any, width: int) -> np.ndarray:
    """(N, width), float64: each column, times a fixed random weight, added to one of `width`."""
    folded = rows @ _folding(rows.shape[1], width)
    return folded.toarray() if sparse.issparse(folded) else np.ascontiguousarray(folded)


@lru_cache(maxsize=4)
def _folding(count: int, width: int) -> sparse.csr_array:
    random = np.random.RandomState(0)  # Its numbers are the same in every version of NumPy.
    weights = random.uniform(0.5, 1.5, count) * random.choice([-1, 1], count)
    targets = random.permutation(count) % width
    return sparse.csr_array((weights, targets, np.arange(count + 1)), (count, width))


def layout(x: Any) -> str:
    """What a model may see of a container besides its numbers: its kind, columns and dtypes."""
    dtypes = x.dtypes if hasattr(x, "dtypes") else [x.dtype]
    return repr((type(x).__name__, column_names(x), [repr(dtype) for dtype in dtypes]))


def _is_wide(x: Any) -> bool:
    return x.shape[1] > _WIDEST_SPARSE


def _column_numbers(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind in "fiub":
        return column.astype(np.float64)
    import pandas as pd

    codes, distinct = pd.factorize(column)
    numbers = [_cell_number(cell) for cell in distinct]
    return np.array([*numbers, math.nan])[codes]  # A missing cell has the code -1.


def _cell_number(cell: Any) -> float:
    if isinstance(cell, Real | np.bool_):
        return float(cell)
    return zlib.crc32(str(cell).encode(errors="replace")) % _TEXT_CODES / _TEXT_CODES
