"""Rows that belong together, such as one patient's, and so count as a single draw."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.seeds import stream


def group_codes(groups: Any, count: int) -> Tensor:
    """(count,), int64: each row's group, numbered from 0."""
    ids = groups.numpy(force=True) if isinstance(groups, Tensor) else np.asarray(groups)
    if ids.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"groups needs one id for each of {count} rows, but has shape {ids.shape}."
        )
    ids = ids.reshape(-1).astype(str) if ids.dtype.hasobject else ids.reshape(-1)
    missing = np.isin(ids, ["None", "nan", "<NA>"]) if ids.dtype.kind == "U" else ids != ids
    if missing.any():
        raise ValueError(f"row {missing.argmax()} has no group. Give such rows ids of their own.")
    return torch.as_tensor(np.unique(ids, return_inverse=True)[1], dtype=torch.int64)


def one_row_each(groups: Any, count: int, seed: int = 0) -> Tensor:
    """A uniformly random row of each group, in the order of the groups' sorted ids."""
    codes = group_codes(groups, count)
    order = torch.randperm(count, generator=stream("group rows", seed))
    return order[np.unique(codes[order].numpy(), return_index=True)[1]]
