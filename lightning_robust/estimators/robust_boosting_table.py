"""A user's table as the robust booster reads it: numbers, and what each can be changed to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.threat import Threat
from lightning_robust.threat.columns import Columns, as_table, is_frame, take_rows
from lightning_robust.threat.table import TableRegion
from lightning_robust.trees.boosting.bins import MAX_CUTS, as_float32, choose_cuts, to_bins
from lightning_robust.trees.boosting.parallel import each, spans
from lightning_robust.trees.boosting.training import cuts_for, shuffled_by_class

Categories = dict[int, list[Any]]
CHUNK_VALUES = 2**18  # A region holds many float64 arrays of this size.
_CUT_VALUES = 2**21  # from which the thresholds are chosen


def find_categories(x: Any, threat: Threat) -> Categories:
    """For each column of categories, by position, the category of each code.

    Trees split the codes like numbers. Those that the attacker can switch among come first, so that
    one split parts them from the rest. The others follow by frequency: an order that knew the
    labels would let a column of identifiers fool the held-back rows.
    """
    if not hasattr(x, "columns") and x.dtype.kind in "fiub":
        return {}
    table = as_table(x)
    try:
        columns = Columns(table, threat)
    except TypeError as error:
        raise TypeError(
            f"each cell of the X argument must be a string or a number, or missing: {error}."
        ) from None
    found = {}
    for at, categories in columns.categories.items():
        column = _column(table, at)
        if column.dtype.kind == "b":
            continue
        names = list(dict.fromkeys(map(_plain, categories)))
        codes = _codes(column, names)
        counts = np.bincount(codes[~np.isnan(codes)].astype(np.int64), minlength=len(names))
        switching = columns.budgets[at].one_of if at in columns.budgets else ()
        keys = {
            name: (name not in switching, -count, str(name))
            for name, count in zip(names, counts.tolist(), strict=True)
        }
        found[at] = sorted(names, key=keys.__getitem__)
    return found


def encode(x: Any, categories: Categories) -> np.ndarray:
    """(n, d), float64. A category that the fit did not see is missing."""
    table = as_table(x)
    if not is_frame(table) and table.dtype.kind in "fiub" and not categories:
        return table.astype(np.float64)
    values = np.empty(table.shape)
    for at in range(table.shape[1]):
        try:
            values[:, at] = _numbers(_column(table, at), categories.get(at))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"column {table.columns[at] if is_frame(table) else at!r} does not hold what it "
                f"held in the fit, which is {'categories' if at in categories else 'numbers'}: "
                f"{error}."
            ) from None
    return values


def chunks(rows: int, columns: int) -> list[slice]:
    return spans(rows, max(64, CHUNK_VALUES // columns))


@dataclass(frozen=True)
class Reach:
    """What a threat lets each row of a table become.

    Attributes:
        names: The names of an array's columns.
    """

    x: Any
    threat: Threat
    categories: Categories
    names: Sequence[Any] | None

    def cuts(
        self,
        rows: np.ndarray,
        moves: np.ndarray,
        labels: np.ndarray,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """The thresholds for these rows, of which those that `moves` marks are attacked."""
        count = self.x.shape[1]
        most = np.full(count, cuts_for(len(rows), count))
        for at, names in self.categories.items():
            most[at] = min(len(names), MAX_CUTS)
        # The classes take turns, so that the sample holds a rare one too.
        order = shuffled_by_class(labels, generator)
        turns = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        chosen = order[np.argsort(turns, kind="stable")[: max(4096, _CUT_VALUES // count)]]
        low = np.empty((len(chosen), count), np.float32)
        high = np.empty_like(low)

        def fill(chunk: slice) -> None:
            ends = self._ends(rows[chosen[chunk]], moves[chosen[chunk]])
            low[chunk], high[chunk] = map(as_float32, ends)

        each(fill, chunks(*low.shape), work=16 * low.size)
        return choose_cuts(low, high, labels[chosen], most)

    def bins(self, rows: np.ndarray, moves: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """(len(rows), d, 2): the bins of both ends of these rows' regions."""
        bins = np.empty((len(rows), self.x.shape[1], 2), np.uint8)

        def fill(chunk: slice) -> None:
            bins[chunk] = to_bins(*self._ends(rows[chunk], moves[chunk]), cuts)

        each(fill, chunks(*bins.shape[:2]), work=8 * bins.size)
        return bins

    def _ends(self, rows: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest number that the trees can be given in each cell."""
        part = take_rows(self.x, rows)
        if is_frame(part):
            part = part.reset_index(drop=True)
        try:
            region = TableRegion(part, self.threat, self.names)
        except ValueError as error:
            raise self._about_one_row(error, rows) from None
        low, high = region.hull()
        coded = {*self.categories, *region.columns.categories}
        values = encode(part, self.categories) if coded else region.values
        for at in coded:
            # The region has codes of its own, and no distance moves a category.
            low[:, at] = values[:, at]
            high[:, at] = values[:, at]
            if at in region.choices:
                free = region.switches(at)
                options = self._options(region, at)
                low[free, at] = options.min()
                high[free, at] = options.max()
        low[~moves] = values[~moves]
        high[~moves] = values[~moves]
        return low, high

    def _options(self, region: TableRegion, at: int) -> np.ndarray:
        """Our numbers for all that a switching column can hold. A dummy is taken on its own."""
        given = region.choices[at].astype(object)
        if at in region.columns.categories:
            given[:] = [region.columns.categories[at][int(code)] for code in given]
        options = _numbers(given, self.categories.get(at))
        if np.isnan(options).any():
            raise ValueError(
                f"the budget of {region.columns.title(at)} has {given[np.isnan(options)][0]!r}, "
                "which is not among the categories of the fit. Fit again under this threat."
            )
        return options

    def _about_one_row(self, error: ValueError, rows: np.ndarray) -> ValueError:
        """A region counts rows from the start of its chunk, and a user does not."""

        def own_name(found: re.Match[str]) -> str:
            row = rows[int(found[2])]
            return f"{found[1]}{self.x.index[row] if is_frame(self.x) else row}"

        return ValueError(re.sub(r"(^row | in row )(\d+)(?=,| has )", own_name, str(error)))


def distinct_rows(x: Any, labels: np.ndarray, categories: Categories) -> tuple[np.ndarray, ...]:
    """One of each group of equal rows, in the order of their values, and every row's group."""
    values = np.nan_to_num(encode(x, categories), nan=np.inf)
    keys = np.column_stack([values, labels])
    _, rows, groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return rows, groups.reshape(-1)


def _column(table: Any, at: int) -> Any:
    return table.iloc[:, at] if is_frame(table) else table[:, at]


def _numbers(column: Any, categories: list[Any] | None) -> np.ndarray:
    if categories is not None:
        return _codes(column, categories)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return np.asarray(column, np.float64)
    cells = np.asarray(column, dtype=object)
    return np.where(pd.isna(cells), np.nan, cells).astype(np.float64)


def _codes(column: Any, categories: list[Any]) -> np.ndarray:
    places, distinct = pd.factorize(column)
    code = {name: at for at, name in enumerate(categories)}
    # A missing value's place is -1.
    return np.array([*(code.get(_plain(name), np.nan) for name in distinct), np.nan])[places]


def _plain(category: Any) -> Any:
    """As a file can hold it. An interval or a date goes by its text."""
    category = category.item() if isinstance(category, np.generic) else category
    return category if type(category) in (str, int, float, bool) else str(category)
