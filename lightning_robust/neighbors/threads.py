"""Running compiled work on as many cores as torch may use."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def each(function: Callable[..., T], *items: Iterable[Any], threaded: bool = True) -> Iterator[T]:
    """Like `map`. Ctrl-C waits only for the calls that have begun, so keep each one short."""
    if not threaded or torch.get_num_threads() == 1:
        yield from map(function, *items)
        return
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        yield from pool.map(function, *items)
    finally:
        pool.shutdown(cancel_futures=True)
