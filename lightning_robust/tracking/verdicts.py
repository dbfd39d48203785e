"""The figures of some verdicts in a run."""

from typing import Any

from torch import Tensor

from lightning_robust.results.verdicts import Verdicts
from lightning_robust.tracking.artifacts import is_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.status import best_effort
from lightning_robust.tracking.threats import log_under


def log_verdicts(logger: Any, verdicts: Verdicts, stage: str = "test") -> None:
    """Log the accuracy and the bracket under their threat, to any Lightning logger or None.

    The keys are those of `AttackCallback`. No row or witness is logged.
    """
    if not logger or len(verdicts) == 0:
        return
    figures = clean_figures(verdicts) | bracket_figures(verdicts)
    with best_effort("the verdicts"):
        log_under(logger, verdicts.threat, {f"{stage}/{k}": v for k, v in figures.items()})
        log_context(logger)
        if not is_mlflow(logger):  # Most loggers write only when a Trainer tells them to.
            logger.save()


def clean_figures(verdicts: Verdicts) -> dict[str, float]:
    """The figures that hold whatever the threat is."""
    name = f"{verdicts.condition.key}_clean" if verdicts.condition else "accuracy"
    figures = {name: _share(verdicts.correct)}
    if verdicts.alpha:
        figures["alpha"] = verdicts.alpha
    return figures


def bracket_figures(
    verdicts: Verdicts, attack: str = "", *, lower: bool = True
) -> dict[str, float]:
    """The bracket's ends, by one named attack or by all."""
    prefix = f"{attack}/" if attack else ""
    prefix += verdicts.condition.key if verdicts.condition else "astuteness"
    refuted = verdicts.refuted_by.get(attack, verdicts.refuted) if attack else verdicts.refuted
    figures = {f"{prefix}_upper": _share(~refuted)}
    if lower:
        figures[f"{prefix}_lower"] = _share(verdicts.proved)
    return figures


def _share(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)
