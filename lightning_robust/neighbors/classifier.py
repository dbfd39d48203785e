"""A weight function together with the labelled points that it was fitted on."""

from typing import Any

import numpy as np

from lightning_robust.core.progress import progress_bar
from lightning_robust.neighbors.arrays import MAX_VALUES, as_points, widest_range
from lightning_robust.neighbors.index import CHUNK_VALUES
from lightning_robust.neighbors.weights import BuiltinWeights, WeightFunction, summed_weights

TIE = 1e-12  # class weights this close, relatively, differ by the order of summation alone
STEP_WORK = 2**38  # multiplications between two updates of the progress bar


class WeightedVote:
    """The class with the most weight wins, and a tie goes to the lowest class."""

    def __init__(
        self, weighting: WeightFunction, points: np.ndarray, labels: np.ndarray, classes: int
    ) -> None:
        weighting.fit(points)
        self.weighting = weighting
        self.points = points
        self.labels = labels
        self.classes = classes
        self.extent = widest_range(points)

    @property
    def settings(self) -> dict[str, Any]:
        """Plain values of the arguments that were functions of n."""
        return self.weighting.settings() if isinstance(self.weighting, BuiltinWeights) else {}

    def inputs(self, x: Any) -> np.ndarray:
        """`x` as checked points of the training set's dimension."""
        points = as_points(x)
        if points.shape[1] != self.points.shape[1]:
            raise ValueError(
                f"the model was fitted on points of dimension {self.points.shape[1]}, but inputs "
                f"of shape {tuple(np.shape(x))} have dimension {points.shape[1]}. "
                "Pass one row of features per example."
            )
        return points

    def class_weights(self, x: np.ndarray) -> np.ndarray:
        """(N, C), with rows that sum to 1."""
        if len(x) * self.classes > MAX_VALUES:
            raise ValueError(
                f"{len(x):,} inputs × {self.classes:,} classes exceed the limit of "
                f"{MAX_VALUES:,} weights. Pass fewer inputs at a time."
            )
        if len(x) == 0:
            return np.empty((0, self.classes))
        votes = self._votes(x)
        top = votes.max(axis=1, keepdims=True)
        votes = np.where(votes >= top * (1 - TIE), top, votes)
        votes[top[:, 0] == 0, 0] = 1
        return votes / votes.sum(axis=1, keepdims=True)

    def predict(self, x: np.ndarray, progress: bool = False) -> np.ndarray:
        """The class indices (N,)."""
        predicted = np.empty(len(x), dtype=np.int64)
        step = max(1, min(CHUNK_VALUES // self.classes, STEP_WORK // self.points.size))
        with progress_bar("Predicting", len(x), progress and len(x) > step) as advance:
            for start in range(0, len(x), step):
                votes = self._votes(x[start : start + step])
                top = np.take_along_axis(votes, votes.argmax(axis=1)[:, None], axis=1)
                predicted[start : start + step] = (votes >= top * (1 - TIE)).argmax(axis=1)
                advance(len(votes))
        return predicted

    def _votes(self, x: np.ndarray) -> np.ndarray:
        if isinstance(self.weighting, BuiltinWeights):
            return self.weighting.votes(x, self.labels, self.classes)
        return summed_weights(self.weighting, x, self.labels, self.classes)
