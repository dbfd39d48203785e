"""Networks and votes as `torch.export` programs, which run without the code that defined them."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.seeds import stream
from lightning_robust.networks.calling.copies import copy_network
from lightning_robust.networks.calling.references import Slots
from lightning_robust.tracking.program_file import load_program
from lightning_robust.votes.gaussian import GaussianNetwork
from lightning_robust.votes.vote import vote

PROGRAM = "network.pt2"
VOTE = "vote.json"
# A program takes a fixed number of rows, since a mere `len(x)` in a network fixes it anyway.
_MOST_ROWS = 64
_VALUES_IN_A_BATCH = 2**16

Function = Callable[[Tensor, list[Tensor]], Tensor]


class _Function(nn.Module):
    """Hides a network's parameters from the exporter, which then stores only those it meets."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        return self.function(x, weights)


def scores_in(outputs: Any) -> Tensor:
    """What a `forward` returned, or the logits in it."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    scores = getattr(outputs, "logits", outputs)
    if not isinstance(scores, Tensor):
        raise TypeError("forward must return a tensor, or an object or dict that holds `logits`.")
    return scores


def save_network(net: nn.Module, x: Tensor, folder: Path) -> None:
    """Write a network's `forward` in eval mode, for rows like those of x."""
    net = copy_network(net).cpu().eval().requires_grad_(False)
    _export(lambda x, _: scores_in(net(x)), x, [], folder)


def save_vote(posterior: Any, x: Tensor, folder: Path) -> None:
    """Write one voter as a function of its weights, and what it takes to draw them again."""
    gaussian = posterior.gaussian.clone(trainable=False).cpu()
    means = gaussian.means()
    slots = Slots(gaussian.net)

    def run(x: Tensor, weights: list[Tensor]) -> Tensor:
        with slots.holding(dict(zip(means, weights, strict=True))):
            return gaussian.net(x)

    _export(run, x, [mean.detach() for mean in means.values()], folder)
    settings = {name: posterior.hparams[name] for name in ("vote_size", "voters")}
    settings["stream"] = [posterior.ledger.vote.stream, posterior.hparams["seed"]]
    settings["variance"] = gaussian.variance
    (folder / VOTE).write_text(json.dumps(settings), encoding="utf-8")


def _export(run: Function, x: Tensor, weights: list[Tensor], folder: Path) -> None:
    count = max(2, min(_MOST_ROWS, _VALUES_IN_A_BATCH // x[0].numel()))
    with torch.inference_mode(False), torch.no_grad():
        # The file keeps these arguments, so it gets blank rows and not the user's.
        rows = torch.zeros(count, *x.shape[1:], dtype=x.dtype)
        program = torch.export.export(_Function(run), (rows, weights), strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It quotes the user's source and its paths.
    torch.export.save(program, folder / PROGRAM)


class Program:
    """What `save_network` or `save_vote` wrote: the network's outputs, or the vote's shares."""

    def __init__(self, folder: Path) -> None:
        program = load_program(folder / PROGRAM)
        (self._rows, self._means), _ = program.example_inputs
        self._module = program.module()
        settings = folder / VOTE
        self.vote = json.loads(settings.read_bytes()) if settings.exists() else None

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        if self.vote is None:
            return self._run([], x)
        means = nn.ParameterList(map(nn.Parameter, self._means))
        gaussian = GaussianNetwork(means, self.vote["variance"])
        generator = stream(*self.vote["stream"])
        drawn = (list(gaussian.draw(generator).values()) for _ in range(self.vote["vote_size"]))
        voters: Any = (partial(self._run, weights) for weights in drawn)
        return vote(voters, x, self.vote["voters"])[0]

    def _run(self, weights: list[Tensor], x: Tensor) -> Tensor:
        outputs = []
        for chunk in x.split(len(self._rows)):
            rows = torch.zeros_like(self._rows)
            rows[: len(chunk)] = chunk
            outputs.append(self._module(rows, weights)[: len(chunk)])
        return torch.cat(outputs)
