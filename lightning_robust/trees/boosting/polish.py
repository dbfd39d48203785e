"""Fitting the leaves of all trees together, once the trees are grown.

The attacker chooses anew in each tree, so a later tree cannot take back what an earlier one gave
away, as it does in plain boosting. Only the earlier tree's own leaves can. They follow AdaGrad on
small batches of rows. No proof rests on this: margins are found afresh from the final values.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lightning_robust.trees.boosting.forest import Forest
from lightning_robust.trees.boosting.loss import Loss
from lightning_robust.trees.boosting.parallel import each, spans
from lightning_robust.trees.boosting.tree import (
    MAX_SCORE,
    UNIT,
    BinnedTree,
    Stack,
    add_worst_leaves,
    in_units,
    worst_leaf,
)
from lightning_robust.trees.loops import entry

_EPOCHS = 8
_MOST_VISITS = 2**20  # of rows, in all epochs together
_BATCH_ROWS = 512
_LEAST_BATCHES = 16
_TREES_IN_A_TASK = 32
_STEP = 0.15
_OVERSHOOT = 2
_FIRST_SQUARES = 30.0


def batches(weights: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
    """The rows of each step, from those that have a weight."""
    rows = np.flatnonzero(weights)
    epochs = min(_EPOCHS, math.ceil(_MOST_VISITS / len(rows)))
    visits = np.concatenate([generator.permutation(rows) for _ in range(epochs)])[:_MOST_VISITS]
    size = min(_BATCH_ROWS, math.ceil(len(rows) / _LEAST_BATCHES))
    return [np.sort(visits[batch]) for batch in spans(len(visits), size)]


def polished(
    forest: Forest,
    columns: np.ndarray,
    loss: Loss,
    steps: list[np.ndarray],
    advance: Callable[[int], None],
) -> Forest:
    """The same trees with better values.

    Args:
        columns: (d, n, 2). The bins, by column.
        steps: From `batches`.
        advance: It is told of each step.
    """
    values = forest.nodes.value.copy()
    forest = replace(forest, nodes=forest.nodes._replace(value=values))
    squares = np.full(len(values), _FIRST_SQUARES, np.float32)
    totals = np.zeros_like(squares)
    rounds = np.bincount(forest.classes).max()
    damping = np.float32(rounds / _OVERSHOOT)
    pairs = columns.view(np.uint16)
    for done, rows in enumerate(steps):
        part = loss.of_rows(rows)
        scores, leaves = _worst(forest, pairs.take(rows, axis=1).view(np.uint8), part.is_label)
        step = np.float32(_STEP * (1 - done / len(steps)))
        descent = part.descent(scores)
        _descend(values, squares, totals, leaves, forest.classes, descent, step, damping)
        advance(1)
    # Sums must stay exact in float32.
    limit = (MAX_SCORE - float(abs(forest.base).max())) / rounds // UNIT * UNIT
    values[:] = in_units(np.clip(values, -limit, limit))
    return forest


def _worst(forest: Forest, columns: np.ndarray, is_label: np.ndarray) -> tuple[np.ndarray, ...]:
    """Some rows' worst scores, (C, n), and their worst leaves, (T, n)."""
    count = is_label.shape[1]
    leaves = np.empty((len(forest.classes), count), np.uint32)

    def walk(trees: slice) -> np.ndarray:
        scores = np.zeros(is_label.shape, np.float32)
        roots = forest.starts[trees]
        classes = forest.classes[trees]
        stack = Stack.for_rows(count)
        _walk(forest.nodes, roots, classes, columns, is_label, scores, leaves[trees], stack)
        return scores

    # Every task has scores of its own, which must not outgrow its leaves.
    tasks = spans(len(leaves), max(_TREES_IN_A_TASK, len(is_label)))
    parts = each(walk, tasks, work=16 * leaves.size)
    return sum(parts, forest.base[:, None]), leaves


@entry
def _walk(
    nodes: BinnedTree,
    roots: np.ndarray,
    classes: np.ndarray,
    columns: np.ndarray,
    is_label: np.ndarray,
    scores: np.ndarray,
    leaves: np.ndarray,
    stack: Stack,
) -> None:
    for tree in range(len(roots)):
        label = classes[tree]
        add_worst_leaves(nodes, roots[tree], columns, 0, is_label[label], scores[label], stack)
        for row in range(leaves.shape[1]):
            leaves[tree, row] = worst_leaf(stack, row)


@entry
def _descend(
    values: np.ndarray,
    squares: np.ndarray,
    totals: np.ndarray,
    leaves: np.ndarray,
    classes: np.ndarray,
    descent: np.ndarray,
    step: float,
    damping: float,
) -> None:
    """`totals` is room for each leaf's weight in the batch, and is left all 0.

    All trees correct the same rows at once. So a leaf never moves further than its tree's share of
    a Newton step, times `_OVERSHOOT`.
    """
    for tree in range(len(classes)):
        slopes = descent[classes[tree]]
        for row, leaf in enumerate(leaves[tree]):
            squares[leaf] += slopes[row] * slopes[row]
            totals[leaf] += abs(slopes[row])
        for row, leaf in enumerate(leaves[tree]):
            values[leaf] += slopes[row] / max(np.sqrt(squares[leaf]) / step, damping * totals[leaf])
        for leaf in leaves[tree]:
            totals[leaf] = 0
