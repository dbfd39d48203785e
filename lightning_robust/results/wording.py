"""A certificate in plain words."""

import textwrap
from typing import TYPE_CHECKING

from lightning_robust.results.rounding import rounded_up

if TYPE_CHECKING:
    from lightning_robust.results.certificate import Certificate


def assumptions(c: "Certificate") -> tuple[str, ...]:
    learner = "the network" if c.form == "clopper_pearson" else "the prior"
    return (
        f"The {c.m} examples are independent draws from the distribution of interest.",
        f"Nothing that {learner} was built from (initial weights, preprocessing) saw them.",
        f"The {c.priors} candidate(s) counted in T were fixed before they were seen, and no other "
        "model, setting or seed was compared on them.",
        "Floating-point rounding in the network is negligible.",
    )


def describe(c: "Certificate") -> str:
    subject = "network" if c.form == "clopper_pearson" else "majority vote"
    headline = (
        f"With probability at least {1 - c.delta:.10g}, the {subject}'s "
        f"{c.risk.replace('_', '-')} risk is at most {rounded_up(c.bound)}"
        f"{' (vacuous: this says nothing)' if c.vacuous else ''}, under {c.threat}."
    )
    lines = [_scope(c), _terms(c)]
    if c.voter_bound is not None:
        loss = "risk" if c.voters == "hard" else "soft loss"
        lines.append(
            f"One drawn voter: expected {loss} at most {rounded_up(c.voter_bound)} (no factor 2)."
        )
    if c.baseline is not None:
        lines.append(
            f"The prior's mean network alone: risk at most {rounded_up(c.baseline.bound)} "
            "(Clopper-Pearson). To report the better of the two, halve delta."
        )
    lines.append("Assumed: " + " ".join(assumptions(c)))
    items = [textwrap.fill(s, 100, initial_indent="- ", subsequent_indent="  ") for s in lines]
    return "\n".join([headline, *items])


def _scope(c: "Certificate") -> str:
    if c.attack is None:
        return (
            "That is the chance of an error anywhere in the ball, so it holds against any attack."
        )
    shown = {k: v for k, v in c.attack.items() if v and k not in ("name", "threat")}
    attack = f"{c.attack['name']}({', '.join(f'{key}={value}' for key, value in shown.items())})"
    which = "one noisy copy" if c.risk == "averaged" else f"any of {c.n} noisy copies"
    if c.attack["name"] == "Uniform":
        which = "one point" if c.risk == "averaged" else f"any of {c.n} points"
        source = "drawn uniformly from the ball"
    else:
        source = (
            f"of the point that {attack} finds against one network, drawn from the prior with "
            f"seed {c.seed}"
        )
    return (
        f"That is the chance of an error on {which} {source}. "
        "It says nothing about any other attack."
    )


def _terms(c: "Certificate") -> str:
    counts = f"m = {c.m}, T = {c.priors}, delta = {c.delta:g}"
    if c.empirical_upper is None:
        return f"Terms: empirical risk {c.empirical:.4f}, {counts}; Clopper-Pearson."
    return (
        f"Terms: empirical loss {c.empirical:.4f} (at most {rounded_up(c.empirical_upper)} after "
        f"the Monte Carlo correction, {c.draws} draws), KL = {c.kl:.3g}, {counts}; "
        f"{c.voters} voters, form '{c.form}', factor 2 included."
    )
