"""Margins, and the losses that follow from them."""

from typing import Literal

import torch
from torch import Tensor, nn

Voters = Literal["hard", "soft"]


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
