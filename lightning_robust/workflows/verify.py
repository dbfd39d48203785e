"""The bracket on any model's astuteness: at one radius, or as each example's robust radius."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_robust.adapt import adapt
from lightning_robust.core.checks import check_seconds
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.ranks import Ranks
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.joining import joined
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization

R = TypeVar("R", Verdicts, Radii)


def verify(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    *,
    method: str | None = None,
    time_budget: float | None = None,
    attack: Attack | None = None,
    normalized: Normalization | None = None,
    outputs: str | None = None,
    progress: bool = True,
    across_ranks: bool = True,
) -> Verdicts:
    """Prove or refute, for each example, that the model is right on its whole region.

    Args:
        model: A network, one of our modules, or a fitted scikit-learn, XGBoost or LightGBM
            classifier or pipeline. It is left as it was.
        x: The inputs, one example a row. An estimator also takes a DataFrame.
        y: The labels: class indices, or an estimator's own.
        threat: What an attacker may do to an input.
        method: A network's verifier: "intervals", "linear" (the default) or "branch".
        time_budget: Seconds for the whole call. What is open by then stays undecided. Without it
            the effort is fixed, so results repeat.
        attack: A network's attack, for the same threat. The default is `MarginAttack`.
        normalized: (mean, std), if a network's inputs are normalised and the threat's are not.
        outputs: "logits" or "probabilities", where a network's output leaves that open.
        progress: Show a progress bar for long work.
        across_ranks: In a DDP job every rank must make this call, and ranks with the same model
            and examples share the work. Pass False to call it on one rank alone.

    >>> net = torch.nn.Linear(1, 2)
    >>> net.weight.data, net.bias.data = torch.tensor([[-1.0], [1.0]]), torch.zeros(2)
    >>> x, y = torch.tensor([[-1.0], [0.05], [2.0]]), torch.tensor([0, 1, 1])
    >>> verify(net, x, y, Threat("linf", 0.1), method="intervals")
    Verdicts(L∞ radius 0.1, 2 proved, 1 refuted, 0 undecided)
    """
    search = _search(threat, method, time_budget, attack, progress)
    robust = adapt(model, normalized=normalized, outputs=outputs)
    _check_attack_is_used(attack, robust.takes_attacks, model)
    return _run(robust.verdicts, model, (x, y, threat), search, across_ranks)


def robust_radii(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    *,
    method: str | None = None,
    time_budget: float | None = None,
    tolerance: float | None = None,
    attack: Attack | None = None,
    normalized: Normalization | None = None,
    outputs: str | None = None,
    progress: bool = True,
    across_ranks: bool = True,
) -> Radii:
    """Bracket each example's distance to an error, searching up to the threat's radius.

    An example that is proved at that radius gets a lower end just above it.

    Args:
        model: As in `verify`.
        x: As in `verify`.
        y: As in `verify`.
        threat: Its norm or budgets measure the distance, and its radius ends the search.
        method: As in `verify`.
        time_budget: As in `verify`.
        tolerance: The width at which a bracket counts as closed. A network's default is a
            thousandth of the threat's radius.
        attack: As in `verify`.
        normalized: As in `verify`.
        outputs: As in `verify`.
        progress: As in `verify`.
        across_ranks: As in `verify`.
    """
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number above 0, not {tolerance}.")
    search = replace(_search(threat, method, time_budget, attack, progress), tolerance=tolerance)
    robust = adapt(model, normalized=normalized, outputs=outputs)
    _check_attack_is_used(attack, robust.takes_attacks, model)
    return _run(robust.radii, model, (x, y, threat), search, across_ranks)


def _search(
    threat: Threat, method: Any, time_budget: float | None, attack: Attack | None, progress: bool
) -> Search:
    if not isinstance(threat, Threat):
        raise TypeError(f"threat must be a Threat, such as Threat('linf', 0.1), not {threat!r}.")
    if not isinstance(attack, Attack | None):
        raise TypeError(f"attack must be an attack, such as PGD(threat), not {attack!r}.")
    resolve_verifier(method)
    attacks = {} if attack is None else {"": attack}
    return Search(
        method=method,
        attacks=attacks,
        deadline=Deadline(check_seconds(time_budget)),
        progress=progress,
    )


def _check_attack_is_used(attack: Attack | None, used: bool, model: Any) -> None:
    if attack is not None and not used:
        raise ValueError(f"{type(model).__name__} has no gradients, so attack= does not apply.")


def _run(
    measure: Callable[..., R], model: Any, question: tuple, search: Search, across_ranks: bool
) -> R:
    """The answer, with each rank of a DDP job working on its own stretch of the rows."""
    x, y, threat = question
    if len(x) != len(y):
        raise ValueError(f"there are {len(x)} inputs but {len(y)} labels.")
    ranks = Ranks(across_ranks)
    if ranks.count == 1:
        return measure(x, y, threat, search)
    content = fingerprint(*(v if isinstance(v, Tensor) else np.asarray(v) for v in (x, y)))
    same_question = len(set(ranks.gather((content, threat)))) == 1
    if not (same_question and len(x) >= ranks.count and ranks.hold_same_model(model)):
        return measure(x, y, threat, search)
    own = slice(len(x) * ranks.rank // ranks.count, len(x) * (ranks.rank + 1) // ranks.count)
    search = replace(
        search, positions=torch.arange(len(x))[own], progress=search.progress and not ranks.rank
    )
    x, y = (getattr(v, "iloc", v)[own] for v in (x, y))
    return joined(ranks.run(lambda: measure(x, y, threat, search)))
