"""A library's trees as our `Ensemble`, with the means to compare the two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_robust.estimators.fitted import dense
from lightning_robust.trees.ensemble import Ensemble


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """Both functions take what the classifier itself takes.

    Attributes:
        scores: The library's own sums of scores, (N, C), or (N,) for the lead of class 1.
        read: The numbers that the trees test, (N, F).
        order: The input's position of each of those numbers, if they are rearranged.
        categorical: The numbers that are codes, even if no tree tests them.
        sparse_is_missing: Whether the zeros of a sparse input count as missing.
    """

    ensemble: Ensemble
    scores: Callable[[Any], np.ndarray]
    read: Callable[[Any], np.ndarray] = dense
    order: Sequence[int] | None = None
    categorical: Sequence[int] = ()
    sparse_is_missing: bool = False


def boosted_classes(trees: int, outputs: int) -> np.ndarray:
    """The class of each tree, when every round has one for each output."""
    return np.arange(trees) % outputs if outputs > 1 else np.ones(trees, np.int64)


def set_bits(words: Any) -> np.ndarray:
    """The members of a bit set that is stored as 32-bit words."""
    octets = np.asarray(words, dtype="<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(octets, bitorder="little"))


def with_codes(frame: Any, categories: Sequence[Any] | None) -> np.ndarray:
    """A DataFrame as float64, with each categorical column coded as it was in training."""
    coded = frame.copy(deep=False)
    columns = [at for at, kind in enumerate(frame.dtypes) if str(kind) == "category"]
    for turn, at in enumerate(columns):
        column = frame.iloc[:, at].cat
        codes = column.set_categories(categories[turn]).cat.codes if categories else column.codes
        coded.isetitem(at, np.where(codes < 0, np.nan, codes))
    return dense(coded)
