"""From the graph of a batch of one to a program. Each kind of node has one function here.

Every piecewise-linear operation, max-pooling included, becomes plain ReLUs, which can be split.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, singledispatch
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.curves import PROBABILITY, RELU, SQUARE, Curve, Hinged
from lightning_robust.networks.graph.graph import Graph
from lightning_robust.networks.verification.linear import relaxations, steps
from lightning_robust.networks.verification.linear.coefficients import Image, Pair
from lightning_robust.networks.verification.linear.pooling import Windows, windows_of
from lightning_robust.networks.verification.linear.program import Nonlinear, Program, Value
from lightning_robust.networks.verification.linear.relaxations import Rule

_MOST_TAPS = 16  # A larger window's maximum is taken in rounds, and not tap by tap.
_MOST_JOINED = 8


def lowered(graph: Graph, like: Tensor) -> Program:
    shape = graph.tape.source.tensor.shape
    source = steps.Step((), shape.numel())
    values = {graph.source: Value.of(source, shape, like)}
    for node in nodes.ordered(graph.output):
        if node is not graph.source:
            # A constant has no inputs. It becomes a map that reads none of the network's.
            values[node] = lower(node, *(values[read] for read in node.inputs or [graph.source]))
    output = values[graph.output]
    order: Any = nodes.ordered(output.step)  # type: ignore[arg-type]
    return Program(order, output)


@singledispatch
def lower(node: nodes.Node, *inputs: Value) -> Value:
    """A node of any other kind gets flat planes from its interval rule."""
    zeros = (x.offset.new_zeros(x.shape) for x in inputs)
    shape = node.bound(*(nodes.Interval(zero, zero) for zero in zeros), unit=0.0).middle.shape
    return nonlinear(partial(relaxations.boxed, node, [x.shape for x in inputs]), inputs, shape)


@lower.register
def _constant(node: nodes.Constant, source: Value) -> Value:
    nowhere = torch.full_like(node.value, source.step.size, dtype=torch.int64)
    return shifted(gathered(source, nowhere), node.value)


@lower.register
def _move(node: nodes.Move, *inputs: Value) -> Value:
    return moved(node.function, *inputs)


@lower.register
def _scale(node: nodes.Scale, x: Value) -> Value:
    shape = torch.broadcast_shapes(x.shape, node.scale.shape, node.shift.shape)
    return shifted(scaled(expanded(x, shape), node.scale), node.shift)


@lower.register
def _add(node: nodes.Add, a: Value, b: Value) -> Value:
    return added(*broadcast(a, b))


@lower.register
def _weighted(node: nodes.Weighted, x: Value) -> Value:
    weight = node.weight
    if node.kind == "dense":
        result = dense(x, weight)
        return result if node.bias is None else shifted(result, node.bias)
    bias = node.function(weight.new_zeros(x.shape), weight, node.bias)
    step: steps.Linear
    if node.kind == "convolution" and len(x.shape) <= 4 and x.shape[0] == 1:
        step = _convolution(node, x, bias.shape)
    else:
        magnitudes = weight.abs()
        step = steps.Mapped(
            (x.step,),
            bias.numel(),
            lambda t: node.function(t, weight, None),
            lambda t: node.function(t, magnitudes, None),
            x.shape[1:],
            weight[0].numel(),
        )
    return shifted(through(step, x, bias.shape), bias)


@lower.register
def _pool(node: nodes.Pool, x: Value) -> Value:
    if node.sides == 0:
        count, shape = x.shape[-1], torch.Size([*x.shape[:-1], 1])
        if node.maximum:
            places = torch.arange(x.step.size, device=x.offset.device).view(-1, count)
            return replace(_tournament(x, places), shape=shape)
        ones = x.offset.new_ones(1, count)
        return dense(x, ones * node.function(ones) / count)
    shape = node.function(x.offset.new_zeros(x.shape)).shape
    windows = windows_of(node, x.shape, shape, x.offset)
    if windows is None:
        return through(_pooled_by_torch(node, x, shape), x, shape)
    if not node.maximum:
        return _pooled(x, windows, shape)
    if windows.kernel is None or windows.kernel.numel() > _MOST_TAPS:
        return replace(_tournament(x, windows.places(x.step.size)), shape=shape)
    one = windows.kernel.new_ones(1, 1)
    height, width = windows.kernel.shape
    taps = [
        _pooled(x, replace(windows, kernel=one), shape, (-row, -column))
        for row in range(height)
        for column in range(width)
    ]
    while len(taps) > 1:
        taps = [*taps[2:], maximum(taps[0], taps[1])]
    return taps[0]


@lower.register
def _activation(node: nodes.Activation, x: Value) -> Value:
    curve = node.curve
    if curve is RELU:
        return relu(x)
    if not isinstance(curve, Hinged):
        return curved(curve, x)
    parts = [scaled(relu(shifted(x, -knot)), weight) for knot, weight in curve.hinges]
    if isinstance(curve.slope, Tensor) or curve.slope:
        parts.append(scaled(x, curve.slope))
    return shifted(added(*parts), curve.shift)


@lower.register
def _multiply(node: nodes.Multiply, a: Value, b: Value) -> Value:
    return product(a, b)


@lower.register
def _blend(node: nodes.Blend, *inputs: Value) -> Value:
    start, end, share = broadcast(*inputs)
    return added(start, product(share, added(end, scaled(start, -1.0))))


@lower.register
def _matmul(node: nodes.MatMul, a: Value, b: Value) -> Value:
    stack = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    factors = [expanded(x, stack + x.shape[-2:]) for x in (a, b)]
    planes = relaxations.average if node.averages else relaxations.matrix_product
    rule = partial(planes, stack.numel(), a.shape[-1])
    return nonlinear(rule, factors, torch.Size([*stack, a.shape[-2], b.shape[-1]]))


@lower.register
def _normalize(node: nodes.Normalize, x: Value) -> Value:
    count = x.shape[-1]
    mean_square = dense(curved(SQUARE, x), x.offset.new_full((1, count), 1 / count))
    factor = expanded(curved(node.factor, mean_square), x.shape)
    return nonlinear(partial(relaxations.normalized, node, x.shape), [x, factor], x.shape)


@lower.register
def _lookup(node: nodes.Lookup, index: Value) -> Value:
    shape = torch.Size([*index.shape, node.table.shape[1]])
    return nonlinear(partial(relaxations.looked_up, node), [index], shape)


@lower.register
def _log_sum_exp(node: nodes.LogSumExp, x: Value) -> Value:
    mask = x.offset.new_zeros(x.shape)
    centered, center = _centered(x, mask)
    return added(center, _log_sum(centered, mask))


@lower.register
def _log_softmax(node: nodes.LogSoftmax, x: Value) -> Value:
    return _log_shares(x, x.offset.new_zeros(x.shape))


@lower.register
def _softmax(node: nodes.Softmax, x: Value) -> Value:
    """exp(z − log Σ exp z), for the entries that the mask does not hide altogether."""
    mask = x.offset.new_zeros(x.shape) if node.mask is None else node.mask
    seen = mask != -math.inf
    logs = shifted(gathered(_log_shares(x, mask), seen.flatten().nonzero()[:, 0]), mask[seen])
    places = (seen.flatten().cumsum(0) - 1).view(x.shape)
    return gathered(curved(PROBABILITY, logs), places.where(seen, logs.step.size))


def _log_shares(x: Value, mask: Tensor) -> Value:
    """x − log Σ exp(x + mask)."""
    centered, _ = _centered(x, mask)
    return added(centered, expanded(scaled(_log_sum(centered, mask), -1.0), x.shape))


def _centered(x: Value, mask: Tensor) -> tuple[Value, Value]:
    """x less the mean of each row's visible entries, and that mean.

    A softmax ignores what a row's scores share, which ranges of the scores themselves would count.
    """
    center = dense(scaled(x, mask.softmax(-1)), x.offset.new_ones(1, x.shape[-1]))
    return added(x, expanded(scaled(center, -1.0), x.shape)), center


def _log_sum(x: Value, mask: Tensor) -> Value:
    rule = partial(relaxations.log_sum_exp, mask.reshape(-1, x.shape[-1], 1))
    return nonlinear(rule, [x], torch.Size([*x.shape[:-1], 1]))


def nonlinear(
    rule: Rule, operands: Sequence[Value], shape: torch.Size, curve: Curve | None = None
) -> Value:
    inputs = tuple(x.step for x in operands)
    step = Nonlinear(inputs, shape.numel(), tuple(operands), rule, curve)
    return Value.of(step, shape, operands[0].offset)


def relu(x: Value) -> Value:
    return nonlinear(relaxations.relu, [x], x.shape, RELU)


def maximum(a: Value, b: Value) -> Value:
    return added(b, relu(added(a, scaled(b, -1.0))))


def curved(curve: Curve, x: Value) -> Value:
    return nonlinear(partial(relaxations.curved, curve), [x], x.shape, curve)


def product(a: Value, b: Value) -> Value:
    factors = broadcast(a, b)
    return nonlinear(relaxations.product, factors, factors[0].shape)


def through(step: steps.Linear, x: Value, shape: torch.Size) -> Value:
    """The value that a linear step makes of x."""
    if not x.offset_size.any():
        return Value.of(step, shape, x.offset)
    return Value(step, shape, step.forward(x.offset), step.forward(x.offset_size, absolute=True))


def shifted(x: Value, shift: Tensor | float) -> Value:
    column = _column(shift, x)
    if not column.any():
        return x
    return Value(x.step, x.shape, x.offset + column, x.offset_size + column.abs())


def scaled(x: Value, factor: Tensor | float) -> Value:
    factors = _column(factor, x)
    if (factors == 1).all():
        return x
    result = through(steps.Scale((x.step,), x.step.size, factors), x, x.shape)
    if isinstance(x.step, steps.Convolution):
        by_channel = factors.view(x.step.writes.channels, -1)
        if (by_channel == by_channel[:, :1]).all():  # As in BatchNorm: it joins the weights.
            weight = x.step.weight * by_channel[:, :1, None, None]
            return replace(result, step=replace(x.step, weight=weight))
    return result


def added(first: Value, *others: Value) -> Value:
    """The sum of values of one shape."""
    if not others:
        return first
    step = steps.Sum((first.step, *(x.step for x in others)), first.step.size)
    offset = sum((x.offset for x in others), first.offset)
    return Value(step, first.shape, offset, sum((x.offset_size for x in others), first.offset_size))


def dense(x: Value, weight: Tensor) -> Value:
    shape = torch.Size([*x.shape[:-1], len(weight)])
    return through(steps.Dense((x.step,), shape.numel(), weight), x, shape)


def gathered(x: Value, places: Tensor) -> Value:
    """The entries of x at these flat places, and 0 at the place past its end."""
    size, flat = x.step.size, places.flatten()
    if torch.equal(flat, torch.arange(size, device=flat.device)):
        return x if x.shape == places.shape else replace(x, shape=places.shape)
    result = through(steps.Gather((x.step,), len(flat), flat), x, places.shape)
    only_repeats = len(flat) > size and bool((flat < size).all())
    return replace(result, repeats=(x, flat)) if only_repeats else result


def moved(function: Callable[..., Tensor], *inputs: Value) -> Value:
    """A function that copies entries or writes 0. Numbered entries show where each one goes."""
    firsts = [1 + sum(x.step.size for x in inputs[:index]) for index in range(len(inputs))]
    numbered = [
        torch.arange(first, first + x.step.size).to(x.offset).view(x.shape)
        for first, x in zip(firsts, inputs, strict=True)
    ]
    numbers = function(*numbered).long()
    if len(inputs) > _MOST_JOINED:
        whole = _joined(inputs)
        return gathered(whole, (numbers - 1).where(numbers > 0, whole.step.size))
    parts = []
    for first, x in zip(firsts, inputs, strict=True):
        if size := x.step.size:  # A cache of keys starts as an empty tensor.
            places = numbers - first
            parts.append(gathered(x, places.where((places >= 0) & (places < size), size)))
    return added(*parts) if parts else replace(inputs[0], shape=numbers.shape)


def _joined(values: Sequence[Value]) -> Value:
    """Flat, one after another. It goes in rounds, since each part of a sum has the sum's size."""
    if len(values) <= _MOST_JOINED:
        return moved(lambda *parts: torch.cat([part.flatten() for part in parts]), *values)
    starts = range(0, len(values), _MOST_JOINED)
    return _joined([_joined(values[start : start + _MOST_JOINED]) for start in starts])


def expanded(x: Value, shape: torch.Size) -> Value:
    return x if x.shape == shape else moved(lambda t: t.expand(shape), x)


def broadcast(*values: Value) -> list[Value]:
    shape = torch.broadcast_shapes(*(x.shape for x in values))
    return [expanded(x, shape) for x in values]


def _column(constant: Tensor | float, x: Value) -> Tensor:
    tensor = torch.as_tensor(constant, dtype=x.offset.dtype, device=x.offset.device)
    return tensor.expand(x.shape).reshape(-1, 1)


def _image(shape: torch.Size, sides: int) -> Image:
    """All dimensions before the last one or two count as channels."""
    return Image(math.prod(shape[:-sides]), shape[-2] if sides == 2 else 1, shape[-1])


def _convolution(node: nodes.Weighted, x: Value, shape: torch.Size) -> steps.Convolution:
    """One in a single dimension is taken as one over an image of a single row."""
    options: dict[str, Any] = node.function.keywords  # type: ignore[attr-defined]
    sides = len(shape) - 2
    weight = node.weight if sides == 2 else node.weight[:, :, None]

    def pair(name: str, default: int) -> Pair:
        given = options.get(name, default)
        numbers = [given] if isinstance(given, int) else list(given)
        return (numbers[0] if sides == 2 else default), numbers[-1]

    dilation = pair("dilation", 1)
    if options.get("padding") == "same":
        height, width = weight.shape[2:]
        padding = (dilation[0] * (height - 1) // 2, dilation[1] * (width - 1) // 2)
    else:
        padding = (0, 0) if options.get("padding") == "valid" else pair("padding", 0)
    images = (_image(x.shape, sides), _image(shape, sides))
    geometry = (pair("stride", 1), padding, dilation)
    return steps.Convolution((x.step,), shape.numel(), weight, *images, *geometry)


def _pooled_by_torch(node: nodes.Pool, x: Value, shape: torch.Size) -> steps.Mapped:
    """A mean has no negative weights, so it is its own absolute map."""
    entry = (1, *x.shape[-node.sides :])
    return steps.Mapped((x.step,), shape.numel(), node.function, node.function, entry)


def _pooled(x: Value, windows: Windows, shape: torch.Size, padding: Pair = (0, 0)) -> Value:
    """Regular windows, as a convolution of each channel alone, so that patches pass through."""
    assert windows.kernel is not None
    reads, writes = _image(x.shape, windows.sides), _image(shape, windows.sides)
    weight = windows.kernel.expand(reads.channels, 1, -1, -1)
    step = steps.Convolution(
        (x.step,), shape.numel(), weight, reads, writes, windows.stride, padding
    )
    return through(step, x, shape)


def _tournament(x: Value, places: Tensor) -> Value:
    """The maximum over each row of places, in rounds that halve the rows."""
    while (width := places.shape[1]) > 1:
        half = (width + 1) // 2
        x = maximum(gathered(x, places[:, :half]), gathered(x, places[:, -half:]))
        places = torch.arange(x.step.size, device=places.device).view(-1, half)
    return gathered(x, places)
