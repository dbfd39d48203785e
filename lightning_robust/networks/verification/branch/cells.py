"""The pieces that each neuron's range can be split into, and what holds its curve on each.

Cell 0 is the whole range, and the halves of cell c are 2c + 1 and 2c + 2. A ReLU is cut once, at
0. Any other curve is cut in the middle, a few times over.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph.curves import RELU, Curve
from lightning_robust.networks.graph.precision import EPS
from lightning_robust.networks.verification.linear import relaxations
from lightning_robust.networks.verification.linear.relaxations import Range

WHOLE, INACTIVE, ACTIVE = 0, 1, 2
_MOST_CUTS = 6  # A cell's number then fits a signed byte.
_CURVED_CELLS = 2**15


class Cells(NamedTuple):
    """(n, cells) each. For z in [low, high], a neuron's output lies between the two lines.

    A ReLU's output also lies above z, which only matters in its whole cell.
    """

    low: Tensor
    high: Tensor
    lower_slope: Tensor
    lower_shift: Tensor
    upper_slope: Tensor
    upper_shift: Tensor

    @classmethod
    def of(cls, curve: Curve, z: Range, cuts: int) -> "Cells":
        """From ranges (n, 1). A ReLU's table is filled up to the size of the others'."""
        if curve is RELU:
            return cls(*(functional.pad(part, (0, 2 ** (cuts + 1) - 4)) for part in _of_relu(z)))
        levels = [z]
        for _ in range(cuts):
            low, high = levels[-1]
            middle = levels[-1].middle
            halves = (torch.stack(ends, 2).flatten(1) for ends in ((low, middle), (middle, high)))
            levels.append(Range(*halves))
        cells = Range(*(torch.cat(ends, 1) for ends in zip(*levels, strict=True)))
        return cls(*cells, *relaxations.curve_lines(curve, cells))

    def gap(self, is_relu: Tensor) -> Tensor:
        """The height of a ReLU's chord, or the mean distance between another curve's lines."""
        slope = self.upper_slope - self.lower_slope
        mean = self.upper_shift - self.lower_shift + slope * (self.low + self.high) / 2
        return self.upper_shift.where(is_relu, mean)

    def pick(self, cells: Tensor) -> "Cells":
        """(n, B) each, from each neuron's cell (n, B), int64."""
        return Cells(*(part.gather(1, cells) for part in self))


def cuts_for(curved_neurons: int) -> int:
    """How many times over a range can be cut, so that the tables stay small."""
    if not curved_neurons:
        return 1
    return max(2, min(_MOST_CUTS, (_CURVED_CELLS // curved_neurons).bit_length() - 2))


def _of_relu(z: Range) -> Cells:
    """A half that the range does not reach is the range's nearest end."""
    chord = relaxations.chord_slope(z)
    height = relaxations.chord_height(z, chord) + 4 * EPS * z.magnitude * z.unstable
    zero = torch.zeros_like(chord)
    cut = zero.clamp(z.low, z.high)
    always = (z.low >= 0).to(chord)
    ever = (z.high > 0).to(chord)
    by_cell = [
        Cells(z.low, z.high, always, zero, chord, height),
        Cells(z.low, cut, always, zero, always, zero),
        Cells(cut, z.high, ever, zero, ever, zero),
    ]
    return Cells(*(torch.cat(parts, 1) for parts in zip(*by_cell, strict=True)))
