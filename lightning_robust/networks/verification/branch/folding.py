"""From CROWN's bounds on one example to the small system that is left to decide."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_robust.networks.graph.precision import EPS
from lightning_robust.networks.verification.branch.system import Rows, System
from lightning_robust.networks.verification.linear import relaxations
from lightning_robust.networks.verification.linear.affine import TooLarge
from lightning_robust.networks.verification.linear.crown import Crown

MAX_NEURONS = 20_000
MAX_TERMS = 2_000_000
_BLOCK_VALUES = 2**20
# With fewer unstable neurons than this in a layer, none of them is worth leaving out.
_FEW = 64


@dataclass(frozen=True)
class Folded:
    """A system, the margins over it, and the way back to the network.

    Attributes:
        kept: Each neuron's variable in the network.
        origin, scale: An input of the system, u, is the network's origin + scale * u.
        whole: Whether every unstable ReLU that can reach a margin was kept.
    """

    system: System
    margins: Rows
    kept: np.ndarray
    origin: Tensor
    scale: Tensor
    whole: bool

    @property
    def known(self) -> np.ndarray:
        """The neurons' bounds, as `Crown` takes them."""
        ends = (end[:, 0].numpy(force=True) for end in (self.system.low, self.system.high))
        return np.stack([self.kept, *ends])


def fold(crown: Crown, weights: Tensor, offsets: Tensor, neglect: float, like: Tensor) -> Folded:
    """Keep the unstable ReLUs, except those that make up the share `neglect` of a layer's slack."""
    net = crown.net
    pairs, factors = crown.terms(weights)
    kept, whole = _chosen(crown, pairs, neglect)
    if len(kept) > MAX_NEURONS:
        raise TooLarge(f"an example has more than {MAX_NEURONS:,} unstable ReLUs")
    folder, layers = _Folder(crown, kept), []
    for index, layer in enumerate(net.layers, 1):
        if len(own := kept[(kept >= layer.start) & (kept < layer.stop)]):
            own_size = np.maximum(-crown.low[own], crown.high[own])
            layers.append(folder.rows(index, own[:, None], np.ones((len(own), 1)), own_size))
    margins = folder.rows(len(net.layers), pairs, factors, offsets.abs().numpy())
    margins = Rows(margins.matrix, margins.offset + offsets.numpy(), margins.error)
    low, high = (torch.from_numpy(end[kept]).to(like) for end in (crown.low, crown.high))
    system = System.of(net.inputs, folder.unit, layers, low, high)
    return Folded(system, margins, kept, folder.origin, folder.scale, whole)


def _chosen(crown: Crown, pairs: np.ndarray, neglect: float) -> tuple[np.ndarray, bool]:
    net, rows, count = crown.net, crown.net.rows, len(crown.low)
    influence, keep, whole = np.zeros(count), np.zeros(count, bool), True
    influence[pairs] = 1
    for layer in reversed(net.layers):
        part = slice(layer.start, layer.stop)
        if layer.relax is relaxations.relu:
            slack = influence[part] * crown.relaxed[part, 3]
            order = np.argsort(slack)
            share = neglect if np.count_nonzero(slack) > _FEW else 0
            keep[layer.start + order] = slack[order].cumsum() > share * slack.sum()
            whole &= bool(keep[part].sum() == np.count_nonzero(slack))
            # A narrow first layer stays, so that the others need not read all of the inputs.
            if layer is net.layers[0] and 2 * len(slack) < net.inputs:
                keep[part] |= (crown.low[part] >= 0) & (influence[part] > 0)
        starts = rows.starts[layer.start : layer.stop + 1]
        terms = slice(starts[0], starts[-1])
        reach = influence[part] * np.abs(crown.relaxed[part, ::2]).max(1)
        weights = np.abs(rows.weights[terms]) * np.repeat(reach, np.diff(starts))
        influence += np.bincount(rows.columns[terms], weights, count)
    return keep.nonzero()[0], whole


class _Folder:
    def __init__(self, crown: Crown, kept: np.ndarray) -> None:
        self.origin, self.scale, self.unit = crown.enclosure.standardized()
        self._crown, self._terms = crown, 0
        self._variables = np.concatenate([np.arange(crown.net.inputs), kept])
        self._rounding = 4 * (len(self._variables) + 16) * EPS

    def rows(
        self, index: int, targets: np.ndarray, factors: np.ndarray, own_size: np.ndarray
    ) -> Rows:
        """Differences of rows of layer `index`, over the system's variables."""
        crown, inputs = self._crown, self._crown.net.inputs
        origin, scale = self.origin.numpy(), self.scale.numpy()
        read = self._variables[self._variables < crown.net.layers[index - 1].start]
        sizes = np.concatenate([np.abs(origin) + scale, crown.magnitudes[read[inputs:]]])
        step, parts = max(1, _BLOCK_VALUES // len(read)), []
        for start in range(0, len(targets), step):
            matrix, low, high = crown.express(
                index, targets[start : start + step], factors[start : start + step], read
            )
            size = np.abs(matrix) @ sizes + np.abs(low) + np.abs(high)
            offset = matrix[:, :inputs] @ origin + (low + high) / 2
            matrix[:, :inputs] *= scale
            parts.append((sparse.csr_array(matrix), offset, (high - low) / 2, size))
            self._terms += parts[-1][0].nnz
            if self._terms > MAX_TERMS:
                raise TooLarge(f"its unstable ReLUs have more than {MAX_TERMS:,} connections")
        matrices, *vectors = zip(*parts, strict=True)
        offset, spread, size = map(np.concatenate, vectors)
        error = spread + self._rounding * (size + own_size)
        return Rows(sparse.vstack(matrices, "csr"), offset, error)
