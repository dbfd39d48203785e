"""VNN-LIB's syntax: words in brackets, each with the line that it stands on."""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_DEPTH = 100
_TOKEN = re.compile(r'[()]|[^\s();"]+|\n|;[^\n]*|"[^"\n]*"?')


class Expression(NamedTuple):
    """A word, or a bracket with its parts, whose word is empty."""

    line: int
    word: str
    parts: list["Expression"]

    @property
    def operator(self) -> str:
        return self.parts[0].word if self.parts else ""

    @property
    def operands(self) -> list["Expression"]:
        return self.parts[1:]

    @property
    def shown(self) -> str:
        """How it begins, for a message."""
        return repr((self.word or f"({self.operator} ...)")[:40])

    def error(self, reason: str) -> ValueError:
        return ValueError(f"line {self.line}: {reason}.")


def expressions(text: str) -> Iterator[Expression]:
    """Those at the top level, one at a time."""
    line = 1
    unclosed: list[Expression] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token == "(":
            unclosed.append(Expression(line, "", []))
            if len(unclosed) > MAX_DEPTH:
                raise unclosed[-1].error(f"brackets are nested beyond the limit of {MAX_DEPTH}")
        elif token[0] != ";":
            is_end = token == ")" and unclosed
            done = unclosed.pop() if is_end else Expression(line, token, [])
            if unclosed:
                unclosed[-1].parts.append(done)
            else:
                yield done
    if unclosed:
        raise unclosed[0].error("this bracket is never closed")
