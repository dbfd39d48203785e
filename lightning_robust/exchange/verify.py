"""Deciding a VNN-LIB property of a network."""

import math
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.core.checks import check_seconds
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.printing import counted
from lightning_robust.exchange.attack import ManyStarts
from lightning_robust.exchange.network import OnnxNetwork, load_onnx
from lightning_robust.exchange.vnnlib import Boxes, Property, read_vnnlib
from lightning_robust.networks.batch import Inquiry, NetworkBatch
from lightning_robust.networks.calling.outputs import Use
from lightning_robust.networks.calling.target import Net, read_as, undisturbed, used_for
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.results.answer import Answer, VnnlibResult
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat
from lightning_robust.threat.boxes import with_boxes

_ATTACK_SHARE = 0.15
_MOST_STARTS = 512
_WEIGHTS_AT_ONCE = 2**24  # Of the specification's rows, for all the starts together.


def verify_vnnlib(
    net: nn.Module | str | Path,
    vnnlib: str | Path,
    *,
    time_budget: float | None = None,
    example_shape: Sequence[int] | None = None,
) -> VnnlibResult:
    """Prove that a network is never unsafe as a VNN-LIB file defines it, or find where it is.

    It attacks, bounds and branches, and stops at the first unsafe input that the real model
    confirms. X_i and Y_i count the entries of one example and of its outputs, in row-major order.

    Args:
        net: A network from `load_onnx`, any other module, or the path of an ONNX file.
        vnnlib: The property, in VNN-LIB 1: boxes of inputs, and linear inequalities on the
            outputs. It may be compressed as `.gz`, and may hold 128 MiB of text.
        time_budget: Seconds for the whole call. Without it the effort is fixed, so results repeat.
        example_shape: The shape of one input, for a module that does not take flat ones.
    """
    start = time.monotonic()
    deadline = Deadline(check_seconds(time_budget))
    stated = read_vnnlib(vnnlib)
    net = load_onnx(net) if isinstance(net, str | Path) else net
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be a module or an ONNX file's path, not {type(net).__name__}.")
    likes = _input_types(net)
    with undisturbed(net, likes[0].device):
        flat, like = _on_flat_inputs(net, stated, example_shape, likes)
        searches = _search(flat, stated, like, deadline)
        for search in searches:
            if search.evidence.refuted.any():
                witness, outputs = search.counterexample()
                seconds = time.monotonic() - start
                if outputs.isfinite().all():
                    return VnnlibResult("sat", witness, outputs, -math.inf, seconds)
                obstacle = "its outputs are NaN or infinite at an allowed input"
                return VnnlibResult("unknown", None, None, -math.inf, seconds, obstacle)
    evidence = [search.evidence for search in searches]
    is_whole = len(searches) == len(stated.boxes)
    margins = np.concatenate([each.margins for each in evidence])
    margin = margins.min() if is_whole and not np.isnan(margins).any() else -math.inf
    is_proved = is_whole and all(each.proved.all() for each in evidence)
    answer: Answer = "unsat" if is_proved else "timeout" if deadline.expired else "unknown"
    reason = next((each.obstacle for each in evidence if each.obstacle), None)
    return VnnlibResult(answer, None, None, float(margin), time.monotonic() - start, reason)


def _input_types(net: nn.Module) -> list[Tensor]:
    """A tensor of each type that it may take, finest first: a coarser one would round the box."""
    if isinstance(net, OnnxNetwork):
        if not net.takes_floats:
            raise ValueError("the network takes whole numbers, but a property's inputs are real.")
        return [net.like]
    held = [tensor for tensor in (*net.parameters(), *net.buffers()) if tensor.is_floating_point()]
    dtypes = {torch.float32, *(tensor.dtype for tensor in held)}
    device = held[0].device if held else None
    finest_first = sorted(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return [torch.empty(0, dtype=dtype, device=device) for dtype in finest_first]


def _on_flat_inputs(
    net: nn.Module, stated: Property, shape: Sequence[int] | None, likes: list[Tensor]
) -> tuple[Net, Tensor]:
    """The network from X to Y, if it has as many of both as the file, and its inputs' type."""
    if shape is None and isinstance(net, OnnxNetwork) and None not in net.example_shape:
        shape = [side or 1 for side in net.example_shape]
    shape = (stated.inputs,) if shape is None else tuple(shape)
    if math.prod(shape) != stated.inputs:
        raise ValueError(
            f"the property has {counted(stated.inputs, 'input')}, but the network takes "
            f"{math.prod(shape)}."
        )

    def flat(x: Tensor) -> Tensor:
        y = net(x if len(shape) == 1 else x.reshape(len(x), *shape))
        return y.flatten(1) if isinstance(y, Tensor) and y.ndim > 2 else y

    read = read_as(flat)
    trial = torch.from_numpy(stated.boxes[0].low[[0, 0]])
    for like in likes:
        try:
            outputs = used_for(read, Use.VALUES)(trial.to(like, copy=True)).shape[1]
            break
        except RuntimeError as error:
            if like is likes[-1]:
                advice = "Give its own as example_shape=."
                message = f"the network fails on inputs of shape {shape}. {advice} {error}"
                raise ValueError(message) from error
    if outputs != stated.outputs:
        raise ValueError(
            f"the property has {counted(stated.outputs, 'output')}, but the network gives "
            f"{outputs}."
        )
    return read, like


def _search(net: Net, stated: Property, like: Tensor, deadline: Deadline) -> list["_BoxSearch"]:
    """All boxes get the quick steps before any gets the long one."""
    deadline = deadline.share()
    searches = []
    for boxes in stated.boxes:
        searches.append(_BoxSearch(net, boxes, stated.outputs, like, deadline))
        searches[-1].begin()
        if deadline.expired:
            break
    waiting = deque(search for search in searches if len(search.evidence.undecided()))
    while waiting and not deadline.expired:
        turn = deadline.share(1 / len(waiting))
        search = waiting.popleft()
        search.finish(turn)
        if turn.expired and len(search.evidence.undecided()):  # The others may leave it more time.
            waiting.append(search)
    return searches


class _BoxSearch(Inquiry):
    """Each box is the region of its middle. The first witness stops the deadline."""

    def __init__(
        self, net: Net, boxes: Boxes, outputs: int, like: Tensor, deadline: Deadline
    ) -> None:
        x = torch.from_numpy(boxes.low / 2 + boxes.high / 2).to(like)
        if not x.isfinite().all():
            raise ValueError(f"the property's inputs are beyond the range of {like.dtype}.")
        # A side may be so short that it holds no float. Its values all reach the network rounded.
        middles = x.cpu().double().numpy()
        ends = (np.minimum(boxes.low, middles), np.maximum(boxes.high, middles))
        bounds = tuple(tuple(map(tuple, end.tolist())) for end in ends)
        threat = with_boxes(Threat("linf", (ends[1] - ends[0]).max()), bounds)
        batch = NetworkBatch(net, x, boxes.specification)
        super().__init__(batch, threat, None, Search(deadline=deadline), "network", False)
        self._net = net
        weights = boxes.specification[:1].rows(outputs).weights.numel()
        self._most_starts = max(1, min(_MOST_STARTS, _WEIGHTS_AT_ONCE // weights))

    def offer(self, rows: Tensor, points: Tensor) -> np.ndarray:
        wrong = super().offer(rows, points)
        if self.evidence.refuted.any():
            self.search.deadline.stop()
        return wrong

    def begin(self) -> None:
        """A short attack, and linear bounds."""
        deadline = self.search.deadline
        if self.evidence.refuted.any():
            deadline.stop()
        self._attack(1 / 8, 5, deadline.share(_ATTACK_SHARE))
        if not deadline.expired:
            with self.proving():
                self.engage(Prover(self._net, "branch"))
        self._prove(self.prover and self.prover.quick(), deadline)

    def finish(self, deadline: Deadline) -> None:
        """A long attack, and branching."""
        self._attack(1, 20, deadline.share(1 if self.prover is None else _ATTACK_SHARE))
        self._prove(self.prover, deadline)

    def counterexample(self) -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(np.flatnonzero(self.evidence.refuted)[:1])
        points = self.witnesses()[rows]
        return points[0], self.batch.logits(rows, points.to(self.batch.x.device))[0].cpu()

    def _attack(self, share: float, steps: int, deadline: Deadline) -> None:
        at_once = len(self.batch.chunks(torch.arange(self._most_starts), timed=True)[0])
        attack = ManyStarts(self.region.threat, math.ceil(share * at_once), steps, seed=steps)
        self.attack(attack, self.evidence.undecided(), deadline)

    def _prove(self, prover: Prover | None, deadline: Deadline) -> None:
        if prover is not None and not deadline.expired:
            with self.proving():
                self.prove(prover, self.evidence.undecided(), deadline)
                self.reconcile()
