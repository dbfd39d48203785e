"""Follow the bound while the posterior trains."""

from typing import Any

import pytorch_lightning as pl
import torch

from lightning_robust.bounds.theorems import seeger_bound, vote_bound
from lightning_robust.modules.posterior import PosteriorModule


class BoundLogger(pl.Callback):
    """Logs `posterior/kl`, `posterior/empirical` and `posterior/bound_estimate` each epoch.

    The empirical risk is the mean over the epoch's training steps, which use one perturbation an
    example. Those draws also shaped the posterior, so the bound is an estimate: only `certify`
    gives a guarantee.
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
        empirical, kl = min(1.0, total / count), pl_module.gaussian.kl(pl_module.prior).item()
        m, priors = len(pl_module._data().bound_set), pl_module._ledger.priors
        bound = vote_bound(seeger_bound(empirical, kl, m, pl_module.hparams["delta"], priors))
        for name, value in {"kl": kl, "empirical": empirical, "bound_estimate": bound}.items():
            pl_module._log_epoch(name, value, 1)
