"""Cuts from proved leaves (BICCOS, Zhou et al., 2024).

A leaf's proof seldom needs all of its splits. Those that it needs are a set of signs that no
counterexample has. A leaf with all of them is closed, and one that lacks a single one gets the
opposite sign there.
"""

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.cells import ACTIVE, INACTIVE, WHOLE
from lightning_robust.networks.verification.branch.system import System

MOST_CUTS = 256


class Cuts:
    """The latest cuts, as rows of signs: 1 for active, -1 for inactive and 0 for either."""

    def __init__(self, system: System) -> None:
        self._is_relu = system.is_relu
        self._signs = system.radii.new_zeros(0, system.size, dtype=torch.float32)

    def __len__(self) -> int:
        return len(self._signs)

    def learn(self, cells: Tensor, needed: Tensor) -> None:
        """From proved leaves' cells (n, B), and those that their proofs need."""
        shorter = (needed != cells).any(0) & ((needed == WHOLE) | self._is_relu).all(0)
        new = self._signs_of(needed[:, shorter]).T
        new = new[new.abs().sum(1).argsort()[: MOST_CUTS // 16]]
        self._signs = torch.cat([new, self._signs])[:MOST_CUTS]

    def apply(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The cells (n, B) with the signs that the cuts imply, and (B,), the leaves that close."""
        signs = self._signs_of(cells)
        # A sign that is open counts 1 here, and an opposite one 2. The sums are of small integers.
        lacking = self._signs.abs().sum(1, keepdim=True) - self._signs @ signs
        excluded = (self._signs.T @ (lacking == 1).float()) * (signs == 0)
        implied = (excluded > 0) * INACTIVE + (excluded < 0) * ACTIVE
        return cells + implied, (lacking == 0).any(0)

    def _signs_of(self, cells: Tensor) -> Tensor:
        return ((cells == ACTIVE).float() - (cells == INACTIVE).float()) * self._is_relu
