"""Rounding to whole numbers, where the least error of the real network can cross a step."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lightning_robust.networks.graph import curves, nodes
from lightning_robust.networks.graph.idioms import Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.precision import spacing
from lightning_robust.networks.graph.translation import Site


def rounding(site: Site, x: Value) -> Node:
    return whole(site, x, getattr(torch, site.call.name))


def whole(site: Site, x: Value, function: Callable[[Tensor], Tensor]) -> Node:
    if _is_staircase(x.node) or not x.sample.is_floating_point():
        return x.node
    translation = site.translation
    is_input = site.call.args[0] in translation.inputs
    dtype = translation.input_dtype if is_input else translation.coarsest
    argument = x.node if site.training else _as_computed(site, x.node)
    return nodes.Activation((argument,), curves.Staircase(function, dtype=dtype, is_input=is_input))


def _as_computed(site: Site, result: Node) -> Node:
    """The same value, with room for rounding in each term of each sum on the way to it.

    Terms can cancel, as in 0.7x − 699, and leave an error that is large beside the result.
    """
    dtype = site.translation.coarsest
    share = curves.STEP_UNITS * spacing(dtype)
    copies = site.translation.as_computed[dtype]
    for node in nodes.ordered(result):
        if node in copies:
            continue
        inputs = tuple(copies[read] for read in node.inputs)
        if _is_sum(node):
            inputs = tuple(nodes.Add((term, nodes.Error((term,), share))) for term in inputs)
        is_exact = _is_staircase(node) or isinstance(node, nodes.Lookup) or inputs == node.inputs
        copies[node] = node if is_exact else replace(node, inputs=inputs)
    return copies[result]


def _is_staircase(node: Node) -> bool:
    return isinstance(node, nodes.Activation) and isinstance(node.curve, curves.Staircase)


def _is_sum(node: Node) -> bool:
    if isinstance(node, nodes.Scale):
        return bool(node.shift.any())
    if isinstance(node, nodes.Pool):
        return not node.maximum
    if isinstance(node, nodes.MatMul):
        return not node.averages  # Those weights must go on summing to 1.
    return isinstance(node, nodes.Add | nodes.Weighted | nodes.Blend)
