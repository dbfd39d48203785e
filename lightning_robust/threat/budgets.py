"""What one column of a table may do: the words of `Threat.from_budgets`, checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

_WORDS = ("change", "up", "down", "integer", "min", "max", "one_of", "one_hot", "drop_first")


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
    """One column's allowance. It either moves `down` and `up`, or switches within `one_of`.

    Attributes:
        integer: Whether it takes whole numbers only. None leaves that to the column's type.
        one_hot: The dummy columns of a group, which `column` then merely names.
        drop_first: Whether all zeros is a category of that group. None if the user has not said.
    """

    column: str | int
    down: Amount = Amount()
    up: Amount = Amount()
    integer: bool | None = None
    min: float = -math.inf
    max: float = math.inf
    one_of: tuple[Any, ...] = ()
    one_hot: tuple[str | int, ...] = ()
    drop_first: bool | None = None

    @property
    def switches(self) -> bool:
        """Whether it is about categories, and not about distances."""
        return bool(self.one_of or self.one_hot)

    @property
    def columns(self) -> tuple[str | int, ...]:
        """The table's columns that it covers."""
        return self.one_hot or (self.column,)

    def plain(self) -> dict[str, Any]:
        """The column and its words, as JSON and checkpoints can hold them."""
        words: dict[str, Any]
        if self.one_hot:
            words = {"one_hot": list(self.one_hot), "drop_first": self.drop_first}
        elif self.one_of:
            words = {"one_of": list(self.one_of)}
        else:
            words = {"down": self.down.plain(), "up": self.up.plain(), "integer": self.integer}
            words |= self._ends
        said = {word: value for word, value in words.items() if value is not None}
        return {"column": self.column} | said

    @property
    def _ends(self) -> dict[str, float]:
        ends = {"min": self.min, "max": self.max}
        return {word: end for word, end in ends.items() if math.isfinite(end)}

    def __str__(self) -> str:
        name = _name(self.column)
        if self.one_hot:
            none = " or none" if self.drop_first else ""
            return f"{name} one-hot in {', '.join(map(_name, self.one_hot))}{none}"
        if self.one_of:
            return f"{name} one of {', '.join(map(str, self.one_of))}"
        ways = [f"{way} {by}" for way, by in (("down", self.down), ("up", self.up)) if by.size]
        parts = [f"±{self.up}"] if self.down == self.up else ways
        if self.integer:
            parts.append("integer")
        parts += [f"{word} {number_text(end)}" for word, end in self._ends.items()]
        return f"{name} {', '.join(parts)}"


def _name(column: str | int) -> str:
    return column if isinstance(column, str) else f"column {column}"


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


def _key(column: Any) -> str | int | None:
    """A column's name or index as a plain value, or None if it is neither."""
    if isinstance(column, Integral) and not isinstance(column, bool) and int(column) >= 0:
        return int(column)
    return str(column) if isinstance(column, str) else None


def _read(given: Any, words: Any) -> Budget:
    column = _key(given)
    if column is None:
        raise ValueError(f"a budget's key is a column's name or its index from 0, not {given!r}.")
    try:
        return _budget(column, words if isinstance(words, Mapping) else {"change": words})
    except ValueError as error:
        raise ValueError(f"the budget of column {column!r} {error}") from None


def _budget(column: str | int, words: Mapping[str, Any]) -> Budget:
    unknown = [word for word in words if word not in _WORDS]
    if unknown:
        raise ValueError(f"has the unknown word {unknown[0]!r}. Use {', '.join(_WORDS)}.")
    if "one_hot" in words or "drop_first" in words:
        return _group(column, words)
    if "one_of" in words:
        others = [word for word in words if word != "one_of"]
        if others:
            raise ValueError(f"has both one_of and {others[0]}. A category takes one_of alone.")
        return Budget(column, one_of=_categories(words["one_of"]))
    sided = "up" in words or "down" in words
    if sided == ("change" in words):
        raise ValueError("must say how far it moves: give either change, or up and/or down.")
    down = _amount(words.get("down", words.get("change", 0)))
    up = _amount(words.get("up", words.get("change", 0)))
    low = _number(words.get("min", -math.inf))
    high = _number(words.get("max", math.inf))
    if not (low <= high and low < math.inf and high > -math.inf):
        raise ValueError(
            f"has min={words.get('min')!r} and max={words.get('max')!r}. They must be numbers, "
            "and min must not be above max."
        )
    return Budget(column, down, up, _yes_or_no(words, "integer"), low, high)


def _group(name: str | int, words: Mapping[str, Any]) -> Budget:
    if "one_hot" not in words or set(words) - {"one_hot", "drop_first"}:
        raise ValueError(
            f"has {' and '.join(words)}. A group of dummies takes one_hot, and perhaps drop_first."
        )
    given = words["one_hot"]
    is_list = hasattr(given, "__iter__") and not isinstance(given, str | Mapping)
    keys = [_key(column) for column in given] if is_list else [None]
    members = {key for key in keys if key is not None}
    if len(members) < len(keys):
        raise ValueError(
            f"has one_hot={given!r}, which must list different columns, by name or by index."
        )
    drop_first = _yes_or_no(words, "drop_first")
    if len(members) + bool(drop_first) < 2:
        raise ValueError(
            f"has one_hot={keys!r}. Name at least two columns, or one with 'drop_first': True."
        )
    ordered = sorted(members, key=lambda member: (isinstance(member, str), member))
    return Budget(name, one_hot=tuple(ordered), drop_first=drop_first)


def _yes_or_no(words: Mapping[str, Any], word: str) -> bool | None:
    if word not in words:
        return None
    if not isinstance(words[word], bool | np.bool_):
        raise ValueError(f"has {word}={words[word]!r}, which must be True or False.")
    return bool(words[word])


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


def by_position(budget: Budget, names: Sequence[Any] | None, count: int) -> Budget:
    """The budget with positions for its columns, among `count` columns that may have names."""
    labels = list(names or ())
    positions = sorted(_position(column, labels, count) for column in budget.columns)
    if budget.one_hot:
        return replace(budget, one_hot=tuple(positions))
    return replace(budget, column=positions[0])


def locate(budgets: Sequence[Budget], names: Sequence[Any] | None, count: int) -> dict[int, Budget]:
    """Each budget under the position of its column, among `count` columns that may have names.

    A group stands under each of its dummies, with their positions, and as a `one_of` of 0 and 1.
    """
    labels = list(names or ())
    found: dict[int, Budget] = {}
    for budget in budgets:
        entry = budget
        if budget.one_hot:
            entry = replace(by_position(budget, labels, count), one_of=(0, 1))
        for column in budget.columns:
            position = _position(column, labels, count)
            if position in found:
                shown = labels[position] if labels else position
                grouped = budget.one_hot or found[position].one_hot
                how = "and one is a one_hot" if grouped else "by name and by index"
                raise ValueError(f"column {shown!r} has two budgets, {how}.")
            found[position] = entry
    return found


def _position(column: str | int, labels: list[Any], count: int) -> int:
    if labels.count(column) > 1:
        raise ValueError(f"several columns are named {column!r}. Rename all but one.")
    if column in labels:
        return labels.index(column)
    if isinstance(column, int) and column < count and _only_text(labels):
        return column
    shown = ", ".join(map(repr, labels[:30])) + ", ..." * (len(labels) > 30)
    known = f"The columns are {shown}." if labels else _unnamed(count)
    raise ValueError(f"the threat has a budget for the unknown column {column!r}. {known}")


def _only_text(labels: Sequence[Any]) -> bool:
    """Among columns that are named by numbers, a number is a name and never a position."""
    return not any(isinstance(label, Integral) for label in labels)


def _unnamed(count: int) -> str:
    return (
        f"These inputs have no column names, so use the indices 0 to {count - 1}, or give the "
        "names with threat.for_columns(names)."
    )
