"""Training under Gaussian noise, with no change to the module."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_robust.callbacks.defending import DefendingCallback, Pass
from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.training.losses import consistency_loss, with_cross_entropy
from lightning_robust.smoothing.settings import check_sigma
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.trainer.batches import Forward, Key


class NoiseTraining(DefendingCallback):
    """Train a module for `SmoothedModule`, on inputs with Gaussian noise (Cohen et al., 2019).

    The noise comes after any augmentation, also one inside `training_step`. With `consistency`,
    the network sees two noisy copies of each example, and the step gets class scores whose
    cross-entropy is the loss of Jeong and Shin (2020). That takes twice as long, and proves more.
    Validation and test batches stay clean.

    Args:
        sigma: The noise's standard deviation, in raw units. Noisy inputs are not clipped.
        consistency: The weight of the copies' disagreement, such as 5. With 0, noise is plain.
        entropy: With `consistency`, the weight of the entropy of the copies' mean prediction.
        seed: Together with the batch's place in training and the rank, it decides the noise.
        input_key: The index or key of the inputs in a batch, or a path such as (0, 0).
        target_key: The same for the labels.
        forward: As for `CertifiedTraining`.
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
        super().__init__(input_key, target_key, forward, normalized, outputs)
        if not (0 <= consistency < math.inf and 0 <= entropy < math.inf):
            raise ValueError(
                "consistency and entropy must be finite and not negative, but are "
                f"{consistency} and {entropy}."
            )
        self.sigma = check_sigma(sigma)
        self.consistency = float(consistency)
        self.entropy = float(entropy)
        self.seed = int(seed)
        self._substitutes = self._needs_labels = consistency > 0

    def settings(self) -> dict[str, Any]:
        names = ("sigma", "consistency", "entropy", "seed")
        return super().settings() | {name: getattr(self, name) for name in names}

    def _perturbed(self, examples: Pass) -> Tensor:
        return self._noisy(examples, 1)[0]

    def _margins(self, examples: Pass, net: Callable[[Tensor], Tensor]) -> Tensor:
        copies = self._noisy(examples, 2)
        margins = torch.stack([margins_of(net(copy.clone()), examples.y) for copy in copies])
        loss = consistency_loss(margins, self.consistency, self.entropy)
        return with_cross_entropy(margins[0], loss)

    def _noisy(self, examples: Pass, copies: int) -> Tensor:
        x = examples.x
        region = Region(x, Threat("l2", 0.0), self.normalized)
        generator = torch.Generator(x.device).manual_seed(examples.seed(self.seed))
        noise = torch.randn(copies, *region.center.shape, generator=generator, device=x.device)
        return region.shift(region.center, noise, self.sigma).to(x.dtype).reshape(copies, *x.shape)
