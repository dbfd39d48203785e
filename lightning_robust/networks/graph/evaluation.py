"""A graph's outputs at single points, and how far the real network's rounding may move them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_robust.core.seeds import stream
from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.curves import Bent, Hinged, Staircase
from lightning_robust.networks.graph.graph import Graph
from lightning_robust.networks.graph.nodes import Interval, Node, propagate
from lightning_robust.threat.units import float64_device

_DISTURBED_RUNS = 8


def evaluate(graph: Graph, points: Tensor, quick: bool = False) -> Tensor:
    """(N, C): the outputs at float64 points, one for each example that the graph was recorded on.

    With `quick`, convolutions run in float32 if the real ones do, which is several times faster.
    """
    quick = quick and graph.coarsest != torch.float64

    def step(node: Node, operands: list[Tensor]) -> Tensor:
        if quick and isinstance(node, nodes.Weighted) and node.kind != "dense":
            bias = None if node.bias is None else node.bias.float()
            return node.function(operands[0].float(), node.weight.float(), bias).double()
        return node.at(*operands)

    return propagate(graph.source, _shaped(graph, points), graph.result, step)


def disturbed_outputs(graph: Graph, points: Tensor) -> Iterator[Tensor]:
    """The outputs of several runs, with noise the size of each operation's rounding added to it.

    A worst-case bound on rounding grows with every layer, and in a deep network it would excuse
    any fault. This noise grows as the real errors do (Monte Carlo arithmetic; Parker, 1997).
    """
    for run in range(_DISTURBED_RUNS):
        # Equal values round alike, as on a plain background, and then their errors add up.
        yield _disturbed(graph, points, stream("rounding", run), alike=run % 2 == 1)


def mixes_examples(graph: Graph) -> bool:
    """Whether any path leads from one example to another's outputs, whatever the values are.

    Every node passes a NaN on to all that it feeds, even through a weight of 0.
    """
    x = graph.tape.start.flatten(1)
    x = x.to(float64_device(x.device)).double()
    already = evaluate(graph, x).isnan()
    for row in range(len(x)):
        marked = torch.full_like(x, math.nan)
        marked[row] = x[row]
        if (evaluate(graph, marked)[row].isnan() & ~already[row]).any():
            return True
    return False


def _shaped(graph: Graph, points: Tensor) -> Tensor:
    return points.reshape(graph.tape.source.tensor.shape)


def _disturbed(graph: Graph, points: Tensor, generator: torch.Generator, alike: bool) -> Tensor:
    def step(node: Node, operands: list[Tensor]) -> Tensor:
        value = node.at(*operands)
        if _is_exact(node):
            return value
        size = _rounding(node, operands, value, graph.coarsest).nan_to_num(0, 0, 0)
        noise = torch.randn(() if alike else value.shape, generator=generator)
        return value + size * noise.to(value)

    return propagate(graph.source, _shaped(graph, points), graph.result, step)


def _is_exact(node: Node) -> bool:
    if isinstance(node, nodes.Activation):
        return isinstance(node.curve, Staircase)
    return isinstance(node, nodes.Move | nodes.Constant | nodes.Lookup)


def _rounding(node: Node, operands: list[Tensor], value: Tensor, dtype: torch.dtype) -> Tensor:
    """The size of the error of one operation, whose operands and result are held in `dtype`."""
    held = torch.finfo(dtype).eps
    summed = torch.finfo(torch.promote_types(dtype, torch.float32)).eps  # Sums use float32 or more.
    x = operands[0]
    error = held * (value.abs() + torch.finfo(dtype).tiny)
    if isinstance(node, nodes.Weighted):
        terms = node.weight.numel() / value.shape[-1 if node.kind == "dense" else 1]
        # Each term is rounded on its own, and so is each partial sum. Equal terms round alike.
        squares = node.function(x.square(), node.weight.square(), None).clamp(min=0)
        sums = _moved(node, operands, math.sqrt(terms) / 4) + terms / 16 * value.abs()
        return error + held * squares.sqrt() + summed * sums
    error = error + _moved(node, operands, held)
    if isinstance(node, nodes.Pool) and not node.maximum:
        # A window is summed term by term, and a resize rounds positions along each side.
        sides = tuple(range(-max(1, node.sides), 0))
        terms = x.numel() / max(1, value.numel())
        positions = max(x.shape[side] for side in sides) * x.abs().amax(sides, keepdim=True)
        return error + summed / 2 * (_moved(node, operands, terms) + positions)
    if isinstance(node, nodes.MatMul):
        return error + summed * math.sqrt(x.shape[-1]) / 4 * (x.abs() @ operands[1].abs())
    if isinstance(node, nodes.Softmax):
        return error + summed * math.sqrt(x.shape[-1]) * value
    if isinstance(node, nodes.Normalize | nodes.LogSoftmax | nodes.LogSumExp):
        return error + summed * math.sqrt(x.shape[-1]) * (1 + value.abs())
    if isinstance(node, nodes.Activation) and not isinstance(node.curve, Hinged | Bent):
        return error + summed  # Forms such as exp(z) − 1 lose their relative precision.
    return error


def _moved(node: Node, operands: list[Tensor], share: float) -> Tensor:
    """How far the node's result can move, if each operand does by this share of itself."""
    return node.bound(*(Interval(x, share * x.abs()) for x in operands), unit=0.0).spread
