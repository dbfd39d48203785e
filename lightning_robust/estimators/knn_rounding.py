"""How far scikit-learn's rounding can change which of two points is the nearer.

It ranks points by their distance, or under L2 by its square. Call that the point's key.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn import get_config

EPS = float(np.finfo(np.float64).eps)
FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """The errors of one fitted model's search. Each is at least twice its worst case.

    Attributes:
        power: The key is the distance to this power.
        relative: A share of the key: from differences, sums and the type of the result.
        expansion: A share of (‖x‖ + ‖z‖)². Brute force under L2 adds up ‖x‖² − 2 x·z + ‖z‖², in
            float64, and so loses more the further the points are from 0.
        pruning: A distance. A ball tree skips a ball by its centre's distance minus its radius,
            and both can be as large as the whole training set.
        smallest, largest: Keys outside this range underflow or overflow.
        reported: A share of the distances that `kneighbors` returns, lost after the ranking.
    """

    power: int
    relative: float
    expansion: float
    pruning: float
    smallest: float
    largest: float
    reported: float

    @classmethod
    def of(cls, model: Any, points: np.ndarray, order: float, sparse_inputs: bool) -> Self:
        """For a fitted `KNeighborsClassifier` under this norm, with `points` its training set."""
        features = points.shape[1]
        sums = 4 * (features + 4) * EPS
        brute = model._fit_method == "brute"
        # The trees work in float64. So does the usual route of Euclidean brute force.
        in_float64 = (
            model.effective_metric_ == "euclidean"
            and get_config()["enable_cython_pairwise_dist"]
            and not (sparse_inputs or issparse(model._fit_X))
        )
        float32 = brute and model._fit_X.dtype == np.float32
        narrow = float32 and not in_float64
        # Only sums of absolute differences are ever accumulated in float32.
        narrow_steps = features + 4 if order == 1 else 4
        diameter = float(np.linalg.norm(np.ptp(points, axis=0), order))
        return cls(
            power=2 if order == 2 else 1,
            relative=2 * sums + narrow * 2 * narrow_steps * float(FLOAT32.eps),
            expansion=sums / 2 if brute and order == 2 else 0.0,
            pruning=sums * diameter if model._fit_method == "ball_tree" else 0.0,
            smallest=features * float(FLOAT32.tiny) if narrow else 1e-300,
            largest=float(FLOAT32.max) / 4 if narrow else 1e300,
            reported=2 * float(FLOAT32.eps) if float32 else 2 * EPS,
        )

    def slack(self, size: Any, distance: Any) -> np.ndarray:
        """A bound on the errors of two keys together.

        So a point that is taken for a neighbour has a key at most this far above that of any point
        that is not. Bounds on the input's norm, and on its k-th distance, are `size`, `distance`.
        """
        key = np.asarray(distance, np.float64) ** self.power
        slack = self.relative * key + self.expansion * (2 * size + distance) ** 2 + self.smallest
        if self.power == 2:
            slack += self.pruning * (2 * distance + self.pruning)
        else:
            slack += self.pruning
        return np.where(key < self.largest, slack, np.inf)

    def distance_error(self, size: Any, distance: Any) -> np.ndarray:
        """How far a distance that `kneighbors` returns may lie from this true one."""
        error = self.slack(size, distance)
        if self.power == 2:
            error = np.minimum(np.sqrt(error), error / np.maximum(distance, 1e-150))
        return error + self.reported * (distance + error)
