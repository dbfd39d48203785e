"""Follow the bound while the posterior trains."""

from typing import Any

import pytorch_lightning as pl
import torch

from lightning_robust.bounds.theorems import budget_bound, seeger_bound, vote_bound
from lightning_robust.pac_bayes.posterior import PosteriorModule
from lightning_robust.pac_bayes.stage import log_epoch
from lightning_robust.tracking.threats import file_under
from lightning_robust.trainer.namespaces import Callback


class BoundLogger(Callback):
    """Logs `posterior/kl`, `posterior/empirical` and `posterior/bound_estimate` each epoch.

    The empirical risk is the mean over the epoch's training steps, which use one perturbation an
    example. Those draws also shaped the posterior, so the bound is an estimate: only `certify`
    gives a guarantee. With a `kl_budget` it estimates the drawn vote's, else the exact vote's.
    """

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not isinstance(pl_module, PosteriorModule):
            raise TypeError(
                f"BoundLogger follows a PosteriorModule, not a {type(pl_module).__name__}."
            )
        self._sum_and_count = torch.zeros(2, dtype=torch.float64)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        losses = outputs["losses"]
        self._sum_and_count += torch.tensor([losses.sum().item(), len(losses)])

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        totals = trainer.strategy.reduce(self._sum_and_count.to(pl_module.device), reduce_op="sum")
        total, count = totals.tolist()
        self._sum_and_count.zero_()
        if count == 0:  # Resumed after an epoch's last step.
            return
        empirical = min(1.0, total / count)
        kl = pl_module.gaussian.kl(pl_module.prior).item()
        m = len(trainer.datamodule.bound_set)  # type: ignore[attr-defined]
        counts = m, pl_module.hparams["delta"], pl_module.ledger.candidates
        budget = pl_module.hparams["kl_budget"]
        if budget is None:
            bound = vote_bound(seeger_bound(empirical, kl, *counts))
        else:
            bound = budget_bound(empirical, budget, *counts)
        figures = {"posterior/empirical": empirical, "posterior/bound_estimate": bound}
        for logger in trainer.loggers if pl_module.threat else ():
            file_under(logger, pl_module.threat, figures)
        for key, value in (figures | {"posterior/kl": kl}).items():
            log_epoch(pl_module, key, value, 1)
