"""Weight functions: how much each training point counts in the vote at an input."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from lightning_robust.neighbors.index import NeighborIndex, check_norm, chunks

# Both are exp(-u**power / power).
KERNEL_POWERS = {"gaussian": 2, "exponential": 1}


class WeightFunction(ABC):
    """Weights on the training points that ignore their labels (Devroye et al., 1996).

    Implement `fit` and `weights`, and pass an instance to `NonParametricModule`.
    """

    @abstractmethod
    def fit(self, points: np.ndarray) -> None:
        """Remember the training points: float64, of shape (n, d)."""

    @abstractmethod
    def weights(self, x: np.ndarray) -> Any:
        """The weights (N, n) at the inputs x (N, d), as a NumPy or a SciPy sparse array.

        They must not be negative. Rows are rescaled to sum to 1; a row of zeros means class 0.
        """


class BuiltinWeights(WeightFunction):
    """One of our own weight functions. A user's subclass owes none of this, and keeps the names."""

    title: str

    def votes(self, x: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
        """Each class's weight (N, C), up to a factor per row."""
        return summed_weights(self, x, labels, classes)

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Plain values of the arguments that were functions of n."""


def summed_weights(
    weighting: WeightFunction, x: np.ndarray, labels: np.ndarray, classes: int
) -> np.ndarray:
    """Each class's weight (N, C), from the checked weights of the points."""
    n = len(labels)
    members = csr_array((np.ones(n), labels, np.arange(n + 1)), shape=(n, classes))
    votes = np.empty((len(x), classes))
    for rows in chunks(len(x), n):
        weights = weighting.weights(x[rows])
        if weights.shape != (len(x[rows]), n) or not 0 <= weights.min() <= weights.max() < 1e300:
            raise ValueError(
                f"{type(weighting).__name__}.weights must return finite weights that are not "
                f"negative, of shape {(len(x[rows]), n)}. It returned shape {weights.shape} "
                f"and values from {weights.min():g} to {weights.max():g}."
            )
        total = weights @ members
        votes[rows] = total if isinstance(total, np.ndarray) else total.toarray()
    return votes


class KNNWeights(BuiltinWeights):
    """1/k on each of the k nearest points."""

    title = "k-NN classifier"

    def __init__(self, k: int | Callable[[int], float], metric: str) -> None:
        self._rule = k if callable(k) else resolve_count(k, 0)
        self.metric = check_norm(metric, "metric")

    def fit(self, points: np.ndarray) -> None:
        k = resolve_count(self._rule, len(points))
        if k > len(points):
            raise ValueError(
                f"k = {k} is above the number of training points, {len(points)} (counted after "
                "any pruning). Lower k, or make it a function of n."
            )
        self.k = k
        self.index = NeighborIndex(points, self.metric)

    def weights(self, x: np.ndarray) -> csr_array:
        nearest = self.index.search(x, self.k).ravel()
        starts = self.k * np.arange(len(x) + 1)
        shape = (len(x), len(self.index.points))
        return csr_array((np.full(len(nearest), 1 / self.k), nearest, starts), shape=shape)

    def votes(self, x: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
        votes = np.empty((len(x), classes))
        for rows in chunks(len(x), self.k):
            slots = labels[self.index.search(x[rows], self.k)]
            slots += classes * np.arange(len(slots))[:, None]
            counts = np.bincount(slots.ravel(), minlength=len(slots) * classes)
            votes[rows] = counts.reshape(-1, classes)
        return votes

    def settings(self) -> dict[str, Any]:
        return {"k": self.k}


class KernelWeights(BuiltinWeights):
    """K(distance / bandwidth), normalised."""

    title = "kernel classifier"

    def __init__(
        self,
        bandwidth: float | Callable[[int], float],
        kernel: str | Callable[[Tensor], Tensor],
        metric: str,
        non_increasing: bool = False,
    ) -> None:
        if not callable(kernel) and kernel not in KERNEL_POWERS:
            raise ValueError(
                f"kernel must be 'gaussian', 'exponential' or a function, not {kernel!r}. "
                "A checkpoint does not store a function: pass kernel= again when loading."
            )
        self._rule = bandwidth if callable(bandwidth) else _resolve_bandwidth(bandwidth, 0)
        self._kernel = kernel
        self.metric = check_norm(metric, "metric")
        self.power = None if callable(kernel) else KERNEL_POWERS[kernel]
        self.non_increasing = non_increasing or self.power is not None
        if non_increasing:
            profile = self._log_profile(np.append(0, np.geomspace(1e-4, 1e4, 4000)))
            if (profile[1:] > profile[:-1] + 1e-12).any():
                raise ValueError("non_increasing=True, but the kernel rises with distance.")

    def fit(self, points: np.ndarray) -> None:
        self.bandwidth = _resolve_bandwidth(self._rule, len(points))
        self.index = NeighborIndex(points, self.metric)

    def weights(self, x: np.ndarray) -> np.ndarray:
        logs = self.log_kernel(self.index.distances(x))
        logs -= logs.max(axis=1, keepdims=True, initial=np.finfo(float).min)
        weights = np.exp(logs, out=logs)
        return weights / weights.sum(axis=1, keepdims=True).clip(min=1)

    def log_kernel(self, distances: np.ndarray) -> np.ndarray:
        """ln K(distances / bandwidth)."""
        return self._log_profile(distances / self.bandwidth)

    def _log_profile(self, u: np.ndarray) -> np.ndarray:
        if not callable(self._kernel):
            return u * u * -0.5 if self.power == 2 else -u
        values = np.asarray(self._kernel(torch.from_numpy(u)), dtype=np.float64)
        if values.shape != u.shape or not (values >= 0).all() or not np.isfinite(values).all():
            raise ValueError(
                "the kernel must map a tensor of scaled distances, 0 included, to finite values "
                "of the same shape that are not negative."
            )
        with np.errstate(divide="ignore"):
            return np.log(values)

    def settings(self) -> dict[str, Any]:
        return {"bandwidth": self.bandwidth}


def resolve_count(k: Any, n: int) -> int:
    """k itself, or the function k of n, rounded up."""
    value = k(n) if callable(k) else k
    if not (
        isinstance(value, Real) and 0 < float(value) < math.inf and (callable(k) or k % 1 == 0)
    ):
        raise ValueError(f"k must be a whole number above 0, or a function of n, but is {value!r}.")
    return math.ceil(float(value))


def _resolve_bandwidth(bandwidth: Any, n: int) -> float:
    value = bandwidth(n) if callable(bandwidth) else bandwidth
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"bandwidth must be a finite number above 0, but is {value!r}.")
    return float(value)
