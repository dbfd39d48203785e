"""Branch and bound on boxes, for k-NN and non-increasing kernels in few dimensions."""

import itertools
import math

import numpy as np

from lightning_robust.core.deadline import Deadline
from lightning_robust.neighbors.radii.box_proofs import proved_safe, relevant_points
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights

METHOD = "boxes"
BATCH = 128  # boxes split in one round
MAX_OPEN = 1_000_000


def branch_and_bound(
    problem: Problem, weighting: KNNWeights | KernelWeights, row: int, effort: Deadline
) -> None:
    """Split the nearest undecided boxes, until all that are left lie as far as the witness."""
    evidence = problem.evidence
    balls = problem.balls
    x = problem.x[row]
    slack = problem.slack[row]
    distances = weighting.index.distances(x[None])[0]
    nearby = np.arange(len(distances))  # the training points that can still matter
    # The boxes that are not proved, and each one's distance from x.
    low, high = (end[None] for end in balls.limits(row))
    gaps = np.zeros(1)
    stuck = math.inf  # the distance of the nearest one that is too small to split
    corner = balls.lengths(np.maximum(high - x, x - low))[0]
    horizon = corner if math.isfinite(corner) else 4 * len(x) * distances.max() + problem.extent
    goal = horizon * (1 + 1e-9)

    while not (problem.decide and evidence.distances[row] <= evidence.radius):
        goal = min(goal, float(problem.worth_proving(row)))
        low = low[gaps < goal]
        high = high[gaps < goal]
        gaps = gaps[gaps < goal]
        if not 0 < len(gaps) < MAX_OPEN:
            break
        chosen = np.zeros(len(gaps), dtype=bool)
        chosen[gaps.argpartition(min(BATCH, len(gaps) - 1))[:BATCH]] = True
        least, most = balls.hull(row, goal)
        start, end = _split(np.maximum(low[chosen], least), np.minimum(high[chosen], most))
        if not effort.spend(len(start)):
            break

        reach = balls.stretch(weighting.metric) * goal
        near = distances[nearby] - reach
        far = distances[nearby] + reach
        nearby = nearby[relevant_points(weighting, near, far, slack)]
        new_gaps = balls.lengths(x.clip(start, end) - x)
        undecided = new_gaps < goal
        undecided[undecided] = ~proved_safe(
            weighting,
            problem.vote.labels,
            problem.y[row],
            nearby,
            start[undecided],
            end[undecided],
            slack,
        )
        probes = _probes(start[undecided], end[undecided])
        probes = probes[balls.lengths(probes - x) < evidence.distances[row]]
        problem.offer(np.full(len(probes), row), probes)
        small = undecided & ((end - start).max(axis=1) < 1e-4 * problem.tolerance)
        stuck = new_gaps[small].min(initial=stuck)
        undecided &= ~small
        low = np.concatenate([low[~chosen], start[undecided]])
        high = np.concatenate([high[~chosen], end[undecided]])
        gaps = np.concatenate([gaps[~chosen], new_gaps[undecided]])

    beyond = math.inf if goal > corner else goal
    problem.raise_lower(row, min(gaps.min(initial=beyond), stuck), METHOD)


def _probes(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Each box's centre, and the roundest point near it: on integer features, ties sit there."""
    centres = (low + high) / 2
    spacing = np.ldexp(1.0, np.frexp((high - low).max(axis=1, keepdims=True))[1])
    return np.concatenate([centres, (centres / spacing).round() * spacing])


def _split(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Halve each box along its three widest sides."""
    count, d = low.shape
    halves = np.array(list(itertools.product((-1, 1), repeat=min(d, 3))))
    widest = (low - high).argsort(axis=1)[:, :3]
    side = np.zeros((len(halves), count, d), dtype=np.int8)
    side[:, np.arange(count)[:, None], widest] = halves[:, None]
    middle = (low + high) / 2
    low = np.where(side > 0, middle, low)
    high = np.where(side < 0, middle, high)
    return low.reshape(-1, d), high.reshape(-1, d)
