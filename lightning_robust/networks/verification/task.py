"""What a verifier is asked, and what it has found so far."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.threat import require_network_norm
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.region import Region
from lightning_robust.threat.specification import Specification, as_specification


@dataclass(frozen=True)
class Progress:
    """What a method has just found about n rows, on the CPU.

    Attributes:
        rows: (n,), int64.
        least: (n,), float64. The best lower bound so far on each one's least margin.
        proved: (n,), bool.
        method: The verifier's name.
    """

    rows: np.ndarray
    least: np.ndarray
    proved: np.ndarray
    method: str


@dataclass(frozen=True)
class Task:
    """Bound the margins of a specification over the enclosures of some examples.

    Attributes:
        x: The examples, in the network's units and precision.
        specification: What must hold. Class indices are read as `KeepsLabel`.
        enclose: From some rows, and the precision of the network's input, to their enclosures.
        rows: The examples to work on, in this order, if not all.
        settled: (N,), bool: the examples that need no more than intervals, such as refuted ones.
        refutes: Given a row and a flat point near its region, whether that led to a witness.
        listener: It is told of each bound as soon as it is found.
        deadline: When to stop. Without a time the effort is fixed.
        effort: A factor on that fixed effort.
        tight: Go on with the linear pass where intervals have already proved an example.
        progress: Whether long work shows a progress bar.
        positions: (N,). Each example's place in its data set, for messages.
        checked: For each network of a prover, the rows (N,), bool, on which the graph has been
            compared with it. Tasks on the same examples at several radii can share this.
    """

    x: Tensor
    specification: Specification
    enclose: Callable[[Tensor, torch.dtype], Enclosure]
    rows: Tensor | None = None
    settled: Tensor | None = None
    refutes: Callable[[int, Tensor], bool] | None = None
    listener: Callable[[Progress], None] | None = None
    deadline: Deadline = field(default_factory=Deadline)
    effort: float = 1.0
    tight: bool = False
    progress: bool = False
    positions: np.ndarray | None = None
    checked: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "specification", as_specification(self.specification))

    @classmethod
    def over(cls, region: Region, wanted: Specification | Tensor, **options: Any) -> "Task":
        require_network_norm(region.threat)

        def enclose(rows: Tensor, precision: torch.dtype) -> Enclosure:
            return region[rows].enclosure(precision)

        x = region.center.to(region.dtype).view(-1, *region.shape)
        return cls(x, as_specification(wanted), enclose, **options)

    @property
    def chosen(self) -> Tensor:
        return torch.arange(len(self.x)) if self.rows is None else self.rows


class Findings:
    """What is proved about a task so far, on the CPU.

    Attributes:
        margins: (N, G), float64. A sound lower bound for each group of the specification.
        settled: (N,), bool. The examples that need no more work, although they are not proved.
        method: The tightest method that really ran, or "none".
        resolution: It is taken off every bound. See `Graph.resolution`.
    """

    def __init__(self, task: Task, margins: Tensor, method: str) -> None:
        self.margins = margins
        self.settled = torch.ones(len(margins), dtype=torch.bool)
        self.settled[task.chosen] = False
        if task.settled is not None:
            self.settled |= task.settled.cpu()
        self.method = "none"
        self.resolution = 0.0
        self._task = task
        self._running = method
        self._announced = torch.zeros(len(margins), dtype=torch.bool)

    @property
    def proved(self) -> Tensor:
        return self._task.specification.is_safe(self.margins)

    def open_rows(self) -> Tensor:
        """Those that are neither proved nor settled, in the task's order."""
        rows = self._task.chosen
        return rows[~(self.proved | self.settled)[rows]]

    def raise_to(self, rows: Tensor | int, margins: Tensor) -> None:
        """Record bounds (n, G), or (G,) for one row, that the running method has computed."""
        self.margins[rows] = torch.fmax(self.margins[rows], margins.cpu() - self.resolution)
        self._announce(torch.as_tensor(rows).reshape(-1))

    @contextmanager
    def stage(self, method: str) -> Iterator[None]:
        """Credit the block's bounds to this method. If it has work and does none, it fell back."""
        has_work = len(self.open_rows()) > 0
        self._running = method
        yield
        if not has_work:
            self.method = method

    def close(self) -> None:
        """Announce the proofs that a verifier wrote straight into `margins`."""
        rows = self._task.chosen
        rows = rows[(self.proved & ~self._announced)[rows]]
        if len(rows):
            self._announce(rows)

    def _announce(self, rows: Tensor) -> None:
        margins = self.margins[rows]
        proved = self._task.specification.is_safe(margins)
        self.method = self._running
        self._announced[rows] = proved
        if self._task.listener is not None:
            least = margins.amin(1).numpy()
            self._task.listener(Progress(rows.numpy(), least, proved.numpy(), self._running))
