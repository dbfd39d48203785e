"""One pass over the training set of a Euclidean Gaussian or exponential kernel.

Lengths are in bandwidths. With a_i the offset of point i from an origin, δ a step and ρ = ‖δ‖², a
Gaussian log-weight is level_i + rate_i (δ·a_i − ρ/2), with rate 1. An exponential one lies between
two functions of that form. So the own class's log-score is above a tangent, and each rival weight
below a chord, both linear in (δ, ρ). docs/proofs.md has the derivation.
"""

import math
from typing import NamedTuple

import numpy as np

from lightning_robust.core.jit import jit

compiled = jit(error_model="numpy")

NEGLIGIBLE = 21.0  # the points left out weigh, together, below exp(-21) of the own class
SLACK = 1e-8  # of a log-score, for those points and for what the model counts as a tie
ROUNDING = 1e-10  # relative, of the largest log-weight: ours and the model's own


class Kernel(NamedTuple):
    """The training set by class: class c is `points[order[starts[c]:starts[c + 1]]]`."""

    points: np.ndarray
    order: np.ndarray
    starts: np.ndarray
    bandwidth: float
    gaussian: bool


class Patches(NamedTuple):
    """B sets of steps from `origins`: a box that holds 0, cut by a ball if its radius is finite."""

    origins: np.ndarray
    low: np.ndarray
    high: np.ndarray
    radii: np.ndarray
    dual_order: float  # 1, 2 or infinity: of the norm that gives a slope's gain in the ball
    reach: np.ndarray  # (B,): the longest Euclidean step
    anchors: np.ndarray  # the steps at which the tangents touch


@compiled
def leads(kernel: Kernel, at: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each point, the best rival's log-score minus that of class y, and its gradient."""
    points, order, starts, h, gaussian = kernel
    lead = np.empty(len(at))
    slopes = np.zeros(at.shape)
    logs = np.empty(len(order))
    for b in range(len(at)):
        _squares(kernel, at[b], logs)
        for i in range(len(logs)):
            logs[i] = -logs[i] / 2 if gaussian else -math.sqrt(logs[i])
        own = 0.0
        best = -math.inf
        rival = y[b]
        for c in range(len(starts) - 1):
            score = _log_sum(logs[starts[c] : starts[c + 1]])
            if c == y[b]:
                own = score
            elif score > best:
                best = score
                rival = c
        lead[b] = best - own
        for c, score, sign in ((rival, best, 1.0), (y[b], own, -1.0)):
            for i in range(starts[c], starts[c + 1]):
                if logs[i] > score - 12:
                    pull = sign * math.exp(logs[i] - score) / h
                    pull /= 1.0 if gaussian else max(-logs[i], 1e-100)
                    for j in range(at.shape[1]):
                        slopes[b, j] += pull * ((points[order[i], j] - at[b, j]) / h)
    return lead, slopes


@compiled
def margins(
    kernel: Kernel, patches: Patches, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On each patch, a lower bound on the log-score of class y minus any other.

    Negligible points are left out, so a large bound is not precise, but a positive one is a proof.
    Also gives the direction (B, d) in which the bound is worst, and the side that is best to halve.
    """
    count, d = patches.origins.shape
    bounds = np.full(count, math.inf)
    slopes = np.zeros((count, d))
    sides = np.zeros(count, np.int64)
    squares = np.empty(len(kernel.order))
    starts = kernel.starts
    h = kernel.bandwidth
    for b in range(count):
        patch = _Patch(
            patches.origins[b], patches.low[b] / h, patches.high[b] / h, patches.radii[b] / h,
            patches.dual_order, patches.reach[b] / h,
        )  # fmt: skip
        _squares(kernel, patch.origin, squares)
        own = _tangent(kernel, patch, patches.anchors[b] / h, squares, y[b])
        for rival in range(len(starts) - 1):
            if rival != y[b]:
                slope = np.zeros(d)
                blur = np.zeros(d)
                bound = _against(kernel, patch, own, squares, rival, slope, blur)
                if not bound >= bounds[b]:
                    bounds[b] = -math.inf if math.isnan(bound) else bound
                    sides[b] = _argmax(blur)
                    for j in range(d):
                        slopes[b, j] = slope[j]
    return bounds, slopes, sides


class _Patch(NamedTuple):
    origin: np.ndarray
    low: np.ndarray
    high: np.ndarray
    radius: float
    dual_order: float
    reach: float


class _Tangent(NamedTuple):
    """The own class's log-score is at least level + slope·δ − rate ρ/2."""

    level: float
    slope: np.ndarray
    rate: float
    size: float  # of the largest number in it


@compiled
def _tangent(
    kernel: Kernel, patch: _Patch, anchor: np.ndarray, squares: np.ndarray, y: int
) -> _Tangent:
    """By Jensen's inequality. Leaving distant points out only lowers the score."""
    points, order, starts, h, gaussian = kernel
    first = starts[y]
    count = starts[y + 1] - starts[y]
    d = len(anchor)
    logs = np.full(count, -math.inf)
    rates = np.ones(count)
    nearest = math.inf
    for i in range(count):
        nearest = min(nearest, squares[first + i])
    horizon = _horizon(kernel, _log_weight(kernel, math.sqrt(nearest) + patch.reach) - 12, patch)
    for i in range(count):
        if squares[first + i] <= horizon:
            square = 0.0
            for j in range(d):
                square += ((points[order[first + i], j] - patch.origin[j]) / h - anchor[j]) ** 2
            # A distance is at most (its square + m²) / 2m, for any m.
            m = max(math.sqrt(square), patch.reach / 2, 1e-100)
            logs[i] = -square / 2 if gaussian else -(square / m + m) / 2
            rates[i] = 1.0 if gaussian else 1 / m
    level = _log_sum(logs)
    slope = np.zeros(d)
    rate = 0.0
    for i in range(count):
        if logs[i] > -math.inf:
            pull = math.exp(logs[i] - level) * rates[i]
            rate += pull
            for j in range(d):
                slope[j] += pull * ((points[order[first + i], j] - patch.origin[j]) / h)
    for j in range(d):
        level += anchor[j] * (rate * anchor[j] / 2 - slope[j])
    return _Tangent(level, slope, rate, -_log_weight(kernel, math.sqrt(horizon) + patch.reach))


@compiled
def _against(
    kernel: Kernel,
    patch: _Patch,
    own: _Tangent,
    squares: np.ndarray,
    rival: int,
    slope: np.ndarray,
    blur: np.ndarray,
) -> float:
    """A lower bound on the own class's lead over one rival. Fills its `slope` and `blur`."""
    points, order, starts, h, gaussian = kernel
    d = len(slope)
    most = patch.reach**2
    least = own.level + _range(patch, own.slope)[0] - own.rate * most / 2
    horizon = _horizon(kernel, least - NEGLIGIBLE - math.log(len(order)), patch)
    # The chords add up to exp(top) × (total + slope·δ + curve ρ).
    top = -NEGLIGIBLE
    total = 0.0
    curve = 0.0
    tilt = np.empty(d)
    for i in range(starts[rival], starts[rival + 1]):
        if squares[i] > horizon:
            continue
        for j in range(d):
            tilt[j] = (points[order[i], j] - patch.origin[j]) / h
        level = -squares[i] / 2
        rate = 1.0
        if not gaussian:  # a distance is above the chord of the square root
            near, far = _distances(patch, tilt, math.sqrt(squares[i]))
            level = -(squares[i] + near * far) / (near + far)
            rate = 2 / (near + far)
        for j in range(d):
            tilt[j] = rate * tilt[j] - own.slope[j]
        bend = (own.rate - rate) / 2
        down, up = _range(patch, tilt)
        down = down + min(bend * most, 0.0)
        up = up + max(bend * most, 0.0)
        highest = level - own.level + up
        if highest > top:
            shrink = math.exp(top - highest)
            top = highest
            total = total * shrink
            curve = curve * shrink
            for j in range(d):
                slope[j] = slope[j] * shrink
                blur[j] = blur[j] * shrink
        width = max(up - down, 1e-300)
        weight = math.exp(highest - top)
        rise = -math.expm1(-width) / width * weight
        total += weight - rise * up
        curve += rise * bend
        for j in range(d):
            slope[j] += rise * tilt[j]
            blur[j] += rise * width * abs(tilt[j])
    for j in range(d):
        blur[j] *= patch.high[j] - patch.low[j]
    worst = total + _range(patch, slope)[1] + max(curve * most, 0.0)
    size = max(own.size, -_log_weight(kernel, math.sqrt(horizon) + patch.reach))
    if math.isnan(worst):
        return -math.inf
    return -top - math.log(max(worst, 1.0)) - SLACK - ROUNDING * size


@compiled
def _range(patch: _Patch, slope: np.ndarray) -> tuple[float, float]:
    """The least and the most that slope·δ can be."""
    down = up = 0.0
    for j in range(len(slope)):
        first = slope[j] * patch.low[j]
        second = slope[j] * patch.high[j]
        down = down + min(first, second)
        up = up + max(first, second)
    if patch.radius == math.inf:
        return down, up
    gain = 0.0
    for value in slope:
        gain = gain + value * value if patch.dual_order == 2 else max(gain, abs(value))
    gain = patch.radius * (math.sqrt(gain) if patch.dual_order == 2 else gain)
    return max(down, -gain), min(up, gain)


@compiled
def _distances(patch: _Patch, offset: np.ndarray, length: float) -> tuple[float, float]:
    """The least and the most that a point's distance can be."""
    near = far = 0.0
    for j in range(len(offset)):
        below = patch.low[j] - offset[j]
        above = offset[j] - patch.high[j]
        near += max(below, above, 0.0) ** 2
        far += min(below, above) ** 2
    near = max(math.sqrt(near), length - patch.reach)
    return near, max(min(math.sqrt(far), length + patch.reach), 1e-100)


@compiled
def _squares(kernel: Kernel, origin: np.ndarray, squares: np.ndarray) -> None:
    points, order, _, h, _ = kernel
    for i in range(len(order)):
        total = 0.0
        for j in range(len(origin)):
            total += (points[order[i], j] - origin[j]) ** 2
        squares[i] = total / h / h


@compiled
def _log_weight(kernel: Kernel, distance: float) -> float:
    return -distance * distance / 2 if kernel.gaussian else -distance


@compiled
def _horizon(kernel: Kernel, log_weight: float, patch: _Patch) -> float:
    """The squared distance from the origin beyond which no point reaches this log-weight."""
    fall = max(-log_weight, 0.0)
    return ((math.sqrt(2 * fall) if kernel.gaussian else fall) + patch.reach) ** 2


@compiled
def _log_sum(logs: np.ndarray) -> float:
    top = -math.inf
    total = 0.0
    for value in logs:
        top = max(top, value)
    for value in logs:
        if value > top - 40:
            total += math.exp(value - top)
    return top + math.log(total)


@compiled
def _argmax(values: np.ndarray) -> int:
    best = 0
    for j in range(len(values)):
        best = j if values[j] > values[best] else best
    return best
