"""CROWN (Zhang et al., 2018) on one example: bounds on each layer in turn, then on the margins."""

import threading

import numpy as np
import torch

from lightning_robust.networks.verification.linear import kernels, relaxations
from lightning_robust.networks.verification.linear.layers import LANES, Layer, Layers
from lightning_robust.networks.verification.linear.relaxations import Lines
from lightning_robust.threat.enclosure import Enclosure

# The multiplications that one example may spend on its hidden layers' bounds: a few seconds.
_ALLOWANCE = 5e10
_THREAD = threading.local()


def _both_ends(targets: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    signed = np.stack([factors, -factors], 1).reshape(-1, factors.shape[1])
    return targets.repeat(2, 0), signed


class Crown:
    """Bounds on every neuron of a network, over one example's enclosure.

    Attributes:
        low, high: (V,): bounds on each variable's row.
        relaxed: (V, 4): each variable's lower and upper line over its row, as in `Lines`.
        complete: Whether every bound that mattered was substituted, and none left at intervals.
    """

    def __init__(self, net: Layers, enclosure: Enclosure, known: np.ndarray | None = None) -> None:
        """`known`, (3, k), holds variables with bounds on their rows that were proved before."""
        self.net, self.enclosure, self.complete = net, enclosure, True
        count, inputs = len(net.rows), slice(net.inputs)
        low, high, *ball = (part.numpy(force=True) for part in enclosure if part is not None)
        self.low, self.high = np.full(count, -np.inf), np.full(count, np.inf)
        if known is not None:
            self.low[known[0].astype(int)], self.high[known[0].astype(int)] = known[1:]
        self.relaxed, self._lines = np.zeros((count, 4)), np.zeros((count, 4))
        self._box, self._size = np.zeros((count, 3)), np.zeros(count)
        self._ball = np.stack(ball) if ball else np.empty((2, 0))
        self._nothing_kept = np.full(count, -1)
        self._lines[inputs, 1], self._lines[inputs, 3] = low, high
        with np.errstate(all="ignore"):  # What overflows becomes an infinite bound.
            self._set_box(inputs, low, high)
            for index, layer in enumerate(net.layers, 1):
                self._bound(index, layer)

    @property
    def magnitudes(self) -> np.ndarray:
        """(V,): bounds on the absolute value of each variable."""
        return self._box[:, 2]

    def row_bounds(self, weights: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """(R,): lower bounds on weights @ outputs + offsets."""
        bounds = self._substitute(len(self.net.layers), *self.terms(weights), self._lines)
        bounds = torch.from_numpy(bounds)
        return torch.where(offsets == np.inf, np.inf, bounds + offsets)

    def terms(self, weights: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The variables that each row of weights reads, and their factors."""
        places = weights.abs().topk(max(1, int((weights != 0).sum(1).max()))).indices
        return self.net.layers[-1].start + places.numpy(), weights.gather(1, places).numpy()

    def express(
        self, index: int, targets: np.ndarray, factors: np.ndarray, kept: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The targets, which are rows of layer `index`, in terms of the earlier variables `kept`.

        It returns their coefficients (K, len(kept)), and the ends of what the others add. Those
        are enclosed by parallel lines, so that both ends have the same coefficients.
        """
        layer, lines = self.net.layers[index - 1], self._lines.copy()
        below, own = slice(self.net.inputs, layer.start), slice(layer.start, layer.stop)
        low_slope, low_shift, slope, high_shift = self.relaxed[below].T
        gaps = (low_slope - slope) * np.stack([self.low[below], self.high[below]])
        lines[below] = self._with_offsets(below, slope, low_shift + gaps.min(0), slope, high_shift)
        lines[own] = self._with_offsets(own, 1.0, 0.0, 1.0, 0.0)
        columns = self._nothing_kept.copy()
        columns[kept] = np.arange(len(kept))
        recorded = np.zeros((2 * len(targets), len(kept)))
        both = _both_ends(targets, factors)
        ends = self._substitute(index, *both, lines, np.inf, (columns, recorded))
        # The two passes may have rounded their coefficients differently.
        mismatch = 2 * np.abs(recorded[::2] + recorded[1::2]) @ self.magnitudes[kept]
        return recorded[::2], ends[::2], mismatch - ends[1::2]

    def _bound(self, index: int, layer: Layer) -> None:
        part, rows = slice(layer.start, layer.stop), self.net.rows
        middle, spread, size = kernels.row_ranges(
            self.net.wiring, layer.start, layer.stop, self._box
        )
        self._size[part] = size + rows.size[part]
        middle, spread = middle + rows.offset[part], spread + self.net.error * self._size[part]
        low = self.low[part] = np.fmax(self.low[part], middle - spread)
        high = self.high[part] = np.fmin(self.high[part], middle + spread)
        self._lines[part] = self._with_offsets(part, 1.0, 0.0, 1.0, 0.0)
        # Over a box, intervals are already exact on the first layer.
        if layer.relax is not relaxations.identity and (index > 1 or self._ball.size):
            order = self.net.wiring.order[part]
            if layer.relax is relaxations.relu:
                order = order[((low < 0) & (high > 0))[order - layer.start]]
            both = _both_ends(order[:, None], np.ones((len(order), 1)))
            allowance = _ALLOWANCE / len(self.net.layers)
            ends = self._substitute(index, *both, self._lines, allowance)
            self.complete &= not np.isnan(ends).any()
            self.low[order] = np.fmax(self.low[order], ends[::2])
            self.high[order] = np.fmin(self.high[order], -ends[1::2])
        self._relax(part, layer.relax(self.low[part], self.high[part]))

    def _relax(self, part: slice, lines: Lines) -> None:
        for column, values in enumerate(lines[:4]):
            self.relaxed[part, column] = values
        self._lines[part] = self._with_offsets(part, *self.relaxed[part].T)
        self._set_box(part, lines.least, lines.most)

    def _with_offsets(self, part: slice, *lines: np.ndarray | float) -> np.ndarray:
        """(n, 4): the lines over rows without their offsets, moved apart to cover rounding."""
        low_slope, low_shift, high_slope, high_shift = lines
        offset, result = self.net.rows.offset[part], np.empty((part.stop - part.start, 4))
        slope = np.maximum(np.abs(low_slope), np.abs(high_slope))
        room = self.net.error * (slope * self._size[part] + np.abs(low_shift) + np.abs(high_shift))
        result[:, 0], result[:, 1] = low_slope, low_shift + low_slope * offset - room
        result[:, 2], result[:, 3] = high_slope, high_shift + high_slope * offset + room
        return result

    def _set_box(self, part: slice, low: np.ndarray, high: np.ndarray) -> None:
        self._box[part, 0], self._box[part, 1] = (low + high) / 2, (high - low) / 2
        self._box[part, 2] = np.maximum(-low, high)

    def _substitute(
        self,
        index: int,
        targets: np.ndarray,
        factors: np.ndarray,
        lines: np.ndarray,
        allowance: float = np.inf,
        recording: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> np.ndarray:
        # Taken away while in use, since an interrupted call leaves it unclean.
        scratch = vars(_THREAD).pop("scratch", None)
        if scratch is None or len(scratch) < len(lines):
            scratch = np.zeros((len(lines), LANES))
        ball = np.empty((2, 0)) if recording else self._ball
        kept, recorded = recording or (self._nothing_kept, np.empty((0, 0)))
        wiring = self.net.wiring
        bounds = kernels.substitute(
            wiring, index, targets, factors, lines, ball, kept, recorded, scratch, allowance
        )
        _THREAD.scratch = scratch
        return bounds
