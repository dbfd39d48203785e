"""The PAC-Bayes certificate of the exact vote, in which the whole posterior takes part."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_robust.bounds import theorems
from lightning_robust.bounds.forms import BOUNDS
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.seeds import stream
from lightning_robust.networks.calling.margins import Voters, voter_loss
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.holdout import holdout_certificate
from lightning_robust.votes.claim import Claim, Sharing
from lightning_robust.votes.gaussian import GaussianNetwork
from lightning_robust.votes.losses import Margins
from lightning_robust.votes.monte_carlo import (
    BlockSampler,
    default_draws,
    plan_blocks,
    within_logits,
)
from lightning_robust.votes.perturbations import chunk_size

MONTE_CARLO_SHARE = 0.2
# TV compares the voters on one example, so each example needs several.
_TV_PASSES = 10


@dataclass(frozen=True)
class Estimation:
    """How a voter's expected loss is bounded.

    `compared` certificates share delta: T counts them already, and each has its own draws.
    """

    form: str
    voters: Voters
    draws: int | None
    compared: int
    deadline: Deadline


def certify_exact_vote(
    posterior: GaussianNetwork,
    prior: GaussianNetwork,
    claim: Claim,
    estimation: Estimation,
    sharing: Sharing,
) -> Certificate:
    """Bound the vote's risk through the expected loss of one voter."""
    x = claim.x
    y = claim.y
    m = len(y)
    omega = claim.perturbations
    bound = BOUNDS[estimation.form]
    with_tv = bound.estimator == "monte_carlo_tv"
    averaged = claim.risk == "averaged"
    draws = default_draws(posterior.size) if estimation.draws is None else estimation.draws
    blocks = plan_blocks(m, draws, _TV_PASSES if with_tv else 1)
    # The prior's network never learned from S, so a voter has only its weights from the posterior.
    margins = Margins(prior.logits, claim.threat if omega is None else None, claim.normalized)
    # A voter's graph is compared with the voter here, and the mean's on every example below.
    with torch.no_grad():  # The first call also looks at values, which vmap would bar.
        inputs = posterior.prepare(x[: chunk_size(x)])
        prior.logits(inputs.clone())
        weights = within_logits(posterior.draw(stream("check")))
        margins.proved(weights, inputs, y[: len(inputs)].to(inputs.device))
    sample = BlockSampler(
        posterior, margins, estimation.voters, blocks, averaged, claim.seed, estimation.deadline
    )

    def sums(rows: Tensor) -> Tensor:
        """The three sums of `BlockSampler`, and the baseline's errors."""
        if estimation.deadline.expired:
            return torch.tensor([len(rows), len(rows), 0, len(rows)])
        inputs = posterior.prepare(x[rows])
        labels = y[rows].to(inputs.device)
        points = omega(inputs, labels, rows, "S") if omega else inputs[:, None]
        losses = sample(points, labels, int(rows[0]))
        # One perturbation an example keeps the averaged baseline's errors binomial.
        compared = (points[:, :1] if averaged else points).unbind(1)
        wrong = [voter_loss(margins.proved({}, point, labels), "hard") for point in compared]
        return torch.cat([losses, torch.stack(wrong).amax(0).sum().view(1).cpu()])

    size = max(1, chunk_size(x, omega.n if omega else 1) // blocks.size) * blocks.size
    loss, a, tv, errors = sharing.total(sums, m, size, "Certifying").tolist()

    empirical = min(1.0, (a + tv if with_tv else loss) / m)
    spent = MONTE_CARLO_SHARE * claim.delta
    upper = theorems.monte_carlo_bound(empirical, blocks.draws, spent / estimation.compared)
    kl = posterior.kl(prior).item()
    voter_bound = bound.inequality(upper, kl, m, claim.delta - spent, claim.priors)
    fields: dict[str, Any] = claim.fields() | {"verifier": None if omega else "intervals"}
    return Certificate(
        bound=bound.risk_bound(voter_bound),
        subject="majority vote",
        method=bound.method,
        form=estimation.form,
        voter_bound=min(1.0, voter_bound),
        empirical=empirical,
        empirical_upper=upper,
        tv=tv / m if with_tv else None,
        kl=kl,
        voters=estimation.voters,
        variance=posterior.variance,
        draws=blocks.draws,
        monte_carlo_delta=spent,
        baseline=holdout_certificate(round(errors), **fields),
        **fields,
    )
