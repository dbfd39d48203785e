"""One example's network with its stable neurons folded away: the system that branching works on.

Its variables are the standardised inputs, then the outputs of the ReLUs that remain. Tensors have
one row for each variable or neuron, and one column for each subproblem.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_robust.networks.verification.branch.matrices import Matrix
from lightning_robust.threat.enclosure import UnitSet


@dataclass(frozen=True)
class Rows:
    """Values that lie within `error` of `matrix @ variables + offset`.

    The error also covers the rounding of any float64 sum in which a multiple of the row is a term.
    """

    matrix: sparse.csr_array
    offset: np.ndarray
    error: np.ndarray

    def __len__(self) -> int:
        return len(self.offset)

    def signed(self, rows: np.ndarray, signs: np.ndarray) -> "Rows":
        matrix = sparse.csr_array(self.matrix[rows].multiply(signs[:, None]))
        return Rows(matrix, self.offset[rows] * signs, self.error[rows])


class Block(NamedTuple):
    """A layer's rows on the device, with the variables that they read and their own places."""

    reads: slice
    variables: slice
    neurons: slice
    matrix: Matrix
    transposed: Matrix
    offset: Tensor

    @classmethod
    def of(cls, rows: Rows, inputs: int, like: Tensor) -> "Block":
        start, count = rows.matrix.shape[1], len(rows)
        first = int(rows.matrix.indices.min(initial=start - 1))
        matrix = rows.matrix[:, first:]
        places = (
            slice(first, start),
            slice(start, start + count),
            slice(start - inputs, start - inputs + count),
        )
        offset = torch.from_numpy(rows.offset).to(like)[:, None]
        return cls(*places, Matrix(matrix, like), Matrix(matrix.T, like), offset)


@dataclass(frozen=True)
class System:
    """Layers of ReLUs over the unit set. `low` and `high`, (n, 1), bound the ReLUs' inputs."""

    inputs: int
    unit: UnitSet
    layers: list[Rows]
    exact: list[Block]
    quick: list[Block]
    low: Tensor
    high: Tensor

    @classmethod
    def of(
        cls, inputs: int, unit: UnitSet, layers: list[Rows], low: Tensor, high: Tensor
    ) -> "System":
        exact, quick = ([Block.of(r, inputs, like) for r in layers] for like in (low, low.float()))
        return cls(inputs, unit.to(low), layers, exact, quick, low[:, None], high[:, None])

    @property
    def neurons(self) -> int:
        return len(self.low)

    @property
    def unstable(self) -> Tensor:
        return (self.low < 0) & (self.high > 0)

    @cached_property
    def error(self) -> Tensor:
        errors = np.concatenate([np.zeros(0), *(rows.error for rows in self.layers)])
        return torch.from_numpy(errors).to(self.low)

    def before(self, layer: int) -> "System":
        """The layers that come before this one. They share their bounds with the whole."""
        stop = self.exact[layer].neurons.start
        parts = {name: getattr(self, name)[:layer] for name in ("layers", "exact", "quick")}
        return replace(self, **parts, low=self.low[:stop], high=self.high[:stop])

    def evaluate(self, points: Tensor) -> Tensor:
        """All variables at these inputs, in float32 and without the errors."""
        values = torch.cat([points, points.new_empty(self.neurons, points.shape[1])])
        for block in self.quick:
            z = values[block.variables].copy_(block.offset)
            block.matrix.add_product(values[block.reads], z)
            z.relu_()
        return values
