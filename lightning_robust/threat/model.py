"""The threat model: what an attacker may do to an input."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

NORM_ORDERS = {"linf": math.inf, "l2": 2.0, "l1": 1.0}
NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1"}


@dataclass(frozen=True)
class Threat:
    """A closed ball around each input, cut by an optional box.

    Args:
        norm: "linf", "l2" or "l1". L1 is for the non-parametric classifiers only.
        radius: The ball's radius, in the units of the raw inputs.
        bounds: The (lowest, highest) value of any feature, or None for no box.

    >>> print(Threat("linf", 0.1, bounds=(0, 1)))
    L∞ radius 0.1 within [0, 1]
    """

    norm: str
    radius: float
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.norm not in NORM_ORDERS:
            raise ValueError(f"norm must be 'linf', 'l2' or 'l1', not {self.norm!r}.")
        if not 0 <= self.radius < math.inf:
            raise ValueError(f"radius must be finite and not negative, but is {self.radius}.")
        # Plain floats, since a NumPy scalar would not load with weights_only=True.
        object.__setattr__(self, "radius", float(self.radius))
        if self.bounds is not None:
            if len(self.bounds) != 2 or not self.bounds[0] < self.bounds[1]:
                raise ValueError(f"bounds must be (low, high) with low < high, not {self.bounds}.")
            object.__setattr__(self, "bounds", (float(self.bounds[0]), float(self.bounds[1])))

    def with_radius(self, radius: float) -> "Threat":
        """The same threat at another radius."""
        return replace(self, radius=radius)

    def __str__(self) -> str:
        box = "" if self.bounds is None else " within [{:g}, {:g}]".format(*self.bounds)
        return f"{NORM_NAMES[self.norm]} radius {self.radius:g}{box}"


def threat_to_dict(threat: Threat) -> dict[str, Any]:
    """Plain values for checkpoints and JSON. `Threat(**values)` is the way back."""
    bounds = None if threat.bounds is None else list(threat.bounds)
    return {"norm": threat.norm, "radius": threat.radius, "bounds": bounds}


def require_network_norm(threat: Threat) -> None:
    """Refuse a threat that the attacks and intervals on networks do not cover."""
    if threat.norm == "l1":
        raise ValueError(
            "L1 threats are for the non-parametric classifiers. On a network use 'linf' or 'l2'."
        )


def check_inputs(x: Tensor, threat: Threat | None = None, slack: float = 0.0) -> None:
    """Refuse inputs that are not finite, or lie more than `slack` outside the threat's box."""
    if x.numel() == 0:
        return
    low, high = torch.aminmax(x.detach())
    if not (low.isfinite() and high.isfinite()):
        raise ValueError("the inputs hold NaN or infinity. Remove or impute those values.")
    if threat is None or threat.bounds is None:
        return
    # Compared in the inputs' own precision: float32's 0.1 is above the float64 bound 0.1.
    if low < threat.bounds[0] - slack or high > threat.bounds[1] + slack:
        raise ValueError(
            f"inputs range from {low.item():.4g} to {high.item():.4g}, but the threat's bounds are "
            f"({threat.bounds[0]:g}, {threat.bounds[1]:g}).\n"
            "Correct bounds=, or, if the inputs are normalised, pass normalized=(mean, std)."
        )
