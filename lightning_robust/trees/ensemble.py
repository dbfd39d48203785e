"""Tree ensembles in one form, whichever library fitted them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

NODE_FIELDS = ("left", "right", "feature", "threshold", "missing_left", "scores")


@dataclass(frozen=True, kw_only=True)
class Nodes:
    """One tree, whose root is node 0, or several trees end to end.

    Attributes:
        left, right: The children. A leaf's `left` is negative.
        threshold: A float64 value goes left if it is at most this.
        missing_left: Where NaN goes.
        scores: (nodes, W). What a leaf adds to W classes in a row.
        categories: For each node that tests categories, the codes that go left.
    """

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    scores: np.ndarray
    categories: dict[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """The class with the highest sum of scores wins, and a tie goes to the lowest class.

    Attributes:
        roots: (T,). The node at which each tree starts.
        first_class: (T,). The first class that each tree scores.
        base: (C,). The scores before any tree.
        eps: The precision in which the library adds scores.
        link_error: The difference of scores that the library may lose in forming probabilities.
            None means that it compares the sums themselves, and breaks ties as we do.
    """

    nodes: Nodes
    roots: np.ndarray
    first_class: np.ndarray
    base: np.ndarray
    eps: float
    link_error: float | None

    @classmethod
    def of(
        cls,
        trees: Sequence[Nodes],
        base: Sequence[float] | np.ndarray,
        first_class: Sequence[int] | np.ndarray,
        precision: type = np.float64,
        link_error: float | None = None,
    ) -> "Ensemble":
        sizes = [len(tree.left) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        joined = {name: np.concatenate([getattr(t, name) for t in trees]) for name in NODE_FIELDS}
        inner = joined["left"] >= 0
        shift = np.repeat(roots, sizes)
        for side in ("left", "right"):
            joined[side] = np.where(inner, joined[side] + shift, -1)
        joined["feature"] = np.where(inner, joined["feature"], 0)
        joined["scores"] = np.where(inner[:, None], 0, joined["scores"].astype(np.float64))
        categories = {
            int(root) + node: codes
            for root, tree in zip(roots, trees, strict=True)
            for node, codes in tree.categories.items()
        }
        return cls(
            nodes=Nodes(**joined, categories=categories),
            roots=roots,
            first_class=np.asarray(first_class),
            base=np.asarray(base, dtype=np.float64),
            eps=float(np.finfo(precision).eps),
            link_error=link_error,
        )

    @property
    def tests_numbers(self) -> np.ndarray:
        """(nodes,), bool: the nodes that compare with a threshold."""
        numeric = self.nodes.left >= 0
        numeric[list(self.nodes.categories)] = False
        return numeric

    @property
    def largest_scores(self) -> np.ndarray:
        """(T,): the size of each tree's largest score."""
        return np.maximum.reduceat(np.abs(self.nodes.scores).max(axis=1), self.roots)

    def rounding_error(self) -> float:
        """A bound on the library's error in the difference of two classes' scores."""
        sizes = self.largest_scores
        error = 0.0
        for first in np.unique(self.first_class):
            own = sizes[self.first_class == first]
            # A sum of n terms, in any order, errs by at most n half-units of their total size.
            total = own.sum() + np.abs(self.base).max()
            error = max(error, (len(own) + 4) * total * self.eps / 2)
        one_sum = self.nodes.scores.shape[1] == 1 and (self.first_class == 1).all()
        return error * (1 if one_sum else 2) + (self.link_error or 0.0)

    def in_float32(self, strict: bool = False) -> "Ensemble":
        """The same trees, for a library that rounds its inputs as `through_float32` says."""
        threshold = through_float32(self.nodes.threshold, strict)
        return replace(self, nodes=replace(self.nodes, threshold=threshold))

    def with_missing(self, low: float, high: float, features: np.ndarray) -> "Ensemble":
        """The same trees, where a value from `low` to `high` of these features counts as missing.

        Each node that this changes moves behind two tests, which catch those values first.
        """
        old = self.nodes
        natural = np.where(old.missing_left, high <= old.threshold, low > old.threshold)
        natural &= self.tests_numbers
        at = np.flatnonzero((old.left >= 0) & ~natural & np.isin(old.feature, features))
        moved = len(old.left) + np.arange(len(at))
        second = moved + len(at)
        order = np.concatenate([np.arange(len(old.left)), at, at])
        new = {name: getattr(old, name)[order] for name in NODE_FIELDS}
        new["left"][at] = moved
        new["right"][at] = second
        new["left"][second] = np.where(old.missing_left[at], old.left[at], old.right[at])
        new["right"][second] = moved
        new["threshold"][at] = np.nextafter(low, -np.inf)
        new["threshold"][second] = high
        new["missing_left"][at] = True
        place = dict(zip(at.tolist(), moved.tolist(), strict=True))
        categories = {place.get(node, node): codes for node, codes in old.categories.items()}
        return replace(self, nodes=Nodes(**new, categories=categories))


def side_by_side(
    parts: Sequence[Ensemble], features: Sequence[int], starts: Sequence[int], count: int
) -> Ensemble:
    """One ensemble, in which each part keeps features and scores of its own.

    It says nothing of the parts' rounding. Spare scores at its end take the zeros of narrow leaves.

    Args:
        features: How many features each part has.
        starts: The place of each part's first score, among `count`.
    """
    if not parts:
        leaf = Nodes(
            left=np.array([-1]),
            right=np.array([-1]),
            feature=np.array([0]),
            threshold=np.array([0.0]),
            missing_left=np.array([False]),
            scores=np.zeros((1, 1)),
        )
        return Ensemble.of([leaf], np.zeros(count), [0])
    width = max(part.nodes.scores.shape[1] for part in parts)
    base = np.zeros(count + width)
    blocks = []
    roots = []
    first_class = []
    first_node = 0
    first_feature = 0
    for part, own_features, start in zip(parts, features, starts, strict=True):
        nodes = part.nodes
        scores = np.pad(nodes.scores, ((0, 0), (0, width - nodes.scores.shape[1])))
        blocks.append(replace(nodes, feature=nodes.feature + first_feature, scores=scores))
        roots.append(part.roots + first_node)
        first_class.append(part.first_class + start)
        base[start : start + len(part.base)] = part.base
        first_node += len(nodes.left)
        first_feature += own_features
    joint = Ensemble.of(blocks, base, np.concatenate(first_class))
    return replace(joint, roots=np.concatenate(roots))


def through_float32(threshold: np.ndarray, strict: bool = False) -> np.ndarray:
    """The greatest float64 whose nearest float32 is at most the threshold, or below it."""
    threshold = np.asarray(threshold, dtype=np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        last = threshold.astype(np.float32)
        beyond = last >= threshold if strict else last > threshold
        last = np.where(beyond, np.nextafter(last, np.float32(-np.inf)), last)
        middle = (last.astype(np.float64) + np.nextafter(last, np.float32(np.inf))) / 2
        return np.where(middle.astype(np.float32) > last, np.nextafter(middle, -np.inf), middle)
