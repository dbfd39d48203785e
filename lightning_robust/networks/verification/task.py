"""What a verifier is asked, and what it has found so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.threat import require_network_norm
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.region import Region
from lightning_robust.threat.specification import KeepsLabel, Specification


@dataclass(frozen=True)
class Task:
    """Bound the margins of the examples (x, y) over their enclosures.

    Attributes:
        x: The examples, in the network's units and precision.
        y: (N,), int64: their labels.
        enclose: From some rows, and the precision of the network's input, to their enclosures.
        rows: The examples to work on, if not all.
        settled: (N,), bool: the examples that need no more than intervals, such as refuted ones.
        refutes: Given a row and a flat point near its region, whether that led to a witness.
        deadline: When to stop. Without a time the effort is fixed.
        effort: A factor on that fixed effort.
        tight: Go on with the linear pass where intervals have already proved an example.
        progress: Whether long work shows a progress bar.
    """

    x: Tensor
    y: Tensor
    enclose: Callable[[Tensor, torch.dtype], Enclosure]
    rows: Tensor | None = None
    settled: Tensor | None = None
    refutes: Callable[[int, Tensor], bool] | None = None
    deadline: Deadline = field(default_factory=Deadline)
    effort: float = 1.0
    tight: bool = False
    progress: bool = False

    @classmethod
    def over(cls, region: Region, y: Tensor, **options: Any) -> "Task":
        require_network_norm(region.threat)
        x = region.center.to(region.dtype).view(-1, *region.shape)
        return cls(x, y.long(), lambda rows, dtype: region[rows].enclosure(dtype), **options)

    @property
    def specification(self) -> Specification:
        return KeepsLabel(self.y)

    @property
    def chosen(self) -> Tensor:
        return torch.arange(len(self.y)) if self.rows is None else self.rows

    @property
    def expired(self) -> bool:
        return self.deadline.expired


@dataclass
class Findings:
    """On the CPU: sound lower bounds (N, C) on the margins, and the examples that are settled."""

    margins: Tensor
    settled: Tensor

    @property
    def proved(self) -> Tensor:
        """A tie is an error, so every margin must be above 0."""
        return (self.margins > 0).all(1)

    def open_rows(self) -> Tensor:
        return (~(self.proved | self.settled)).nonzero()[:, 0]

    def raise_to(self, rows: Tensor | int, margins: Tensor) -> None:
        self.margins[rows] = torch.fmax(self.margins[rows], margins.cpu())
