"""Sending an evaluation's verdicts to Lightning's loggers, and its tags and pictures to MLflow."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from lightning_robust.callbacks.attacking import UNNAMED, Trial
from lightning_robust.callbacks.tally import SHOWN_WITNESSES, Picture, Tally
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Region
from lightning_robust.tracking.artifacts import log_figure, writes_to_mlflow
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.status import best_effort
from lightning_robust.tracking.threats import file_under, threat_prefix
from lightning_robust.tracking.verdicts import bracket_figures, clean_figures
from lightning_robust.trainer.lightning_state import logging_apart

CURVE_POINTS = 101


class Reporter:
    """Logs what an `AttackCallback` found under its threats, for one Trainer and module."""

    def __init__(self, trainer: Any, module: Any, trials: list[Trial]) -> None:
        self._module = module
        self._trials = trials
        self._threats: dict[str, Threat] = {n: t.threat for t in trials for n in t.attacks}
        self._stores = list(filter(writes_to_mlflow, trainer.loggers))

    def log_tags(self) -> None:
        """The standard tags. A model kind or seed that the run already has is kept."""
        for logger in self._stores:
            with best_effort("the threat"):
                tags = logger.experiment.get_run(logger.run_id).data.tags
                text = None if "seed" in tags else os.environ.get("PL_GLOBAL_SEED")
                kind = tags.get("model_kind", type(self._module).__name__)
                seed = int(text) if text else None
                log_context(logger, threat=self._threats, model_kind=kind, seed=seed)

    def log_shares(self, stage: str, suffix: str, verdicts: list[Verdicts], proves: bool) -> None:
        """One dataloader's figures. An accuracy that the module logs itself stays the module's."""

        def keyed(figures: dict[str, float]) -> dict[str, float]:
            return {f"{stage}/{name}{suffix}": value for name, value in figures.items()}

        brackets = keyed(self._brackets(verdicts, proves))
        for logger in self._stores:
            file_under(logger, self._threats, brackets)
        with logging_apart(self._module) as theirs:
            clean = keyed(clean_figures(verdicts[0]))
            shares = {key: value for key, value in clean.items() if key not in theirs} | brackets
            for key, share in shares.items():
                # Every rank holds the same total, so their maximum is that total.
                self._module.log(
                    key, share, sync_dist=True, reduce_fx="max", add_dataloader_idx=False
                )

    def log_pictures(self, folder: str, trial: Trial, tally: Tally) -> None:
        """A few witnesses, and the astuteness curve if there are radii."""
        shared = len(self._trials) == 1 and len(trial.attacks) > 1
        path = f"{folder}/{UNNAMED if shared else next(iter(trial.attacks))}".rstrip("/")
        for logger in self._stores:
            from lightning_robust.plots.astuteness import plot_astuteness
            from lightning_robust.plots.witnesses import plot_witnesses

            with best_effort("the attack's pictures"):
                place = threat_prefix(logger, self._threats) + path
                if tally.pictures:
                    figure = plot_witnesses(tally.pictures, trial.threat)
                    log_figure(logger, figure, f"{place}/witnesses", holds_rows=True)
                radii = tally.radii()
                if radii is not None:
                    grid = np.linspace(0, trial.threat.radius, CURVE_POINTS)
                    figure = plot_astuteness({type(self._module).__name__: radii}, grid)
                    log_figure(logger, figure, f"{place}/astuteness_curve", holds_rows=False)

    def _brackets(self, verdicts: list[Verdicts], proves: bool) -> dict[str, float]:
        """Each attack's figures. Under one threat, the unnamed keys take every witness."""
        figures: dict[str, float] = {}
        for trial, found in zip(self._trials, verdicts, strict=True):
            for name in trial.attacks:
                figures |= bracket_figures(found, name, lower=proves)
        if len(self._trials) == 1:
            figures |= bracket_figures(verdicts[0], lower=proves)
        return figures


def pictures_of(
    x: Tensor, verdicts: Verdicts, trial: Trial, model_on: Callable[[Tensor], RobustModel]
) -> list[Picture]:
    """The first few images of a batch that are classified correctly, but have a witness."""
    rows = (verdicts.correct & verdicts.refuted).nonzero()[:SHOWN_WITNESSES, 0]
    if x.ndim != 4 or x.shape[1] not in (1, 3) or len(rows) == 0:
        return []
    clean = x.cpu()[rows]
    attacked = verdicts.witness[rows]
    predicted = model_on(rows).predict(attacked).tolist()
    if trial.normalized is not None:
        region = Region(clean, Threat("linf", 0), trial.normalized)
        clean, attacked = (region.to_raw(p.flatten(1)).view(p.shape) for p in (clean, attacked))
    labels = verdicts.labels[rows.numpy()].tolist()
    return list(zip(clean.float(), attacked.float(), labels, predicted, strict=True))
