"""Starting weights for certified training."""

import math
import warnings

import torch
from torch import nn


@torch.no_grad()
def initialize_for_intervals(net: nn.Module, generator: torch.Generator) -> None:
    """Draw the trainable dense and convolutional weights as Shi et al. (2021) do.

    With a standard deviation of √(2π) / fan-in, the sizes of a unit's weights sum to about 2. A
    ReLU halves that, so intervals keep their width from layer to layer.
    """
    computed = []
    for name, layer in net.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            weight = layer.weight
            if not isinstance(weight, nn.Parameter):
                computed.append(name)
            elif weight.requires_grad and not nn.parameter.is_lazy(weight):
                drawn = torch.randn(weight.shape, generator=generator)
                weight.copy_(drawn * math.sqrt(2 * math.pi) / weight[0].numel())
    if computed:
        warnings.warn(
            f"initialize=True leaves the layers {computed} as they are, because their weights are "
            "computed from other parameters, as under weight_norm.",
            stacklevel=2,
        )
