"""The differentiable bound that certified training is built on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_robust.core.labels import class_indices
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.verification.intervals import interval_bounds
from lightning_robust.threat import Threat, require_network_norm
from lightning_robust.threat.region import Normalization, Region, plain_normalization


def margin_bounds(
    net: Callable[[Tensor], Any],
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    normalized: Normalization | None = None,
    outputs: str | None = None,
) -> Tensor:
    """Lower bounds on logit y minus each logit over the threat, for a loss of your own.

    The result has shape (N, C), is 0 at y, and has gradients for the weights. So
    `cross_entropy(-bounds, y)` is the loss of interval bound propagation (Gowal et al., 2018).
    The network runs once, in its current mode and precision. In training mode, BatchNorm uses the
    statistics of x, and updates its running ones. Rounding is ignored, so for a proof use `verify`.

    Args:
        net: A module or function from inputs to class scores.
        x: (N, ...): the inputs.
        y: Their labels.
        threat: An L∞ or L2 threat, or budgets.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
        outputs: "logits" or "probabilities", for a network whose output could be either.

    >>> import torch
    >>> x, y = torch.tensor([[1.0, 0.0]]), torch.tensor([0])
    >>> margin_bounds(torch.nn.Identity(), x, y, Threat("linf", 0.25))
    tensor([[0.0000, 0.5000]])
    """
    require_network_norm(threat)
    region = Region(x, threat, plain_normalization(normalized))
    y = class_indices(y, len(x), allow_ties=True).to(x.device)
    _, margins = interval_bounds(Logits(net, outputs), region, y)
    return margins.scatter(1, y[:, None], 0.0)
