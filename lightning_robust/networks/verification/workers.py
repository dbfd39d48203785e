"""Working on several examples at once, on the cores that torch may use."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
# More workers would wait for the interpreter, so further cores go to each one's matrix products.
_MAX_WORKERS = 8
_SHARED_BYTES = 2**30


def workers_within(bytes_each: int) -> int:
    """The most workers that fit the memory that they share."""
    return _SHARED_BYTES // bytes_each


def in_parallel(
    work: Callable[[T, threading.Event], R], items: Iterable[T], most: int = _MAX_WORKERS
) -> Iterator[tuple[T, R]]:
    """Each item with `work(item, stop)`, as they finish. On Ctrl-C or an error, `stop` is set."""
    cores, stop = torch.get_num_threads(), threading.Event()
    workers = max(1, min(cores, most, _MAX_WORKERS))
    running: dict[Future, T] = {}

    def finished() -> Iterator[tuple[T, R]]:
        # With a timeout, since on Windows Ctrl-C cannot interrupt a plain wait.
        for future in wait(running, 0.2, FIRST_COMPLETED).done:
            yield running.pop(future), future.result()

    def start() -> None:
        torch.get_num_threads()  # A thread's first use would undo the next line.
        torch.set_num_threads(cores // workers)

    pool = ThreadPoolExecutor(workers, initializer=start)
    try:
        for item in items:
            running[pool.submit(work, item, stop)] = item
            while len(running) > workers:
                yield from finished()
        while running:
            yield from finished()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
