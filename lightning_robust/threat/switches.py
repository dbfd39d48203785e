"""Categories that a row may switch among, whether one column holds them or a group of dummies."""

from dataclasses import dataclass

import numpy as np

from lightning_robust.threat.budgets import Budget
from lightning_robust.threat.columns import Columns

MAX_DUMMIES = 5_000  # in one group, whose possible rows hold their square


@dataclass(frozen=True)
class Switch:
    """The categories of one `one_of` or `one_hot`. Points are whole rows, (..., d).

    Attributes:
        columns: (m,). The positions of the columns that change together.
        options: (k, m). Their coded values under each category. A `one_of` has them sorted.
    """

    columns: np.ndarray
    options: np.ndarray

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """(...): the option that is nearest to each point. There must be one."""
        values = np.nan_to_num(points[..., self.columns])
        if len(self.columns) == 1:
            options = self.options[:, 0]
            return np.searchsorted((options[1:] + options[:-1]) / 2, values[..., 0])
        return (values @ self.options.T - (self.options**2).sum(axis=1) / 2).argmax(axis=-1)

    def index(self, points: np.ndarray) -> np.ndarray:
        """(...): the option that each point holds, or -1."""
        if not len(self.options):
            return np.full(points.shape[:-1], -1)
        if len(self.columns) == 1:
            found = np.searchsorted(self.options[:, 0], points[..., self.columns[0]])
            found = np.minimum(found, len(self.options) - 1)
        else:
            found = self.nearest(points)
        holds = (points[..., self.columns] == self.options[found]).all(axis=-1)
        return np.where(holds, found, -1)

    def put(self, points: np.ndarray, chosen: np.ndarray, where: np.ndarray) -> None:
        """Write these options into some of the points, in place."""
        kept = points[..., self.columns]
        points[..., self.columns] = np.where(where[..., None], self.options[chosen], kept)


def read_switches(
    columns: Columns, values: np.ndarray, floor: np.ndarray, ceiling: np.ndarray
) -> list[Switch]:
    """The table's switches, without the options that its bounds, (d,) or (N, d), rule out."""
    columns.require_whole_groups(values)
    switches = []
    for at, budget in sorted(columns.budgets.items()):
        if budget.one_hot:
            # An empty column has lost its budget, and then no row of its group can switch.
            if at != budget.one_hot[0] or not set(budget.one_hot) <= set(columns.budgets):
                continue
            positions = np.array(budget.one_hot)
            options = _dummy_options(columns, budget, values)
        elif budget.one_of:
            positions = np.array([at])
            options = np.sort(columns.codes(at, budget.one_of))[:, None]
        else:
            continue
        low = np.atleast_2d(floor)[:, None, positions]
        high = np.atleast_2d(ceiling)[:, None, positions]
        inside = np.all((low <= options) & (options <= high), axis=-1)
        if (inside != inside[:1]).any():
            raise ValueError(
                f"bounds= leaves {columns.title(at)} other categories in some rows than in others. "
                "Give that column the same bounds in every row."
            )
        switches.append(Switch(positions, options[inside.all(axis=0)]))
    return switches


def _dummy_options(columns: Columns, budget: Budget, values: np.ndarray) -> np.ndarray:
    """(k, m): the possible rows of a group. The table's own rows must be among them."""
    members = [int(at) for at in budget.one_hot]
    if len(members) > MAX_DUMMIES:
        raise ValueError(
            f"the one_hot group {budget.column!r} has {len(members):,} columns, above the limit of "
            f"{MAX_DUMMIES:,}. List fewer, and the others stay still."
        )
    codes = np.array([columns.codes(at, (0, 1)) for at in members])
    off, on = codes[:, 0], codes[:, 1]
    held = values[:, members]
    hot = held == on
    group = f"the one_hot group {budget.column!r}"
    other = ~hot & (held != off) & ~np.isnan(held)
    if other.any():
        row, at = np.argwhere(other)[0].tolist()
        raise ValueError(
            f"{columns.title(members[at])} holds {held[row, at]:.10g} in row {row}, but {group} "
            "takes only 0 and 1. Pass the dummies unscaled, and scale them in the model."
        )
    several = hot.sum(axis=1) > 1
    if several.any():
        raise ValueError(
            f"row {several.argmax()} has a 1 in several columns of {group}. If they can be 1 "
            "together, give each column the budget {'one_of': [0, 1]}."
        )
    if budget.drop_first is None:
        # The rows at hand must not decide what the threat is, so the user has to.
        elsewhere = (values[:, columns.unlisted_dummies(budget, values)] == 1).any(axis=1)
        unknown = (held == off).all(axis=1) & ~elsewhere
        if unknown.any():
            raise ValueError(
                f"row {unknown.argmax()} has 0 in every column of {group}. If that is a category "
                "too, as after get_dummies(drop_first=True), add 'drop_first': True to its budget. "
                "If such a row must stay as it is, add 'drop_first': False."
            )
    pattern = np.eye(len(members), dtype=bool)
    if budget.drop_first:
        pattern = np.vstack([np.zeros(len(members), bool), pattern])
    options = np.where(pattern, on, off)
    return np.sort(options, axis=0) if len(members) == 1 else options
