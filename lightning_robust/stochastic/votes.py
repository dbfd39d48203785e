"""The vote of several networks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_robust.networks.margins import Voters

_LEAD = 1e-3


def vote(networks: Iterable[nn.Module], x: Tensor, voters: Voters) -> tuple[Tensor, Tensor]:
    """The vote's shares, and the logarithm of the soft vote's, which does not saturate."""
    logits = torch.stack([network(x) for network in networks])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_soft = logits.log_softmax(2).logsumexp(0) - math.log(len(logits))
    if voters == "soft":
        return log_soft.exp(), log_soft
    ballots = nn.functional.one_hot(logits.argmax(2), logits.shape[2]).to(logits.dtype)
    soft = log_soft.exp()
    return ballots.mean(0) + (soft - soft.detach()), log_soft


def vote_scores(shares: Tensor, log_soft: Tensor) -> Tensor:
    """The soft vote's logits, with the vote's own winner lifted to the top where they disagree."""
    winner, (top, soft_winner) = shares.argmax(1, keepdim=True), log_soft.max(1, keepdim=True)
    lift = (top - log_soft.gather(1, winner) + _LEAD) * (winner != soft_winner)
    return log_soft.scatter_add(1, winner, lift.detach())
