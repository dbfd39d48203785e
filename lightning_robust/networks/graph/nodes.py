"""The few kinds of operation that every supported network is made of, with their interval rules.

A rule maps a set of inputs to a set that holds all its outputs. `unit` is the relative error to
allow for each floating-point operation: 0 in training, and float64's in a proof.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import torch
from torch import Tensor

from lightning_robust.networks.graph.curves import Curve

V = TypeVar("V")


@dataclass(frozen=True)
class Interval:
    """Every value lies within `spread` of `middle`.

    Up to the first linear layer of an L2 threat, each example also lies in an ellipsoid with these
    `axes` around a point of `center`, which is much the tighter statement.
    """

    middle: Tensor
    spread: Tensor
    center: "Interval | None" = None
    axes: Tensor | None = None

    @classmethod
    def between(cls, low: Tensor, high: Tensor) -> "Interval":
        middle = torch.lerp(low, high, 0.5)
        return cls(middle, high - middle)

    @property
    def low(self) -> Tensor:
        return self.middle - self.spread

    @property
    def high(self) -> Tensor:
        return self.middle + self.spread

    def widened(self, share: float) -> "Interval":
        """Wider by this share of each value's largest magnitude."""
        if not share:
            return self
        return replace(self, spread=self.spread.add(self.middle.abs() + self.spread, alpha=share))


@dataclass(frozen=True, eq=False)
class Node:
    """An operation on the results of other nodes. The network's input has none."""

    inputs: tuple["Node", ...]

    def at(self, *inputs: Tensor) -> Tensor:
        """Its result at a point."""
        raise NotImplementedError

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Constant(Node):
    value: Tensor

    def at(self, *inputs: Tensor) -> Tensor:
        return self.value

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        return Interval(self.value, torch.zeros_like(self.value))


@dataclass(frozen=True, eq=False)
class Move(Node):
    """Each output is a copy of one input, or 0. An ellipsoid survives if none is repeated."""

    function: Callable[..., Tensor]
    repeats: bool = True

    def at(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        middle = self.function(*(x.middle for x in inputs))
        spread = self.function(*(x.spread for x in inputs))
        x = inputs[0]
        if x.center is None or self.repeats:
            return Interval(middle, spread)
        return Interval(middle, spread, self.bound(x.center, unit=unit), self.function(x.axes))


@dataclass(frozen=True, eq=False)
class Scale(Node):
    """scale * x + shift, for constants."""

    scale: Tensor
    shift: Tensor

    def at(self, *inputs: Tensor) -> Tensor:
        return torch.addcmul(self.shift, inputs[0], self.scale)

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        x = inputs[0].widened(8 * unit)  # The scale itself may be a rounded reciprocal or root.
        middle = torch.addcmul(self.shift, x.middle, self.scale)
        spread = (x.spread * self.scale.abs()).expand_as(middle)
        # Broadcasting repeats values, which lengthens a perturbation.
        if x.center is None or x.axes is None or middle.shape != x.middle.shape:
            return Interval(middle, spread)
        center = self.bound(x.center, unit=unit).widened(unit)
        return Interval(middle, spread, center, x.axes * self.scale.abs() * (1 + 8 * unit))


@dataclass(frozen=True, eq=False)
class Add(Node):
    def at(self, *inputs: Tensor) -> Tensor:
        return inputs[0] + inputs[1]

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        a, b = inputs
        return Interval(a.middle + b.middle, a.spread + b.spread)


@dataclass(frozen=True, eq=False)
class Weighted(Node):
    """A dense layer or a convolution: `function(x, weight, bias)`."""

    function: Callable[..., Tensor]
    weight: Tensor
    bias: Tensor | None
    kind: Literal["dense", "convolution", "transposed"] = "dense"
    groups: int = 1

    def at(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0], self.weight, self.bias)

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        error = (self.weight.numel() + 4) * unit
        x = inputs[0].widened(error)
        slack = error * self.bias.abs() if unit and self.bias is not None else None
        middle = self.function(x.middle, self.weight, self.bias)
        box = Interval(middle, self.function(x.spread, self.weight.abs(), slack))
        if x.center is None or x.axes is None:
            return box
        # Cauchy-Schwarz: an output moves by at most the norm of its weights along the axes.
        squares = self.function(x.axes.square(), self.weight.square(), None)
        center = self.bound(x.center, unit=unit)
        box = box.widened(2 * unit)
        ball = Interval(center.middle, center.spread + root(squares) * (1 + error)).widened(
            2 * unit
        )
        return Interval.between(box.low.maximum(ball.low), box.high.minimum(ball.high))


@dataclass(frozen=True, eq=False)
class Pool(Node):
    """A weighted mean, or the maximum, over windows.

    The windows lie in the last `sides` dimensions, and are the same at each place in the others.
    With `sides` = 0, a window is the whole last dimension.
    """

    function: Callable[[Tensor], Tensor]
    sides: int
    maximum: bool = False

    def at(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0])

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        [x] = inputs
        if self.maximum:
            return Interval.between(self.function(x.low), self.function(x.high))
        x = x.widened((x.middle.shape[-max(1, self.sides) :].numel() + 8) * unit)
        return Interval(self.function(x.middle), self.function(x.spread))


@dataclass(frozen=True, eq=False)
class Activation(Node):
    curve: Curve

    def at(self, *inputs: Tensor) -> Tensor:
        return self.curve.function(inputs[0])

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        [x] = inputs
        return Interval.between(*self.curve.range(x.low, x.high, unit))


@dataclass(frozen=True, eq=False)
class Normalize(Node):
    """x / √(mean x² + eps), along the last dimension."""

    eps: float

    def at(self, *inputs: Tensor) -> Tensor:
        [x] = inputs
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        [x] = inputs
        count = x.middle.shape[-1]
        least, most = self._squares(x)
        # An output rises with its own input, and the other inputs can only draw it towards 0.
        error = (count + 4) * unit
        few = (least.sum(-1, keepdim=True) * (1 - error) - least).clamp(min=0)
        many = most.sum(-1, keepdim=True) * (1 + error) - most

        def at(own: Tensor, others: Tensor) -> Tensor:
            return own * torch.rsqrt((own.square() + others) / count + self.eps)

        low = at(x.low, torch.where(x.low < 0, few, many))
        high = at(x.high, torch.where(x.high > 0, few, many))
        return Interval.between(low, high).widened(error + 8 * unit)

    def factor(self, x: Interval, unit: float) -> Interval:
        """The number that multiplies x."""
        most, least = (torch.rsqrt(s.mean(-1, keepdim=True) + self.eps) for s in self._squares(x))
        return Interval.between(least, most).widened((x.middle.shape[-1] + 16) * unit)

    @staticmethod
    def _squares(x: Interval) -> tuple[Tensor, Tensor]:
        size = x.middle.abs()
        return (size - x.spread).clamp(min=0).square(), (size + x.spread).square()


@dataclass(frozen=True, eq=False)
class Multiply(Node):
    def at(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[1]

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        a, b = inputs
        corners = torch.stack([p * q for p in (a.low, a.high) for q in (b.low, b.high)])
        return Interval.between(corners.amin(0), corners.amax(0))


@dataclass(frozen=True, eq=False)
class LogSoftmax(Node):
    """Along the last dimension."""

    def at(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log_softmax(-1)

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        [x] = inputs
        high = (x.high - x.low.logsumexp(-1, keepdim=True)).clamp(max=0)
        result = Interval.between(x.low - x.high.logsumexp(-1, keepdim=True), high)
        size = 1 + (x.middle.abs() + x.spread).amax(-1, keepdim=True)
        return replace(result, spread=result.spread + (x.middle.shape[-1] + 64) * unit * size)


def root(squares: Tensor) -> Tensor:
    """A square root whose gradient stays finite at 0."""
    return squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt()


def ordered(output: Node) -> list[Node]:
    """The nodes that `output` depends on, each after its inputs."""
    done: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        if missing := [node for node in waiting[-1].inputs if node not in done]:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return list(done)


def propagate(source: Node, start: V, output: Node, step: Callable[[Node, list[V]], V]) -> V:
    """The value at `output`, where `step` gives a node's value from those of its inputs."""
    nodes = [node for node in ordered(output) if node is not source]
    readers = Counter(read for node in nodes for read in node.inputs)
    values = {source: start}
    for node in nodes:
        values[node] = step(node, [values[read] for read in node.inputs])
        for read in node.inputs:
            readers[read] -= 1
            if not readers[read]:
                del values[read]
    return values[output]
