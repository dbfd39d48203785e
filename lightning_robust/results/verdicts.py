"""Which examples a model is proved to get right over a whole region, and which it is not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_robust.bounds.binomial import clopper_pearson_upper
from lightning_robust.core.errors import ContradictionError
from lightning_robust.core.printing import counted, printable
from lightning_robust.results.rounding import rounded_down, rounded_up
from lightning_robust.results.storage import example_frame, read_record, write_record
from lightning_robust.threat import Threat
from lightning_robust.threat.condition import Condition

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
_KIND = "file of verdicts"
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
        condition: What was asked, in words, if a specification took the labels' place. "Right"
            then means that it is met, a margin is the room that it has, and `labels` is unused.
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
    condition: Condition | None = None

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

    def to_frame(self) -> "pd.DataFrame":
        """A row for each example: `label`, `correct`, `verdict`, `margin`, `method`, `seconds`.

        A verdict is "proved", "refuted" or "undecided". The index is that of the inputs. Under a
        specification there is no `label`.
        """
        decided = [self.proved.numpy(force=True), self.refuted.numpy(force=True)]
        frame = example_frame(
            self.witness,
            label=self.labels,
            correct=self.correct,
            verdict=np.select(decided, ["proved", "refuted"], "undecided"),
            margin=self.margin,
            method=self.method if self.methods is None else self.methods,
            seconds=self.seconds,
        )
        return frame.drop(columns="label") if self.condition else frame

    def save(self, path: str | Path) -> None:
        """Write a versioned file with no pickled code. It is replaced whole or not at all."""
        write_record(path, _KIND, FORMAT, vars(self))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote, in this or any earlier release."""
        return cls(**read_record(path, _KIND, FORMAT))

    def __len__(self) -> int:
        return len(self.proved)

    def __repr__(self) -> str:
        asked = f"{self.condition}, " if self.condition else ""
        return printable(
            f"Verdicts({self.threat}, {asked}{int(self.proved.sum())} proved, "
            f"{int(self.refuted.sum())} refuted, {int(self.undecided.sum())} undecided)"
        )

    def __str__(self) -> str:
        if len(self) == 0:
            return repr(self)
        classes = [] if self.condition else np.unique(self.labels).tolist()
        titles = {"all": None} | {f"class {label}": label for label in classes[:_SHOWN_CLASSES]}
        width = max(12, *map(len, titles))
        headline = f"Astuteness of the {self.subject} under {self.threat}"
        clean = "accuracy"
        share = "astuteness"
        if self.condition:
            headline = f"How often {self.condition}, for the {self.subject} under {self.threat}"
            clean = "unmoved"
            share = "share"
        figures = f"{share:>12}" if self._exact else f"{'proved ≥':>10}{'unbroken ≤':>12}"
        lines = [
            f"{headline} (proofs: {self.method}).",
            f"{'':<{width}}{'examples':>9}{clean:>10}{figures}   on new data (95% Clopper-Pearson)",
            *(self._line(title.ljust(width), label) for title, label in titles.items()),
        ]
        if self._exact:
            lines.append(f"Every example is decided, so the {share} on them is exact.")
        else:
            lines.append(f"Undecided: {int(self.undecided.sum()):,}. Bounds are rounded outwards.")
        if self.obstacle:
            lines.append(f"Nothing was proved: {self.obstacle}")
        if len(classes) > _SHOWN_CLASSES:
            others = counted(len(classes) - _SHOWN_CLASSES, "class", "classes")
            lines.append(f"For the other {others}, call interval().")
        if self.alpha:
            lines.append(f"Each verdict holds with probability {1 - self.alpha:.10g}.")
        return printable("\n".join(lines))

    @property
    def _exact(self) -> bool:
        return not (self.alpha or self.undecided.any())

    def _rows(self, label: Any) -> Tensor:
        rows = np.ones(len(self), bool) if label is None else self.labels == label
        return torch.as_tensor(rows, device=self.proved.device)

    def _line(self, title: str, label: Any) -> str:
        rows = self._rows(label)
        count = int(rows.sum())
        accuracy = int(self.correct[rows].sum()) / count
        lower = int(self.proved[rows].sum()) / count
        upper = int((~self.refuted)[rows].sum()) / count
        figures = f"{rounded_down(lower):>10}{rounded_up(upper):>12}"
        if self._exact:
            figures = f"{lower:>12.4f}"
        low, high = self.interval(label=label)
        on_new_data = f"{rounded_down(low)} to {rounded_up(high)}"
        return f"{title}{count:>9}{accuracy:>10.4f}{figures}   {on_new_data}"
