"""A library's trees as our `Ensemble`, with the means to compare the two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.preprocessing import Feature
from lightning_robust.threat.columns import as_table, is_frame, is_other_frame
from lightning_robust.trees.ensemble import Ensemble

Link = Literal["identity", "softmax", "sigmoid", "exp", "signed square"]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """Both functions take what the classifier itself takes.

    Attributes:
        scores: The library's own scores, (N, C), or (N,) for the lead of class 1 or for a
            regressor's one output.
        divisor: By what it divides the sums of the leaves to get them.
        link: What makes probabilities, or a regressor's outputs, of `link_scale` times the scores.
        link_offset: What a classifier adds to that product first.
        share_error: How far the leaves are from the library's, if they were rounded.
        read: The numbers that the trees test, (N, F).
        features: Where those come from, if they are more than the model's inputs.
        order: The input's position of each of those numbers, if they are rearranged.
        categorical: The numbers that are codes, even if no tree tests them.
        sparse_is_missing: Whether the absent entries of a sparse input count as missing.
        rounds_integers: Whether an array of integers is read as float32, and floats as they are.
    """

    ensemble: Ensemble
    scores: Callable[[Any], np.ndarray]
    divisor: int = 1
    link: Link = "softmax"
    link_scale: float = 1.0
    link_offset: float = 0.0
    share_error: float = 0.0
    read: Callable[[Any], np.ndarray] = dense
    features: list[Feature] | None = None
    order: Sequence[int] | None = None
    categorical: Sequence[int] = ()
    sparse_is_missing: bool = False
    rounds_integers: bool = False


def boosted_classes(trees: int, outputs: int) -> np.ndarray:
    """The class of each tree, when every round has one for each output."""
    return np.arange(trees) % outputs if outputs > 1 else np.ones(trees, np.int64)


def set_bits(words: Any) -> np.ndarray:
    """The members of a bit set that is stored as 32-bit words."""
    octets = np.asarray(words, dtype="<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(octets, bitorder="little"))


def with_codes(table: Any, categories: Callable[[], Sequence[Any] | None]) -> np.ndarray:
    """A table as float64, with each categorical column of a frame coded as it was in training."""
    table = as_table(table) if is_other_frame(table) else table
    kinds = list(map(str, table.dtypes)) if is_frame(table) else []
    if "category" not in kinds:
        return dense(table)
    coded = table.copy(deep=False)
    trained = categories()
    for turn, at in enumerate(at for at, kind in enumerate(kinds) if kind == "category"):
        column = table.iloc[:, at].cat
        codes = column.set_categories(trained[turn]).cat.codes if trained else column.codes
        coded.isetitem(at, np.where(codes < 0, np.nan, codes))
    return dense(coded)
