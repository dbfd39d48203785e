"""How far each point is from being misclassified."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from lightning_robust.core.printing import counted, printable
from lightning_robust.results.storage import example_frame, read_record, write_record
from lightning_robust.threat import Threat
from lightning_robust.threat.condition import Condition

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
_KIND = "file of radii"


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
        witness: (N, d), or a DataFrame for an estimator that was given one. Where `upper` is
            finite, a point that the model's own `predict` gets wrong. It lies just past the
            boundary: within 2e-6 × max(1, upper) of distance `upper`. Elsewhere it is NaN.
        norm: The norm of the distances: "linf", "l2" or "l1".
        bounds: The box that the attacker stays in, or None.
        witness_distance: (N,), float64. The witness's own distance, with no tolerance. None
            stands for `upper`.
        threat: The threat whose radius is meant. Under budgets a radius is a multiple of them.
            None stands for the ball of `norm` within `bounds`.
        alpha: The probability, for each point, that an end of its bracket is wrong. It is 0 except
            for smoothing.
        methods: (N,). The method that gave each lower end, or "none".
        seconds: (N,), float64. The time spent on each point.
        obstacle: Why no proof could be made, or None.
        condition: What holds up to each radius, in words, if a specification took the labels'
            place. "Misclassified" then means that it is broken.
    """

    lower: Tensor
    upper: Tensor
    witness: Any
    norm: str
    bounds: tuple[Any, Any] | None = None
    witness_distance: Tensor | None = None
    threat: Threat | None = None
    alpha: float = 0.0
    methods: np.ndarray | None = None
    seconds: Tensor | None = None
    obstacle: str | None = None
    condition: Condition | None = None

    @classmethod
    def under(
        cls,
        threat: Threat,
        lower: Tensor,
        upper: Tensor,
        witness: Any,
        witness_distance: Tensor | None = None,
        alpha: float = 0.0,
    ) -> Self:
        """Radii that name the threat that they were searched under."""
        return cls(
            lower, upper, witness, threat.norm, threat.bounds, witness_distance, threat, alpha
        )

    @property
    def unit(self) -> str:
        """What the radii measure, as an axis would be labelled."""
        return self._threat.unit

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

    def to_frame(self) -> "pd.DataFrame":
        """A row for each point: `lower`, `upper`, `exact`, `method` and `seconds`."""
        return example_frame(
            self.witness,
            lower=self.lower,
            upper=self.upper,
            exact=self.exact,
            method=self.methods,
            seconds=self.seconds,
        )

    def save(self, path: str | Path) -> None:
        """Write a versioned file with no pickled code. It is replaced whole or not at all."""
        write_record(path, _KIND, FORMAT, vars(self))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote, in this or any earlier release."""
        return cls(**read_record(path, _KIND, FORMAT))

    def __len__(self) -> int:
        return len(self.lower)

    def __repr__(self) -> str:
        low, high = _four_digits(self.lower, ROUND_FLOOR), _four_digits(self.upper, ROUND_CEILING)
        chance = f", each end with probability {1 - self.alpha:.10g}" if self.alpha else ""
        asked = f"{self.condition}, " if self.condition else ""
        return printable(
            f"Radii({self._threat.family}, {asked}{counted(len(self), 'point')}, "
            f"{int(self.exact.sum())} exact, mean between {low} and {high}{chance})"
        )

    @property
    def _threat(self) -> Threat:
        return self.threat or Threat(self.norm, 0, self.bounds)


def _four_digits(radii: Tensor, rounding: str) -> str:
    """The mean, rounded to one side. Radii come in any unit, so decimal places will not do."""
    mean = Context(prec=4, rounding=rounding).create_decimal(repr(radii.double().mean().item()))
    return f"{float(mean):.4g}"
