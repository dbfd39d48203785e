"""The tensors of an ONNX graph, for many runs of that graph at once.

A file often fixes its batch size at 1, and writes that 1 into its reshapes. So the graph is read as
a function of one example, and each tensor that depends on the input holds a copy for every run.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_robust.core.errors import UnsupportedOperation

MAX_VALUES = 2**27  # That one run of the graph holds at once, beside its weights.


@dataclass(frozen=True)
class Value:
    """One of the graph's tensors.

    Attributes:
        tensor: The entries of all runs in row-major order, in whatever shape torch left them.
        shape: The shape that the graph sees.
        runs: How many runs it holds. None for a constant, which all of them share.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    runs: int | None = None

    @classmethod
    def constant(cls, tensor: Tensor) -> "Value":
        return cls(tensor, tuple(tensor.shape))

    @property
    def varies(self) -> bool:
        return self.runs is not None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def copies(self) -> int:
        return self.runs or 1

    def stacked(self, rank: int = 0) -> Tensor:
        """With the runs along an axis of their own, and at least `rank` others to broadcast."""
        return shaped(self.tensor, (self.copies, *[1] * (rank - self.rank), *self.shape))

    def merged(self) -> Tensor:
        """With the runs along the graph's first axis, which is how torch holds a batch."""
        first, *rest = self.shape or (1,)
        return shaped(self.tensor, (self.copies * first, *rest))

    def along(self, axes: Iterable[int]) -> tuple[Tensor, int]:
        """A tensor on which these axes can be worked on, and what to add to their numbers."""
        return (self.stacked(), 1) if self.rank == 0 or 0 in axes else (self.merged(), 0)

    def rebuilt(self, result: Tensor, shift: int = 0) -> "Value":
        """The value of a result of `merged`, or with a shift of 1, of `stacked`."""
        first, *rest = result.shape
        shape = rest if shift else [first // self.copies, *rest]
        return Value(result, tuple(shape), self.runs)

    def holding(self, entries: Tensor) -> "Value":
        """The same shape with other entries."""
        return Value(entries, self.shape, self.runs)

    def reshaped(self, shape: Sequence[int]) -> "Value":
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"a tensor of shape {self.shape} cannot take the shape {tuple(shape)}")
        return Value(self.tensor, tuple(shape), self.runs)

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"a tensor of shape {self.shape} has no axis {axis}")
        return axis % self.rank


@dataclass(frozen=True)
class Node:
    """One operation of the file, in plain values. An input that is left out has the name ""."""

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A node with its inputs.

    Attributes:
        opset: The version of the operators.
        like: A tensor of the network's floating-point type, on its device.
        file_batch: The batch size that the file fixes, where each run holds one example. Else 1.
        is_widened: Whether the network was given to `.double()`, and so must stay in float64.
    """

    node: Node
    inputs: Sequence[Value | None]
    opset: int
    like: Tensor
    file_batch: int = 1
    is_widened: bool = False

    def __getitem__(self, place: int) -> Value:
        value = self.optional(place)
        if value is None:
            raise ValueError(f"its input {place} is missing")
        return value

    @property
    def given(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def runs(self) -> int | None:
        return next((value.runs for value in self.given if value.varies), None)

    def optional(self, place: int) -> Value | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def constant(self, place: int) -> Any:
        """The tensor of an input that must not vary, or None if it is left out."""
        value = self.optional(place)
        if value is None:
            return None
        self.require(not value.varies, f"its input {place} depends on the network's input")
        return shaped(value.tensor, value.shape)

    def setting(self, name: str, default: Any = None, place: int | None = None) -> Any:
        """An attribute, or the numbers of the input that later opsets have in its place."""
        if place is not None and self.optional(place) is not None:
            return self.constant(place).tolist()
        return self.node.attributes.get(name, default)

    def require(self, condition: bool, reason: str) -> None:
        if not condition:
            node = self.node
            raise UnsupportedOperation(
                f"we cannot read the {node.operator} '{node.name}': {reason}."
            )


def limit(shape: Iterable[int]) -> None:
    """Call it before a tensor outgrows its inputs: a few bytes can ask for any amount of memory."""
    if math.prod(shape) > MAX_VALUES:
        raise UnsupportedOperation(
            f"one example needs more than the limit of {MAX_VALUES:,} values at once."
        )


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A reshape that changes nothing would only lengthen the graph that proofs are about."""
    return tensor if tuple(tensor.shape) == tuple(shape) else tensor.reshape(tuple(shape))
