"""A user's rows in any container, as float64 with codes for categories, and the way back.

A container is an array, a tensor, a list of rows, a SciPy sparse matrix, a pandas DataFrame, or a
frame of another library that narwhals knows, such as polars.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_robust.threat.budgets import Budget, locate
from lightning_robust.threat.model import Threat

MAX_SPARSE_CELLS = 2**27  # Their witnesses may have no zeros.
SPARSE_CELLS_AT_ONCE = 2**22  # A search on them takes about 100 bytes for each.


class Columns:
    """The layout of a table. A missing value is NaN among the coded values.

    Attributes:
        names: The columns' names, or None.
        categories: For each column that holds no numbers, by position, the category of each code.
            A pandas categorical keeps its codes, and booleans are 0 and 1.
        budgets: The threat's budgets, by position.
        dtypes: Each column's own type of number, or None if it has none.
        fallbacks: By position, the type that a column takes for values that its own cannot hold.
            The default is float64.
    """

    def __init__(
        self,
        x: Any,
        threat: Threat,
        names: Sequence[Any] | None = None,
        known: Mapping[int, Sequence[Any]] | None = None,
    ) -> None:
        table = as_table(x)
        self.count = table.shape[1]
        given = table.columns if is_frame(table) else names
        self.names = None if given is None else list(given)
        self.budgets = locate(threat.budgets or (), self.names, self.count)
        self.dtypes = _number_types(x if is_other_frame(x) else table)
        self.fallbacks: dict[int, np.dtype] = {}
        self.categories: dict[int, list[Any]] = {}
        for at in range(self.count):
            column = _column(table, at)
            wanted = self.budgets[at].one_of if at in self.budgets else ()
            real = (known or {}).get(at)
            if real is not None:
                self._require_real(at, wanted, list(real))
            if wanted and _is_empty(column):
                # A missing value never switches, and the column's type is then an accident.
                wanted = ()
                del self.budgets[at]
            if hasattr(column, "cat"):
                self.categories[at] = column.cat.categories.tolist()
            elif column.dtype.kind == "b":
                self.categories[at] = [False, True]
            elif column.dtype.kind not in "fiu":
                self._read_objects(at, column, [*(() if real is None else real), *wanted])
            if at in self.categories:
                self._require_real(at, wanted, self.categories[at])
            elif text := [value for value in wanted if isinstance(value, str)]:
                raise ValueError(f"{self.title(at)} holds numbers, but its one_of has {text[0]!r}.")

    def title(self, at: int) -> str:
        """A column, as messages name it."""
        return f"column {at if self.names is None else self.names[at]!r}"

    def codes(self, at: int, values: Sequence[Any]) -> np.ndarray:
        """Values of one column as float64. A category that the table lacks is -1."""
        if at not in self.categories:
            # In a column of float32, a budget's 0.1 stands for float32's 0.1.
            own = self.dtypes[at]
            held = own if own is not None and own.kind == "f" else np.float64
            return np.array(values, dtype=held).astype(np.float64)
        code = {value: index for index, value in enumerate(self.categories[at])}
        return np.array([code.get(value, -1) for value in values], dtype=np.float64)

    def encode(self, x: Any) -> np.ndarray:
        """(N, d), float64: rows with this layout."""
        table = as_table(x)
        if not is_frame(table) and table.dtype.kind in "fiub":
            return table.astype(np.float64)
        values = np.full(table.shape, np.nan)
        for at in range(self.count):
            column = _column(table, at)
            if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiu":
                values[:, at] = column
                continue
            present, cells = _present(column)
            values[present, at] = self.codes(at, cells)
        return values

    def decode(self, values: np.ndarray, like: Any, encoded: np.ndarray | None = None) -> Any:
        """The rows `like`, in their container, changed where `values` differ from them.

        A column keeps its type if that holds the new values exactly. A sparse row stores its
        nonzero values, and the zeros that it stored before.

        Args:
            encoded: `encode(like)`, if the caller has it.
        """
        if sparse.issparse(like):
            return _sparse_like(self._narrowed(0, values), like)
        table = like if is_other_frame(like) else as_table(like)
        if isinstance(table, np.ndarray) and table.dtype.kind in "fiub":
            return self._narrowed(0, values)
        encoded = self.encode(table) if encoded is None else encoded
        moved = (values != encoded) & ~np.isnan(values)
        changes = {}
        for at in np.flatnonzero(moved.any(0)).tolist():
            rows = np.flatnonzero(moved[:, at])
            changes[at] = rows, self._cells(at, values[rows, at])
        if is_other_frame(table):
            return self._changed_other_frame(table, changes)
        result = table.copy() if is_frame(table) else table.astype(object)
        for at, (rows, cells) in changes.items():
            if is_frame(table):
                result.isetitem(at, self._changed_series(at, table.iloc[:, at], rows, cells))
            else:
                result[rows, at] = cells
        return result

    def unlisted_dummies(self, group: Budget, values: np.ndarray) -> list[int]:
        """The columns of 0 and 1 that pandas would name as a group's, and that it does not list."""
        return [
            at
            for at, name in enumerate(self.names or ())
            if str(name).startswith(f"{group.column}_")
            and at not in group.one_hot
            and self.categories.get(at) in (None, [False, True], [0, 1])
            and np.isin(np.nan_to_num(values[:, at]), (0, 1)).all()
        ]

    def require_whole_groups(self, values: np.ndarray) -> None:
        """Refuse a group in which all zeros would stand for the category of an unlisted dummy.

        Such a row could switch to a listed dummy, and would then be in two categories at once.
        """
        for group in dict.fromkeys(each for each in self.budgets.values() if each.drop_first):
            members = [int(at) for at in group.one_hot]
            zeros = np.all([values[:, at] == self.codes(at, (0,)) for at in members], axis=0)
            for at in self.unlisted_dummies(group, values):
                if (values[zeros, at] == 1).any():
                    raise ValueError(
                        f"the one_hot group {group.column!r} has drop_first, but leaves out "
                        f"{self.title(at)}, which looks like one of its dummies. Add it to the "
                        "group. If it is about something else, give the group a key that its name "
                        "does not start with."
                    )

    def _cells(self, at: int, values: np.ndarray) -> Any:
        if at in self.categories:
            return [self.categories[at][int(code)] for code in values]
        return values.tolist() if self.dtypes[at] is None else self._narrowed(at, values)

    def _narrowed(self, at: int, values: np.ndarray) -> np.ndarray:
        """The values in the first type that holds them: the column's, its fallback, or float64."""
        for dtype in (self.dtypes[at], self.fallbacks.get(at)):
            if dtype is not None:
                with np.errstate(invalid="ignore", over="ignore"):
                    narrow = values.astype(dtype)
                if dtype == np.float64 or np.array_equal(narrow, values, equal_nan=True):
                    return narrow
        return values.copy()

    def _changed_series(self, at: int, column: Any, rows: np.ndarray, cells: Any) -> Any:
        if isinstance(cells, np.ndarray) and cells.dtype != self.dtypes[at]:
            nullable = not isinstance(column.dtype, np.dtype)
            column = column.astype(cells.dtype.name.title() if nullable else cells.dtype)
        changed = column.array.copy()
        changed[rows] = cells
        return type(column)(changed, index=column.index, dtype=column.dtype)

    def _changed_other_frame(self, table: Any, changes: dict[int, tuple[np.ndarray, Any]]) -> Any:
        frame = nw.from_native(table, eager_only=True)
        changed = []
        for at, (rows, cells) in changes.items():
            column = frame[:, at]
            if isinstance(cells, np.ndarray) and cells.dtype != self.dtypes[at]:
                column = column.cast(nw.Float32 if cells.dtype == np.float32 else nw.Float64)
            new = nw.new_series(column.name, cells, column.dtype, backend=frame.implementation)
            changed.append(column.scatter(rows.tolist(), new))
        return frame.with_columns(changed).to_native()

    def _read_objects(self, at: int, column: Any, others: list[Any]) -> None:
        """A column of Python objects is numeric if all that it holds and may hold are numbers."""
        found = dict.fromkeys(_present(np.array([*others, *column], dtype=object))[1])
        if not all(_is_number(value) for value in found):
            self.categories[at] = list(found)

    def _require_real(self, at: int, wanted: Sequence[Any], real: list[Any]) -> None:
        if unknown := [value for value in wanted if value not in real]:
            raise ValueError(
                f"the one_of of {self.title(at)} has {unknown[0]!r}, which is not among its "
                f"categories: {', '.join(map(repr, real[:30]))}."
            )


def is_frame(x: Any) -> bool:
    """Whether it is a pandas DataFrame."""
    return hasattr(x, "iloc") and hasattr(x, "columns")


def is_other_frame(x: Any) -> bool:
    """Whether it is a frame of another library, such as polars."""
    is_plain = isinstance(x, np.ndarray) or is_frame(x)
    return not is_plain and nw.dependencies.is_into_dataframe(x)


def column_names(x: Any) -> list[Any] | None:
    """The names of a frame's columns, or None for any other container."""
    if is_other_frame(x):
        return nw.from_native(x, eager_only=True).columns
    return list(x.columns) if is_frame(x) else None


def for_tensor_of(x: Any, threat: Threat) -> Threat:
    """The threat for a network, which sees a frame as a tensor, whose columns have no names."""
    names = column_names(x)
    if names is None:
        return threat
    if any(budget.drop_first for budget in threat.budgets or ()):
        columns = Columns(x, threat)
        columns.require_whole_groups(columns.encode(x))
    return threat.for_columns(names)


def integer_columns(x: Any) -> list[bool]:
    """For each column of the flattened rows, whether its type is one of integers."""
    if is_frame(x) or is_other_frame(x):
        return [dtype is not None and dtype.kind in "iu" for dtype in _number_types(x)]
    if isinstance(x, Tensor):
        is_integer = not x.is_floating_point() and x.dtype != torch.bool
    else:
        x = x if hasattr(x, "dtype") else np.asarray(x)
        is_integer = x.dtype.kind in "iu"
    return [is_integer] * math.prod(x.shape[1:])


def float_columns(x: Any) -> dict[int, Any]:
    """By position, the names of a frame's columns of floats. Other containers have none."""
    names = column_names(x)
    if names is None:
        return {}
    dtypes = enumerate(_number_types(x))
    return {at: names[at] for at, dtype in dtypes if dtype is not None and dtype.kind == "f"}


def column_values(x: Any, at: int) -> np.ndarray:
    """(N,), float64: one column of numbers of the flattened rows."""
    if is_other_frame(x):
        return nw.from_native(x, eager_only=True)[:, at].cast(nw.Float64).to_numpy()
    if is_frame(x):
        return x.iloc[:, at].to_numpy(np.float64, na_value=np.nan)
    if sparse.issparse(x):
        return x.tocsr()[:, [at]].toarray().ravel().astype(np.float64)
    rows = x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))[:, at].astype(np.float64)


def _is_empty(column: Any) -> bool:
    """Whether a column has rows, and no value in any."""
    return len(column) > 0 and not _present(column)[0].any()


def row_count(x: Any) -> int:
    """How many rows, or labels, any container holds."""
    _refuse_lazy(x)
    return x.shape[0] if sparse.issparse(x) else len(x)


def take_rows(x: Any, rows: Any) -> Any:
    """Some rows, or labels, in the same container and types.

    Args:
        rows: A slice, a mask, or indices, which may repeat.
    """
    if not isinstance(rows, slice):
        rows = rows.numpy(force=True) if torch.is_tensor(rows) else np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64, copy=False)
    if hasattr(x, "iloc"):
        return x.iloc[rows]
    if sparse.issparse(x):
        return x.tocsr()[rows].asformat(x.format)
    if isinstance(x, np.ndarray | Tensor):
        return x[rows]
    wrapped = nw.from_native(x, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.DataFrame | nw.Series):
        return wrapped[np.arange(len(wrapped))[rows]].to_native()
    return [x[row] for row in np.arange(len(x))[rows].tolist()]


def join_rows(parts: Sequence[Any]) -> Any:
    """The rows of several containers of one kind, one after the other."""
    first = parts[0]
    if hasattr(first, "iloc"):
        import pandas as pd

        return pd.concat(parts)
    if sparse.issparse(first):
        return sparse.vstack(parts, format=first.format)
    if is_other_frame(first):
        frames = [nw.from_native(part, eager_only=True) for part in parts]
        # A column of whole numbers may have taken fractions in some parts only.
        schema = dict(frames[0].schema)
        for frame in frames:
            schema |= {name: kind for name, kind in frame.schema.items() if kind.is_float()}
        casts = [nw.col(name).cast(kind) for name, kind in schema.items() if kind.is_float()]
        return nw.concat([frame.with_columns(casts) for frame in frames]).to_native()
    return torch.cat(list(parts)) if torch.is_tensor(first) else np.concatenate(parts)


def stretches(x: Any) -> tuple[Tensor, ...]:
    """The rows to work on together: all of them, unless they are sparse and many."""
    rows = torch.arange(row_count(x))
    if not sparse.issparse(x):
        return (rows,)
    _require_few_cells(x)
    return rows.split(max(1, SPARSE_CELLS_AT_ONCE // max(1, x.shape[-1])))


def _require_few_cells(x: Any) -> None:
    if (count := x.shape[0] * x.shape[-1]) > MAX_SPARSE_CELLS:
        raise ValueError(
            f"these sparse rows have {count:,} cells, zeros included, above the limit of "
            f"{MAX_SPARSE_CELLS:,}. Pass {MAX_SPARSE_CELLS // x.shape[-1]:,} rows at a time."
        )


def as_table(x: Any) -> Any:
    """Any frame as a pandas DataFrame, and anything else as a dense array with two axes.

    It is for reading. A model gets the user's own container: see `Columns.decode`.
    """
    if is_frame(x):
        return x
    if is_other_frame(x):
        return nw.from_native(x, eager_only=True).to_pandas()
    if sparse.issparse(x):
        _require_few_cells(x)
        x = x.toarray()
    _refuse_lazy(x)
    table = x.detach().cpu().numpy() if isinstance(x, Tensor) else np.asarray(x)
    if table.dtype.kind in "US":
        # NumPy turns every number of a list into text if one cell is text.
        table = np.array(x, dtype=object)
    if table.ndim != 2:
        raise ValueError(
            f"a table must be a DataFrame or an array of shape (rows, columns), but this "
            f"{type(x).__name__} has shape {getattr(x, 'shape', table.shape)}."
        )
    return table


def _column(table: Any, at: int) -> Any:
    return table.iloc[:, at] if is_frame(table) else table[:, at]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _present(column: Any) -> tuple[np.ndarray, list[Any]]:
    """Which cells are not missing, and their values."""
    import pandas as pd

    present = ~np.asarray(pd.isna(column))
    return present, column[present].tolist()


def _refuse_lazy(x: Any) -> None:
    if nw.dependencies.is_polars_lazyframe(x):
        raise TypeError("a LazyFrame holds no rows yet. Pass frame.collect().")


def _number_types(table: Any) -> list[np.dtype | None]:
    if isinstance(table, np.ndarray):
        return [table.dtype if table.dtype.kind in "fiub" else None] * table.shape[1]
    if is_frame(table):
        own = [getattr(dtype, "numpy_dtype", dtype) for dtype in table.dtypes]
    else:
        # Without rows, since pandas would read whole numbers with gaps as floats.
        own = list(as_table(take_rows(table, slice(0))).dtypes)
    return [kind if isinstance(kind, np.dtype) and kind.kind in "fiu" else None for kind in own]


def _sparse_like(values: np.ndarray, like: Any) -> Any:
    stored = values != 0
    before = like.tocoo()
    zeros = before.data == 0
    stored[before.row[zeros], before.col[zeros]] = True
    # scikit-learn's trees take 32-bit indices only.
    places = tuple(index.astype(np.int32) for index in np.nonzero(stored))
    return type(like)(sparse.csr_array((values[stored], places), shape=values.shape))
