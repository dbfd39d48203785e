"""Weights that start and stay sparse, so that certified training keeps the network's units alive.

Intervals widen with the sum of a unit's weights' sizes. From dense weights, the quickest way to
narrow them is to switch units off, and those never return.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class SignedSquare(nn.Module):
    """A weight v·|v| barely moves near 0, so Adam's noise adds no width (Schwarz et al., 2021)."""

    def forward(self, root: Tensor) -> Tensor:
        return root * root.abs()


@torch.no_grad()
def make_sparse(net: nn.Module, spread: float) -> None:
    """Start each hidden unit as a copy of one input, and train its weights as signed squares.

    Args:
        net: A network with BatchNorm after each hidden layer.
        spread: The sum of the sizes of a unit's other weights at the start. That input's is 1.
    """
    if not 0 < spread < math.inf:  # A weight of 0 would have no gradient.
        raise ValueError(f"spread must be positive and finite, but is {spread}.")
    *hidden, head = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    for layer in hidden:
        units, fan_in = layer.weight.flatten(1).shape
        roots = torch.randn(units, fan_in) * math.sqrt(spread / fan_in)
        # In turn, so that a strided first layer overlooks no pixel.
        inputs = torch.randperm(fan_in)[torch.arange(units) % fan_in]
        signs = 1.0 if layer is hidden[0] else torch.randn(units).sign()
        roots[torch.arange(units), inputs] = signs
        layer.weight.copy_(roots.view(layer.weight.shape))
        parametrize.register_parametrization(layer, "weight", SignedSquare())
    nn.init.normal_(head.weight, std=math.sqrt(2 * math.pi) / head.weight.shape[1])


def fold(net: nn.Module) -> None:
    """Leave an ordinary network with the same answers."""
    for layer in list(net.modules()):
        if parametrize.is_parametrized(layer):
            parametrize.remove_parametrizations(layer, "weight")
