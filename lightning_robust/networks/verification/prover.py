"""A network together with the verifier that proves things about it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.calling.checks import check_logits
from lightning_robust.networks.calling.modes import eval_mode
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.graph.precision import ieee
from lightning_robust.networks.verification.subject import Subject
from lightning_robust.networks.verification.task import Findings, Task
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.threat.region import Region


class Prover:
    """Proves margins of `net` in eval mode, as its weights and hooks are at each call.

    A proof concerns the stored weights in exact arithmetic. It is computed in float64, with an
    allowance for that rounding. An unsupported network raises `UnsupportedOperation`.

    Args:
        net: A module or function from inputs to an ordinary classifier's output.
        method: A verifier or its name.
        takes_rows: `net` is called with x and with the task's rows that x stands for.
    """

    def __init__(
        self, net: Callable[..., Any], method: Any = None, takes_rows: bool = False
    ) -> None:
        self.verifier = resolve_verifier(method)
        self._net, self._takes_rows = net if isinstance(net, Logits) else Logits(net), takes_rows

    @property
    def name(self) -> str:
        return self.verifier.name

    def proves(self, region: Region, y: Tensor, **options: Any) -> Tensor:
        """(N,), bool: where the label wins on the whole region. `options` are those of `Task`."""
        return self.solve(Task.over(region, y, **options)).proved.to(y.device)

    def margins(self, region: Region, y: Tensor, **options: Any) -> Tensor:
        """(N, C), float64: lower bounds on logit y minus each logit, infinite at y."""
        return self.solve(Task.over(region, y, tight=True, **options)).margins.to(y.device)

    def solve(self, task: Task) -> Findings:
        count, y = len(task.y), task.y.cpu()
        settled = torch.ones(count, dtype=torch.bool).index_fill_(0, task.chosen, False)
        if task.settled is not None:
            settled |= task.settled.cpu()
        if len(task.chosen) == 0:
            return Findings(torch.zeros(count, 1, dtype=torch.float64), settled)
        with self._subject(task) as (subject, classes):
            unknown = torch.full((count, classes), -math.inf, dtype=torch.float64)
            findings = Findings(unknown.scatter_(1, y[:, None], math.inf), settled)
            self.verifier.tighten(subject, findings)
        return findings

    def quick(self) -> "Prover":
        """The same network under the default verifier, which does not search."""
        return Prover(self._net, None, self._takes_rows)

    def check(self, task: Task) -> None:
        """Refuse an unsupported network, at the price of one example."""
        if len(task.y):
            with self._subject(task) as (subject, _):
                subject.graph(torch.tensor([0]))

    def exactly_right(self, task: Task, row: int, point: Tensor) -> bool:
        """Whether the label would win at the point in exact arithmetic."""
        rows, points = torch.tensor([row]), point.view(1, *task.x.shape[1:])
        with self._subject(task) as (subject, _):
            return bool(
                (subject.exact_margins(rows, subject.graph(rows, points), points) > 0).all()
            )

    @contextmanager
    def _subject(self, task: Task) -> Iterator[tuple[Subject, int]]:
        def net(x: Tensor, rows: Tensor) -> Tensor:
            return self._net(x, rows) if self._takes_rows else self._net(x)

        with torch.inference_mode(False), torch.no_grad(), eval_mode(self._net), ieee():
            # The first call settles how the output is read, and may look at its values.
            rows = task.y.topk(min(8, len(task.y))).indices.to(task.x.device)
            logits = net(task.x[rows], rows)
            check_logits(logits, task.y.to(rows.device)[rows])
            yield Subject(net, task), logits.shape[1]
