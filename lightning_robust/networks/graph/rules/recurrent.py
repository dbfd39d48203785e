"""Torch's recurrent layers and cells, unrolled over the sequence's length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph.idioms import Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.translation import Site, require

# From an input, the states, and the weights and biases for both, to the next states.
Cell = Callable[..., Sequence[Tensor]]


def lstm_cell(
    x: Tensor,
    states: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Sequence[Tensor]:
    hidden, memory = states
    gates = functional.linear(x, w_ih, b_ih) + functional.linear(hidden, w_hh, b_hh)
    admit, keep, new, show = gates.chunk(4, -1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory


def gru_cell(
    x: Tensor,
    states: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Sequence[Tensor]:
    [hidden] = states
    reset_x, keep_x, new_x = functional.linear(x, w_ih, b_ih).chunk(3, -1)
    reset_h, keep_h, new_h = functional.linear(hidden, w_hh, b_hh).chunk(3, -1)
    new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return [torch.lerp(new, hidden, (keep_x + keep_h).sigmoid())]


def plain_cell(
    activation: Callable[[Tensor], Tensor],
    x: Tensor,
    states: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Sequence[Tensor]:
    [hidden] = states
    return [activation(functional.linear(x, w_ih, b_ih) + functional.linear(hidden, w_hh, b_hh))]


CELLS: dict[str, Cell] = {
    "lstm": lstm_cell,
    "gru": gru_cell,
    "rnn_tanh": partial(plain_cell, torch.tanh),
    "rnn_relu": partial(plain_cell, torch.relu),
}


def cell(site: Site, x: Any, states: Any, *weights: Any) -> list[Node]:
    function = CELLS[site.call.name.removesuffix("_cell")]
    return site.expand(function, site.varying(x), _states(site, states), *weights)


def layers(
    site: Site,
    x: Any,
    states: Any,
    weights: list[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    require(isinstance(has_biases, bool), "its sequences are packed")
    require(site.training or not (train and dropout and depth > 1), "it stays random in eval mode")
    function = CELLS[site.call.name]
    directions = 2 if bidirectional else 1
    each = len(weights) // (depth * directions)

    def unrolled(x: Tensor, firsts: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        time = 1 if batch_first else 0
        steps = [x.select(time, step) for step in range(x.shape[time])]
        lasts = []
        for layer in range(depth):
            runs = []
            for direction in range(directions):
                place = layer * directions + direction
                order = -1 if direction else 1
                own = weights[place * each : (place + 1) * each]
                outputs, last = _run(function, steps[::order], [s[place] for s in firsts], own)
                runs.append(outputs[::order])
                lasts.append(last)
            steps = (
                [torch.cat(pair, -1) for pair in zip(*runs, strict=True)]
                if bidirectional
                else runs[0]
            )
        return [torch.stack(steps, time), *(torch.stack(kind) for kind in zip(*lasts, strict=True))]

    return site.expand(unrolled, site.varying(x), _states(site, states), weights)


def _states(site: Site, states: Any) -> list[Value]:
    return [site.varying(s) for s in (states if isinstance(states, list | tuple) else [states])]


def _run(
    function: Cell, steps: list[Tensor], states: Sequence[Tensor], weights: list[Tensor]
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """One layer in one direction: its outputs, and its last states."""
    projects = len(weights) % 2 == 1  # An LSTM with proj_size has one more matrix.
    outputs = []
    for x in steps:
        states = function(x, states, *(weights[:-1] if projects else weights))
        if projects:
            states = [functional.linear(states[0], weights[-1]), states[1]]
        outputs.append(states[0])
    return outputs, states
