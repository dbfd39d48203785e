"""Threats whose `bounds` hold a box for each example. Whoever takes some examples takes theirs.

An end has a row for each example if it has as many axes as the inputs. `shape` is one example's.
"""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from lightning_robust.threat.model import Threat
from lightning_robust.threat.shapes import is_per_example

A = TypeVar("A")


def example_shape(x: Any) -> tuple[int, ...]:
    """The shape of one example, in any container."""
    return tuple(x.shape if hasattr(x, "shape") else np.shape(x))[1:]


def has_own_boxes(threat: Threat, shape: Sequence[int]) -> bool:
    return any(is_per_example(end, shape) for end in threat.bounds or ())


def require_a_box_each(threat: Threat, shape: Sequence[int], count: int) -> None:
    for end in threat.bounds or ():
        if is_per_example(end, shape) and len(end) != count:
            raise ValueError(
                f"there are {count} inputs, but bounds= holds boxes for {len(end)}. Give one for "
                "each example, in the data set's order, or one for all."
            )


def for_rows(threat: Threat, shape: Sequence[int], rows: Tensor | np.ndarray) -> Threat:
    """The threat for these examples alone, by their indices."""
    if threat.bounds is None or not has_own_boxes(threat, shape):
        return threat
    chosen = rows.tolist()
    bounds = []
    for end in threat.bounds:
        if is_per_example(end, shape):
            # A batch of no examples still needs a box that fits their shape.
            end = tuple(end[row] for row in chosen) or end[:1]
        bounds.append(end)
    return with_boxes(threat, tuple(bounds))


def with_boxes(threat: Threat, bounds: tuple[Any, ...] | None) -> Threat:
    """The threat with bounds that a threat has already read, or with some of their rows."""
    other = copy.copy(threat)
    # They were checked as a whole, and one example's box may well be a single point.
    object.__setattr__(other, "bounds", bounds)
    return other


def attack_for_rows(attack: A, shape: Sequence[int], rows: Tensor | np.ndarray) -> A:
    """The same for an attack, or anything else that holds a `threat`."""
    part: Any = copy.copy(attack)
    if not has_own_boxes(part.threat, shape):
        return attack
    part.threat = for_rows(part.threat, shape, rows)
    return part
