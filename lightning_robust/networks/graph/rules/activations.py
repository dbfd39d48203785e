"""Activation functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph import curves, nodes
from lightning_robust.networks.graph.idioms import Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.translation import (
    Site,
    require,
    require_constant,
)

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def of_curve(curve: Callable[..., curves.Curve]) -> Callable[..., Node]:
    def rule(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
        require_constant(args, kwargs)
        return nodes.Activation((x.node,), curve(*args, **kwargs))

    return rule


def clamp_curve(min: Any = None, max: Any = None) -> curves.Curve:
    ends = [None if end is None else float(end) for end in (min, max) if _is_number(end)]
    require(len(ends) == 2, "its limits are not numbers")
    low, high = (None if end is None or math.isinf(end) else end for end in ends)
    require(low is None or high is None or low <= high, "its limits are in the wrong order")
    require(ends[0] != math.inf and ends[1] != -math.inf, "its limits leave no finite value")
    return curves.clamped(-torch.finfo().max if low is None and high is None else low, high)


def _is_number(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.ndim == 0


def elu_curve(alpha: float = 1.0) -> curves.Curve:
    require(alpha >= 0, "its slope is negative")
    return curves.elu(alpha)


def gelu_curve(approximate: str = "none") -> curves.Curve:
    return curves.SMOOTH["gelu" if approximate == "none" else "gelu_tanh"]


def prelu(site: Site, x: Value, weight: Any) -> Node:
    require_constant(weight)
    slope = weight.reshape(-1, *[1] * (x.sample.ndim - 2))
    return nodes.Activation((x.node,), curves.leaky(slope))


def softplus(site: Site, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Node:
    require(threshold == 20, "its threshold is not the default")
    node = nodes.Activation((site.scaled(x.node, beta),), curves.SMOOTH["softplus"])
    return site.scaled(node, 1 / beta)


def hardsigmoid(site: Site, x: Value) -> Node:
    return site.scaled(nodes.Activation((x.node,), curves.clamped(-3.0, 3.0)), 1 / 6, 0.5)


def clamp(site: Site, x: Value, min: Any = None, max: Any = None) -> Node:
    require_constant(min, max)
    curve = clamp_curve(min, max)
    node = nodes.Activation((x.node,), curve)
    if max is None:
        site.idioms.floored(node, x, curve.lowest)
    return node


def selu(site: Site, x: Value) -> Node:
    return site.scaled(nodes.Activation((x.node,), curves.elu(_SELU_ALPHA)), _SELU_SCALE)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    require(alpha > 0, "its slope is negative")
    return alpha * functional.elu(x / alpha)


def glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()
