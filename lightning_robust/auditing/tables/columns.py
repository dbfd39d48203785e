"""Whether a column holds numbers or text, and its numbers however they are spelled."""

import re
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from lightning_robust.auditing.tables.reading import Findings, ReadOptions, option, other_rows

MAX_VALUE = 1e30  # Its square, summed over all columns, must fit a float.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".")

_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
_WORDS_FOR_NO_NUMBER = ("unknown", "missing", "n.a.", "--", "–", "—", r"\n", "<na>")
_NO_NUMBER = MISSING + _WORDS_FOR_NO_NUMBER + _SPREADSHEET_ERRORS
_PLAIN = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?"
_CURRENCY = "[$€£¥₹]"
_SPACE = "[ \u00a0\u202f]"
_DIGITS = "[0-9.,](?:[0-9.,'’ \u00a0\u202f]*[0-9])?"
_UNIT = f"{_SPACE}?(?:%|{_CURRENCY})|{_SPACE}[a-zµ°][a-z/²³]*"
_WITH_UNIT = (
    f"(?P<sign>[-+]?)(?P<currency>{_CURRENCY}?){_SPACE}?"
    f"(?P<digits>[-+]?{_DIGITS})(?P<unit>{_UNIT})?"
)
_WITH_SEPARATORS = rf"[-+(]?{_CURRENCY}?\d+(([.,'’]|{_SPACE})\d{{3}})*([.,]\d+)?[-)]?"
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4}))([ t]\d\d?:.*)?"
_AMOUNT = f"{_CURRENCY}?{_DIGITS}(?:{_UNIT})?"
_LEDGER_NEGATIVE = rf"\({_AMOUNT}\)|{_AMOUNT}-"
# The full-width forms and the minus sign. NFKC would also turn 10² into 102.
_PLAIN_CHARACTERS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
_FEW_VALUES = 20
_CODE_SHARE = 0.05


def tidy(cells: pd.Series) -> pd.Series:
    """A column as numbers, as trimmed text, or as objects if it holds both, as a worksheet may.

    A number never passes through text, where another cell's decimal comma could change it.
    """
    if is_any_real_numeric_dtype(cells):
        return cells
    text = cells.astype("string").fillna("").str.strip()
    if cells.dtype != object:
        return text
    is_number = _are_numbers(cells)
    if not is_number.any():
        return text
    if (is_number | (text == "")).all():
        return pd.to_numeric(cells.where(is_number))
    return text.astype(object).mask(is_number, cells)


def as_text(cells: pd.Series) -> pd.Series:
    """A tidy column as text, which is empty where a value is missing."""
    text = cells.astype("string").fillna("")
    return text.str.removesuffix(".0") if is_any_real_numeric_dtype(cells) else text


def _are_numbers(cells: pd.Series) -> pd.Series:
    if cells.dtype != object:
        return pd.Series(False, cells.index)
    kinds = cells.map(lambda cell: isinstance(cell, Real | Decimal) and not isinstance(cell, bool))
    return kinds.astype(bool) & cells.notna()


def _spelled(cells: pd.Series) -> pd.Series:
    """The text of a tidy column, with plain digits and signs. A cell that is a number is empty."""
    text = cells.mask(_are_numbers(cells), "").astype("string")
    if text.str.contains("[−！-～]").any():
        text = text.str.translate(_PLAIN_CHARACTERS).astype("string")
    negative = text.str.fullmatch(_LEDGER_NEGATIVE)
    # Among whole numbers alone, "(1)" or "2-" may be a code or a grade.
    if negative.any() and text.str.contains(rf"\d[.,]\d|{_CURRENCY}").any():
        text = text.mask(negative, "-" + text.str.strip("()-"))
    return text


def decimal_mark(cells: pd.Series) -> str | None:
    """The mark that a column's text leaves no doubt about, if there is one."""
    if is_any_real_numeric_dtype(cells):
        return None
    text = _spelled(cells)
    for mark, other in (".,", ",."):
        # "1,234" may be a thousand and more; "0,234", "1,5", "1234,567" and "1.234,567" cannot.
        point = re.escape(mark)
        grouped = f"\\d{{1,3}}(([{other}'’]|{_SPACE})\\d{{3}})+"
        sure = rf"0?{point}\d+|\d+{point}(\d{{1,2}}|\d{{4,}})|(\d{{4,}}|{grouped}){point}\d+"
        if text.str.fullmatch(f"[-+]?{_CURRENCY}?({sure})([eE][-+]?\\d+)?({_UNIT})?").any():
            return mark
    return None


def doubtful_point(cells: pd.Series, shared: str | None, separator: str | None) -> str | None:
    """A cell like 76.402 whose point may or may not separate thousands, if there is one.

    Args:
        cells: A column that has no sure decimal mark of its own.
        shared: The mark that the table's other columns agree on.
        separator: What separates the cells, if they come from a text file.
    """
    if is_any_real_numeric_dtype(cells) or shared == ".":
        return None
    text = _spelled(cells)
    whole = rf"[-+]?{_CURRENCY}?\d{{1,3}}"
    pointed = text[text.str.fullmatch(rf"{whole}\.\d{{3}}({_UNIT})?")]
    if pointed.empty:
        return None
    if shared == ",":
        # A program that writes decimal commas separates its cells by something else.
        in_doubt = separator in (",", None)
    else:
        # One that writes decimal points seldom uses semicolons, or mixes 458 with 1.567.
        in_doubt = separator in (";", None) or text.str.fullmatch(f"{whole}({_UNIT})?").any()
    return str(pointed.iloc[0]) if in_doubt else None


def holds_dates(cells: pd.Series) -> bool:
    filled = cells[cells != ""]
    return len(filled) > 0 and bool(filled.str.lower().str.fullmatch(_DATE).mean() > 0.5)


def read_numbers(
    cells: pd.Series, name: str, decimal: str | None, options: ReadOptions, findings: Findings
) -> pd.Series | None:
    """A tidy column as float64, with NaN where a value is missing. None for a column of text.

    A cell that cannot be read is a problem in `findings`, and 0 here.
    """
    if is_any_real_numeric_dtype(cells):
        numbers = cells.astype(float)
        unreadable = np.zeros(len(cells), dtype=bool)
    else:
        written = as_text(cells)
        is_number = _are_numbers(cells).to_numpy()
        text = _spelled(cells).str.lower().replace({"true": "1", "false": "0"})
        text = text.mask(text.isin(_NO_NUMBER))
        plain, unit, notes = _plain_spelling(text, decimal)
        valid = plain.str.fullmatch(_PLAIN, na=False).to_numpy(dtype=bool)
        unreadable = ~valid & text.notna().to_numpy()
        if (written != "").any() and _is_text(written[valid | is_number], text[unreadable]):
            return None
        plain = plain.where(valid)
        if unit == "%":
            plain = _without_percent(plain, name, bool(is_number.any()), options, findings)
        elif unit:
            notes.insert(0, f"was read as numbers, in units of {unit!r}")
        findings.notes += [f"Column {name!r} {note}." for note in notes]
        numbers = plain.astype("float64[pyarrow]").astype(float)
        if is_number.any():
            numbers[is_number] = cells[is_number].to_numpy(dtype=float)
    wrong = unreadable | (numbers.abs() > MAX_VALUE).to_numpy()
    if wrong.any():
        findings.problems.append(_no_number(cells[wrong], name, decimal, options))
    return numbers.mask(wrong, 0.0)


def without_column(options: ReadOptions) -> str:
    """The advice to leave a column out, unless a model takes it."""
    return (
        "" if options.needed is not None else f", or leave out the column with {option('ignore')}"
    )


def _no_number(cells: pd.Series, name: str, decimal: str | None, options: ReadOptions) -> str:
    value = str(cells.iloc[0])
    problem = (
        f"row {cells.index[0]}, column {name!r} holds {value[:40]!r}, which is not a plain number "
        f"within ±{MAX_VALUE:g}{other_rows(cells.index)}. Correct it{without_column(options)}."
    )
    has_marks = "," in value or value.count(".") > 1
    if has_marks and decimal is None and re.fullmatch(_WITH_UNIT, value.lower()):
        problem += (
            f" Pass {option('decimal', ',')} if the decimal mark is the comma, or "
            f"{option('decimal', '.')} if it is the point."
        )
    return problem


def _without_percent(
    plain: pd.Series, name: str, has_numbers: bool, options: ReadOptions, findings: Findings
) -> pd.Series:
    """A fitted model, or a bare number beside it, may have 5.3% as 5.3 or as 0.053."""
    if options.percent is None and (options.own_model or has_numbers):
        findings.problems.append(
            f"column {name!r} holds percentages. Pass {option('percent', 'fraction')} if 5.3% "
            f"stands for 0.053, or {option('percent', 'number')} if it stands for 5.3."
        )
    if options.percent == "fraction":
        findings.notes.append(f"Column {name!r} holds percentages, and 5.3% was read as 0.053.")
        return plain + "e-2"  # 5.3 / 100 may be another float than 0.053.
    findings.notes.append(f"Column {name!r} holds percentages, and 5.3% was read as 5.3.")
    return plain


def _plain_spelling(text: pd.Series, decimal: str | None) -> tuple[pd.Series, str, list[str]]:
    """Numbers with a decimal point and no separators, the unit that all had, and any notes."""
    shared_unit = ""
    notes: list[str] = []
    if decimal != "," and text.str.fullmatch(_PLAIN, na=True).all():
        return text, shared_unit, notes
    if text.str.fullmatch(_WITH_UNIT, na=True).all():
        parts = text.str.extract(f"^{_WITH_UNIT}$").fillna("")
        units = (parts["currency"] + parts["unit"].str.strip())[text.notna()].unique()
        if len(units) == 1 and units[0]:
            shared_unit = units[0]
            text = (parts["sign"] + parts["digits"]).where(text.notna())
    other_mark = {None: "", ".": ",", ",": "."}[decimal]
    separator = f"['’{other_mark}]|{_SPACE}"
    pattern = rf"[-+]?[1-9]\d{{0,2}}(({separator})\d{{3}})+({re.escape(decimal or '.')}\d*)?"
    grouped = text.str.fullmatch(pattern, na=False)
    if grouped.any():
        notes.append(f"has thousands separators, as in {text[grouped].iloc[0]!r}")
        text = text.mask(grouped, text.str.replace(separator, "", regex=True))
    if decimal == ",":
        text = text.str.replace(".", "?").str.replace(",", ".")  # A point that is left is a fault.
    return text, shared_unit, notes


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
