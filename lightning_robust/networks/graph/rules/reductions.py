"""Sums, means, extremes, variances and norms over some dimensions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.idioms import Dims, Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.translation import (
    Site,
    moved,
    require,
)


def dims_of(x: Tensor, dim: int | Sequence[int] | None) -> Dims:
    """In order, and counted from the first. None stands for all."""
    dims = (dim,) if isinstance(dim, int) else tuple(dim or range(x.ndim))
    return tuple(sorted(each % x.ndim for each in dims))


def as_rows(x: Node, dims: Dims) -> Node:
    """With these dimensions joined into the last one."""
    last = tuple(range(-len(dims), 0))
    return moved(x, lambda t: t.movedim(dims, last).flatten(last[0]))


def along(dims: Dims, x: Value, on_rows: Callable[[Node], Node]) -> Node:
    """An operation on rows that keeps their length, applied over these dimensions."""
    if dims == (x.sample.ndim - 1,):
        return on_rows(x.node)
    last = tuple(range(-len(dims), 0))
    sizes = [x.sample.shape[dim] for dim in dims]
    return moved(
        on_rows(as_rows(x.node, dims)), lambda t: t.unflatten(-1, sizes).movedim(last, dims)
    )


def reduce(
    site: Site,
    x: Value,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    axis: Any = None,
    keepdims: bool = False,
) -> Node | list[Node | None]:
    name = site.call.name.removeprefix("special_").removeprefix("a")
    require(not isinstance(dim, Value | Tensor), "its dimension is a tensor")
    require(site.result.is_floating_point(), "it changes the type")
    dims = dims_of(x.sample, axis if dim is None else dim)
    pooled = _pooled(site, as_rows(x.node, dims), name)
    shape = site.result.shape
    node = moved(pooled, lambda t: t.reshape(shape))
    site.idioms.reduced(node, x, dims, name)
    # `max` also returns where the maximum is, which has no node.
    return [node, None] if len(site.call.results) == 2 else node


def _pooled(site: Site, rows: Node, name: str) -> Node:
    if name == "logsumexp":
        return nodes.LogSumExp((rows,))
    if name == "min":
        return site.scaled(_pooled(site, site.scaled(rows, -1), "max"), -1)
    function = partial(torch.amax if name == "max" else getattr(torch, name), dim=-1, keepdim=True)
    return nodes.Pool((rows,), function, sides=0, maximum=name == "max")


def variance(
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    if isinstance(dim, bool):
        return variance(x, None, unbiased=dim)
    dims = dims_of(x, dim)
    freedom = math.prod(x.shape[dim] for dim in dims) - (
        unbiased if correction is None else correction
    )
    require(freedom > 0, "it has too few values")
    return (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim=keepdim) / freedom


def deviation(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return variance(x, *args, **kwargs).sqrt()


def with_mean(statistic: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def both(
        x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        mean = x.mean(dims_of(x, None if isinstance(dim, bool) else dim), keepdim=keepdim)
        return statistic(x, dim, unbiased, keepdim, **kwargs), mean

    return both


def norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    dims = dims_of(x, dim)
    if p in (2, "fro", None):
        return x.square().sum(dims, keepdim=keepdim).sqrt()
    require(p != "nuc" and p > 0, "its order is not a positive number")
    if p == math.inf:
        return x.abs().amax(dims, keepdim=keepdim)
    return (x.abs() ** p).sum(dims, keepdim=keepdim) ** (1 / p)


def vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Tensor:
    return norm(x, ord, dim, keepdim)


def linalg_norm(
    x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, **_: Any
) -> Tensor:
    require(ord in (None, "fro") or len(dims_of(x, dim)) == 1, "it is a norm of matrices")
    return norm(x, ord, dim, keepdim)
