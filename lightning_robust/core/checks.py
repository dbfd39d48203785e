"""Checks of plain arguments."""

import math
from numbers import Integral


def check_count(name: str, value: int, least: int = 1) -> int:
    """A whole number of at least `least`, as a plain int."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_seconds(seconds: float | None) -> float | None:
    """A `time_budget`: None, or a finite number of seconds."""
    if seconds is not None and not 0 <= seconds < math.inf:
        raise ValueError(f"time_budget must be a finite number of seconds, not {seconds}.")
    return seconds
