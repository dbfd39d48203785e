"""A network on one example, as layers of neurons over one long vector of variables.

The vector starts with the inputs. Each later variable is a function of one affine row over those
before its layer. Every piecewise-linear operation, max-pooling included, becomes plain ReLUs.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.curves import RELU, Hinged
from lightning_robust.networks.graph.graph import Graph
from lightning_robust.networks.graph.precision import EPS
from lightning_robust.networks.verification.linear import affine, relaxations
from lightning_robust.networks.verification.linear.affine import Affine, TooLarge, numbered, places
from lightning_robust.networks.verification.linear.relaxations import Relaxation

MAX_VARIABLES = 300_000
LANES = 64  # Targets are substituted side by side, so that each weight is read once for all.


class Layer(NamedTuple):
    start: int
    stop: int
    relax: Relaxation


class Wiring(NamedTuple):
    """The rows of all variables. `order` puts a layer's rows with the same columns together."""

    starts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    order: np.ndarray
    pattern: np.ndarray
    edges: np.ndarray


@dataclass(frozen=True)
class Layers:
    """The last layer holds the logits. `error` bounds the relative error of any sum over them."""

    inputs: int
    layers: list[Layer]
    rows: Affine
    wiring: Wiring
    error: float

    @property
    def scratch_bytes(self) -> int:
        """What one worker needs for the linear pass."""
        return 8 * (LANES + 16) * len(self.rows)

    @classmethod
    def of(cls, graph: Graph, like: Tensor) -> "Layers":
        """From the graph of a batch of one. It raises `TooLarge` beyond the limits."""
        builder = _Builder(graph.tape.source.tensor.numel(), like)
        order = [node for node in nodes.ordered(graph.output) if node is not graph.source]
        readers = Counter(read for node in order for read in node.inputs)
        values = {
            graph.source: _Value(_variables(0, builder.count), graph.tape.source.tensor.shape)
        }
        for node in order:
            value = builder.lower(node, [values[read] for read in node.inputs])
            values[node] = builder.named(value) if readers[node] > 1 else value
            for read in node.inputs:
                readers[read] -= 1
                if not readers[read]:
                    del values[read]
        builder.layer(values.pop(graph.output).rows, relaxations.identity)
        rows = Affine.stacked(builder.rows)
        terms = len(rows) + int(rows.lengths.max()) + 8 * len(order) + 16
        return cls(
            len(builder.rows[0]),
            builder.layers,
            rows,
            _wiring(rows, builder.layers),
            4 * terms * EPS,
        )


class _Value(NamedTuple):
    rows: Affine
    shape: torch.Size


def _variables(start: int, stop: int) -> Affine:
    return Affine.picking(np.arange(start, stop)[:, None])


def _sum(parts: list[Affine], weights: list) -> Affine:
    """Σ weight * part, row by row. A weight is a number, or one for each row."""
    count = len(parts[0])
    picked = np.arange(count * len(parts)).reshape(len(parts), count).T
    table = np.stack([np.broadcast_to(weight, count) for weight in weights], 1).astype(float)
    return Affine.picking(np.where(table != 0, picked, -1), table).after(Affine.stacked(parts))


def _flat(values: Tensor | float, shape: torch.Size) -> np.ndarray:
    return torch.as_tensor(values, dtype=torch.float64).expand(shape).flatten().numpy(force=True)


class _Builder:
    def __init__(self, inputs: int, like: Tensor) -> None:
        self.count, self.layers, self._like = 0, list[Layer](), like
        self._reserve(inputs)
        self.rows = [Affine.picking(np.full((inputs, 1), -1))]

    def layer(self, rows: Affine, relax: Relaxation) -> Affine:
        """Add a layer over these rows, and return its variables."""
        start = self.count
        self._reserve(len(rows))
        self.layers.append(Layer(start, self.count, relax))
        self.rows.append(rows)
        affine.require_terms(sum(len(part.weights) for part in self.rows))
        return _variables(start, self.count)

    def named(self, value: _Value) -> _Value:
        """The value with at most one term a row, so that reading it again multiplies nothing."""
        if value.rows.lengths.max(initial=0) <= 1:
            return value
        return _Value(self.layer(value.rows, relaxations.identity), value.shape)

    def lower(self, node: nodes.Node, inputs: list[_Value]) -> _Value:
        match node:
            case nodes.Constant():
                empty = Affine.picking(np.full((node.value.numel(), 1), -1))
                return _Value(empty.shifted(_flat(node.value, node.value.shape)), node.value.shape)
            case nodes.Move():
                return self._move(node, inputs)
            case nodes.Scale():
                shape = torch.broadcast_shapes(inputs[0].shape, node.scale.shape, node.shift.shape)
                scaled = _sum([self._expanded(inputs[0], shape)], [_flat(node.scale, shape)])
                return _Value(scaled.shifted(_flat(node.shift, shape)), shape)
            case nodes.Weighted():
                rows, shape = affine.weighted_map(node, inputs[0].shape)
                return _Value(rows.after(self.named(inputs[0]).rows), shape)
            case nodes.Pool():
                return self._pool(node, self.named(inputs[0]))
            case nodes.Activation(curve=Hinged() as curve):
                return self._hinged(curve, inputs[0])
        shape = torch.broadcast_shapes(*(value.shape for value in inputs))
        parts = [self._expanded(value, shape) for value in inputs]
        if isinstance(node, nodes.Add):
            return _Value(_sum(parts, [1, 1]), shape)
        start = self.count
        self.layer(Affine.stacked(parts), relaxations.relaxation_of(node, shape))
        return _Value(_variables(start, start + shape.numel()), shape)

    def _reserve(self, count: int) -> None:
        self.count += count
        if self.count > MAX_VARIABLES:
            raise TooLarge(f"it has more than {MAX_VARIABLES:,} inputs and neurons")

    def _move(self, node: nodes.Move, inputs: list[_Value]) -> _Value:
        firsts = np.cumsum([1] + [len(value.rows) for value in inputs])
        moved = node.function(
            *map(numbered, (v.shape for v in inputs), [self._like] * len(inputs), firsts)
        )
        rows = Affine.stacked([value.rows for value in inputs])
        if moved.numel() > len(rows):
            rows = self.named(_Value(rows, moved.shape)).rows
        return _Value(Affine.picking(places(moved).reshape(-1, 1)).after(rows), moved.shape)

    def _expanded(self, value: _Value, shape: torch.Size) -> Affine:
        if value.shape == shape:
            return value.rows
        return self._move(nodes.Move((), lambda t: t.expand(shape)), [value]).rows

    def _hinged(self, curve: Hinged, x: _Value) -> _Value:
        if curve is RELU:
            return _Value(self.layer(x.rows, relaxations.relu), x.shape)
        z = self.named(x).rows
        knots = (z.shifted(np.full(len(z), -knot)) for knot, _ in curve.hinges)
        parts = [z, *(self.layer(rows, relaxations.relu) for rows in knots)]
        weights = [_flat(w, x.shape) for w in (curve.slope, *(w for _, w in curve.hinges))]
        return _Value(_sum(parts, weights).shifted(np.full(len(z), curve.shift)), x.shape)

    def _pool(self, node: nodes.Pool, x: _Value) -> _Value:
        picked, weights, shape = affine.windows(node, x.shape, self._like)
        if not node.maximum:
            return _Value(Affine.picking(picked, weights).after(x.rows), shape)
        # A tournament, in which each match is max(a, b) = b + relu(a - b).
        picked, rows = np.where(picked < 0, picked[:, :1], picked), x.rows
        while (width := picked.shape[1]) > 1:
            half = width // 2
            a, b, bye = (
                Affine.picking(part.reshape(-1, 1)).after(rows)
                for part in np.split(picked, [half, 2 * half], axis=1)
            )
            winners = _sum([b, self.layer(_sum([a, b], [1, -1]), relaxations.relu)], [1, 1])
            rows, numbers = Affine.stacked([winners, bye]), np.arange(len(winners) + len(bye))
            picked = np.hstack([p.reshape(len(picked), -1) for p in np.split(numbers, [len(a)])])
        return _Value(Affine.picking(picked).after(rows), shape)


def _wiring(rows: Affine, layers: list[Layer]) -> Wiring:
    seen: dict[bytes, int] = {}
    spans = zip(rows.starts[:-1].tolist(), rows.starts[1:].tolist(), strict=True)
    pattern = np.array([seen.setdefault(rows.columns[a:b].tobytes(), len(seen)) for a, b in spans])
    edges = np.array([0, *(layer.start for layer in layers), len(rows)])
    order = np.lexsort((pattern, np.repeat(np.arange(len(edges) - 1), np.diff(edges))))
    return Wiring(
        rows.starts, rows.columns, np.ascontiguousarray(rows.weights), order, pattern, edges
    )
