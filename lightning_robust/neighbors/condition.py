"""An estimate of the weight condition of Bhattacharjee and Chaudhuri (2020), Theorems 12 and 18."""

import math
from typing import Any

import numpy as np

from lightning_robust.core.progress import progress_bar
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.index import NeighborIndex, check_norm, chunks
from lightning_robust.threat.balls import lengths

MAX_CENTRES = 500
TRIALS = 64


def weight_condition(
    vote: WeightedVote, a: float, b: float, x: Any, norm: str | None, seed: int
) -> float:
    """The mean over x of the most weight that a point within a puts farther than b from itself."""
    if not 0 <= a < b < math.inf:
        raise ValueError(f"the weight condition needs 0 <= a < b, but a = {a} and b = {b}.")
    norm = check_norm(norm or str(getattr(vote.weighting, "metric", "linf")), "norm")
    rng = np.random.default_rng(seed)
    n = len(vote.points)
    centres = vote.points[rng.permutation(n)[:MAX_CENTRES]] if x is None else vote.inputs(x)
    if len(centres) == 0:
        raise ValueError("there are no inputs to average over.")
    index = NeighborIndex(vote.points, norm)
    total = 0.0
    with progress_bar("Weight condition", len(centres), show=True) as advance:
        for rows in chunks(len(centres), n + centres.shape[1]):
            steps = np.zeros_like(centres[rows])
            worst = _distant_weight(vote, index, centres[rows], b)
            for trial in range(TRIALS if a > 0 else 0):
                # Fresh points on the sphere, then ever smaller moves from the worst so far.
                tried = rng.normal(size=steps.shape)
                tried *= a / lengths(tried, norm)[:, None]
                if trial >= TRIALS // 2:
                    tried = steps + tried * 0.9 ** (trial - TRIALS // 2)
                    tried *= a / lengths(tried, norm).clip(min=a)[:, None]
                weight = _distant_weight(vote, index, centres[rows] + tried, b)
                steps[weight > worst] = tried[weight > worst]
                worst = np.maximum(worst, weight)
            total += worst.sum()
            advance(len(worst))
    return float(total / len(centres))


def _distant_weight(
    vote: WeightedVote, index: NeighborIndex, x: np.ndarray, b: float
) -> np.ndarray:
    weights = vote.weighting.weights(x)
    weights = weights if isinstance(weights, np.ndarray) else weights.toarray()
    distant = (weights * (index.distances(x) > b)).sum(axis=1)
    total = weights.sum(axis=1)
    return distant / np.where(total > 0, total, 1)
