"""Whether a column holds numbers or text, and its numbers however they are spelled."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from lightning_robust.auditing.tables.reading import Findings, other_rows

MAX_VALUE = 1e30  # Its square, summed over all columns, must fit a float.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".")

_NO_NUMBER: tuple[str, ...] = (
    *MISSING,
    "unknown",
    "missing",
    "n.a.",
    "--",
    "–",
    "—",
    r"\n",
    "<na>",
)
_NO_NUMBER += ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")  # Spreadsheets' errors.
_PLAIN = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?"
_CURRENCY = "[$€£¥₹]"
_SPACE = "[ \u00a0\u202f]"
_DIGITS = "[0-9.,](?:[0-9.,'’ \u00a0\u202f]*[0-9])?"
_UNIT = f"{_SPACE}?(?:%|{_CURRENCY})|{_SPACE}[a-zµ°][a-z/²³]*"
_WITH_UNIT = f"([-+]?)({_CURRENCY}?){_SPACE}?([-+]?{_DIGITS})({_UNIT})?"
_WITH_SEPARATORS = rf"[-+(]?{_CURRENCY}?\d+(([.,'’]|{_SPACE})\d{{3}})*([.,]\d+)?[-)]?"
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4}))([ t]\d\d?:.*)?"
_FEW_VALUES = 20
_CODE_SHARE = 0.05


def decimal_mark(cells: pd.Series) -> str | None:
    """The mark that a column's numbers leave no doubt about, if there is one."""
    if is_any_real_numeric_dtype(cells):
        return None
    for mark, other in (".,", ",."):
        # "1,234" may be a thousand and more; "0,234", "1,5", "1234,567" and "1.234,567" cannot.
        m, grouped = re.escape(mark), f"\\d{{1,3}}(([{other}'’]|{_SPACE})\\d{{3}})+"
        sure = rf"0?{m}\d+|\d+{m}(\d{{1,2}}|\d{{4,}})|(\d{{4,}}|{grouped}){m}\d+"
        if cells.str.fullmatch(f"[-+−]?{_CURRENCY}?({sure})([eE][-+]?\\d+)?({_UNIT})?").any():
            return mark
    return None


def may_be_thousands(cells: pd.Series) -> bool:
    """Whether a column that has no sure decimal mark mixes numbers like 458 and 1.567."""
    if is_any_real_numeric_dtype(cells):
        return False
    whole = rf"[-+−]?{_CURRENCY}?\d{{1,3}}"
    shapes = f"{whole}({_UNIT})?", rf"{whole}\.\d{{3}}({_UNIT})?"
    return all(cells.str.fullmatch(shape).any() for shape in shapes)


def holds_dates(cells: pd.Series) -> bool:
    return bool(cells[cells != ""].str.lower().str.fullmatch(_DATE).mean() > 0.5)


def read_numbers(
    cells: pd.Series, name: str, decimal: str | None, findings: Findings
) -> pd.Series | None:
    """A column as float64, with NaN where a value is missing. None for a column of text.

    A cell that cannot be read is a problem in `findings`, and 0 here.
    """
    if is_any_real_numeric_dtype(cells):
        numbers, unreadable = cells.astype(float), np.zeros(len(cells), dtype=bool)
    else:
        text = cells.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        text = text.mask(text.isin(_NO_NUMBER))
        plain, notes = _plain_spelling(text, decimal)
        valid = plain.str.fullmatch(_PLAIN, na=False).to_numpy(dtype=bool)
        unreadable = ~valid & text.notna().to_numpy()
        if _is_text(text[valid], text[unreadable]):
            return None
        findings.notes += [f"Column {name!r} {note}." for note in notes]
        numbers = plain.where(valid).astype("float64[pyarrow]").astype(float)
    wrong = unreadable | (numbers.abs() > MAX_VALUE).to_numpy()
    if wrong.any():
        rows, value = cells.index[wrong], str(cells.iloc[wrong.argmax()])
        hint = " Pass --decimal ',' if the comma is a decimal mark, or --decimal '.' if it is not."
        findings.problems.append(
            f"row {rows[0]}, column {name!r} holds {value[:40]!r}, which is not a plain number "
            f"within ±{MAX_VALUE:g}{other_rows(rows)}. Correct it, or leave out the column with "
            f"--ignore.{hint * (',' in value and decimal != ',')}"
        )
    return numbers.mask(wrong, 0.0)


def _plain_spelling(text: pd.Series, decimal: str | None) -> tuple[pd.Series, list[str]]:
    """Numbers with a decimal point, without thousands separators or a unit that all share."""
    notes: list[str] = []
    if decimal != "," and text.str.fullmatch(_PLAIN, na=True).all():
        return text, notes
    if text.str.fullmatch(_WITH_UNIT, na=True).all():
        sign, currency, digits, unit = (
            part.fillna("") for _, part in text.str.extract(f"^{_WITH_UNIT}$").items()
        )
        units = (currency + unit.str.strip())[text.notna()].unique()
        if len(units) == 1 and units[0]:
            text = (sign + digits).where(text.notna())
            notes.append(f"was read as numbers, in units of {units[0]!r}")
    separator = f"['’{ {None: '', '.': ',', ',': '.'}[decimal] }]|{_SPACE}"
    pattern = rf"[-+]?[1-9]\d{{0,2}}(({separator})\d{{3}})+({re.escape(decimal or '.')}\d*)?"
    if (grouped := text.str.fullmatch(pattern, na=False)).any():
        notes.append(f"has thousands separators, as in {text[grouped].iloc[0]!r}")
        text = text.mask(grouped, text.str.replace(separator, "", regex=True))
    if decimal == ",":
        text = text.str.replace(".", "?").str.replace(",", ".")
    return text, notes


def _is_text(numbers: pd.Series, others: pd.Series) -> bool:
    """Tell categories and codes, some of which are digits, from numbers with faulty cells."""
    if len(others) == 0:
        return len(numbers) == 0
    if holds_dates(others) and len(others) > len(numbers):
        return True
    if others.str.fullmatch(_WITH_SEPARATORS).all():
        return False
    if others.str.fullmatch(_WITH_UNIT).all():
        return len(numbers) == 0
    if len(others) >= len(numbers):
        return True
    if len(others) < _CODE_SHARE * len(numbers) or not numbers.str.fullmatch(r"\d+").all():
        return False
    counts = others.value_counts()
    are_levels = counts.min() > 1 and len(counts) + numbers.nunique() <= _FEW_VALUES  # 0, 1, 2, 3+
    are_codes = others[others.str.contains(r"\d")].nunique() >= 3
    return bool(are_levels or are_codes)
