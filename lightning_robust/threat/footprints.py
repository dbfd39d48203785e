"""When the regions of two rows meet, reduced to a gap between two boxes."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from lightning_robust.threat.balls import require_inside
from lightning_robust.threat.model import NORM_ORDERS, Threat
from lightning_robust.threat.table import TableRegion

MIN_L2_RADIUS = 1e-100  # below it, squares underflow and distant points would seem to conflict


class Footprints(NamedTuple):
    """Two regions share a valid row exactly when their boxes (n, d) are at most `reach` apart.

    Under a ball the boxes are the points themselves. Under budgets `reach` is 0.
    """

    low: np.ndarray
    high: np.ndarray
    order: float  # of the norm that measures the gap
    reach: float

    @classmethod
    def of_points(cls, points: np.ndarray, threat: Threat, given: Any = None) -> Self:
        """For balls around finite points. `given` is the input that they are a flat copy of."""
        # Inside the box two balls meet at their midpoint. Outside, the box could cut that off.
        require_inside(points, threat, given)
        return cls._of_balls(points, threat)

    @classmethod
    def of_table(cls, x: Any, threat: Threat) -> Self:
        """For any threat on a table, which may hold categories and missing values."""
        region = TableRegion(x, threat)
        low, high = region.hull()
        missing = np.isnan(region.values)
        moves = np.any(low < high, axis=0)
        if threat.is_ball:
            moves = np.any(region.up > 0, axis=0)
        low = np.where(missing, 0.0, low)
        high = np.where(missing, 0.0, high)
        for switch in region.switching:
            # Rows that may switch share every option, so the first stands for them all.
            free = region.switches(switch.columns[0])
            if free.any():
                switch.put(low, np.zeros(len(low), np.int64), free)
            moves[switch.columns] = False
        # Only rows that agree in all that cannot move can meet. One column keeps the rest apart.
        fixed = np.hstack([low[:, ~moves] + 0.0, np.packbits(missing, axis=1)])
        keys = np.ascontiguousarray(fixed).view(f"V{fixed.shape[1] * 8}").ravel()
        group = np.unique(keys, return_inverse=True)[1]
        if not threat.is_ball:
            low, high = (np.column_stack([end[:, moves], group]) for end in (low, high))
            return cls(low.astype(float, order="C"), high.astype(float, order="C"), math.inf, 0.0)
        points = np.where(missing, 0.0, region.values)[:, moves]
        if group.any() or not moves.any():
            apart = math.ldexp(1, math.frexp(4 * threat.radius)[1])
            points = np.column_stack([points, apart * group])
        return cls._of_balls(np.ascontiguousarray(points), threat)

    @classmethod
    def _of_balls(cls, points: np.ndarray, threat: Threat) -> Self:
        if threat.norm == "l2" and 0 < threat.radius < MIN_L2_RADIUS:
            raise ValueError(
                f"an L2 radius must be 0 or at least {MIN_L2_RADIUS:g}. Rescale the data."
            )
        return cls(points, points, NORM_ORDERS[threat.norm], 2 * threat.radius)

    @property
    def are_points(self) -> bool:
        return self.low is self.high

    def rows(self, chosen: np.ndarray) -> "Footprints":
        low = self.low[chosen]
        return self._replace(low=low, high=low if self.are_points else self.high[chosen])
