"""Certificates for a trained vote."""

from typing import Any, Literal

from pytorch_lightning.loggers import Logger

from lightning_robust.bounds import theorems
from lightning_robust.bounds.forms import check_risk
from lightning_robust.core.checks import check_count, check_seconds
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.ranks import Ranks
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.graph.precision import ieee
from lightning_robust.networks.verification.verifiers import Intervals, resolve_verifier
from lightning_robust.pac_bayes.datamodule import PacBayesDataModule
from lightning_robust.pac_bayes.ledger import digest
from lightning_robust.pac_bayes.posterior import PosteriorModule, certifiable_vote
from lightning_robust.pac_bayes.preconditions import check_posterior
from lightning_robust.results.certificate import Certificate
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat, check_inputs
from lightning_robust.tracking.certificates import log_certificate
from lightning_robust.tracking.logger import tracked
from lightning_robust.votes.claim import Claim, Sharing
from lightning_robust.votes.drawn_vote import certify_drawn_vote
from lightning_robust.votes.exact_vote import Estimation, certify_exact_vote
from lightning_robust.votes.perturbations import Perturbations, resolve_attack


def certify(
    posterior: PosteriorModule,
    data: PacBayesDataModule,
    attack: Attack | None = None,
    delta: float = 0.05,
    *,
    threat: Threat | None = None,
    risk: str | None = None,
    form: str = "kl",
    n: int = 50,
    draws: int | None = None,
    tried: int = 1,
    seed: int = 0,
    logger: Logger | None = None,
    progress: bool = True,
    across_ranks: bool = True,
    vote: Literal["exact", "drawn"] = "exact",
    method: Any = "intervals",
    time_budget: float | None = None,
) -> Certificate:
    """Bound the adversarial risk of the posterior's vote, with probability 1 - delta.

    Args:
        posterior: The vote. Its networks run on the module's device.
        data: The split that it was trained with. Only S is used.
        attack: What the averaged risks hold against. The default is PGD_U for `threat`, else the
            posterior's own attack.
        delta: The probability that the bound fails. For the exact vote, a fifth goes to the
            Monte Carlo estimate.
        threat: The default is that of the attack, else the posterior's.
        risk: "averaged", "averaged_max" or "worst_case". The default is the posterior's objective.
        form: For the exact vote. "kl" is the tightest. The paper's are "theorem6" and
            "theorem6_sqrt" for the averaged risk, and "theorem7" and "theorem7_tv" for the
            averaged-max risk.
        n: The number of perturbations for each example.
        draws: For the exact vote, the least number of networks in the Monte Carlo estimate. The
            default is 2,000 to 50,000, by the network's size. More draws tighten the bound.
        tried: How many certificates you compare, all fixed in advance. It multiplies T, and
            divides the Monte Carlo estimate's share of delta.
        seed: It fixes the attacked network, the perturbations and the draws.
        logger: A Lightning logger for the figures. MLflow gets the JSON too.
        progress: Show a progress bar.
        across_ranks: In a DDP job, share the work. Every rank must then make this call.
        vote: "drawn" certifies `posterior(x)` itself, and is much tighter. "exact" is the paper's
            vote of infinitely many networks.
        method: The verifier of a drawn vote's worst case: "intervals", "linear" or "branch".
        time_budget: Seconds for what that verifier does beyond intervals. What is open by then
            counts as an error.
    """
    attack, threat = checked_setting(posterior, data, attack, threat)
    risk = risk or posterior.hparams["objective"]
    check_risk(risk, form)
    check_vote(vote, form, method)
    theorems.check_delta(delta)
    tried = check_count("tried", tried)
    search = Search(method=method, deadline=Deadline(check_seconds(time_budget)))
    x, y = data.split.bound_tensors()
    check_inputs(x, threat)
    omega = None if risk == "worst_case" else Perturbations(posterior.prior, attack, n, seed)
    claim = Claim(
        x=x,
        y=y,
        data=fingerprint(x, y),
        grouped=data.split.grouped,
        risk=risk,
        threat=threat,
        perturbations=omega,
        delta=float(delta),
        priors=posterior.ledger.candidates * tried,
        seed=int(seed),
    )
    sharing = Sharing(progress, ranks_agree(posterior, (claim.fields(), n), across_ranks))
    with tracked(logger), ieee():
        if vote == "drawn":
            certificate = certify_drawn_vote(certifiable_vote(posterior), claim, search, sharing)
        else:
            compared = posterior.ledger.tried * tried
            estimation = Estimation(form, posterior.hparams["voters"], draws, compared)
            certificate = certify_exact_vote(
                posterior.gaussian, posterior.prior, claim, estimation, sharing
            )
        log_certificate(logger, certificate)
    return certificate


def ranks_agree(posterior: PosteriorModule, question: Any, across_ranks: bool) -> bool:
    """Whether DDP's ranks may share the work. With different votes, each must count its own."""
    if (ranks := Ranks(across_ranks)).count == 1:
        return False
    settings = [posterior.hparams[name] for name in ("seed", "vote_size", "voters")]
    own = digest(posterior.gaussian), digest(posterior.prior), settings, question
    return all(theirs == own for theirs in ranks.gather(own))


def check_vote(vote: str, form: str, method: Any) -> None:
    """Refuse an unknown vote, and a setting that belongs to the other one."""
    if vote not in ("exact", "drawn"):
        raise ValueError(f"vote must be 'exact' or 'drawn', not {vote!r}.")
    if vote == "drawn" and form != "kl":
        raise ValueError(
            f"form={form!r} is for the exact vote. A drawn vote's form follows from whether its "
            "posterior has a kl_budget."
        )
    if not isinstance(resolve_verifier(method), Intervals) and vote == "exact":
        raise ValueError(
            f"the exact vote is proved by intervals. For {method!r}, pass vote='drawn'."
        )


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
    attack, threat = resolve_attack(attack, threat)
    if attack is None or threat is None:
        raise ValueError("the posterior was trained without a threat. Pass attack= or threat=.")
    return attack, threat


def finite_vote_bound(certificate: Certificate, vote_size: int, delta: float = 0.01) -> float:
    """Bound the risk of a vote of finitely many drawn networks, such as `posterior(x)`.

    A certificate is for the exact vote. This figure holds with probability at least
    1 - certificate.delta - delta, if the vote's seed was not chosen on the data.

    Args:
        certificate: From `certify`.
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
