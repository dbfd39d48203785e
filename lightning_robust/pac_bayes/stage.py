"""What the two stages of PAC-Bayes training share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.labels import class_indices
from lightning_robust.core.seeds import derive_seed
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.spec import attack_from_dict, attack_to_dict
from lightning_robust.networks.calling.margins import margins_of, voter_loss
from lightning_robust.networks.training.interval_training import IntervalTraining
from lightning_robust.pac_bayes.datamodule import Batches, PacBayesDataModule
from lightning_robust.pac_bayes.ledger import Ledger
from lightning_robust.pac_bayes.split import Split
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.threat.region import Normalization
from lightning_robust.tracking.context import log_context
from lightning_robust.trainer.accuracy import CleanAccuracy
from lightning_robust.trainer.checkpoints import CheckpointedModule
from lightning_robust.trainer.lightning_state import attached_trainer
from lightning_robust.trainer.strategies import check_strategy
from lightning_robust.votes.gaussian import GaussianNetwork
from lightning_robust.votes.perturbations import check_attack

OptimizerFactory = Callable[[Iterable], Optimizer]
Defense = Attack | IntervalTraining
_COMPILED = "_orig_mod."


class StageModule(CheckpointedModule):
    """Trains a `GaussianNetwork` on one part of a `PacBayesDataModule`, reproducibly."""

    picked_on_s = True  # So `certify_network` refuses it.
    holds_rows = False
    _format = 3
    _name: str
    trains_on: str
    threat: Threat | None
    gaussian: GaussianNetwork

    def __init__(self, optimizer: OptimizerFactory | None) -> None:
        super().__init__()
        self._optimizer = optimizer
        self.ledger = Ledger()

    def _keep_settings(self, **settings: Any) -> None:
        rate = settings["learning_rate"]
        if rate is not None and self._optimizer is not None:
            raise ValueError("pass optimizer= or learning_rate=, not both.")
        settings["learning_rate"] = None if rate is None else float(rate)
        # Not save_hyperparameters(), whose names would clash between the stages of one run.
        self.hparams.update(settings)

    def get_extra_state(self) -> Tensor:
        return self.ledger.to_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        self.ledger = Ledger.from_tensor(state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        # Format 1 kept torch.compile's wrapper around a network, and so in its weights' names.
        state = checkpoint["state_dict"]
        for name in [name for name in state if _COMPILED in name]:
            state[name.replace(_COMPILED, "")] = state.pop(name)

    def _default_learning_rate(self) -> float:
        raise NotImplementedError

    def configure_optimizers(self) -> Optimizer:
        weights = list(self.gaussian.means().values())
        if self._optimizer is not None:
            return self._optimizer(weights)
        rate = self.hparams["learning_rate"]
        return torch.optim.Adam(weights, self._default_learning_rate() if rate is None else rate)

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer, self)
        if self.trainer.strategy.root_device.type == "mps":
            raise ValueError(
                "the KL and the proofs need float64, which Apple's MPS lacks. "
                "Pass accelerator='cpu' to the Trainer."
            )
        if stage == "fit":
            self._split()

    def on_fit_start(self) -> None:
        split = self._split()
        self._admit(split)
        self.ledger.split = split.fingerprint()
        for logger in self.loggers:
            logger.log_hyperparams({self._name: dict(self.hparams)})
            log_context(logger, fingerprint=fingerprint(split.x, split.y))
        # Lightning is about to warn of every layer in eval mode. Training sets the true modes.
        nn.Module.train(self)

    def on_fit_end(self) -> None:
        self._set_modes()

    def _set_modes(self) -> None:
        raise NotImplementedError

    def on_train_start(self) -> None:
        self._set_modes()
        served = getattr(self.trainer.train_dataloader, "dataset", None)
        if not isinstance(served, Batches) or served.part != self.trains_on:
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
        right = voter_loss(margins_of(self(x), class_indices(y, len(x))), "hard") == 0
        self._accuracy.add(self.trainer, dataloader_idx, right.cpu().numpy())

    def on_test_epoch_end(self) -> None:
        self._accuracy.log(self, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def _split(self) -> Split:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, PacBayesDataModule):
            raise self._needs_data_module()
        return data.split

    def _needs_data_module(self) -> ValueError:
        return ValueError(
            f"{type(self).__name__} is fitted on a PacBayesDataModule, not on plain loaders: "
            "only that keeps S apart from the prior's training set."
        )

    def _admit(self, split: Split) -> None:
        """Refuse what would void the bound, and record what the network is about to see."""
        raise NotImplementedError

    def _progress(self, batch_idx: int) -> float:
        """The share of the planned training that is done."""
        trainer = self.trainer
        if trainer.max_epochs is None or trainer.max_epochs < 1:
            return 0.0
        return (self.current_epoch + batch_idx / trainer.num_training_batches) / trainer.max_epochs

    def _step_seed(self, batch_idx: int) -> int:
        position = (self.current_epoch, batch_idx, self.global_rank)
        return derive_seed(self._name, self.hparams["seed"], *position)

    def _log_epoch(self, name: str, value: Tensor | float, batch_size: int) -> None:
        log_epoch(self, f"{self._name}/{name}", value, batch_size)


def log_epoch(module: StageModule, key: str, value: Tensor | float, batch_size: int) -> None:
    """Log the mean over the epoch and the ranks."""
    options: dict[str, Any] = {"on_step": False, "on_epoch": True, "sync_dist": True}
    module.log(key, value, batch_size=batch_size, prog_bar=True, **options)


def is_fitting(module: StageModule) -> bool:
    """Whether the module's `fit` is running, with its validation and its callbacks."""
    trainer = attached_trainer(module)
    return trainer is not None and trainer.state.fn == "fit" and not trainer.state.stopped


def gaussian_over(
    net: nn.Module,
    variance: float,
    frozen: list[str] | None,
    outputs: str | None,
    normalized: Normalization | None,
) -> tuple[GaussianNetwork, list[str]]:
    """A Gaussian over `net`, and the names it leaves out. A checkpoint's `frozen` overrides."""
    if isinstance(net, nn.Module) and any(isinstance(part, StageModule) for part in net.modules()):
        raise TypeError("net holds a prior or a posterior, which has seen S. Pass a plain network.")
    gaussian = GaussianNetwork(net, variance, outputs, normalized)
    weights = dict(gaussian.net.named_parameters())
    if frozen is not None:
        frozen = [name.replace(_COMPILED, "") for name in frozen]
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
