"""Certificates for a trained vote."""

from pathlib import Path
from typing import Any, Literal

from pytorch_lightning.loggers import Logger

from lightning_robust.bounds import theorems
from lightning_robust.core.checks import check_count, check_seconds
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.ranks import Ranks
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.graph.precision import ieee
from lightning_robust.pac_bayes.datamodule import PacBayesDataModule
from lightning_robust.pac_bayes.defaults import resolve_request
from lightning_robust.pac_bayes.drawn_vote import certify_drawn_vote
from lightning_robust.pac_bayes.ledger import digest
from lightning_robust.pac_bayes.posterior import PosteriorModule, certifiable_vote
from lightning_robust.pac_bayes.preconditions import check_posterior, check_provable, check_within
from lightning_robust.results.certificate import Certificate
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat
from lightning_robust.tracking.certificates import log_certificate
from lightning_robust.tracking.logger import tracked
from lightning_robust.votes.claim import Claim, Sharing
from lightning_robust.votes.exact_vote import Estimation, certify_exact_vote
from lightning_robust.votes.perturbations import (
    Perturbations,
    check_perturbation_count,
    resolve_attack,
)
from lightning_robust.workflows.resume import open_journal


def certify(
    posterior: PosteriorModule,
    data: PacBayesDataModule,
    attack: Attack | None = None,
    delta: float = 0.05,
    *,
    threat: Threat | None = None,
    risk: str | None = None,
    form: str | None = None,
    n: int = 50,
    draws: int | None = None,
    tried: int = 1,
    seed: int = 0,
    logger: Logger | None = None,
    progress: bool = True,
    across_ranks: bool = True,
    vote: Literal["exact", "drawn"] | None = None,
    method: Any = None,
    time_budget: float | None = None,
    resume: str | Path | None = None,
) -> Certificate:
    """Bound the adversarial risk of the posterior's vote, with probability 1 - delta.

    By default that is the worst-case risk of `posterior(x)` itself, which holds against any attack.

    Args:
        posterior: The vote. Its networks run on the module's device.
        data: The split that it was trained with. Only S is used.
        attack: What the averaged risks hold against, so naming one implies such a risk. The
            default is PGD_U for `threat`, else the posterior's own attack.
        delta: The probability that the bound fails. For the exact vote, a fifth goes to the
            Monte Carlo estimate.
        threat: The default is that of the attack, else the posterior's.
        risk: "averaged", "averaged_max" or "worst_case". The default is the worst case, unless
            `form` implies another. With `attack` it is "averaged", or "averaged_max" if that is
            the posterior's objective.
        form: It implies the exact vote, whose default "kl" is the tightest. The paper's are
            "theorem6" and "theorem6_sqrt" for the averaged risk, and "theorem7" and "theorem7_tv"
            for the averaged-max risk.
        n: The number of perturbations for each example.
        draws: It implies the exact vote: the least number of networks in its Monte Carlo estimate.
            The default is 2,000 to 50,000, by the network's size. More draws tighten the bound.
        tried: How many certificates you compare, all fixed in advance. It multiplies T, and
            divides the Monte Carlo estimate's share of delta.
        seed: It fixes the attacked network, the perturbations and the draws.
        logger: A Lightning logger for the figures. MLflow gets the JSON too.
        progress: Show a progress bar.
        across_ranks: In a DDP job, share the work. Every rank must then make this call.
        vote: "drawn", the default, is `posterior(x)` itself. "exact" is the paper's vote of
            infinitely many networks, whose bound is much looser.
        method: The verifier of the worst case: "intervals", "linear" (the default) or "branch".
            The exact vote takes intervals alone.
        time_budget: Seconds for the whole call. The examples that are left then count as errors.
        resume: For the drawn vote's worst case, a file that keeps the proofs as they are made. A
            later call goes on from it, by any method, at no cost to the bound.
    """
    deadline = Deadline(check_seconds(time_budget))
    attacked = attack is not None
    attack, threat = checked_setting(posterior, data, attack, threat)
    request = resolve_request(
        vote=vote,
        risk=risk,
        form=form,
        draws=draws,
        method=method,
        attacked=attacked,
        objective=posterior.hparams["objective"],
    )
    worst_case = request.risk == "worst_case"
    if resume is not None and not (worst_case and request.vote == "drawn"):
        raise ValueError(
            "resume= keeps the proofs of the drawn vote's worst case, and this call asks for the "
            f"{request.vote} vote's {request.risk} risk. Leave it out."
        )
    theorems.check_delta(delta)
    tried = check_count("tried", tried)
    check_perturbation_count(n)
    x, y = data.split.bound_tensors()
    normalized = posterior.prior.normalized
    check_within(x, threat, normalized)
    if worst_case:
        check_provable(posterior.prior, data.split, threat)
    claim = Claim(
        x=x,
        y=y,
        data=fingerprint(x, y),
        grouped=data.split.grouped,
        risk=request.risk,
        threat=threat,
        normalized=normalized,
        perturbations=None if worst_case else Perturbations(posterior.prior, attack, n, seed),
        delta=float(delta),
        priors=posterior.ledger.candidates * tried,
        seed=int(seed),
    )
    ranks = Ranks(ranks_agree(posterior, (claim.fields(), n, request.vote), across_ranks))
    sharing = Sharing(progress, ranks)
    with tracked(logger), ieee():
        if request.vote == "drawn":
            declared = certifiable_vote(posterior)
            model = (declared.fingerprint, declared.voters, posterior.prior.net, normalized)
            question = {"model": model, "data": claim.data, "threat": threat}
            with open_journal(resume, ranks, **question) as journal:
                search = Search(
                    method=request.verifier,
                    deadline=deadline,
                    journal=journal,
                    progress=progress and ranks.rank == 0,
                )
                certificate = certify_drawn_vote(declared, claim, search, sharing)
        else:
            compared = posterior.ledger.tried * tried
            voters = posterior.hparams["voters"]
            estimation = Estimation(request.form, voters, draws, compared, deadline)
            certificate = certify_exact_vote(
                posterior.gaussian, posterior.prior, claim, estimation, sharing
            )
        log_certificate(logger, certificate)
    return certificate


def ranks_agree(posterior: PosteriorModule, question: Any, across_ranks: bool) -> bool:
    """Whether DDP's ranks may share the work. With different votes, each must count its own."""
    ranks = Ranks(across_ranks)
    if ranks.count == 1:
        return False
    settings = [posterior.hparams[name] for name in ("seed", "vote_size", "voters")]
    own = digest(posterior.gaussian), digest(posterior.prior), settings, question
    return all(theirs == own for theirs in ranks.gather(own))


def checked_setting(
    posterior: PosteriorModule,
    data: PacBayesDataModule,
    attack: Attack | None,
    threat: Threat | None,
) -> tuple[Attack, Threat]:
    """Refuse what would void a bound, and fill in the attack and the threat."""
    expected: list[tuple[Any, type]] = [(posterior, PosteriorModule), (data, PacBayesDataModule)]
    for value, kind in expected:
        if not isinstance(value, kind):
            raise TypeError(f"expected a {kind.__name__}, not a {type(value).__name__}.")
    check_posterior(posterior, data.split)
    if attack is None and threat in (None, posterior.threat):
        attack = posterior.attack
    attack, threat = resolve_attack(attack, threat, posterior.prior.normalized)
    if attack is None or threat is None:
        raise ValueError("the posterior was trained without a threat. Pass attack= or threat=.")
    return attack, threat


def finite_vote_bound(certificate: Certificate, vote_size: int, delta: float = 0.01) -> float:
    """Bound the risk of a vote of finitely many drawn networks, such as `posterior(x)`.

    It starts from a certificate of the exact vote. This figure holds with probability at least
    1 - certificate.delta - delta, if the vote's seed was not chosen on the data.

    Args:
        certificate: From `certify` with `vote="exact"`.
        vote_size: The number of networks in the vote.
        delta: The further probability of failure, over their draw.
    """
    theorems.check_delta(delta)
    if certificate.voter_bound is None:
        raise ValueError(
            "this certificate is for a single network or a drawn vote, and needs no correction."
        )
    size = check_count("vote_size", vote_size)
    return theorems.finite_vote_bound(certificate.voter_bound, size, delta)
