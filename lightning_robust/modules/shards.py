"""Undoing what DDP does to a data set: it deals the examples out in turn, and pads the last round."""

import math
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DistributedSampler


def real_examples(loader: Any) -> float:
    """How many examples this rank gets from the loader before the padding starts."""
    sampler = _distributed_sampler(loader)
    if sampler is None:
        return math.inf
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def gather_examples(x: np.ndarray, y: np.ndarray, loader: Any) -> tuple[np.ndarray, np.ndarray]:
    """Every rank's examples, once each, in the order that one process would have seen them."""
    if not dist.is_initialized():
        return x, y
    real = min(len(x), real_examples(loader))
    shards: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shards, np.column_stack([x, y])[: int(real)])
    if _distributed_sampler(loader) is not None:
        turns = np.concatenate([np.arange(len(shard)) for shard in shards])
        rows = np.concatenate(shards)[turns.argsort(kind="stable")]
    else:  # either the user split the data, or every rank read all of it
        contents = [sorted(map(bytes, shard)) for shard in shards]
        rows = shards[0] if contents.count(contents[0]) == len(shards) else np.concatenate(shards)
    return np.ascontiguousarray(rows[:, :-1]), rows[:, -1].astype(np.int64)


def _distributed_sampler(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), getattr(batches, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            return sampler
    return None
