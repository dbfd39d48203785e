"""The vote of several networks."""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from lightning_robust.networks.calling.margins import Voters

_LEAD = 1e-3


class Networks(Protocol):
    """Voters that can be gone through again and again."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[nn.Module]: ...


class DrawnVote(nn.Module):
    """The vote of fixed networks, which stay in eval mode.

    Args:
        networks: Each returns logits.
        voters: "hard" voters cast their arg-max, "soft" ones their softmax.
        like: A tensor of the networks' dtype, on their device.
    """

    returns_shares = True
    like: Tensor

    def __init__(self, networks: Networks, voters: Voters, like: Tensor) -> None:
        super().__init__()
        self.networks = networks
        self.voters = voters
        self.register_buffer("like", like.new_empty(0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """The vote's shares, (N, C). The gradients are those of the soft vote."""
        return vote(self.networks, x.to(self.like), self.voters)[0]

    def scores(self, x: Tensor) -> Tensor:
        """Logits with the vote's arg-max, and gradients that do not saturate. Attack these."""
        return vote_scores(*vote(self.networks, x.to(self.like), self.voters))

    def drawn_vote(self) -> Self:
        """What every module that `returns_shares` hands to attacks and proofs."""
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        self.training = mode
        return self


def vote(networks: Iterable[nn.Module], x: Tensor, voters: Voters) -> tuple[Tensor, Tensor]:
    """The vote's shares, and the logarithm of the soft vote's, which does not saturate."""
    logits = torch.stack([network(x) for network in networks])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_soft = logits.log_softmax(2).logsumexp(0) - math.log(len(logits))
    if voters == "soft":
        return log_soft.exp(), log_soft
    choices = nn.functional.one_hot(logits.argmax(2), logits.shape[2]).to(logits.dtype)
    soft = log_soft.exp()
    return choices.mean(0) + (soft - soft.detach()), log_soft


def vote_scores(shares: Tensor, log_soft: Tensor) -> Tensor:
    """The soft vote's logits, with the vote's own winner lifted to the top where they disagree."""
    winner = shares.argmax(1, keepdim=True)
    top, soft_winner = log_soft.max(1, keepdim=True)
    lift = (top - log_soft.gather(1, winner) + _LEAD) * (winner != soft_winner)
    return log_soft.scatter_add(1, winner, lift.detach())
