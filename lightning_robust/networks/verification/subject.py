"""The network under proof, recorded afresh for each chunk of a task's examples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_robust.networks.calling.sizes import values_per_example
from lightning_robust.networks.graph.graph import Graph, trace_for_proof
from lightning_robust.networks.graph.precision import EPS, proof_like
from lightning_robust.networks.graph.tracing import refusal
from lightning_robust.networks.verification.intervals import interval_margins
from lightning_robust.networks.verification.task import Task
from lightning_robust.threat.enclosure import Enclosure

_CHUNK_VALUES = 2**20
_CHUNK_EXAMPLES = 1024


@dataclass(frozen=True)
class Chunk:
    """Some rows of a task, with the graph that the real forward ran on just those."""

    rows: Tensor
    graph: Graph
    enclosure: Enclosure
    y: Tensor


@dataclass
class Subject:
    """`net(x, rows)` gives the logits of points x that stand for these rows of the task."""

    net: Callable[[Tensor, Tensor], Tensor]
    task: Task

    @cached_property
    def like(self) -> Tensor:
        """A tensor of the dtype and device that bounds are computed in."""
        return proof_like(self.task.x)

    @cached_property
    def chunk_size(self) -> int:
        values = values_per_example(self.net, self.task.x)
        return max(1, min(_CHUNK_EXAMPLES, _CHUNK_VALUES // values))

    def chunks(self, rows: Tensor) -> Iterator[Chunk]:
        """These rows, a few at a time, for as long as the task has time."""
        for part in rows.split(self.chunk_size) if len(rows) else ():
            if self.task.expired:
                return
            graph = self.graph(part)
            if len(part) > 1:
                self.require_alone_like(part, graph, 0, self.graph(part[:1]))
            enclosure = self.task.enclose(part, graph.precision).map(lambda t: t.to(self.like))
            yield Chunk(part, graph, enclosure, self.task.y[part].to(self.like.device))

    def graph(self, rows: Tensor, points: Tensor | None = None) -> Graph:
        x = self.task.x[rows] if points is None else points
        return trace_for_proof(lambda t: self.net(t, rows.to(x.device)), x, self.like)

    def exact_margins(self, rows: Tensor, graph: Graph, points: Tensor | None = None) -> Tensor:
        """The margins at the rows' inputs or at `points`, as exact arithmetic would give them."""
        x = (self.task.x[rows] if points is None else points).flatten(1).to(self.like)
        return interval_margins(graph, Enclosure(x, x), self.task.y[rows].to(x.device), EPS)

    def require_alone_like(self, rows: Tensor, graph: Graph, index: int, alone: Graph) -> None:
        """Refuse a network that treats one of the rows otherwise when it comes alone."""
        if close(graph.logits[index], alone.logits[0], 1e-4):
            return
        # A batch is summed in another order, which only exact arithmetic can tell from a fault.
        together = self.exact_margins(rows, graph)[index]
        if not close(together, self.exact_margins(rows[index : index + 1], alone)[0], 1e-4):
            reason = "its output for one example depends on the rest of the batch"
            raise refusal("forward", "the network", reason)


def close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    """Whether two rows of logits agree. Their median sets the scale, as a masked one is huge."""
    one, other = one.cpu().double(), other.cpu().double()
    scale = one[one.isfinite()].abs().median().nan_to_num(0).item()
    return torch.allclose(one, other, tolerance, tolerance * (scale + 0.01), equal_nan=True)
