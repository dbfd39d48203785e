"""What adversarial pruning kept, and the ceiling that it proves."""

from dataclasses import dataclass

from torch import Tensor

from lightning_robust.core.printing import printable
from lightning_robust.results.rounding import rounded_up
from lightning_robust.threat import Threat


@dataclass(frozen=True, eq=False, repr=False)
class Pruning:
    """A subset in which the regions of differently labelled points do not meet.

    Args:
        keep: (N,), bool. The subset. No dropped point can be added to it.
        exact: Whether it is proved that no such subset is larger.
        ceiling: An upper bound on the astuteness of any classifier on this sample. It is the
            share kept if `exact`, and above it otherwise. It says nothing of another sample:
            compare test figures with the test set's ceiling.
        threat: The threat that all of this holds under.
    """

    keep: Tensor
    exact: bool
    ceiling: float
    threat: Threat

    @property
    def kept(self) -> int:
        """The number of points kept."""
        return int(self.keep.sum())

    @property
    def dropped(self) -> int:
        """The number of points dropped."""
        return len(self.keep) - self.kept

    def __repr__(self) -> str:
        kind = "exact" if self.exact else "approximate"
        return printable(
            f"Pruning({self.threat}, {kind}, keeps {self.kept:,} of {len(self.keep):,} points, "
            f"best astuteness on them all ≤ {rounded_up(self.ceiling)})"
        )
