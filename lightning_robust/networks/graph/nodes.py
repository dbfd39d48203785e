"""The few kinds of operation that every supported network is made of, with their interval rules.

A rule maps a set of inputs to a set that holds all its outputs. `unit` is the relative error to
allow for each floating-point operation: 0 in training, and float64's in a proof.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import torch
from torch import Tensor

from lightning_robust.networks.graph.curves import Bent, Curve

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
    """Each output is a copy of one input, or 0. An ellipsoid survives if none is repeated.

    With `keeps_rows`, each row along the last dimension is a whole row of the input.
    """

    function: Callable[..., Tensor]
    repeats: bool = True
    keeps_rows: bool = False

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
class Error(Node):
    """What the real network's rounding adds to a value: 0, give or take this share of it."""

    share: float

    def at(self, *inputs: Tensor) -> Tensor:
        return 0 * inputs[0]

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        [x] = inputs
        return Interval(0 * x.middle, (self.share if unit else 0) * (x.middle.abs() + x.spread))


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
    """x * factor(mean x²) along the last dimension, for a factor such as 1 / √(s + eps)."""

    factor: Bent

    def at(self, *inputs: Tensor) -> Tensor:
        [x] = inputs
        return x * self.factor.function(x.square().mean(-1, keepdim=True))

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        [x] = inputs
        count = x.middle.shape[-1]
        size = x.middle.abs()
        least = (size - x.spread).clamp(min=0).square()
        most = (size + x.spread).square()
        error = (count + 4) * unit
        least_sum = least.sum(-1, keepdim=True) * (1 - error)
        most_sum = most.sum(-1, keepdim=True) * (1 + error)
        # An output rises with its own input, and the other inputs can only draw it towards 0.
        few = (least_sum - least).clamp(min=0)
        many = most_sum - most

        def at(own: Tensor, others: Tensor) -> Tensor:
            return own * self.factor.function((own.square() + others) / count)

        low = at(x.low, torch.where(x.low < 0, few, many))
        high = at(x.high, torch.where(x.high > 0, few, many))
        if not self.factor.lenient:
            inside, _ = self.factor.within_domain(least_sum / count, most_sum / count)
            low = low.where(~inside.isnan(), math.nan)
        # The factor's constants may each be a product of several rounded numbers.
        return Interval.between(low, high).widened(error + 64 * unit)


@dataclass(frozen=True, eq=False)
class Multiply(Node):
    def at(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[1]

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        a, b = inputs
        corners = torch.stack([p * q for p in (a.low, a.high) for q in (b.low, b.high)])
        return Interval.between(corners.amin(0), corners.amax(0))


@dataclass(frozen=True, eq=False)
class Blend(Node):
    """start + share * (end - start), as a gate computes it."""

    def at(self, *inputs: Tensor) -> Tensor:
        start, end, share = inputs
        return start + share * (end - start)

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        start, end = (x.widened(8 * unit) for x in inputs[:2])
        shares = inputs[2]
        # It is linear in the share, so that takes one of its ends.
        at_low, at_high = (
            Interval(
                (1 - share) * start.middle + share * end.middle,
                (1 - share).abs() * start.spread + share.abs() * end.spread,
            )
            for share in (shares.low, shares.high)
        )
        return Interval.between(at_low.low.minimum(at_high.low), at_low.high.maximum(at_high.high))


@dataclass(frozen=True, eq=False)
class MatMul(Node):
    """a @ b, where both have two dimensions or more.

    With `averages`, each row of a is known to be probabilities that sum to 1.
    """

    averages: bool = False

    def at(self, *inputs: Tensor) -> Tensor:
        return inputs[0] @ inputs[1]

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        error = 2 * (inputs[0].middle.shape[-1] + 8) * unit
        a, b = (x.widened(error) for x in inputs)
        if self.averages:
            return self._average(a, b, error)
        spread = a.middle.abs() @ b.spread + a.spread @ (b.middle.abs() + b.spread)
        return Interval(a.middle @ b.middle, spread)

    @staticmethod
    def _average(weights: Interval, values: Interval, error: float) -> Interval:
        least = weights.low.clamp(min=0)
        spare = 1 - least.sum(-1, keepdim=True)
        free = weights.high - least

        def most(ends: Tensor) -> Tensor:
            """Each value gets its least weight. The spare weight goes to the best ones."""
            # Above any level, a value gains at most its free weight times its lead.
            level = ends.mean(-2, keepdim=True)
            by_level = spare * level + free @ (ends - level).relu()
            return least @ ends + by_level.minimum(spare * ends.amax(-2, keepdim=True))

        result = Interval.between(-most(-values.low), most(values.high))
        if not error:
            return result
        size = (values.middle.abs() + values.spread).amax(-2, keepdim=True)
        return replace(result, spread=result.spread + error * size * (4 + 2 * free.shape[-1]))


@dataclass(frozen=True, eq=False)
class Lookup(Node):
    """The rows of a table (K, E) that whole numbers name. Any other number gives NaN."""

    table: Tensor

    def at(self, *inputs: Tensor) -> Tensor:
        index = inputs[0].round()
        named = (index >= 0) & (index < len(self.table))
        return (
            self.table[index.where(named, 0).long()] + 0 * index.where(named, math.nan)[..., None]
        )

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        first, last, named = self.rows_between(inputs[0].low, inputs[0].high)
        low = -_greatest_between(-self.table, first, last)
        high = _greatest_between(self.table, first, last)
        if unit:  # Training needs finite numbers, and takes the nearest rows.
            low = low.where(named[..., None], math.nan)
        return Interval.between(low, high)

    def rows_between(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first and the last row that a range holds, and whether it holds no other number."""
        first = low.ceil()
        last = high.floor().maximum(first)
        named = (first >= 0) & (last < len(self.table))
        first, last = (end.nan_to_num(0).clamp(0, len(self.table) - 1) for end in (first, last))
        return first.long(), last.long(), named


def _greatest_between(table: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Over the rows from `first` to `last`. Two runs of a power of two cover any such range."""
    counts = last - first + 1
    longest = int(counts.max())
    result = table[first]
    run = 1
    while 2 * run <= longest:
        table = table[:-run].maximum(table[run:])
        run *= 2
        starts = torch.stack([first, last - run + 1]).clamp(0, len(table) - 1)
        result = torch.where((counts >= run)[..., None], table[starts].amax(0), result)
    return result


@dataclass(frozen=True, eq=False)
class Softmax(Node):
    """Of x + mask, along the last dimension. The mask is constant, and may be huge or -inf."""

    mask: Tensor | None = None

    def at(self, *inputs: Tensor) -> Tensor:
        return (inputs[0] if self.mask is None else inputs[0] + self.mask).softmax(-1)

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        """An output is least where its own input is least, and all the others are greatest."""
        x = inputs[0].widened(16 * unit)
        low = x.low
        high = x.high
        if self.mask is not None:
            slack = 16 * unit * self.mask.nan_to_num(0, 0, 0).abs()
            low = low + self.mask - slack
            high = high + self.mask + slack
        error = (x.middle.shape[-1] + 1024) * unit
        least = _share(low, high, 1 + error)
        most = _share(high, low, 1 - error)
        result = Interval.between(least, most)
        return replace(result, spread=result.spread + error)


def _share(own: Tensor, others: Tensor, rounding: float) -> Tensor:
    """1 / (1 + Σ exp(others_j − own_i)) over j ≠ i, with the sum over all j times `rounding`."""
    top = others.detach().amax(-1, keepdim=True)
    terms = (others - top).exp()
    rest = terms.sum(-1, keepdim=True) * rounding - terms
    # Only the top entry's rest can be so small, and its share then moves by less than that.
    return (own - top - rest.clamp(min=torch.finfo(rest.dtype).eps).log()).sigmoid()


@dataclass(frozen=True, eq=False)
class LogSumExp(Node):
    """Along the last dimension, which it keeps."""

    def at(self, *inputs: Tensor) -> Tensor:
        return inputs[0].logsumexp(-1, keepdim=True)

    def bound(self, *inputs: Interval, unit: float) -> Interval:
        [x] = inputs
        result = Interval.between(self.at(x.low), self.at(x.high))
        size = 1 + (x.middle.abs() + x.spread).amax(-1, keepdim=True)
        return replace(result, spread=result.spread + (x.middle.shape[-1] + 1024) * unit * size)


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
