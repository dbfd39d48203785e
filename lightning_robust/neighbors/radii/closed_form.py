"""Lower bounds from the triangle inequality, in any metric and dimension."""

import math

import numpy as np

from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.radii.brackets import Brackets
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights

INFLATE = 1 + 1e-11  # covers the rounding of a distance
CLEAR_LEAD = 1 + 1e-9  # covers the rounding of a sum of weights, and what counts as a tie


def closed_form_bounds(
    brackets: Brackets, weighting: KNNWeights | KernelWeights, rows: np.ndarray
) -> None:
    labels, stretch = brackets.vote.labels, brackets.balls.stretch(weighting.metric)
    for part in chunks(len(rows), len(labels)):
        all_distances = weighting.index.distances(brackets.x[rows[part]])
        for row, distances in zip(rows[part], all_distances, strict=True):
            if isinstance(weighting, KNNWeights):
                reach = _knn_reach(weighting.k, distances, labels, brackets.y[row])
            else:
                reach = _kernel_reach(weighting, distances, labels, brackets.y[row])
            brackets.raise_lower(row, reach / stretch)


def losing_counts(k: int, wins_ties: bool) -> tuple[int, int]:
    """The most own points, and so the fewest rivals, among k neighbours that vote wrongly."""
    spare = (k - 1) // 2 if wins_ties else k // 2
    return spare, k - spare


def smallest(values: np.ndarray, count: int) -> np.ndarray:
    """The positions of up to `count` smallest values, in rising order."""
    chosen = values.argpartition(count)[:count] if count < len(values) else np.arange(len(values))
    return chosen[values[chosen].argsort()]


def kernel_wins(logs: np.ndarray, labels: np.ndarray, y: int) -> np.ndarray:
    """Whether y wins, given log-weights (B, n): its own points' least, the others' most."""
    top = logs.max(axis=1, keepdims=True, initial=np.finfo(float).min)
    order = labels.argsort(kind="stable")
    classes, starts = np.unique(labels[order], return_index=True)
    totals = np.add.reduceat(np.exp((logs - top)[:, order]), starts, axis=1)
    own, rival = totals[:, classes == y].sum(axis=1), totals[:, classes != y].max(axis=1, initial=0)
    return (own > rival * CLEAR_LEAD) | ((rival == 0) & (y == 0))


def _knn_reach(k: int, distances: np.ndarray, labels: np.ndarray, y: int) -> float:
    spare, need = losing_counts(k, wins_ties=y == labels.min())
    own, rivals = distances[labels == y], distances[labels != y]
    if len(rivals) < need:
        return math.inf
    if len(own) <= spare:
        return 0.0
    rival, defender = np.partition(rivals, need - 1)[need - 1], np.partition(own, spare)[spare]
    return (rival / INFLATE - defender * INFLATE) / 2


def _kernel_reach(
    weighting: KernelWeights, distances: np.ndarray, labels: np.ndarray, y: int
) -> float:
    own = labels == y
    if own.all() and (y == 0 or weighting.power):
        return math.inf
    order = labels.argsort(kind="stable")  # once, so that kernel_wins has nothing to sort
    own, labels, distances = own[order], labels[order], distances[order]
    distances = np.where(own, distances * INFLATE, distances / INFLATE)
    safe, step = 0.0, distances.max()
    for _ in range(20):
        step /= 2
        worst = np.where(own, distances + safe + step, distances - safe - step).clip(min=0)
        safe += step * kernel_wins(weighting.log_kernel(worst)[None], labels, y)[0]
    return safe
