"""Proofs that a classifier is right on a whole box.

Moving in a box changes the distances to neighbouring points by nearly the same amount. So each
distance is bounded relative to one reference point, which is far tighter than bounding it alone.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from lightning_robust.core.jit import jit
from lightning_robust.neighbors.index import SCIPY_METRICS
from lightning_robust.neighbors.radii.closed_form import INFLATE, kernel_wins
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights
from lightning_robust.threat import NORM_ORDERS

MAX_PAIRS = 2**15  # of a box and a training point, in one pass
NEGLIGIBLE = 28  # all the points left out weigh below exp(-28) of the nearest


class Ranges(NamedTuple):
    """(B, n): over each box, the range of each point's distance, and of its excess.

    The excess is the distance minus the reference point's. Under L2 it is that of the squares.
    """

    near: np.ndarray
    far: np.ndarray
    least_excess: np.ndarray
    most_excess: np.ndarray


def relevant_points(
    weighting: KNNWeights | KernelWeights, near: np.ndarray, far: np.ndarray, slack: float
) -> np.ndarray:
    """A mask of the points that can matter in a region, given their distances' ranges there."""
    if isinstance(weighting, KNNWeights):
        last = np.partition(far, weighting.k - 1)[weighting.k - 1]
        return near <= last * INFLATE + math.sqrt(slack)
    least = weighting.log_kernel(far.min(keepdims=True))
    return weighting.log_kernel(near.clip(min=0)) >= least - NEGLIGIBLE - math.log(len(near))


def proved_safe(
    weighting: KNNWeights | KernelWeights,
    labels: np.ndarray,
    y: int,
    local: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    slack: float = 0.0,
) -> np.ndarray:
    """Which boxes (B, d) surely get the label y, given the points `local` that can matter.

    See `Problem` for the slack.
    """
    points = weighting.index.points[local]
    if len(low) > 1 and len(low) * len(local) > MAX_PAIRS:
        # Boxes that lie apart share few neighbours, so each half needs fewer points.
        safe = np.empty(len(low), dtype=bool)
        for half in np.array_split(low[:, np.ptp(low, axis=0).argmax()].argsort(), 2):
            start = low[half].min(axis=0, keepdims=True)
            end = high[half].max(axis=0, keepdims=True)
            hull = _ranges(points, start, end, np.zeros(1, np.int64), NORM_ORDERS[weighting.metric])
            fewer = local[relevant_points(weighting, hull.near[0], hull.far[0], slack)]
            safe[half] = proved_safe(weighting, labels, y, fewer, low[half], high[half], slack)
        return safe
    if isinstance(weighting, KNNWeights):
        return _knn_is_safe(weighting, points, labels[local], y, low, high, slack)
    return _kernel_is_safe(weighting, points, labels[local], y, low, high)


def _knn_is_safe(
    knn: KNNWeights,
    points: np.ndarray,
    labels: np.ndarray,
    y: int,
    low: np.ndarray,
    high: np.ndarray,
    slack: float,
) -> np.ndarray:
    if len(points) == knn.k:
        return np.full(len(low), np.bincount(labels).argmax() == y)
    central = cdist((low + high) / 2, points, SCIPY_METRICS[knn.metric])
    reference = central.argpartition(knn.k - 1)[:, knn.k - 1].copy()
    ranges = _ranges(points, low, high, reference, NORM_ORDERS[knn.metric])
    least = ranges.least_excess - slack if slack else ranges.least_excess
    return _knn_wins(least, ranges.most_excess, labels, y, knn.k)


def _kernel_is_safe(
    kernel: KernelWeights,
    points: np.ndarray,
    labels: np.ndarray,
    y: int,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """The label must win with every own point at its furthest, and every rival at its nearest."""
    centres = (low + high) / 2
    central = cdist(centres, points, SCIPY_METRICS[kernel.metric])
    reference = central.argmin(axis=1)
    own = np.equal(labels, y)
    euclidean = kernel.metric == "l2"
    ranges = _ranges(points, low, high, reference, NORM_ORDERS[kernel.metric])
    if kernel.power is None:
        return kernel_wins(kernel.log_kernel(np.where(own, ranges.far, ranges.near)), labels, y)

    # The weights depend on d^power - r^power, for the reference's r, and d² - r² = (d - r)(d + r).
    excess = np.where(own, ranges.most_excess, ranges.least_excess)
    exponent = kernel.power - (2 if euclidean else 1)
    if exponent:
        small, large = (
            (ends + np.take_along_axis(ends, reference[:, None], axis=1)).clip(min=1e-150)
            for ends in (ranges.near, ranges.far)
        )
        worse_if_larger = own == (excess > 0)
        excess *= np.where(worse_if_larger == (exponent > 0), large, small) ** exponent
    safe = kernel_wins(-excess / (kernel.power * kernel.bandwidth**kernel.power), labels, y)
    if euclidean and own.any():
        half = np.maximum(high - centres, centres - low) * INFLATE
        origin = points[0]
        safe |= _tangent_wins(kernel, points - origin, centres - origin, half, central, labels, y)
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
    logs = weighting.log_kernel(distances)
    h = weighting.bandwidth
    if weighting.power == 2:  # the rest, -‖u‖² / 2h², is the same for every point
        rates = np.full_like(logs, h**-2)
        spread = half @ np.ptp(points, axis=0) / h**2
    else:  # a distance is at most ‖u‖² / 2d above its tangent; points too close get no tangent
        step = np.linalg.norm(half, axis=1, keepdims=True) + 1e-300
        smooth = distances > step
        distances = np.maximum(distances, step)
        rates = smooth / (h * distances)
        spread = 2 * step[:, 0] / h
        against = np.where(smooth, step**2 / (2 * distances), step)
        logs += np.where(labels == y, -against, step * ~smooth) / h

    def tangent(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        top = logs[:, members].max(axis=1, keepdims=True)
        weights = np.exp(logs[:, members] - top)
        total = weights.sum(axis=1, keepdims=True)
        weights *= rates[:, members] / total
        slope = weights @ points[members] - weights.sum(axis=1, keepdims=True) * centres
        return (top + np.log(total))[:, 0], slope

    level, slope = tangent(labels == y)
    safe = np.ones(len(logs), dtype=bool)
    for rival in np.unique(labels[labels != y]):
        rival_level, rival_slope = tangent(labels == rival)
        loss = (np.abs(slope - rival_slope) * half).sum(axis=1) + spread**2 / 8
        safe &= level - rival_level - loss > 1e-9 * (1 + np.abs(level))
    return safe


def _knn_wins(
    least: np.ndarray, most: np.ndarray, labels: np.ndarray, y: int, k: int
) -> np.ndarray:
    """Whether y wins, given the range (B, n) of each point's place in the order of neighbours."""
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
) -> Ranges:
    """Along one axis an excess is monotone, so the box's faces decide.

    Only ties that are exact in floating point too get no allowance for rounding. A tiny term then
    orders them by index, as the model does.
    """
    shape = (len(low), len(points))
    ranges = Ranges(np.empty(shape), np.empty(shape), np.empty(shape), np.empty(shape))
    for b in range(len(low)):
        start = low[b]
        end = high[b]
        r = points[reference[b]]
        floor = 0.0
        for j in range(len(r)):
            floor = max(floor, start[j] - r[j], r[j] - end[j])
        for i in range(len(points)):
            p = points[i]
            near = 0.0
            far = 0.0
            for j in range(len(r)):
                gap = max(start[j] - p[j], p[j] - end[j], 0.0)
                span = max(end[j] - p[j], p[j] - start[j])
                if order == 2:
                    gap = gap * gap
                    span = span * span
                near = max(near, gap) if order > 2 else near + gap
                far = max(far, span) if order > 2 else far + span
            least = math.inf if order > 2 else 0.0
            most = -math.inf if order > 2 else 0.0
            for j in range(len(r)):
                p0 = abs(start[j] - p[j])
                p1 = abs(end[j] - p[j])
                r0 = abs(start[j] - r[j])
                r1 = abs(end[j] - r[j])
                if order == 2:
                    p0 = p0 * p0
                    p1 = p1 * p1
                    r0 = r0 * r0
                    r1 = r1 * r1
                rounding = 0.0 if p[j] == r[j] else 1e-13 * (far + r0 + r1)
                if order > 2:  # a distance is at least this axis's gap, and at least its minimum
                    most = max(most, max(p0 - max(r0, floor), p1 - max(r1, floor)) + rounding)
                    least = min(least, min(max(p0, near) - r0, max(p1, near) - r1) - rounding)
                else:
                    most += max(p0 - r0, p1 - r1) + rounding
                    least += min(p0 - r0, p1 - r1) - rounding
            if order == 2:
                near = math.sqrt(near)
                far = math.sqrt(far)
            ranges.near[b, i] = near * (1 - 1e-13)
            ranges.far[b, i] = far * (1 + 1e-13)
            ranges.least_excess[b, i] = least + i * 1e-290
            ranges.most_excess[b, i] = most + i * 1e-290
    return ranges
