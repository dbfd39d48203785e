"""Training on attacked batches, with no change to the module."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.adapt import adapt
from lightning_robust.callbacks.attacking import accept
from lightning_robust.callbacks.defending import DefendingCallback, Pass
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.gradient import PGD
from lightning_robust.networks.calling.target import BatchNet
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization
from lightning_robust.trainer.batches import Forward, Key
from lightning_robust.trainer.lightning_state import TrainingPosition


class AdversarialTraining(DefendingCallback):
    """Train on adversarial inputs (Madry et al., 2018), with the module's own step.

    The attack comes after any augmentation, also one inside `training_step`. The module is attacked
    in eval mode. Its dataset, gradients, BatchNorm statistics and the global random state stay
    untouched.

    Args:
        attack: An attack, or a Threat for PGD with 7 steps.
        clean_share: The share of each batch, picked at random, that is left as it is.
        warmup_epochs: The radius grows from 0, batch by batch, over this many epochs. It is
            logged as `train/attack_radius`.
        input_key: The index or key of the inputs in a batch, or a path such as (0, 0).
        target_key: The same for the labels. The step gets them as they are, also if soft.
        forward: `forward(module, x, batch)` returns the logits. The default is `module(x)`.
        normalized: (mean, std), each a number or one per channel. It says that the batch is
            already normalised, while the threat is in raw units.
        outputs: "logits" or "probabilities", for a module whose output could be either.
    """

    _joins_others = True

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
        outputs: str | None = None,
    ) -> None:
        super().__init__(input_key, target_key, forward, normalized, outputs)
        if not 0 <= clean_share <= 1:
            raise ValueError(f"clean_share must lie between 0 and 1, but is {clean_share}.")
        if not 0 <= warmup_epochs < math.inf:
            raise ValueError(f"warmup_epochs must be finite and not negative, not {warmup_epochs}.")
        given = accept(attack, self.normalized)
        self.attack = PGD(given, 7, normalized=normalized) if isinstance(given, Threat) else given
        self.clean_share = clean_share
        self.warmup_epochs = warmup_epochs
        self._threat = self.attack.threat
        self._radius = self.attack.threat.radius  # On the batch that is now in training.

    def settings(self) -> dict[str, Any]:
        names = ("attack", "clean_share", "warmup_epochs")
        return super().settings() | {name: getattr(self, name) for name in names}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if not adapt(pl_module).takes_attacks:
            raise ValueError(
                f"{type(pl_module).__name__} has no gradients to train against. "
                "Its defense is prune=threat."
            )
        if sum(isinstance(other, AdversarialTraining) for other in trainer.callbacks) > 1:
            raise ValueError("a Trainer takes one AdversarialTraining: two would add their radii.")
        self._require_forward(pl_module)
        super().setup(trainer, pl_module, stage)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self.warmup_epochs and trainer.loggers:
            pl_module.log("train/attack_radius", self._radius)

    def _replace(self, trainer: Any, module: Any, batch: Any, position: TrainingPosition) -> Any:
        self._radius = self.attack.threat.radius * self._ramp(position, self.warmup_epochs)
        return super()._replace(trainer, module, batch, position)

    def _perturbed(self, examples: Pass) -> Tensor:
        module = examples.module
        x = examples.x
        # Seeded by the position in training, so that a resumed run draws the same.
        random = np.random.default_rng([abs(self.attack.seed), *examples.place])
        clean = math.floor(self.clean_share * len(x) + random.random())
        rows = torch.from_numpy(np.sort(random.permutation(len(x))[clean:])).to(x.device)
        attack = self.attack.with_radius(self._radius)
        seed = int(random.integers(2**63))
        with self._undisturbed(module, x):
            net = self._network(module.trainer, module, examples.batch, len(x))
            part = net.on_rows(rows) if isinstance(net, BatchNet) else net
            found = attack(part, x[rows], examples.y[rows], seed=seed)
        return x.index_copy(0, rows, found)
