"""Which vote and which risk a call asks for. Where it does not say, it gets the best guarantee."""

from dataclasses import dataclass
from typing import Any

from lightning_robust.bounds.forms import BOUNDS, check_risk
from lightning_robust.networks.verification.verifiers import Intervals, Verifier, resolve_verifier


@dataclass(frozen=True)
class Request:
    """The arguments of `certify` that say what to bound and how, checked and filled in."""

    vote: str
    risk: str
    form: str
    verifier: Verifier


def resolve_request(
    *,
    vote: str | None,
    risk: str | None,
    form: str | None,
    draws: int | None,
    method: Any,
    attacked: bool,
    objective: str | None,
) -> Request:
    """`attacked` says that the call names an attack, and `objective` is the posterior's."""
    if vote is None:
        vote = "drawn" if form is None and draws is None else "exact"
    if vote not in ("exact", "drawn"):
        raise ValueError(f"vote must be 'exact' or 'drawn', not {vote!r}.")
    form = "kl" if form is None else form
    if risk is None:
        risk = _implied_risk(form, attacked, objective)
    check_risk(risk, form)
    if vote == "drawn":
        if form != "kl":
            raise ValueError(f"form={form!r} is for the exact vote. Leave out vote='drawn'.")
        return Request(vote, risk, form, resolve_verifier(method))
    if method is not None and not isinstance(resolve_verifier(method), Intervals):
        raise ValueError(
            f"the exact vote is proved by intervals. For {method!r}, certify the drawn vote: "
            "leave out vote='exact', form= and draws=."
        )
    return Request(vote, risk, form, Intervals())


def _implied_risk(form: str, attacked: bool, objective: str | None) -> str:
    if form in BOUNDS and len(BOUNDS[form].risks) == 1:
        return BOUNDS[form].risks[0]
    if not attacked:
        return "worst_case"
    return "averaged_max" if objective == "averaged_max" else "averaged"
