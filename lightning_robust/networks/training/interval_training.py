"""The schedule of certified training."""

from dataclasses import dataclass

from lightning_robust.threat import Threat, require_network_norm


@dataclass(frozen=True)
class IntervalTraining:
    """Train a prior on the margins that intervals prove, with a growing radius.

    Pass it, or just its threat, as a `PriorModule`'s `defense`.

    Args:
        threat: The threat to be certified.
        overshoot: Train at this multiple of the threat's radius.
        ramp: The share of training over which the radius grows from 0. Without a ramp, training
            collapses to chance.
        clean_weight: The weight of the clean loss once the ramp is over.
    """

    threat: Threat
    overshoot: float = 1.1
    ramp: float = 0.4
    clean_weight: float = 0.0

    def __post_init__(self) -> None:
        require_network_norm(self.threat)
        if not (self.overshoot > 0 and 0 < self.ramp <= 1 and 0 <= self.clean_weight < 1):
            raise ValueError(
                f"need overshoot > 0, 0 < ramp ≤ 1 and 0 ≤ clean_weight < 1, but got {self}."
            )


def ramped(training: IntervalTraining, progress: float) -> float:
    """How much of the ramp is done, at a share of training in [0, 1]."""
    return min(1.0, progress / training.ramp)


def scheduled(training: IntervalTraining, progress: float) -> tuple[Threat, float]:
    """The threat to train on, and the clean loss's weight, at a share of training in [0, 1]."""
    grown = ramped(training, progress)
    threat = training.threat.with_radius(grown * training.overshoot * training.threat.radius)
    return threat, training.clean_weight + (1 - grown) * (1 - training.clean_weight)
