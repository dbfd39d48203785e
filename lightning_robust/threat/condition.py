"""What a result says holds around each example, where that is not "the label is kept"."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Condition:
    """A specification in words, without the values of single examples.

    Attributes:
        kind: Which question was asked.
        detail: The range or the class. It is empty where the examples have nothing in common.

    >>> print(Condition("never_class", "3"))
    the answer is never class 3
    """

    kind: Literal["in_range", "never_class", "specification"]
    detail: str = ""

    @property
    def key(self) -> str:
        """What stands for it in the names of logged figures."""
        if self.kind == "never_class" and self.detail:
            return "never_class_" + re.sub(r"[^\w.-]", "_", self.detail)
        return self.kind

    def __str__(self) -> str:
        if self.kind == "in_range":
            return f"the output stays in {self.detail or 'its range'}"
        if self.kind == "never_class":
            named = f"class {self.detail}" if self.detail else "the example's forbidden class"
            return f"the answer is never {named}"
        return "the outputs meet the specification"


def in_common(conditions: Iterable[Condition | None]) -> Condition | None:
    """The words that are true of all of several batches."""
    distinct = set(conditions)
    if len(distinct) <= 1:
        return next(iter(distinct), None)
    kinds = {"specification" if each is None else each.kind for each in distinct}
    return Condition(kinds.pop() if len(kinds) == 1 else "specification")
