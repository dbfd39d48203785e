"""The verifiers, from the quickest to the tightest, and their names."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from lightning_robust.networks.graph.precision import EPS
from lightning_robust.networks.verification.intervals import interval_margins
from lightning_robust.networks.verification.subject import Subject
from lightning_robust.networks.verification.task import Findings


class Verifier(ABC):
    """A way to bound a network's margins from below.

    Attributes:
        name: What `method=` calls it, and results too.
        differentiable: Whether training can follow the gradient of its bounds.
        searches: Whether it takes long over an example that it cannot prove.
    """

    name: str
    differentiable: bool = False
    searches: bool = False

    @abstractmethod
    def tighten(self, subject: Subject, findings: Findings) -> None:
        """Raise the findings' margins, to bounds that hold in exact arithmetic."""


class Intervals(Verifier):
    """Interval bound propagation. It costs a few forward passes."""

    name = "intervals"
    differentiable = True

    def tighten(self, subject: Subject, findings: Findings) -> None:
        # The open examples come first, since the time may run out.
        rows = subject.task.chosen
        rows = rows[findings.settled[rows].to(torch.uint8).argsort(stable=True)]
        with findings.stage(self.name):
            for chunk in subject.chunks(rows):
                findings.resolution = max(findings.resolution, float(chunk.graph.resolution))
                margins = interval_margins(chunk.graph, chunk.enclosure, chunk.specification, EPS)
                findings.raise_to(chunk.rows, margins)


class Linear(Verifier):
    """Intervals, then CROWN on what they leave open."""

    name = "linear"

    def tighten(self, subject: Subject, findings: Findings) -> None:
        from lightning_robust.networks.verification.linear.run import run_linear

        Intervals().tighten(subject, findings)
        with findings.stage(self.name):
            run_linear(subject, findings)


class Branch(Verifier):
    """Intervals and CROWN, then optimised slopes and branch and bound on what they leave open."""

    name = "branch"
    searches = True

    def tighten(self, subject: Subject, findings: Findings) -> None:
        from lightning_robust.networks.verification.branch.run import run_branch

        Linear().tighten(subject, findings)
        with findings.stage(self.name):
            run_branch(subject, findings)


VERIFIERS = {verifier.name: verifier for verifier in (Intervals(), Linear(), Branch())}


def resolve_verifier(method: Any) -> Verifier:
    """A verifier from its name or itself. None and True are the default, "linear"."""
    if isinstance(method, Verifier):
        return method
    name = Linear.name if method is None or method is True else method
    if not isinstance(name, str) or name not in VERIFIERS:
        *others, last = map(repr, VERIFIERS)
        raise ValueError(f"the verifier must be {', '.join(others)} or {last}, not {method!r}.")
    return VERIFIERS[name]
