"""A table as float64, with codes for its categories, and the way back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_robust.threat.budgets import locate
from lightning_robust.threat.model import Threat


class Columns:
    """The layout of an array or DataFrame. A missing value is NaN among the coded values.

    Attributes:
        names: The columns' names, or None.
        categories: For each column that holds no numbers, by position, the category of each code.
            A pandas categorical keeps its codes, and booleans are 0 and 1.
        budgets: The threat's budgets, by position.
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
        self.categories: dict[int, list[Any]] = {}
        for at in range(self.count):
            column = _column(table, at)
            wanted = self.budgets[at].one_of if at in self.budgets else ()
            real = (known or {}).get(at)
            if real is not None:
                self._require_real(at, wanted, list(real))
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
            return np.array(values, dtype=np.float64)
        code = {value: index for index, value in enumerate(self.categories[at])}
        return np.array([code.get(value, -1) for value in values], dtype=np.float64)

    def encode(self, x: Any) -> np.ndarray:
        """(N, d), float64: rows with this layout."""
        table = as_table(x)
        if not is_frame(table) and table.dtype.kind in "fiub":
            return table.astype(np.float64)
        values = np.full(table.shape, np.nan)
        for at in range(self.count):
            present, cells = _present(_column(table, at))
            values[present, at] = self.codes(at, cells)
        return values

    def decode(self, values: np.ndarray, like: Any) -> Any:
        """The rows `like`, changed where `values` differ from them.

        A column keeps its type if that holds the new values exactly, and else becomes float64.
        """
        table = as_table(like)
        moved = (values != self.encode(table)) & ~np.isnan(values)
        if not is_frame(table) and table.dtype.kind in "fiub":
            return _narrowed(values, table.dtype)
        result = table.copy() if is_frame(table) else table.astype(object)
        for at in np.flatnonzero(moved.any(0)).tolist():
            rows, new = moved[:, at], values[moved[:, at], at].tolist()
            if at in self.categories:
                new = [self.categories[at][int(code)] for code in new]
            if is_frame(table):
                result.isetitem(at, _with_cells(table.iloc[:, at], rows, new))
            else:
                result[rows, at] = new
        return result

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
    return hasattr(x, "iloc") and hasattr(x, "columns")


def as_table(x: Any) -> Any:
    """A DataFrame as it is, and anything else as an array with two axes."""
    if is_frame(x):
        return x
    table = x.detach().cpu().numpy() if isinstance(x, Tensor) else np.asarray(x)
    if table.dtype.kind in "US":
        # NumPy turns every number of a list into text if one cell is text.
        table = np.array(x, dtype=object)
    if table.ndim != 2:
        raise ValueError(
            f"a table must be a DataFrame or a dense array of shape (rows, columns), but this "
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


def _narrowed(values: np.ndarray, dtype: Any) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = values.astype(dtype)
    return narrow if np.array_equal(narrow, values, equal_nan=True) else values.copy()


def _with_cells(column: Any, rows: np.ndarray, new: list[Any]) -> Any:
    cells: Any = new
    if column.dtype.kind in "fiu":
        own = getattr(column.dtype, "numpy_dtype", column.dtype)
        cells = _narrowed(np.array(new), own)
        column = column if cells.dtype == own else column.astype(np.float64)
    column = column.copy()
    column.iloc[np.flatnonzero(rows)] = cells
    return column
