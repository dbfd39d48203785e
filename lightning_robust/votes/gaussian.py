"""A Gaussian distribution over the weights of any network."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import Tensor, nn

from lightning_robust.networks.calling.copies import copy_network
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.calling.references import Slots
from lightning_robust.threat.region import Normalization, plain_normalization

Weights = dict[str, Tensor]
# Rounding to the weights' precision can undo a projection, so ever shorter ones are tried.
_SHRINKING = (0.999, 0.99, 0.9, 0.5, 0.1, 0.0)


class GaussianNetwork(nn.Module):
    """N(mean, variance · I) over the trainable parameters of a copy of `net`.

    The means are the copy's own parameters. Frozen parameters and buffers stay deterministic.

    Attributes:
        net: The copy.
        logits: The same, read so that it returns one logit for each class.
        normalized: (mean, std), if its inputs are normalised and threats are in raw units.
    """

    logits: Logits

    def __init__(
        self,
        net: nn.Module,
        variance: float,
        outputs: str | None = None,
        normalized: Normalization | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module, not a {type(net).__name__}.")
        if not 0 < variance < math.inf:
            raise ValueError(f"variance must be positive and finite, but is {variance}.")
        if any(nn.parameter.is_lazy(weight) for weight in net.parameters()):
            raise ValueError("the network has lazy layers. Call it once, to give them their size.")
        self.net = copy_network(net)
        # Not a child, or a state dict would hold each weight twice.
        vars(self)["logits"] = Logits(self.net, outputs)
        self.variance = float(variance)
        self.normalized = plain_normalization(normalized)
        self.names = [name for name, weight in self.net.named_parameters() if weight.requires_grad]
        if not self.names:
            raise ValueError("the network has no trainable parameter to put a Gaussian on.")

    def get_extra_state(self) -> Tensor:
        # Not a buffer, which a cast of the module would round.
        return torch.tensor(self.variance, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.variance = state.item()

    def train(self, mode: bool = True) -> Self:
        self.logits.training = mode
        return super().train(mode)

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

    def noise(self, generator: torch.Generator | None = None, count: int | None = None) -> Weights:
        """What a draw adds to the means. It does not depend on their values."""
        noises = {}
        for name, mean in self.means().items():
            shape = mean.shape if count is None else (count, *mean.shape)
            # A seed gives the same network on every device and in every precision.
            device = mean.device if generator is None else generator.device
            noise = torch.empty(shape, dtype=torch.float32, device=device)
            noises[name] = noise.normal_(std=math.sqrt(self.variance), generator=generator).to(mean)
        return noises

    def draw(self, generator: torch.Generator | None = None, count: int | None = None) -> Weights:
        """One network's weights, or `count` of them stacked. Gradients reach the means."""
        means = self.means()
        return {name: e.add_(means[name]) for name, e in self.noise(generator, count).items()}

    def holding(self, weights: Weights) -> AbstractContextManager[None]:
        """A block in which the network has these weights in place of its means."""
        return Slots(self.net).holding(weights)

    def voter(self, generator: torch.Generator | None = None) -> "Voter":
        """One drawn network, whose weights are constants."""
        with torch.no_grad():
            return Voter(self.logits, self.draw(generator))

    def voters(self, count: int, generator: torch.Generator) -> Iterator["Voter"]:
        return (self.voter(generator) for _ in range(count))

    def kl(self, prior: "GaussianNetwork") -> Tensor:
        """KL(self‖prior) = ‖w - v‖² / 2λ, in float64. Both have the same variance λ."""
        squares = [shift.square().sum() for shift in self.shift(prior).values()]
        return torch.stack(squares).sum() / (2 * self.variance)

    def shift(self, prior: "GaussianNetwork") -> Weights:
        """w - v, in float64."""
        centres = prior.means()
        return {name: w.double() - centres[name].double() for name, w in self.means().items()}

    @torch.no_grad()
    def project(self, prior: "GaussianNetwork", limit: float) -> None:
        """Move the means towards the prior's until the KL is below `limit`."""
        kl = self.kl(prior).item()
        if not kl > _SHRINKING[0] * limit:
            return
        shift = self.shift(prior)
        centres = prior.means()
        for room in _SHRINKING:
            scale = room * math.sqrt(limit / kl)
            for name, mean in self.means().items():
                mean.copy_(centres[name] + scale * shift[name])
            if self.kl(prior) <= _SHRINKING[0] * limit:
                return

    def clone(self, *, trainable: bool) -> Self:
        """An independent copy in eval mode, over the same parameters."""
        other = copy_network(self).eval()
        other.zero_grad()
        for mean in other.means().values():
            mean.requires_grad_(trainable)
        return other


class Voter(nn.Module):
    """A network with some of its weights replaced, which are named as in `logits.net`."""

    def __init__(self, logits: Logits, weights: Weights, slots: Slots | None = None) -> None:
        super().__init__()
        self.logits = logits
        self.weights = weights
        self.training = logits.training
        self._slots = slots or Slots(logits.net)

    def forward(self, x: Tensor) -> Tensor:
        with self._slots.holding(self.weights):
            return self.logits(x)

    def standalone(self) -> Logits:
        """A copy of the network that owns these weights."""
        with torch.inference_mode(False), torch.no_grad():
            twin = copy_network(self.logits).requires_grad_(False)
            for name, weight in self.weights.items():
                twin.net.get_parameter(name).copy_(weight)
        return twin
