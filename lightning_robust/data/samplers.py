"""Which rows of its data set a loader serves, if it serves each once and favours none."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from lightning_robust.core.printing import counted
from lightning_robust.core.seeds import seeded
from lightning_robust.trainer.shards import real_places

# These may leave rows out, by chance or by the user's own list.
_SUBSETS = (data.RandomSampler, data.SubsetRandomSampler, list, tuple, range, np.ndarray, Tensor)


def served_rows(loader: data.DataLoader, whole_job: bool, as_sample: bool) -> Tensor:
    """The distinct rows, sorted, with no padding of DDP's and with any that `drop_last` would drop.

    Args:
        loader: A loader over a data set with a length.
        whole_job: Count all the rows that a `DistributedSampler` deals out, not just this rank's.
        as_sample: Refuse a sampler whose rows are no independent draws.
    """
    batches: Any = loader.batch_sampler
    plain = type(batches) is data.BatchSampler
    sampler = batches.sampler if plain else batches
    count = len(loader.dataset)  # type: ignore[arg-type]
    if as_sample:
        check_unweighted(sampler)
    dealt = isinstance(sampler, data.DistributedSampler) and sampler.dataset is loader.dataset
    if dealt and type(sampler).__iter__ is data.DistributedSampler.__iter__:
        places = real_places(loader)
        return torch.arange(count) if whole_job or places is None else places.sort().values
    with seeded("sampler"):
        served = sampler if plain else (row for batch in sampler for row in batch)
        rows = torch.from_numpy(np.fromiter(served, np.int64)) % count
    distinct = rows.unique()
    if as_sample and len(distinct) < len(rows):
        raise _refusal(
            sampler, f"serves {counted(len(rows) - len(distinct), 'row')} more than once"
        )
    if as_sample and len(rows) < count and not isinstance(sampler, _SUBSETS):
        raise _refusal(sampler, f"picks {len(rows)} of {count} rows, perhaps by their class")
    return distinct


def check_unweighted(sampler: Any) -> None:
    """Refuse a sampler that favours or repeats rows by design, whatever it happens to draw."""
    sampler = getattr(sampler, "sampler", sampler)
    if isinstance(sampler, data.WeightedRandomSampler):
        raise _refusal(sampler, "weights the rows")
    if getattr(sampler, "replacement", False):
        raise _refusal(sampler, "draws with replacement, and so repeats rows")


def _refusal(sampler: Any, fault: str) -> ValueError:
    return ValueError(
        f"the loader's sampler, a {type(sampler).__name__}, {fault}, so its examples are no "
        "independent draws from the data. Pass loader.dataset, or a random Subset of it."
    )
