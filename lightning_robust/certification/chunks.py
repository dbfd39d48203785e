"""Work on a data set in chunks, shared among the processes of a DDP job."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from tqdm.auto import tqdm


def sum_over_chunks(
    work: Callable[[Tensor], Tensor],
    examples: int,
    size: int,
    label: str,
    progress: bool,
    across_ranks: bool,
) -> Tensor:
    """Add up `work(rows)` over consecutive chunks, in one order however many ranks share it."""
    shared = across_ranks and distributed.is_available() and distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)
    chunks = list(enumerate(torch.arange(examples).split(size)))[rank::ranks]
    bar = tqdm(chunks, label, unit="chunk", leave=False, disable=not progress or rank > 0)
    with torch.no_grad():
        sums = {index: work(rows).cpu().double() for index, rows in bar}
    if shared:
        parts: list[dict[int, Tensor]] = [{} for _ in range(ranks)]
        distributed.all_gather_object(parts, sums)
        sums = {index: value for part in parts for index, value in part.items()}
    return torch.stack([sums[index] for index in sorted(sums)]).sum(0)
