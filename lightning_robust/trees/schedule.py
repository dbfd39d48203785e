"""Searching many rows on all cores, within a fixed effort or a time."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np
import torch

from lightning_robust.core.progress import progress_bar

FIRST_WORK = 2e6  # for each row in the first round against a clock: about 10 ms
GROWTH = 6


def search_rows(
    searches: Sequence[Callable[[float], bool]],
    work: float,
    deadline: float,
    stop: np.ndarray,
    progress: bool,
) -> None:
    """Call each search with some work, until it says that it is done.

    Without a deadline each gets `work` once. With one, rounds of growing work let easy rows go
    first. The threads are as many as torch uses. `stop[0]` is set to end their compiled loops.
    """
    threads, timed = torch.get_num_threads(), deadline < math.inf
    done = np.zeros(len(searches), bool)
    work = FIRST_WORK if timed else work

    def take(rows: Iterator[int], work: float) -> None:
        for row in rows:
            if stop[0]:
                return
            done[row] = searches[row](work)

    with (
        progress_bar("Searching trees", len(done), progress) as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        try:
            shown = 0
            while not done.all() and time.monotonic() < deadline and work < 1e15:
                queue = map(int, np.flatnonzero(~done))
                running = {pool.submit(take, queue, work) for _ in range(threads)}
                while running and (left := deadline - time.monotonic()) > 0:
                    finished, running = wait(running, min(left, 0.2), FIRST_EXCEPTION)
                    for future in finished:
                        future.result()
                    advance(-shown + (shown := int(done.sum())))
                if not timed:
                    break
                work *= GROWTH
        finally:
            stop[0] = True
