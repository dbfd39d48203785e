"""Bisection, on many rows at once."""

from collections.abc import Callable

import numpy as np

from lightning_robust.core.deadline import Deadline


def bisect(
    holds: Callable[[np.ndarray, np.ndarray], np.ndarray],
    low: np.ndarray,
    high: np.ndarray,
    deadline: Deadline,
    *,
    steps: int = 64,
    tolerance: float | np.ndarray = 0.0,
    relative: float = 0.0,
    ceiling: Callable[[], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Narrow (n,) brackets, in which something holds at `low` and fails at `high`.

    Args:
        holds: From some places among the n, and a value for each, to where it holds there.
        steps: The most halvings.
        tolerance: A bracket is closed at this width, plus `relative` times its upper end.
        ceiling: Gives (n,) values at which it is by now known to fail, such as the distances of
            witnesses that `holds` came upon.

    >>> squares = np.array([2.0, 9.0])
    >>> low, high = bisect(lambda at, x: x * x <= squares[at], 0 * squares, squares, Deadline())
    >>> low.round(6).tolist()
    [1.414214, 3.0]
    """
    low = np.array(low, np.float64)
    high = np.array(high, np.float64)
    for _ in range(steps):
        if ceiling is not None:
            high = np.minimum(high, ceiling())
        middle = (low + high) / 2
        wide = high - low > tolerance + relative * np.abs(high)
        places = np.flatnonzero(wide & (low < middle) & (middle < high))
        if not len(places) or deadline.expired:
            break
        held = holds(places, middle[places])
        low[places[held]] = middle[places[held]]
        high[places[~held]] = middle[places[~held]]
    return low, high
