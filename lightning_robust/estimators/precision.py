"""The values that each column of a user's table can hold. Points and thresholds lie among them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.threat.columns import as_table
from lightning_robust.threat.table import TableRegion

SAMPLE_ROWS = 256  # on which a pipeline shows in which precision it reads whole numbers
_FLOAT32: np.dtype = np.dtype(np.float32)
_FLOAT64: np.dtype = np.dtype(np.float64)
_ALL = slice(None)


class Precision:
    """Rounding to a column's own floats, and to whole numbers where its budget says so.

    Values are float64. Their last axis runs over `columns`, which are all by default.

    Attributes:
        eps: (d,). The relative spacing of each column's floats.
    """

    def __init__(self, region: TableRegion) -> None:
        layout = region.columns
        floats = [
            own if own is not None and own.kind == "f" else layout.fallbacks.get(at, _FLOAT64)
            for at, own in enumerate(layout.dtypes)
        ]
        bits = np.array([8 * min(8, dtype.itemsize) for dtype in floats], np.int64)
        self._narrow = {np.dtype(f"float{n}"): bits == n for n in (16, 32) if n in bits}
        self._integer = region.integer
        self.eps = np.full(layout.count, np.finfo(np.float64).eps)
        for dtype, mask in self._narrow.items():
            self.eps[mask] = np.finfo(dtype).eps

    def down(self, values: np.ndarray, columns: np.ndarray | slice = _ALL) -> np.ndarray:
        """The greatest values of the columns that are at most these."""
        found = np.where(self._integer[columns], np.floor(values), values)
        for dtype, mask in self._narrow.items():
            with np.errstate(over="ignore"):
                near = found.astype(dtype)
                near = np.where(near > found, np.nextafter(near, dtype.type(-np.inf)), near)
            found = np.where(mask[columns], near, found)
        return found

    def up(self, values: np.ndarray, columns: np.ndarray | slice = _ALL) -> np.ndarray:
        """The least values of the columns that are at least these."""
        return 0.0 - self.down(-values, columns)

    def above(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The least values of the columns that are greater than these."""
        return self.up(np.nextafter(values, np.inf), columns)

    def towards(self, points: np.ndarray, centers: np.ndarray) -> np.ndarray:
        """Points that the columns can hold, which are no further from the centers."""
        if not self._narrow:
            return points
        way = np.where(points < centers, -1.0, 1.0)
        return way * self.down(way * points) + 0.0


def choose_fallbacks(
    region: TableRegion, moving: np.ndarray, transform: Callable[[Any], Any] | None
) -> None:
    """Say which floats a frame's short integers become if a threat gives them fractions.

    NumPy reads int16 beside float32 as float32, and a scaler reads int16 alone as float64. The
    other choice would change the rounding of every column that is scaled along with it.

    Args:
        transform: A pipeline's steps, which are asked, if they are known to take fractions.
    """
    layout = region.columns
    numbers = {at: dtype for at, dtype in enumerate(layout.dtypes) if dtype is not None}
    short = [at for at, own in numbers.items() if own.kind in "iu" and own.itemsize <= 2]
    if not short or not hasattr(region.source, "columns"):
        return
    likely, other = _FLOAT64, _FLOAT32
    if np.result_type(*set(numbers.values())) == _FLOAT32:
        likely, other = other, likely
    layout.fallbacks = dict.fromkeys(short, likely)
    short = [at for at in short if moving[at]]
    if transform is None or not short:
        return

    # One more row takes the fractions, so that the sample's own values stay as they are.
    sample = region[np.append(np.arange(min(len(region), SAMPLE_ROWS)), 0)]

    def features(fractional: list[int]) -> pd.DataFrame:
        points = sample.values.copy()
        points[-1, fractional] = 0.5
        return pd.DataFrame(as_table(transform(sample.rows(points)))).iloc[:-1].astype(object)

    expected = features([])
    if not features(short).equals(expected):
        for at in short:
            if not features([at]).equals(expected):
                layout.fallbacks[at] = other
