"""Layers that divide by a deviation or a length."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph import curves, nodes
from lightning_robust.networks.graph.idioms import Length, Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.precision import largest_of, smallest_of
from lightning_robust.networks.graph.rules.reductions import along, dims_of, norm
from lightning_robust.networks.graph.translation import (
    Site,
    moved,
    require,
    require_constant,
)

_EPS_IN_TRAINING = 1e-12


def batch_norm(
    site: Site,
    x: Value,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    require_constant(mean, variance, weight, bias)
    if training:
        require(
            site.training,
            "it normalises by the batch even in eval mode, so one example's answer depends on the "
            "others. Train it with track_running_stats=True, or use GroupNorm or LayerNorm",
        )
        sample = x.sample.to(site.like)
        others = [0, *range(2, sample.ndim)]
        mean = sample.mean(others, keepdim=True)
        variance = (sample - mean).square().mean(others)
        mean = mean.flatten()
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    shift = -mean * scale if bias is None else bias - mean * scale
    shape = (-1, *[1] * (x.sample.ndim - 2))
    if site.training:
        return site.scaled(x.node, scale.view(shape), shift.view(shape))
    # In two steps, since the one shift would hide a cancellation from the allowance for rounding.
    centered = site.scaled(x.node, 1, -mean.view(shape))
    return site.scaled(centered, scale.view(shape), None if bias is None else bias.view(shape))


def normalized(site: Site, length: Length, by_hand: bool = False) -> Node:
    """A tensor over its own length. Torch's layers take their squares in float32 or more."""
    count = math.prod(length.of.sample.shape[dim] for dim in length.dims)
    dtype = site.dtype if by_hand else torch.promote_types(site.dtype, torch.float32)
    is_guarded = max(math.sqrt(length.eps), length.floor, length.outer) >= smallest_of(site.dtype)
    least = 0.0 if is_guarded else smallest_of(dtype) / min(1, length.weight)
    domain = curves.Domain(least, largest_of(dtype) / max(count, length.weight))
    if site.training and not length.eps:  # A root's gradient is infinite at 0.
        length = replace(length, eps=_EPS_IN_TRAINING)
    factor = replace(_inverse(length), domain=domain, lenient=site.training)
    return along(length.dims, length.of, lambda rows: nodes.Normalize((rows,), factor))


def _inverse(length: Length) -> curves.Bent:
    """1 / length, from the mean square."""

    def root(squares: Tensor) -> Tensor:
        return (length.weight * squares + length.eps).sqrt()

    def function(squares: Tensor) -> Tensor:
        if not (length.floor or length.outer):
            return (length.weight * squares + length.eps).rsqrt()
        return 1 / (root(squares).clamp(min=length.floor) + length.outer)

    def derivative(squares: Tensor) -> Tensor:
        return -length.weight / 2 * function(squares).square() / root(squares)

    kink = 2 * length.floor**2 / length.weight if length.floor else -math.inf
    return curves.Bent(function, derivative=derivative, known=(0.0, math.inf), kink=kink)


def _standardized(site: Site, x: Value, leading: tuple[int, ...], eps: float) -> Node:
    require(eps > 0, "its eps is not positive")
    shape = x.sample.shape
    rows = moved(x.node, lambda t: t.reshape(*leading, -1))
    mean = nodes.Pool((rows,), partial(torch.mean, dim=-1, keepdim=True), 0)
    centered = Value(nodes.Add((rows, site.scaled(mean, -1))), x.sample.reshape(*leading, -1))
    node = normalized(site, Length(centered, (len(leading),), weight=1, eps=eps))
    return moved(node, lambda t: t.reshape(shape))


def layer_norm(
    site: Site, x: Value, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    return site.scaled(_standardized(site, x, x.sample.shape[: -len(shape)], eps), weight, bias)


def group_norm(
    site: Site, x: Value, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    require_constant(weight, bias)
    shape = (-1, *[1] * (x.sample.ndim - 2))
    affine = (None if part is None else part.view(shape) for part in (weight, bias))
    return site.scaled(_standardized(site, x, (len(x.sample), groups), eps), *affine)


def instance_norm(
    site: Site,
    x: Value,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    if use_input_stats:
        return group_norm(site, x, x.sample.shape[1], weight, bias, eps)
    return batch_norm(site, x, running_mean, running_var, weight, bias, eps=eps)


def rms_norm(
    site: Site, x: Value, shape: Any, weight: Any = None, eps: float | None = None
) -> Node:
    if eps is None:
        eps = _default_eps(x.sample)
    require(eps >= 0, "its eps is negative")
    dims = dims_of(x.sample, range(-len(shape), 0))
    return site.scaled(normalized(site, Length(x, dims, weight=1, eps=eps)), weight)


def _default_eps(x: Tensor) -> float:
    """In half precision, versions of torch take that type's spacing or float32's."""
    if x.dtype in (torch.float32, torch.float64):
        return torch.finfo(x.dtype).eps
    small = torch.full((1, 1), 2.0**-12, dtype=x.dtype, device=x.device)
    is_tiny = functional.rms_norm(small, [1]) > 0.1
    return torch.finfo(torch.float32 if is_tiny else x.dtype).eps


def normalize(
    x: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    return x / norm(x, p, dim, keepdim=True).clamp_min(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = torch.broadcast_shapes(x1.shape, x2.shape)
    first, second = (normalize(x.expand(shape), 2, dim, eps) for x in (x1, x2))
    return (first * second).sum(dim)
