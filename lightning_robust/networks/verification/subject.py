"""The network under proof, recorded afresh for each chunk of a task's examples."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_robust.networks.calling.deployed import deployed
from lightning_robust.networks.calling.sizes import values_per_example
from lightning_robust.networks.graph.evaluation import evaluate
from lightning_robust.networks.graph.graph import Graph, trace, trace_for_proof
from lightning_robust.networks.graph.precision import EPS, proof_like
from lightning_robust.networks.verification.comparison import (
    RowNet,
    Scores,
    check_graph,
    compare,
    require_separate_examples,
)
from lightning_robust.networks.verification.intervals import interval_margins
from lightning_robust.networks.verification.task import Task
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.specification import Specification

_CHUNK_VALUES = 2**20
_CHUNK_EXAMPLES = 1024


@dataclass(frozen=True)
class Chunk:
    """Some rows of a task, with the graph that the real forward ran on just those."""

    rows: Tensor
    graph: Graph
    enclosure: Enclosure
    specification: Specification


class Subject:
    """A network and a task. Each chunk that it hands out was compared with the real network.

    Args:
        net: `net(x, rows)` gives the outputs at points x that stand for these rows of the task.
        index: The network's place among those that work on the task, such as a vote's.

    Attributes:
        like: A tensor of the dtype and device that bounds are computed in.
        errors_seen: By row, a compared point at which the real network broke the specification.
    """

    def __init__(self, net: RowNet, task: Task, index: int = 0) -> None:
        self.net = net
        self.task = task
        self.like = proof_like(task.x)
        self.errors_seen: dict[int, Tensor] = {}
        if index not in task.checked:
            require_separate_examples(net, task.x, torch.arange(len(task.x)))
            task.checked[index] = torch.zeros(len(task.x), dtype=torch.bool)
        self._checked = task.checked[index]

    @cached_property
    def chunk_size(self) -> int:
        values = values_per_example(self.net, self.task.x)
        return max(1, min(_CHUNK_EXAMPLES, _CHUNK_VALUES // values))

    def chunks(self, rows: Tensor) -> Iterator[Chunk]:
        """These rows, a few at a time, for as long as the task has time."""
        for part in rows.split(self.chunk_size) if len(rows) else ():
            if self.task.deadline.expired:
                return
            graph = self.graph(part)
            enclosure = self.task.enclose(part, graph.precision).map(lambda t: t.to(self.like))
            chunk = Chunk(part, graph, enclosure, self.task.specification[part])
            if not self._checked[part].all():
                self._check(chunk)
            yield chunk

    def graph(self, rows: Tensor) -> Graph:
        x = self.task.x[rows]
        graph = trace_for_proof(lambda points: self.net(points, rows.to(x.device)), x, self.like)
        return graph if self.task.specification.classifies else graph.as_it_is()

    def exact_margins(self, rows: Tensor, graph: Graph) -> Tensor:
        """(n, G): lower bounds on the margins at the rows' inputs, in exact arithmetic."""
        x = self.task.x[rows].flatten(1).to(self.like)
        return interval_margins(graph, Enclosure(x, x), self.task.specification[rows], EPS)

    def scores(self, rows: Tensor, points: Tensor) -> Iterator[Scores]:
        """The real network beside the graph of these rows, at flat points around them."""
        x = self.task.x
        for part, at, graph in self._recorded(rows, points):
            inputs = at.to(x.dtype, copy=True).to(x.device).view(-1, *x.shape[1:])
            with deployed():
                real = self.net(inputs, part.to(x.device))
            yield compare(graph, at, real)

    def graph_holds(self, rows: Tensor, points: Tensor) -> Tensor:
        """(n,), bool: where the graph, in float64, meets the specification at these points."""
        safe = []
        for part, at, graph in self._recorded(rows, points):
            specification = self.task.specification[part]
            safe.append(specification.is_safe(specification.margins(evaluate(graph, at))).cpu())
        return torch.cat(safe)

    def _recorded(self, rows: Tensor, points: Tensor) -> Iterator[tuple[Tensor, Tensor, Graph]]:
        """The graphs are recorded at the examples, as the proofs' are, and not at the points."""
        x = self.task.x
        for part, at in zip(
            rows.split(self.chunk_size), points.split(self.chunk_size), strict=True
        ):
            owners = part.to(x.device)
            graph = trace(lambda t, owners=owners: self.net(t, owners), x[part], self.like)  # type: ignore[misc]
            yield part, at.flatten(1).to(self.like), graph

    def _check(self, chunk: Chunk) -> None:
        """A refuted example has its witness compared, so its region needs no further points."""
        settled = self.task.settled
        all_refuted = settled is not None and bool(settled[chunk.rows].all())
        self.errors_seen |= check_graph(
            self.net,
            chunk.rows,
            chunk.graph,
            chunk.specification,
            None if all_refuted else chunk.enclosure,
            self.task.positions,
        )
        self._checked[chunk.rows] = True


def close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    """Whether two rows of logits agree. Their median sets the scale, as a masked one is huge."""
    one = one.cpu().double()
    other = other.cpu().double()
    scale = one[one.isfinite()].abs().median().nan_to_num(0).item()
    return torch.allclose(one, other, tolerance, tolerance * (scale + 0.01), equal_nan=True)
