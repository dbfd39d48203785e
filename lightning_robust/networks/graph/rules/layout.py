"""Casts, rearrangements, masks with constant conditions, and look-ups in tables."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.idioms import Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.rules.steps import whole
from lightning_robust.networks.graph.tracing import leaves
from lightning_robust.networks.graph.translation import Site, moved, require, require_constant


def cast(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    """Exact arithmetic knows neither devices nor precisions."""
    if site.result.is_floating_point():
        return x.node
    require(site.result.dtype in (torch.int32, torch.int64), "it changes the type")
    return whole(site, x, torch.trunc)


def reshape(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    require(site.result.dtype == x.sample.dtype, "it changes the type")
    shape = site.result.shape
    if shape == x.sample.shape:
        return x.node
    keeps_rows = shape[-1:] == x.sample.shape[-1:]
    node = nodes.Move((x.node,), lambda t: t.reshape(shape), repeats=False, keeps_rows=keeps_rows)
    site.idioms.reshaped(node, x, shape)
    return node


def permute(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    return moved(x.node, site.on_first(*args, **kwargs))


def copy(site: Site, x: Value | Tensor, *args: Any, **kwargs: Any) -> Node:
    name = site.call.name
    if isinstance(x, Value):
        only_adds_dimensions = all(part is None or part is ... for part in leaves(args))
        if name == "getitem" and only_adds_dimensions and site.result.numel():
            return reshape(site, x)
        return nodes.Move((x.node,), site.on_first(*args, **kwargs))
    by_rows = name == "getitem" or (name == "index_select" and args[0] == 0)
    require(by_rows and isinstance(args[-1], Value), "only a row's index may depend on the input")
    return _rows_of(site, x, args[-1])


def embedding(
    site: Site,
    index: Value,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    **_: Any,
) -> Node:
    require_constant(weight)
    require(max_norm is None, "max_norm rewrites its table as it runs")
    if padding_idx is not None:  # That row is never trained.
        is_padding = torch.arange(len(weight), device=weight.device) == padding_idx % len(weight)
        weight = weight.detach().where(is_padding[:, None], weight)
    return _rows_of(site, weight, index)


def one_hot(site: Site, index: Value, num_classes: int = -1) -> Node:
    require(num_classes > 0, "its width depends on the input. Pass num_classes")
    return _rows_of(site, torch.eye(num_classes), index)


def _rows_of(site: Site, table: Tensor, index: Value) -> Node:
    rows = nodes.Lookup((index.node,), table.to(site.like).reshape(len(table), -1))
    shape = site.result.shape
    return moved(rows, lambda t: t.reshape(shape))


def expand(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    shape = site.result.shape
    node = nodes.Move((x.node,), lambda t: t.expand(shape))
    site.idioms.repeated(node, x)
    return node


def split(site: Site, x: Value, *args: Any, **kwargs: Any) -> list[Node]:
    parts = site.on_first(*args, **kwargs)
    picks = (partial(lambda i, t: parts(t)[i], i) for i in range(len(site.call.results)))
    return [moved(x.node, pick) for pick in picks]


def concatenate(site: Site, tensors: Any, *args: Any, **kwargs: Any) -> Node:
    parts = (
        t.node if isinstance(t, Value) else nodes.Constant((), t.to(site.like)) for t in tensors
    )
    function = site.call.function
    return nodes.Move(tuple(parts), lambda *values: function(values, *args, **kwargs))


def pad(site: Site, x: Value, pad: Any, mode: str = "constant", value: float | None = None) -> Node:
    node = nodes.Move((x.node,), site.on_first(pad, mode), repeats=mode != "constant")
    if not value:
        return node
    return site.scaled(
        node, 1, functional.pad(site.like.new_zeros(x.sample.shape), pad, mode, value)
    )


def dropout(
    site: Site, x: Value, p: float = 0.5, training: bool = True, train: bool = True
) -> Node:
    require(site.training or not (training and train and p > 0), "it stays random in eval mode")
    return x.node


def where(site: Site, condition: Any, a: Any, b: Any) -> Node:
    require(not isinstance(condition, Value), "its condition depends on the input")
    if not isinstance(a, Value):
        return where(site, ~condition.bool(), b, a)
    condition = condition.bool()
    shape = site.result.shape
    kept = nodes.Move((a.node,), lambda t: t.expand(shape).where(condition, 0))
    site.translation.shapes[kept] = shape
    if not isinstance(b, Value):
        return site.scaled(kept, 1, site.constant(b).where(~condition, 0))
    return nodes.Add((kept, nodes.Move((b.node,), lambda t: t.expand(shape).where(~condition, 0))))


def masked_fill(site: Site, x: Any, mask: Any, value: Any) -> Node:
    return where(site, mask, value, x)
