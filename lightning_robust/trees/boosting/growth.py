"""Growing one tree, a level at a time."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_robust.core.jit import jit
from lightning_robust.trees.boosting.bins import HIGH, LOW, MISSING, Regions
from lightning_robust.trees.boosting.leaves import fit_leaves
from lightning_robust.trees.boosting.memory import prefetch
from lightning_robust.trees.boosting.parallel import each, spans, workers_for
from lightning_robust.trees.boosting.splits import (
    Candidates,
    Members,
    Sample,
    Scoring,
    find_candidates,
)
from lightning_robust.trees.boosting.tree import BinnedTree, in_units, sides

MAX_LEAVES = 512
_LAST_PASSES = 6
_AHEAD = 32  # entries


@dataclass(frozen=True, kw_only=True)
class Growth:
    """How trees grow.

    Attributes:
        columns: How many columns each split chooses from.
        penalty, spared: See `Scoring`.
        least_gain: What a split must gain.
    """

    depth: int
    rate: float
    columns: int
    penalty: float
    spared: float
    least_gain: float


def grow(
    regions: Regions, sample: Sample, growth: Growth, generator: np.random.Generator
) -> BinnedTree:
    tree = BinnedTree.of_leaves(2 * MAX_LEAVES - 1)
    count = len(sample.rows)
    members = Members(
        starts=np.array([0, count]),
        rows=np.arange(count, dtype=np.uint32),
        shares=np.ones(count, np.float32),
    )
    nodes = np.zeros(1, np.int64)
    newest = 0
    for level in range(growth.depth if len(regions.order) else 0):
        if level:
            fit_leaves(sample, members, growth.penalty, 1)
        windows = generator.integers(len(regions.order), size=len(nodes))
        windows[nodes < newest] = -1
        found = _candidates(regions, sample, members, windows, growth)
        # A tree with k leaves has 2k - 1 nodes.
        newest = 2 * len(nodes) - 1
        _write_splits(tree, nodes, found, windows, regions.order, growth.least_gain)
        if (tree.left[nodes] < 0).all():
            break
        members, nodes = _divide(tree, nodes, members, sample.rows, regions.by_column)
    values = fit_leaves(sample, members, growth.penalty, _LAST_PASSES)
    tree.value[nodes] = in_units(growth.rate * values)
    return BinnedTree(*(field[: 2 * len(nodes) - 1].copy() for field in tree))


def _candidates(
    regions: Regions, sample: Sample, members: Members, windows: np.ndarray, growth: Growth
) -> Candidates:
    """Each thread takes a part of every leaf's window."""
    count = len(regions.order)
    width = min(growth.columns, count)
    work = width * np.diff(members.starts)[windows >= 0].sum()
    scoring = Scoring(np.float32(growth.penalty), np.float32(growth.spared))

    def search(part: slice) -> Candidates:
        starts = np.where(windows < 0, -1, (windows + part.start) % count)
        size = part.stop - part.start
        return find_candidates(regions, sample, members, starts, size, scoring)

    parts = each(search, spans(width, math.ceil(width / workers_for(work))), work)
    if len(parts) == 1:
        return parts[0]
    return Candidates(*(np.concatenate(field, axis=2) for field in zip(*parts, strict=True)))


@jit()
def _write_splits(
    tree: BinnedTree,
    nodes: np.ndarray,
    found: Candidates,
    windows: np.ndarray,
    order: np.ndarray,
    least_gain: float,
) -> None:
    """Give each leaf its best split, if that gains enough."""
    free = 2 * len(nodes) - 1
    for leaf, node in enumerate(nodes):
        best = least_gain
        for side in range(found.gain.shape[1]):
            for at in range(found.gain.shape[2]):
                if found.gain[leaf, side, at] > best:
                    best = found.gain[leaf, side, at]
                    tree.column[node] = order[(windows[leaf] + at) % len(order)]
                    tree.cut[node] = (found.first[leaf, side, at] + found.last[leaf, side, at]) // 2
                    tree.missing_left[node] = side == 0
        if best > least_gain and free < len(tree.left):
            tree.left[node] = free
            free += 2


@jit()
def _divide(
    tree: BinnedTree,
    nodes: np.ndarray,
    members: Members,
    table_rows: np.ndarray,
    columns: np.ndarray,
) -> tuple[Members, np.ndarray]:
    """The members and the nodes of the leaves after the new splits.

    An undecided row goes on to both children, with half of its share in each.
    """
    rows = np.empty(2 * len(members.rows) + 1, np.uint32)
    shares = np.empty(len(rows), np.float32)
    right_rows = np.empty(len(table_rows) + 1, np.uint32)
    right_shares = np.empty(len(right_rows), np.float32)
    starts = np.zeros(2 * len(nodes) + 1, np.int64)
    children = np.empty(2 * len(nodes), np.int64)
    leaves = 0
    used = 0
    for leaf, node in enumerate(nodes):
        entries = range(members.starts[leaf], members.starts[leaf + 1])
        if tree.left[node] < 0:
            for at in entries:
                rows[used] = members.rows[at]
                shares[used] = members.shares[at]
                used += 1
            children[leaves] = node
            leaves += 1
            starts[leaves] = used
            continue
        column = columns[tree.column[node]]
        cut = tree.cut[node]
        missing_left = tree.missing_left[node]
        rights = 0
        missing = 0
        for at in entries:
            ahead = members.rows[min(at + _AHEAD, len(members.rows) - 1)]
            prefetch(column, 2 * table_rows[ahead])  # type: ignore[call-arg]
            member = members.rows[at]
            low = column[table_rows[member], LOW]
            left, right = sides(low, column[table_rows[member], HIGH], cut, missing_left)
            share = members.shares[at] * np.float32(1 - 0.5 * (left & right))
            rows[used] = member
            shares[used] = share
            used += left
            right_rows[rights] = member
            right_shares[rights] = share
            rights += right
            missing += low == MISSING
        if missing == 0:
            # With nothing to learn from, a missing value follows most rows.
            tree.missing_left[node] = used - starts[leaves] > rights
        starts[leaves + 1] = used
        for at in range(rights):
            rows[used] = right_rows[at]
            shares[used] = right_shares[at]
            used += 1
        starts[leaves + 2] = used
        children[leaves] = tree.left[node]
        children[leaves + 1] = tree.left[node] + 1
        leaves += 2
    return Members(starts[: leaves + 1], rows[:used], shares[:used]), children[:leaves]
