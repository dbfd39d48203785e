"""Measure a finite vote on test examples."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_robust.attacks.base import Attack
from lightning_robust.certification.perturbations import Perturbations
from lightning_robust.networks.margins import margins_of, voter_loss

_BATCH = 1000


def count_errors(
    shares: Callable[[Tensor], Tensor],
    scores: Callable[[Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    ids: Tensor,
    perturbations: Perturbations,
    white_box: Attack,
) -> Tensor:
    """Counts of errors: clean, averaged, by any attack, and on any of the first 1…n points."""

    def wrong(points: Tensor, labels: Tensor) -> Tensor:
        outputs = torch.cat([shares(batch) for batch in points.split(_BATCH)])
        return voter_loss(margins_of(outputs, labels), "hard").double()

    points = perturbations(x, y, ids, "test")
    clean = wrong(x, y)
    perturbed = wrong(points.flatten(0, 1), y.repeat_interleave(perturbations.n)).view(len(y), -1)
    so_far = perturbed.cummax(1).values
    broken = torch.maximum(clean, so_far[:, -1])
    if (left := broken == 0).any():
        broken[left] = wrong(white_box(scores, x[left], y[left], ids=ids[left.cpu()]), y[left])
    totals = torch.stack([clean.sum(), perturbed.mean(1).sum(), broken.sum()])
    return torch.cat([totals, so_far.sum(0)])
