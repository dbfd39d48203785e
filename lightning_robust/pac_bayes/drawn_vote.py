"""The certificate of the drawn vote, which is one hypothesis and so needs only a count."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lightning_robust.bounds.forms import BOUNDS
from lightning_robust.networks.calling.margins import Voters
from lightning_robust.networks.verification.verifiers import Intervals, resolve_verifier
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.holdout import holdout_certificate
from lightning_robust.results.joining import overwritten
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Search
from lightning_robust.votes.claim import Claim, Sharing
from lightning_robust.votes.model import VoteModel
from lightning_robust.votes.perturbations import Perturbations, chunk_size
from lightning_robust.votes.vote import DrawnVote
from lightning_robust.votes.vote_risks import PROOF_CHUNKS, errs, surely_right
from lightning_robust.votes.voters import SeededVoters
from lightning_robust.workflows.proof_count import ProofCount, ProofCounter, Prove


@dataclass(frozen=True)
class DeclaredVote:
    """The vote as it was declared before training, and the fingerprint of its weights."""

    networks: SeededVoters
    voters: Voters
    budget: float | None
    fingerprint: str


def certify_drawn_vote(
    declared: DeclaredVote, claim: Claim, search: Search, sharing: Sharing
) -> Certificate:
    """Bound the vote's risk. The form follows from whether there is a budget, and nothing else."""
    networks = declared.networks
    m = len(claim.y)
    kl = networks.kl()
    if declared.budget is None:
        form = "drawn_kl"
        divergence = networks.log_ratio()
    elif kl <= declared.budget:
        form = "drawn_budget"
        divergence = declared.budget
    else:
        raise ValueError(
            f"the vote's KL is {kl:.6g}, above its kl_budget of {declared.budget:g}, which voids "
            "the bound. Change a posterior's weights only through its own training."
        )

    like = networks.prior.prepare(torch.empty(0))
    vote = DrawnVote(networks.kept(), declared.voters, like)
    # At single points a hard voter would hide a tie, which counts as an error.
    mean = DrawnVote([networks.prior.logits], "soft" if claim.perturbations else "hard", like)
    verifier = baseline_verifier = None
    if claim.perturbations is None:
        # Time goes by the number of networks. What the vote leaves unused goes to the baseline.
        first = replace(search, deadline=search.deadline.share(len(networks) / (len(networks) + 1)))
        of_vote = _count_unproved(vote, claim, first, sharing, offset=0)
        of_mean = _count_unproved(mean, claim, search, sharing, offset=m)
        errors = of_vote.unproved
        verifier = of_vote.method
        baseline_errors = of_mean.unproved
        baseline_verifier = of_mean.method
    else:
        counts = _count_errors([vote, mean], claim, claim.perturbations, search, sharing)
        errors, baseline_errors = counts

    bound = BOUNDS[form]
    expected = bound.inequality(errors / m, divergence, m, claim.delta, claim.priors)
    return Certificate(
        bound=bound.risk_bound(expected),
        subject="drawn vote",
        method=bound.method,
        verifier=verifier,
        form=form,
        empirical=errors / m,
        kl=kl,
        kl_budget=declared.budget,
        log_ratio=divergence if declared.budget is None else None,
        voters=declared.voters,
        variance=networks.posterior.variance,
        vote_size=len(networks),
        vote_fingerprint=declared.fingerprint,
        baseline=holdout_certificate(baseline_errors, verifier=baseline_verifier, **claim.fields()),
        **claim.fields(),
    )


def _count_unproved(
    vote: DrawnVote, claim: Claim, search: Search, sharing: Sharing, offset: int
) -> ProofCount:
    model = VoteModel(vote, normalized=claim.normalized)

    def proofs(places: Tensor, search: Search) -> Verdicts:
        x = claim.x[places].to(vote.like.device)
        y = claim.y[places].to(vote.like.device)
        return model.proofs(x, y, claim.threat, replace(search, positions=places + offset))

    def prove(chunk: Tensor, rows: Tensor, search: Search) -> Verdicts:
        places = chunk[rows]
        if not resolve_verifier(search.method).searches:
            return proofs(places, search)
        # A search begins with an attack, which the examples that intervals prove do not need.
        quick = proofs(places, replace(search, method=Intervals()))
        rest = quick.undecided.nonzero()[:, 0]
        return overwritten(quick, rest, proofs(places[rest], search)) if len(rest) else quick

    def chunks() -> Iterator[tuple[Tensor, Prove]]:
        for chunk in torch.arange(len(claim.y)).split(PROOF_CHUNKS * chunk_size(claim.x)):
            yield chunk, partial(prove, chunk)

    return ProofCounter(
        chunks=chunks,
        count=len(claim.y),
        radius=claim.threat.radius,
        search=search,
        ranks=sharing.ranks,
        offset=offset,
    ).run()


def _count_errors(
    votes: list[DrawnVote], claim: Claim, omega: Perturbations, search: Search, sharing: Sharing
) -> list[int]:
    """For each vote, the examples of S on which it errs, or for which no time is left."""
    like = votes[0].like

    def errors(vote: DrawnVote, x: Tensor, y: Tensor, points: Tensor) -> Tensor:
        if claim.risk == "averaged":  # One perturbation an example keeps the count binomial.
            return errs(vote, points[:, :1], y).sum()
        left = ~surely_right(vote, x, y, claim.threat, claim.normalized)
        return errs(vote, points[left], y[left]).any(1).sum()

    def in_chunk(rows: Tensor) -> Tensor:
        if search.deadline.expired:
            return torch.full((len(votes),), len(rows))
        x = claim.x[rows].to(like)
        y = claim.y[rows].to(like.device)
        points = omega(x, y, rows, "S")
        return torch.stack([errors(vote, x, y, points) for vote in votes])

    counts = sharing.total(in_chunk, len(claim.y), chunk_size(claim.x, omega.n), "Certifying")
    return [round(count) for count in counts.tolist()]
