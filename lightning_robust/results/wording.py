"""A certificate in plain words. Throughout, `c` is a `Certificate`."""

import textwrap
from typing import Any

from lightning_robust.bounds.forms import BOUNDS
from lightning_robust.results.rounding import rounded_up


def assumptions(c: Any) -> tuple[str, ...]:
    sample = "come from independent groups of" if c.grouped else "are independent draws from"
    learner = f"the {c.subject}" if c.method == "hold_out" else "the prior"
    stated = [
        f"The {c.m} examples {sample} the distribution of interest.",
        f"Nothing that {learner} was built from (initial weights, preprocessing) saw them.",
        f"The {c.priors} candidate(s) counted in T were fixed before they were seen, and no other "
        "model, setting or seed was compared on them.",
    ]
    if c.method == "drawn_vote":
        chosen = "seed and size" if c.kl_budget is None else "seed, size and budget"
        stated.append(
            f"The vote's {chosen} were chosen without them, and T counts every posterior or "
            "checkpoint whose drawn vote was looked at."
        )
    return (*stated, "Floating-point rounding in the model's own arithmetic is negligible.")


def describe(c: Any) -> str:
    headline = (
        f"With probability at least {1 - c.delta:.10g}, the {c.subject}'s "
        f"{c.risk.replace('_', '-')} risk is at most {rounded_up(c.bound)}"
        f"{' (vacuous: this says nothing)' if c.vacuous else ''}, under {c.threat}."
    )
    lines = [_scope(c)]
    if c.grouped:
        lines.append("The risk is that on a random row of a new group.")
    if c.method == "drawn_vote":
        lines.append(
            f"It is about posterior(x) itself: the {c.vote_size} {c.voters} voter(s) whose "
            f"weights have the fingerprint {c.vote_fingerprint}."
        )
    lines.append(_terms(c))
    if c.alpha:
        lines.append(
            f"An example is falsely proved with probability at most alpha = {c.alpha:g}, so the "
            "bound is divided by 1 - alpha."
        )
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


def _scope(c: Any) -> str:
    if c.risk == "worst_case":
        return (
            "That is the chance of an error anywhere in the region, so it holds against any attack."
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


def _terms(c: Any) -> str:
    upper = None if c.empirical_upper is None else rounded_up(c.empirical_upper)
    terms = BOUNDS[c.form].terms.format_map(vars(c) | {"empirical_upper": upper})
    return f"Terms: {terms}" + (f"; proofs: {c.verifier}." if c.verifier else ".")
