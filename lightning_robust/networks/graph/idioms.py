"""What a run of small operations means, so that a layer written by hand is bounded as torch's is.

Step by step, x / √(mean x²) loses sight of the x on both sides, and so does eᶻ / Σ eᶻ. The rules
note here what each step computes, and ask at a product whether it completes one of the two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from lightning_robust.networks.graph.nodes import Node

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Value:
    """An argument that depends on the input: its node, and the tensor that the forward had."""

    node: Node
    sample: Tensor


@dataclass(frozen=True)
class Reduced:
    """The mean or the maximum of a tensor over some dimensions."""

    of: Value
    dims: Dims
    name: str


@dataclass(frozen=True)
class Shifted:
    """A tensor less its own mean or maximum."""

    by: Reduced


@dataclass(frozen=True)
class Mapped:
    of: Value
    name: Literal["square", "exp"]


@dataclass(frozen=True)
class Times:
    """A tensor times constants."""

    of: Value
    factor: Any


@dataclass(frozen=True)
class Total:
    """Σ exp(of) over some dimensions, or its reciprocal."""

    of: Value
    dims: Dims
    inverted: bool = False


@dataclass(frozen=True)
class Length:
    """A measure of a tensor's size over some dimensions.

    With s = weight * mean(of²) + eps and r = max(√s, floor) + outer, it is s, r or 1 / r.
    """

    of: Value
    dims: Dims
    weight: float
    eps: float = 0.0
    floor: float = 0.0
    outer: float = 0.0
    form: Literal["square", "root", "inverse"] = "square"


class Idioms:
    def __init__(self) -> None:
        self._meanings: dict[Node, Reduced | Shifted | Mapped | Times | Total | Length] = {}

    def mapped(self, node: Node, x: Value, name: Literal["square", "exp"]) -> None:
        self._meanings[node] = Mapped(x, name)

    def repeated(self, node: Node, x: Value) -> None:
        """The node only spells out a broadcast of x."""
        meaning = self._meanings.get(x.node)
        if isinstance(meaning, Reduced | Total | Length) and _fits(x, meaning.of):
            self._meanings[node] = meaning

    def reshaped(self, node: Node, x: Value, shape: Sequence[int]) -> None:
        """The node holds x's values in their order, and may put back the reduced dimensions."""
        meaning = self._meanings.get(x.node)
        if isinstance(meaning, Reduced | Total | Length):
            sizes = enumerate(meaning.of.sample.shape)
            if list(shape) == [1 if dim in meaning.dims else size for dim, size in sizes]:
                self._meanings[node] = meaning

    def reduced(self, node: Node, x: Value, dims: Dims, name: str) -> None:
        inner = self._meanings.get(x.node)
        if isinstance(inner, Mapped) and inner.name == "square" and name in ("mean", "sum"):
            count = math.prod(x.sample.shape[dim] for dim in dims)
            self._meanings[node] = Length(inner.of, dims, 1 if name == "mean" else count)
        elif isinstance(inner, Mapped) and inner.name == "exp" and name == "sum":
            self._meanings[node] = Total(inner.of, dims)
        elif name in ("mean", "max"):
            self._meanings[node] = Reduced(x, dims, name)

    def subtracted(self, node: Node, a: Value, b: Value) -> None:
        by = self._meanings.get(b.node)
        if isinstance(by, Reduced) and by.of.node is a.node and _fits(b, a):
            self._meanings[node] = Shifted(by)

    def multiplied(self, node: Node, x: Value, factor: Any) -> None:
        length = self._meanings.get(x.node)
        if not isinstance(length, Length):
            self._meanings[node] = Times(x, factor)
            return
        number = _positive(factor, x)
        if number is None:
            return
        if length.form == "square":
            length = replace(length, weight=length.weight * number, eps=length.eps * number)
        else:
            number = number if length.form == "root" else 1 / number
            length = replace(length, weight=length.weight * number**2, eps=length.eps * number**2)
            length = replace(length, floor=length.floor * number, outer=length.outer * number)
        self._meanings[node] = length

    def added(self, node: Node, x: Value, shift: Any) -> None:
        length = self._meanings.get(x.node)
        if not isinstance(length, Length):
            return
        number = _positive(shift, x)
        if number is not None and length.form == "square":
            self._meanings[node] = replace(length, eps=length.eps + number)
        elif number is not None and length.form == "root":
            self._meanings[node] = replace(length, outer=length.outer + number)

    def floored(self, node: Node, x: Value, floor: float) -> None:
        length = self._meanings.get(x.node)
        if isinstance(length, Length) and length.form == "root" and not length.outer:
            self._meanings[node] = replace(length, floor=max(length.floor, floor))

    def raised(self, node: Node, x: Value, exponent: float) -> None:
        meaning = self._meanings.get(x.node)
        if exponent == 2:
            self.mapped(node, x, "square")
        elif isinstance(meaning, Total) and not meaning.inverted and exponent == -1:
            self._meanings[node] = replace(meaning, inverted=True)
        elif isinstance(meaning, Length):
            if (meaning.form, exponent) == ("square", 0.5):
                self._meanings[node] = replace(meaning, form="root")
            elif (meaning.form, exponent) in (("square", -0.5), ("root", -1)):
                self._meanings[node] = replace(meaning, form="inverse")

    def same(self, a: Value, b: Value) -> bool:
        """Whether they are one tensor, even if its mean was taken off twice over."""
        if a.node is b.node:
            return True
        ours = self._meanings.get(a.node)
        theirs = self._meanings.get(b.node)
        if not (isinstance(ours, Shifted) and isinstance(theirs, Shifted)):
            return False
        alike = (ours.by.dims, ours.by.name) == (theirs.by.dims, theirs.by.name)
        return alike and ours.by.of.node is theirs.by.of.node

    def normalization(self, a: Value, b: Value) -> tuple[Length, Any] | None:
        """If a * b is a tensor over its own length, times constants: that length, and those."""
        length = self._meanings.get(b.node)
        if not (isinstance(length, Length) and length.form == "inverse" and _fits(b, length.of)):
            return None
        if self.same(a, length.of):
            return length, None
        times = self._meanings.get(a.node)
        if isinstance(times, Times) and self.same(times.of, length.of):
            return length, times.factor
        return None

    def softmax(self, a: Value, b: Value) -> Total | None:
        """If a * b is a softmax, the sum in it."""
        total = self._meanings.get(b.node)
        if not (isinstance(total, Total) and total.inverted and _fits(b, total.of)):
            return None
        terms = self._meanings.get(a.node)
        if isinstance(terms, Mapped) and terms.name == "exp" and self.same(terms.of, total.of):
            return total
        return None

    def before_its_maximum_was_taken_off(self, x: Value, dims: Dims) -> Value | None:
        shifted = self._meanings.get(x.node)
        if isinstance(shifted, Shifted) and (shifted.by.dims, shifted.by.name) == (dims, "max"):
            return shifted.by.of
        return None


def _fits(part: Value, whole: Value) -> bool:
    """Whether the part broadcasts to the whole, dimension for dimension."""
    if part.sample.ndim != whole.sample.ndim:
        return False
    sizes = zip(part.sample.shape, whole.sample.shape, strict=True)
    return all(size in (1, other) for size, other in sizes)


def _positive(constant: Any, x: Value) -> float | None:
    """The constant, if it is one fixed positive number."""
    if isinstance(constant, Tensor) and not is_fixed_number(constant, x):
        return None
    return float(constant) if 0 < float(constant) < math.inf else None


def is_fixed_number(constant: Tensor, x: Value) -> bool:
    """Whether it acts on x as a plain number would."""
    return constant.numel() == 1 and constant.ndim <= x.sample.ndim and not constant.requires_grad
