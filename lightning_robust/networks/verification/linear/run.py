"""The linear pass over a task's examples."""

import warnings
from itertools import chain

from torch import Tensor

from lightning_robust.core.errors import FallbackWarning
from lightning_robust.core.jit import interruptible
from lightning_robust.core.progress import progress_bar
from lightning_robust.core.threads import in_parallel
from lightning_robust.networks.verification.linear.crown import Crown
from lightning_robust.networks.verification.linear.examples import Example, Examples
from lightning_robust.networks.verification.subject import Subject
from lightning_robust.networks.verification.task import Findings


def run_linear(subject: Subject, findings: Findings) -> None:
    task = subject.task
    rows = (~findings.settled).nonzero()[:, 0] if task.tight else findings.open_rows()

    def bound(example: Example) -> tuple[Tensor | None, bool]:
        if task.deadline.expired:
            return None, True
        crown = Crown(example.net, example.enclosure)
        spec = example.rows
        bounds = crown.row_bounds(spec.weights[0], spec.offsets[0])
        return spec.best_of_groups(bounds[None])[0], crown.complete

    complete = True
    with interruptible(), progress_bar("Linear bounds", len(rows), task.progress) as advance:
        examples = Examples(subject).of(rows)
        if (first := next(examples, None)) is None:
            return
        workers = min(8, 2**29 // first.net.scratch_bytes)
        for example, (margins, whole) in in_parallel(
            bound, chain([first], examples), task.deadline.share(), workers
        ):
            if margins is not None:
                findings.raise_to(example.row, margins)
            complete &= whole
            advance(1)
    if not complete:
        warnings.warn(
            "The network is too large for the whole linear pass, so some of its hidden neurons "
            "fall back to intervals.",
            FallbackWarning,
            stacklevel=2,
        )
