"""What one column of a table may do: the words of `Threat.from_budgets`, checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

_WORDS = ("change", "up", "down", "integer", "min", "max", "one_of")


@dataclass(frozen=True)
class Amount:
    """How far a value may move one way at radius 1: a number, or a percentage of the value."""

    size: float = 0.0
    percent: bool = False

    def of(self, values: np.ndarray) -> np.ndarray:
        # Dividing last keeps 10% of 30 at exactly 3.
        return np.abs(values) * self.size / 100 if self.percent else np.full_like(values, self.size)

    def plain(self) -> float | str:
        return str(self) if self.percent else self.size

    def __str__(self) -> str:
        return number_text(self.size) + "%" * self.percent


@dataclass(frozen=True)
class Budget:
    """One column's allowance. It either moves `down` and `up`, or switches within `one_of`."""

    column: str | int
    down: Amount = Amount()
    up: Amount = Amount()
    integer: bool = False
    min: float = -math.inf
    max: float = math.inf
    one_of: tuple[Any, ...] = ()

    def plain(self) -> dict[str, Any]:
        """The column and its words, as JSON and checkpoints can hold them."""
        if self.one_of:
            return {"column": self.column, "one_of": list(self.one_of)}
        words = {"down": self.down.plain(), "up": self.up.plain(), "integer": self.integer}
        ends = {"min": self.min, "max": self.max}
        return {"column": self.column} | words | {k: v for k, v in ends.items() if math.isfinite(v)}

    def __str__(self) -> str:
        name = self.column if isinstance(self.column, str) else f"column {self.column}"
        if self.one_of:
            return f"{name} one of {', '.join(map(str, self.one_of))}"
        ways = [f"{way} {by}" for way, by in (("down", self.down), ("up", self.up)) if by.size]
        parts = [f"±{self.up}"] if self.down == self.up else ways
        parts += ["integer"] * self.integer
        ends = (("min", self.min), ("max", self.max))
        parts += [f"{word} {number_text(end)}" for word, end in ends if math.isfinite(end)]
        return f"{name} {', '.join(parts)}"


def nearest_option(values: np.ndarray, options: np.ndarray) -> np.ndarray:
    """For each value, the nearest of the sorted options."""
    return options[np.searchsorted((options[1:] + options[:-1]) / 2, values)]


def number_text(value: float) -> str:
    """The short form of a number, unless that would be another number."""
    return f"{value:g}" if float(f"{value:g}") == value else repr(value)


def read_budgets(given: Any) -> tuple[Budget, ...]:
    """Budgets from a user's mapping, or from their stored form, in one fixed order."""
    if isinstance(given, Mapping):
        budgets = [_read(column, words) for column, words in given.items()]
    elif isinstance(given, list | tuple) and all(_is_stored(item) for item in given):
        budgets = [_restore(item) for item in given]
    else:
        raise ValueError(
            f"budgets must map columns to what they may do, such as {{'age': 1}}, not {given!r}."
        )
    if not budgets:
        raise ValueError("the budgets name no column. Name at least one, such as {'age': 1}.")
    return tuple(sorted(budgets, key=lambda each: (isinstance(each.column, str), each.column)))


def _is_stored(item: Any) -> bool:
    return isinstance(item, Budget) or (isinstance(item, Mapping) and "column" in item)


def _restore(item: Budget | Mapping[str, Any]) -> Budget:
    if isinstance(item, Budget):
        return item
    return _read(item["column"], {word: item[word] for word in item if word != "column"})


def _read(column: Any, words: Any) -> Budget:
    if isinstance(column, Integral) and not isinstance(column, bool) and int(column) >= 0:
        column = int(column)
    elif isinstance(column, str):
        column = str(column)
    else:
        raise ValueError(f"a budget's key is a column's name or its index from 0, not {column!r}.")
    try:
        return _budget(column, words if isinstance(words, Mapping) else {"change": words})
    except ValueError as error:
        raise ValueError(f"the budget of column {column!r} {error}") from None


def _budget(column: str | int, words: Mapping[str, Any]) -> Budget:
    if unknown := [word for word in words if word not in _WORDS]:
        raise ValueError(f"has the unknown word {unknown[0]!r}. Use {', '.join(_WORDS)}.")
    if "one_of" in words:
        if others := [word for word in words if word != "one_of"]:
            raise ValueError(f"has both one_of and {others[0]}. A category takes one_of alone.")
        return Budget(column, one_of=_categories(words["one_of"]))
    sided = "up" in words or "down" in words
    if sided == ("change" in words):
        raise ValueError("must say how far it moves: give either change, or up and/or down.")
    down, up = (_amount(words.get(way, words.get("change", 0))) for way in ("down", "up"))
    if not isinstance(integer := words.get("integer", False), bool | np.bool_):
        raise ValueError(f"has integer={integer!r}, which must be True or False.")
    low, high = _number(words.get("min", -math.inf)), _number(words.get("max", math.inf))
    if not (low <= high and low < math.inf and high > -math.inf):
        raise ValueError(
            f"has min={words.get('min')!r} and max={words.get('max')!r}. They must be numbers, "
            "and min must not be above max."
        )
    return Budget(column, down, up, bool(integer), low, high)


def _number(value: Any) -> float:
    """NaN for what is no number. Text counts, since YAML reads 1e3 as text."""
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return math.nan
    try:
        return float(value)
    except ValueError:
        return math.nan


def _amount(value: Any) -> Amount:
    percent = isinstance(value, str) and value.strip().endswith("%")
    size = _number(value.strip()[:-1] if percent else value)
    if not 0 <= size < math.inf:
        raise ValueError(
            f"is {value!r}. Give a finite number that is not negative, a percentage such as '10%', "
            "or a mapping such as {'down': 5} or {'one_of': ['rent', 'own']}."
        )
    return Amount(size, percent and size > 0)


def _categories(given: Any) -> tuple[Any, ...]:
    if isinstance(given, str | Mapping) or not hasattr(given, "__iter__"):
        raise ValueError(f"has one_of={given!r}, which must be a list of categories.")
    values = [value.item() if isinstance(value, np.generic) else value for value in given]
    for value in values:
        if not (
            isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value))
        ):
            raise ValueError(f"has {value!r} in one_of. A category is text or a finite number.")
    if len(set(values)) < 2:
        raise ValueError(f"has one_of={values!r}. Name at least two categories to switch among.")
    return tuple(sorted(set(values), key=lambda value: (isinstance(value, str), value)))


def locate(budgets: Sequence[Budget], names: Sequence[Any] | None, count: int) -> dict[int, Budget]:
    """Each budget under the position of its column, among `count` columns that may have names."""
    labels, found = list(names or ()), {}
    for budget in budgets:
        column = budget.column
        if labels.count(column) > 1:
            raise ValueError(f"several columns are named {column!r}. Rename all but one.")
        if column in labels:
            position = labels.index(column)
        elif isinstance(column, int) and column < count and _only_text(labels):
            position = column
        else:
            shown = ", ".join(map(repr, labels[:30])) + ", ..." * (len(labels) > 30)
            known = f"The columns are {shown}." if labels else _unnamed(count)
            raise ValueError(f"the threat has a budget for the unknown column {column!r}. {known}")
        if position in found:
            raise ValueError(f"column {labels[position]!r} has two budgets, by name and by index.")
        found[position] = budget
    return found


def _only_text(labels: Sequence[Any]) -> bool:
    """Among columns that are named by numbers, a number is a name and never a position."""
    return not any(isinstance(label, Integral) for label in labels)


def _unnamed(count: int) -> str:
    return (
        f"These inputs have no column names, so use the indices 0 to {count - 1}, or give the "
        "names with threat.for_columns(names)."
    )
