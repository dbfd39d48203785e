"""Notice rows that are slightly changed copies of others.

A row has near copies if the distances to its nearest neighbours jump t-fold from one to the next.
Among independent rows with a density, that happens to at most 1 in t - 1, in one dimension.
"""

from dataclasses import dataclass

import torch
from scipy.special import bdtrc
from torch import Tensor

from lightning_robust.core.seeds import stream
from lightning_robust.data.rows import fold

_SKETCH_WIDTH = 64
_PROBES = 400
_DISTANCES_AT_ONCE = 2**23
_FALSE_ALARM = 1e-6
_SCALED_PAIRS = 2000
_LEAST_SCALE = 0.1
_MOST_TIES = 0.01


@dataclass(frozen=True)
class _Test:
    """A jump by `factor`, after at most `copies` neighbours and 1/`groups` of all the rows."""

    factor: int
    copies: int
    groups: int


# A few large clusters are ordinary in independent rows, unless they are all but points.
_CLEAR = (_Test(10, 50, 20), _Test(100, 50, 20), _Test(1000, 1000, 4))
_DOUBTFUL = (_Test(10, 50, 4), _Test(100, 50, 4))


def sketch(x: Tensor) -> Tensor:
    """A few float64 numbers for each row, which roughly keep the distances between rows."""
    rows = x.detach().cpu().reshape(len(x), -1).double()
    if rows.shape[1] <= _SKETCH_WIDTH:
        return rows
    # Not a dense projection, in which one column of large units would drown all the others.
    return torch.from_numpy(fold(rows.numpy(), _SKETCH_WIDTH))


def share_of_clear_copies(sketches: Tensor) -> float:
    """Of distinct rows, the share that has near copies, or 0 if ordinary data explains it."""
    return _share(sketches, _typical_gaps(sketches), _CLEAR)


def share_of_doubtful_copies(sketches: Tensor) -> float:
    """The same by a test that tight classes, or a column with a long tail, can also fail."""
    return _share(sketches, sketches.std(0, correction=0), _DOUBTFUL)


def _typical_gaps(points: Tensor) -> Tensor:
    """For each column, the median gap between two rows that differ in it. Outliers leave it be."""
    pairs = torch.randint(len(points), (2, _SCALED_PAIRS), generator=stream("pairs"))
    gaps = (points[pairs[0]] - points[pairs[1]]).abs()
    typical = gaps.where(gaps > 0, torch.nan).nanmedian(0).values
    if (gaps == 0).double().mean() > _MOST_TIES:
        return typical
    # There may be noise on every column. One that holds nothing else must not be magnified.
    return torch.fmax(typical, _LEAST_SCALE * typical.nanmedian())


def _share(sketches: Tensor, scales: Tensor, tests: tuple[_Test, ...]) -> float:
    count = len(sketches)
    reaches = [min(test.copies, count // test.groups) for test in tests]
    if max(reaches) < 5:
        return 0.0
    points = ((sketches - sketches.median(0).values) / scales).nan_to_num(0, 0, 0)
    nearest = _nearest_distances(points, max(reaches) + 1)
    jumps = nearest[:, 1:] / nearest[:, :-1]
    probes = len(jumps)
    for test, reach in zip(tests, reaches, strict=True):
        # Two near rows may both be probes, so their jumps count as one trial.
        pairs = int((jumps[:, :reach] > test.factor).any(1).sum()) // 2
        if pairs and bdtrc(pairs - 1, probes // 2, 1 / (test.factor - 1)) < _FALSE_ALARM:
            return 2 * pairs / probes
    return 0.0


def _nearest_distances(points: Tensor, neighbours: int) -> Tensor:
    """(probes, neighbours): from some random rows to their nearest others, in rising order."""
    probes = torch.randperm(len(points), generator=stream("probes"))[:_PROBES]
    parts = []
    for rows in probes.split(max(1, _DISTANCES_AT_ONCE // len(points))):
        distances = torch.cdist(points[rows], points).topk(neighbours + 1, largest=False).values
        # Below this, cdist's rounding decides a distance.
        resolution = 1e-7 * points[rows].norm(dim=1, keepdim=True) + 1e-12
        parts.append(distances[:, 1:].maximum(resolution))
    return torch.cat(parts)
