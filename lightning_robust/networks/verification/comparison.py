"""The recorded graph against the real network, by their scores. No proof goes without it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.seeds import stream
from lightning_robust.networks.calling.deployed import deployed
from lightning_robust.networks.graph.evaluation import disturbed_outputs, evaluate, mixes_examples
from lightning_robust.networks.graph.graph import Graph, Net, trace_for_proof
from lightning_robust.networks.graph.precision import ieee, proof_like
from lightning_robust.networks.graph.tracing import refusal
from lightning_robust.search.copies import check_copy
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.region import Region
from lightning_robust.threat.specification import Specification, as_specification

# Called with points, and with the rows that they lie around.
RowNet = Callable[[Tensor, Tensor], Tensor]

EXPLANATION = (
    "Its forward may depend on the batch's size or order, or use the input in a way that torch "
    "does not show. If it does neither, please report it, with the network."
)
# Scores that agree within these units of the last place need no closer look.
_UNITS_OF_OWN_SIZE = 2
_UNITS_OF_TYPICAL_LEAD = 256
# The allowance is this many times the largest move under noise of the size of the rounding.
_NOISE_FACTOR = 4
_MIXING_ROWS = 3


@dataclass(frozen=True)
class Scores:
    """(n, C), float64: the real network's, the graph's, and the rounding allowed between them."""

    real: Tensor
    copied: Tensor
    allowed: Tensor

    def arrays(self) -> tuple[np.ndarray, ...]:
        both_nan = self.real.isnan() & self.copied.isnan()
        parts = (self.real, self.copied, self.allowed)
        return tuple(part.masked_fill(both_nan, 0).numpy(force=True) for part in parts)

    @property
    def agree(self) -> bool:
        same = (self.real == self.copied) | (self.real.isnan() & self.copied.isnan())
        return bool((same | ((self.real - self.copied).abs() <= self.allowed)).all())


@dataclass(frozen=True)
class _Compared:
    """Scores that are already known, as a `Copy`."""

    scores: list[Scores]
    specification: Specification

    def compare(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, ...]:
        return stacked(self.scores)

    def holds(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        met = [self.specification.is_met(part.copied) for part in self.scores]
        return torch.cat(met).numpy(force=True)

    def explain(self, row: int, point: np.ndarray) -> str:
        return EXPLANATION


def stacked(parts: list[Scores]) -> tuple[np.ndarray, ...]:
    """The scores of several batches, as `Copy.compare` gives them."""
    return tuple(map(np.concatenate, zip(*(part.arrays() for part in parts), strict=True)))


def compare(graph: Graph, points: Tensor, real: Tensor, copied: Tensor | None = None) -> Scores:
    """The graph beside the real scores, at flat float64 points.

    The allowance starts at a few units of the scores' last place. Only where that is too little
    is the network's rounding simulated. `copied` is the graph's quick evaluation, if it is known.
    """
    real = real.to(points.device).double()
    copied = evaluate(graph, points, quick=True) if copied is None else copied
    if real.shape != copied.shape:
        return Scores(real, copied, torch.zeros_like(real))
    least = _least_allowance(real, graph.coarsest)
    scores = Scores(real, copied, least)
    if scores.agree:
        return scores
    copied = evaluate(graph, points)
    moved = torch.zeros_like(copied)
    for outputs in disturbed_outputs(graph, points):
        moved = moved.maximum((outputs - copied).abs().nan_to_num(0, 0))
        scores = Scores(real, copied, least + _NOISE_FACTOR * moved)
        if scores.agree:
            break
    return scores


def check_graph(
    net: RowNet,
    rows: Tensor,
    graph: Graph,
    specification: Specification,
    enclosure: Enclosure | None,
    positions: np.ndarray | None = None,
) -> dict[int, Tensor]:
    """Raise `CopyMismatchError` unless the graph of these rows scores as the real network does.

    They are compared at each example and, given the enclosures, at a random point of each and at
    the corner towards which the graph's least margin falls.

    Returns:
        By row, a flat point among those at which the real network breaks the specification.
    """
    x = graph.tape.start
    clean = x.flatten(1).to(proof_like(x).device).double()
    if enclosure is None:
        batches = [clean]
        at_clean = evaluate(graph, clean, quick=True)
    else:
        at_clean, downhill = _outputs_and_descent(graph, clean, specification)
        batches = [clean, *_probes(enclosure, downhill, x.dtype)]
    points = torch.cat(batches)
    owners = rows.repeat(len(batches))
    real = _in_other_company(net, points.to(x.dtype).to(x.device).view(-1, *x.shape[1:]), owners)
    real_batches = real.split(len(rows))
    scores = [compare(graph, clean, real_batches[0], at_clean)]
    scores += [compare(graph, *pair) for pair in zip(batches[1:], real_batches[1:], strict=True)]
    copy = _Compared(scores, specification)
    check_copy(copy, owners.numpy(), points.numpy(force=True), "network", positions)
    broken = torch.cat([~specification.is_met(part) for part in real_batches]).cpu()
    return dict(zip(owners[broken].tolist(), points[broken], strict=True))


def require_separate_examples(net: RowNet, x: Tensor, rows: Tensor) -> None:
    """Refuse a network in which one example's output can depend on the rest of the batch."""
    rows = rows.repeat(_MIXING_ROWS)[:_MIXING_ROWS].to(x.device)
    graph = trace_for_proof(lambda points: net(points, rows), x[rows], proof_like(x))
    if mixes_examples(graph):
        reason = "its output for one example depends on the rest of the batch"
        raise refusal("forward", "the network", reason)


def checked_graph(
    net: Net, region: Region, wanted: Specification | Tensor
) -> tuple[Graph, Enclosure]:
    """The graph of a net in eval mode, shown to be the net, and the enclosures to bound it over.

    This is for a caller that bounds the graph itself. A `Prover` does the same on its own.
    """

    def on_rows(points: Tensor, rows: Tensor) -> Tensor:
        return net(points)

    with torch.inference_mode(False), torch.no_grad(), ieee():
        x = region.center.to(region.dtype).view(-1, *region.shape)
        like = proof_like(x)
        rows = torch.arange(len(x))
        require_separate_examples(on_rows, x, rows)
        graph = trace_for_proof(net, x, like)
        enclosure = region.enclosure(graph.precision).map(lambda part: part.to(like))
        check_graph(on_rows, rows, graph, as_specification(wanted), enclosure)
    return graph, enclosure


def _least_allowance(real: Tensor, dtype: torch.dtype) -> Tensor:
    """Medians set the scale, since a masked logit is huge."""
    finite = real.nan_to_num(0, 0, 0)
    leads = (finite - finite.median(1, keepdim=True).values).abs()
    leads = leads[leads > 0]
    typical = leads.median() if len(leads) else 0.0
    # In half precision so many units would excuse anything, and its sums use float32 anyway.
    summed = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    own = _UNITS_OF_OWN_SIZE * torch.finfo(dtype).eps * finite.abs()
    return own + _UNITS_OF_TYPICAL_LEAD * summed * typical


def _outputs_and_descent(
    graph: Graph, points: Tensor, specification: Specification
) -> tuple[Tensor, Tensor]:
    """The graph's outputs, and the direction in which each example's least margin falls."""
    with torch.enable_grad():
        points = points.clone().requires_grad_()
        outputs = evaluate(graph, points, quick=True)
        least = specification.margins(outputs).min(1).values
        (gradient,) = torch.autograd.grad(least.sum(), points)
    return outputs.detach(), -gradient.nan_to_num(0, 0, 0)


def _probes(enclosure: Enclosure, downhill: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """A random point of each enclosure, and its end downhill, as values that `dtype` holds."""
    low, high, center, axes = enclosure
    shares = torch.rand(low.shape, generator=stream("probes")).to(low)
    # Where the graph is flat, the real network may not be. The corner then lies opposite.
    corner = torch.where(downhill == 0, shares < 0.5, downhill > 0)
    probes = [torch.lerp(low, high, shares), torch.where(corner, high, low)]
    if center is not None and axes is not None:
        directions = (2 * shares - 1, downhill * axes)
        probes = [center + axes * _inside_unit_ball(direction) for direction in directions]
    probes = [torch.where(probe.isfinite(), probe, low).clamp(low, high) for probe in probes]
    return [probe.to(dtype).double() for probe in probes]


def _inside_unit_ball(directions: Tensor) -> Tensor:
    """Nearly of length 1, with room for the rounding to the inputs' precision."""
    scaled = directions * (0.99 / directions.norm(dim=1, keepdim=True))
    return scaled.nan_to_num(0, 0, 0)


@deployed()
def _in_other_company(net: RowNet, points: Tensor, rows: Tensor) -> Tensor:
    """The real scores: of one point alone, and of the rest in a batch of another size and order."""
    rows = rows.to(points.device)
    alone = net(points[:1].clone(), rows[:1])
    if len(points) == 1:
        return alone
    return torch.cat([alone, net(points[1:].flip(0), rows[1:].flip(0)).flip(0)])
