"""When a search must stop. No other code reads the clock to decide that."""

import math
import time

import numpy as np


class _Clock:
    """The time that budgets count. It stands still between `pause` and `resume`, which may nest."""

    def __init__(self) -> None:
        self._pauses = 0
        self._stopped_at: float | None = None
        self._skipped = 0.0

    def now(self) -> float:
        stopped_at = self._stopped_at
        return time.monotonic() - self._skipped if stopped_at is None else stopped_at

    def pause(self) -> None:
        self._stopped_at = self.now()
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if self._pauses == 0:
            self._skipped = time.monotonic() - self.now()
            self._stopped_at = None


CLOCK = _Clock()


class Deadline:
    """Some seconds from now, some steps of work, or both. By default there is no limit.

    Steps are counted from sizes and not from the clock, so a search that only they limit repeats.

    Attributes:
        flag: (1,), bool. Compiled loops, which cannot read a clock, end once it is set.
    """

    def __init__(self, seconds: float | None = None, steps: float = math.inf) -> None:
        self._end = math.inf if seconds is None else CLOCK.now() + seconds
        self._steps = steps
        self._parent: Deadline | None = None
        self.flag = np.zeros(1, bool)

    @property
    def timed(self) -> bool:
        """Whether the clock limits it. If not, a search spends its fixed effort."""
        return self._end < math.inf

    @property
    def left(self) -> float:
        """The seconds that remain, which may be infinite."""
        return 0.0 if self._stopped else max(0.0, self._end - CLOCK.now())

    @property
    def expired(self) -> bool:
        """Whether the time is up, the steps are spent, or the work was stopped."""
        return self._steps < 0 or self.left == 0

    def spend(self, steps: float = 1) -> bool:
        """Count some steps, and say whether the search may go on."""
        self._steps -= steps
        return not self.expired

    def share(self, fraction: float = 1.0, steps: float = math.inf) -> "Deadline":
        """A fraction of the time that is left, with steps of its own. It stops when this does."""
        part = Deadline(self.left * fraction if self.timed else None, steps)
        part._end = min(part._end, self._end)
        part._parent = self
        return part

    def stop(self) -> None:
        """End the work now, and that of every share."""
        self.flag[0] = True

    @property
    def _stopped(self) -> bool:
        return bool(self.flag[0]) or (self._parent is not None and self._parent._stopped)
