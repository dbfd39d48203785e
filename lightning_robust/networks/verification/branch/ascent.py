"""Good multipliers for a batch of subproblems, by ascent on α and β (Wang et al., 2021).

Nothing here proves anything, so float32 will do. Each neuron has one parameter: the slope α of its
lower line while it is unsplit, and the price β of its split afterwards.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.duality import Goals
from lightning_robust.networks.verification.branch.system import System

# A parameter moves by its rate times its neuron's input, as a share of that input's range.
_SLOPE_RATE, _PRICE_RATE = 0.4, 1.0
_MOMENTUM = 0.6
_LAST_RATE = 0.35  # The rates fall to this share of themselves.
_TINY = 1e-30


class Ascended(NamedTuple):
    """The best parameters, their multipliers, each split's promise, and the relaxed minimiser."""

    parameters: Tensor
    multipliers: Tensor
    promise: Tensor
    point: Tensor


class Relaxation:
    """The linear relaxation of each column's subproblem, in the precision of the goals.

    Attributes:
        multipliers: Those of the latest `bound`.
    """

    def __init__(self, system: System, goals: Goals, signs: Tensor) -> None:
        like = goals.floor
        self._inputs, self._unit, self._goals = system.inputs, system.unit.to(like), goals
        self._blocks = system.exact if like.dtype == torch.float64 else system.quick
        low, high, unstable = (part.to(like) for part in (system.low, system.high, system.unstable))
        self._width = (high - low).clamp(min=_TINY)
        self._chord = high / self._width * unstable
        self._height = -low * self._chord
        self._signs = signs.to(like)
        self._free = unstable - self._signs.abs()
        self._on = self._signs.relu() + (system.low >= 0)
        self._upper = torch.addcmul(self._on, self._free, self._chord)
        self._offset = torch.cat([like[:0], *(block.offset[:, 0] for block in self._blocks)])
        self._coefficients, self._values = (torch.empty_like(goals.coefficients) for _ in range(2))
        self._rising, self._slopes, self._z, self.multipliers = (
            torch.empty_like(self._on) for _ in range(4)
        )

    @property
    def point(self) -> Tensor:
        """The inputs at which the latest `bound` is attained."""
        return self._values[: self._inputs]

    def bound(self, parameters: Tensor) -> Tensor:
        """The backward pass."""
        coefficients = self._coefficients.copy_(self._goals.coefficients)
        torch.addcmul(self._on, self._free, parameters, out=self._slopes)
        torch.mul(self._signs, parameters, out=self.multipliers).neg_()
        for block in reversed(self._blocks):
            a, own = coefficients[block.variables], block.neurons
            rising, slopes = torch.gt(a, 0, out=self._rising[own]), self._slopes[own]
            torch.lerp(self._upper[own], slopes, rising, out=slopes)
            multipliers = self.multipliers[own].addcmul_(a, slopes)
            block.transposed.add_product(multipliers, coefficients[block.reads])
        intercepts = self._values[self._inputs :]
        torch.addcmul(self._free, self._free, self._rising, value=-1, out=intercepts)
        intercepts *= self._height
        least, self._values[: self._inputs] = self._unit.minimize(coefficients[: self._inputs])
        lines = (coefficients[self._inputs :] * intercepts).sum(0)
        return self._goals.floor + least + lines + self._offset @ self.multipliers

    def gradient(self) -> Tensor:
        """That of the latest `bound`."""
        a = self._coefficients[self._inputs :]
        return self._forward() * (a.relu() * self._free - self._signs)

    def ascend(self, parameters: Tensor, steps: int) -> Ascended:
        top, best, parameters = self.bound(parameters), parameters.clone(), parameters.clone()
        a, split = self._coefficients[self._inputs :], self._signs.abs()
        # A price is of the size of its neuron's coefficient, or of a typical one.
        size = torch.addcmul(a.abs(), parameters, split)
        size += 0.1 * (size * self._width).mean(0) / self._width
        price_rates = (self._signs * size).mul_(-_PRICE_RATE / self._width)
        slope_rates = self._free * (_SLOPE_RATE / self._width)
        ceiling = split.div_(_TINY).add_(1)
        velocity, mean_z = torch.zeros_like(best), torch.zeros_like(best)
        for step in range(steps):
            z = self._forward()
            mean_z.lerp_(z, max(0.3, 1 / (step + 1)))
            rates = torch.addcmul(price_rates, slope_rates, self._rising)
            velocity.mul_(_MOMENTUM).addcmul_(rates, z)
            parameters.add_(velocity, alpha=_LAST_RATE ** (step / steps))
            value = self.bound(torch.minimum(parameters.relu_(), ceiling, out=parameters))
            better = value > top
            best.lerp_(parameters, better.to(best))
            top = torch.fmax(top, value)
        if steps and not better.all():
            self.bound(best)
        # A split removes the chord's height above the ReLU: at 0, and where the minimisers lay.
        slack = torch.addcmul(self._height, self._chord, mean_z).sub_(mean_z.relu_()).relu_()
        promise = slack.add_(self._height).mul_(a.neg().relu_().add_(size, alpha=1e-4))
        promise = promise.nan_to_num_(0).add_(_TINY).mul_(self._free)
        return Ascended(best, self.multipliers, promise, self.point)

    def _forward(self) -> Tensor:
        """The neurons' inputs at the minimiser. It starts from the intercepts that `bound` left."""
        for block in self._blocks:
            z = self._z[block.neurons].copy_(block.offset)
            block.matrix.add_product(self._values[block.reads], z)
            self._values[block.variables].addcmul_(z, self._slopes[block.neurons])
        return self._z


def first_parameters(system: System, count: int) -> Tensor:
    """The chord's slope, which lies between CROWN's two choices."""
    slopes = (system.high / (system.high - system.low)).nan_to_num(0).clamp(0, 1)
    return slopes.float().repeat(1, count)
