"""Softmax, and the masks that attention adds before it."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.graph import curves, nodes
from lightning_robust.networks.graph.idioms import Dims, Total, Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.precision import largest_of, smallest_of
from lightning_robust.networks.graph.rules.reductions import along, dims_of
from lightning_robust.networks.graph.translation import (
    Site,
    require,
)

_MASKING = -1e3  # A shift below this hides a score.
_DEEPEST_LOOK = 12


def softmax(site: Site, x: Value, dim: int | None = None, dtype: Any = None, **others: Any) -> Node:
    if dim is None:
        dim = others.get("axis", 0 if x.sample.ndim in (0, 1, 3) else 1)
    dims = dims_of(x.sample, dim)
    if "log" in site.call.name:
        return along(dims, x, lambda rows: nodes.LogSoftmax((rows,)))
    return _softmax(site, x, dims)


def softmax_by_hand(site: Site, total: Total) -> Node:
    """Unless it takes the maximum off first, its exponentials can overflow, or all underflow."""
    scores = site.idioms.before_its_maximum_was_taken_off(total.of, total.dims)
    if scores is not None or site.training:
        return _softmax(site, scores or total.of, total.dims)
    count = math.prod(total.of.sample.shape[dim] for dim in total.dims)
    domain = curves.Domain(
        math.log(smallest_of(site.dtype)), math.log(largest_of(site.dtype) / count)
    )
    guard = curves.Bent(torch.clone, derivative=torch.ones_like, domain=domain)
    return _softmax(site, total.of, total.dims, guard)


def _softmax(site: Site, x: Value, dims: Dims, guard: curves.Curve | None = None) -> Node:
    scores, mask = _without_mask(site, x.node, _DEEPEST_LOOK)
    if guard is not None:
        scores = nodes.Activation((scores,), guard)
    if mask is not None:
        if guard is not None:
            require(bool((mask == 0).sum(dims).all()), "its mask hides a whole row")
        mask = mask.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
    return along(dims, Value(scores, x.sample), lambda rows: nodes.Softmax((rows,), mask))


def _without_mask(site: Site, node: Node, depth: int) -> tuple[Node, Tensor | None]:
    """A node and constants of its shape that sum to this node, where those hold all its masks.

    An infinite value has no interval, and the rounding of a huge one would drown its neighbours.
    """
    shapes = site.translation.shapes
    if not (depth and node in shapes and isinstance(node, nodes.Scale | nodes.Move | nodes.Add)):
        return node, None
    parts = [_without_mask(site, read, depth - 1) for read in node.inputs]
    inputs = tuple(part for part, _ in parts)
    masks = [mask for _, mask in parts if mask is not None]
    if isinstance(node, nodes.Scale):
        masks = [mask * node.scale for mask in masks]
        hides = node.shift < _MASKING
        if hides.any():
            plain = nodes.Scale(inputs, node.scale, node.shift.where(~hides, 0))
            return _with_masks(node, plain, [*masks, node.shift.where(hides, 0)], shapes[node])
    elif isinstance(node, nodes.Move) and masks:
        if len(inputs) > 1:
            return node, None
        masks = [node.function(masks[0])]
    return _with_masks(node, replace(node, inputs=inputs), masks, shapes[node])


def _with_masks(
    node: Node, plain: Node, masks: list[Tensor], shape: torch.Size
) -> tuple[Node, Tensor | None]:
    # A mask that was turned positive could cancel against another, and is left where it is.
    if not masks or not all((mask <= 0).all() for mask in masks):
        return node, None
    return plain, sum(masks[1:], masks[0]).expand(shape).contiguous()
