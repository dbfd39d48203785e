"""Proofs that a classifier is right on a whole box.

Moving in a box changes the distances to neighbouring points by nearly the same amount. So each
distance is bounded relative to one reference point, which is far tighter than bounding it alone.
"""

import math

import numpy as np
from scipy.spatial.distance import cdist

from lightning_robust.core.jit import jit
from lightning_robust.neighbors.index import SCIPY_METRICS
from lightning_robust.neighbors.radii.closed_form import INFLATE, kernel_wins
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights
from lightning_robust.threat import NORM_ORDERS

MAX_PAIRS = 2**15  # of a box and a training point, in one pass
NEGLIGIBLE = 28  # all the points left out weigh below exp(-28) of the nearest


def relevant_points(
    weighting: KNNWeights | KernelWeights, near: np.ndarray, far: np.ndarray
) -> np.ndarray:
    """A mask of the points that can matter in a region, given their distances' ranges there."""
    if isinstance(weighting, KNNWeights):
        return near <= np.partition(far, weighting.k - 1)[weighting.k - 1] * INFLATE
    least = weighting.log_kernel(far.min(keepdims=True))
    return weighting.log_kernel(near.clip(min=0)) >= least - NEGLIGIBLE - math.log(len(near))


def _relevant_to_boxes(
    weighting: KNNWeights | KernelWeights, local: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Those of the points `local` that can matter in any of the boxes."""
    hull = low.min(axis=0, keepdims=True), high.max(axis=0, keepdims=True)
    points, order = weighting.index.points[local], NORM_ORDERS[weighting.metric]
    near, far, _, _ = _ranges(points, *hull, np.zeros(1, dtype=np.int64), order)
    return local[relevant_points(weighting, near[0], far[0])]


def proved_safe(
    weighting: KNNWeights | KernelWeights,
    labels: np.ndarray,
    y: int,
    local: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """Which boxes (B, d) surely get the label y, given the points that can matter."""
    if len(low) > 1 and len(low) * len(local) > MAX_PAIRS:
        # Boxes that lie apart share few neighbours, so each half needs fewer points.
        halves = np.array_split(low[:, np.ptp(low, axis=0).argmax()].argsort(), 2)
        safe = np.empty(len(low), dtype=bool)
        for half in halves:
            fewer = _relevant_to_boxes(weighting, local, low[half], high[half])
            safe[half] = proved_safe(weighting, labels, y, fewer, low[half], high[half])
        return safe
    points, labels = weighting.index.points[local], labels[local]
    centres = (low + high) / 2
    central = cdist(centres, points, SCIPY_METRICS[weighting.metric])
    order = NORM_ORDERS[weighting.metric]
    if isinstance(weighting, KNNWeights):
        if len(local) == weighting.k:
            return np.full(len(low), np.bincount(labels).argmax() == y)
        reference = central.argpartition(weighting.k - 1)[:, weighting.k - 1].copy()
        _, _, least, most = _ranges(points, low, high, reference, order)
        return _knn_wins(least, most, labels, y, weighting.k)

    reference, own = central.argmin(axis=1), np.equal(labels, y)
    near, far, least, most = _ranges(points, low, high, reference, order)
    if weighting.power is None:
        return kernel_wins(weighting.log_kernel(np.where(own, far, near)), labels, y)
    # The weights depend on d^power - d_reference^power, and d² - r² = (d - r)(d + r).
    excess = np.where(own, most, least)
    if exponent := weighting.power - (2 if order == 2 else 1):
        small, large = (
            (ends + np.take_along_axis(ends, reference[:, None], axis=1)).clip(min=1e-150)
            for ends in (near, far)
        )
        excess *= np.where((own == (excess > 0)) == (exponent > 0), large, small) ** exponent
    scale = weighting.power * weighting.bandwidth**weighting.power
    safe = kernel_wins(-excess / scale, labels, y)
    if order == 2 and own.any():
        half = np.maximum(high - centres, centres - low) * INFLATE
        origin = points[0]
        safe |= _tangent_wins(
            weighting, points - origin, centres - origin, half, central, labels, y
        )
    return safe


def _tangent_wins(
    weighting: KernelWeights,
    points: np.ndarray,
    centres: np.ndarray,
    half: np.ndarray,
    distances: np.ndarray,
    labels: np.ndarray,
    y: int,
) -> np.ndarray:
    """A second-order proof for wide Euclidean kernels, whose classes rise and fall together.

    A step u adds about slope · u to a point's log-weight, with slope = rate × (point - centre), and
    so ln E exp(slope · u) to its class's. That is at least its tangent (Jensen), and at most
    spread² / 8 above it (Hoeffding's lemma).
    """
    logs, h = weighting.log_kernel(distances), weighting.bandwidth
    if weighting.power == 2:  # the rest, -‖u‖² / 2h², is the same for every point
        rates, spread = np.full_like(logs, h**-2), half @ np.ptp(points, axis=0) / h**2
    else:  # a distance is at most ‖u‖² / 2d above its tangent; points too close get no tangent
        step = np.linalg.norm(half, axis=1, keepdims=True) + 1e-300
        smooth, distances = distances > step, np.maximum(distances, step)
        rates, spread = smooth / (h * distances), 2 * step[:, 0] / h
        against = np.where(smooth, step**2 / (2 * distances), step)
        logs += np.where(labels == y, -against, step * ~smooth) / h

    def tangent(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        top = logs[:, members].max(axis=1, keepdims=True)
        weights = np.exp(logs[:, members] - top)
        total = weights.sum(axis=1, keepdims=True)
        weights *= rates[:, members] / total
        slope = weights @ points[members] - weights.sum(axis=1, keepdims=True) * centres
        return (top + np.log(total))[:, 0], slope

    (level, slope), safe = tangent(labels == y), np.ones(len(logs), dtype=bool)
    for rival in np.unique(labels[labels != y]):
        rival_level, rival_slope = tangent(labels == rival)
        loss = (np.abs(slope - rival_slope) * half).sum(axis=1) + spread**2 / 8
        safe &= level - rival_level - loss > 1e-9 * (1 + np.abs(level))
    return safe


def _knn_wins(
    least: np.ndarray, most: np.ndarray, labels: np.ndarray, y: int, k: int
) -> np.ndarray:
    possible = least <= np.partition(most, k - 1)[:, k - 1, None]
    certain = most < np.partition(least, k)[:, k, None]
    votes = np.maximum(
        certain[:, labels == y].sum(axis=1), k - possible[:, labels != y].sum(axis=1)
    )
    safe = np.ones(len(least), dtype=bool)
    for rival in np.unique(labels[possible.any(axis=0) & (labels != y)]):
        members = labels == rival
        elsewhere = votes + certain[:, ~members & (labels != y)].sum(axis=1)
        against = np.minimum(possible[:, members].sum(axis=1), k - elsewhere)
        safe &= votes + (y < rival) > against
    return safe


@jit()
def _ranges(
    points: np.ndarray, low: np.ndarray, high: np.ndarray, reference: np.ndarray, order: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Over each box: each point's least and most distance, then the same minus the reference's.

    Under L2 the differences are of squared distances. Along one axis a difference is monotone, so
    the box's faces decide. Only ties that are exact in floating point too get no rounding slack;
    a tiny term then orders them by index, as the model does.
    """
    result = np.empty((4, len(low), len(points)))
    for b in range(len(low)):
        start, end, r = low[b], high[b], points[reference[b]]
        floor = 0.0
        for j in range(len(r)):
            floor = max(floor, start[j] - r[j], r[j] - end[j])
        for i in range(len(points)):
            p, near, far = points[i], 0.0, 0.0
            for j in range(len(r)):
                gap = max(start[j] - p[j], p[j] - end[j], 0.0)
                span = max(end[j] - p[j], p[j] - start[j])
                if order == 2:
                    gap, span = gap * gap, span * span
                near, far = (
                    (max(near, gap), max(far, span)) if order > 2 else (near + gap, far + span)
                )
            least, most = (math.inf, -math.inf) if order > 2 else (0.0, 0.0)
            for j in range(len(r)):
                p0, p1 = abs(start[j] - p[j]), abs(end[j] - p[j])
                r0, r1 = abs(start[j] - r[j]), abs(end[j] - r[j])
                if order == 2:
                    p0, p1, r0, r1 = p0 * p0, p1 * p1, r0 * r0, r1 * r1
                slack = 0.0 if p[j] == r[j] else 1e-13 * (far + r0 + r1)
                if order > 2:  # a distance is at least this axis's gap, and at least its minimum
                    most = max(most, max(p0 - max(r0, floor), p1 - max(r1, floor)) + slack)
                    least = min(least, min(max(p0, near) - r0, max(p1, near) - r1) - slack)
                else:
                    most += max(p0 - r0, p1 - r1) + slack
                    least += min(p0 - r0, p1 - r1) - slack
            if order == 2:
                near, far = math.sqrt(near), math.sqrt(far)
            result[0, b, i], result[1, b, i] = near * (1 - 1e-13), far * (1 + 1e-13)
            result[2, b, i], result[3, b, i] = least + i * 1e-290, most + i * 1e-290
    return result[0], result[1], result[2], result[3]
