"""Budgets around a network's inputs. `TableRegion` says which raw rows are valid."""

import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lightning_robust.threat.budgets import locate, nearest_option
from lightning_robust.threat.enclosure import Enclosure, round_outward
from lightning_robust.threat.geometry import Geometry
from lightning_robust.threat.model import Threat
from lightning_robust.threat.randomness import Randomness
from lightning_robust.threat.table import TableRegion
from lightning_robust.threat.units import EPS, Units


class BudgetGeometry(Geometry):
    """A search moves freely in the box around the valid rows, and `project` rounds to one.

    Attributes:
        down, up: (N, d). How far each feature moves for a unit of radius, in the network's units.
        stepwise: (d,), bool. The integers and the categories.
    """

    def __init__(self, center: Tensor, threat: Threat, units: Units) -> None:
        self.center = center
        self.units = units
        self.budgets = locate(threat.budgets, None, center.shape[1])
        values, slack = self._raw(center)
        examples = values.reshape(len(values), *(units.shape or [1]))
        self.table = TableRegion(examples, threat, slack=slack)
        self.radii = np.full(len(center), threat.radius)
        self._ends = self.ends(self.radii)
        # A category is farthest at radius 1.
        least, most = self.table.hull(1.0)
        switching = np.isin(np.arange(center.shape[1]), list(self.table.choices))
        self.stepwise = torch.from_numpy(switching | self.table.integer).to(units.device)
        down = np.where(switching, values - least, self.table.down)
        up = np.where(switching, most - values, self.table.up)
        self.down, self.up = (units.to_working(units.exact(way) / units.std) for way in (down, up))

    def extent(self) -> tuple[Tensor, Tensor]:
        return self._ends

    def rows(self, rows: Tensor | slice) -> Self:
        part = copy.copy(self)
        chosen = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        part.table = self.table[chosen]
        part.radii = self.radii[chosen]
        part._ends = (self.low[rows], self.high[rows])
        for name in ("center", "down", "up"):
            setattr(part, name, getattr(self, name)[rows])
        return part

    def at(self, radii: Tensor) -> Self:
        other = copy.copy(self)
        other.radii = radii.cpu().double().numpy()
        other._ends = self.ends(other.radii)
        return other

    def ends(self, radii: np.ndarray) -> tuple[Tensor, Tensor]:
        """The least and greatest value of each feature, in the inputs' precision."""
        low, high = map(self._stored, self.table.hull(radii))
        return low.minimum(self.center), high.maximum(self.center)

    def enclosure(self, precision: torch.dtype) -> Enclosure:
        units = self.units
        center = units.exact(self.center)
        least, most = self.table.hull(self.radii)
        low = units.from_raw(least)
        high = units.from_raw(most)
        sizes = low.abs() + high.abs() + (units.mean / units.std).abs()
        if not units.is_normalized:  # Integers and categories may be indices, so they stay exact.
            is_exact = self.stepwise.to(sizes.device) & (sizes < 2**53)
            sizes = sizes.masked_fill(is_exact, 0)
        # A budget too small for float64 to hold still moves real points.
        steps = np.maximum(self.table.down, self.table.up) * self.radii[:, None]
        moves = units.exact((steps > self.table.integer / 2) | (least < most)) > 0
        low = torch.where(moves, center.minimum(low - 8 * EPS * sizes), center)
        high = torch.where(moves, center.maximum(high + 8 * EPS * sizes), center)
        return Enclosure(*round_outward(low, high, precision))

    def distances(self, points: Tensor) -> Tensor:
        raw, slack = self._raw(points)
        if self.units.is_normalized:
            within = raw.clip(self.table.floor, self.table.ceiling)
            raw = np.where(np.abs(raw - within) <= slack, within, raw)
        return self.units.exact(self.table.distances(raw))

    def project(self, points: Tensor) -> Tensor:
        points = self.units.to_working(points).clamp(self.low, self.high)
        if not self.stepwise.any():
            return points
        raw = self.units.to_raw(points.detach()).cpu().numpy()
        valid = self._stored(self.table.project(raw, self.radii)).clamp(self.low, self.high)
        return torch.where(self.stepwise, valid, points)

    def step(self, points: Tensor, gradient: Tensor, length: float | Tensor) -> Tensor:
        change = points - self.center
        rates = torch.where(change > 0, self.up, self.down)
        used = torch.where(rates > 0, change / rates, 0) + gradient.sign() * length
        moved = torch.addcmul(self.center, used, torch.where(used > 0, self.up, self.down))
        return moved.clamp_(self.low, self.high)

    def sample(self, randomness: Randomness, stream: int, n: int) -> Tensor:
        shares = randomness.uniform(stream, n, self.center.shape[1]).transpose(0, 1).cpu().double()
        raw = self.table.spread((shares.numpy() + 1) / 2, self.radii)
        return self._stored(raw).clamp(self.low, self.high)

    def _raw(self, points: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Raw values, with the integers and categories that rounding has blurred, and that blur."""
        exact = self.units.to_raw(points.detach())
        raw, slack = exact.cpu().numpy(), self.units.rounding(exact).cpu().numpy()
        for at, budget in self.budgets.items():
            options = [value for value in budget.one_of if not isinstance(value, str)]
            if budget.integer or options:
                values = raw[..., at]
                valid = nearest_option(values, np.array(options)) if options else values.round()
                raw[..., at] = np.where(np.abs(values - valid) <= slack[..., at], valid, values)
        return raw, slack

    def _stored(self, raw: np.ndarray) -> Tensor:
        """Valid raw rows as the network gets them. A value that has not moved keeps its bits."""
        units = self.units
        center = units.exact(self.center)
        exact = units.from_raw(raw)
        stored = exact.to(units.dtype)
        beyond = torch.where(exact > center, stored > exact, stored < exact)
        # A category is its nearest value, and any other end must not be passed.
        beyond[..., list(self.table.choices)] = False
        stored = torch.where(beyond, torch.nextafter(stored, center.to(units.dtype)), stored)
        moved = units.exact(raw != self.table.values) > 0
        return units.to_working(torch.where(moved, stored, center))
