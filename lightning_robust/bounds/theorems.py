"""The theorems, one function each. Numbers refer to Viallard, Vidot, Habrard and Morvant (2021).

Throughout, `empirical` is the mean loss of a drawn voter on the m examples of S, `kl` is KL(Q‖P),
and `priors` is T, the number of candidates in the union bound. For a drawn vote, which is one
hypothesis, `empirical` is the share of S on which it is not known to be right.
"""

import math

from scipy.special import log_ndtr, ndtr, ndtri

from lightning_robust.bounds.binomial import clopper_pearson_upper
from lightning_robust.bounds.kl import kl_deviation, kl_inverse

VOTE_FACTOR = 2
_LEAST_LEVEL = 1e-100


def seeger_bound(empirical: float, kl: float, m: int, delta: float, priors: int = 1) -> float:
    """Bound the expected loss of a voter drawn from the posterior, with probability 1 - delta.

    Maurer (2004), Theorem 5, with a union bound over `priors` candidate priors.
    """
    return kl_inverse(empirical, (kl + maurer_confidence(m, delta, priors)) / m)


def theorem6_bound(empirical: float, kl: float, m: int, delta: float, priors: int = 1) -> float:
    """Viallard et al., Theorem 6: a drawn voter's averaged loss, with probability 1 - delta.

    It takes the loss on m examples, KL(Q‖P) and T. Twice the result bounds the vote's risk.
    """
    return kl_inverse(empirical, (kl + theorem6_confidence(m, delta, priors)) / m)


def theorem6_sqrt_bound(
    empirical: float, kl: float, m: int, delta: float, priors: int = 1
) -> float:
    """Theorem 6, equation 10: equation 9 after Pinsker's inequality."""
    return empirical + math.sqrt((kl + theorem6_confidence(m, delta, priors)) / (2 * m))


def theorem7_bound(empirical: float, kl: float, m: int, delta: float, priors: int = 1) -> float:
    """Viallard et al., Theorem 7: as `theorem6_bound`, for the averaged-max loss.

    `empirical` takes each voter's own worst perturbation, or else includes the TV term.
    """
    return empirical + math.sqrt((kl + maurer_confidence(m, delta, priors)) / (2 * m))


def budget_bound(empirical: float, budget: float, m: int, delta: float, priors: int = 1) -> float:
    """Bound the risk of one draw from a Gaussian whose KL is within a budget fixed before S.

    The Clopper-Pearson bound at Φ(Φ⁻¹(δ/T) - √(2 budget)). At 0 it is the hold-out bound.
    """
    z = ndtri(delta / priors) - math.sqrt(2 * budget)
    level = float(ndtr(z)) if budget else delta / priors
    if level < _LEAST_LEVEL:  # It is about to underflow. Chernoff's bound is a little larger.
        return kl_inverse(empirical, -float(log_ndtr(z)) / m)
    # At a level above one half, the interval can end below the observed rate.
    return max(empirical, clopper_pearson_upper(round(empirical * m), m, level))


def disintegrated_bound(
    empirical: float, log_ratio: float, m: int, delta: float, priors: int = 1
) -> float:
    """Bound the risk of one draw h from any posterior, where `log_ratio` is ln Q(h)/P(h).

    Rivasplata et al. (2020), Theorem 1, with Maurer's moment bound.
    """
    return kl_inverse(empirical, max(log_ratio + maurer_confidence(m, delta, priors), 0.0) / m)


def maurer_confidence(m: int, delta: float, priors: int) -> float:
    """ln(2T√m / δ)."""
    return math.log(2 * priors * math.sqrt(m) / delta)


def theorem6_confidence(m: int, delta: float, priors: int) -> float:
    """ln(T(m + 1) / δ)."""
    return math.log(priors * (m + 1) / delta)


def vote_bound(surrogate: float) -> float:
    """Theorem 5: where the vote errs, a drawn voter's expected loss is at least one half."""
    return min(1.0, VOTE_FACTOR * surrogate)


def monte_carlo_bound(estimate: float, terms: int, delta: float) -> float:
    """Bound the expectation of a mean of independent terms in [0, 1], with probability 1 - delta.

    Hoeffding (1963), Theorem 1. The terms need not share a distribution.
    """
    return kl_inverse(estimate, math.log(1 / delta) / terms)


def finite_vote_bound(surrogate: float, voters: int, delta: float) -> float:
    """Bound the risk of a vote of finitely many drawn voters, with a further probability delta."""
    return vote_bound(kl_deviation(surrogate, math.log(1 / delta) / voters))


def check_delta(delta: float) -> None:
    """Refuse a failure probability that is not one."""
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1, but is {delta}.")


def check_budget(budget: float | None) -> float | None:
    """A `kl_budget`, as a plain value."""
    if budget is not None and not 0 <= budget < math.inf:
        raise ValueError(f"kl_budget must be finite and not negative, but is {budget}.")
    return None if budget is None else float(budget)
