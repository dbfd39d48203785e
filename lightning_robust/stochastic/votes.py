"""A voter's loss, and the vote of several."""

import math
from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

Voters = Literal["hard", "soft"]
_LEAD = 1e-3


def margins_of(logits: Tensor, y: Tensor) -> Tensor:
    """Logit y minus each logit: (N, C), infinite at y, like the margins that intervals prove."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    own = y[:, None] == torch.arange(logits.shape[1], device=y.device)
    return (logits.gather(1, y[:, None]) - logits).masked_fill(own, torch.inf)


def voter_loss(margins: Tensor, voters: Voters) -> Tensor:
    """The 0-1 loss of a hard voter, or 1 - softmax_y of a soft one. Ties and NaN are errors."""
    if voters == "hard":
        return 1 - (margins > 0).all(-1).to(margins.dtype)
    return torch.sigmoid(torch.logsumexp(-margins, -1)).nan_to_num(1.0)


def cross_entropy(margins: Tensor) -> Tensor:
    """-ln softmax_y, from the margins."""
    return nn.functional.softplus(torch.logsumexp(-margins, -1))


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
