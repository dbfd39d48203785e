"""Branching over a task's open examples, with the likeliest proofs first."""

import heapq
import math
import warnings
from collections.abc import Iterator
from itertools import chain

import torch
from tqdm.auto import tqdm

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import FallbackWarning
from lightning_robust.core.threads import in_parallel
from lightning_robust.networks.verification.branch.boxes import MOST_ROWS, InputSplitting
from lightning_robust.networks.verification.branch.neurons import NeuronSplitting
from lightning_robust.networks.verification.branch.problem import Problem
from lightning_robust.networks.verification.linear.examples import Examples
from lightning_robust.networks.verification.linear.program import Program, TooLarge
from lightning_robust.networks.verification.memory import (
    is_out_of_memory,
    usable_bytes,
    workers_for,
)
from lightning_robust.networks.verification.subject import Subject
from lightning_robust.networks.verification.task import Findings

# Without a deadline, an example is left once its proof is expected to need more work than this.
_FIXED_WORK = 20.0
_FIRST_WORK = 0.2
_LONGEST_TURN = 30.0  # Its findings are then saved, and the others' forecasts looked at.
# Forecasts are rough, so they count as at most these multiples of the work so far: to leave an
# example, and to let it wait for others.
_LONGEST_FORECAST, _LONGEST_WAIT = 30, 7
_FALSE_ALARMS = 3
_LEAST_ROOM = 2**-8
_KEPT_BYTES = 2**30  # For the systems and trees of all the examples that wait.
# Up to so many inputs that can move, this share of the work goes to splitting them.
INPUT_SHARES = ((6, 0.9), (10, 0.5), (20, 0.2))


def run_branch(subject: Subject, findings: Findings) -> None:
    rows = findings.open_rows().tolist()
    options = {"unit": "example", "delay": 2, "leave": False, "disable": not subject.task.progress}
    with tqdm(desc="Branching", total=len(rows), miniters=0, **options) as bar:
        schedule = _Schedule(subject, findings, rows)
        for _ in schedule.turns():
            still_open = len(findings.open_rows())
            bar.set_postfix(open=still_open, refresh=False)
            bar.update(len(rows) - still_open - bar.n)
    if schedule.too_large:
        message = f"The network is too large for branching: {schedule.too_large}."
        warnings.warn(f"{message} Its proofs fall back to linear.", FallbackWarning, stacklevel=2)


class Case:
    """An open example, which gets ever longer turns.

    Attributes:
        shares: Its ways to a proof, each with its share of the work, the larger first.
        obstacle: Why one of them had to be left, if the network was too large for it.
    """

    def __init__(self, row: int, problem: Problem) -> None:
        self.row = row
        self.problem = problem
        self.spent = 0.0
        self.false_alarms = 0
        self.obstacle: str | None = None
        moving = int((problem.enclosure.high > problem.enclosure.low).sum())
        share = next((share for most, share in INPUT_SHARES if 0 < moving <= most), 0.0)
        if max(len(problem.offsets), len(problem.margins)) > MOST_ROWS:
            share = 0.0
        ways: list[tuple[InputSplitting | NeuronSplitting, float]] = []
        if share > 0:
            ways.append((InputSplitting(problem), share))
        if share < 1:
            ways.append((NeuronSplitting(problem), 1 - share))
        self.shares = dict(sorted(ways, key=lambda way: -way[1]))

    @property
    def forecast(self) -> float:
        """The work, in all, at which a proof is expected."""
        remaining = min(way.remaining(self.spent) / share for way, share in self.shares.items())
        return self.spent + min(max(remaining, self.spent / 2), _LONGEST_FORECAST * self.spent)

    @property
    def bytes(self) -> int:
        return sum(way.bytes for way in self.shares)

    def take_turn(self, deadline: Deadline) -> None:
        work = min(max(_FIRST_WORK, self.spent), _LONGEST_TURN)
        total = sum(self.shares.values())
        for way, share in list(self.shares.items()):
            if self.problem.is_decided or deadline.expired:
                return
            try:
                self.spent += way.run(work * share / total, deadline)
            except TooLarge as error:
                self.obstacle = str(error)
                way.exhausted = True
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                way.release()  # Its tree may have lost the leaves that it was splitting.
                self.problem.room /= 4
                if self.problem.room < _LEAST_ROOM:
                    self.obstacle = "memory ran out"
                    way.exhausted = True
            if way.exhausted:
                del self.shares[way]


class _Schedule:
    """Workers see only programs. The user's network is called from this thread alone."""

    def __init__(self, subject: Subject, findings: Findings, rows: list[int]) -> None:
        self._subject = subject
        self._task = subject.task
        self._findings = findings
        self._deadline = subject.task.deadline.share()
        self._limit = math.inf if self._deadline.timed else _FIXED_WORK * self._task.effort
        rows = sorted(rows, key=lambda row: -findings.margins[row].min().item())
        self._untried = len(rows)
        self._most_workers = min(torch.get_num_threads(), len(rows))
        self._fresh = self._cases(torch.tensor(rows, dtype=torch.int64))
        self._waiting: list[tuple[float, int, Case]] = []
        self.too_large: str | None = None

    def turns(self) -> Iterator[None]:
        while not self._deadline.expired:
            cases = self._next_cases()
            first = next(cases, None)
            if first is None:
                return
            workers = self._workers(first.problem.program)
            workers = min(workers, 1 + self._untried + len(self._waiting))
            for case, _ in in_parallel(self._turn, chain([first], cases), self._deadline, workers):
                self._review(case)
                yield

    def _workers(self, program: Program) -> int:
        bytes_each = 2**27 + 100 * min(program.products, 10**7)
        return min(self._most_workers, workers_for(self._subject.like, bytes_each))

    def _cases(self, rows: torch.Tensor) -> Iterator[Case]:
        for batch in Examples(self._subject).of(rows):
            memory = usable_bytes(self._subject.like) // self._workers(batch.program)
            for index, row in enumerate(batch.rows.tolist()):
                margins = self._findings.margins[row]
                self._untried -= 1
                example = batch[index : index + 1]
                yield Case(row, Problem(example, margins, self._findings.resolution, memory))

    def _next_cases(self) -> Iterator[Case]:
        """Each example gets a first turn, but one that is nearly proved need not wait for that."""
        while not self._deadline.expired:
            is_near = self._waiting and self._waiting[0][0] <= 3 * self._waiting[0][2].spent
            case = None if is_near else next(self._fresh, None)
            if case is None and not self._waiting:
                return
            yield case or heapq.heappop(self._waiting)[2]

    def _turn(self, case: Case) -> None:
        with torch.no_grad():
            case.take_turn(self._deadline)

    def _review(self, case: Case) -> None:
        problem, refutes = case.problem, self._task.refutes
        self.too_large = self.too_large or case.obstacle
        if case.spent:
            self._findings.raise_to(case.row, problem.findings())
        if problem.suspect is not None:
            if refutes is None:  # No proof exists, and no witness is wanted.
                return
            if refutes(case.row, problem.suspect):
                self._findings.settled[case.row] = True
                return
            problem.acquit()
            case.false_alarms += 1
        if problem.is_proved or not case.shares or case.false_alarms > _FALSE_ALARMS:
            return
        if case.forecast <= self._limit:
            rank = min(case.forecast, (1 + _LONGEST_WAIT) * case.spent)
            heapq.heappush(self._waiting, (rank, case.row, case))
            self._keep_within_memory()

    def _keep_within_memory(self) -> None:
        """The least likely examples lose their trees first."""
        kept = 0
        for _, _, case in sorted(self._waiting):
            kept += case.bytes
            if kept > _KEPT_BYTES:
                kept -= case.bytes
                for way in case.shares:
                    way.release()
