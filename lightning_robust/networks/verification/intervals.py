"""Interval bound propagation (Gowal et al., 2018) through a user's own network."""

from collections import Counter

import torch
from torch import Tensor

from lightning_robust.networks.graph.graph import Graph, Net, trace
from lightning_robust.networks.graph.nodes import Interval, Move, Node, Weighted, ordered, root
from lightning_robust.threat import require_network_norm
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.region import Region

# The most values of differences between classes' weights that are held at once.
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


def interval_margins(graph: Graph, enclosure: Enclosure, y: Tensor, unit: float) -> Tensor:
    """Lower bounds on logit y minus each logit: (N, C), infinite at y."""
    shape = graph.tape.source.tensor.shape
    low, high, center, axes = enclosure.map(lambda part: part.reshape(shape))
    box = Interval.between(low, high).widened(2 * unit)
    point = None if center is None else Interval(center, torch.zeros_like(center))
    inputs, last = Interval(box.middle, box.spread, point, axes), graph.output

    dense_head = isinstance(last, Weighted) and last.kind == "dense"
    x = _propagate(graph.source, inputs, last.inputs[0] if dense_head else last, unit)
    if isinstance(last, Weighted) and dense_head:
        margins = _head_margins(last, x, y, unit)
    else:
        margins = x.low.gather(1, y[:, None]) - x.high
    own = y[:, None] == torch.arange(margins.shape[1], device=y.device)
    if unit:
        margins = margins.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    return margins.masked_fill(own, torch.inf)


def _propagate(source: Node, inputs: Interval, output: Node, unit: float) -> Interval:
    nodes = [node for node in ordered(output) if node is not source]
    readers = Counter(read for node in nodes for read in node.inputs)
    values = {source: inputs}
    for node in nodes:
        value = node.bound(*(values[read] for read in node.inputs), unit=unit)
        values[node] = value if isinstance(node, Move) else value.widened(4 * unit)
        for read in node.inputs:
            readers[read] -= 1
            if not readers[read]:
                del values[read]
    return values[output]


def _head_margins(head: Weighted, x: Interval, y: Tensor, unit: float) -> Tensor:
    """Bound the differences of the logits directly, which is tighter than bounding each."""
    weight, error = head.weight, (head.weight.shape[1] + 8) * unit

    def gaps(features: Tensor) -> Tensor:
        logits = head.function(features, weight, head.bias)
        return logits.gather(1, y[:, None]) - logits

    size = max(1, _HEAD_VALUES // weight.numel())
    spreads, reaches = [], []
    for start in range(0, len(y), size):
        part = slice(start, start + size)
        rows = (weight[y[part]][:, None] - weight).abs()
        spreads.append(torch.einsum("nch,nh->nc", rows, x.spread[part]))
        if x.center is not None and x.axes is not None:
            squares = torch.einsum("nch,nh->nc", rows.square(), x.axes[part].square())
            reaches.append(root(squares) + torch.einsum("nch,nh->nc", rows, x.center.spread[part]))
    margins = gaps(x.middle) - torch.cat(spreads)
    if x.center is not None:
        margins = margins.maximum(gaps(x.center.middle) - torch.cat(reaches) * (1 + error))
    if not unit:
        return margins
    bias = None if head.bias is None else head.bias.abs()
    sizes = head.function(x.middle.abs() + x.spread, weight.abs(), bias)
    return margins - error * (sizes.gather(1, y[:, None]) + sizes)
