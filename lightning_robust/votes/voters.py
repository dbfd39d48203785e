"""The voters that one stream draws from a posterior."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lightning_robust.core.seeds import stream
from lightning_robust.networks.calling.references import Slots
from lightning_robust.votes.gaussian import GaussianNetwork, Voter

_KEPT_WEIGHTS = 2**27


@dataclass(frozen=True)
class SeededVoters:
    """`size` voters, drawn anew and alike at each pass, so that only one is in memory.

    They run in the prior's network, which never learned from S. So the drawn weights are all
    that they have from the posterior.
    """

    posterior: GaussianNetwork
    prior: GaussianNetwork
    size: int
    stream: tuple[int | str, ...]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Voter]:
        generator = stream(*self.stream)
        slots = Slots(self.prior.net)
        for _ in range(self.size):
            with torch.inference_mode(False), torch.no_grad():
                weights = self.posterior.draw(generator)
            yield Voter(self.prior.logits, weights, slots)

    def kept(self) -> "list[Voter] | SeededVoters":
        """The same voters, drawn once if they fit in memory."""
        return list(self) if self.size * self.posterior.size <= _KEPT_WEIGHTS else self

    @torch.no_grad()
    def kl(self) -> float:
        """KL(Q^M‖P^M)."""
        return self.size * self.posterior.kl(self.prior).item()

    @torch.no_grad()
    def log_ratio(self) -> float:
        """Σ ln Q(h)/P(h) over the voters h = w + ε, which is the KL plus Σ (w - v)·ε / λ."""
        generator = stream(*self.stream)
        shift = self.posterior.shift(self.prior)
        product = 0.0
        for _ in range(self.size):
            noise = self.posterior.noise(generator)
            product += sum((shift[name] * noise[name]).sum().item() for name in shift)
        return self.kl() + product / self.posterior.variance
