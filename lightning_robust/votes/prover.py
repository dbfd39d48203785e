"""Proofs for a vote, from proofs for its voters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.calling.margins import Voters, voter_loss
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.networks.verification.task import Findings, Task
from lightning_robust.networks.verification.verifiers import Intervals, Verifier
from lightning_robust.threat.enclosure import Enclosure

# Far above the rounding of a float64 mean, and far below the share of one ballot.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Panel:
    """`nets()` yields the `size` voters, as functions to logits. `takes_rows` is as in `Prover`."""

    nets: Callable[[], Iterator[Callable[..., Tensor]]]
    size: int
    voters: Voters
    takes_rows: bool = False


class VoteProver(Prover):
    """Proves that the label holds more than half of the vote on a whole region.

    Its one margin is a lower bound on that share, minus one half.
    """

    def __init__(self, panel: Panel, method: Any = None) -> None:
        super().__init__(Logits(next(panel.nets()), "logits"), method, panel.takes_rows)
        self._panel = panel

    def solve(self, task: Task) -> Findings:
        settled = torch.ones(len(task.y), dtype=torch.bool).index_fill_(0, task.chosen, False)
        if task.settled is not None:
            settled |= task.settled.cpu()
        findings = Findings(self._lead(task, Intervals()), settled)
        if not isinstance(self.verifier, Intervals):
            # A soft voter counts by the size of its margins, and not only by their sign.
            rest = replace(task, rows=findings.open_rows(), tight=self._panel.voters == "soft")
            findings.margins = findings.margins.maximum(self._lead(rest, self.verifier))
        return findings

    def quick(self) -> Prover:
        return VoteProver(self._panel)

    def exactly_right(self, task: Task, row: int, point: Tensor) -> bool:
        flat = point.reshape(1, -1).double()
        at_point = Task(task.x, task.y, lambda *_: Enclosure(flat, flat), torch.tensor([row]))
        return bool(self._lead(at_point, Intervals())[row] > 0)

    def _lead(self, task: Task, verifier: Verifier) -> Tensor:
        """(N, 1). An example is put to one voter after another, until the rest cannot matter."""
        size, rows = self._panel.size, task.chosen
        total = torch.zeros(len(task.y), dtype=torch.float64)
        for done, net in enumerate(self._panel.nets()):
            best = total[rows] + size - done
            rows = rows[(total[rows] / size - 0.5 <= _ROUNDING) & (best > size / 2)]
            if len(rows) == 0:
                break
            part = replace(task, rows=rows, progress=False)
            if verifier.searches:  # Or the first voter would take all the time.
                needed = max(1, size // 2 + 1 - done)
                part = replace(part, deadline=task.deadline.share(1 / needed))
            prover = Prover(Logits(net, "logits"), verifier, self._panel.takes_rows)
            total[rows] += 1 - voter_loss(prover.solve(part).margins[rows], self._panel.voters)
        return (total / size - 0.5 - _ROUNDING)[:, None]
