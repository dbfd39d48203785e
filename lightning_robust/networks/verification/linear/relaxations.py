"""For each kind of layer, lines that enclose its outputs while its inputs lie in a box."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from lightning_robust.networks.graph.curves import Smooth
from lightning_robust.networks.graph.nodes import Activation, Interval, Node, Normalize
from lightning_robust.networks.graph.precision import EPS

_SMOOTH_BLOCK = 2**14


class Lines(NamedTuple):
    """lower_slope * z + lower_intercept ≤ output ≤ upper_slope * z + upper_intercept.

    The output also lies in [least, most]. Each part is a number or has one value for each neuron.
    """

    lower_slope: np.ndarray | float
    lower_intercept: np.ndarray | float
    upper_slope: np.ndarray | float
    upper_intercept: np.ndarray | float
    least: np.ndarray
    most: np.ndarray


Relaxation = Callable[[np.ndarray, np.ndarray], Lines]


def identity(low: np.ndarray, high: np.ndarray) -> Lines:
    return Lines(1.0, 0.0, 1.0, 0.0, low, high)


def relu(low: np.ndarray, high: np.ndarray) -> Lines:
    """The chord above, and below whichever of 0 and z leaves less room (Zhang et al., 2018)."""
    below, above = np.minimum(low, 0), np.maximum(high, 0)
    slope = above / np.maximum(above - below, np.finfo(float).tiny)
    return Lines((above > -below) * 1.0, 0.0, slope, -slope * below, np.maximum(low, 0), above)


def smooth(curve: Smooth) -> Relaxation:
    def relax(low: np.ndarray, high: np.ndarray) -> Lines:
        ends = (torch.from_numpy(end).split(_SMOOTH_BLOCK) for end in (low, high))
        blocks = [
            (*curve.lines(a, b, EPS), *curve.range(a, b, EPS)) for a, b in zip(*ends, strict=True)
        ]
        return Lines(*(torch.cat(part).numpy() for part in zip(*blocks, strict=True)))

    return relax


def boxed(node: Node, shape: torch.Size) -> Relaxation:
    """Flat lines from the node's interval rule. The rows hold its inputs, one after another."""

    def relax(low: np.ndarray, high: np.ndarray) -> Lines:
        ends = (torch.from_numpy(end).view(-1, *shape) for end in (low, high))
        inputs = [Interval.between(*pair).widened(2 * EPS) for pair in zip(*ends, strict=True)]
        box = node.bound(*inputs, unit=EPS).widened(4 * EPS)
        least, most = (np.resize(end.numpy(), len(low)) for end in (box.low, box.high))
        if not isinstance(node, Normalize):
            return Lines(0.0, least, 0.0, most, least, most)
        # Each output is its input times one factor, which a small region barely changes.
        factor, size = node.factor(inputs[0], EPS), np.maximum(-low, high)
        slope, doubt = (
            part.expand(shape).flatten().numpy() for part in (factor.middle, factor.spread)
        )
        return Lines(slope, -doubt * size, slope, doubt * size, least, most)

    return relax


def relaxation_of(node: Node, shape: torch.Size) -> Relaxation:
    if isinstance(node, Activation) and isinstance(node.curve, Smooth):
        return smooth(node.curve)
    return boxed(node, shape)
