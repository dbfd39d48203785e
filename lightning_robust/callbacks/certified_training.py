"""Training for proofs, with no change to the module."""

import math
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_robust.callbacks.defending import DefendingCallback, Pass
from lightning_robust.core.checks import check_count
from lightning_robust.core.seeds import stream
from lightning_robust.networks.attacks.gradient import PGD
from lightning_robust.networks.calling.margins import cross_entropy, margins_of
from lightning_robust.networks.training.attacked_bounds import attacked_bounds
from lightning_robust.networks.training.initialization import initialize_for_intervals
from lightning_robust.networks.training.interval_training import IntervalTraining, ramped, scheduled
from lightning_robust.networks.training.losses import with_cross_entropy
from lightning_robust.networks.training.shrinking import shrunk
from lightning_robust.networks.verification.intervals import interval_bounds
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.trainer.batches import Forward, Key
from lightning_robust.trainer.lightning_state import TrainingPosition

_WATCHED_BATCHES = 20


class CertifiedTraining(DefendingCallback):
    """Train a module so that its robustness can be proved, with its own step and optimizer.

    While `training_step` runs, the network answers with its worst-case class scores over the
    threat around whatever inputs it is given, so the step's own loss is a robust one. Whatever else
    the step computes from them, such as an accuracy, is about that worst case too. Validation and
    test see the plain network.
    BatchNorm uses the clean batch's statistics, and dropout is left out of the bounds.

    Args:
        threat: The threat to be proved: L∞, L2 or budgets.
        method: "ibp" bounds the whole region by intervals (Gowal et al., 2018). "sabr" bounds a
            smaller one around an attack's point (Müller et al., 2023). "mtl-ibp" mixes the loss
            of "ibp" with the loss at an attack's point (De Palma et al., 2024).
        box_share: For "sabr", the size of that region, as a share of the whole.
        interval_weight: For "mtl-ibp", the weight of the intervals' loss. The lower it is, the more
            accurate the network, and the more its proofs need "branch".
        attack_steps: For "sabr" and "mtl-ibp", the steps of PGD.
        attack_overshoot: For "mtl-ibp", attack at this multiple of the intervals' radius.
        overshoot: Train at this multiple of the threat's radius.
        ramp: The share of training over which the radius grows from 0, while the clean loss fades.
            The radius is logged as `train/certified_radius`.
        ramp_epochs: The same as a number of epochs, in place of `ramp`.
        clean_weight: The weight of the clean loss once the ramp is over.
        initialize: Draw new weights for the dense and convolutional layers, at a scale that keeps
            intervals narrow (Shi et al., 2021). Training that continues keeps its weights.
        seed: It decides the attack's starts and the new weights.
        input_key: The index or key of the inputs in a batch, or a path such as (0, 0).
        target_key: The same for the labels. Of soft labels, the likeliest class is defended.
        forward: `forward(module, x, batch)` returns the class scores. It is needed unless the step
            gets them from one call of the module, or of a part of it.
        normalized: (mean, std), each a number or one per channel. It says that the batch is
            already normalised, while the threat is in raw units.
        outputs: "logits" or "probabilities", for a module whose output could be either.
    """

    _substitutes = True

    def __init__(
        self,
        threat: Threat,
        method: Literal["ibp", "sabr", "mtl-ibp"] = "ibp",
        *,
        box_share: float = 0.7,
        interval_weight: float = 0.1,
        attack_steps: int = 1,
        attack_overshoot: float = 1.0,
        overshoot: float = 1.1,
        ramp: float = 0.4,
        ramp_epochs: float | None = None,
        clean_weight: float = 0.0,
        initialize: bool = False,
        seed: int = 0,
        input_key: Key = 0,
        target_key: Key = 1,
        forward: Forward | None = None,
        normalized: Normalization | None = None,
        outputs: str | None = None,
    ) -> None:
        super().__init__(input_key, target_key, forward, normalized, outputs)
        if not isinstance(threat, Threat):
            raise TypeError(f"threat must be a Threat, such as Threat('linf', 0.1), not {threat!r}")
        if method not in ("ibp", "sabr", "mtl-ibp"):
            raise ValueError(f"method must be 'ibp', 'sabr' or 'mtl-ibp', not {method!r}.")
        if not 0 <= interval_weight <= 1:
            raise ValueError(f"interval_weight must lie between 0 and 1, but is {interval_weight}.")
        if not 0 < attack_overshoot < math.inf:
            raise ValueError(
                f"attack_overshoot must be positive and finite, not {attack_overshoot}."
            )
        if not 0 < box_share <= 1:
            raise ValueError(f"box_share must be above 0 and at most 1, but is {box_share}.")
        if ramp_epochs is not None and not 0 <= ramp_epochs < math.inf:
            raise ValueError(f"ramp_epochs must be finite and not negative, not {ramp_epochs}.")
        self._schedule = IntervalTraining(threat, overshoot, ramp, clean_weight)
        self.threat = self._threat = threat
        self.seed = int(seed)
        self.method = method
        self.box_share = box_share
        self.interval_weight = interval_weight
        self.attack_overshoot = attack_overshoot
        self.attack_steps = check_count("attack_steps", attack_steps)
        self.ramp_epochs = ramp_epochs
        self.initialize = bool(initialize)
        self._progress = 0.0

    def settings(self) -> dict[str, Any]:
        names = ("method", "box_share", "attack_steps", "ramp_epochs", "initialize", "seed")
        mixing = ("interval_weight", "attack_overshoot") if self.method == "mtl-ibp" else ()
        own = {name: getattr(self, name) for name in names + mixing}
        return super().settings() | vars(self._schedule) | own

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if self.ramp_epochs is None and max(trainer.max_epochs or 0, trainer.max_steps) < 0:
            raise ValueError(
                "the radius grows over a share of training, but this Trainer has no planned end. "
                "Give it max_epochs or max_steps, or give CertifiedTraining ramp_epochs."
            )
        super().setup(trainer, pl_module, stage)
        if trainer.global_step == 0:  # A checkpoint is restored after this, and then prevails.
            self._progress = 0.0
            if self.initialize:
                initialize_for_intervals(pl_module, stream("initialize", self.seed))
        # Training that goes on for longer than was planned must not shrink the radius.
        self._least_progress = self._progress
        self._warned = False
        self._recent: deque[Tensor] = deque(maxlen=_WATCHED_BATCHES)  # Predictions over labels.

    def state_dict(self) -> dict[str, Any]:
        return {"progress": self._progress}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._progress = self._least_progress = state_dict["progress"]

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if trainer.loggers:
            threat, _ = scheduled(self._schedule, self._progress)
            pl_module.log("train/certified_radius", threat.radius)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._warned or not self._recent or self._progress < self._schedule.ramp:
            return
        predicted, y = torch.cat(list(self._recent), 1).cpu()
        errors = int((predicted != y).sum())
        errors_of_constant = len(y) - int(y.bincount().max())
        if errors >= 0.9 * errors_of_constant >= 9:
            self._warned = True
            warnings.warn(
                "certified training has collapsed: the network is hardly better than a constant. "
                f"It is right on {1 - errors / len(y):.0%} of the latest examples, and the "
                f"commonest label on {1 - errors_of_constant / len(y):.0%}. Train for longer, "
                "raise ramp or clean_weight, or check that the radius is in the inputs' units.",
                stacklevel=2,
            )

    def _replace(self, trainer: Any, module: Any, batch: Any, position: TrainingPosition) -> Any:
        if self.ramp_epochs is not None:
            progress = self._schedule.ramp * self._ramp(position, self.ramp_epochs)
        else:  # Training ends at the nearer of the two limits, and a missing one is negative.
            progress = (trainer.global_step + 1) / trainer.max_steps
            if trainer.max_epochs > 0:
                progress = max(progress, self._ramp(position, trainer.max_epochs))
        self._progress = max(progress, self._least_progress)
        return super()._replace(trainer, module, batch, position)

    def _margins(self, examples: Pass, net: Callable[[Tensor], Tensor]) -> Tensor:
        threat, _ = scheduled(self._schedule, 1.0)
        current, clean_weight = scheduled(self._schedule, self._progress)
        region = Region(examples.x, threat, self.normalized, lazy=True)
        enclosure = region.enclosure(region.center.dtype)
        if self.method == "sabr":
            enclosure = shrunk(enclosure, self._attacked(examples, net, threat), self.box_share)
        # Under a smaller radius instead, whole numbers and categories would come in with a jolt.
        grown = ramped(self._schedule, self._progress)
        if grown < 1:
            enclosure = shrunk(enclosure, examples.x, grown)
        if self.method == "mtl-ibp":
            wider = current.with_radius(self.attack_overshoot * current.radius)
            points = self._attacked(examples, net, wider)
            logits, margins, attacked = attacked_bounds(net, region, examples.y, enclosure, points)
            losses = cross_entropy(attacked).lerp(cross_entropy(margins), self.interval_weight)
        else:
            logits, margins = interval_bounds(net, region, examples.y, enclosure)
            losses = cross_entropy(margins)
        self._recent.append(torch.stack([logits.argmax(1), examples.y]))
        if clean_weight:
            clean = cross_entropy(margins_of(logits, examples.y))
            losses = losses.lerp(clean.to(losses), clean_weight)
        elif self.method != "mtl-ibp":
            return margins
        # With a small weight the intervals are very wide, and would swamp a smoothed label.
        return with_cross_entropy(attacked if self.method == "mtl-ibp" else margins, losses)

    def _attacked(self, examples: Pass, net: Callable[[Tensor], Tensor], threat: Threat) -> Tensor:
        seed = examples.seed(self.seed)
        attack = PGD(threat, self.attack_steps, seed=seed, normalized=self.normalized)
        with self._undisturbed(examples.module, examples.x):
            return attack.before_noise(
                net, examples.x, examples.y, ids=torch.arange(len(examples.x))
            )
