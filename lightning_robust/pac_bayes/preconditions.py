"""Refuse a stage, or its data, where something would void the bound.

`stage` is a `PriorModule` or a `PosteriorModule`.
"""

from typing import Any

import torch

from lightning_robust.pac_bayes.split import Split
from lightning_robust.threat import check_inputs
from lightning_robust.votes.validation import check_network, check_voters


def check_stage(stage: Any, split: Split) -> None:
    stage.ledger.check_split(split.fingerprint())
    if any(weight.is_complex() for weight in stage.gaussian.parameters()):
        raise ValueError(
            "the network has complex weights, whose imaginary parts would learn outside the KL. "
            "Store them as pairs of real numbers, and use torch.view_as_complex in forward."
        )
    check_inputs(split.x, stage.threat)
    check_network(stage.gaussian.logits, split.x, split.y)
    check_voters(stage.gaussian, split.x)


def check_posterior(posterior: Any, split: Split) -> None:
    ledger, own, prior = posterior.ledger, posterior.gaussian.eval(), posterior.prior.eval()
    check_stage(posterior, split)
    ledger.check_prior(prior)
    if ledger.picked_epoch is None:  # A trained prior was checked when its training began.
        ledger.count_selection(split.check_unseen(ledger.history))
    fixed = prior.constants()
    moved = [name for name, value in own.constants().items() if not torch.equal(value, fixed[name])]
    if moved or own.variance != prior.variance:
        raise ValueError(
            f"the posterior's {moved[0] if moved else 'variance'} differs from the prior's "
            "but is outside the KL, which voids the bound. Frozen weights and BatchNorm "
            "statistics must not change."
        )
