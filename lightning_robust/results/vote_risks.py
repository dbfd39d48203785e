"""What a vote does on a test set."""

from dataclasses import dataclass

from lightning_robust.core.printing import printable
from lightning_robust.threat import Threat


@dataclass(frozen=True, kw_only=True)
class VoteRisks:
    """The error rates of a finite vote on test examples. Each is an estimate, not a guarantee.

    Attributes:
        threat: The ball and the box.
        examples: The number of test examples.
        voters: The number of networks in the vote.
        clean: Without perturbation.
        averaged: On one perturbation from the attack on the prior.
        averaged_max_by_n: On any of the first 1, 2, … n such perturbations.
        white_box: On any point found, by that attack or by one on the vote itself. On these
            examples it is a lower bound on the worst-case risk.
    """

    threat: Threat
    examples: int
    voters: int
    clean: float
    averaged: float
    averaged_max_by_n: tuple[float, ...]
    white_box: float

    @property
    def averaged_max(self) -> float:
        """On any of the n perturbations."""
        return self.averaged_max_by_n[-1]

    def __str__(self) -> str:
        return printable(
            f"Test risks of a vote of {self.voters} (estimates on {self.examples} examples, under "
            f"{self.threat}):\n  clean {self.clean:.4f}, averaged {self.averaged:.4f}, "
            f"averaged-max {self.averaged_max:.4f}, white-box attack on the vote "
            f"{self.white_box:.4f}"
        )
