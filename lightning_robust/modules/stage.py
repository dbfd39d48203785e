"""What the two stages of PAC-Bayes training share."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_robust.attacks.base import Attack
from lightning_robust.attacks.spec import attack_from_dict, attack_to_dict
from lightning_robust.certification.perturbations import check_attack
from lightning_robust.certification.validation import check_network
from lightning_robust.data.pac_bayes import Batches, PacBayesDataModule
from lightning_robust.modules.accuracy import CleanAccuracy
from lightning_robust.modules.checkpoints import CheckpointedModule
from lightning_robust.modules.ledger import Ledger
from lightning_robust.networks.margins import margins_of, voter_loss
from lightning_robust.seeds import derive_seed, seeded
from lightning_robust.stochastic.gaussian import GaussianNetwork
from lightning_robust.threat import Threat, check_inputs, threat_to_dict
from lightning_robust.training.interval_training import IntervalTraining

OptimizerFactory = Callable[[Iterable], Optimizer]
Defense = Attack | IntervalTraining


class StageModule(CheckpointedModule):
    """Trains a `GaussianNetwork` on one part of a `PacBayesDataModule`, reproducibly."""

    _name: str
    _trains_on: str
    _threat: Threat | None
    gaussian: GaussianNetwork

    def __init__(self, optimizer: OptimizerFactory | None) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._ledger = Ledger()

    def _keep_settings(self, **settings: Any) -> None:
        rate = settings["learning_rate"]
        if rate is not None and self._optimizer is not None:
            raise ValueError("pass optimizer= or learning_rate=, not both.")
        settings["learning_rate"] = None if rate is None else float(rate)
        # Not save_hyperparameters(), whose names would clash between the stages of one run.
        self.hparams.update(settings)

    def get_extra_state(self) -> Tensor:
        return self._ledger.to_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        self._ledger = Ledger.from_tensor(state)

    def _default_learning_rate(self) -> float:
        raise NotImplementedError

    def configure_optimizers(self) -> Optimizer:
        weights = list(self.gaussian.means().values())
        if self._optimizer is not None:
            return self._optimizer(weights)
        rate = self.hparams["learning_rate"]
        return torch.optim.Adam(weights, self._default_learning_rate() if rate is None else rate)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._data()

    def on_fit_start(self) -> None:
        data = self._data()
        self._check_data(data)
        self._ledger.split = data._fingerprint()
        for logger in self.loggers:
            logger.log_hyperparams({self._name: dict(self.hparams)})
        # Lightning is about to warn of every layer in eval mode. Training sets the true modes.
        nn.Module.train(self)

    def on_fit_end(self) -> None:
        self._set_modes()

    def _set_modes(self) -> None:
        raise NotImplementedError

    def on_train_start(self) -> None:
        self._set_modes()
        served = getattr(self.trainer.train_dataloader, "dataset", None)
        if not isinstance(served, Batches) or served.part != self._trains_on:
            raise self._needs_data_module()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Computed from the position alone, so that a resumed run continues exactly.
        if self.hparams["decay"] and not self.trainer.lr_scheduler_configs:
            factor = (1 + math.cos(math.pi * self._progress(batch_idx))) / 2
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Nothing but a step for callbacks to hook on to."""

    def on_test_start(self) -> None:
        self._accuracy = CleanAccuracy()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        x, y = batch
        right = voter_loss(margins_of(self(x), y), "hard") == 0
        self._accuracy.add(self.trainer, dataloader_idx, right.cpu().numpy())

    def on_test_epoch_end(self) -> None:
        self._accuracy.log(self, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def _data(self) -> PacBayesDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, PacBayesDataModule):
            raise self._needs_data_module()
        return data

    def _needs_data_module(self) -> ValueError:
        return ValueError(
            f"{type(self).__name__} is fitted on a PacBayesDataModule, not on plain loaders: "
            "only that keeps S apart from the prior's training set."
        )

    def _check_data(self, data: PacBayesDataModule) -> None:
        self._ledger.check_split(data._fingerprint())
        check_inputs(data._x, self._threat)
        check_network(self.gaussian.net, data._x, data._y)

    def _progress(self, batch_idx: int) -> float:
        """The share of the planned training that is done."""
        trainer = self.trainer
        if trainer.max_epochs is None or trainer.max_epochs < 1:
            return 0.0
        return (self.current_epoch + batch_idx / trainer.num_training_batches) / trainer.max_epochs

    def _step_seed(self, batch_idx: int) -> int:
        position = (self.current_epoch, batch_idx, self.global_rank)
        return derive_seed(self._name, self.hparams["seed"], *position)

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        return seeded(seed, device=self.device)

    def _log_epoch(self, name: str, value: Tensor | float, batch_size: int) -> None:
        options: dict[str, Any] = {"on_step": False, "on_epoch": True, "sync_dist": True}
        self.log(f"{self._name}/{name}", value, batch_size=batch_size, prog_bar=True, **options)


def gaussian_over(
    net: nn.Module, variance: float, frozen: list[str] | None
) -> tuple[GaussianNetwork, list[str]]:
    """A Gaussian over `net`, and the names it leaves out. A checkpoint's `frozen` overrides."""
    if isinstance(net, StageModule):
        raise TypeError(f"net is a {type(net).__name__}, which has seen S. Pass a plain network.")
    gaussian = GaussianNetwork(net, variance)
    weights = dict(gaussian.net.named_parameters())
    if frozen is not None:
        gaussian.names = [name for name in weights if name not in frozen]
        for name, weight in weights.items():
            weight.requires_grad_(name not in frozen)
    return gaussian, [name for name in weights if name not in gaussian.names]


def as_defense(value: Defense | Threat | dict[str, Any] | None) -> Defense | None:
    """A defense from a user's argument, or from a checkpoint's plain values."""
    if isinstance(value, Threat):
        return IntervalTraining(value)
    if isinstance(value, dict):
        if value["name"] != IntervalTraining.__name__:
            return attack_from_dict(value)
        options = {key: option for key, option in value.items() if key not in ("name", "threat")}
        return IntervalTraining(Threat(**value["threat"]), **options)
    if value is not None and not isinstance(value, IntervalTraining):
        check_attack(value)
    return value


def defense_to_dict(defense: Defense | None) -> dict[str, Any] | None:
    if not isinstance(defense, IntervalTraining):
        return None if defense is None else attack_to_dict(defense)
    options = {key: float(value) for key, value in asdict(defense).items() if key != "threat"}
    return {"name": IntervalTraining.__name__, "threat": threat_to_dict(defense.threat), **options}
