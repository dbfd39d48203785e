"""Starting weights for certified training."""

import math

import torch
from torch import nn


@torch.no_grad()
def initialize_for_intervals(net: nn.Module, generator: torch.Generator) -> None:
    """Draw the trainable dense and convolutional weights as Shi et al. (2021) do.

    With a standard deviation of √(2π) / fan-in, the sizes of a unit's weights sum to about 2. A
    ReLU halves that, so intervals keep their width from layer to layer.
    """
    for layer in net.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            weight = layer.weight
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                drawn = torch.randn(weight.shape, generator=generator)
                weight.copy_(drawn * math.sqrt(2 * math.pi) / weight[0].numel())
