"""Our own classifiers as their proofs see them: each rule by its definition, with no index."""

import numpy as np
import torch
from scipy.spatial.distance import cdist

from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.histogram import MAX_DEPTH, HistogramWeights
from lightning_robust.neighbors.index import SCIPY_METRICS, chunks
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights
from lightning_robust.threat.specification import Specification

ROUNDING = 1e-9  # relative, of a distance or a weight


class VoteCopy:
    """A `Copy` whose scores are the classes' shares of the weight."""

    def __init__(self, vote: WeightedVote, specification: Specification) -> None:
        self._vote = vote
        self._specification = specification

    @staticmethod
    def covers(vote: WeightedVote) -> bool:
        """Whether the vote has a geometry that gives proofs."""
        if isinstance(vote.weighting, KernelWeights):
            return vote.weighting.non_increasing
        return isinstance(vote.weighting, KNNWeights | HistogramWeights)

    def compare(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, ...]:
        shares, allowed = self._shares(points)
        return self._vote.class_weights(points), shares, allowed

    def holds(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        specification = self._specification[rows]
        shares, _ = self._shares(points)
        return specification.is_safe(specification.margins(torch.from_numpy(shares))).numpy()

    def explain(self, row: int, point: np.ndarray) -> str:
        return "If its training points were changed after the fit, fit it again."

    def _shares(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(n, C), and (n, 1): how far rounding may move each row of them."""
        vote = self._vote
        totals = np.empty((len(points), vote.classes))
        allowed = np.empty((len(points), 1))
        for part in chunks(len(points), len(vote.points)):
            weights, allowed[part, 0] = self._weights(points[part])
            totals[part] = [np.bincount(vote.labels, row, vote.classes) for row in weights]
        totals[~totals.any(axis=1), 0] = 1
        return totals / totals.sum(axis=1, keepdims=True), allowed

    def _weights(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        weighting = self._vote.weighting
        if isinstance(weighting, KNNWeights):
            return _nearest(weighting, x)
        if isinstance(weighting, KernelWeights):
            return _kernel(weighting, x)
        assert isinstance(weighting, HistogramWeights)
        return np.array([_cell_mates(weighting, self._vote.points, at) for at in x]), ROUNDING


def _nearest(knn: KNNWeights, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distances = knn.index.distances(x)
    last = np.partition(distances, knn.k - 1)[:, knn.k - 1, None]
    chosen = distances <= last * (1 + ROUNDING)
    tied = chosen.sum(axis=1) > knn.k
    return chosen, np.where(tied, 1, ROUNDING)


def _kernel(kernel: KernelWeights, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if kernel.power is None:  # It may jump, so it must be given the very same distances.
        logs = kernel.log_kernel(kernel.index.distances(x))
    else:
        distances = cdist(x, kernel.index.points, SCIPY_METRICS[kernel.metric])
        logs = -((distances / kernel.bandwidth) ** kernel.power) / kernel.power
    top = logs.max(axis=1, initial=np.finfo(float).min)
    return np.exp(logs - top[:, None]), ROUNDING * (1 + np.abs(top))


def _cell_mates(histogram: HistogramWeights, points: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A mask of the training points in the cell of x."""
    low = histogram.low
    high = histogram.high
    mask = np.zeros(len(points), bool)
    if ((x < low) | (x > high)).any():
        return mask
    mates = np.arange(len(points))
    for _ in range(MAX_DEPTH):
        if len(mates) <= histogram.k or (points == points[0]).all():
            break
        middle = (low + high) / 2
        upper = x >= middle
        same_side = ((points >= middle) == upper).all(axis=1)
        mates = mates[same_side]
        points = points[same_side]
        low = np.where(upper, middle, low)
        high = np.where(upper, high, middle)
    mask[mates] = True
    return mask
