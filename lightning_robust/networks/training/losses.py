"""Robust losses, as functions of margins: (N, C), logit y minus each logit, infinite at y."""

import torch
from torch import Tensor

from lightning_robust.networks.calling.margins import cross_entropy, voter_loss


def margin_loss(margins: Tensor, kind: str = "cross_entropy") -> Tensor:
    """The mean "cross_entropy", or the mean "linear" loss 1 - softmax_y."""
    return (voter_loss(margins, "soft") if kind == "linear" else cross_entropy(margins)).mean()


def interval_loss(
    clean: Tensor, proved: Tensor, clean_weight: float, kind: str = "cross_entropy"
) -> Tensor:
    """The mean loss of Gowal et al. (2018), from the clean margins and their lower bounds."""
    if clean_weight == 0:  # It saves a part of the backward pass.
        return margin_loss(proved, kind)
    return clean_weight * margin_loss(clean, kind) + (1 - clean_weight) * margin_loss(proved, kind)


def consistency_loss(margins: Tensor, weight: float, entropy: float) -> Tensor:
    """(N,): the loss of Jeong and Shin (2020), from the (copies, N, C) margins of noisy copies.

    With p the copies' mean softmax, it is the mean over the copies of the cross-entropy and of
    `weight` × KL(p ‖ the copy's softmax), plus `entropy` × H(p).
    """
    logs = log_probabilities(margins)
    mean = logs.logsumexp(0) - torch.log(logs.new_tensor(len(logs)))
    divergence = (mean.exp() * (mean - logs)).sum(-1)
    own = cross_entropy(margins) + weight * divergence
    return own.mean(0) - entropy * (mean.exp() * mean).sum(-1)


def log_probabilities(margins: Tensor) -> Tensor:
    """The log-softmax of the logits that have these margins."""
    return (-margins).masked_fill(margins.isposinf(), 0).log_softmax(-1)


def with_cross_entropy(margins: Tensor, loss: Tensor) -> Tensor:
    """The margins, shifted so that each example's cross-entropy is `loss`, of shape (N,).

    It lets a loss of ours pass through a training step that computes a cross-entropy.
    """
    loss = loss.clamp(min=1e-12)
    log_odds = loss + torch.log(-torch.expm1(-loss))  # The inverse of softplus.
    return margins + (torch.logsumexp(-margins, -1) - log_odds)[:, None]
