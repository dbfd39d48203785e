"""The Clopper-Pearson certificate of one deterministic network."""

from typing import Any

from lightning_robust.bounds.binomial import clopper_pearson_upper
from lightning_robust.results.certificate import Certificate


def holdout_certificate(
    errors: int, *, m: int, delta: float, priors: int, **about: Any
) -> Certificate:
    """For a network with `errors` on m held-out examples, picked there among `priors`."""
    return Certificate(
        # At a delta above one half, the interval can end below the observed rate.
        bound=max(errors / m, clopper_pearson_upper(errors, m, delta / priors)),
        empirical=errors / m,
        form="clopper_pearson",
        m=m,
        delta=delta,
        priors=priors,
        **about,
    )
