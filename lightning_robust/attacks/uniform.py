"""Random perturbations, which never look at the network."""

from torch import Tensor

from lightning_robust.attacks.ball import Ball
from lightning_robust.attacks.base import SCATTER, Attack
from lightning_robust.attacks.network import Target
from lightning_robust.attacks.randomness import Draws


class Uniform(Attack):
    """A uniform point of the ball, clipped to the box: UNIF of Viallard et al.

    Call it as `attack(net, x, y)`.

    Args:
        threat: An L∞ or L2 threat.
        noise: Further uniform noise within ±noise.
        seed: Together with an example's values, it decides that example's point.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
    """

    def _search(self, target: Target, ball: Ball, draws: Draws) -> Tensor:
        return ball.center

    def _spread(self, found: Tensor, ball: Ball, draws: Draws, n: int) -> Tensor:
        return ball.sample(draws, SCATTER, n)
