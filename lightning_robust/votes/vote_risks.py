"""Where a drawn vote errs, and where it is proved not to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_robust.core.errors import NoProofError
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.calling.margins import margins_of, voter_loss
from lightning_robust.networks.verification.verifiers import Intervals
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization
from lightning_robust.votes.model import VoteModel
from lightning_robust.votes.perturbations import Perturbations, chunk_size
from lightning_robust.votes.vote import DrawnVote

# Proofs take this many chunks at once, so that the few examples left open share an attack.
PROOF_CHUNKS = 15
_BATCH = 250


def surely_right(
    vote: DrawnVote, x: Tensor, y: Tensor, threat: Threat, normalized: Normalization | None
) -> Tensor:
    """(N,), bool: the examples that need no attack, as far as intervals can tell."""
    model = VoteModel(vote, normalized=normalized)
    try:
        return model.proofs(x, y, threat, Search(method=Intervals())).proved.to(y.device)
    except NoProofError:
        return torch.zeros_like(y, dtype=torch.bool)


def errs(vote: DrawnVote, points: Tensor, y: Tensor) -> Tensor:
    """(N, n), bool: where the vote errs or ties, on points of shape (N, n, ...)."""
    if len(y) == 0:
        return y.new_zeros(points.shape[:2], dtype=torch.bool)
    shares = torch.cat([vote(batch) for batch in points.flatten(0, 1).split(_BATCH)])
    margins = margins_of(shares, y.repeat_interleave(points.shape[1]))
    return voter_loss(margins, "hard").bool().view(points.shape[:2])


@dataclass(frozen=True)
class ErrorCounter:
    """Counts a vote's errors on test examples, under `omega` and under an attack on the vote."""

    vote: DrawnVote
    omega: Perturbations
    white_box: Attack

    def __call__(self, x: Tensor, y: Tensor, ids: Tensor) -> Tensor:
        """The counts: clean, averaged, by any attack, and on any of the first 1…n points."""
        counts = torch.zeros(3 + self.omega.n, dtype=torch.float64)
        proved = surely_right(self.vote, x, y, self.white_box.threat, self.white_box.normalized)
        left = (~proved).nonzero()[:, 0].cpu()
        for rows in left.split(chunk_size(x, self.omega.n)) if len(left) else ():
            counts += self._attack(x[rows], y[rows], ids[rows]).cpu()
        return counts

    def _attack(self, x: Tensor, y: Tensor, ids: Tensor) -> Tensor:
        clean = errs(self.vote, x[:, None], y)[:, 0]
        perturbed = errs(self.vote, self.omega(x, y, ids, "test"), y).double()
        so_far = perturbed.cummax(1).values
        broken = clean | so_far[:, -1].bool()
        left = ~broken
        if left.any():
            found = self.white_box(self.vote.scores, x[left], y[left], ids=ids[left.cpu()])
            broken[left] = errs(self.vote, found[:, None], y[left])[:, 0]
        totals = torch.stack([clean.sum(), perturbed.mean(1).sum(), broken.sum()])
        return torch.cat([totals, so_far.sum(0)])
