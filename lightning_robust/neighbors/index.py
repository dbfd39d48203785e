"""Exact neighbour search: a fast index proposes, and float64 decides the close calls."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from lightning_robust.neighbors.arrays import widest_range
from lightning_robust.threat import NORM_ORDERS
from lightning_robust.threat.balls import lengths

CHUNK_VALUES = 2**23  # entries of the largest temporary array
TREE_DIMENSIONS = 8  # faiss is faster above this, except under L∞
SCIPY_METRICS = {"l1": "cityblock", "l2": "euclidean", "linf": "chebyshev"}
# On macOS the wheels of faiss and torch each bring an OpenMP runtime, and the second one aborts.
USE_FAISS = sys.platform != "darwin"


def check_norm(norm: str, name: str) -> str:
    if norm == "cosine":
        raise ValueError(
            f"{name} must be 'linf', 'l2' or 'l1'. For 'cosine', normalise the rows first, as "
            "sklearn.preprocessing.normalize(x) does, and use 'l2': it finds the same neighbours. "
            "The threat is then about the scaled rows."
        )
    if norm not in NORM_ORDERS:
        raise ValueError(f"{name} must be 'linf', 'l2' or 'l1', not {norm!r}.")
    return norm


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices of `rows` whose temporaries, `width` values a row, stay bounded."""
    step = max(1, CHUNK_VALUES // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


@contextmanager
def _matrix_products(dimensions: int) -> Iterator[None]:
    """Below 128,000 query values faiss takes one query at a time: ten times slower on images."""
    import faiss

    usual = faiss.cvar.distance_compute_blas_threshold
    faiss.cvar.distance_compute_blas_threshold = min(usual, 8 * dimensions)
    try:
        yield
    finally:
        faiss.cvar.distance_compute_blas_threshold = usual


class NeighborIndex:
    """Nearest neighbours by float64 distance, with ties going to the lowest index."""

    def __init__(self, points: np.ndarray, metric: str) -> None:
        self.points = points
        self.metric = metric

    def __getstate__(self) -> dict[str, Any]:
        # Without the caches, so that using a model does not change its fingerprint.
        return {"points": self.points, "metric": self.metric}

    def search(self, x: np.ndarray, k: int) -> np.ndarray:
        """The indices (N, k) of the k nearest points, in no promised order."""
        n = len(self.points)
        if k == n:
            return np.tile(np.arange(n), (len(x), 1))
        found = np.empty((len(x), k), dtype=np.int64)
        pending = np.arange(len(x))
        # In many dimensions a few spare candidates cost less than searching twice.
        count = min(n, k + 1 + min(self.points.shape[1] // 128, 8))
        while len(pending):
            unsettled = []
            for part in chunks(len(pending), count + x.shape[1]):
                rows = pending[part]
                found[rows], settled = self._search_among(x[rows], k, count)
                unsettled.append(rows[~settled])
            pending = np.concatenate(unsettled)
            count = min(n, 8 * count)
        return found

    def distances(self, x: np.ndarray) -> np.ndarray:
        """All distances (N, n), to a relative error near 1e-12. The caller bounds N."""
        if self.metric != "l2" or x.shape[1] <= 16:
            return cdist(x, self.points, SCIPY_METRICS[self.metric])
        origin, points, squares = self._product_form
        moved = x - origin
        own = np.einsum("ij,ij->i", moved, moved)
        result = (-2 * moved) @ points.T
        result += squares
        result += own[:, None]
        for row in np.flatnonzero(result.min(axis=1) < 1e-3 * own):
            cancelled = np.flatnonzero(result[row] < 1e-3 * own[row])
            result[row, cancelled] = cdist(x[row, None], self.points[cancelled], "sqeuclidean")[0]
        return np.sqrt(result, out=result)

    @cached_property
    def extent(self) -> float:
        return widest_range(self.points)

    @cached_property
    def sketch(self) -> tuple[np.ndarray, float]:
        """The points rounded to one byte a feature, and the length of a unit, rounded up."""
        codes = np.empty(self.points.shape, dtype=np.uint8)
        low = self.points.min(axis=0)
        for rows in chunks(len(codes), 64 * len(low)):
            codes[rows] = ((self.points[rows] - low) * (255 / self.extent)).round()
        return codes, self.extent / 255 * (1 + 1e-9)

    def _search_among(self, x: np.ndarray, k: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The best k of `count` candidates, and the rows where no other point can be better."""
        if count == len(self.points):
            everything = np.broadcast_to(np.arange(count), (len(x), count))
            return self._decide(x, everything, k), np.ones(len(x), dtype=bool)
        ask = self._ask_faiss if USE_FAISS else self._ask_all_pairs
        if x.shape[1] <= TREE_DIMENSIONS or self.metric == "linf":
            ask = self._ask_tree
        rough, candidates, error = ask(x, k, count)
        reach = rough[:, k - 1] + 2 * error
        settled = rough[:, -1] > reach
        close = settled & (rough[:, k] <= reach)
        if close.any():
            candidates[close, :k] = self._decide(x[close], np.sort(candidates[close]), k)
        return candidates[:, :k], settled

    def _decide(self, x: np.ndarray, candidates: np.ndarray, k: int) -> np.ndarray:
        """The k nearest among candidates that are listed by rising index."""
        exact = np.empty(candidates.shape)
        for rows in chunks(len(x), candidates.shape[1] * x.shape[1]):
            for columns in chunks(candidates.shape[1], x.shape[1]):
                offsets = self.points[candidates[rows, columns]] - x[rows, None]
                exact[rows, columns] = lengths(offsets, self.metric)
        return np.take_along_axis(candidates, exact.argsort(kind="stable")[:, :k], axis=1)

    def _ask_tree(self, x: np.ndarray, k: int, count: int) -> tuple[np.ndarray, ...]:
        workers = torch.get_num_threads() if len(x) > 1000 else 1
        rough, candidates = self._tree.query(x, count, p=NORM_ORDERS[self.metric], workers=workers)
        return rough, candidates, 1e-12 * rough[:, k - 1]

    def _ask_all_pairs(self, x: np.ndarray, k: int, count: int) -> tuple[np.ndarray, ...]:
        rough = np.empty((len(x), count))
        candidates = np.empty((len(x), count), dtype=np.int64)
        for rows in chunks(len(x), len(self.points)):
            distances = self.distances(x[rows])
            nearest = distances.argpartition(count - 1)[:, :count]
            distances = np.take_along_axis(distances, nearest, axis=1)
            rough[rows] = np.sort(distances)
            candidates[rows] = np.take_along_axis(nearest, distances.argsort(), axis=1)
        return rough, candidates, 1e-9 * rough[:, k - 1]

    def _ask_faiss(self, x: np.ndarray, k: int, count: int) -> tuple[np.ndarray, ...]:
        import faiss

        points, centre = self._float32
        scaled = (x - centre) / self.extent
        # Clipping keeps float32 finite. So far out, the error bound leaves the row unsettled.
        queries = scaled.clip(-1e12, 1e12).astype(np.float32)
        metric = faiss.METRIC_L2 if self.metric == "l2" else faiss.METRIC_L1
        with _matrix_products(x.shape[1]):
            rough, candidates = faiss.knn(queries, points, int(count), metric)
        rough = rough.astype(np.float64)
        # The worst case of a float32 sum. A rival's length is at most the query's + its distance.
        unit = (x.shape[1] + 8) * 2.0**-23
        if self.metric == "l2":
            length = np.sqrt(np.einsum("ij,ij->i", scaled, scaled))
            error = unit * (2 * length + np.sqrt(np.abs(rough[:, k - 1]))) ** 2
        else:
            error = unit * (2 * lengths(scaled, "l1") + rough[:, k - 1])
        return rough, candidates, error + 1e-30

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points)

    @cached_property
    def _float32(self) -> tuple[np.ndarray, np.ndarray]:
        """The points for faiss, which cancels badly unless they are centred; and the centre."""
        centre = np.median(self.points[:: 1 + len(self.points) // 1000], axis=0)
        scaled = np.empty(self.points.shape, dtype=np.float32)
        for rows in chunks(len(scaled), 64 * len(centre)):  # small enough for the cache
            scaled[rows] = (self.points[rows] - centre) / self.extent
        return scaled, centre

    @cached_property
    def _product_form(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An origin, the points seen from it, and their squared lengths."""
        origin = self.points.mean(axis=0)
        points = self.points
        if math.hypot(*origin) > self.extent * math.sqrt(len(origin)):
            points = points - origin
        else:  # close enough to zero that a centred copy would only cost memory
            origin = np.zeros_like(origin)
        return origin, points, np.einsum("ij,ij->i", points, points)
