"""Work on a data set in chunks, which the processes of a DDP job share."""

from collections.abc import Callable

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_robust.core.ranks import Ranks


def sum_over_chunks(
    work: Callable[[Tensor], Tensor],
    examples: int,
    size: int,
    label: str,
    progress: bool,
    across_ranks: bool,
) -> Tensor:
    """Add up `work(rows)` over consecutive chunks, in one order however many ranks share it."""
    ranks = Ranks(across_ranks)
    chunks = list(enumerate(torch.arange(examples).split(size)))[ranks.rank :: ranks.count]
    bar = tqdm(chunks, label, unit="chunk", leave=False, disable=not progress or ranks.rank > 0)
    with torch.no_grad():
        own = {index: work(rows).cpu().double() for index, rows in bar}
    sums = {index: value for part in ranks.gather(own) for index, value in part.items()}
    return torch.stack([sums[index] for index in sorted(sums)]).sum(0)
