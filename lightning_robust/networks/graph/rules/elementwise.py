"""Sums, products, quotients, powers, exponentials and logarithms."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.graph import curves, nodes
from lightning_robust.networks.graph.idioms import Value, is_fixed_number
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.precision import largest_of, smallest_of
from lightning_robust.networks.graph.rules.gates import self_gated
from lightning_robust.networks.graph.rules.normalization import normalized
from lightning_robust.networks.graph.rules.reductions import reduce
from lightning_robust.networks.graph.rules.softmax import softmax_by_hand
from lightning_robust.networks.graph.translation import (
    Site,
    require,
)

# In training, values are cut off at these sizes, where a sum of squared gradients stays finite.
_LARGEST_IN_TRAINING = 1e15
_NEAREST_POLE_IN_TRAINING = 1e6
_SMALLEST_IN_TRAINING = 1e-12
_DEEPEST_LOOK = 12


def add(site: Site, a: Any, b: Any, sign: float = 1, *, alpha: float = 1) -> Node:
    weight = sign * alpha
    if not isinstance(b, Value):
        require(weight in (1, -1), "alpha= needs two tensors that depend on the input")
        shift = weight * site.constant(b)
        node: Node = site.scaled(a.node, 1, shift)
        site.idioms.added(node, a, shift)
    elif not isinstance(a, Value):
        node = site.scaled(b.node, weight, a)
        if weight == 1:
            site.idioms.added(node, b, a)
    else:
        node = nodes.Add((a.node, b.node if weight == 1 else site.scaled(b.node, weight)))
        if weight == -1:
            site.idioms.subtracted(node, a, b)
    return node


def multiply(site: Site, a: Any, b: Any) -> Node:
    if not isinstance(a, Value):
        return multiply(site, b, a)
    if not isinstance(b, Value):
        node = site.scaled(a.node, b)
        site.idioms.multiplied(node, a, b)
        return node
    if site.idioms.same(a, b):
        return power(site, a, 2)
    return _idiom(site, a, b) or _idiom(site, b, a) or nodes.Multiply((a.node, b.node))


def _idiom(site: Site, a: Value, b: Value) -> Node | None:
    total = site.idioms.softmax(a, b)
    if total is not None:
        return softmax_by_hand(site, total)
    found = site.idioms.normalization(a, b)
    if found is None:
        return self_gated(site, a.node, b.node)
    length, factor = found
    node = normalized(site, length, by_hand=True)
    return node if factor is None else site.scaled(node, factor)


def divide(site: Site, x: Any, divisor: Any, *, rounding_mode: str | None = None) -> Node:
    require(rounding_mode is None, "it rounds")
    if not isinstance(divisor, Value):
        return multiply(site, x, 1 / site.constant(divisor))
    return multiply(site, x, Value(power(site, divisor, -1), divisor.sample))


def blend(site: Site, start: Any, end: Any, weight: Any) -> Node:
    return nodes.Blend(tuple(site.varying(part).node for part in (start, end, weight)))


def maximum(site: Site, a: Any, b: Any, sign: float = 1) -> Node:
    """max(a, b) = b + relu(a - b), and with a sign of -1 the minimum."""
    if not isinstance(a, Value):
        return maximum(site, b, a, sign)
    lead = add(site, a, b, -1)
    lead = nodes.Activation((lead if sign == 1 else site.scaled(lead, -1),), curves.RELU)
    return add(site, Value(lead if sign == 1 else site.scaled(lead, -1), a.sample), b)


def extreme(site: Site, x: Any, *args: Any, **kwargs: Any) -> Node | list[Node | None]:
    """`max` or `min`, which compare two tensors or reduce one."""
    other = args[0] if args else kwargs.get("other")
    if isinstance(other, Value | Tensor):
        require(len(site.call.results) == 1, "its dimension is a tensor")
        return maximum(site, x, other, 1 if site.call.name == "max" else -1)
    return reduce(site, x, *args, **kwargs)


def power(site: Site, x: Any, exponent: Any) -> Node:
    if isinstance(exponent, Value):
        require(not isinstance(x, Value), "its base and its exponent both depend on the input")
        base = site.constant(x)
        require(bool((base > 0).all()), "its base is not positive")
        return exp(site, Value(site.scaled(exponent.node, base.log()), site.result))
    if isinstance(exponent, Tensor):
        require(is_fixed_number(exponent, x), "its exponent is not one fixed number")
    exponent = float(exponent)
    require(math.isfinite(exponent), "its exponent is not finite")
    if exponent in (0, 1):
        return site.scaled(x.node, exponent, 1 - exponent)
    if exponent % 2 == 0 and isinstance(x.node, nodes.Activation) and x.node.curve is curves.ABS:
        x = Value(x.node.inputs[0], x.sample)
    node = _bent(site, x, _power_curve(site, exponent))
    site.idioms.raised(node, x, exponent)
    return node


def _power_curve(site: Site, exponent: float) -> curves.Bent:
    is_whole = exponent.is_integer()
    is_odd = is_whole and exponent % 2 == 1
    if exponent < 0:
        largest = _NEAREST_POLE_IN_TRAINING if site.training else _largest(site)
        gap = max(largest ** (1 / exponent), _smallest(site))
        domain = curves.Domain(gap=gap) if is_whole else curves.Domain(least=gap)
    else:
        most = _largest(site) ** (1 / exponent) if exponent > 1 else math.inf
        # A root's gradient is infinite at 0.
        domain = curves.Domain(-most if is_whole else _smallest(site) * site.training, most)
    kind = curves.OddPower if is_odd and exponent > 0 else curves.Power
    return kind(
        lambda z: z**exponent,
        exponent=exponent,
        turn=0.0 if is_whole and not is_odd and exponent > 0 else None,
        derivative=lambda z: exponent * z**exponent / z,
        convex=not 0 < exponent < 1,
        odd=is_odd,
        domain=domain,
        lowest=-math.inf if is_odd else 0.0,
    )


def exp(site: Site, x: Value) -> Node:
    domain = curves.Domain(most=math.log(_largest(site)))
    node = _bent(site, x, curves.Bent(torch.exp, derivative=torch.exp, domain=domain, lowest=0.0))
    site.idioms.mapped(node, x, "exp")
    return node


def log(site: Site, x: Value) -> Node:
    domain = curves.Domain(least=_smallest(site))
    curve = curves.Bent(torch.log, derivative=torch.reciprocal, convex=False, domain=domain)
    return _bent(site, x, curve)


def _bent(site: Site, x: Value, curve: curves.Bent) -> Node:
    require(site.dtype.is_floating_point, "it works on whole numbers, which can wrap around")
    # Rounding takes the bound on a sum of squares just below 0, where it would have no root.
    has_edge = curve.domain.least >= 0 or curve.domain.gap > 0
    known = (_floor_of(x.node, _DEEPEST_LOOK) if has_edge else -math.inf, math.inf)
    return nodes.Activation((x.node,), replace(curve, known=known, lenient=site.training))


def _largest(site: Site) -> float:
    return _LARGEST_IN_TRAINING if site.training else largest_of(site.dtype)


def _smallest(site: Site) -> float:
    return _SMALLEST_IN_TRAINING if site.training else smallest_of(site.dtype)


def _floor_of(node: Node, depth: int) -> float:
    """A number from 0 up that the node's values never fall below, or -inf if none is known."""
    if isinstance(node, nodes.Activation):
        return node.curve.lowest if node.curve.lowest >= 0 else -math.inf
    if isinstance(node, nodes.Softmax):
        return 0.0
    keeps_sign = isinstance(
        node, nodes.Move | nodes.Pool | nodes.Multiply | nodes.Add | nodes.Scale
    )
    if not (keeps_sign and depth):
        return -math.inf
    floors = [_floor_of(read, depth - 1) for read in node.inputs]
    if min(floors) < 0:
        return -math.inf
    if isinstance(node, nodes.Scale):
        shift = float(node.shift.detach().min())
        return shift if shift >= 0 and (node.scale >= 0).all() else -math.inf
    return max(floors) if isinstance(node, nodes.Add) else 0.0
