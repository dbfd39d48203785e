"""GELU and SiLU, where they are written out as a tensor times a gate of itself.

As a product, the two factors would be bounded as if they had nothing to do with each other.
"""

import math
from dataclasses import replace

from numpy.polynomial import Polynomial
from torch import Tensor

from lightning_robust.networks.graph import curves, nodes
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.translation import Site

_DEEPEST_LOOK = 8
_MOST_SCALES = 2  # The rounding of their product must stay within a `Scale`'s allowance.
_TANH_GELU = (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi))
# Programs round those constants. Within this share, the curve's least value is less than `_DRIFT`
# below its value at the usual turning point.
_ROUNDED = 1e-6
_DRIFT = 1e-10


def self_gated(site: Site, a: Node, b: Node) -> Node | None:
    """a * b as one activation, if a is a multiple of some x and b is such a gate of x."""
    x, gain, _ = _unscaled(a, through_shifts=False)
    gate, height, level = _unscaled(b, through_shifts=True)
    if not isinstance(gate, nodes.Activation):
        return None
    inner = _polynomial(gate.inputs[0], x, _DEEPEST_LOOK)
    if inner is None:
        return None
    terms = tuple(map(float, inner.trim().coef))
    is_multiple = len(terms) == 2 and terms[0] == 0
    if gate.curve is curves.SMOOTH["sigmoid"] and level == 0 and is_multiple:
        curve, stretch, size = curves.SMOOTH["silu"], terms[1], height
    elif gate.curve is curves.SMOOTH["erf"] and level == height and is_multiple:
        curve, stretch, size = curves.SMOOTH["gelu"], terms[1] * math.sqrt(2), 2 * height
    elif gate.curve is curves.SMOOTH["tanh"] and level == height and _is_tanh_gelu(terms):
        curve, stretch, size = _tanh_gelu(terms[1], terms[3]), 1.0, 2 * height
    else:
        return None
    return site.scaled(nodes.Activation((site.scaled(x, stretch),), curve), gain * size / stretch)


def _is_tanh_gelu(terms: tuple[float, ...]) -> bool:
    pairs = zip(terms, _TANH_GELU, strict=False)
    return len(terms) == 4 and all(math.isclose(*pair, rel_tol=_ROUNDED) for pair in pairs)


def _tanh_gelu(linear: float, cubic: float) -> curves.Smooth:
    def function(z: Tensor) -> Tensor:
        return z / 2 * (1 + (linear * z + cubic * z**3).tanh())

    return replace(curves.SMOOTH["gelu_tanh"], function=function, jump=_DRIFT)


def _numbers(node: Node) -> tuple[float, float] | None:
    """A node's scale and shift, if they are fixed numbers that no sum of ours can cancel."""
    if not isinstance(node, nodes.Scale):
        return None
    if any(part.ndim or part.requires_grad for part in (node.scale, node.shift)):
        return None
    scale, shift = float(node.scale), float(node.shift)
    return (scale, shift) if 0 < scale < math.inf and 0 <= shift < math.inf else None


def _unscaled(node: Node, through_shifts: bool) -> tuple[Node, float, float]:
    """An earlier node, and the scale and the shift that make this one of it."""
    scale, shift = 1.0, 0.0
    for _ in range(_MOST_SCALES):
        numbers = _numbers(node)
        if numbers is None or (numbers[1] and not through_shifts):
            break
        node, scale, shift = node.inputs[0], scale * numbers[0], shift + scale * numbers[1]
    return node, scale, shift


def _polynomial(node: Node, x: Node, depth: int) -> Polynomial | None:
    if node is x:
        return Polynomial([0, 1])
    numbers = _numbers(node)
    curve = node.curve if isinstance(node, nodes.Activation) else None
    exponent = curve.exponent if isinstance(curve, curves.Power) else None
    is_known = numbers or exponent in (2, 3) or isinstance(node, nodes.Add | nodes.Multiply)
    if not (depth and is_known):
        return None
    found = [_polynomial(read, x, depth - 1) for read in node.inputs]
    parts = [part for part in found if part is not None and part.degree() <= 3]
    if len(parts) < len(found):
        return None
    if numbers:
        return parts[0] * numbers[0] + numbers[1]
    if exponent:
        return parts[0] ** int(exponent)
    return parts[0] + parts[1] if isinstance(node, nodes.Add) else parts[0] * parts[1]
