"""Training under Gaussian noise, with no change to the module."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_robust.callbacks.substitution import Step, SubstitutingCallback
from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.training.losses import consistency_loss, with_cross_entropy
from lightning_robust.smoothing.settings import check_sigma
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.trainer.batches import Forward, Key, unpack, with_entry
from lightning_robust.trainer.lightning_state import TrainingPosition


class NoiseTraining(SubstitutingCallback):
    """Train a module for `SmoothedModule`, on inputs with Gaussian noise (Cohen et al., 2019).

    Plain noise only changes the batch, so it works with any training step. With `consistency`, the
    network sees two noisy copies of each example, and the step gets class scores whose
    cross-entropy is the loss of Jeong and Shin (2020). That takes twice as long, and proves more.
    Validation and test batches stay clean.

    Args:
        sigma: The noise's standard deviation, in raw units. Noisy inputs are not clipped.
        consistency: The weight of the copies' disagreement, such as 5. With 0, noise is plain.
        entropy: With `consistency`, the weight of the entropy of the copies' mean prediction.
        seed: Together with the batch's place in training and the rank, it decides the noise.
        input_key: The index or key of the inputs in a batch, or a path such as (0, 0).
        target_key: The same for the labels.
        forward: With `consistency`, as for `CertifiedTraining`.
        normalized: (mean, std), each a number or one per channel. It says that the batch is
            already normalised, while sigma is in raw units.
        outputs: "logits" or "probabilities", for a module whose output could be either.
    """

    def __init__(
        self,
        sigma: float,
        *,
        consistency: float = 0.0,
        entropy: float = 0.5,
        seed: int = 0,
        input_key: Key = 0,
        target_key: Key = 1,
        forward: Forward | None = None,
        normalized: Normalization | None = None,
        outputs: str | None = None,
    ) -> None:
        super().__init__(input_key, target_key, forward, normalized, outputs, seed=seed)
        if not (0 <= consistency < math.inf and 0 <= entropy < math.inf):
            raise ValueError(
                "consistency and entropy must be finite and not negative, but are "
                f"{consistency} and {entropy}."
            )
        self.sigma = check_sigma(sigma)
        self.consistency = float(consistency)
        self.entropy = float(entropy)
        self._substitutes = consistency > 0

    def settings(self) -> dict[str, Any]:
        names = ("sigma", "consistency", "entropy")
        return super().settings() | {name: getattr(self, name) for name in names}

    def _replace(self, trainer: Any, module: Any, batch: Any, position: TrainingPosition) -> Any:
        super()._replace(trainer, module, batch, position)
        if self._substitutes:
            return batch
        x, _ = unpack(batch, self.input_key, self.target_key)
        return with_entry(batch, self.input_key, self._noisy(x, 1)[0])

    def _margins(self, step: Step) -> Tensor:
        copies = self._noisy(step.x, 2)
        margins = torch.stack([margins_of(step.net(copy.clone()), step.y) for copy in copies])
        loss = consistency_loss(margins, self.consistency, self.entropy)
        return with_cross_entropy(margins[0], loss)

    def _noisy(self, x: Tensor, copies: int) -> Tensor:
        region = Region(x, Threat("l2", 0.0), self.normalized)
        generator = torch.Generator(x.device).manual_seed(self._batch_seed)
        noise = torch.randn(copies, *region.center.shape, generator=generator, device=x.device)
        return region.shift(region.center, noise, self.sigma).to(x.dtype).reshape(copies, *x.shape)
