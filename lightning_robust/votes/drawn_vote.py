"""The certificate of the drawn vote, which is one hypothesis and so needs only a count."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_robust.bounds.forms import BOUNDS
from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.calling.margins import Voters
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.holdout import holdout_certificate
from lightning_robust.search.model import Search
from lightning_robust.votes.claim import Claim, Sharing
from lightning_robust.votes.perturbations import chunk_size
from lightning_robust.votes.vote import DrawnVote
from lightning_robust.votes.vote_risks import PROOF_CHUNKS, errs, proves, surely_right
from lightning_robust.votes.voters import Electorate


@dataclass(frozen=True)
class Declared:
    """The vote as it was declared before training, and the fingerprint of its weights."""

    electorate: Electorate
    voters: Voters
    budget: float | None
    fingerprint: str


def certify_drawn_vote(
    declared: Declared, claim: Claim, search: Search, sharing: Sharing
) -> Certificate:
    """Bound the vote's risk. The form follows from whether there is a budget, and nothing else."""
    electorate, budget, m = declared.electorate, declared.budget, len(claim.y)
    kl = electorate.kl()
    if budget is not None and not kl <= budget:
        raise ValueError(
            f"the vote's KL is {kl:.6g}, above its kl_budget of {budget:g}, which voids the bound. "
            "Change a posterior's weights only through its own training."
        )
    log_ratio = electorate.log_ratio() if budget is None else None
    form, divergence = ("drawn_kl", log_ratio) if budget is None else ("drawn_budget", budget)

    like = electorate.prior.prepare(torch.empty(0))
    vote = DrawnVote(electorate.kept(), declared.voters, like)
    # At single points a hard ballot would hide a tie, which counts as an error.
    mean = DrawnVote([electorate.prior.logits], "soft" if claim.perturbations else "hard", like)
    errors, baseline = _count_errors([vote, mean], claim, search, sharing)

    bound = BOUNDS[form]
    verifier = resolve_verifier(search.method).name if claim.perturbations is None else None
    fields: dict[str, Any] = claim.fields() | {"verifier": verifier}
    assert divergence is not None
    expected = bound.inequality(errors / m, divergence, m, claim.delta, claim.priors)
    return Certificate(
        bound=bound.risk_bound(expected),
        subject="drawn vote",
        method=bound.method,
        form=form,
        empirical=errors / m,
        kl=kl,
        kl_budget=budget,
        log_ratio=log_ratio,
        voters=declared.voters,
        variance=electorate.posterior.variance,
        vote_size=electorate.size,
        vote_fingerprint=declared.fingerprint,
        baseline=holdout_certificate(baseline, **fields),
        **fields,
    )


def _count_errors(
    votes: list[DrawnVote], claim: Claim, search: Search, sharing: Sharing
) -> list[int]:
    """For each vote, the examples of S on which it errs, or is not proved."""
    omega, like, m = claim.perturbations, votes[0].like, len(claim.y)

    def unproved(rows: Tensor) -> Tensor:
        x, y = claim.x[rows].to(like.device), claim.y[rows].to(like.device)
        seconds = search.time_budget and search.time_budget * len(rows) / m / len(votes)
        share = replace(search, deadline=Deadline(seconds))
        return torch.stack([(~proves(vote, x, y, claim.threat, share)).sum() for vote in votes])

    def perturbed(rows: Tensor) -> Tensor:
        assert omega is not None
        x, y = claim.x[rows].to(like), claim.y[rows].to(like.device)
        points = omega(x, y, rows, "S")
        if claim.risk == "averaged":  # One perturbation an example keeps the count binomial.
            return torch.stack([errs(vote, points[:, :1], y).sum() for vote in votes])
        open_rows = ((vote, ~surely_right(vote, x, y, claim.threat)) for vote in votes)
        return torch.stack([errs(vote, points[at], y[at]).any(1).sum() for vote, at in open_rows])

    if omega is None:
        counts = sharing.total(unproved, m, PROOF_CHUNKS * chunk_size(claim.x), "Certifying")
    else:
        counts = sharing.total(perturbed, m, chunk_size(claim.x, omega.n), "Certifying")
    return [round(count) for count in counts.tolist()]
