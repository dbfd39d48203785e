"""The trees of a fitted booster: their scores, their proved margins, and their stored form."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_robust.trees.boosting.bins import MAX_CUTS, as_float32
from lightning_robust.trees.boosting.parallel import each, spans
from lightning_robust.trees.boosting.tree import (
    MAX_DEPTH,
    MAX_SCORE,
    BinnedTree,
    add_worst,
    in_units,
)
from lightning_robust.trees.ensemble import Ensemble, Nodes, through_float32
from lightning_robust.trees.loops import entry

_BLOCK_ROWS = 4096
_TYPES = {
    "cuts": np.float32,
    "base": np.float32,
    "starts": np.int64,
    "classes": np.int64,
    **{name: field.dtype.type for name, field in BinnedTree.of_leaves(0)._asdict().items()},
}


@dataclass(frozen=True, kw_only=True)
class Forest:
    """The class with the highest score wins, and a tie goes to the lowest class.

    Attributes:
        cuts: (d, B), from `choose_cuts`.
        base: (C,). The scores before any tree. With two classes, that of class 0 stays 0.
        nodes: The trees end to end, each with its own numbering. There is at least one.
        starts: (T + 1,). Where each tree begins.
        classes: (T,). The class that each tree scores.
    """

    cuts: np.ndarray
    base: np.ndarray
    nodes: BinnedTree
    starts: np.ndarray
    classes: np.ndarray

    @classmethod
    def of(
        cls, cuts: np.ndarray, base: np.ndarray, trees: Sequence[tuple[int, BinnedTree]]
    ) -> "Forest":
        """From each tree with its class. Trees without a split are added to the base."""
        base = base.copy()
        for label, tree in trees:
            base[label] += tree.value[0]
        kept = [(label, tree) for label, tree in trees if len(tree.left) > 1]
        classes, parts = zip(*(kept or [(len(base) - 1, BinnedTree.of_leaves(1))]), strict=True)
        return cls(
            cuts=cuts,
            base=base,
            nodes=BinnedTree(*map(np.concatenate, zip(*parts, strict=True))),
            starts=np.cumsum([0, *(len(tree.left) for tree in parts)], dtype=np.int64),
            classes=np.array(classes, np.int64),
        )

    def trees(self) -> Iterator[tuple[int, BinnedTree]]:
        """Each tree with its class."""
        for label, start, stop in zip(self.classes, self.starts[:-1], self.starts[1:], strict=True):
            yield int(label), BinnedTree(*(field[start:stop] for field in self.nodes))

    def limits(self, tree: BinnedTree) -> np.ndarray:
        """For each node, the float32 below which a value goes left."""
        return self.cuts[tree.column, tree.cut]

    def scores(self, values: np.ndarray) -> np.ndarray:
        """(n, C), float64, of (n, d) values."""
        scores = np.tile(self.base.astype(np.float64), (len(values), 1))

        def add(block: slice) -> None:
            rows = as_float32(values[block])
            _add_leaves(self.nodes, self.cuts, self.starts, self.classes, rows, scores[block])

        each(add, spans(len(values), _BLOCK_ROWS), work=8 * len(values) * len(self.classes))
        return scores

    def worst_scores(self, columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(C, n): over each region, a lower bound on its label's score, upper ones on others.

        Args:
            columns: (d, n, 2). The bins, by column.
        """
        scores = np.repeat(self.base[:, None], len(labels), axis=1)
        for label, tree in self.trees():
            add_worst(tree, columns, labels == label, scores[label])
        return scores

    def with_missing_as_zero(self, columns: np.ndarray) -> "Forest":
        """The same trees, where a missing value goes as 0 does in the columns of this mask."""
        nodes = self.nodes
        sides = np.where(columns[nodes.column], self.limits(nodes) > 0, nodes.missing_left)
        return replace(self, nodes=nodes._replace(missing_left=sides))

    def ensemble(self) -> Ensemble:
        """The same model in the form that the exact search takes."""
        trees = []
        for _, tree in self.trees():
            limits = self.limits(tree)
            thresholds = np.where(np.isinf(limits), np.inf, through_float32(limits, strict=True))
            nodes = Nodes(
                left=tree.left,
                right=tree.left + 1,
                feature=tree.column,
                threshold=thresholds,
                missing_left=tree.missing_left,
                scores=tree.value[:, None],
            )
            trees.append(nodes)
        return Ensemble.of(trees, self.base, self.classes)

    def arrays(self) -> dict[str, np.ndarray]:
        """The stored form."""
        own = {"cuts": self.cuts, "base": self.base, "starts": self.starts, "classes": self.classes}
        return own | self.nodes._asdict()

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray]) -> "Forest":
        """Refuses damaged arrays, since the compiled loops follow their indices unchecked."""
        arrays = {
            name: np.asarray(stored[name]).astype(kind, order="C", casting="equiv")
            for name, kind in _TYPES.items()
        }
        if any(array.ndim != 1 + (name == "cuts") for name, array in arrays.items()):
            raise ValueError("an array has the wrong shape")
        nodes = BinnedTree(*(arrays.pop(name) for name in BinnedTree._fields))
        forest = cls(nodes=nodes, **arrays)
        forest._check_indices()
        forest._check_numbers()
        return forest

    def _check_indices(self) -> None:
        nodes = self.nodes
        sizes = np.diff(self.starts)
        count = len(nodes.left)
        if (
            len(sizes) != len(self.classes)
            or not len(sizes)
            or (self.starts[0], self.starts[-1]) != (0, count)
            or not ((self.starts >= 0) & (self.starts <= count)).all()
            or (sizes < 1).any()
            or any(len(field) != count for field in nodes)
        ):
            raise ValueError("its arrays differ in length")
        first_scored = int(len(self.base) == 2)
        offsets = np.repeat(self.starts[:-1], sizes)
        if (
            not ((first_scored <= self.classes) & (self.classes < len(self.base))).all()
            or not ((nodes.column >= 0) & (nodes.column < len(self.cuts))).all()
            or not (nodes.cut < self.cuts.shape[1]).all()
            or not (nodes.left < np.repeat(sizes, sizes) - 1).all()
        ):
            raise ValueError("a tree points outside itself")
        level = self.starts[:-1]
        reached = np.zeros(count, np.int64)
        for _ in range(MAX_DEPTH + 1):
            np.add.at(reached, level, 1)
            splits = level[(nodes.left[level] >= 0) & (reached[level] == 1)]
            lefts = offsets[splits] + nodes.left[splits]
            level = np.concatenate([lefts, lefts + 1])
        if len(level) or (reached != 1).any():
            raise ValueError("its nodes do not form trees")

    def _check_numbers(self) -> None:
        """The margins are proofs only if bins keep the order of values, and sums are exact."""
        cuts = self.cuts
        rising = (cuts[:, :-1] <= cuts[:, 1:]).all() and (cuts > -np.inf).all()
        if not rising or cuts.shape[1] > MAX_CUTS + 1:
            raise ValueError("its thresholds are out of order")
        totals = np.abs(self.base.astype(np.float64))
        np.add.at(
            totals, self.classes, np.maximum.reduceat(abs(self.nodes.value), self.starts[:-1])
        )
        scores = np.append(self.base, self.nodes.value)
        if not (totals <= MAX_SCORE).all() or (in_units(scores) != scores).any():
            raise ValueError("its leaves hold values that no fit gives")
        if len(self.base) == 2 and self.base[0] != 0:
            raise ValueError("the first of its two classes has a score")


def margins(worst_scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(n,): the least lead of each row's label over any other class. Above 0, it is a proof."""
    own = labels == np.arange(len(worst_scores))[:, None]
    rival = np.where(own, -np.inf, worst_scores).max(axis=0)
    return worst_scores[labels, np.arange(len(labels))].astype(np.float64) - rival


@entry
def _add_leaves(
    nodes: BinnedTree,
    cuts: np.ndarray,
    starts: np.ndarray,
    classes: np.ndarray,
    rows: np.ndarray,
    scores: np.ndarray,
) -> None:
    for first in range(0, len(rows), 64):  # So many rows stay in the cache for all the trees.
        for tree in range(len(classes)):
            root = starts[tree]
            for row in range(first, min(first + 64, len(rows))):
                node = root
                while nodes.left[node] >= 0:
                    column = nodes.column[node]
                    value = rows[row, column]
                    right = value >= cuts[column, nodes.cut[node]]
                    if np.isnan(value):
                        right = not nodes.missing_left[node]
                    node = root + nodes.left[node] + right
                scores[row, classes[tree]] += nodes.value[node]
