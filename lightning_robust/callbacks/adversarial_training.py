"""Training on attacked batches, with no change to the module."""

import math
from typing import Any

import numpy as np
import torch

from lightning_robust.attacks.base import Attack
from lightning_robust.attacks.gradient import PGD
from lightning_robust.attacks.network import BatchNet
from lightning_robust.callbacks.attacking import AttackingCallback, Forward
from lightning_robust.callbacks.batches import Key, unpack, with_entry
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization


class AdversarialTraining(AttackingCallback):
    """Replace the inputs of each training batch by adversarial ones (Madry et al., 2018).

    The module is attacked in eval mode, after its own batch-transfer hooks. Its dataset,
    gradients, BatchNorm statistics and the global random state stay untouched.

    Args:
        attack: An attack, or a Threat for PGD with 7 steps.
        clean_share: The share of each batch, picked at random, that is left as it is.
        warmup_epochs: The radius grows from 0, batch by batch, over this many epochs. It is
            logged as `train/attack_radius`.
        input_key: The index or key of the inputs in a batch.
        target_key: The index or key of the labels, which are class indices.
        forward: `forward(module, x, batch)` returns the logits. The default is `module(x)`.
        normalized: (mean, std), each a number or one per channel. It says that the batch is
            already normalised, while the threat is in raw units.
    """

    def __init__(
        self,
        attack: Threat | Attack,
        *,
        clean_share: float = 0.0,
        warmup_epochs: float = 0.0,
        input_key: Key = 0,
        target_key: Key = 1,
        forward: Forward | None = None,
        normalized: Normalization | None = None,
    ) -> None:
        super().__init__(input_key, target_key, forward, normalized)
        if not 0 <= clean_share <= 1:
            raise ValueError(f"clean_share must lie between 0 and 1, but is {clean_share}.")
        if not 0 <= warmup_epochs < math.inf:
            raise ValueError(f"warmup_epochs must be finite and not negative, not {warmup_epochs}.")
        given = self._accept(attack)
        self.attack = PGD(given, 7, normalized=normalized) if isinstance(given, Threat) else given
        self.clean_share, self.warmup_epochs = clean_share, warmup_epochs
        # The radius used on the batch now in training, or None between batches.
        self._radius: float | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if hasattr(pl_module, "robust_radii"):
            raise ValueError(
                f"{type(pl_module).__name__} has no gradients to train against. "
                "Its defense is prune=threat."
            )
        if sum(isinstance(other, AdversarialTraining) for other in trainer.callbacks) > 1:
            raise ValueError("a Trainer takes one AdversarialTraining: two would add their radii.")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # No callback hook can replace a batch, so wrap the last step that prepares it. That is
        # done on the strategy, which leaves the module fit to be copied and pickled.
        to_device = trainer.strategy.batch_to_device

        def attacked(*args: Any, **kwargs: Any) -> Any:
            batch = to_device(*args, **kwargs)
            is_next_batch = trainer.training and self._radius is None and batch is not None
            return self._perturb(trainer, pl_module, batch) if is_next_batch else batch

        trainer.strategy.batch_to_device, self._radius = attacked, None

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._radius is None:
            raise RuntimeError(
                "AdversarialTraining cannot reach the batches of a training_step that takes "
                "dataloader_iter. Call the attack in that step instead."
            )
        if self.warmup_epochs and trainer.loggers:
            pl_module.log("train/attack_radius", self._radius)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        self._radius = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._radius = None  # A module can end an epoch between a batch's start and its end.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        vars(trainer.strategy).pop("batch_to_device", None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _perturb(self, trainer: Any, module: Any, batch: Any) -> Any:
        x, y = unpack(batch, self.input_key, self.target_key)
        epoch, done = (
            trainer.current_epoch,
            trainer.fit_loop.epoch_loop.batch_progress.current.ready,
        )
        self._radius = self.attack.threat.radius
        if self.warmup_epochs:
            # A loader of unknown length warms up by whole epochs.
            within = (done + 1) / trainer.num_training_batches or 1.0
            self._radius *= min(1.0, (epoch + within) / self.warmup_epochs)

        # Seeded by the position in training, so that a resumed run draws the same.
        random = np.random.default_rng([abs(self.attack.seed), epoch, done])
        clean = math.floor(self.clean_share * len(x) + random.random())
        rows = torch.from_numpy(np.sort(random.permutation(len(x))[clean:])).to(x.device)
        attack, seed = self.attack._with_radius(self._radius), int(random.integers(2**63))
        with self._network(trainer, module, batch, x) as net:
            part = net.on_rows(rows) if isinstance(net, BatchNet) else net
            found = attack(part, x[rows], y[rows], seed=seed)
        return with_entry(batch, self.input_key, x.index_copy(0, rows, found))
