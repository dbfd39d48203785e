"""Groups of boxes over a grid's cells. A point must lie in one box of each group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The columns of a box's sides, and of any other list of variables with a range of cells each.
VARIABLE, FIRST, LAST = range(3)


class Boxes(NamedTuple):
    """A tree's reachable leaves are one group.

    Attributes:
        first_box: (G + 1,). Where each group's boxes begin.
        first_side: (B + 1,). Where each box's sides begin.
        sides: (S, 3). A variable, and the first and last of its cells that the box holds.
    """

    first_box: np.ndarray
    first_side: np.ndarray
    sides: np.ndarray


def one_group(sides: np.ndarray) -> Boxes:
    """The group of B boxes with S sides each, from (B, S, 3)."""
    count, each, _ = sides.shape
    return Boxes(np.array([0, count]), np.arange(count + 1) * each, sides.reshape(-1, 3))


def one_category(variables: np.ndarray, first_cell: np.ndarray) -> Boxes:
    """The group that makes exactly one of a column's categories "yes"."""
    cells = first_cell[variables] + np.eye(len(variables), dtype=np.int64)
    return one_group(np.stack([np.broadcast_to(variables, cells.shape), cells, cells], axis=-1))


def outside(inner: tuple[np.ndarray, np.ndarray], low: np.ndarray, high: np.ndarray) -> Boxes:
    """The group that holds every point from `low` to `high` but those of the inner box."""
    variables = np.arange(len(low))
    first, last = inner
    below = np.stack([variables, low, first - 1], axis=1)[first > low]
    above = np.stack([variables, last + 1, high], axis=1)[last < high]
    return one_group(np.concatenate([below, above])[:, None])


def joined(parts: Sequence[Boxes]) -> Boxes:
    if len(parts) == 1:
        return parts[0]

    def starts(offsets: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([[0], *map(np.diff, offsets)]).cumsum().astype(np.int64)

    return Boxes(
        starts([part.first_box for part in parts]),
        starts([part.first_side for part in parts]),
        np.concatenate([part.sides for part in parts]).astype(np.int64),
    )
