"""The change of a table's rows that raises a linear function most."""

import numpy as np

from lightning_robust.threat.table import TableRegion


def steepest(region: TableRegion, slopes: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """(..., N, d): the allowed change of the numbers with the greatest sum of slope × change.

    It is exact up to rounding, so `region.project` must make the changed rows valid.
    """
    low, high = region.box(radius)
    room = np.where(
        slopes > 0, np.nan_to_num(high - region.values), np.nan_to_num(region.values - low)
    )
    size = np.abs(slopes) * (room > 0)
    if region.threat.norm == "l1":
        room = _fill_in_order(size, room, radius[:, None])
    elif region.threat.norm == "l2":
        room = _fill_in_proportion(size, room, radius[:, None])
    return np.sign(slopes) * room


def _fill_in_order(size: np.ndarray, room: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Spend the radius on the steepest column, then on the next."""
    order = np.argsort(-size, axis=-1)
    ordered = np.take_along_axis(room, order, -1)
    change = np.empty_like(room)
    np.put_along_axis(change, order, (radius - _sums_before(ordered)).clip(0, ordered), -1)
    return change


def _fill_in_proportion(size: np.ndarray, room: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """min(t × size, room), for the t at which its length is the radius."""
    size = size / size.max(axis=-1, keepdims=True).clip(min=1e-300)
    room = room * (size > 1e-100)
    order = np.argsort(room / size.clip(min=1e-100), axis=-1)
    slopes, ends = (np.take_along_axis(part, order, -1) ** 2 for part in (size, room))
    free = slopes[..., ::-1].cumsum(axis=-1)[..., ::-1].clip(min=1e-200)
    # Taking the first k columns to be full overstates the length for every k but the right one.
    square = ((radius**2 - _sums_before(ends)) / free).max(axis=-1, keepdims=True)
    return np.minimum(np.sqrt(square) * size, room)


def _sums_before(values: np.ndarray) -> np.ndarray:
    sums = np.zeros_like(values)
    np.cumsum(values[..., :-1], axis=-1, out=sums[..., 1:])
    return sums
