"""A Gaussian distribution over the weights of any network."""

import math
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lightning_robust.networks.copies import copy_network

Weights = dict[str, Tensor]


class GaussianNetwork(nn.Module):
    """N(mean, variance · I) over the trainable parameters of a copy of `net`.

    The means are the copy's own parameters. Frozen parameters and buffers stay deterministic.
    """

    def __init__(self, net: nn.Module, variance: float) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module, not a {type(net).__name__}.")
        if not 0 < variance < math.inf:
            raise ValueError(f"variance must be positive and finite, but is {variance}.")
        if any(nn.parameter.is_lazy(weight) for weight in net.parameters()):
            raise ValueError("the network has lazy layers. Call it once, to give them their size.")
        self.net = copy_network(net)
        self.variance = float(variance)
        self.names = [name for name, weight in net.named_parameters() if weight.requires_grad]
        if not self.names:
            raise ValueError("the network has no trainable parameter to put a Gaussian on.")

    def get_extra_state(self) -> Tensor:
        # Not a buffer, which a cast of the module would round.
        return torch.tensor(self.variance, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.variance = state.item()

    def means(self) -> Weights:
        weights = dict(self.net.named_parameters())
        return {name: weights[name] for name in self.names}

    def constants(self) -> Weights:
        """All that decides the output and is outside the KL."""
        tensors = dict(self.net.named_parameters()) | dict(self.net.named_buffers())
        return {name: tensor for name, tensor in tensors.items() if name not in self.names}

    @property
    def size(self) -> int:
        return sum(mean.numel() for mean in self.means().values())

    def prepare(self, x: Tensor) -> Tensor:
        """Inputs on the network's device, in its precision."""
        return x.to(next(iter(self.means().values())))

    def draw(self, generator: torch.Generator | None = None, count: int | None = None) -> Weights:
        """One network's weights, or `count` of them stacked. Gradients reach the means."""
        weights = {}
        for name, mean in self.means().items():
            shape = mean.shape if count is None else (count, *mean.shape)
            # A seed gives the same network on every device and in every precision.
            device = mean.device if generator is None else generator.device
            noise = torch.empty(shape, dtype=torch.float32, device=device)
            noise.normal_(std=math.sqrt(self.variance), generator=generator)
            weights[name] = noise.to(mean).add_(mean)
        return weights

    def voter(self, generator: torch.Generator | None = None) -> nn.Module:
        """One drawn network, whose weights are constants."""
        with torch.no_grad():
            return Voter(self.net, self.draw(generator))

    def voters(self, count: int, generator: torch.Generator) -> Iterator[nn.Module]:
        return (self.voter(generator) for _ in range(count))

    def kl(self, prior: "GaussianNetwork") -> Tensor:
        """KL(self‖prior) = ‖w - v‖² / 2λ, in float64. Both have the same variance λ."""
        pairs = zip(self.means().values(), prior.means().values(), strict=True)
        squares = [(w.double() - v.double()).square().sum() for w, v in pairs]
        return torch.stack(squares).sum() / (2 * self.variance)

    def clone(self, *, trainable: bool) -> Self:
        """An independent copy in eval mode, over the same parameters."""
        other = copy_network(self).eval()
        other.zero_grad()
        for mean in other.means().values():
            mean.requires_grad_(trainable)
        return other


class Voter(nn.Module):
    """`net` with some of its weights replaced."""

    def __init__(self, net: nn.Module, weights: Weights) -> None:
        super().__init__()
        self.net, self.weights, self.training = net, weights, net.training

    def forward(self, *args: Any) -> Tensor:
        return functional_call(self.net, self.weights, args)
