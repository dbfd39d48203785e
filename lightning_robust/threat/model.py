"""The threat model: what an attacker may do to an input."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.printing import printable
from lightning_robust.threat.budgets import Budget, by_position, locate, number_text, read_budgets
from lightning_robust.threat.shapes import per_example

NORM_ORDERS = {"linf": math.inf, "l2": 2.0, "l1": 1.0}
NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1"}
MAX_SHOWN_BOUNDS = 100  # More are likely to come from the user's rows, and a repr gets logged.


@dataclass(frozen=True, repr=False)
class Threat:
    """A closed ball around each input, or a budget for each column, cut by an optional box.

    Args:
        norm: "linf", "l2" or "l1". L1 is not for networks.
        radius: The ball's radius, in the units of the raw inputs.
        bounds: (lowest, highest), or None for no box. Each is one number for all features, an
            array with a value for each, or an array like the inputs, with a box for each example.
        budgets: What each column may do. `from_budgets` sets it.

    >>> print(Threat("l2", 0.1, bounds=(0, 1)))
    L2 radius 0.1 within [0, 1]
    """

    norm: str
    radius: float
    bounds: tuple[float, float] | tuple[Any, Any] | None = None
    budgets: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.norm, str) or self.norm not in NORM_ORDERS:
            raise ValueError(f"norm must be 'linf', 'l2' or 'l1', not {self.norm!r}.")
        # Plain values, which hash, and which load with weights_only=True.
        object.__setattr__(self, "radius", _read_radius(self.radius))
        if self.bounds is not None:
            object.__setattr__(self, "bounds", _read_bounds(self.bounds))
        if self.budgets is not None:
            if self.norm != "linf":
                raise ValueError("budgets limit each column alone, so their norm is 'linf'.")
            object.__setattr__(self, "budgets", read_budgets(self.budgets))

    @classmethod
    def from_budgets(
        cls, budgets: Mapping[Any, Any], radius: float = 1.0, bounds: Any = None
    ) -> "Threat":
        """A threat that says what each column may do. A column that is not named cannot move.

        Args:
            budgets: For each column's name or index, a number, a percentage of the row's own
                value such as "10%", or a mapping. Its words are `change` (both ways), `up`,
                `down`, `integer`, `min` and `max`, or else `one_of`: a row in one of those
                categories may switch among them. A column of an integer type stays whole, unless
                `integer` is False or its budget is below 1. In `verify`, `robust_radii` and
                `prune`, so does a frame's column of floats that holds only whole numbers, at least
                30 of them not 0. `one_hot` lists dummy columns that hold one category, under a key
                of your choice; with `drop_first`, all zeros is a category too.
            radius: A multiple of every budget. A category can switch from radius 1.
            bounds: As for any threat.

        >>> print(Threat.from_budgets({"amount": "10%", "debt": {"up": 500}}))
        budgets (amount ±10%; debt up 500)
        """
        return cls("linf", radius, bounds, {} if budgets is None else budgets)

    @property
    def is_ball(self) -> bool:
        """Whether the radius is a plain distance, the same for every feature: no budgets."""
        return self.budgets is None

    @property
    def unit(self) -> str:
        """What the radius measures, as an axis would be labelled."""
        return f"{NORM_NAMES[self.norm]} radius" if self.is_ball else "multiple of the budgets"

    def with_radius(self, radius: float) -> "Threat":
        """The same threat at another radius."""
        return self._with("radius", _read_radius(radius))

    def with_budgets(self, budgets: Sequence[Budget]) -> "Threat":
        """The same threat with other budgets in place of its own."""
        return self._with("budgets", read_budgets(budgets))

    def _with(self, name: str, value: Any) -> "Threat":
        # The constructor would read the bounds again, which may hold a box for each example.
        other = copy.copy(self)
        object.__setattr__(other, name, value)
        return other

    def for_columns(self, names: Sequence[Any]) -> "Threat":
        """The same threat for arrays and tensors whose columns have these names, in this order."""
        if self.is_ball:
            return self
        names = list(names)
        locate(self.budgets, names, len(names))  # It refuses two budgets for one column.
        return self.with_budgets([by_position(each, names, len(names)) for each in self.budgets])

    @property
    def title(self) -> str:
        """The threat in words, the same on every machine. `str` may spell a symbol out."""
        if self.is_ball:
            return f"{self.unit} {self.radius:g}{self._box}"
        return self.family if self.radius == 1 else f"{self.radius:g} times the {self.family}"

    @property
    def family(self) -> str:
        """The threat in words, without its radius."""
        if self.is_ball:
            return NORM_NAMES[self.norm] + self._box
        return f"budgets ({'; '.join(map(str, self.budgets))}){self._box}"

    @property
    def _box(self) -> str:
        return (
            "" if self.bounds is None else " within [{}, {}]".format(*map(_end_text, self.bounds))
        )

    def __str__(self) -> str:
        return printable(self.title)

    def __repr__(self) -> str:
        budgets = "" if self.is_ball else f", budgets={threat_to_dict(self)['budgets']}"
        bounds = str(self.bounds)
        if self.bounds is not None and max(map(np.size, self.bounds)) > MAX_SHOWN_BOUNDS:
            bounds = "({}, {})".format(*map(_end_text, self.bounds))
        return f"Threat(norm={self.norm!r}, radius={self.radius}, bounds={bounds}{budgets})"


def _numbers(given: Any) -> np.ndarray:
    return np.asarray(given.tolist() if isinstance(given, Tensor) else given, dtype=np.float64)


def _read_radius(given: Any) -> float:
    try:
        radius = _numbers(given)
    except (TypeError, ValueError):
        raise ValueError(f"radius must be a number, not {given!r}.") from None
    if radius.size != 1:
        raise ValueError(
            f"radius must be one number, but holds {radius.size}. For a radius for each feature, "
            "use Threat.from_budgets({0: 0.1, 1: 0.5}); for several radii, one Threat each."
        )
    if not 0 <= radius.item() < math.inf:
        raise ValueError(f"radius must be finite and not negative, but is {given}.")
    return radius.item()


def _read_bounds(given: Any) -> tuple[Any, Any]:
    try:
        low, high = map(_numbers, given)
        # One feature may be constant, but a box that is a single point is a mistake.
        ordered = (low <= high).all() and (low < high).any()
    except (TypeError, ValueError):
        ordered = False  # type: ignore[assignment]
    if not ordered:
        raise ValueError(
            "bounds must be (low, high) with low < high, where each is a number or an array with "
            f"a value for each feature, not {given}."
        )
    return _frozen(low.tolist()), _frozen(high.tolist())


def _frozen(values: Any) -> Any:
    return tuple(map(_frozen, values)) if isinstance(values, list) else values


def _end_text(end: Any) -> str:
    values = np.ravel(end).tolist()
    if len(values) == 1:
        return f"{values[0]:g}"
    if len(values) <= 6:
        return f"({', '.join(map(number_text, values))})"
    return f"({len(values)} values from {min(values):g} to {max(values):g})"


def threat_to_dict(threat: Threat) -> dict[str, Any]:
    """Plain values for checkpoints and JSON. `Threat(**values)` is the way back."""
    bounds = None if threat.bounds is None else [np.array(end).tolist() for end in threat.bounds]
    values = {"norm": threat.norm, "radius": threat.radius, "bounds": bounds}
    # A list, since JSON would turn a column's index into text if it were a key.
    return values if threat.is_ball else values | {"budgets": [b.plain() for b in threat.budgets]}


def require_ball(threat: Threat, who: str) -> None:
    """Refuse budgets on behalf of a method that only knows balls."""
    if not threat.is_ball:
        raise ValueError(
            f"{who} does not support Threat.from_budgets. Use a ball, such as Threat('linf', 0.1)."
        )


def l2_per_radius(threat: Threat, features: int) -> float:
    """The L2 radius of a ball that holds the threat's ball of radius 1."""
    require_ball(threat, "a proof by L2 balls")
    return math.sqrt(features) if threat.norm == "linf" else 1.0


def feature_bounds(
    threat: Threat, shape: Sequence[int], count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value of each feature of examples of this shape.

    Both are (d,), or (N, d) if the threat has a box for each example. N must then be `count`.
    """
    ends = (per_example(end, shape, "bounds") for end in threat.bounds or (-math.inf, math.inf))
    low, high = np.broadcast_arrays(*ends)
    if low.ndim == 2 and count not in (None, len(low)):
        raise ValueError(f"there are {count} inputs, but bounds= holds boxes for {len(low)}.")
    return low.copy(), high.copy()


def require_network_norm(threat: Threat) -> None:
    """Refuse a threat that the attacks and intervals on networks do not cover."""
    if threat.norm == "l1":
        raise ValueError(
            "L1 threats are for the non-parametric classifiers and estimators. "
            "On a network use 'linf' or 'l2'."
        )


def check_inputs(
    x: Tensor,
    threat: Threat | None = None,
    slack: float | np.ndarray = 0.0,
    normalized: bool = False,
) -> None:
    """Refuse inputs that are not finite, or lie more than `slack` outside the threat's box.

    Args:
        normalized: Whether x comes from undoing the user's `normalized=`.
    """
    if x.numel() == 0:
        return
    low, high = torch.aminmax(x.detach())
    if not (low.isfinite() and high.isfinite()):
        raise ValueError("the inputs hold NaN or infinity. Remove or impute those values.")
    if threat is None or threat.bounds is None:
        return
    rows = x.detach().reshape(len(x), -1)
    floor, ceiling = feature_bounds(threat, x.shape[1:], len(x))
    has_own_boxes = floor.ndim == 2
    # Compared in the inputs' own precision: float32's 0.1 is above the float64 bound 0.1.
    precision = x.dtype if x.is_floating_point() else torch.float64
    lowest = (rows if has_own_boxes else rows.amin(0)).cpu().to(precision)
    highest = (rows if has_own_boxes else rows.amax(0)).cpu().to(precision)
    outside = lowest < torch.tensor(floor - slack).to(precision)
    outside |= highest > torch.tensor(ceiling + slack).to(precision)
    if not outside.any():
        return
    at = tuple(outside.nonzero()[0].tolist())
    found = f"inputs range from {low.item():.7g} to {high.item():.7g}"
    if has_own_boxes:
        found = f"feature {at[1]} of example {at[0]} is {lowest[at].item():.7g}"
    elif np.ndim(threat.bounds[0]) or np.ndim(threat.bounds[1]):
        found = (
            f"the inputs' values of feature {at[0]} range from {lowest[at].item():.7g} to "
            f"{highest[at].item():.7g}"
        )
    advice = "Correct bounds=, or, if the inputs are normalised, pass normalized=(mean, std)."
    if normalized:
        advice = (
            "That is after undoing normalized=, so check its mean and std. If an augmentation, "
            "such as random erasing, leaves the bounds, clamp its output or leave out bounds=."
        )
    raise ValueError(
        f"{found}, but the threat's bounds are ({floor[at]:g}, {ceiling[at]:g}).\n{advice}"
    )
