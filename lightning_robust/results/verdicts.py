"""Which examples a model is proved to get right over a whole region, and which it is not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.bounds.binomial import clopper_pearson_upper
from lightning_robust.core.errors import ContradictionError
from lightning_robust.core.printing import printable
from lightning_robust.results.rounding import rounded_down, rounded_up
from lightning_robust.threat import Threat

_SHOWN_CLASSES = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Verdicts:
    """The answer for each example at one radius: proved, refuted, or neither.

    Print it for the bracket on the astuteness, with confidence intervals, also by class.

    Attributes:
        proved: (N,), bool. The model is right on the whole region around the example.
        refuted: (N,), bool. The witness shows that it is not. A misclassified example is refuted.
        witness: Like the inputs. Where refuted, a point of the region that the model itself gets
            wrong. Elsewhere it is the input.
        correct: (N,), bool. The model is right on the example itself.
        labels: (N,). The true labels.
        threat: The threat that all of this holds under.
        subject: The kind of model, such as "network".
        method: How the proofs were made, or "none" if none was tried.
        alpha: The probability, for each example, that its verdict is wrong. It is 0 except for
            smoothing.
        refuted_by: For each named attack, the examples that it refuted.
        margin: (N,), float64. A proved lower bound on the label's least lead over the region, in
            the model's own scores. Just below 0, more time or a tighter method may prove the
            example. It is NaN where no score was bounded.
        methods: (N,). The method that gave each example's best bound, or "none".
        seconds: (N,), float64. The time spent on each example.
        obstacle: Why no proof could be made, or None.
    """

    proved: Tensor
    refuted: Tensor
    witness: Any
    correct: Tensor
    labels: np.ndarray
    threat: Threat
    subject: str
    method: str
    alpha: float = 0.0
    refuted_by: Mapping[str, Tensor] = field(default_factory=dict)
    margin: Tensor | None = None
    methods: np.ndarray | None = None
    seconds: Tensor | None = None
    obstacle: str | None = None

    def __post_init__(self) -> None:
        if len(both := (self.proved & self.refuted).nonzero()):
            raise ContradictionError(
                f"example {int(both[0])} is both proved ({self.method}) and refuted"
            )

    @property
    def undecided(self) -> Tensor:
        """(N,), bool: neither proved nor refuted."""
        return ~(self.proved | self.refuted)

    @property
    def lower(self) -> float:
        """The share that is proved: a lower bound on the astuteness on these examples."""
        return self.proved.double().mean().item()

    @property
    def upper(self) -> float:
        """The share that is not refuted: an upper bound on the astuteness on these examples."""
        return (~self.refuted).double().mean().item()

    def interval(self, delta: float = 0.05, label: Any = None) -> tuple[float, float]:
        """Clopper-Pearson bounds on the astuteness on new data, which fail with probability delta.

        Args:
            delta: Half of it goes to each end.
            label: Count the examples of this class only.
        """
        rows = self._rows(label)
        count = int(rows.sum())
        # A verdict that errs with probability alpha hides at most that share of the truth.
        unproved, refuted = int((~self.proved)[rows].sum()), int(self.refuted[rows].sum())
        risk = clopper_pearson_upper(unproved, count, delta / 2) / (1 - self.alpha)
        astute = clopper_pearson_upper(count - refuted, count, delta / 2) / (1 - self.alpha)
        return max(0.0, 1 - risk), min(1.0, astute)

    def __len__(self) -> int:
        return len(self.proved)

    def __repr__(self) -> str:
        return printable(
            f"Verdicts({self.threat}, {int(self.proved.sum())} proved, "
            f"{int(self.refuted.sum())} refuted, {int(self.undecided.sum())} undecided)"
        )

    def __str__(self) -> str:
        if len(self) == 0:
            return repr(self)
        classes = np.unique(self.labels).tolist()
        titles = {"all": None} | {f"class {label}": label for label in classes[:_SHOWN_CLASSES]}
        width, undecided = max(12, *map(len, titles)), int(self.undecided.sum())
        lines = [
            f"Astuteness of the {self.subject} under {self.threat} (proofs: {self.method}).",
            f"{'':<{width}}{'examples':>9}{'accuracy':>10}{'proved ≥':>10}{'attacked ≤':>12}"
            "   on new data (95% Clopper-Pearson)",
            *(self._line(title.ljust(width), label) for title, label in titles.items()),
            f"Undecided: {undecided:,}{'' if undecided else ', so the bracket is closed'}. "
            "Bounds are rounded outwards.",
        ]
        if len(classes) > _SHOWN_CLASSES:
            lines.append(f"For the other {len(classes) - _SHOWN_CLASSES} classes, call interval().")
        if self.alpha:
            lines.append(f"Each verdict holds with probability {1 - self.alpha:.10g}.")
        return printable("\n".join(lines))

    def _rows(self, label: Any) -> Tensor:
        rows = np.ones(len(self), bool) if label is None else self.labels == label
        return torch.as_tensor(rows, device=self.proved.device)

    def _line(self, title: str, label: Any) -> str:
        rows, (low, high) = self._rows(label), self.interval(label=label)
        count = int(rows.sum())
        accuracy, lower, upper = (
            int(mask[rows].sum()) / count for mask in (self.correct, self.proved, ~self.refuted)
        )
        return (
            f"{title}{count:>9}{accuracy:>10.4f}{rounded_down(lower):>10}"
            f"{rounded_up(upper):>12}   {rounded_down(low)} to {rounded_up(high)}"
        )
