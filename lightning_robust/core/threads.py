"""The one thread pool. It uses as many cores as torch may."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from lightning_robust.core.deadline import Deadline

T = TypeVar("T")
R = TypeVar("R")
# On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
_POLL_SECONDS = 0.2


def in_parallel(
    work: Callable[[T], R], items: Iterable[T], deadline: Deadline, most: int | None = None
) -> Iterator[tuple[T, R]]:
    """Each item with its `work(item)`, as they finish. None begins after the deadline.

    The deadline is stopped when its time is up, on Ctrl-C and on an error, so work that watches it
    or its flag ends soon.

    Args:
        most: A limit on the workers. The other cores then go to each one's matrix products.
    """
    cores = torch.get_num_threads()
    workers = cores if most is None else max(1, min(cores, most))
    running: dict[Future, T] = {}

    def start_worker() -> None:
        torch.get_num_threads()  # A thread's first use would undo the next line.
        torch.set_num_threads(cores // workers)

    def finished() -> Iterator[tuple[T, R]]:
        if deadline.expired:
            deadline.stop()
        timeout = min(deadline.left, _POLL_SECONDS) or _POLL_SECONDS
        for future in wait(running, timeout, FIRST_COMPLETED).done:
            yield running.pop(future), future.result()

    pool = ThreadPoolExecutor(workers, initializer=start_worker)
    try:
        for item in items:
            if deadline.expired:
                break
            running[pool.submit(work, item)] = item
            while len(running) > workers:
                yield from finished()
        while running:
            yield from finished()
    finally:
        if running:
            deadline.stop()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
