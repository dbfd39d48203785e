"""Every form of bound that a certificate can have. A new one needs only an entry here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lightning_robust.bounds import theorems

RISKS = ("averaged", "averaged_max", "worst_case")


@dataclass(frozen=True)
class Bound:
    """How a loss on S becomes a bound on the risk, and how a certificate words that.

    Attributes:
        method: The family, which decides the call that offers this form.
        estimator: How the loss on S is found: by counting examples, or by Monte Carlo, with or
            without the TV term of Theorem 7.
        inequality: From (loss on S, divergence, m, delta, T) to a bound on the expected loss.
        factor: The risk is at most this multiple of the expected loss.
        terms: A sentence, with the certificate's fields in braces.
        risks: The risks that it holds for.
    """

    method: Literal["hold_out", "pac_bayes", "drawn_vote"]
    estimator: Literal["count", "monte_carlo", "monte_carlo_tv"]
    inequality: Callable[[float, float, int, float, int], float]
    factor: int
    terms: str
    risks: tuple[str, ...] = RISKS

    def risk_bound(self, expected_loss: float) -> float:
        return min(1.0, self.factor * expected_loss)


_COUNTS = "m = {m}, T = {priors}, delta = {delta:g}"
_DRAWN = "empirical risk {empirical:.4f}, KL of all voters = {kl:.3g}"


def _exact_vote(
    inequality: Callable[..., float], risks: tuple[str, ...], tv: bool = False
) -> Bound:
    terms = (
        "empirical loss {empirical:.4f} (at most {empirical_upper} after the Monte Carlo "
        "correction, {draws} draws), KL = {kl:.3g}, " + _COUNTS + "; {voters} voters, form "
        "'{form}', factor 2 included"
    )
    estimator: Literal["monte_carlo", "monte_carlo_tv"] = "monte_carlo_tv" if tv else "monte_carlo"
    return Bound("pac_bayes", estimator, inequality, theorems.VOTE_FACTOR, terms, risks)


BOUNDS = {
    "clopper_pearson": Bound(
        "hold_out",
        "count",
        theorems.budget_bound,
        1,
        "empirical risk {empirical:.4f}, " + _COUNTS + "; Clopper-Pearson",
    ),
    "kl": _exact_vote(theorems.seeger_bound, RISKS),
    "theorem6": _exact_vote(theorems.theorem6_bound, ("averaged",)),
    "theorem6_sqrt": _exact_vote(theorems.theorem6_sqrt_bound, ("averaged",)),
    "theorem7": _exact_vote(theorems.theorem7_bound, ("averaged_max",)),
    "theorem7_tv": _exact_vote(theorems.theorem7_bound, ("averaged_max",), tv=True),
    "drawn_budget": Bound(
        "drawn_vote",
        "count",
        theorems.budget_bound,
        1,
        _DRAWN + " within a budget of {kl_budget:g}, " + _COUNTS + "; shifted Clopper-Pearson",
    ),
    "drawn_kl": Bound(
        "drawn_vote",
        "count",
        theorems.disintegrated_bound,
        1,
        _DRAWN + ", log density ratio {log_ratio:.3g}, " + _COUNTS + "; disintegrated PAC-Bayes",
    ),
}


def check_risk(risk: str, form: str = "kl") -> None:
    """Refuse an unknown risk, and a form that the exact vote does not have for it."""
    if risk not in RISKS:
        raise ValueError(f"the risk must be one of {', '.join(RISKS)}, not {risk!r}.")
    forms = exact_forms(risk)
    if form not in forms:
        raise ValueError(f"the {risk} risk has the forms {', '.join(forms)}, not {form!r}.")


def exact_forms(risk: str) -> list[str]:
    """The forms that bound this risk of the exact vote."""
    return [form for form, b in BOUNDS.items() if b.method == "pac_bayes" and risk in b.risks]
