"""The PAC-Bayes certificate of a Gaussian vote."""

from typing import Any

import torch
from torch import Tensor

from lightning_robust.attacks.spec import attack_to_dict
from lightning_robust.bounds import theorems
from lightning_robust.certification.chunks import sum_over_chunks
from lightning_robust.certification.holdout import holdout_certificate
from lightning_robust.certification.losses import Margins
from lightning_robust.certification.monte_carlo import BlockSampler, default_draws, plan_blocks
from lightning_robust.certification.perturbations import Perturbations, chunk_size
from lightning_robust.networks.margins import Voters, voter_loss
from lightning_robust.results.certificate import Certificate
from lightning_robust.seeds import stream
from lightning_robust.stochastic.gaussian import GaussianNetwork
from lightning_robust.threat import Threat

FORMS = {
    "averaged": {
        "kl": theorems.seeger_bound,
        "theorem6": theorems.theorem6_bound,
        "theorem6_sqrt": theorems.theorem6_sqrt_bound,
    },
    "averaged_max": {
        "kl": theorems.seeger_bound,
        "theorem7": theorems.theorem7_bound,
        "theorem7_tv": theorems.theorem7_bound,
    },
    "worst_case": {"kl": theorems.seeger_bound},
}
MONTE_CARLO_SHARE = 0.2
# TV compares the voters on one example, so each example needs several.
_TV_PASSES = 10


def check_risk(risk: str, form: str = "kl") -> None:
    if risk not in FORMS:
        raise ValueError(f"the risk must be one of {', '.join(FORMS)}, not {risk!r}.")
    if form not in FORMS[risk]:
        raise ValueError(f"the {risk} risk has the forms {', '.join(FORMS[risk])}, not {form!r}.")


def certify_vote(
    posterior: GaussianNetwork,
    prior: GaussianNetwork,
    x: Tensor,
    y: Tensor,
    *,
    risk: str,
    threat: Threat,
    perturbations: Perturbations | None,
    voters: Voters,
    priors: int,
    delta: float,
    compared: int = 1,
    form: str = "kl",
    draws: int | None = None,
    seed: int = 0,
    data: str | None = None,
    progress: bool = False,
    across_ranks: bool = False,
) -> Certificate:
    """Bound the vote's risk from S = (x, y). Only the worst case has no `perturbations`.

    `compared` certificates share delta: `priors` counts them already, and each has its own draws.
    """
    m, with_tv = len(y), form == "theorem7_tv"
    draws = default_draws(posterior.size) if draws is None else draws
    blocks = plan_blocks(m, draws, _TV_PASSES if with_tv else 1)
    margins = Margins(posterior.net, threat if perturbations is None else None)
    with torch.no_grad():  # Intervals check themselves at their first call, which vmap would bar.
        inputs = posterior.prepare(x[: chunk_size(x)])
        margins(posterior.draw(stream("check")), inputs, y[: len(inputs)].to(inputs.device))
    sample = BlockSampler(posterior, margins, voters, blocks, risk == "averaged", seed)

    def sums(rows: Tensor) -> Tensor:
        inputs = posterior.prepare(x[rows])
        labels = y[rows].to(inputs.device)
        points = perturbations(inputs, labels, rows, "S") if perturbations else inputs[:, None]
        losses = sample(points, labels, int(rows[0]))
        # One perturbation an example keeps the averaged baseline's errors binomial.
        compared = points[:, :1] if risk == "averaged" else points
        wrong = [voter_loss(margins(prior.means(), p, labels), "hard") for p in compared.unbind(1)]
        return torch.cat([losses, torch.stack(wrong).amax(0).sum().view(1).cpu()])

    size = chunk_size(x, perturbations.n if perturbations else 1)
    size = max(1, size // blocks.size) * blocks.size
    totals = sum_over_chunks(sums, m, size, "Certifying", progress, across_ranks)
    loss, a, tv, errors = totals.tolist()

    empirical = min(1.0, (a + tv if with_tv else loss) / m)
    monte_carlo_delta = MONTE_CARLO_SHARE * delta
    empirical_upper = theorems.monte_carlo_bound(
        empirical, blocks.draws, monte_carlo_delta / compared
    )
    kl = posterior.kl(prior).item()
    voter_bound = FORMS[risk][form](empirical_upper, kl, m, delta - monte_carlo_delta, priors)

    about: dict[str, Any] = {"risk": risk, "threat": threat, "seed": seed, "data": data}
    about |= {"m": m, "delta": delta, "priors": priors}
    if perturbations is not None:
        about |= {"attack": attack_to_dict(perturbations.attack), "n": perturbations.n}
    return Certificate(
        bound=theorems.vote_bound(voter_bound),
        voter_bound=min(1.0, voter_bound),
        empirical=empirical,
        empirical_upper=empirical_upper,
        tv=tv / m if with_tv else None,
        kl=kl,
        form=form,
        voters=voters,
        variance=posterior.variance,
        draws=blocks.draws,
        monte_carlo_delta=monte_carlo_delta,
        baseline=holdout_certificate(round(errors), **about),
        **about,
    )
