"""The Clopper-Pearson certificate of one fixed model."""

from typing import Any

from lightning_robust.bounds.forms import BOUNDS
from lightning_robust.results.certificate import Certificate


def holdout_certificate(
    errors: int,
    *,
    m: int,
    delta: float,
    priors: int,
    subject: str = "network",
    alpha: float = 0.0,
    **about: Any,
) -> Certificate:
    """For a model with `errors` on m held-out examples, picked there among `priors`.

    `alpha` is the chance that an example is falsely proved, which hides that share of the risk.
    """
    bound = BOUNDS["clopper_pearson"]
    return Certificate(
        bound=bound.risk_bound(bound.inequality(errors / m, 0.0, m, delta, priors) / (1 - alpha)),
        empirical=errors / m,
        form="clopper_pearson",
        method=bound.method,
        subject=subject,
        alpha=alpha,
        m=m,
        delta=delta,
        priors=priors,
        **about,
    )
