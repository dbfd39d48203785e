"""A network together with the verifier that proves things about it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.errors import ContradictionError
from lightning_robust.networks.calling.checks import check_clean_outputs
from lightning_robust.networks.calling.modes import eval_mode
from lightning_robust.networks.calling.outputs import Logits, Use
from lightning_robust.networks.graph.precision import ieee
from lightning_robust.networks.verification.comparison import EXPLANATION, stacked
from lightning_robust.networks.verification.subject import Subject
from lightning_robust.networks.verification.task import Findings, Task
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.threat.region import Region
from lightning_robust.threat.specification import KeepsLabel, Specification

_TRIAL_ROWS = 8


class Prover:
    """Proves margins of `net` in eval mode, as its weights and hooks are at each call.

    A proof concerns the stored weights in exact arithmetic. It is computed in float64, with an
    allowance for that rounding. An unsupported network raises `UnsupportedOperation`, and one
    whose recorded graph scores otherwise than it does raises `CopyMismatchError`.

    Args:
        net: A module or function from inputs to an ordinary classifier's output.
        method: A verifier or its name.
        takes_rows: `net` is called with x and with the task's rows that x stands for.
        index: The network's place, where several work on one task.
    """

    def __init__(
        self, net: Callable[..., Any], method: Any = None, takes_rows: bool = False, index: int = 0
    ) -> None:
        self.verifier = resolve_verifier(method)
        self._net = net if isinstance(net, Logits) else Logits(net)
        self._takes_rows = takes_rows
        self._index = index

    @property
    def name(self) -> str:
        return self.verifier.name

    def proves(self, region: Region, wanted: Specification | Tensor, **options: Any) -> Tensor:
        """(N,), bool: where it holds on the whole region. `options` are those of `Task`."""
        return self.solve(Task.over(region, wanted, **options)).proved.to(region.center.device)

    def margins(self, region: Region, wanted: Specification | Tensor, **options: Any) -> Tensor:
        """(N, G), float64: lower bounds on the margins."""
        task = Task.over(region, wanted, tight=True, **options)
        return self.solve(task).margins.to(region.center.device)

    def solve(self, task: Task) -> Findings:
        count = len(task.x)
        if len(task.chosen) == 0:
            return Findings(task, torch.full((count, 1), -math.inf).double(), self.name)
        with self._subject(task) as (subject, outputs):
            specification = task.specification
            unknown = torch.full((count, specification.row_count(outputs)), -math.inf).double()
            findings = Findings(task, specification.margins_from(unknown, outputs), self.name)
            self.verifier.tighten(subject, findings)
            findings.close()
            _confront(subject, findings)
        return findings

    def quick(self) -> "Prover":
        """The same network under the default verifier, which does not search."""
        return Prover(self._net, None, self._takes_rows, self._index)

    def check(self, task: Task) -> None:
        """Refuse an unsupported network, at the price of a few examples."""
        if len(task.x):
            with self._subject(task):
                pass

    def compare(self, task: Task, rows: Tensor, points: Tensor) -> tuple[np.ndarray, ...]:
        """As `Copy.compare`, at flat points around these rows."""
        with self._subject(task) as (subject, _):
            return stacked(list(subject.scores(rows, points)))

    def graph_holds(self, task: Task, rows: Tensor, points: Tensor) -> Tensor:
        """As `Copy.holds`."""
        with self._subject(task) as (subject, _):
            return subject.graph_holds(rows, points)

    @contextmanager
    def _subject(self, task: Task) -> Iterator[tuple[Subject, int]]:
        """The subject, and its number of outputs."""
        read = self._net.used_for(Use.PROOFS if task.specification.classifies else Use.VALUES)

        def net(x: Tensor, rows: Tensor) -> Tensor:
            return read(x, rows) if self._takes_rows else read(x)

        with torch.inference_mode(False), torch.no_grad(), eval_mode(read), ieee():
            # The first call settles how the output is read, and may look at its values.
            rows = _trial_rows(task.specification).to(task.x.device)
            outputs = net(task.x[rows], rows)
            check_clean_outputs(outputs, task.specification[rows])
            yield Subject(net, task, self._index), outputs.shape[1]


@dataclass(frozen=True)
class RecordedCopy:
    """The graphs that a task's proofs are about, as the `Copy` that `Evidence` takes."""

    prover: Prover
    task: Task

    def compare(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.prover.compare(self.task, torch.tensor(rows), torch.tensor(points))

    def holds(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        return self.prover.graph_holds(self.task, torch.tensor(rows), torch.tensor(points)).numpy()

    def explain(self, row: int, point: np.ndarray) -> str:
        return EXPLANATION


def _trial_rows(specification: Specification) -> Tensor:
    """At least two, which some layers need. The highest labels show if there are too few logits."""
    count = min(_TRIAL_ROWS, len(specification))
    rows = torch.arange(count)
    if isinstance(specification, KeepsLabel):
        rows = specification.classes_on("cpu").topk(count).indices
    return rows.repeat(2) if count == 1 else rows


def _confront(subject: Subject, findings: Findings) -> None:
    """Where the comparison met an error in a proved region, only rounding may have caused it."""
    proved = findings.proved
    clashes = [row for row in subject.errors_seen if proved[row]]
    if not clashes:
        return
    rows = torch.tensor(clashes)
    points = torch.stack([subject.errors_seen[row] for row in clashes])
    unexplained = rows[~subject.graph_holds(rows, points)]
    task = subject.task
    if len(unexplained):
        row = int(unexplained[0])
        raise ContradictionError(
            f"example {row if task.positions is None else task.positions[row]} is proved "
            f"({findings.method}), but the network gets a point of its region wrong"
        )
    if task.refutes is not None:
        for row, point in zip(clashes, points, strict=True):
            task.refutes(row, point)
