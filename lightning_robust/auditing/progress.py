"""A line now and then on what a long audit is doing, which also suits a log file."""

import sys
import threading
from typing import Self

from tqdm.auto import tqdm

from lightning_robust.core.printing import printable

_TICK_SECONDS = 5.0
_TICKS_BETWEEN_REPEATS = 12


class Progress:
    """Within its block, it names each step that lasts. A quick audit prints nothing.

    Attributes:
        step: What the audit is doing now.
        bars: Whether searches draw their own progress bars, which only a terminal can show.
    """

    def __init__(self, show: bool) -> None:
        self.step = "reading the model and the table"
        self.bars = show and sys.stderr.isatty()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True) if show else None

    def __enter__(self) -> Self:
        if self._thread is not None:
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        if self._thread is not None:
            self._thread.join()

    def _report(self) -> None:
        shown = None
        shown_at = 0
        ticks = 0
        while not self._ended.wait(_TICK_SECONDS):
            ticks += 1
            if self.step != shown or ticks - shown_at >= _TICKS_BETWEEN_REPEATS:
                shown = self.step
                shown_at = ticks
                line = f"Auditing, after {ticks * _TICK_SECONDS:,.0f} s: {shown}"
                tqdm.write(printable(line), file=sys.stderr)
