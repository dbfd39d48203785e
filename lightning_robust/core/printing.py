"""Counts in words, and text that prints wherever the output goes."""

import sys
import unicodedata

_SPELLED = {
    "∞": "inf",
    "≤": "<=",
    "≥": ">=",
    "−": "-",
    "±": "+/-",
    "×": "x",
    "…": "...",
    "√": "sqrt",
    "‖": "||",
}


def counted(count: int, one: str, many: str | None = None) -> str:
    """A count with the words that agree with it.

    >>> counted(1, "row"), counted(1200, "row"), counted(0, "class is", "classes are")
    ('1 row', '1,200 rows', '0 classes are')
    """
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def printable(text: str) -> str:
    """`text`, with the symbols spelled out that standard output cannot encode, as under cp1252."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(char if char.encode(encoding, "ignore") else _spelled(char) for char in text)


def _spelled(char: str) -> str:
    name = unicodedata.name(char, "")
    if name.startswith("GREEK"):
        return name.split()[-1].lower()
    return _SPELLED.get(char) or char.encode("ascii", "backslashreplace").decode()
