"""Checked NumPy arrays from whatever a user passes as points and labels."""

import math
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse

from lightning_robust.core.labels import class_indices

MAX_VALUES = 2**30  # 8 GiB of float64
MAX_CLASSES = 100_000
MAX_MAGNITUDE = 1e100  # squared distances must not overflow


def as_points(x: Any, copy: bool = False) -> np.ndarray:
    """Finite float64 points of shape (N, d), which may share memory with `x` unless `copy`.

    Images are flattened, a vector is N points on a line, and what sparse rows leave out is 0.
    """
    x = x if isinstance(x, torch.Tensor) or issparse(x) else np.asarray(x)
    if x.ndim == 0:
        raise ValueError("the inputs must have one row per example, but are a single value.")
    rows = x.shape[0]
    features = math.prod(x.shape[1:])
    if features == 0:
        raise ValueError(f"the inputs have no features: their shape is {tuple(x.shape)}.")
    if rows * features > MAX_VALUES:
        raise ValueError(
            f"{rows:,} points of {features:,} features exceed the limit of {MAX_VALUES:,} values. "
            "Use fewer points or features."
        )
    if issparse(x):
        x = x.toarray()
        copy = False
    points = _as_float64(x).reshape(rows, features)
    check_magnitude(points)
    return points.copy() if copy and x.dtype in (np.float64, torch.float64) else points


def check_magnitude(points: np.ndarray) -> None:
    """Refuse points whose distances could not be computed."""
    largest = max(points.max(initial=0), -points.min(initial=0))
    if not math.isfinite(largest):
        row = np.flatnonzero(~np.isfinite(points).all(axis=1))[0]
        raise ValueError(
            f"the inputs hold NaN or infinity, first in row {row}. Remove or impute those values."
        )
    if largest > MAX_MAGNITUDE:
        raise ValueError(f"the inputs reach {largest:.3g}, above {MAX_MAGNITUDE:g}. Rescale them.")


def as_labels(y: Any, n: int) -> np.ndarray:
    """The class indices of `n` examples, as int64 of shape (n,)."""
    labels = class_indices(y, n).cpu().numpy()
    if (labels >= MAX_CLASSES).any():
        raise ValueError(
            f"labels must be class indices 0…C−1 with C at most {MAX_CLASSES:,}, but one is "
            f"{labels.max()}. Renumber them with np.unique(y, return_inverse=True)[1]."
        )
    return labels.copy()


def _as_float64(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if np.iscomplexobj(values):
        raise ValueError("the inputs must be real numbers, but are complex.")
    try:
        return np.ascontiguousarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the inputs must be numbers: {error}.") from None


def widest_range(points: np.ndarray) -> float:
    """The widest range of a feature, or 1 if all points coincide."""
    return float(np.ptp(points, axis=0).max()) or 1.0
