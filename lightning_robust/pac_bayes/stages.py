"""The two training stages of `fit_and_certify`, and the defaults that it chooses for them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_robust.core.errors import NoProofError
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.gradient import PGD
from lightning_robust.pac_bayes.bound_logger import BoundLogger
from lightning_robust.pac_bayes.datamodule import PacBayesDataModule
from lightning_robust.pac_bayes.posterior import PosteriorModule
from lightning_robust.pac_bayes.preconditions import check_provable
from lightning_robust.pac_bayes.prior import PriorModule
from lightning_robust.pac_bayes.split import Split
from lightning_robust.threat import Threat
from lightning_robust.trainer.namespaces import namespace_of
from lightning_robust.votes.gaussian import GaussianNetwork
from lightning_robust.votes.validation import check_network

# Intervals widen with each layer, and beyond this depth they cost an averaged bound its accuracy.
_SHALLOW_LAYERS = 5
# A shift of 0.2 standard deviations, which adds a few percent to the hold-out bound.
_BUDGET = 0.02
# Without a trained prior the posterior must learn it all. This adds about as much to the risk.
_BUDGET_PER_EXAMPLE = 0.1
# Voters from so narrow a prior hardly differ, and each costs a proof of every example.
_NARROW_VARIANCE = 1e-6
_NARROW_VOTE_SIZE = 5
_LEAST_EPOCHS = 20
_OVERFITTING_EPOCHS = 30
_MOST_EPOCHS = 150
_LEAST_STEPS = 2000
# The radius has stopped growing and the rate is low. Each further one costs a pass over S, and T.
_CANDIDATES = 3


@dataclass(frozen=True)
class Stages:
    """A prior and its data, with the keywords of its posteriors and of the Trainers."""

    prior: PriorModule
    data: PacBayesDataModule
    posterior_settings: Mapping[str, Any]
    trainer_settings: Mapping[str, Any]

    @property
    def data_free(self) -> bool:
        return len(self.data.prior_set) == 0

    def untrained_posterior(self) -> PosteriorModule:
        return PosteriorModule(self.prior, data_free=True, **self.posterior_settings)

    def train(self, prior_epochs: int, epochs: int, logger: Logger | None) -> PosteriorModule:
        """The posterior, on the training device. Training's own draws choose among variances."""
        if not self.data_free:
            self._fit(self.prior, prior_epochs, logger)

        def estimate(variance: float) -> float:
            trainer = self._fit(self._posterior(variance), epochs, None)
            return trainer.callback_metrics["posterior/bound_estimate"].item()

        variances = self.prior.hparams["variance"]
        searched = len(variances) > 1 and epochs > 0
        posterior = self._posterior(min(variances, key=estimate) if searched else None)
        # A Trainer hands its module back on the CPU.
        return posterior.to(self._fit(posterior, epochs, logger).strategy.root_device)

    def _posterior(self, variance: float | None) -> PosteriorModule:
        settings = self.posterior_settings
        return PosteriorModule(self.prior, variance=variance, data_free=self.data_free, **settings)

    def _fit(self, module: pl.LightningModule, epochs: int, logger: Logger | None) -> pl.Trainer:
        callbacks = self.trainer_settings.get("callbacks") or []
        callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        callbacks += [BoundLogger()] if isinstance(module, PosteriorModule) else []
        settings = {**self.trainer_settings, "callbacks": callbacks}
        namespace = namespace_of(*tree_leaves(settings))
        trainer = namespace.Trainer(max_epochs=epochs, logger=logger or False, **settings)
        trainer.fit(module, self.data)
        return trainer


def trainer_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's, on one device that has float64 unless they say otherwise."""
    clash = {"max_epochs", "logger"} & given.keys()
    if clash:
        raise ValueError(
            f"trainer_kwargs cannot hold {clash.pop()}. Use prior_epochs=, posterior_epochs= "
            "and logger=."
        )
    defaults: dict[str, Any] = {"enable_checkpointing": False, "enable_model_summary": False}
    if given.get("strategy", "auto") == "auto" and "num_nodes" not in given:
        defaults["devices"] = 1
    if "callbacks" not in given:  # Our modules validate only for a callback's sake.
        defaults["limit_val_batches"] = 0
    settings = defaults | dict(given)
    if settings.get("accelerator", "auto") == "auto":
        settings["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    return settings


def default_schedule(
    data: PacBayesDataModule, trainers: Mapping[str, Any]
) -> tuple[int, int | None]:
    """The prior's epochs, and how many of the last are candidates. None is all of them."""
    steps = math.ceil(max(1, len(data.prior_set)) / data.batch_size)
    epochs = min(_MOST_EPOCHS, max(_LEAST_EPOCHS, _LEAST_STEPS // steps))
    if epochs > _OVERFITTING_EPOCHS:  # So few examples may be overfitted before the end.
        return epochs, None
    may_stop_early = trainers.keys() & {"callbacks", "max_steps", "max_time", "fast_dev_run"}
    return epochs, None if may_stop_early else _CANDIDATES


def drawn_vote_defaults(data: PacBayesDataModule, variances: Sequence[float]) -> dict[str, Any]:
    """A budget and a size for the drawn vote. Of the split, they depend on the sizes alone."""
    if not len(data.prior_set):
        return {"kl_budget": _BUDGET_PER_EXAMPLE * len(data.bound_set), "vote_size": 1}
    if max(variances) <= _NARROW_VARIANCE:
        return {"kl_budget": _BUDGET, "vote_size": _NARROW_VOTE_SIZE}
    return {"kl_budget": _BUDGET}


def default_defense(
    net: nn.Module, prior_settings: Mapping[str, Any], split: Split, threat: Threat, risk: str
) -> Attack | Threat:
    if risk == "worst_case":
        return threat
    gaussian = GaussianNetwork(
        net, 1.0, prior_settings.get("outputs"), prior_settings.get("normalized")
    )
    check_network(gaussian.logits, split.x, split.y)
    layers = sum(weight.ndim > 1 for weight in net.parameters())
    if threat.norm == "linf" and layers <= _SHALLOW_LAYERS:
        try:
            check_provable(gaussian, split, threat)
            return threat
        except NoProofError:
            pass
    return PGD(threat, steps=10, noise=0.01)
