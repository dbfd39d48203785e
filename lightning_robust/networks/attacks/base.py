"""What all attacks share. A subclass proposes points; only this class hands them out."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from lightning_robust.core.checks import check_count
from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.calling.target import Net, Target, read_as, undisturbed
from lightning_robust.threat import Threat, require_network_norm
from lightning_robust.threat.randomness import Randomness, content_ids
from lightning_robust.threat.region import Normalization, Region, plain_normalization
from lightning_robust.threat.specification import Specification

MAX_SCATTERED_VALUES = 10**9
# Streams of `Randomness`. A search uses SEARCH and those above it.
NOISE, SCATTER, SEARCH = range(3)


class Attack(ABC):
    """A search for misclassified points within a threat: `x_adv = attack(net, x, y)`.

    The result always lies in the closed ball and the box. The network is attacked in eval mode;
    its mode, its gradients and the global random state are left as they were.

    To add an attack, implement `_search(target, region, randomness)`, and keep each constructor
    argument in an attribute of the same name. Points are flat there: start from `region.center`,
    ask `target.logits(points)` or `target.gradient(points, loss)`, and move with `region.step`.

    Args:
        threat: An L∞ or L2 threat.
        noise: Add uniform noise within ±noise to each feature of the result, and project back.
        seed: Together with an example's id, it decides that example's random numbers.
        normalized: (mean, std), each a number or one per channel. It says that the inputs are
            already normalised, while the threat is in raw units.
    """

    def __init__(
        self,
        threat: Threat,
        *,
        noise: float = 0.0,
        seed: int = 0,
        normalized: Normalization | None = None,
    ) -> None:
        if not isinstance(threat, Threat):
            raise TypeError(f"an attack's first argument is a Threat, not {type(threat).__name__}.")
        require_network_norm(threat)
        if not 0 <= noise < math.inf:
            raise ValueError(f"noise must be finite and not negative, but is {noise}.")
        self.threat = threat
        self.noise = float(noise)
        self.seed = int(seed)
        self.normalized = plain_normalization(normalized)

    def __call__(
        self,
        net: Net,
        x: Tensor,
        y: Tensor | Specification,
        *,
        seed: int | None = None,
        ids: Tensor | None = None,
        outputs: str | None = None,
        deadline: Deadline | None = None,
    ) -> Tensor:
        """Perturb x, of shape (N, ...), so that `net` gets the labels y wrong.

        `seed` replaces the attack's own. `ids`, int64 of shape (N,), name the examples for their
        random numbers; the default is a hash of each example's values. `outputs` is "logits" or
        "probabilities", for a network whose output could be either. At the `deadline`, our own
        attacks return the best that they have.
        """
        found = self.before_noise(
            read_as(net, outputs), x, y, seed=seed, ids=ids, deadline=deadline
        )
        return self.with_noise(x, found, 1, seed=seed, ids=ids)[:, 0]

    def before_noise(
        self,
        net: Net,
        x: Tensor,
        y: Tensor | Specification,
        *,
        seed: int | None = None,
        ids: Tensor | None = None,
        deadline: Deadline | None = None,
    ) -> Tensor:
        """The first half of a call: the points that the search finds, like x."""
        with undisturbed(net, getattr(x, "device", None)):
            region = Region(x, self.threat, self.normalized)
            target = Target.of(net, x, y)
            target.deadline = deadline or Deadline()
            if x.numel() == 0:
                return x.detach().clone()
            found = self._search(target, region, self._randomness(x, seed, ids))
            return region.project(found.detach().reshape(len(x), -1)).reshape(x.shape)

    def with_noise(
        self,
        x: Tensor,
        found: Tensor,
        n: int,
        *,
        seed: int | None = None,
        ids: Tensor | None = None,
    ) -> Tensor:
        """The second half: (N, n, ...), n independent noisy copies of each point found around x."""
        if check_count("n", n) * found.numel() > MAX_SCATTERED_VALUES:
            raise ValueError(
                f"{n} perturbations of {len(x)} inputs are more than {MAX_SCATTERED_VALUES:,} "
                "values at once. Use smaller batches or a smaller n."
            )
        with torch.inference_mode(False), torch.no_grad():
            region = Region(x, self.threat, self.normalized)
            randomness = self._randomness(x, seed, ids)
            points = self._spread(found.reshape(region.center.shape), region, randomness, n)
            if self.noise:
                noise = randomness.uniform(NOISE, n, points.shape[-1]).transpose(0, 1)
                points = region.shift(points, noise, self.noise)
            return region.project(points).transpose(0, 1).reshape(len(x), n, *x.shape[1:])

    def with_radius(self, radius: float) -> Self:
        """A copy of the attack for another radius."""
        other = copy.copy(self)
        other.threat = self.threat.with_radius(radius)
        return other

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, but for the threat."""
        names = [*inspect.signature(type(self)).parameters, "noise", "seed", "normalized"]
        return {n: getattr(self, n) for n in names if n != "threat" and hasattr(self, n)}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({self.threat}, {settings})"

    @abstractmethod
    def _search(self, target: Target, region: Region, randomness: Randomness) -> Tensor:
        """(N, d): one point per example. The caller projects them into the threat."""

    def _spread(self, found: Tensor, region: Region, randomness: Randomness, n: int) -> Tensor:
        """(n, N, d): the points to which the noise is added."""
        return found.expand(n, -1, -1)

    def _randomness(self, x: Tensor, seed: int | None, ids: Tensor | None) -> Randomness:
        if ids is None:
            ids = content_ids(x)
        elif ids.shape != (len(x),) or ids.is_floating_point():
            raise ValueError(f"ids must be {len(x)} integers, one per input.")
        return Randomness(self.seed if seed is None else int(seed), ids.to(x.device))
