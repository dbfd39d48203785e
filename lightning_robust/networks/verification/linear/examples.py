"""Single examples with their network as layers, checked against the real forward."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.errors import FallbackWarning
from lightning_robust.networks.graph.graph import Graph
from lightning_robust.networks.graph.rules import SIZED
from lightning_robust.networks.verification.linear import kernels
from lightning_robust.networks.verification.linear.affine import TooLarge
from lightning_robust.networks.verification.linear.layers import Layers
from lightning_robust.networks.verification.subject import Chunk, Subject, close
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.specification import Rows, Specification


@dataclass(frozen=True)
class Example:
    row: int
    specification: Specification
    net: Layers
    enclosure: Enclosure

    @property
    def rows(self) -> Rows:
        outputs = self.net.layers[-1]
        return self.specification.rows(outputs.stop - outputs.start)


class Examples:
    """Hands out a task's examples. Those whose forward ran alike share one set of layers."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._usable = subject, True
        self._latest: tuple[Graph, Layers] | None = None

    def of(self, rows: Tensor) -> Iterator[Example]:
        if not self._usable:
            return
        try:
            for chunk in self._subject.chunks(rows):
                yield from self._in_chunk(chunk)
        except TooLarge as error:
            self._fall_back(f"The network is too large for the linear pass: {error}.")

    def _in_chunk(self, chunk: Chunk) -> Iterator[Example]:
        subject, exact = self._subject, None
        specification = subject.task.specification[chunk.rows]
        real = specification.margins(chunk.graph.logits)
        shared = self._latest is not None and self._latest[0].tape.same_as(chunk.graph.tape, SIZED)
        for index, row in enumerate(chunk.rows.tolist()):
            own = specification[index : index + 1]
            if self._latest is None or not shared:  # Its constants may belong to its row.
                alone = subject.graph(chunk.rows[index : index + 1])
                if not alone.tape.same_functions(chunk.graph.tape, SIZED):
                    return self._fall_back("The network runs other operations on a batch of one.")
                self._latest = alone, Layers.of(alone, subject.like)
                shared = index == 0 and alone.tape.same_as(chunk.graph.tape, SIZED)
            net = self._latest[1]
            ours = _margins_at(net, subject.task.x[row], own)
            if not close(real[index], ours, 1e-4):
                exact = subject.exact_margins(chunk.rows, chunk.graph) if exact is None else exact
                if not close(exact[index], ours, 1e-4):
                    return self._fall_back("The network gives other logits on a batch of one.")
            yield Example(row, own, net, chunk.enclosure.map(itemgetter(index)).map(Tensor.cpu))
        return None

    def _fall_back(self, reason: str) -> None:
        self._usable = False
        warnings.warn(f"{reason} Its proofs fall back to intervals.", FallbackWarning, stacklevel=2)


def _margins_at(net: Layers, x: Tensor, specification: Specification) -> Tensor:
    box = np.zeros((len(net.rows), 3))
    box[: net.inputs, 0] = x.flatten().cpu().double().numpy()
    with np.errstate(all="ignore"):
        for start, stop, relax in net.layers:
            z = kernels.row_ranges(net.wiring, start, stop, box)[0] + net.rows.offset[start:stop]
            box[start:stop, 0] = relax(z, z).most
    logits = torch.from_numpy(box[net.layers[-1].start :, 0])
    return specification.margins(logits[None])[0]
