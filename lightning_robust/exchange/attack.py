"""The attack on a VNN-LIB property: many starts in a few boxes, until one of them is unsafe."""

import math

import torch
from torch import Tensor

from lightning_robust.networks.attacks.base import SEARCH, Attack
from lightning_robust.networks.calling.target import Target
from lightning_robust.threat import Threat
from lightning_robust.threat.randomness import Randomness
from lightning_robust.threat.region import Region

_MOMENTUM = 0.7
# Each stage's first and last step, as shares of a box's sides. Its better half goes on.
_STAGES = ((0.5, 0.1), (0.25, 0.03), (0.1, 0.01), (0.02, 0.0005))


class ManyStarts(Attack):
    """Steps follow each side of a box, since those may differ by orders of magnitude.

    Args:
        starts: For all the boxes together. They aim at the groups of the specification in turn.
        steps: Those of each stage.
    """

    def __init__(self, threat: Threat, starts: int, steps: int, *, seed: int = 0) -> None:
        super().__init__(threat, seed=seed)
        self.starts = starts
        self.steps = steps

    def _search(self, target: Target, region: Region, randomness: Randomness) -> Tensor:
        """Points are (starts, boxes, d)."""
        count = max(1, self.starts // len(region))
        rows = torch.arange(len(region), device=region.center.device)
        sides = region.high - region.low
        # A third of the values start at an end, where a linear function is least.
        shares = randomness.uniform(SEARCH, count, sides.shape[1]).transpose(0, 1)
        points = (region.center + 0.75 * sides * shares).clamp(region.low, region.high)
        nearest = target.leads(target.logits(region.center)).argsort(1, descending=True).T
        aims = nearest[torch.arange(count) % len(nearest)]
        best = region.center.clone()
        heights = torch.full_like(best[:, 0], -math.inf)
        for first, last in _STAGES:
            copies = target[rows.repeat(len(points))]
            velocity = torch.zeros_like(points)
            for length in torch.logspace(math.log10(first), math.log10(last), self.steps).tolist():
                leads, gradient = _climb(copies, points, aims)
                highest, start = leads.max(0)
                best = best.where((highest <= heights)[:, None], points[start, rows])
                heights = heights.maximum(highest)
                if (heights > 0).any() or target.deadline.expired:
                    return best
                velocity = _MOMENTUM * velocity + gradient
                points = (points + length * sides * velocity.sign()).clamp(region.low, region.high)
            kept = leads.topk(math.ceil(len(points) / 2), 0).indices
            points = points[kept, rows]
            aims = aims[kept, rows]
        return best


def _climb(target: Target, points: Tensor, aims: Tensor) -> tuple[Tensor, Tensor]:
    """How unsafe each point is, and the gradient towards the group that it aims at."""
    outputs, gradient = target.gradient(
        points.flatten(0, 1), lambda outputs: target.leads(outputs).gather(1, aims.reshape(-1, 1))
    )
    leads = target.leads(outputs).amax(1).nan_to_num(-math.inf, math.inf, -math.inf)
    return leads.view(aims.shape), gradient.view_as(points)
