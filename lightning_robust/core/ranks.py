"""The processes of a DDP job, where they share one call."""

import atexit
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from lightning_robust.core.content import content_fingerprint

T = TypeVar("T")


class Ranks:
    """The processes of the DDP job, or this one alone. All of them must make each call."""

    def __init__(self, across_ranks: bool = True) -> None:
        shared = across_ranks and distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if shared else 0
        self.count = distributed.get_world_size() if shared else 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.count
        if self.count > 1:
            _pause_at_exit()
            with torch.inference_mode(False):
                distributed.all_gather_object(values, value)
        return values

    def run(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails they all do, so that none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gather((None, f"rank {self.rank} failed: {error}"))
            raise
        results = self.gather((result, None))
        if failure := next((failure for _, failure in results if failure), None):
            raise RuntimeError(failure)
        return [result for result, _ in results]

    def hold_same_model(self, model: Any) -> bool:
        """Whether that is certain. Estimators that each rank fitted for itself may differ."""
        if self.count == 1:
            return True
        state = model.state_dict() if isinstance(model, nn.Module) else model
        return len(set(self.gather(content_fingerprint(state)))) == 1


@cache
def _pause_at_exit() -> None:
    """Let gloo's threads drop the last collective's tensors before Python shuts down.

    That takes the GIL, and a thread that asks for it during the shutdown aborts the process.
    Destroying the group would end those threads, but the group is the user's.
    """
    atexit.register(time.sleep, 0.2)
