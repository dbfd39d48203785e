"""Sparse affine maps, whose terms are never added together, so that nothing cancels unseen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_robust.networks.graph.nodes import Pool, Weighted

MAX_TERMS = 20_000_000
_MAX_PROBED = 2**14


class TooLarge(Exception):
    """The network does not fit the linear pass."""


@dataclass(frozen=True)
class Affine:
    """Row i is offset[i] + Σ weights[k] * variable[columns[k]], over starts[i] ≤ k < starts[i + 1].

    `size` bounds the terms that were summed into each offset, and so its rounding error.
    """

    starts: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    size: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> "Affine":
        zeros = np.zeros(len(lengths))
        return cls(
            np.append(0, np.cumsum(lengths)), columns.astype(np.int32), weights, zeros, zeros
        )

    @classmethod
    def picking(cls, picked: np.ndarray, weights: np.ndarray | float = 1.0) -> "Affine":
        """Row i sums the weighted variables in row i of `picked`, (n, k), where -1 picks none."""
        real = picked >= 0
        return cls.of(real.sum(1), picked[real], np.broadcast_to(weights, picked.shape)[real])

    @classmethod
    def stacked(cls, parts: Sequence["Affine"]) -> "Affine":
        if len(parts) == 1:
            return parts[0]
        names = ("lengths", "columns", "weights", "offset", "size")
        lengths, *rest = (np.concatenate([getattr(p, name) for p in parts]) for name in names)
        return cls(np.append(0, np.cumsum(lengths)), *rest)

    def __len__(self) -> int:
        return len(self.offset)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    def shifted(self, shift: np.ndarray) -> "Affine":
        offset, size = self.offset + shift, self.size + np.abs(shift)
        return Affine(self.starts, self.columns, self.weights, offset, size)

    def after(self, inner: "Affine") -> "Affine":
        """This map, with the rows of `inner` as its variables."""
        counts = inner.lengths.astype(np.int32)[self.columns]
        ends = np.append(0, np.cumsum(counts))
        require_terms(ends[-1])
        terms, weights = inner.starts[self.columns], self.weights
        if not (counts == 1).all():
            terms = np.repeat(terms - ends[:-1], counts) + np.arange(ends[-1])
            weights = np.repeat(weights, counts)
        offset, size = self.offset, self.size
        if inner.size.any():
            rows = np.repeat(np.arange(len(self)), self.lengths)
            offset = offset + np.bincount(
                rows, self.weights * inner.offset[self.columns], len(self)
            )
            size = size + np.bincount(rows, abs(self.weights) * inner.size[self.columns], len(self))
        weights = weights * inner.weights[terms]
        return Affine(ends[self.starts], inner.columns[terms], weights, offset, size)


def require_terms(count: int) -> None:
    if count > MAX_TERMS:
        raise TooLarge(f"its neurons have more than {MAX_TERMS:,} connections")


def numbered(shape: Sequence[int], like: Tensor, first: int = 1) -> Tensor:
    """A tensor whose entries count up, to find where a function moves them."""
    return torch.arange(first, first + math.prod(shape)).to(like).view(*shape)


def places(moved: Tensor) -> np.ndarray:
    """The index that each entry of a moved `numbered` tensor had, or -1 for padding."""
    return moved.long().numpy(force=True) - 1


def weighted_map(node: Weighted, shape: torch.Size) -> tuple[Affine, torch.Size]:
    """A dense layer or convolution on one example, and the shape of its result."""
    weight = node.weight
    result = node.function(weight.new_zeros(shape), weight, node.bias)
    picked: np.ndarray
    if node.kind == "dense":
        require_terms(result.numel() * weight.shape[1])
        picked = np.arange(shape.numel(), dtype=np.int32).reshape(-1, 1, weight.shape[1])
        values = weight.numpy(force=True)[None]
    else:
        picked, values = _convolution_terms(node, shape, result)
    picked, values = (a.reshape(result.numel(), -1) for a in np.broadcast_arrays(picked, values))
    return Affine.picking(picked, values).shifted(result.flatten().numpy(force=True)), result.shape


def _convolution_terms(node: Weighted, shape: torch.Size, result: Tensor) -> tuple[np.ndarray, ...]:
    """Inputs and weights by (example, group, output channel, place, input channel, tap)."""
    weight, groups, transposed = node.weight, node.groups, node.kind == "transposed"
    taps, area, inner = weight[0, 0].numel(), shape[2:].numel(), shape[1] // groups
    require_terms(result.numel() * inner * taps)
    # On one channel of numbered places, a kernel with a single 1 shows what that tap reads.
    units = torch.eye(taps).to(weight).view(taps, 1, *weight.shape[2:])
    kernels = units.transpose(0, 1) if transposed else units
    numbers = node.function(numbered((1, 1, *shape[2:]), weight), kernels, None, groups=1)
    read = places(numbers.round()).reshape(taps, -1).T[:, None].astype(np.int32)
    channels = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(-1, groups, 1, 1, inner, 1)
    values = weight.reshape(groups, -1, weight.shape[1], taps)
    values = values.transpose(1, 2) if transposed else values
    return np.where(read < 0, -1, channels * area + read), values.numpy(force=True)[:, :, None]


def windows(
    node: Pool, shape: torch.Size, like: Tensor
) -> tuple[np.ndarray, np.ndarray, torch.Size]:
    """Each output's inputs, (n, k) and padded with -1, their weights, and the result's shape."""
    result = node.function(like.new_zeros(shape)).shape
    if node.sides == 0:
        picked = np.arange(shape.numel()).reshape(-1, shape[-1])
        share = 1.0 if node.maximum else node.function(like.new_ones(shape[-1])).item() / shape[-1]
        return picked, np.full(picked.shape, share), result
    area = shape[-node.sides :].numel()
    rows, columns, values = _responses(node.function, shape[-node.sides :], like)
    counts = np.bincount(rows, minlength=result[-node.sides :].numel())
    require_terms(result.numel() * counts.max())
    order, real = np.lexsort((columns, rows)), np.arange(counts.max()) < counts[:, None]
    picked, weights = np.full(real.shape, -1), np.zeros(real.shape)  # type: ignore[assignment]
    picked[real], weights[real] = columns[order], values[order]
    planes = np.arange(shape.numel() // area)[:, None, None]
    picked = np.where(real, planes * area + picked, -1).reshape(result.numel(), -1)
    return picked, np.tile(weights, (len(planes), 1)), result


def _responses(function: Callable[[Tensor], Tensor], plane: torch.Size, like: Tensor) -> list:
    """(outputs, inputs, values) of all that the function makes of planes with a single 1."""
    area, found = plane.numel(), []
    if area > _MAX_PROBED:
        raise TooLarge(f"it pools or interpolates over more than {_MAX_PROBED:,} places")
    for ones in torch.arange(area, device=like.device).split(256):
        probes = torch.nn.functional.one_hot(ones, area).to(like).view(-1, 1, *plane)
        response = function(probes).flatten(1).clamp(min=0)
        probe, output = response.nonzero().T
        found.append((output, ones[probe], response[probe, output]))
    return [torch.cat(part).numpy(force=True) for part in zip(*found, strict=True)]
