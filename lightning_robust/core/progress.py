"""The progress bar of long work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm


@contextmanager
def progress_bar(
    task: str, total: int, show: bool, unit: str = "point"
) -> Iterator[Callable[[int], Any]]:
    """Yield a function that counts finished points. The bar appears after two seconds."""
    if not show:
        yield lambda count: None
        return
    with tqdm(desc=task, total=total, unit=unit, delay=2, leave=False) as bar:
        yield bar.update
