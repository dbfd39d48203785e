"""What a certificate for a vote is to say, and how the work is shared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_robust.networks.attacks.spec import attack_to_dict
from lightning_robust.threat import Threat
from lightning_robust.votes.chunks import sum_over_chunks
from lightning_robust.votes.perturbations import Perturbations


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A risk, to be bounded from S = (x, y). Only the worst case has no `perturbations`."""

    x: Tensor
    y: Tensor
    data: str
    grouped: bool
    risk: str
    threat: Threat
    perturbations: Perturbations | None
    delta: float
    priors: int
    seed: int

    def fields(self) -> dict[str, Any]:
        """What the certificates of the vote and of its baseline have in common."""
        names = ("data", "grouped", "risk", "threat", "delta", "priors", "seed")
        fields = {name: getattr(self, name) for name in names} | {"m": len(self.y)}
        if (omega := self.perturbations) is not None:
            fields |= {"attack": attack_to_dict(omega.attack), "n": omega.n}
        return fields


@dataclass(frozen=True)
class Sharing:
    """Whether a pass over a data set shows its progress, and is shared among DDP's ranks."""

    progress: bool
    across_ranks: bool

    def total(self, work: Callable[[Tensor], Tensor], count: int, size: int, label: str) -> Tensor:
        """The sum of `work(rows)` over chunks of `size` rows."""
        return sum_over_chunks(work, count, size, label, self.progress, self.across_ranks)
