"""Branch and bound on boxes, for k-NN and non-increasing kernels in few dimensions."""

import itertools
import math

import numpy as np

from lightning_robust.core.progress import Effort
from lightning_robust.neighbors.radii.box_proofs import proved_safe, relevant_points
from lightning_robust.neighbors.radii.brackets import Brackets
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights

BATCH = 128  # boxes split in one round
MAX_OPEN = 1_000_000


def branch_and_bound(
    brackets: Brackets, weighting: KNNWeights | KernelWeights, row: int, effort: Effort
) -> None:
    """Split the nearest undecided boxes, until all that are left lie as far as the witness."""
    x, balls = brackets.x[row], brackets.balls
    distances = weighting.index.distances(x[None])[0]
    low, high = (end[None] for end in balls.limits(row))
    corner = balls.lengths(np.maximum(high - x, x - low))[0]
    horizon = corner if math.isfinite(corner) else 4 * len(x) * distances.max() + brackets.extent
    gaps, stuck = np.zeros(1), math.inf  # each box's distance; the nearest too small to split
    nearby, goal = np.arange(len(distances)), math.inf

    while True:
        if brackets.decide and brackets.upper[row] <= brackets.max_radius:
            break
        goal = min(float(brackets.worth_proving(row)), horizon * (1 + 1e-9), goal)
        low, high, gaps = low[gaps < goal], high[gaps < goal], gaps[gaps < goal]
        if not 0 < len(gaps) < MAX_OPEN:
            break
        chosen = np.zeros(len(gaps), dtype=bool)
        chosen[gaps.argpartition(min(BATCH, len(gaps) - 1))[:BATCH]] = True
        least, most = balls.hull(row, goal)
        start, end = _split(np.maximum(low[chosen], least), np.minimum(high[chosen], most))
        if not effort.spend(len(start)):
            break

        reach = balls.stretch(weighting.metric) * goal
        nearby = nearby[
            relevant_points(weighting, distances[nearby] - reach, distances[nearby] + reach)
        ]
        new_gaps = balls.lengths(x.clip(start, end) - x)
        undecided = new_gaps < goal
        undecided[undecided] = ~proved_safe(
            weighting,
            brackets.vote.labels,
            brackets.y[row],
            nearby,
            start[undecided],
            end[undecided],
        )
        probes = _probes(start[undecided], end[undecided])
        probes = probes[balls.lengths(probes - x) < brackets.upper[row]]
        brackets.offer(np.full(len(probes), row), probes)
        small = undecided & ((end - start).max(axis=1) < 1e-4 * brackets.tolerance)
        stuck, undecided = new_gaps[small].min(initial=stuck), undecided & ~small
        low = np.concatenate([low[~chosen], start[undecided]])
        high = np.concatenate([high[~chosen], end[undecided]])
        gaps = np.concatenate([gaps[~chosen], new_gaps[undecided]])

    beyond = math.inf if goal > corner else goal
    brackets.raise_lower(row, min(gaps.min(initial=beyond), stuck))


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
    low, high = np.where(side > 0, middle, low), np.where(side < 0, middle, high)
    return low.reshape(-1, d), high.reshape(-1, d)
