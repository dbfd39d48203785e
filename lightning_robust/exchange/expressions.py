"""VNN-LIB's syntax: words in brackets, each with the line that it stands on."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MAX_DEPTH = 100
_TOKEN = re.compile(r'[()]|[^\s();"]+|\n|;[^\n]*|"[^"\n]*"?')


class Expression(NamedTuple):
    """A word, or a bracket with its parts, whose word is empty."""

    line: int
    word: str
    parts: Sequence["Expression"] = ()

    @property
    def operator(self) -> str:
        return self.parts[0].word if self.parts else ""

    @property
    def operands(self) -> Sequence["Expression"]:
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
    unclosed: list[tuple[int, list[Expression]]] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token == "(":
            unclosed.append((line, []))
            if len(unclosed) > MAX_DEPTH:
                reason = f"brackets are nested beyond the limit of {MAX_DEPTH}"
                raise Expression(line, "").error(reason)
        elif token[0] != ";":
            # One assertion may be the whole file, so its parts are kept small.
            if token == ")" and unclosed:
                first_line, parts = unclosed.pop()
                done = Expression(first_line, "", tuple(parts))
            else:
                done = Expression(line, sys.intern(token))
            if unclosed:
                unclosed[-1][1].append(done)
            else:
                yield done
    if unclosed:
        raise Expression(unclosed[0][0], "").error("this bracket is never closed")
