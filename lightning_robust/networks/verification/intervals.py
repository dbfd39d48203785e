"""Interval bound propagation (Gowal et al., 2018) through a user's own network."""

import math

import torch
from torch import Tensor

from lightning_robust.networks.graph.graph import Graph, Net, trace
from lightning_robust.networks.graph.nodes import Interval, Move, Node, Weighted, propagate, root
from lightning_robust.threat import require_network_norm
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.region import Region
from lightning_robust.threat.specification import Specification, as_specification

# The most values of the rows' weights on the last hidden layer that are held at once.
_HEAD_VALUES = 2**22


def interval_bounds(
    net: Net, region: Region, y: Tensor, part: Enclosure | None = None
) -> tuple[Tensor, Tensor]:
    """The clean logits, and differentiable lower bounds on the margins over the region or a part.

    This is for training: it runs in the network's own mode and precision, and does not allow for
    rounding. BatchNorm in training mode uses the clean batch's statistics, and dropout is skipped.
    """
    require_network_norm(region.threat)
    like = region.center  # Half precision would round the bounds by more than a margin is worth.
    graph = trace(net, like.to(region.dtype).view(-1, *region.shape), like, training=True)
    enclosure = (part or region.enclosure(like.dtype)).map(lambda values: values.to(like))
    with torch.autocast(like.device.type, enabled=False):
        return graph.logits, interval_margins(graph, enclosure, y, unit=0.0)


def interval_margins(
    graph: Graph, enclosure: Enclosure, specification: Specification | Tensor, unit: float
) -> Tensor:
    """(N, G): lower bounds on the margins. `unit` is the rounding to allow for, as in `nodes`."""
    specification = as_specification(specification)
    shape = graph.tape.source.tensor.shape
    outputs = graph.logits.shape[1]
    low, high, center, axes = enclosure.map(lambda part: part.reshape(shape))
    box = Interval.between(low, high).widened(2 * unit)
    spread = box.spread.where(low != high, 0)  # A fixed input may name a row of a table.
    point = None if center is None else Interval(center, torch.zeros_like(center))
    inputs = Interval(box.middle, spread, point, axes)

    def step(node: Node, operands: list[Interval]) -> Interval:
        value = node.bound(*operands, unit=unit)
        return value if isinstance(node, Move) else value.widened(4 * unit)

    last = graph.output if specification.classifies else graph.result
    if isinstance(last, Weighted) and last.kind == "dense":
        features = propagate(graph.source, inputs, last.inputs[0], step)
        products = _through_head(last, features, specification, unit)
    else:
        result = propagate(graph.source, inputs, last, step).widened((outputs + 4) * unit)
        products = specification.products(result.middle) - specification.magnitudes(result.spread)
    if unit:  # An overflow proves nothing.
        products = (products - graph.resolution).nan_to_num(-math.inf, -math.inf, -math.inf)
    return specification.margins_from(products, outputs)


def _through_head(head: Weighted, x: Interval, specification: Specification, unit: float) -> Tensor:
    """(N, R): bound the rows as functions of x, which is tighter than bounding each output."""
    outputs, width = head.weight.shape
    error = 2 * (width + outputs + 8) * unit
    size = max(1, _HEAD_VALUES // (specification.row_count(outputs) * width))
    in_box = []
    in_ball = []
    for start in range(0, len(specification), size):
        part = slice(start, start + size)
        weights = specification[part].composed(head.weight).abs()
        in_box.append(_weighted_sums(weights, x.spread[part]))
        if x.center is not None and x.axes is not None:
            squares = _weighted_sums(weights.square(), x.axes[part].square())
            in_ball.append(root(squares) + _weighted_sums(weights, x.center.spread[part]))
    lowest = specification.products(head.at(x.middle)) - torch.cat(in_box)
    if x.center is not None:
        at_center = specification.products(head.at(x.center.middle))
        lowest = lowest.maximum(at_center - torch.cat(in_ball) * (1 + error))
    if not unit:
        return lowest
    bias = None if head.bias is None else head.bias.abs()
    sizes = head.function(x.middle.abs() + x.spread, head.weight.abs(), bias)
    return lowest - error * specification.magnitudes(sizes)


def _weighted_sums(weights: Tensor, values: Tensor) -> Tensor:
    return torch.einsum("nrh,nh->nr", weights, values)
