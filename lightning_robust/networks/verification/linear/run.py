"""The linear pass over a task's examples."""

import warnings
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import FallbackWarning
from lightning_robust.core.progress import progress_bar
from lightning_robust.core.threads import in_parallel
from lightning_robust.networks.verification.linear.bounds import Bounds
from lightning_robust.networks.verification.linear.examples import Batch, Examples
from lightning_robust.networks.verification.memory import in_parts, workers_for
from lightning_robust.networks.verification.subject import Subject
from lightning_robust.networks.verification.task import Findings

# From this many multiplications in a forward pass, a first round leaves all hidden layers to
# intervals (CROWN-IBP, Zhang et al., 2020). It costs next to nothing beside the full one.
_LARGE = 10**7


class _Bounded(NamedTuple):
    margins: Tensor
    complete: bool


def run_linear(subject: Subject, findings: Findings) -> None:
    task = subject.task
    rows = (~findings.settled).nonzero()[:, 0] if task.tight else findings.open_rows()
    deadline = task.deadline.share()
    known = None if task.tight else findings.margins.clone()

    def bound(batch: Batch) -> _Bounded:
        def on_part(part: slice) -> _Bounded:
            some = batch[part]
            return _bound(some, None if known is None else known[some.rows], deadline)

        parts = [found for _, found in in_parts(on_part, len(batch.rows), len(batch.rows))]
        margins = torch.cat([found.margins for found in parts])
        return _Bounded(margins, all(found.complete for found in parts))

    batches = Examples(subject).of(rows)
    first = next(batches, None)
    if first is None:
        return
    workers = workers_for(subject.like, first.bytes_each * len(first.rows))
    workers = min(workers, -(-len(rows) // len(first.rows)))
    complete = True
    with progress_bar("Linear bounds", len(rows), task.progress) as advance:
        for batch, found in in_parallel(bound, chain([first], batches), deadline, workers):
            findings.raise_to(batch.rows, found.margins)
            complete &= found.complete
            advance(len(batch.rows))
    if not complete:
        warnings.warn(
            "The network is too large for the whole linear pass, so some of its hidden neurons "
            "fall back to intervals.",
            FallbackWarning,
            stacklevel=2,
        )


def _bound(batch: Batch, known: Tensor | None, deadline: Deadline) -> _Bounded:
    """Bound the groups whose `known` margin is not yet positive, or without it all of them."""
    rows = batch.output_rows()
    wanted = None if known is None else (known <= 0).to(rows.groups.device)[:, rows.groups]

    def margins_by(bounds: Bounds) -> Tensor:
        return rows.best_of_groups(bounds.row_bounds(rows.weights, rows.offsets, wanted)).cpu()

    if known is not None and batch.program.products >= _LARGE:
        quick = margins_by(Bounds(batch.program, batch.enclosure, deadline, allowance=0))
        if (quick.maximum(known) > 0).all():
            return _Bounded(quick, True)
    bounds = Bounds(batch.program, batch.enclosure, deadline)
    return _Bounded(margins_by(bounds), bounds.complete)
