"""The record that a bound's validity rests on. It travels with the weights."""

import json
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.data.seen import History
from lightning_robust.pac_bayes.vote_record import VoteRecord
from lightning_robust.votes.gaussian import GaussianNetwork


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
    # From here on the fields are new in format 2, and their defaults describe format 1.
    # Among how many candidates an earlier run picked the initial network.
    inherited: int = 1
    # What the prior's training and all before it saw, and what the posterior's added.
    history: History = field(default_factory=History)
    learned: History = field(default_factory=History)
    vote: VoteRecord = field(default_factory=VoteRecord)

    @property
    def candidates(self) -> int:
        """T."""
        return self.priors * self.inherited

    @property
    def per_epoch(self) -> int:
        return len(self.variances) * self.tried

    def count_selection(self, candidates: int) -> None:
        self.inherited = max(self.inherited, candidates)

    def history_of_mean(self, candidates: int | None = None) -> History:
        """The record of the prior's mean, which does not depend on the variance."""
        candidates = candidates or self.priors // max(1, len(self.variances))
        name = f"{self.picked_digest}/{candidates}"
        return self.history | History(picks={name: candidates} if candidates > 1 else {})

    def plan(self, epochs: int, done: int, pick_last: int | None) -> None:
        """Count the candidates of a run to `epochs` that starts after `done` of them."""
        if epochs == self.planned_epochs:
            return
        if done < self.planned_epochs:
            # The old plan was left at an epoch that may have been chosen on S.
            self.branches *= self.planned_epochs
        remaining = epochs - done
        self.priors += self.branches * min(remaining, pick_last or remaining) * self.per_epoch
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
        return torch.frombuffer(bytearray(json.dumps(asdict(self)).encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, state: Tensor) -> "Ledger":
        values = json.loads(state.to("cpu", torch.uint8).numpy().tobytes())
        if "vote" in values:
            values |= {key: History.from_values(values[key]) for key in ("history", "learned")}
            values["vote"] = VoteRecord(**values["vote"])
        return cls(**values)


def digest(network: GaussianNetwork) -> str:
    """A fingerprint of the distribution, which a cast to float64 leaves as it is."""
    tensors = (network.get_extra_state(), *network.means().values(), *network.constants().values())
    return fingerprint(*(tensor.double() for tensor in tensors))
