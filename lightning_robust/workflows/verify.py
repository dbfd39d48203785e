"""The bracket on any model's astuteness: at one radius, or as each example's robust radius."""

import math
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger

from lightning_robust.core.checks import check_seconds
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.ranks import Ranks
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization
from lightning_robust.tracking.logger import tracked
from lightning_robust.tracking.verdicts import log_verdicts
from lightning_robust.trainer.batches import Forward, Key
from lightning_robust.workflows.measurement import Measurement


def verify(
    model: Any,
    x: Any,
    y: Any = None,
    threat: Threat | None = None,
    *,
    method: str | None = None,
    time_budget: float | None = None,
    resume: str | Path | None = None,
    attack: Attack | None = None,
    normalized: Normalization | None = None,
    outputs: str | None = None,
    forward: Forward | None = None,
    input_key: Key = 0,
    target_key: Key = 1,
    logger: Logger | None = None,
    progress: bool = True,
    across_ranks: bool = True,
) -> Verdicts:
    """Prove or refute, for each example, that the model is right on its whole region.

    A model that we cannot prove is still attacked, and a `NoProofWarning` names the cause.

    Args:
        model: A network, one of our modules, or a fitted scikit-learn, XGBoost or LightGBM
            classifier or pipeline. It is left as it was.
        x: The inputs, one example a row, as you pass them to the model: a tensor, an array, a
            sparse matrix, or a pandas or polars frame. Or a Dataset or loader, which holds the
            labels too: `verify(model, loader, threat)`. Results follow the Dataset's order.
        y: The labels: class indices, or an estimator's own. Or another question in their place:
            `OutputRange` or `NeverClass`. After a Dataset or loader that may also be a function of
            its targets, such as `lambda y: OutputRange(y - 5, y + 5)`.
        threat: What an attacker may do to an input.
        method: A network's verifier: "intervals", "linear" (the default) or "branch". "attack"
            asks for no proofs.
        time_budget: Seconds for the whole call, beyond one pass of the model over the examples.
            What is open by then stays undecided. Without it the effort is fixed, so results repeat.
        resume: A file to which the work is saved as it goes. A later call with the same model,
            examples and threat goes on from it, and may have another method and time budget.
        attack: A network's attack, for the same threat. The default is `MarginAttack`.
        normalized: (mean, std), if a network's inputs are normalised and the threat's are not.
        outputs: "logits" or "probabilities", where a network's output leaves that open.
        forward: `forward(model, x, batch)` returns a network's logits. The default is `model(x)`.
        input_key: The index or key of the inputs in a batch, or a path such as (0, 0).
        target_key: The same for the labels, or the name of their column in a frame.
        logger: A Lightning logger for the figures.
        progress: Show a progress bar for long work.
        across_ranks: In a DDP job every rank must make this call, and ranks with the same model
            and examples share the work. Pass False to call it on one rank alone.

    >>> import torch
    >>> net = torch.nn.Linear(1, 2)
    >>> net.weight.data, net.bias.data = torch.tensor([[-1.0], [1.0]]), torch.zeros(2)
    >>> x, y = torch.tensor([[-1.0], [0.05], [2.0]]), torch.tensor([0, 1, 1])
    >>> verify(net, x, y, Threat("linf", 0.1), method="intervals")
    Verdicts(L∞ radius 0.1, 2 proved, 1 refuted, 0 undecided)
    """
    search = _search(method, time_budget, attack, progress)
    access = {"forward": forward, "normalized": normalized, "outputs": outputs}
    job = Measurement(model, x, *_labels_and_threat(y, threat), input_key, target_key, access)
    with tracked(logger):
        verdicts = job.run("verdicts", search, resume, Ranks(across_ranks))
        log_verdicts(logger, verdicts)
    return verdicts


def robust_radii(
    model: Any,
    x: Any,
    y: Any = None,
    threat: Threat | None = None,
    *,
    method: str | None = None,
    time_budget: float | None = None,
    resume: str | Path | None = None,
    tolerance: float | None = None,
    attack: Attack | None = None,
    normalized: Normalization | None = None,
    outputs: str | None = None,
    forward: Forward | None = None,
    input_key: Key = 0,
    target_key: Key = 1,
    progress: bool = True,
    across_ranks: bool = True,
) -> Radii:
    """Bracket each example's distance to an error, searching up to the threat's radius.

    An example that is proved at that radius gets a lower end just above it. The arguments that
    are not listed here are those of `verify`.

    Args:
        threat: Its norm or budgets measure the distance, and its radius ends the search.
        tolerance: The width at which a bracket counts as closed. A network's default is a
            thousandth of the threat's radius.
    """
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number above 0, not {tolerance}.")
    search = _search(method, time_budget, attack, progress, tolerance)
    access = {"forward": forward, "normalized": normalized, "outputs": outputs}
    job = Measurement(model, x, *_labels_and_threat(y, threat), input_key, target_key, access)
    return job.run("radii", search, resume, Ranks(across_ranks))


def _labels_and_threat(y: Any, threat: Any) -> tuple[Any, Threat]:
    """After a Dataset or a loader, the threat may stand in the labels' place."""
    if threat is None and isinstance(y, Threat):
        return None, y
    if not isinstance(threat, Threat):
        raise TypeError(f"threat must be a Threat, such as Threat('linf', 0.1), not {threat!r}.")
    return y, threat


def _search(
    method: Any,
    time_budget: float | None,
    attack: Attack | None,
    progress: bool,
    tolerance: float | None = None,
) -> Search:
    if not isinstance(attack, Attack | None):
        raise TypeError(f"attack must be an attack, such as PGD(threat), not {attack!r}.")
    prove = method != "attack"
    if prove:
        resolve_verifier(method)
    return Search(
        method=method if prove else None,
        prove=prove,
        attacks={} if attack is None else {"": attack},
        deadline=Deadline(check_seconds(time_budget)),
        tolerance=tolerance,
        progress=progress,
    )
