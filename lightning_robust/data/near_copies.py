"""Notice rows that are slightly changed copies of others."""

import torch
from scipy.special import bdtrc
from torch import Tensor

from lightning_robust.core.seeds import stream

_SKETCH_WIDTH, _PROJECTED_WIDTH = 64, 32
_PROBES, _NEIGHBOURS, _DISTANCES = 400, 50, 2**23
_FALSE_ALARM = 1e-6


def sketch(x: Tensor) -> Tensor:
    """A few float64 numbers for each row, which roughly keep the distances between rows."""
    rows = x.detach().cpu().reshape(len(x), -1).double()
    if rows.shape[1] <= _SKETCH_WIDTH:
        return rows
    directions = torch.randn(rows.shape[1], _PROJECTED_WIDTH, generator=stream("sketch"))
    return rows @ directions.double()


def share_of_near_copies(sketches: Tensor) -> float:
    """Of distinct rows, the share that has near copies, or 0 if chance explains it.

    A row has them if the distances to its nearest neighbours jump t-fold from one to the next.
    Among independent rows with a density that happens to at most 1 in t - 1, in one dimension.
    """
    neighbours = min(_NEIGHBOURS, len(sketches) // 4)
    if neighbours < 5:
        return 0.0
    points = ((sketches - sketches.mean(0)) / sketches.std(0)).nan_to_num(0, 0, 0)
    probes = torch.randperm(len(points), generator=stream("probes"))[:_PROBES]
    nearest = torch.cat(
        [
            torch.cdist(points[rows], points).topk(neighbours + 1, largest=False).values[:, 1:]
            for rows in probes.split(max(1, _DISTANCES // len(points)))
        ]
    )
    jumps = (nearest[:, 1:] / nearest[:, :-1].clamp(min=1e-12)).amax(1)
    for factor in (10, 100):
        # Two near rows are both probes, so their jumps count as one trial.
        pairs = int((jumps > factor).sum()) // 2
        if pairs and bdtrc(pairs - 1, len(probes) // 2, 1 / (factor - 1)) < _FALSE_ALARM:
            return 2 * pairs / len(probes)
    return 0.0
