"""Lower bounds from the triangle inequality, in any metric and dimension."""

import math

import numpy as np

from lightning_robust.core.deadline import Deadline
from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights
from lightning_robust.search.bisection import bisect

METHOD = "triangle inequality"
INFLATE = 1 + 1e-11  # covers the rounding of a distance
CLEAR_LEAD = 1 + 1e-9  # covers the rounding of a sum of weights, and what counts as a tie


def closed_form_bounds(
    problem: Problem, weighting: KNNWeights | KernelWeights, rows: np.ndarray
) -> None:
    labels = problem.vote.labels
    stretch = problem.balls.stretch(weighting.metric)
    for part in chunks(len(rows), len(labels)):
        if problem.deadline.expired:
            return
        batch = rows[part]
        reach = np.zeros(len(batch))
        for at, distances in enumerate(weighting.index.distances(problem.x[batch])):
            y = problem.y[batch[at]]
            if problem.deadline.expired:
                break
            if isinstance(weighting, KNNWeights):
                reach[at] = _knn_reach(problem, weighting.k, distances, batch[at])
            else:
                reach[at] = _kernel_reach(weighting, distances, labels, y, problem.deadline)
        problem.raise_lower(batch[reach > 0], reach[reach > 0] / stretch, METHOD)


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
    own = totals[:, classes == y].sum(axis=1)
    rival = totals[:, classes != y].max(axis=1, initial=0)
    return (own > rival * CLEAR_LEAD) | ((rival == 0) & (y == 0))


def fewest_to_win(k: int, classes: int) -> int:
    """No class wins with fewer of k equal votes, however the others are spread and ties go."""
    return math.ceil(k / classes)


def _knn_reach(problem: Problem, k: int, distances: np.ndarray, row: int) -> float:
    """How far, in the metric, the input can move before enough rivals may be its neighbours."""
    labels = problem.vote.labels
    slack = problem.slack[row]
    if problem.avoids:
        need = fewest_to_win(k, problem.vote.classes)
        spare = k - need
    else:
        spare, need = losing_counts(k, wins_ties=problem.y[row] == labels.min())
    is_rival = problem.is_error(labels, problem.y[row])
    own = distances[~is_rival]
    rivals = distances[is_rival]
    if len(rivals) < need:
        return math.inf
    if len(own) <= spare:
        return 0.0
    rival = np.partition(rivals, need - 1)[need - 1]
    defender = np.partition(own, spare)[spare]
    # The squares of r - t and d + t differ by more than the slack while 2t is below this.
    return (rival / INFLATE - defender * INFLATE - slack / max(rival + defender, 1e-150)) / 2


def _kernel_reach(
    weighting: KernelWeights, distances: np.ndarray, labels: np.ndarray, y: int, deadline: Deadline
) -> float:
    """How far the input can move with y winning, if all own points recede and all others near."""
    own = labels == y
    if own.all() and (y == 0 or weighting.power):
        return math.inf
    order = labels.argsort(kind="stable")  # once, so that kernel_wins has nothing to sort
    own = own[order]
    labels = labels[order]
    distances = distances[order]
    distances = np.where(own, distances * INFLATE, distances / INFLATE)

    def wins(_: np.ndarray, reach: np.ndarray) -> np.ndarray:
        worst = np.where(own, distances + reach, distances - reach).clip(min=0)
        return kernel_wins(weighting.log_kernel(worst)[None], labels, y)

    safe, _ = bisect(wins, np.zeros(1), distances.max(keepdims=True), deadline, steps=20)
    return float(safe[0])
