"""Planes above each ReLU that are tighter than its chord (Anderson et al., 2020).

The chord gives all of a row's entries one slope. With a slope for each entry, the plane can touch
the ReLU at the corner of the box where the goal is least. Nothing here needs to be right, as
`plane_offsets` lifts any plane as far as it must.
"""

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.duality import plane_offsets
from lightning_robust.networks.verification.branch.system import System, Wiring

_TINY = 1e-30


class Planes:
    """Planes for a fork of a system. Each entry is a share of the row's, at first the chord's."""

    def __init__(self, system: System, wiring: Wiring) -> None:
        self._system = system
        self._wiring = wiring
        self._entries = system.entries
        self._values = system.entries.values.float()
        self._signs = self._values.sign()
        self._radii = system.radii.float().clamp(min=_TINY)
        self._weights = self._values.abs() * self._radii[self._entries.columns]
        self._total = self._row_sums(self._weights).clamp(min=_TINY)
        self._offset = system.neurons.offset[:, 0].float()
        # A plane is lowest if it touches both 0 and z, which fixes the sum of its weights.
        self._balanced = ((self._total + self._offset) / 2).clamp(min=0).minimum(self._total)
        self.shares = (self._balanced / self._total)[self._entries.rows]
        self._drift = torch.zeros_like(self._total)

    def lower_at(self, point: Tensor, rate: float) -> None:
        """Turn the planes so that they sink at this point (V,). Only float32 products follow."""
        rows = self._entries.rows
        pull = (point / self._radii * rate).index_select(0, self._entries.columns)
        moved = self.shares.addcmul_(self._signs, pull, value=-1)
        shift = self._drift * rate
        for _ in range(2):  # Newton's steps towards the balance, from the last shift.
            trial = moved + shift.index_select(0, rows)
            shares = trial.clamp(0, 1)
            excess = self._row_sums(shares * self._weights) - self._balanced
            free = self._row_sums(torch.eq(trial, shares, out=trial).mul_(self._weights))
            shift -= excess / free.maximum(0.1 * self._total)
        self._drift = shift / rate
        moved.add_(shift.index_select(0, rows)).clamp_(0, 1)
        used = self._row_sums(self.shares * self._weights)
        # With no float64 matrix, nothing can be proved with these rough constants.
        both = torch.cat([self._values, self.shares * self._values])
        self._set(self._wiring.filled(both), used.maximum(self._offset + self._total - used))

    def install(self) -> None:
        """Give the system the planes in float64, with constants that hold in exact arithmetic."""
        values = self._entries.values
        planes = values * self.shares.nan_to_num(0).clamp(0, 1)
        both = torch.cat([values, planes])
        self._set(self._wiring.filled(both, both.float()), plane_offsets(self._system, planes))

    def uninstall(self) -> None:
        """Free the matrix's memory."""
        self._system.wiring = self._wiring

    def _set(self, wiring: Wiring, offsets: Tensor) -> None:
        self._system.wiring = wiring
        self._system.offsets = torch.cat([self._system.neurons.offset, offsets[:, None]], 1)

    def _row_sums(self, terms: Tensor) -> Tensor:
        return self._entries.row_sums(terms, self._system.size)
