"""Planes above each ReLU that are tighter than its chord (Anderson et al., 2020).

The chord gives all of a row's entries one slope. With a slope for each entry, the plane can touch
the ReLU at the corner of the box where the goal is least. Nothing here needs to be right, as
`plane_offsets` lifts any plane as far as it must.
"""

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.duality import plane_offsets
from lightning_robust.networks.verification.branch.matrices import Matrix
from lightning_robust.networks.verification.branch.system import System

_TINY = 1e-30


class Planes:
    """Planes for a fork of a system. Each entry is a share of the row's, at first the chord's.

    Attributes:
        shares: For each layer (n, K), as its rows' values.
    """

    def __init__(self, system: System) -> None:
        self._system = system
        self._turning: list[_Turning] = []
        self.shares: list[Tensor] = []

    def copy_for(self, system: System) -> "Planes":
        other = Planes(system)
        other.shares = [shares.clone() for shares in self.shares]
        return other

    def install(self) -> None:
        """Give the system the planes in float64, with constants that hold in exact arithmetic."""
        system = self._system
        self._prepare()
        matrices = []
        for rows, shares in zip(system.rows, self.shares, strict=True):
            planes = rows.values * shares.nan_to_num(0).clamp_(0, 1)[:, None]
            matrices.append(rows.with_values(torch.cat([rows.values, planes], 1)))
        self._set(matrices, plane_offsets(system, matrices))

    def uninstall(self) -> None:
        """Free all memory but that of the shares."""
        self._turning = []
        self._system.matrices = self._system.rows
        self._system.offsets = self._system.neurons.offset

    def lower_at(self, point: Tensor, rate: float) -> None:
        """Turn the planes so that they sink at this point (V,).

        Until `install`, only float32 products with one column can follow.
        """
        self._prepare()
        pull = point / self._system.radii.float().clamp(min=_TINY) * rate
        offsets = [
            layer.turn(shares, pull, rate)
            for layer, shares in zip(self._turning, self.shares, strict=True)
        ]
        self._set([layer.matrix for layer in self._turning], torch.cat(offsets))

    def _prepare(self) -> None:
        system = self._system
        if not self._turning:
            self._turning = [
                _Turning(rows, system.radii, system.neurons.offset[layer.neurons])
                for layer, rows in zip(system.layers, system.rows, strict=True)
            ]
        self.shares = self.shares or [layer.first_shares() for layer in self._turning]

    def _set(self, matrices: list[Matrix], offsets: Tensor) -> None:
        self._system.matrices = matrices
        self._system.offsets = torch.cat([self._system.neurons.offset, offsets], 1)


class _Turning:
    """One layer's planes in float32."""

    def __init__(self, rows: Matrix, radii: Tensor, offset: Tensor) -> None:
        self.matrix = rows.with_values(rows.values.float().repeat(1, 2, 1))
        self._values, self._planes = self.matrix.values.unbind(1)
        self._signs = self._values.sign()
        self._weights = self._values.abs().mul_(rows.met(radii.float()))
        self._total = self._weights.sum(1, keepdim=True).clamp(min=_TINY)
        self._offset = offset.float()
        # A plane is lowest if it touches both 0 and z, which fixes the sum of its weights.
        self._balanced = ((self._total + self._offset) / 2).clamp(min=0).minimum(self._total)
        self._drift = torch.zeros_like(self._total)

    def first_shares(self) -> Tensor:
        return (self._balanced / self._total).repeat(1, self._values.shape[1])

    def turn(self, shares: Tensor, pull: Tensor, rate: float) -> Tensor:
        """Move the shares in place, and return the planes' rough constants."""
        shares.addcmul_(self._signs, self.matrix.met(pull), value=-1)
        shift = self._drift * rate
        # One of Newton's steps towards the balance, from the last shift.
        trial = shares + shift
        inside = trial.clamp(0, 1)
        slope = self._weighted(torch.eq(trial, inside, out=trial))
        shift -= (self._weighted(inside) - self._balanced) / slope.maximum(0.1 * self._total)
        self._drift = shift / rate
        shares.add_(shift).clamp_(0, 1)
        torch.mul(shares, self._values, out=self._planes)
        used = torch.mul(shares, self._weights, out=inside).sum(1, keepdim=True)
        return used.maximum(self._offset + self._total - used)

    def _weighted(self, terms: Tensor) -> Tensor:
        return terms.mul_(self._weights).sum(1, keepdim=True)
