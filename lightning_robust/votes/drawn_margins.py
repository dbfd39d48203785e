"""The margins of one network drawn from a Gaussian, to train or to select on."""

import torch
from torch import Tensor

from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.verification.intervals import interval_bounds
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Region
from lightning_robust.votes.gaussian import GaussianNetwork


def drawn_margins(
    gaussian: GaussianNetwork,
    x: Tensor,
    y: Tensor,
    threat: Threat | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Its margins at x, and their interval bounds over the threat. Without one, both are alike."""
    with gaussian.holding(gaussian.draw(generator)):
        if threat is None:
            # A copy, since a network may work on its input in place.
            margins = margins_of(gaussian.logits(x.clone()), y)
            return margins, margins
        region = Region(x, threat, gaussian.normalized, lazy=True)
        logits, bounded = interval_bounds(gaussian.logits, region, y)
        return margins_of(logits, y), bounded
