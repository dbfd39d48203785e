"""Text that prints wherever the output goes."""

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


def printable(text: str) -> str:
    """`text`, with the symbols spelled out that standard output cannot encode, as under cp1252."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(char if char.encode(encoding, "ignore") else _spelled(char) for char in text)


def _spelled(char: str) -> str:
    name = unicodedata.name(char, "")
    if name.startswith("GREEK"):
        return name.split()[-1].lower()
    return _SPELLED.get(char) or char.encode("ascii", "backslashreplace").decode()
