"""What every table reader shares: its options, its limits, and the record of what it found."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import pandas as pd

MAX_BYTES = 2**31
MAX_ROWS = 1_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 100_000_000

_SHOWN_PROBLEMS = 20


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a table. `audit` documents all but the last three.

    Attributes:
        needed: The columns that a fitted model takes, by name or as their number. They are kept
            whatever they hold.
        text: The positions, among those, of the categories, even where they hold only digits.
        learned: Whether models train on the table. If not, a class may have a single row.
    """

    ignore: Sequence[str] = ()
    drop_missing: bool = False
    fill_missing: bool = False
    categories: bool = False
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    header: bool | None = None
    sheet: str | None = None
    needed: Sequence[str] | int | None = None
    text: Collection[int] = ()
    learned: bool = True

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")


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
            more = [f"... and {count - len(lines):,} more."] * (count > len(lines))
            raise ValueError(f"it has {count:,} problems. " + "\n".join(lines + more))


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


def other_rows(rows: pd.Index) -> str:
    """Where else the problem of the first of these rows occurs."""
    return f" (also row{'s' * (len(rows) > 2)} {listed(rows[1:], 5)})" if len(rows) > 1 else ""
