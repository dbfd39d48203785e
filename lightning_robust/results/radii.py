"""How far each point is from being misclassified."""

from dataclasses import dataclass

from torch import Tensor

from lightning_robust.threat import NORM_NAMES


@dataclass(frozen=True, eq=False, repr=False)
class Radii:
    """A bracket on each point's robust radius: its distance to a point classified otherwise.

    Args:
        lower: (N,), float64. Every closer point gets the right label. 0 where the point itself
            is misclassified, and infinite where nothing is.
        upper: (N,), float64. Equal to `lower` where the radius is exact, and infinite where no
            witness was found. An exact radius is rounded down by a relative 1e-11, so a point whose
            radius equals the threat's counts as broken. Use `refuted`, or `witness_distance` in
            the metrics, to count only the points with a witness inside the ball.
        witness: (N, d), float64. A point that the model's own `predict` gets wrong, or NaN. It
            lies just past the boundary: within 2e-6 × max(1, upper) of distance `upper`.
        norm: The norm of the distances: "linf", "l2" or "l1".
        bounds: The box that the attacker stays in, or None.
        witness_distance: (N,), float64. The witness's own distance, with no tolerance. None
            stands for `upper`.
    """

    lower: Tensor
    upper: Tensor
    witness: Tensor
    norm: str
    bounds: tuple[float, float] | None = None
    witness_distance: Tensor | None = None

    @property
    def exact(self) -> Tensor:
        """(N,), bool: where the two ends of the bracket meet."""
        return self.lower == self.upper

    def proved(self, radius: float) -> Tensor:
        """(N,), bool: where the model is proved right on the whole closed ball."""
        return self.lower > radius

    def refuted(self, radius: float) -> Tensor:
        """(N,), bool: where the witness lies inside the closed ball."""
        return (self.upper if self.witness_distance is None else self.witness_distance) <= radius

    def __len__(self) -> int:
        return len(self.lower)

    def __repr__(self) -> str:
        box = "" if self.bounds is None else " within [{:g}, {:g}]".format(*self.bounds)
        return (
            f"Radii({NORM_NAMES[self.norm]}{box}, {len(self)} points, {int(self.exact.sum())} "
            f"exact, mean between {self.lower.mean():.4g} and {self.upper.mean():.4g})"
        )
