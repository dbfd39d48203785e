"""Undoing what DDP does to a data set: it deals the examples out, and pads the last round."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_robust.core.ranks import Ranks


def real_examples(loader: Any) -> float:
    """How many examples this rank gets from the loader before the padding starts."""
    sampler = _distributed_sampler(loader)
    if sampler is None:
        return math.inf
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def real_places(loader: Any) -> Tensor | None:
    """Where those examples stand in the data set, or None if DDP does not deal them out."""
    sampler = _distributed_sampler(loader)
    if sampler is None:
        return None
    places = list(DistributedSampler.__iter__(sampler))[: int(real_examples(loader))]
    return torch.tensor(places, dtype=torch.int64)


def gather_examples(x: np.ndarray, y: np.ndarray, loader: Any) -> tuple[np.ndarray, np.ndarray]:
    """Every rank's examples, once each, in the data set's order."""
    if not dist.is_initialized():
        return x, y
    dealt = real_places(loader)
    real = int(min(len(x), real_examples(loader)))
    # Lightning shuffles even an ordered loader, and the order decides ties between neighbours.
    places = range(real) if dealt is None else dealt[:real].numpy()
    shards = Ranks().gather(np.column_stack([x[:real], y[:real], places]))
    if dealt is not None:
        rows = np.concatenate(shards)
        rows = rows[rows[:, -1].argsort()]
    else:  # either the user split the data, or every rank read all of it
        contents = [sorted(map(bytes, shard[:, :-1])) for shard in shards]
        rows = shards[0] if contents.count(contents[0]) == len(shards) else np.concatenate(shards)
    return np.ascontiguousarray(rows[:, :-2]), rows[:, -2].astype(np.int64)


def _distributed_sampler(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), getattr(batches, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            return sampler
    return None
