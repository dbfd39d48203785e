"""One time budget for many batches, spent so that no search starves a later batch."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.joining import overwritten
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Search


def paced(
    ask: Callable[[Tensor, Search], Verdicts],
    count: int,
    search: Search,
    deadline: Deadline,
    share: float,
) -> Verdicts:
    """One batch's verdicts. A search, which could use any time, gets its share of what is left.

    A network's attack and its bounds end by themselves, so they come first and may take more.

    Args:
        ask: Gives the verdicts on some of the batch's `count` rows.
        search: Its `method` is None for a model that takes no verifier.
    """
    rows = torch.arange(count)
    own = deadline.share(share)
    if not deadline.timed or search.method is None:
        return ask(rows, replace(search, deadline=own))
    verifier = resolve_verifier(search.method)
    if not (search.prove and verifier.searches):
        return ask(rows, replace(search, deadline=deadline.share()))
    quick = ask(rows, replace(search, method=resolve_verifier(None), deadline=deadline.share()))
    rows = quick.undecided.nonzero()[:, 0]
    if own.expired or len(rows) == 0:
        return quick
    return overwritten(quick, rows, ask(rows, replace(search, deadline=own)))
