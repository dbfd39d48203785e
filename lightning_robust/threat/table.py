"""What a threat allows around each row of a table, in NumPy."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import issparse

from lightning_robust.threat.columns import Columns, as_table, is_frame, is_other_frame, take_rows
from lightning_robust.threat.model import NORM_ORDERS, Threat, feature_bounds
from lightning_robust.threat.switches import read_switches
from lightning_robust.threat.whole_numbers import with_whole_numbers

Radius = float | np.ndarray | None
_FLOAT32_EPS = 2.0**-23


class TableRegion:
    """The valid rows that a threat allows around each of N rows. Points are (N, d) or (n, N, d).

    Points are float64, with codes for categories and NaN for missing values. A missing value never
    moves, and neither does a category under a ball. A radius is the threat's by default, or a
    number, or one for each row.

    Args:
        x: A frame, a sparse matrix, or an array, whose rows are flattened.
        threat: A ball or budgets.
        names: The names of an array's columns.
        known: For a column's position, the categories that exist. `one_of` may name no other.
        slack: How far rounding may have put each value outside its bounds.

    Attributes:
        threat: The threat as it applies to this table: it names the whole-number columns.
        values: (N, d). The rows themselves.
        down, up: (N, d). How far each value may move for each unit of radius, perhaps 0.
        floor, ceiling: (N, d). What no radius passes.
        integer: (d,), bool. The columns that hold whole numbers only.
        switching: A `Switch` for each `one_of` and each `one_hot`.
        choices: For each of their columns, by position, its sorted values or codes. The dummies
            of a group cannot take theirs independently.
    """

    def __init__(
        self,
        x: Any,
        threat: Threat,
        names: Sequence[Any] | None = None,
        known: Mapping[int, Sequence[Any]] | None = None,
        slack: float | np.ndarray = 0.0,
    ) -> None:
        shape = getattr(x, "shape", ())[1:]
        if len(shape) > 1:
            x = x.reshape(len(x), math.prod(shape))
        table = as_table(x)
        typed = x if is_other_frame(x) else table
        threat = with_whole_numbers(threat, typed, names)
        columns = Columns(typed, threat, names, known)
        values = columns.encode(table)
        self.threat = threat
        self.columns = columns
        self.values = values
        self._given = x if is_other_frame(x) or issparse(x) else table
        self._chosen: np.ndarray | None = None
        self.down = np.full(values.shape, float(threat.is_ball))
        self.up = self.down.copy()
        self.integer = np.zeros(columns.count, bool)
        floor, ceiling = feature_bounds(threat, shape or (columns.count,), len(values))
        coded = list(columns.categories)
        floor[..., coded] = -np.inf
        ceiling[..., coded] = np.inf
        self.switching = read_switches(columns, values, floor, ceiling)
        self.choices: dict[int, np.ndarray] = {}
        self._switch_of: dict[int, int] = {}
        self._can_switch = np.zeros((len(values), len(self.switching)), bool)
        for place, switch in enumerate(self.switching):
            self._can_switch[:, place] = switch.index(values) >= 0
            for at, options in zip(switch.columns.tolist(), switch.options.T, strict=True):
                self.choices[at] = np.unique(options)
                self._switch_of[at] = place
        for at, budget in columns.budgets.items():
            if budget.switches:
                continue
            if at in coded:
                raise ValueError(
                    f"{columns.title(at)} holds categories, so its budget is a one_of."
                )
            self.down[:, at] = budget.down.of(values[:, at])
            self.up[:, at] = budget.up.of(values[:, at])
            floor[..., at] = np.maximum(floor[..., at], budget.min)
            ceiling[..., at] = np.minimum(ceiling[..., at], budget.max)
            self.integer[at] = bool(budget.integer)
        for rate in (self.down, self.up):
            rate[:, coded] = 0
            rate[np.isnan(values)] = 0
        self._check(floor, ceiling, slack)
        self.floor = np.fmin(np.where(self.integer, np.ceil(floor), floor), values)
        self.ceiling = np.fmax(np.where(self.integer, np.floor(ceiling), ceiling), values)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> "TableRegion":
        """Some rows, by a mask, a slice or indices, which may repeat."""
        part = copy.copy(self)
        part._chosen = (np.arange(len(self)) if self._chosen is None else self._chosen)[rows]
        for name in ("values", "down", "up", "floor", "ceiling", "_can_switch"):
            setattr(part, name, getattr(self, name)[rows])
        return part

    @property
    def source(self) -> Any:
        """The rows in the container that they came in. A tensor or a list is an array."""
        return self._given if self._chosen is None else take_rows(self._given, self._chosen)

    def box(self, radius: Radius = None) -> tuple[np.ndarray, np.ndarray]:
        """(N, d) twice: the least and greatest float64 whose `reach` is within the radius.

        A column that switches stays at its value here: see `switches`.
        """
        radii = self._radii(radius)[:, None]
        # Under a ball the rates are 0 or 1, so their products are exact.
        longest = np.multiply if self.threat.is_ball and np.isfinite(radii).all() else _longest
        low = -_sum_down(-self.values, longest(self.down, radii))
        high = _sum_down(self.values, longest(self.up, radii))
        low = np.where(self.integer, np.ceil(low), low)
        high = np.where(self.integer, np.floor(high), high)
        return np.maximum(low, self.floor), np.minimum(high, self.ceiling)

    def hull(self, radius: Radius = None) -> tuple[np.ndarray, np.ndarray]:
        """As `box`, with each category that can switch spanning its `choices`."""
        low, high = self.box(radius)
        for at, options in self.choices.items():
            free = self.switches(at, radius)
            if free.any():
                low[free, at] = options[0]
                high[free, at] = options[-1]
        return low, high

    def spread(self, shares: np.ndarray, radius: Radius = None) -> np.ndarray:
        """Valid rows of the box, from shares in [0, 1). Uniform shares give uniform rows."""
        low, high = self.box(radius)
        points = low + shares * (high - low + self.integer)
        points = np.minimum(np.where(self.integer, np.floor(points), points), high)
        for switch in self.switching:
            first = switch.columns[0]
            free = self.switches(first, radius)
            if free.any():
                drawn = (shares[..., first] * len(switch.options)).astype(np.int64)
                switch.put(points, drawn, free)
        return points

    def switches(self, at: int, radius: Radius = None) -> np.ndarray:
        """(N,), bool: the rows that may take any option of this column's switch."""
        return self._can_switch[:, self._switch_of[at]] & (self._radii(radius) >= 1)

    def reach(self, points: np.ndarray) -> np.ndarray:
        """Like `points`: the radius from which each value alone is allowed, or infinity."""
        points = np.asarray(points, dtype=np.float64)
        rising = points > self.values
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            gap = -_sum_down(np.minimum(points, self.values), -np.maximum(points, self.values))
            radii = gap / np.where(rising, self.up, self.down)
        valid = (self.floor <= points) & (points <= self.ceiling) & ~np.isnan(radii)
        radii = np.where(valid & (~self.integer | (points == np.round(points))), radii, np.inf)
        for switch in self.switching:
            allowed = self.switches(switch.columns[0], 1.0) & (switch.index(points) >= 0)
            radii[..., switch.columns] = np.where(allowed, 1.0, np.inf)[..., None]
        same = (points == self.values) | (np.isnan(points) & np.isnan(self.values))
        return np.where(same, 0.0, radii)

    def distances(self, points: np.ndarray) -> np.ndarray:
        """(N,) or (n, N): the radius from which each point is allowed, or infinity."""
        return np.linalg.norm(self.reach(points), NORM_ORDERS[self.threat.norm], axis=-1)

    def project(self, points: np.ndarray, radius: Radius = None) -> np.ndarray:
        """Valid rows near `points`, within the radius. Valid points stay as they are."""
        wanted = np.where(np.isnan(points), self.values, points)
        low, high = self.box(radius)
        found = np.clip(np.where(self.integer, np.round(wanted), wanted), low, high)
        for switch in self.switching:
            if len(switch.options):
                free = self.switches(switch.columns[0], radius)
                switch.put(found, switch.nearest(wanted), free)
        if self.threat.norm == "linf":
            return found
        lengths = self.distances(found)
        limit = self._radii(radius)
        with np.errstate(divide="ignore", invalid="ignore"):
            change = (found - self.values) * (limit / lengths * (1 - 1e-12))[..., None]
            inward = np.where(
                change > 0, _sum_down(self.values, change), -_sum_down(-self.values, -change)
            )
        return np.where((lengths > limit)[..., None], inward, found)

    def rows(self, points: np.ndarray) -> Any:
        """(N, d) points as the kind of table that came in, with its categories and index."""
        return self.columns.decode(points, self.source, self.values)

    def _radii(self, radius: Radius) -> np.ndarray:
        given = self.threat.radius if radius is None else radius
        return np.broadcast_to(np.asarray(given, dtype=np.float64), len(self))

    def _check(self, floor: np.ndarray, ceiling: np.ndarray, slack: float | np.ndarray) -> None:
        values = self.values
        # Scaling to the box, or float32, can leave a value one rounding error outside it.
        low = floor - _FLOAT32_EPS * np.abs(floor)
        high = ceiling + _FLOAT32_EPS * np.abs(ceiling)
        faults = {
            "but values must be finite": np.isinf(values),
            "but its budget says integer": self.integer & (np.floor(values) < values),
            "outside its bounds ({:g}, {:g}). Correct min, max or bounds=": (values + slack < low)
            | (values - slack > high),
        }
        for cause, wrong in faults.items():
            if wrong.any():
                row, at = np.argwhere(wrong)[0].tolist()
                label = self.source.index[row] if is_frame(self.source) else row
                ends = (np.broadcast_to(end, values.shape)[row, at] for end in (floor, ceiling))
                raise ValueError(
                    f"{self.columns.title(at)} holds {values[row, at]:.10g} in row {label}, "
                    f"{cause.format(*ends)}."
                )


def _sum_down(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The greatest float64 that is not above the exact sum, by Knuth's two-sum."""
    with np.errstate(invalid="ignore", over="ignore"):
        total = first + second
        part = total - first
        error = (first - (total - part)) + (second - part)
    return np.where(error < 0, np.nextafter(total, -np.inf), total)


def _longest(rate: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """The longest move whose quotient by the rate is within the radius.

    The product will not do: 0.29 * 100 is below 29, although 29 / 100 is 0.29.
    """
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        length = rate * radius
        for _ in range(2):
            longer = np.nextafter(length, np.inf)
            length = np.where(longer / rate <= radius, longer, length)
        length = np.where(length / rate > radius, np.nextafter(length, 0), length)
    return np.where((rate > 0) & (radius > 0), length, 0.0)
