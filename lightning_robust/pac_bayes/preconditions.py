"""Refuse a stage, or its data, where something would void the bound.

`stage` is a `PriorModule` or a `PosteriorModule`.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.errors import NoProofError
from lightning_robust.networks.model import NetworkModel
from lightning_robust.pac_bayes.split import Split
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat, check_inputs
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.votes.gaussian import GaussianNetwork
from lightning_robust.votes.perturbations import chunk_size
from lightning_robust.votes.validation import check_network, check_voters

_PROBE_EXAMPLES = 2


def check_within(x: Tensor, threat: Threat | None, normalized: Normalization | None) -> None:
    """Refuse inputs that are not finite, or lie outside the threat's box in its raw units."""
    check_inputs(x)
    if threat is None:
        return
    try:
        if normalized is None:
            check_inputs(x, threat)
        else:
            for chunk in x.split(chunk_size(x)):
                Region(chunk, threat, normalized)
    except ValueError as error:
        raise ValueError(
            f"{error} A vote takes normalized= once, in PriorModule or fit_and_certify, and this "
            f"one has {normalized}."
        ) from None


def check_provable(gaussian: GaussianNetwork, split: Split, threat: Threat) -> None:
    """Raise `NoProofError` now, at the price of a few examples, if the worst case cannot be had."""
    model = NetworkModel(gaussian.logits, normalized=gaussian.normalized, outputs="logits")
    x = gaussian.prepare(split.x[:_PROBE_EXAMPLES])
    try:
        model.proofs(x, split.y[:_PROBE_EXAMPLES].to(x.device), threat, Search(method="intervals"))
    except NoProofError as error:
        advice = "Or pass risk='averaged', which needs no proof and holds against one attack."
        error.args = (f"{error} {advice}",)
        raise


def check_stage(stage: Any, split: Split) -> None:
    stage.ledger.check_split(split.fingerprint())
    if any(weight.is_complex() for weight in stage.gaussian.parameters()):
        raise ValueError(
            "the network has complex weights, whose imaginary parts would learn outside the KL. "
            "Store them as pairs of real numbers, and use torch.view_as_complex in forward."
        )
    check_within(split.x, stage.threat, stage.gaussian.normalized)
    check_network(stage.gaussian.logits, split.x, split.y)
    check_voters(stage.gaussian, split.x)


def check_posterior(posterior: Any, split: Split) -> None:
    ledger = posterior.ledger
    own = posterior.gaussian.eval()
    prior = posterior.prior.eval()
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
