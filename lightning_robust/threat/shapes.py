"""Spreading a user's means, deviations and bounds over the features of an example."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np


def is_per_example(values: Any, shape: Sequence[int]) -> TypeGuard[tuple[Any, ...]]:
    """Whether nested tuples have the axes of a whole batch of examples, and several examples."""
    depth = 0
    inner = values
    while isinstance(inner, tuple) and inner:
        depth += 1
        inner = inner[0]
    return depth == len(shape) + 1 and len(values) > 1


def per_example(values: Any, shape: Sequence[int], name: str) -> np.ndarray:
    """As `per_feature`, but (N, d) where the values have a row for each example."""
    if not is_per_example(values, shape):
        return per_feature(values, shape, name)
    given = np.array(values, dtype=np.float64)
    try:
        return np.broadcast_to(given, (len(given), *shape)).reshape(len(given), -1).copy()
    except ValueError:
        raise ValueError(
            f"{name}= holds values of shape {given.shape}, which do not fit examples of shape "
            f"{tuple(shape)}."
        ) from None


def per_feature(values: Any, shape: Sequence[int], name: str) -> np.ndarray:
    """(d,), float64: a number, a value per channel or an array that fits an example's shape.

    A flat list belongs to the first axis or the last, whichever has its length, or else holds
    every feature. Any other array is broadcast as torch would.
    """
    given, shape = np.array(values, dtype=np.float64), tuple(shape)
    count = math.prod(shape)
    if given.size == 1:
        return np.full(count, given.item())
    if given.shape == (count,):
        return given
    if given.ndim == 1 and len(shape) > 1 and len(given) == shape[0]:
        first = (len(given), *[1] * (len(shape) - 1))
        if len(given) == shape[-1] and (given != given[0]).any():
            raise ValueError(
                f"{name}= holds {len(given)} values, which fit both the first and the last axis "
                f"of an example of shape {shape}. Give them the shape {first} for the first, or "
                f"{first[::-1]} for the last."
            )
        given = given.reshape(first)
    try:
        return np.broadcast_to(given, (1, *shape)).flatten()
    except ValueError:
        raise ValueError(
            f"{name}= holds values of shape {given.shape}, which do not fit an example of shape "
            f"{shape}. Give one number, one per channel, or one per feature."
        ) from None
