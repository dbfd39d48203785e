"""Random perturbations, which never look at the network."""

from torch import Tensor

from lightning_robust.networks.attacks.base import SCATTER, Attack
from lightning_robust.networks.calling.target import Target
from lightning_robust.threat.randomness import Randomness
from lightning_robust.threat.region import Region


class Uniform(Attack):
    """A uniform point of the ball, clipped to the box: UNIF of Viallard et al.

    Call it as `attack(net, x, y)`.

    Args:
        threat: An L∞ or L2 threat.
        noise: Further uniform noise within ±noise.
        seed: Together with an example's values, it decides that example's point.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
    """

    def _search(self, target: Target, region: Region, randomness: Randomness) -> Tensor:
        return region.center

    def _spread(self, found: Tensor, region: Region, randomness: Randomness, n: int) -> Tensor:
        return region.sample(randomness, SCATTER, n)
