"""Good multipliers for a batch of subproblems, by ascent on α and β (Wang et al., 2021).

Nothing here proves anything, so float32 will do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.cells import WHOLE, Cells
from lightning_robust.networks.verification.branch.duality import Proof
from lightning_robust.networks.verification.branch.system import Goals, System

# A parameter moves by its rate times its neuron's input, as a share of that input's range.
_SLOPE_RATE = 0.6
_SHARE_RATE = 0.2
_PRICE_RATE = 2.0
_WEIGHT_RATE = 0.7
_MEMORY = 0.6
_LAST_RATE = 0.35  # The rates fall to this share of themselves.
_SMOOTHING = 0.1
_TINY = 1e-30


class Parameters(NamedTuple):
    """What the ascent moves, with a column for each subproblem.

    Attributes:
        slopes: (n, B), α. That of a ReLU's lower line.
        shares: (n, B). How much of its upper line is the plane, and not the chord.
        prices: (n, B), β. That of leaving a cell: upwards if positive, and otherwise downwards.
        weights: (R, B). Those of the rows that are taken to be at most 0.
    """

    slopes: Tensor
    shares: Tensor
    prices: Tensor
    weights: Tensor

    @classmethod
    def first(cls, system: System, weights: Tensor) -> "Parameters":
        """The chord's slope lies between CROWN's two choices."""
        slopes = system.neurons.slope.float().clamp(0, 1).repeat(1, weights.shape[1])
        return cls(slopes, torch.zeros_like(slopes), torch.zeros_like(slopes), weights.float())

    @classmethod
    def like(cls, proof: Proof, cells: Cells, weights: Tensor) -> "Parameters":
        """Those that give the multipliers of a proof that used no planes."""
        slopes = (proof.pulls / proof.prices).nan_to_num(0).clamp(0, 1)
        prices = proof.pulls - proof.prices * slopes.where(proof.prices > 0, cells.upper_slope)
        return cls(
            slopes.float(), torch.zeros_like(slopes).float(), prices.float(), weights.float()
        )

    def clone(self) -> "Parameters":
        return Parameters(*(part.clone() for part in self))


class Ascended(NamedTuple):
    """The best parameters that were met, their bounds, and whether those are above the first."""

    parameters: Parameters
    bounds: Tensor
    rose: Tensor


class Objective(NamedTuple):
    """Each column bounds its goal plus a weighted sum of the rows, as in `duality.combined`.

    Attributes:
        row_scale: How far below 0 the rows reach, if that is not the size of the bounds.
    """

    goals: Goals | None
    rows: Goals
    row_scale: float | None = None

    def pick(self, columns: Tensor) -> "Objective":
        return self._replace(goals=self.goals and self.goals.pick(columns))

    def float(self) -> "Objective":
        return self._replace(goals=self.goals and self.goals.float(), rows=self.rows.float())


class Ascent:
    """The linear relaxation of each column's subproblem, in the precision of the objective.

    Args:
        cells: (n, B), int64.

    Attributes:
        multipliers: Those of the latest `bound`, as `prove` takes them.
        values: (V, B). The variables at the latest relaxed minimiser.
    """

    def __init__(self, system: System, objective: Objective, cells: Tensor) -> None:
        like = objective.rows.floor
        self._system = system
        self._goals = objective.goals
        self._rows = objective.rows
        self._row_scale = objective.row_scale
        self._unit = system.unit.to(like)
        self._cells = Cells(*(part.to(like) for part in system.cells)).pick(cells)
        neurons = system.neurons
        self._width = (neurons.high - neurons.low).to(like).clamp(min=_TINY)
        self._slope = neurons.slope.to(like)
        self._middle = neurons.middle.to(like)
        self._height = 2 * neurons.radius.to(like) + _TINY
        self._free = (cells == WHOLE).to(like).mul_((system.is_relu & system.open).to(like))
        self._is_halvable = (cells < 2**system.cuts - 1) & ~system.is_relu
        # A split ReLU keeps its α, so that a child's first bound is no worse than its parent's.
        self._is_relu = system.is_relu.to(like)
        self._lower_slope = self._cells.lower_slope * (1 - self._is_relu) - self._slope
        self._lower_shift = self._cells.lower_shift - self._middle

        size, count = cells.shape
        self.multipliers = like.new_zeros(size, system.ways, count)
        self.values = like.new_zeros(system.inputs + size, count)
        self._products = torch.zeros_like(self.multipliers)
        # For each neuron: the coefficient on its residual, and the line that stands in for that.
        self._coefficients = torch.zeros_like(self.values)
        self._input_slopes, self._a = self._coefficients.split([system.inputs, size])
        self._rising, self._slopes, self._shares, self._shifts = like.new_zeros(4, size, count)
        self._means = torch.zeros_like(self._products)
        self._momentum = torch.zeros_like(self._products)
        self._steps = 0

    @property
    def point(self) -> Tensor:
        """The inputs at the latest relaxed minimiser."""
        return self.values[: self._system.inputs]

    def bound(self, parameters: Parameters) -> Tensor:
        """The backward pass."""
        system, cells = self._system, self._cells
        start, floor = self._start(parameters.weights)
        lower_slope = torch.addcmul(self._lower_slope, self._is_relu, parameters.slopes)
        shares = parameters.shares * self._free
        chords = 1 - shares
        upper_slope = (cells.upper_slope * chords).sub_(self._slope)
        flat = self.multipliers.flatten(0, 1)
        self._coefficients.copy_(start)
        for layer, matrix in reversed(list(zip(system.layers, system.matrices, strict=True))):
            own = layer.neurons
            a = self._a[own]
            rising = torch.gt(a, 0, out=self._rising[own])
            slopes = torch.lerp(upper_slope[own], lower_slope[own], rising, out=self._slopes[own])
            torch.addcmul(parameters.prices[own], a, slopes, out=self.multipliers[own, 0])
            if system.has_planes:
                torch.mul(a.clamp(max=0), shares[own], out=self.multipliers[own, 1])
            matrix.add_transposed(self.multipliers[own], self._coefficients)
        torch.addcmul(shares, shares, self._rising, value=-1, out=self._shares)
        upper_shift = chords.mul_(cells.upper_shift).sub_(self._middle)
        torch.lerp(upper_shift, self._lower_shift, self._rising, out=self._shifts)
        ends = torch.maximum(parameters.prices * cells.low, parameters.prices * cells.high)
        lines = ends.neg_().addcmul_(self._a, self._shifts).sum(0)
        if self._unit.low is None:
            self._reach = self._input_slopes.abs().sum(0)
            least = -self._reach
        else:
            least, self.values[: system.inputs] = self._unit.minimize(self._input_slopes)
        lines -= system.neurons.error[:, 0].to(flat) @ self.multipliers[:, 0].abs()
        return floor + least + lines + system.offsets.flatten().to(flat) @ flat

    def ascend(self, parameters: Parameters, steps: int, rate: Tensor) -> Ascended:
        """Take some steps, at a rate (B,) for each column."""
        first = top = self.bound(parameters)
        best = parameters.clone()
        parameters = parameters.clone()
        self.prepare(parameters, top)
        for step in range(steps):
            self.step(parameters, rate * _LAST_RATE ** (step / steps))
            value = self.bound(parameters)
            better = (value > top).to(value)
            for kept, latest in zip(best, parameters, strict=True):
                kept.lerp_(latest, better)
            top = torch.fmax(top, value)
        self.bound(best)
        return Ascended(best, top, top > first)

    def prepare(self, parameters: Parameters, bounds: Tensor) -> None:
        """Set the rates, from the latest `bound`."""
        # A price is of the size of its neuron's coefficient, or of a typical one.
        self._size = self._a.abs().add_(parameters.prices.abs())
        self._size += 0.1 * (self._size * self._width).mean(0) / self._width
        self._price_rates = self._size * (_PRICE_RATE / self._width)
        self._row_rate = _WEIGHT_RATE / (self._row_scale or bounds.abs() + _TINY)

    def step(self, parameters: Parameters, rate: Tensor | float) -> None:
        """Move the parameters in place, along the gradient of the latest `bound`."""
        cells = self._cells
        self._forward()
        self._steps += 1
        self._means.lerp_(self._products, max(0.3, 1 / self._steps))
        self._momentum.lerp_(self._products, 1 - _MEMORY)
        weight = 1 - _MEMORY**self._steps
        z = self._momentum[:, 0] / weight
        rate = rate * weight
        parameters.slopes.addcmul_(self._rising, z * (rate * _SLOPE_RATE / self._width)).clamp_(
            0, 1
        )
        if self._system.has_planes:
            saved = torch.addcmul(cells.upper_shift, cells.upper_slope, z)
            saved.sub_(self._momentum[:, 1], alpha=1 / weight)
            saved.addcmul_(saved, self._rising, value=-1)
            rates = (rate * _SHARE_RATE) / self._height
            parameters.shares.addcmul_(saved, rates).clamp_(0, 1)
        rates = self._price_rates * rate
        prices = parameters.prices.addcmul_(rates, z)
        prices -= prices.clamp(rates * cells.low, rates.mul_(cells.high))
        if len(parameters.weights) > (self._goals is None):
            rows = torch.addmm(self._rows.floor[:, None], self._rows.coefficients.T, self.values)
            if self._goals is None:
                rows -= (parameters.weights * rows).sum(0)
            change = (rows * self._row_rate).clamp_(-_WEIGHT_RATE, _WEIGHT_RATE).mul_(rate)
            parameters.weights.mul_(change.exp_())
            if self._goals is None:
                parameters.weights.clamp_(min=1e-4).div_(parameters.weights.sum(0))

    def gradients(self) -> tuple[Tensor, Tensor]:
        """Each z at the minimiser of the latest `bound`, and the gradient in the slopes."""
        self._forward()
        z = self._products[:, 0]
        return z, z * self._a.relu() * self._is_relu

    def promise(self) -> Tensor:
        """(n, B): about what a split of each neuron would gain, and 0 where there can be none."""
        cells, z = self._cells, self._means[:, 0]
        # A split removes the chord's height above the ReLU: at 0, and where the minimisers lay.
        height = cells.upper_shift
        chord = torch.addcmul(height, cells.upper_slope, z)
        slack = (chord - z.relu()).relu_().add_(height)
        weight = self._a.neg().relu_().add_(self._size, alpha=1e-4)
        promise = (slack * weight).nan_to_num_(0).add_(_TINY).mul_(self._free)
        if self._system.cuts == 1:
            return promise
        curved = (cells.gap(self._system.is_relu).relu() * self._a.abs()).nan_to_num_(0) + _TINY
        return promise + curved * self._is_halvable

    def importance(self) -> Tensor:
        """(n,): how much the bounds owe to each neuron's slack."""
        gaps = self._cells.gap(self._system.is_relu).relu()
        return (gaps * self._size).nan_to_num_(0, 0, 0).mean(1) + _TINY

    def _start(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients and the floor of each column's whole objective."""
        rows = self._rows
        if self._goals is None:
            if len(weights) == 1:
                return rows
            return rows.coefficients @ weights, rows.floor @ weights
        if not len(weights):
            return self._goals
        coefficients = torch.addmm(self._goals.coefficients, rows.coefficients, weights)
        return coefficients, self._goals.floor + rows.floor @ weights

    def _forward(self) -> None:
        """The rows and the planes at the minimiser of the latest `bound`."""
        system = self._system
        if self._unit.low is None:
            # An input whose slope is near 0 is left inside, which steadies the gradient.
            scale = -system.inputs / (_SMOOTHING * self._reach + _TINY)
            torch.mul(self._input_slopes, scale, out=self.values[: system.inputs]).clamp_(-1, 1)
        offsets = system.offsets.to(self.values)[:, :, None]
        for layer, matrix in zip(system.layers, system.matrices, strict=True):
            own = layer.neurons
            products = torch.add(matrix @ self.values, offsets[own], out=self._products[own])
            residuals = self.values[system.variables(layer)]
            torch.addcmul(self._shifts[own], self._slopes[own], products[:, 0], out=residuals)
            if system.has_planes:
                residuals.addcmul_(self._shares[own], products[:, 1])
