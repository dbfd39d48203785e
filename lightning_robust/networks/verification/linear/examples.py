"""A task's examples, in batches that share a program, which is checked against the real forward."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from lightning_robust.core.errors import FallbackWarning
from lightning_robust.networks.graph.graph import Graph
from lightning_robust.networks.graph.rules import SIZED
from lightning_robust.networks.verification.linear.lowering import lowered
from lightning_robust.networks.verification.linear.program import Program, TooLarge
from lightning_robust.networks.verification.memory import usable_bytes, values_at_once
from lightning_robust.networks.verification.subject import Chunk, Subject
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.specification import Rows, Specification

MAX_DEPTH = 1_000  # Each layer is carried back through all the others, so time grows as its square.
_TOLERANCE = 1e-4
_BYTES_A_VALUE = 200  # What `Bounds` holds for each value of a program,
_BYTES_A_WEIGHT = 32  # and for each weight of the specification's rows.


@dataclass(frozen=True)
class Batch:
    """Some rows of a task, whose forward is this program."""

    rows: Tensor
    program: Program
    enclosure: Enclosure
    specification: Specification

    def __getitem__(self, part: slice | Tensor) -> "Batch":
        enclosure = self.enclosure.map(itemgetter(part))
        return Batch(self.rows[part], self.program, enclosure, self.specification[part])

    @property
    def weights_each(self) -> int:
        outputs = self.program.output.step.size
        return self.specification.row_count(outputs) * outputs

    @property
    def bytes_each(self) -> int:
        """About what the bounds on one example take."""
        return _BYTES_A_VALUE * self.program.size + _BYTES_A_WEIGHT * self.weights_each

    def output_rows(self) -> Rows:
        """The specification's, on the enclosure's device."""
        rows = self.specification.rows(self.program.output.step.size)
        parts = (rows.weights, rows.offsets, rows.groups)
        return Rows(*(part.to(self.enclosure.low.device) for part in parts))


class Examples:
    """Hands out batches. For a network that can have no program, it warns and hands out none."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._usable = True
        self._latest: tuple[Graph, Program] | None = None

    def of(self, rows: Tensor) -> Iterator[Batch]:
        try:
            for chunk in self._subject.chunks(rows) if self._usable else ():
                yield from self._in_chunk(chunk)
        except TooLarge as error:
            self._fall_back(f"The network is too large for the linear pass: {error}.")
        except _OtherAlone as error:
            self._fall_back(f"The network {error} on a batch of one.")

    def _in_chunk(self, chunk: Chunk) -> Iterator[Batch]:
        specification = self._subject.task.specification[chunk.rows]
        start, count = 0, len(chunk.rows)
        while start < count and not self._subject.task.deadline.expired:
            program, shared = self._program(chunk, start)
            stop = count if shared else start + 1
            whole = Batch(chunk.rows, program, chunk.enclosure, specification)
            _require_within_limits(whole, self._subject.like)
            self._check(chunk, whole[start:stop], slice(start, stop))
            size = _batch_size(whole, self._subject.like)
            for first in range(start, stop, size):
                yield whole[first : min(first + size, stop)]
            start = stop

    def _program(self, chunk: Chunk, index: int) -> tuple[Program, bool]:
        """That of one example, and whether it is the others' too. Constants may belong to a row."""
        tape = chunk.graph.tape
        if self._latest is not None and self._latest[0].tape.same_as(tape, SIZED):
            return self._latest[1], True
        alone = self._subject.graph(chunk.rows[index : index + 1])
        if not alone.tape.same_functions(tape, SIZED):
            raise _OtherAlone("runs other operations")
        self._latest = alone, lowered(alone, self._subject.like)
        return self._latest[1], alone.tape.same_as(tape, SIZED)

    def _check(self, chunk: Chunk, batch: Batch, part: slice) -> None:
        subject = self._subject
        x = subject.task.x[batch.rows].flatten(1).to(subject.like)
        ours = batch.specification.margins(batch.program.outputs_at(x))
        agrees = _agree(batch.specification.margins(chunk.graph.logits[part]), ours)
        # The real forward rounds, which only exact arithmetic can tell from a fault.
        if not agrees.all():
            agrees |= _agree(subject.exact_margins(chunk.rows, chunk.graph)[part], ours)
        if not agrees.all():
            raise _OtherAlone("gives other logits")

    def _fall_back(self, reason: str) -> None:
        self._usable = False
        warnings.warn(f"{reason} Its proofs fall back to intervals.", FallbackWarning, stacklevel=2)


class _OtherAlone(Exception):
    """The network treats a batch of one otherwise than the batch that it came in."""


def _require_within_limits(batch: Batch, like: Tensor) -> None:
    if batch.program.depth > MAX_DEPTH:
        raise TooLarge(f"unrolled, it is more than {MAX_DEPTH:,} nonlinear layers deep")
    # A system that runs out of memory may end the process, and not raise.
    if batch.bytes_each > usable_bytes(like):
        raise TooLarge(
            f"one example needs about {batch.bytes_each / 1e9:.2g} GB, over half of the memory"
        )


def _batch_size(batch: Batch, like: Tensor) -> int:
    widest = max(step.size for step in batch.program.steps)
    return max(1, values_at_once(like) // max(widest, batch.program.size // 16, batch.weights_each))


def _agree(one: Tensor, other: Tensor) -> Tensor:
    """(n,), from margins (n, G). Their median sets the scale, as a masked logit is huge."""
    one, other = one.cpu().double(), other.cpu().double()
    scale = one.abs().nan_to_num(torch.nan, torch.nan).nanmedian(1, True).values.nan_to_num(0)
    near = (one - other).abs() <= _TOLERANCE * (other.abs() + scale + 0.01)
    return (near | (one == other) | (one.isnan() & other.isnan())).all(1)
