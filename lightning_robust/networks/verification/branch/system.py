"""One example's network with its settled neurons folded away: the system that branching works on.

Its variables are the standardised inputs, then a residual for each neuron that remains:

    residual = curve(z) - slope * z - middle,    where z is a row over the earlier variables.

Tensors have one row for each variable or neuron, and one column for each subproblem.
"""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.graph.curves import RELU, Curve
from lightning_robust.networks.verification.branch.cells import ACTIVE, INACTIVE, Cells, cuts_for
from lightning_robust.networks.verification.branch.matrices import Matrix
from lightning_robust.networks.verification.linear.relaxations import Range
from lightning_robust.networks.verification.linear.steps import Step
from lightning_robust.threat.enclosure import UnitSet


class Layer(NamedTuple):
    """The neurons of one step: their places in the system, and in the step."""

    step: Step
    curve: Curve
    neurons: slice
    places: Tensor


class Goals(NamedTuple):
    """K values, each at least `coefficients · variables + floor`: (V, K) and (K,)."""

    coefficients: Tensor
    floor: Tensor

    def pick(self, columns: Tensor | slice) -> "Goals":
        return Goals(self.coefficients[:, columns], self.floor[columns])

    def float(self) -> "Goals":
        return Goals(self.coefficients.float(), self.floor.float())


@dataclass(frozen=True)
class Neurons:
    """(n, 1) each. A neuron's z lies within `error` of its row's product plus `offset`.

    Attributes:
        rounding: A part of the error, for any float64 sum in which a multiple of the row is a term.
        radius: A bound on the residual's magnitude.
    """

    offset: Tensor
    error: Tensor
    rounding: Tensor
    slope: Tensor
    middle: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor


class System:
    """Layers of neurons over the unit set.

    A fork can have a plane above each ReLU's output. Multipliers and products then have two rows
    for each neuron, and are (n, ways, B).

    Attributes:
        rows: For each layer, those of its neurons.
        matrices: The same, with the planes if there are any.
        offsets: (n, ways). The constants of the rows and the planes.
        is_empty: Whether the ranges have shown that no point is left.
    """

    def __init__(
        self, inputs: int, unit: UnitSet, layers: list[Layer], neurons: Neurons, rows: list[Matrix]
    ) -> None:
        self.inputs = inputs
        self.unit = unit
        self.layers = layers
        self.neurons = neurons
        self.rows = rows
        self.size = len(neurons.low)
        self.radii = torch.cat([neurons.low.new_ones(inputs), neurons.radius[:, 0]])
        self.is_relu = torch.zeros_like(neurons.low, dtype=torch.bool)
        for layer in layers:
            self.is_relu[layer.neurons] = layer.curve is RELU
        self.is_empty = False

        self.cuts = cuts_for(int((~self.is_relu).sum()))
        self.cells = Cells(*neurons.low.new_zeros(6, self.size, 2 ** (self.cuts + 1) - 1))
        for layer in layers:
            self._update_cells(layer)
        self._first_gaps = self._gaps()

        self.offsets = neurons.offset
        self.matrices = rows

    @property
    def terms(self) -> int:
        return sum(matrix.values.numel() for matrix in self.rows)

    @property
    def ways(self) -> int:
        return self.offsets.shape[1]

    @property
    def has_planes(self) -> bool:
        return self.ways == 2

    @property
    def open(self) -> Tensor:
        """(n, 1), bool: the neurons that their lines do not give exactly."""
        z = Range(self.neurons.low, self.neurons.high)
        return z.unstable | ~self.is_relu

    def fork(self) -> "System":
        """The same rows, with ranges and planes of its own."""
        other = copy.copy(self)
        low, high = self.neurons.low.clone(), self.neurons.high.clone()
        other.neurons = replace(self.neurons, low=low, high=high)
        other.cells = Cells(*(part.clone() for part in self.cells))
        return other

    def before(self, depth: int) -> "System":
        """Its first layers, with the same ranges."""
        size = self.layers[depth].neurons.start
        other = copy.copy(self)
        other.size = size
        other.layers = self.layers[:depth]
        other.rows = other.matrices = self.rows[:depth]
        other.neurons = Neurons(*(part[:size] for part in vars(self.neurons).values()))
        other.cells = Cells(*(part[:size] for part in self.cells))
        other.radii = self.radii[: self.inputs + size]
        other.is_relu = self.is_relu[:size]
        other.offsets = other.neurons.offset
        return other

    def halves(self, neuron: int) -> list["System"]:
        """Forks in which the neuron's range is one of its two halves."""
        halves = [self.fork(), self.fork()]
        for half, cell in zip(halves, (INACTIVE, ACTIVE), strict=True):
            ends = torch.stack([self.cells.low[neuron, cell], -self.cells.high[neuron, cell]])
            half.narrow(torch.tensor([neuron], device=ends.device), ends)
        return halves

    def narrow(self, neurons: Tensor, bounds: Tensor) -> None:
        """Take lower bounds on the goals of `goals_on` into the ranges."""
        floors, ceilings = bounds[:, None].chunk(2)
        low, high = self.neurons.low.clone(), self.neurons.high.clone()
        low[neurons] = floors
        high[neurons] = -ceilings
        self._narrow(Range(low, high), torch.ones_like(self.is_relu))

    def narrow_to(self, other: "System") -> None:
        """Take over the ReLUs' ranges. Other curves keep theirs, as leaves name parts of them."""
        self._narrow(Range(other.neurons.low, other.neurons.high), self.is_relu)

    def slack_left(self) -> Tensor:
        """(n, 1): the share of its first slack that each neuron has in its present range."""
        return (self._gaps() / self._first_gaps).nan_to_num(1).clamp(0, 1)

    def _gaps(self) -> Tensor:
        return Cells(*(part[:, :1] for part in self.cells)).gap(self.is_relu)

    def _narrow(self, z: Range, which: Tensor) -> None:
        neurons = self.neurons
        low, high = z.within(Range(neurons.low, neurons.high))
        if (low > high).any():
            self.is_empty = True
            return
        changed = which & ((low > neurons.low) | (high < neurons.high))
        neurons.low.copy_(low.where(changed, neurons.low))
        neurons.high.copy_(high.where(changed, neurons.high))
        for layer in self.layers:
            if changed[layer.neurons].any():
                self._update_cells(layer)

    def variables(self, layer: Layer) -> slice:
        return slice(self.inputs + layer.neurons.start, self.inputs + layer.neurons.stop)

    def _update_cells(self, layer: Layer) -> None:
        z = Range(self.neurons.low[layer.neurons], self.neurons.high[layer.neurons])
        for table, part in zip(self.cells, Cells.of(layer.curve, z, self.cuts), strict=True):
            table[layer.neurons] = part

    def goals_on(self, neurons: Tensor) -> Goals:
        """Each of these neurons' z, and then each one's -z."""
        rows = self.radii.new_zeros(len(neurons), len(self.radii))
        for layer, matrix in zip(self.layers, self.rows, strict=True):
            own = ((neurons >= layer.neurons.start) & (neurons < layer.neurons.stop)).nonzero()
            rows[own[:, 0], : matrix.width] = matrix.dense_rows(
                neurons[own[:, 0]] - layer.neurons.start
            )
        offset = self.neurons.offset[neurons, 0]
        error = self.neurons.error[neurons, 0]
        floor = torch.cat([offset - error, -offset - error])
        return Goals(torch.cat([rows, -rows]).T.contiguous(), floor)

    def evaluate(self, points: Tensor) -> Tensor:
        """All variables at these inputs, in float32 and without the errors."""
        values = torch.cat([points, points.new_zeros(self.size, points.shape[1])])
        offset, slope, middle = (
            part.float() for part in (self.neurons.offset, self.neurons.slope, self.neurons.middle)
        )
        for layer, matrix in zip(self.layers, self.rows, strict=True):
            own = layer.neurons
            z = (matrix @ values)[:, 0] + offset[own]
            values[self.variables(layer)] = layer.curve.function(z) - slope[own] * z - middle[own]
        return values
