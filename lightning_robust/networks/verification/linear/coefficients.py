"""The coefficients of many linear functions of one layer, whole or as patches."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]
_TILE_WIDTHS = (1, 2, 4, 9, *range(8, 129, 8))
_TILE_COST = 4  # Fetching a tile's lines costs about as much as this many more functions in it.


class Image(NamedTuple):
    """The shape of a layer that convolutions read or write."""

    channels: int
    height: int
    width: int


class Tiles(NamedTuple):
    """Functions in P tiles of T. Those of a tile share an owner, and so the lines that they meet.

    Attributes:
        owners: (P,). An example, or a place in an example's image.
        members: (P, T). Which of the owner's functions each is, or -1 to fill the tile.
    """

    owners: Tensor
    members: Tensor

    @classmethod
    def of(cls, wanted: Tensor, widest: int) -> "Tiles":
        """From a mask (owners, members), with the width up to `widest` that wastes least."""
        counts = wanted.sum(1)
        widths = counts.new_tensor([width for width in _TILE_WIDTHS if width <= widest])
        needed = (counts[:, None] + widths - 1) // widths
        best = int((needed.sum(0) * (widths + _TILE_COST)).argmin())
        width = _TILE_WIDTHS[best]
        needed = needed[:, best]
        owners = torch.repeat_interleave(needed)
        owner, member = wanted.nonzero().T
        unused = needed * width - counts
        slots = torch.arange(len(owner), device=owner.device) + (unused.cumsum(0) - unused)[owner]
        members = owners.new_full((len(owners) * width,), -1).index_copy_(0, slots, member)
        return cls(owners, members.view(-1, width))

    def part(self, tiles: slice) -> "Tiles":
        return Tiles(self.owners[tiles], self.members[tiles])


@dataclass(frozen=True)
class Window:
    """The patch of an image that each tile's functions read, over all channels.

    Attributes:
        places: (2, P). A tile's patch starts at row and column `place * stride + corner`.
        size: The patch's height and width.
        overhangs: Whether a patch may reach beyond the image.
    """

    image: Image
    places: Tensor
    stride: Pair = (1, 1)
    corner: Pair = (0, 0)
    size: Pair = (1, 1)
    overhangs: bool = False

    @cached_property
    def _axes(self) -> list[Tensor]:
        return [
            torch.arange(corner, corner + size, device=place.device)[:, None] + place * stride
            for place, stride, corner, size in zip(
                self.places, self.stride, self.corner, self.size, strict=True
            )
        ]

    @cached_property
    def cells(self) -> Tensor:
        """(area, P): where each cell of a patch lies in a channel, or the nearest place inside."""
        rows = self._axes[0].clamp(0, self.image.height - 1)
        columns = self._axes[1].clamp(0, self.image.width - 1)
        return (rows[:, None] * self.image.width + columns).flatten(0, 1)

    @property
    def inside(self) -> Tensor:
        """(area, P), bool."""
        rows = (self._axes[0] >= 0) & (self._axes[0] < self.image.height)
        columns = (self._axes[1] >= 0) & (self._axes[1] < self.image.width)
        return (rows[:, None] & columns).flatten(0, 1)


@dataclass(frozen=True)
class Coefficients:
    """P × T linear functions of a layer's values.

    Attributes:
        values: (n, P, T), over the whole layer or over the window. They are 0 beyond the image.
        examples: (P,). The example that each tile is about.
        only: (P, T). Where each function has its one coefficient, if it is known to have no other.
    """

    values: Tensor
    examples: Tensor
    window: Window | None = None
    only: Tensor | None = None

    @cached_property
    def magnitudes(self) -> Tensor:
        return self.values.abs()

    def with_values(self, values: Tensor) -> "Coefficients":
        return Coefficients(values, self.examples, self.window)

    def pick(self, data: Tensor) -> Tensor:
        """From (layer's size, examples or 1), the numbers that `values` meet: (n, P or 1, 1)."""
        count = data.shape[1]
        if self.window is None:
            if count > 1:
                data = data.gather(1, self.examples.expand(data.shape[0], -1))
            return data[:, :, None]
        cells = self.window.cells if count == 1 else self.window.cells * count + self.examples
        channels = self.window.image.channels
        picked = data.reshape(channels, -1).gather(1, cells.view(1, -1).expand(channels, -1))
        return picked.view(-1, len(self.examples), 1)

    def dot(self, data: Tensor) -> Tensor:
        """(P, T): each function's value at its example's column of the data."""
        return _column_sums(self.values, self.pick(data))

    def absolute_dot(self, data: Tensor) -> Tensor:
        return _column_sums(self.magnitudes, self.pick(data))

    def norms(self, scales: Tensor) -> Tensor:
        """(P, T): each function's Euclidean length, after scaling."""
        return (self.values * self.pick(scales)).square_().sum(0).sqrt_()

    def whole(self) -> "Coefficients":
        """The same functions, over the whole layer."""
        if self.window is None:
            return self
        channels, height, width = self.window.image
        tiles, members = self.values.shape[1:]
        places = self.window.cells * tiles + torch.arange(tiles, device=self.values.device)
        patches = self.values.reshape(channels, -1, members)
        values = patches.new_zeros(channels, height * width * tiles, members)
        values.scatter_add_(1, places.view(1, -1, 1).expand_as(patches), patches)
        return Coefficients(values.view(-1, tiles, members), self.examples)

    def __add__(self, other: "Coefficients") -> "Coefficients":
        ours, theirs = self.window, other.window
        if not (ours and theirs and (ours.image, ours.stride) == (theirs.image, theirs.stride)):
            return Coefficients(self.whole().values + other.whole().values, self.examples)
        top, left = (min(ours.corner[axis], theirs.corner[axis]) for axis in (0, 1))
        bottom, right = (
            max(window.corner[axis] + window.size[axis] for window in (ours, theirs))
            for axis in (0, 1)
        )
        union = replace(ours, corner=(top, left), size=(bottom - top, right - left), overhangs=True)
        values = _padded(self.values, ours, union) + _padded(other.values, theirs, union)
        return Coefficients(values, self.examples, union)


def _padded(values: Tensor, window: Window, larger: Window) -> Tensor:
    if window.size == larger.size:
        return values
    padding = [0, 0, 0, 0]
    for axis in (1, 0):
        before = window.corner[axis] - larger.corner[axis]
        padding += [before, larger.size[axis] - window.size[axis] - before]
    return functional.pad(values.unflatten(0, (-1, *window.size)), padding).flatten(0, 2)


def _column_sums(values: Tensor, weights: Tensor) -> Tensor:
    if weights.shape[1] == 1:
        return (weights[:, 0, 0] @ values.flatten(1)).view(values.shape[1:])
    if values.shape[2] < 32:
        return (values * weights).sum(0)
    return torch.bmm(weights.permute(1, 2, 0), values.transpose(0, 1))[:, 0]
