"""Which inputs each output of a pooling layer reads, found by running the layer itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_robust.networks.graph.nodes import Pool
from lightning_robust.networks.verification.linear.coefficients import Pair
from lightning_robust.networks.verification.linear.program import TooLarge

_MAX_PROBED = 2**14
_PROBE_VALUES = 2**20


@dataclass(frozen=True)
class Windows:
    """The windows on one plane of `area` places.

    Attributes:
        reads: (outputs, k). Each output's inputs. A shorter window repeats its last one.
        kernel: The weights, if the windows are one rectangle, moved in steps of `stride`.
    """

    sides: int
    area: int
    reads: Tensor
    kernel: Tensor | None = None
    stride: Pair = (1, 1)

    def places(self, size: int) -> Tensor:
        """`reads`, for all the planes of a layer of this size."""
        starts = torch.arange(0, size, self.area, device=self.reads.device)
        return (starts[:, None, None] + self.reads).flatten(0, 1)


def windows_of(node: Pool, reads: torch.Size, writes: torch.Size, like: Tensor) -> Windows | None:
    """None for a mean whose windows are not regular, which is left to torch."""
    plane = reads[-node.sides :]
    if plane.numel() > _MAX_PROBED:
        if node.maximum:
            raise TooLarge(f"it takes maxima on planes of more than {_MAX_PROBED:,} places")
        return None
    outputs, inputs, weights = _responses(node, plane, like)
    counts = outputs.bincount(minlength=writes[-node.sides :].numel())
    if not counts.all():
        if node.maximum:
            raise TooLarge("it takes the maximum of an empty window")
        return None
    taps = torch.arange(int(counts.max()), device=like.device).minimum(counts[:, None] - 1)
    terms = (counts.cumsum(0) - counts)[:, None] + taps
    windows = Windows(node.sides, plane.numel(), inputs[terms])
    if node.sides <= 2 and (counts == counts[0]).all():
        regular = _as_regular(windows, weights[terms], plane[-1], writes[-1])
        if regular is not None:
            return regular
    return windows if node.maximum else None


def _responses(node: Pool, plane: torch.Size, like: Tensor) -> list[Tensor]:
    """The outputs, inputs and weights of all that planes with a single 1 give, by output."""
    area, found = plane.numel(), []
    for ones in torch.arange(area, device=like.device).split(_PROBE_VALUES // area):
        probes = like.new_zeros(len(ones), area).scatter_(1, ones[:, None], 1)
        response = node.function(probes.view(-1, 1, *plane)).flatten(1)
        probe, output = (response > 0).nonzero().T
        found.append((output, ones[probe], response[probe, output]))
    parts = [torch.cat(part) for part in zip(*found, strict=True)]
    order = parts[0].argsort(stable=True)
    return [part[order] for part in parts]


def _as_regular(
    windows: Windows, weights: Tensor, input_width: int, output_width: int
) -> Windows | None:
    """Guess a rectangle and strides from the first windows, and compare all the others."""
    found = torch.stack([windows.reads // input_width, windows.reads % input_width])
    count = len(windows.reads)
    height, width = (found[:, 0, -1] + 1).tolist()
    down = int(found[0, output_width, 0]) if count > output_width else 1
    across = int(found[1, 1, 0]) if output_width > 1 else 1
    if height * width != windows.reads.shape[1] or min(down, across) < 1:
        return None
    output = torch.arange(count, device=found.device)[:, None]
    tap = torch.arange(height * width, device=found.device)
    rows = output // output_width * down + tap // width
    columns = output % output_width * across + tap % width
    if not (torch.equal(found, torch.stack([rows, columns])) and (weights == weights[0]).all()):
        return None
    kernel = weights[0].view(height, width)
    return Windows(windows.sides, windows.area, windows.reads, kernel, (down, across))
