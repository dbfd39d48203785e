"""Progress and effort limits of long searches."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm


@contextmanager
def progress_bar(task: str, total: int, show: bool) -> Iterator[Callable[[int], Any]]:
    """Yield a function that counts finished points. The bar appears after two seconds."""
    if not show:
        yield lambda count: None
        return
    with tqdm(desc=task, total=total, unit="point", delay=2, leave=False) as bar:
        yield bar.update


class Effort:
    """What a search may spend: a number of steps, which is reproducible, or seconds."""

    def __init__(self, steps: float = math.inf, seconds: float = math.inf) -> None:
        self._steps, self._deadline = steps, time.monotonic() + seconds

    def spend(self, steps: float = 1) -> bool:
        """Count the steps, and say whether the search may go on."""
        self._steps -= steps
        return self._steps >= 0 and time.monotonic() < self._deadline
