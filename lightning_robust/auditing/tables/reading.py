"""What every table reader shares: its options, its limits, and the record of what it found."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

MAX_BYTES = 2**31
MAX_ROWS = 1_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 100_000_000

_SHOWN_PROBLEMS = 20

# What a program that opened the source would hold. Only "text" has no types of its own.
Container = Literal["text", "pandas", "other frame", "array", "sparse"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a table. `audit` documents all but the last four.

    Attributes:
        needed: The columns that a fitted model takes, by name or as their number. They are kept
            whatever they hold.
        text: The categories among those, by position or name, even where they hold only digits.
        dummies: The columns in which true and false are 1 and 0, by name or position.
        own_model: Whether the table tests a fitted model. If so, a class may have a single row,
            and a number must be in the unit that the model learned.
    """

    ignore: Sequence[str] = ()
    drop_missing: bool = False
    fill_missing: bool = True
    categories: bool = True
    decimal: str | None = None
    percent: str | None = None
    first_index: int | None = None
    encoding: str = "utf-8-sig"
    header: bool | None = None
    sheet: str | None = None
    needed: Sequence[str] | int | None = None
    text: Collection[int | str] = ()
    dummies: Collection[str] = ()
    own_model: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.percent not in (None, "fraction", "number"):
            raise ValueError(f"percent must be 'fraction' or 'number', not {self.percent!r}.")
        if self.first_index not in (None, 0, 1):
            raise ValueError(f"first_index must be 0 or 1, not {self.first_index!r}.")


@dataclass(frozen=True, eq=False)
class Cells:
    """A source as its library reads it, indexed by row number.

    Attributes:
        label: The name of the label's column.
        separator: What separates the cells of a text file.
        native: The same rows and columns as a sparse matrix or a frame such as polars', if that
            is the container.
    """

    frame: pd.DataFrame
    label: str
    container: Container = "text"
    separator: str | None = None
    native: Any = None


@dataclass
class Findings:
    """Notes on how a table was read, and the problems that stop it, so that all show at once."""

    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def raise_problems(self) -> None:
        count = len(self.problems)
        if count == 1:
            raise ValueError(self.problems[0])
        if count:
            lines = [f"({n}) {text}" for n, text in enumerate(self.problems[:_SHOWN_PROBLEMS], 1)]
            if count > len(lines):
                lines.append(f"... and {count - len(lines):,} more.")
            raise ValueError(f"it has {count:,} problems. " + "\n".join(lines))


def option(name: str, value: str | int | None = None) -> str:
    """A setting as advice: for the command, and in brackets for Python."""
    flag = "--" + name.replace("_", "-")
    if value is None:
        return f"{flag} ({name}=)"
    word = str(value).lower()
    return f"{flag} {word if word[0].isalnum() else repr(value)} ({name}={value!r})"


def check_size(rows: int, columns: int) -> None:
    """Refuse a table past the limits, before it is built."""
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(
            f"it has {rows:,} rows and {columns:,} columns, and the limits are {MAX_ROWS:,} rows, "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Take a sample, or fewer columns."
        )


def check_bytes(size: int) -> None:
    """Refuse a file past the limit, whether as stored or as unpacked."""
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES:,} bytes. Take a sample.")


def plain_name(name: object) -> str:
    """A column's name without its letter case and spacing. A minus sign is no spacing."""
    text = str(name).casefold().strip()
    return text if re.fullmatch(r"-\d+", text) else re.sub(r"[\s_-]+", " ", text).strip()


def find_column(columns: Collection[str], wanted: str, kind: str = "columns with values") -> str:
    """The column that is named `wanted`, up to letter case and spacing."""
    if wanted in columns:
        return wanted
    matches = [name for name in columns if plain_name(name) == plain_name(wanted)]
    if len(matches) != 1:
        raise ValueError(
            f"{len(matches) or 'no'} {kind} are named {wanted!r}. "
            f"Choose among {listed([repr(name) for name in matches or columns], 30)}."
        )
    return matches[0]


def listed(items: Sequence[object] | pd.Index, most: int = 10) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def quoted(items: Iterable[object], most: int = 10) -> str:
    return listed([repr(item[:40] if isinstance(item, str) else item) for item in items], most)


def other_rows(rows: pd.Index) -> str:
    """Where else the problem of the first of these rows occurs."""
    return f" (also row{'s' * (len(rows) > 2)} {listed(rows[1:], 5)})" if len(rows) > 1 else ""
