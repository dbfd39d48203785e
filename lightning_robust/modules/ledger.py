"""The record that a bound's validity rests on. It travels with the weights."""

import json
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from lightning_robust.data.fingerprint import fingerprint
from lightning_robust.stochastic.gaussian import GaussianNetwork


@dataclass
class Ledger:
    """Which split was used, how many candidates were planned, and which prior was picked."""

    split: str | None = None
    settings: str | None = None
    planned_epochs: int = 0
    # The courses that training may have taken, had S been another sample.
    branches: int = 1
    priors: int = 0
    tried: int = 1
    variances: list[float] = field(default_factory=list)
    picked_epoch: int | None = None
    picked_loss: float | None = None
    picked_digest: str | None = None

    def plan(self, epochs: int, done: int, pick_last: int | None, per_epoch: int) -> None:
        """Count the candidates of a run to `epochs` that starts after `done` of them."""
        if epochs == self.planned_epochs:
            return
        if done < self.planned_epochs:
            # The old plan was left at an epoch that may have been chosen on S.
            self.branches *= self.planned_epochs
        remaining = epochs - done
        self.priors += self.branches * min(remaining, pick_last or remaining) * per_epoch
        self.planned_epochs = epochs

    def check_split(self, split: str) -> None:
        if self.split not in (None, split):
            raise ValueError(
                "this is not the split that the prior was trained with, so S may overlap the "
                "prior's training set. Use the same data, bound_size and seed."
            )

    def check_prior(self, prior: GaussianNetwork) -> None:
        if digest(prior) != self.picked_digest:
            raise ValueError(
                "the prior changed after it was picked, which voids the bound. Train a new one; "
                "after loading, check that net= is built as it was."
            )

    def to_tensor(self) -> Tensor:
        # Lightning and users' code expect a state dict to hold tensors only.
        return torch.tensor(list(json.dumps(asdict(self)).encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, state: Tensor) -> "Ledger":
        return cls(**json.loads(bytes(state.tolist())))


def digest(network: GaussianNetwork) -> str:
    """A fingerprint of the distribution, which a cast to float64 leaves as it is."""
    tensors = (network.get_extra_state(), *network.means().values(), *network.constants().values())
    return fingerprint(*(tensor.double() for tensor in tensors))
