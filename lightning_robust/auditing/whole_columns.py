"""Columns of whole numbers and groups of dummies, and a threat that keeps their rows possible."""

import math
from collections.abc import Mapping

import numpy as np

from lightning_robust.auditing.tables.reading import option, quoted
from lightning_robust.auditing.tables.table import Table
from lightning_robust.threat import Threat
from lightning_robust.threat.budgets import Amount, Budget
from lightning_robust.threat.whole_numbers import (
    is_whole,
    with_fractions_elsewhere,
    with_whole_numbers,
)


def whole_columns(table: Table) -> list[str]:
    """The numeric features that hold whole numbers, and nothing else but gaps."""
    return [table.features[at] for at in np.flatnonzero(table.numeric) if is_whole(table.x[:, at])]


def dummy_groups(table: Table) -> dict[str, list[str]]:
    """By the start of their names, the columns of 0 and 1 that `get_dummies` may have made."""
    flags = _flags(table)
    by_prefix: dict[str, list[str]] = {}
    for name in flags:
        for end, letter in enumerate(name):
            if letter == "_":
                by_prefix.setdefault(name[:end], []).append(name)
    groups = {}
    taken: set[str] = set()
    for prefix in sorted(by_prefix, key=len):
        names = by_prefix[prefix]
        if len(names) < 2 or taken.intersection(names):
            continue
        if (table.x[:, [flags[name] for name in names]].sum(axis=1) <= 1).all():
            groups[prefix] = names
            taken.update(names)
    return groups


def _flags(table: Table) -> dict[str, int]:
    """The positions of the numeric features that hold only 0 and 1."""
    is_flag = ((table.x == 0) | (table.x == 1)).all(axis=0) & table.numeric
    return {table.features[at]: at for at in np.flatnonzero(is_flag).tolist()}


def whole_budgets(table: Table, units: Mapping[str, float], notes: list[str]) -> list[Budget]:
    """An L∞ ball in these units as budgets, under which a whole column stays whole."""
    whole = set(whole_columns(table))
    groups = dummy_groups(table)
    dummies = {name for names in groups.values() for name in names}
    flags = _flags(table)
    if groups:
        prefix, names = next(iter(groups.items()))
        notes.append(
            f"The dummy columns of {quoted(groups)} stand for categories, which cannot change. A "
            f"threat file can free them, as in '{prefix}: {{one_hot: [{', '.join(names)}]}}'."
        )
    budgets = []
    for name, unit in units.items():
        amount = Amount(0.0 if name in dummies else unit)
        is_flag = name in flags and table.x[:, flags[name]].any()
        low, high = (0.0, 1.0) if is_flag else (-math.inf, math.inf)
        budgets.append(Budget(name, amount, amount, integer=name in whole, min=low, max=high))
    return budgets


def settle_whole_numbers(threat: Threat, table: Table, keep_whole: bool) -> Threat:
    """Budgets that all say whether they are whole, so that every model meets the same threat."""
    if keep_whole:
        threat = with_whole_numbers(threat, table.x, table.features, whole_columns(table))
    return with_fractions_elsewhere(threat)


def whole_steps(amount: Amount, radius: float) -> int:
    """The longest whole move. A distance is a quotient, which rounds otherwise than a product."""
    steps = round(amount.size * radius)
    return steps if steps == 0 or steps / amount.size <= radius else steps - 1


def takes_a_step(budget: Budget, radius: float) -> bool:
    """Whether a whole column can move. One with a percentage may, depending on the row."""
    amounts = budget.down, budget.up
    return any(by.size > 0 and (by.percent or whole_steps(by, radius) > 0) for by in amounts)


def notes_on_whole_numbers(threat: Threat, table: Table) -> list[str]:
    """Which whole columns stay whole, which cannot move for that, and which take fractions."""
    whole = whole_columns(table)
    moving = [b for b in threat.budgets or () if b.down.size or b.up.size]
    kept = [budget for budget in moving if budget.integer]
    stuck = [budget.column for budget in kept if not takes_a_step(budget, threat.radius)]
    fractional = {budget.column for budget in moving if not budget.integer}
    loose = [name for name in whole if threat.is_ball or name in fractional]
    notes = []
    if kept:
        notes.append(
            f"These columns stay whole numbers: {quoted(budget.column for budget in kept)}. "
            f"{option('whole_numbers', False)} gives them fractions, unless a budget says integer."
        )
    if stuck:
        notes[-1] += f" The threat allows less than 1 in {quoted(stuck)}, which so cannot move."
    if loose:
        notes.append(f"This threat gives fractions to the whole numbers in {quoted(loose)}.")
    alone = {b.column for b in threat.budgets or () if b.one_of or takes_a_step(b, threat.radius)}
    for prefix, names in dummy_groups(table).items():
        if alone.intersection(names):
            notes.append(
                f"The columns {quoted(names)} look like dummies, and move one by one, so a witness "
                f"may be no possible row. Give them one budget, as in '{prefix}: {{one_hot: "
                "[...]}'."
            )
    return notes
