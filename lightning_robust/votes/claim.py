"""What a certificate for a vote is to say, and how the work is shared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_robust.core.ranks import Ranks
from lightning_robust.networks.attacks.spec import attack_to_dict
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization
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
    normalized: Normalization | None
    perturbations: Perturbations | None
    delta: float
    priors: int
    seed: int

    def fields(self) -> dict[str, Any]:
        """What the certificates of the vote and of its baseline have in common."""
        names = ("data", "grouped", "risk", "threat", "delta", "priors", "seed")
        fields = {name: getattr(self, name) for name in names} | {"m": len(self.y)}
        if self.perturbations is not None:
            fields["attack"] = attack_to_dict(self.perturbations.attack)
            fields["n"] = self.perturbations.n
        return fields


@dataclass(frozen=True)
class Sharing:
    """Whether a pass over a data set shows its progress, and the ranks that share it."""

    progress: bool
    ranks: Ranks

    def total(self, work: Callable[[Tensor], Tensor], count: int, size: int, label: str) -> Tensor:
        """The sum of `work(rows)` over chunks of `size` rows, in one order on any ranks."""
        ranks = self.ranks
        chunks = list(enumerate(torch.arange(count).split(size)))[ranks.rank :: ranks.count]
        hidden = not self.progress or ranks.rank > 0

        @torch.no_grad()
        def own_sums() -> dict[int, Tensor]:
            bar = tqdm(chunks, label, unit="chunk", leave=False, disable=hidden)
            return {index: work(rows).cpu().double() for index, rows in bar}

        sums = {index: value for part in ranks.run(own_sums) for index, value in part.items()}
        return torch.stack([sums[index] for index in sorted(sums)]).sum(0)
