"""The search for a proof of one group of rows. It can pause at any time.

A leaf of a tree is cheap, but shares its planes and its neurons' ranges with all the others. So
where a tree would grow large, its region is halved, and each part gets its own.
"""

import math
from collections.abc import Callable

from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.branch.search import Part
from lightning_robust.networks.verification.branch.system import Goals, System
from lightning_robust.networks.verification.branch.work import Pace

_MOST_PARTS = 128
_PARTS_BYTES = 2**28


class GroupSearch:
    """Shows that the rows are nowhere all at most 0. Its arguments are those of `Part`.

    Attributes:
        is_divided: Whether the region has been halved.
    """

    def __init__(
        self, system: System, rows: Goals, width: int, look_at: Callable[[Tensor], bool]
    ) -> None:
        self._open = [Part(system, rows, width, look_at)]
        self._proved = math.inf
        self._pace = Pace()
        self.is_divided = False

    @property
    def bound(self) -> float:
        """What is proved of the largest row."""
        return min([self._proved, *(part.bound for part in self._open)])

    @property
    def stuck(self) -> bool:
        return any(part.stuck for part in self._open)

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self._open)

    @property
    def pace(self) -> Pace:
        """That of its one tree, until it is divided."""
        return self._pace if self.is_divided or not self._open else self._open[0].pace

    def run(self, turn: Deadline, deadline: Deadline, may_halve: bool) -> None:
        """The worst part goes first, as it is the likeliest to hold a counterexample."""
        while self._open and not (turn.expired or self.stuck):
            part = min(self._open, key=lambda each: each.estimate)
            before, worst = part.spent, part.estimate
            has_room = len(self._open) < _MOST_PARTS and self.bytes < _PARTS_BYTES
            part.run(turn, deadline, may_halve and has_room)
            self._pace.record(part.spent - before, worst if worst > -math.inf else None)
            if part.found:
                return
            if part.bound > 0:
                self._open.remove(part)
                self._proved = min(self._proved, part.bound)
            elif may_halve and has_room and part.is_slow:
                self._open.remove(part)
                self._open += part.halves()
                self.is_divided = True
