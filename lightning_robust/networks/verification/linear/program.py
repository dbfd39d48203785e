"""A network on one example, as linear steps between nonlinear ones."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.graph.curves import RELU, Curve
from lightning_robust.networks.graph.precision import EPS
from lightning_robust.networks.verification.linear.coefficients import Image
from lightning_robust.networks.verification.linear.relaxations import (
    Range,
    Relaxation,
    Rule,
    parallel_relu,
)
from lightning_robust.networks.verification.linear.steps import Step


class TooLarge(Exception):
    """The network does not fit a verifier, for the reason given."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the network: a step's values plus constants.

    Attributes:
        offset: (n, 1). The constants.
        offset_size: (n, 1). The sum of the magnitudes of their terms, which bounds their rounding.
        repeats: If it only repeats a smaller value, that value and the place of each entry in it.
    """

    step: Step
    shape: torch.Size
    offset: Tensor
    offset_size: Tensor
    repeats: tuple["Value", Tensor] | None = None

    @classmethod
    def of(cls, step: Step, shape: torch.Size, like: Tensor) -> "Value":
        zeros = like.new_zeros(step.size, 1)
        return cls(step, shape, zeros, zeros)


@dataclass(frozen=True, eq=False)
class Nonlinear(Step):
    """A step that bounds replace by planes.

    Attributes:
        operands: Its inputs, with their constants.
        curve: The function, if it is an elementwise one of a single operand. Those can be split.
    """

    operands: tuple[Value, ...]
    relax: Rule
    curve: Curve | None = None

    @property
    def is_relu(self) -> bool:
        return self.curve is RELU

    @cached_property
    def image(self) -> Image | None:
        return self.inputs[0].image if self.curve else None

    def parallel(self, z: Range) -> Relaxation:
        """A curve's planes with no tilt."""
        return parallel_relu(z) if self.is_relu else self.relax(z).untilted(z)

    def evaluate(self, *inputs: Tensor) -> Tensor:
        operands = [x + value.offset for x, value in zip(inputs, self.operands, strict=True)]
        if self.curve is not None:
            return self.curve.function(*operands)
        return self.relax(*(Range(x, x) for x in operands)).range.middle


class Effort(NamedTuple):
    """What one function of a step takes to substitute: values held at once, and products."""

    values: int
    products: int


@dataclass(frozen=True)
class Program:
    """Steps, each after its inputs. The first is the network's input.

    Attributes:
        efforts: Those that were measured so far, by the step and whether it starts as patches.
    """

    steps: list[Step]
    output: Value
    efforts: dict[tuple[Step, bool], Effort] = field(default_factory=dict)

    @property
    def source(self) -> Step:
        return self.steps[0]

    @cached_property
    def nonlinear(self) -> list[Nonlinear]:
        return [step for step in self.steps if isinstance(step, Nonlinear)]

    @cached_property
    def size(self) -> int:
        return sum(step.size for step in self.steps)

    @cached_property
    def depth(self) -> int:
        """The most nonlinear steps on one path."""
        depths: dict[Step, int] = {}
        for step in self.steps:
            before = max((depths[read] for read in step.inputs), default=0)
            depths[step] = before + isinstance(step, Nonlinear)
        return depths[self.output.step]

    @cached_property
    def products(self) -> int:
        """The multiplications of one forward pass."""
        return sum(step.size * step.fan_in for step in self.steps)

    @cached_property
    def error(self) -> float:
        """A bound on the relative error of any chain of sums, forwards or backwards.

        No sum in a step has more terms than the step has inputs or outputs.
        """
        return 4 * (self.size + 16 * len(self.steps)) * EPS

    def outputs_at(self, points: Tensor) -> Tensor:
        """(B, C) from (B, d), up to rounding."""
        return (self.values_at(points)[self.output.step] + self.output.offset).T

    def values_at(self, points: Tensor) -> dict[Step, Tensor]:
        """Each step's, (size, B)."""
        values = {self.source: points.T.contiguous()}
        for step in self.steps[1:]:
            values[step] = step.evaluate(*(values[read] for read in step.inputs))
        return values
