"""PGD and IFGSM: a fixed number of steps up the cross-entropy."""

import math
from typing import Self

from torch import Tensor

from lightning_robust.core.checks import check_count
from lightning_robust.networks.attacks.base import SEARCH, Attack
from lightning_robust.networks.calling.checks import check_clean_outputs
from lightning_robust.networks.calling.target import Target
from lightning_robust.threat import Threat
from lightning_robust.threat.randomness import Randomness
from lightning_robust.threat.region import Normalization, Region


class _GradientAttack(Attack):
    _random_start: bool
    _path_in_radii: float

    def __init__(
        self,
        threat: Threat,
        steps: int = 20,
        step_size: float | None = None,
        *,
        noise: float = 0.0,
        seed: int = 0,
        normalized: Normalization | None = None,
    ) -> None:
        super().__init__(threat, noise=noise, seed=seed, normalized=normalized)
        if step_size is not None and not 0 < step_size < math.inf:
            raise ValueError(f"step_size must be positive and finite, but is {step_size}.")
        self.steps = check_count("steps", steps)
        self.step_size = None if step_size is None else float(step_size)

    def with_radius(self, radius: float) -> Self:
        """A copy of the attack for another radius, with its step size in proportion."""
        other = super().with_radius(radius)
        if self.step_size is not None and self.threat.radius > 0 and radius > 0:
            other.step_size = self.step_size * radius / self.threat.radius
        return other

    def _search(self, target: Target, region: Region, randomness: Randomness) -> Tensor:
        length = self.step_size or self._path_in_radii * self.threat.radius / self.steps
        points = region.sample(randomness, SEARCH)[0] if self._random_start else region.center

        def log_odds(logits: Tensor) -> Tensor:
            # Cross-entropy is the softplus of this: the same direction, but it saturates.
            return target.leads(logits).logsumexp(1)

        def checked_log_odds(logits: Tensor) -> Tensor:
            # NaN is the user's error on a clean input, but a finding on a perturbed one.
            clean = target.logits(region.center) if logits.isnan().any() else logits
            check_clean_outputs(clean, target.specification)
            return log_odds(logits)

        for step in range(self.steps):
            logits, gradient = target.gradient(points, log_odds if step else checked_log_odds)
            gradient.masked_fill_(logits.isnan().any(1, keepdim=True), 0)
            points = region.step(points, gradient, length)
            if target.deadline.expired:
                break
        return points


class PGD(_GradientAttack):
    """Projected gradient ascent from a random start (Madry et al., 2018).

    It follows the cross-entropy's direction, computed so that confident logits cannot make it
    vanish, and returns its last point. Call it as `attack(net, x, y)`.

    Args:
        threat: An L∞ or L2 threat.
        steps: The number of gradient steps.
        step_size: A step's length in the threat's norm. The default is 2.5 × radius / steps.
        noise: Uniform noise within ±noise on the result. 0.01 gives PGD_U of Viallard et al.
        seed: Together with an example's values, it decides that example's start and noise.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.

    >>> import torch
    >>> net = lambda x: torch.cat([x, -x], dim=1)
    >>> PGD(Threat("linf", 0.25))(net, torch.tensor([[1.0]]), torch.tensor([0]))
    tensor([[0.7500]])
    """

    _random_start = True
    _path_in_radii = 2.5


class IFGSM(_GradientAttack):
    """Iterated gradient steps from the input itself (Kurakin et al., 2017).

    With `steps=1` it is FGSM. Call it as `attack(net, x, y)`.

    Args:
        threat: An L∞ or L2 threat.
        steps: The number of gradient steps.
        step_size: A step's length in the threat's norm. The default is radius / steps.
        noise: Uniform noise within ±noise on the result. 0.01 gives IFGSM_U of Viallard et al.
        seed: Together with an example's values, it decides that example's noise.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
    """

    _random_start = False
    _path_in_radii = 1.0
