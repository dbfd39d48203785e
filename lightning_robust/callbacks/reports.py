"""Sending an evaluation's tallies to Lightning's loggers, and its tags and pictures to MLflow."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_robust.callbacks.tally import Tally
from lightning_robust.modules.lightning_state import logging_apart
from lightning_robust.threat import Threat
from lightning_robust.tracking.artifacts import log_figure, writes_to_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.status import best_effort

CURVE_POINTS = 101


def log_shares(trainer: Any, module: Any, stage: str, suffix: str, tally: Tally) -> None:
    """Log each count as a share. An accuracy that the module logs itself stays the module's."""
    with logging_apart(module) as theirs:
        for name, count in tally.counts.items():
            key = f"{stage}/{name}{suffix}"
            if name != "accuracy" or key not in theirs:
                share = count / tally.examples
                # Every rank holds the same total, so their maximum is that total.
                module.log(key, share, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)


def suffix_of(dataloader: int) -> str:
    return f"/dataloader_idx_{dataloader}"


def log_tags(trainer: Any, module: Any, threat: Threat | None) -> None:
    """The standard tags. A model kind or seed that the run already has is kept."""
    for logger in filter(writes_to_mlflow, trainer.loggers):
        with best_effort("the threat"):
            tags = logger.experiment.get_run(logger.run_id).data.tags
            seed = None if "seed" in tags else os.environ.get("PL_GLOBAL_SEED")
            kind = tags.get("model_kind", type(module).__name__)
            log_context(logger, threat=threat, model_kind=kind, seed=int(seed) if seed else None)


def log_pictures(
    trainer: Any, module: Any, folder: str, tally: Tally, threats: Mapping[str, Threat]
) -> None:
    """Each attack's witnesses, and its astuteness curve if there are radii."""
    for logger in filter(writes_to_mlflow, trainer.loggers):
        from lightning_robust.plots.astuteness import plot_astuteness
        from lightning_robust.plots.witnesses import plot_witnesses

        brackets = tally.brackets()
        for name, threat in threats.items():
            path = f"{folder}/{name}".rstrip("/")
            with best_effort("the attack's pictures"):
                if witnesses := tally.witnesses.get(name):
                    log_figure(logger, plot_witnesses(witnesses, threat), f"{path}/witnesses")
                if name in brackets:
                    grid = np.linspace(0, threat.radius, CURVE_POINTS)
                    figure = plot_astuteness({type(module).__name__: brackets[name]}, grid)
                    log_figure(logger, figure, f"{path}/astuteness_curve")
