"""The two sets of margins whose losses MTL-IBP mixes (De Palma et al., 2024)."""

import torch
from torch import Tensor

from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.graph.evaluation import evaluate
from lightning_robust.networks.graph.graph import Net, trace
from lightning_robust.networks.verification.intervals import interval_margins
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.region import Region


def attacked_bounds(
    net: Net, region: Region, y: Tensor, part: Enclosure, points: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What `interval_bounds` returns, and the margins at an attack's points.

    All three come from one recording. So BatchNorm uses the clean batch's statistics at the
    attack's points too, and all are about the one network that is deployed (Mao et al., 2025).
    """
    like = region.center
    graph = trace(net, like.to(region.dtype).view(-1, *region.shape), like, training=True)
    with torch.autocast(like.device.type, enabled=False):
        bounds = interval_margins(graph, part.map(lambda values: values.to(like)), y, unit=0.0)
        return graph.logits, bounds, margins_of(evaluate(graph, points.to(like)), y)
