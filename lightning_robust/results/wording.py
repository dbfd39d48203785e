"""A certificate in plain words. Throughout, `c` is a `Certificate`."""

import textwrap
from typing import Any

from lightning_robust.bounds.forms import BOUNDS
from lightning_robust.core.printing import counted
from lightning_robust.results.rounding import rounded_up

_TIGHTER = {"intervals": "linear", "linear": "branch"}
_TRAIN_THE_PRIOR = "Train the prior longer or with a smaller variance, or lower the radius."
_MORE_TIME = "If time ran out, raise time_budget."


def assumptions(c: Any) -> tuple[str, ...]:
    sample = "come from independent groups of" if c.grouped else "are independent draws from"
    learner = f"the {c.subject}" if c.method == "hold_out" else "the prior"
    stated = [
        f"The {c.m} examples {sample} the distribution of interest.",
        f"Nothing that {learner} was built from (initial weights, preprocessing) saw them.",
        f"The {c.priors} candidate(s) counted in T were fixed before they were seen, and no other "
        "model, setting or seed was compared on them.",
    ]
    if c.condition or c.own_boxes:
        stated.append("What is asked of an example follows from it alone, by a rule fixed before.")
    if c.method == "drawn_vote":
        chosen = "seed and size" if c.kl_budget is None else "seed, size and budget"
        stated.append(
            f"The vote's {chosen} were chosen without them, and T counts every posterior or "
            "checkpoint whose drawn vote was looked at."
        )
    return (*stated, "Floating-point rounding in the model's own arithmetic is negligible.")


def describe(c: Any) -> str:
    boxes = " within each example's own box" if c.own_boxes else ""
    headline = (
        f"With probability at least {1 - c.delta:.10g}, the {c.subject}'s "
        f"{c.risk.replace('_', '-')} risk is at most {rounded_up(c.bound)}"
        f"{' (vacuous: this says nothing)' if c.vacuous else ''}, under {c.threat}{boxes}."
    )
    lines = [_scope(c)]
    if c.vacuous:
        lines.append("Next: " + " ".join(_next_steps(c)))
    if c.grouped:
        lines.append("The risk is that on a random row of a new group.")
    if c.method == "drawn_vote":
        lines.append(
            f"It is about posterior(x) itself: the {counted(c.vote_size, f'{c.voters} voter')} "
            f"whose weights have the fingerprint {c.vote_fingerprint}."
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
    if c.condition:
        return (
            f"What is asked is that {c.condition}. The risk is the chance that this fails anywhere "
            "in the region, so it holds against any attack."
        )
    if c.risk == "worst_case":
        return (
            "That is the chance of an error anywhere in the region, so it holds against any attack."
        )
    shown = {k: v for k, v in c.attack.items() if v and k not in ("name", "threat")}
    attack = f"{c.attack['name']}({', '.join(f'{key}={value}' for key, value in shown.items())})"
    is_one = c.risk == "averaged" or c.n == 1
    which = "one noisy copy" if is_one else f"any of {c.n} noisy copies"
    if c.attack["name"] == "Uniform":
        which = "one point" if is_one else f"any of {c.n} points"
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


def _next_steps(c: Any) -> list[str]:
    """What may turn this vacuous certificate into one that says something."""
    if c.verifier == "none":
        return ["No proof was tried. If time ran out, raise time_budget."]
    if c.method == "pac_bayes":
        return _steps_for_the_exact_vote(c)
    if c.empirical < 1:
        steps = [f"Certify on more than {counted(c.m, 'example')}."]
        if c.method == "drawn_vote":
            steps.append("Or train a new posterior with a smaller kl_budget, and count it in T.")
        return steps
    if c.risk != "worst_case":
        return [f"No example was found to be right. {_TRAIN_THE_PRIOR} {_MORE_TIME}"]
    steps = ["No example was proved. verify() shows whether an attack breaks them."]
    if c.verifier in _TIGHTER:
        steps.append(f"If not, try method='{_TIGHTER[c.verifier]}', or heed any FallbackWarning.")
    elif c.alpha:
        steps.append("If not, give the SmoothedModule more samples, or a larger sigma.")
    else:
        steps.append("If not, allow a longer time_budget.")
    if c.method == "drawn_vote":
        steps.append(f"If so: {_TRAIN_THE_PRIOR}")
    else:
        steps.append("If so, lower the radius, or train the model for this threat.")
    return steps


def _steps_for_the_exact_vote(c: Any) -> list[str]:
    steps = [
        "The exact vote's bound is twice a voter's. The drawn vote's has no such factor: leave out "
        "vote='exact', form= and draws=."
    ]
    if c.empirical >= 0.5:
        steps.append(f"A voter's loss on S is already {c.empirical:.2f}. {_TRAIN_THE_PRIOR}")
        if c.empirical == 1:
            steps.append(_MORE_TIME)
    elif c.empirical_upper - c.empirical > c.voter_bound - c.empirical_upper:
        steps.append(f"Or raise draws above {c.draws}: sampling is most of the gap.")
    else:
        steps.append("Or raise bound_size, or keep the posterior nearer its prior with kl_budget=.")
    return steps


def _terms(c: Any) -> str:
    upper = None if c.empirical_upper is None else rounded_up(c.empirical_upper)
    terms = BOUNDS[c.form].terms.format_map(vars(c) | {"empirical_upper": upper})
    return f"Terms: {terms}" + (f"; proofs: {c.verifier}." if c.verifier else ".")
