"""Proofs for a vote, from proofs for its voters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.errors import NoProofError
from lightning_robust.networks.calling.margins import Voters, voter_loss
from lightning_robust.networks.calling.outputs import Logits
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.networks.verification.task import Findings, Task
from lightning_robust.networks.verification.verifiers import Intervals, Verifier
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.specification import KeepsLabel, NeverClass

# Far above the rounding of a float64 mean, and far below the share of one ballot.
_ROUNDING = 1e-9
_POLLED_AT_ONCE = 256


@dataclass(frozen=True)
class Panel:
    """`nets()` yields the `size` voters, as functions to logits. `takes_rows` is as in `Prover`."""

    nets: Callable[[], Iterator[Callable[..., Tensor]]]
    size: int
    voters: Voters
    takes_rows: bool = False


class VoteProver(Prover):
    """Proves that the label holds more than half of the vote on a whole region.

    Its one margin is a lower bound on that share, minus one half. `NeverClass` is proved by
    showing the same of the likeliest other class.
    """

    def __init__(self, panel: Panel, method: Any = None) -> None:
        super().__init__(Logits(next(panel.nets()), "logits"), method, panel.takes_rows)
        self._panel = panel

    def solve(self, task: Task) -> Findings:
        task = self._as_labels(task)
        unknown = torch.full((len(task.x), 1), -0.5 - _ROUNDING, dtype=torch.float64)
        findings = Findings(task, unknown, self.name)
        with findings.stage(Intervals.name):
            self._poll(task, Intervals(), findings)
        if not isinstance(self.verifier, Intervals):
            # A soft voter counts by the size of its margins, and not only by their sign.
            rest = replace(task, rows=findings.open_rows(), tight=self._panel.voters == "soft")
            with findings.stage(self.name):
                self._poll(rest, self.verifier, findings)
        return findings

    def quick(self) -> Prover:
        return VoteProver(self._panel)

    def check(self, task: Task) -> None:
        _require_classes(task)
        super().check(task)

    def compare(self, task: Task, rows: Tensor, points: Tensor) -> tuple[np.ndarray, ...]:
        """The scores of all voters, side by side."""
        parts = [voter.compare(task, rows, points) for voter in self._voters(Intervals())]
        return tuple(np.concatenate(scores, axis=1) for scores in zip(*parts, strict=True))

    def graph_holds(self, task: Task, rows: Tensor, points: Tensor) -> Tensor:
        flat = torch.zeros(len(task.x), points[0].numel(), dtype=torch.float64)
        flat[rows] = points.flatten(1).cpu().double()

        def enclose(part: Tensor, precision: torch.dtype) -> Enclosure:
            return Enclosure(flat[part], flat[part])

        at_points = Task(task.x, task.specification, enclose, rows, checked=task.checked)
        return VoteProver(self._panel, Intervals()).solve(at_points).proved[rows]

    def _as_labels(self, task: Task) -> Task:
        _require_classes(task)
        if isinstance(task.specification, KeepsLabel):
            return task
        assert isinstance(task.specification, NeverClass)
        forbidden = task.specification.classes_on("cpu")
        kept = (forbidden == 0).long()  # Any other class is sound.
        for rows in task.chosen.split(_POLLED_AT_ONCE) if len(task.chosen) else ():
            if task.deadline.expired:
                break
            shares = self._shares(task, rows)
            kept[rows] = shares.scatter(1, forbidden[rows, None], -1.0).argmax(1)
        return replace(task, specification=KeepsLabel(kept))

    def _shares(self, task: Task, rows: Tensor) -> Tensor:
        """(n, C), on the CPU: the sum of the voters' softmaxes at these examples."""
        extra = (rows.to(task.x.device),) if self._panel.takes_rows else ()
        shares = []
        with torch.inference_mode(False), torch.no_grad():
            for net in self._panel.nets():
                logits = Logits(net, "logits")(task.x[rows], *extra)
                shares.append(logits.float().softmax(1).nan_to_num(0).cpu())
        return torch.stack(shares).sum(0)

    def _voters(self, verifier: Verifier) -> Iterator[Prover]:
        for index, net in enumerate(self._panel.nets()):
            yield Prover(Logits(net, "logits"), verifier, self._panel.takes_rows, index)

    def _poll(self, task: Task, verifier: Verifier, findings: Findings) -> None:
        """Put each example to one voter after another, until the rest cannot matter."""
        size = self._panel.size
        rows = task.chosen
        total = torch.zeros(len(task.x), dtype=torch.float64)
        for done, voter in enumerate(self._voters(verifier)):
            is_won = total[rows] / size - 0.5 > _ROUNDING
            is_lost = total[rows] + size - done <= size / 2
            rows = rows[~(is_won | is_lost)]
            if len(rows) == 0 or task.deadline.expired:
                return
            part = replace(task, rows=rows, progress=False, listener=None)
            if verifier.searches:  # Or the first voter would take all the time.
                needed = max(1, size // 2 + 1 - done)
                part = replace(part, deadline=task.deadline.share(1 / needed))
            found = voter.solve(part)
            total[rows] += 1 - voter_loss(found.margins[rows], self._panel.voters)
            if found.method != "none":
                with findings.stage(found.method):
                    findings.raise_to(rows, (total[rows] / size - 0.5 - _ROUNDING)[:, None])


def _require_classes(task: Task) -> None:
    if not isinstance(task.specification, KeepsLabel | NeverClass):
        raise NoProofError("a vote can only be proved to keep its label, or to avoid a class.")
