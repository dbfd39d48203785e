"""One tree over bins, and the worst leaf that each row's region reaches.

The sum of those leaves over all trees bounds the score on the whole region, since every point of
the region falls in a leaf that the region reaches.
"""

from typing import NamedTuple

import numpy as np

from lightning_robust.trees.boosting.bins import HIGH, LOW, MISSING
from lightning_robust.trees.boosting.parallel import each, spans
from lightning_robust.trees.loops import entry, inner

MAX_DEPTH = 32
# Leaves are multiples of this, so their sums are exact in float32 up to MAX_SCORE, in any order.
UNIT = 2.0**-12
MAX_SCORE = 2.0**12
_BLOCK_ROWS = 2**15
_NO_LEAF = 2**62


class BinnedTree(NamedTuple):
    """Arrays over the nodes. The root is node 0.

    Attributes:
        left: int32. The left child, which the right one follows, or -1 for a leaf.
        column: int32. The column that is tested.
        cut: uint8. The last bin that goes left.
        missing_left: bool.
        value: float32. What a leaf adds to the score.
    """

    left: np.ndarray
    column: np.ndarray
    cut: np.ndarray
    missing_left: np.ndarray
    value: np.ndarray

    @classmethod
    def of_leaves(cls, count: int) -> "BinnedTree":
        """Room for this many nodes, which are all leaves of value 0."""
        return cls(
            left=np.full(count, -1, np.int32),
            column=np.zeros(count, np.int32),
            cut=np.zeros(count, np.uint8),
            missing_left=np.zeros(count, bool),
            value=np.zeros(count, np.float32),
        )


class Stack(NamedTuple):
    """Room to walk some rows down a tree. Place k has `counts[k]` of `rows[k]` at `nodes[k]`.

    Attributes:
        worst: For each row, its worst leaf so far in the low 32 bits, and that leaf's value to the
            row above them, so that one minimum finds both.
    """

    rows: np.ndarray
    nodes: np.ndarray
    counts: np.ndarray
    worst: np.ndarray

    @classmethod
    def for_rows(cls, count: int) -> "Stack":
        return cls(
            rows=np.empty((MAX_DEPTH + 2, count + 1), np.uint32),
            nodes=np.empty(MAX_DEPTH + 2, np.int64),
            counts=np.empty(MAX_DEPTH + 2, np.int64),
            worst=np.empty(count, np.int64),
        )


def in_units(values: np.ndarray) -> np.ndarray:
    return (np.rint(values / UNIT) * UNIT).astype(np.float32)


def add_worst(
    tree: BinnedTree, columns: np.ndarray, positive: np.ndarray, scores: np.ndarray
) -> None:
    """Add the lowest reachable leaf to each positive row's score, and the highest to the others'.

    Args:
        columns: (d, n, 2). The bins, by column.
        positive: (n,), bool.
        scores: (n,), float32.
    """

    def add(block: slice) -> None:
        stack = Stack.for_rows(block.stop - block.start)
        add_worst_leaves(tree, 0, columns, block.start, positive[block], scores[block], stack)

    each(add, spans(len(scores), _BLOCK_ROWS), work=8 * len(scores))


@inner
def sides(low: int, high: int, cut: int, missing_left: np.bool_) -> tuple[np.bool_, np.bool_]:
    """Whether a region from one bin to another reaches the left child, and the right one."""
    missing = low == MISSING
    return (low <= cut) | (missing & missing_left), (high > cut) & ~(missing & missing_left)


@inner
def worst_leaf(stack: Stack, row: int) -> int:
    return stack.worst[row] & 0xFFFFFFFF


@entry
def add_worst_leaves(
    trees: BinnedTree,
    root: int,
    columns: np.ndarray,
    offset: int,
    positive: np.ndarray,
    scores: np.ndarray,
    stack: Stack,
) -> None:
    """`add_worst` for the rows from `offset` on, and the tree that begins at node `root`."""
    rows, nodes, counts, worst = stack
    for row in range(len(scores)):
        rows[0, row] = row
        worst[row] = _NO_LEAF
    nodes[0] = root
    counts[0] = len(scores)
    top = 0
    while top >= 0:
        node = nodes[top]
        count = counts[top]
        here = rows[top]
        if trees.left[node] < 0 or count == 0:
            value = np.int64(trees.value[node] / UNIT) << 32
            for at in range(count):
                row = here[at]
                worst[row] = min(worst[row], value * (2 * positive[row] - 1) + node)
            top -= 1
            continue
        column = columns[trees.column[node], offset:]
        cut = trees.cut[node]
        missing_left = trees.missing_left[node]
        above = rows[top + 1]
        lefts = np.uint64(0)
        rights = np.uint64(0)
        for at in range(count):
            # Each row is written to both lists, and only counted where it belongs: no branches.
            row = here[at]
            left, right = sides(column[row, LOW], column[row, HIGH], cut, missing_left)
            here[lefts] = row
            above[rights] = row
            lefts += np.uint64(left)
            rights += np.uint64(right)
        nodes[top] = root + trees.left[node]
        counts[top] = lefts
        top += 1
        nodes[top] = root + trees.left[node] + 1
        counts[top] = rights
    for row in range(len(scores)):
        scores[row] += trees.value[worst_leaf(stack, row)]
