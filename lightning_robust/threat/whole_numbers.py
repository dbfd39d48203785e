"""Which columns stay whole, where their budgets do not say.

A column's type always counts. Its values differ from one chunk or batch to the next, and a result
must be about one threat. So they count only where a call sees its whole table, and never for a
certificate, whose threat must not depend on its sample.
"""

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_robust.threat.budgets import Budget, locate
from lightning_robust.threat.columns import (
    column_names,
    column_values,
    float_columns,
    integer_columns,
)
from lightning_robust.threat.model import Threat

_ENOUGH_VALUES = 30


def with_whole_numbers(
    threat: Threat, x: Any, names: Sequence[Any] | None = None, whole: Collection[Any] = ()
) -> Threat:
    """The threat as it applies to a table: its columns of an integer type say `integer`.

    A budget below 1 has no meaning among whole numbers, so it asks for fractions.

    Args:
        x: The rows, in any container.
        names: The names of an array's columns.
        whole: Further columns that are known to take whole numbers only, by name or position.
    """
    if not any(_is_open(budget) for budget in threat.budgets or ()):
        return threat
    is_integer = integer_columns(x)
    names = column_names(x) or (None if names is None else list(names))
    places: dict[Budget, int | None]
    if names is None and any(isinstance(key, str) for b in threat.budgets for key in b.columns):
        # Only the model knows this array's names, but all its columns have one type.
        places = dict.fromkeys(threat.budgets)
    else:
        places = {each: at for at, each in locate(threat.budgets, names, len(is_integer)).items()}
    settled = {}
    fractional = []
    stuck = []
    for budget, at in places.items():
        name = budget.column if names is None or at is None else names[at]
        has_integer_type = all(is_integer) if at is None else is_integer[at]
        if not _is_open(budget) or not (has_integer_type or name in whole):
            continue
        amounts = budget.down, budget.up
        integer = not any(0 < amount.size < 1 and not amount.percent for amount in amounts)
        settled[budget] = replace(budget, integer=integer)
        if not integer:
            fractional.append(name)
        elif 0 < _longest_move(budget, x, at) * threat.radius < 1:
            stuck.append(name)
    if fractional:
        warnings.warn(
            f"The columns {fractional} hold whole numbers, but their budgets are below 1, so they "
            "take fractions. Say which you mean with 'integer': False or True in those budgets.",
            stacklevel=2,
        )
    if stuck:
        warnings.warn(
            f"The columns {stuck} hold whole numbers, and their budgets allow less than 1 in every "
            "row, so they cannot move. To give them fractions, add 'integer': False to those "
            "budgets. To keep them whole without this warning, add 'integer': True.",
            stacklevel=2,
        )
    return threat.with_budgets([settled.get(each, each) for each in threat.budgets])


def is_whole(values: np.ndarray) -> bool:
    """Whether a column holds whole numbers, and nothing else but gaps."""
    present = values[~np.isnan(values)]
    return len(present) > 0 and bool((present % 1 == 0).all())


def whole_floats(x: Any) -> list[Any]:
    """The names of a frame's columns of floats that hold many whole numbers, and no fraction.

    One gap is enough for pandas to read a column of counts as floats.
    """
    whole = []
    for at, name in float_columns(x).items():
        values = np.nan_to_num(column_values(x, at))
        if np.count_nonzero(values) >= _ENOUGH_VALUES and is_whole(values):
            whole.append(name)
    return whole


def fitted_names(model: Any, x: Any) -> Sequence[Any] | None:
    """The names that a model gives to the columns of an array, if it has one for each."""
    names = getattr(model, "feature_names_in_", None)
    shape = getattr(x, "shape", ())
    return names if names is not None and tuple(shape[1:]) == (len(names),) else None


def with_fractions_elsewhere(threat: Threat) -> Threat:
    """The threat with nothing left open, so that a later table's types cannot weaken it."""
    if not any(_is_open(budget) for budget in threat.budgets or ()):
        return threat
    budgets = [replace(each, integer=False) if _is_open(each) else each for each in threat.budgets]
    return threat.with_budgets(budgets)


def _is_open(budget: Budget) -> bool:
    return budget.integer is None and not budget.switches


def _longest_move(budget: Budget, x: Any, at: int | None) -> float:
    """How far the column may move at radius 1 in any row, or NaN if that is not known."""
    amounts = budget.down, budget.up
    values = np.ones(1)
    if any(amount.percent for amount in amounts):
        if at is None:
            return math.nan
        values = column_values(x, at)
    return max(float(np.fmax.reduce(amount.of(values), initial=0)) for amount in amounts)
