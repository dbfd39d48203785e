"""Branching over a task's open examples, with the likeliest proofs first."""

import heapq
import warnings
from collections.abc import Iterator
from itertools import chain

import torch
from tqdm.auto import tqdm

from lightning_robust.core.errors import FallbackWarning
from lightning_robust.core.jit import interruptible
from lightning_robust.core.threads import in_parallel
from lightning_robust.networks.verification.branch.budget import Budget
from lightning_robust.networks.verification.branch.case import Case
from lightning_robust.networks.verification.branch.folding import MAX_TERMS
from lightning_robust.networks.verification.linear.affine import TooLarge
from lightning_robust.networks.verification.linear.examples import Example, Examples
from lightning_robust.networks.verification.subject import Subject
from lightning_robust.networks.verification.task import Findings

# Without a deadline, an example is left once its proof is expected to need more work than this.
_FIXED_WORK = 20.0


def run_branch(subject: Subject, findings: Findings) -> None:
    rows = findings.open_rows().tolist()
    options = {"unit": "example", "delay": 2, "leave": False, "disable": not subject.task.progress}
    with interruptible(), tqdm(desc="Branching", total=len(rows), miniters=0, **options) as bar:
        schedule = _Schedule(subject, findings, rows)
        for _ in schedule.attempts():
            still_open = len(findings.open_rows())
            bar.set_postfix(open=still_open, refresh=False)
            bar.update(len(rows) - still_open - bar.n)
    if schedule.too_large:
        message = f"The network is too large for branching: {schedule.too_large}."
        warnings.warn(f"{message} Its proofs fall back to linear.", FallbackWarning, stacklevel=2)


class _Schedule:
    """Workers see only layers. The user's network is called from this thread alone."""

    def __init__(self, subject: Subject, findings: Findings, rows: list[int]) -> None:
        self._subject, self._task, self._findings = subject, subject.task, findings
        self._deadline = subject.task.deadline.share()
        self._examples = Examples(subject)
        self._cases = {row: Case(findings.margins[row].clone()) for row in rows}
        self._queue = sorted((0.0, -findings.margins[row].min().item(), row) for row in rows)
        self._limit = 1e30 if self._task.deadline.timed else _FIXED_WORK * self._task.effort
        self.too_large: TooLarge | None = None

    def attempts(self) -> Iterator[None]:
        while (first := next(waiting := self._waiting(), None)) is not None:
            terms = min(MAX_TERMS, len(first.net.rows.weights))
            workers = 2**30 // (2**27 + first.net.scratch_bytes + 100 * terms)
            most = min(workers, len(self._queue) + 1)
            for example, _ in in_parallel(
                self._attempt, chain([first], waiting), self._deadline, most
            ):
                self._review(example.row)
                yield

    def _waiting(self) -> Iterator[Example]:
        while self._queue and not self._deadline.expired:
            yield from self._examples.of(torch.tensor([heapq.heappop(self._queue)[-1]]))

    def _attempt(self, example: Example) -> None:
        case, budget = self._cases[example.row], Budget(self._deadline)
        try:
            if not budget.interrupted:
                case.attempt(example, self._subject.like, budget)
        except TooLarge as error:
            case.hopeless, self.too_large = True, error

    def _review(self, row: int) -> None:
        case, refutes = self._cases[row], self._task.refutes
        self._findings.raise_to(row, case.margins)
        if case.suspect is not None and refutes is not None and refutes(row, case.suspect):
            self._findings.settled[row] = True
        elif (case.margins <= 0).any() and not case.hopeless and case.forecast <= self._limit:
            heapq.heappush(self._queue, (case.forecast, 0.0, row))
            return
        del self._cases[row]
