"""What a few linear constraints leave of each of many small boxes, in exact arithmetic.

A counterexample to a group has all of the group's rows at most 0, so it lies in the half-space of
each plane below a row, and in that of any sum of them with weights of at least 0.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.duality import BARELY

_ROOM = 1e-12  # For the rounding of sums of up to some thousand terms, relative to their sizes.
_SWEEPS = 2


class Box(NamedTuple):
    """(B, d) each, or (B, k, d) for several boxes each."""

    low: Tensor
    high: Tensor


class HalfSpaces(NamedTuple):
    """The points x with `slopes · x + constants` at most 0: (B, k, d) and (B, k)."""

    slopes: Tensor
    constants: Tensor

    def with_room(self, box: Box) -> "HalfSpaces":
        """Wider by what later sums of these can err by. What is not finite excludes nothing."""
        size = self.slopes.abs().mul(box.high.maximum(-box.low)[:, None]).sum(2)
        constants = self.constants - _ROOM * (size + self.constants.abs())
        known = constants.isfinite()
        return HalfSpaces(self.slopes.where(known[:, :, None], 0), constants.where(known, -1e300))

    def least(self, box: Box) -> Tensor:
        """(B, k): the least value of each in the box."""
        ends = (self.slopes * end[:, None] for end in box)
        return torch.minimum(*ends).sum(2) + self.constants

    def clip(self, box: Box) -> Box:
        """(B, k, d): the least box around each one's part of the box (Clip-and-Verify, 2025)."""
        low, high = box.low[:, None], box.high[:, None]
        reach = (-self.least(box))[:, :, None].clamp(min=0) / self.slopes.abs()
        reach = reach.nan_to_num(math.inf, math.inf) * (1 + _ROOM)
        return Box(
            low.maximum((high - reach).where(self.slopes < 0, low)),
            high.minimum((low + reach).where(self.slopes > 0, high)),
        )


class Decision(NamedTuple):
    """For each box and group a bound and the box that is left, and the weights of the rows."""

    bounds: Tensor
    boxes: Box
    weights: Tensor


def decide(
    rows: HalfSpaces, groups: Tensor, count: int, region: HalfSpaces | None, box: Box
) -> Decision:
    """Bound and clip `count` groups of rows. `region` holds all points that matter, if given."""
    rows = rows.with_room(box)
    region = region and region.with_room(box)
    members = torch.nn.functional.one_hot(groups, count).T.to(rows.constants)
    weights = _weights(rows, groups, members, box)
    mixing = members * weights[:, None]
    mixed = HalfSpaces(mixing @ rows.slopes, (mixing @ rows.constants[:, :, None])[:, :, 0])
    if region is not None:
        price = _best_multiple(mixed, region, box)
        slopes = mixed.slopes + price[:, :, None] * region.slopes
        mixed = HalfSpaces(slopes, mixed.constants + price * region.constants)
    bounds = mixed.least(box).nan_to_num(-math.inf, -math.inf, -math.inf)

    low, high = mixed.clip(box)
    places = groups[None, :, None].expand_as(rows.slopes)
    by_row = rows.clip(box)
    low = low.scatter_reduce(1, places, by_row.low, "amax")
    high = high.scatter_reduce(1, places, by_row.high, "amin")
    is_empty = (low > high).any(2)
    if region is not None:
        inside = region.clip(box)
        low, high = low.maximum(inside.low), high.minimum(inside.high)
        is_empty = (low > high).any(2) | (region.least(box) > 0)
    return Decision(bounds.where(~is_empty, bounds.clamp(min=BARELY)), Box(low, high), weights)


def hull(boxes: Box, is_open: Tensor, box: Box) -> Box:
    """The least box around those of the open groups, or `box` itself if none is open."""
    low = boxes.low.where(is_open[:, :, None], math.inf).amin(1)
    high = boxes.high.where(is_open[:, :, None], -math.inf).amax(1)
    any_open = is_open.any(1, keepdim=True)
    return Box(low.where(any_open, box.low), high.where(any_open, box.high))


def tangent(center: Tensor, axes: Tensor, box: Box) -> HalfSpaces:
    """A half-space that holds the ellipsoid, and touches it towards the middle of each box."""
    toward = ((box.low + box.high) / 2 - center) / axes
    slopes = toward / axes
    size = (slopes * center).abs().sum(1)
    constants = -(slopes * center).sum(1) - toward.norm(dim=1) * (1 + _ROOM) - _ROOM * size
    return HalfSpaces(slopes[:, None], constants[:, None])


def _weights(rows: HalfSpaces, groups: Tensor, members: Tensor, box: Box) -> Tensor:
    """(B, R), summing to 1 in each group: its best row, mixed with each other one in turn."""
    ranks = (members.cumsum(1) * members).sum(0).long() - 1
    largest = int(ranks.max()) + 1
    if largest == 1:
        return torch.ones_like(rows.constants)
    least = rows.least(box)
    best = (least[:, None] - 1e301 * (1 - members)).argmax(2)
    has_rows = members.amax(1).expand(len(best), -1)
    weights = torch.zeros_like(least).scatter_add_(1, best, has_rows)
    for rank in list(range(largest)) * _SWEEPS:
        mixing = members * weights[:, None]
        mixed = HalfSpaces(mixing @ rows.slopes, (mixing @ rows.constants[:, :, None])[:, :, 0])
        chosen = members * (ranks == rank)
        toward = HalfSpaces(
            chosen @ rows.slopes - mixed.slopes, rows.constants @ chosen.T - mixed.constants
        )
        step = (_best_multiple(mixed, toward, box).clamp(max=1) * chosen.sum(1))[:, groups]
        weights = weights * (1 - step) + step * (ranks == rank)
    return weights


def _best_multiple(base: HalfSpaces, other: HalfSpaces, box: Box) -> Tensor:
    """(B, k): the t ≥ 0 at which base + t * other has the greatest least value.

    That value is concave in t, with a kink wherever a slope changes its sign.
    """
    widths = (box.high - box.low)[:, None]
    falls = (base.slopes < 0) | ((base.slopes == 0) & (other.slopes < 0))
    corner = box.low[:, None] + falls * widths
    rise = (other.slopes * corner).sum(2) + other.constants
    kinks = (-base.slopes / other.slopes).nan_to_num(math.inf, math.inf, -math.inf)
    kinks, order = kinks.where(kinks > 0, math.inf).sort(2)
    drops = (other.slopes.abs() * widths).expand_as(order).gather(2, order)
    still_rising = rise[:, :, None] - drops.cumsum(2) + drops > 0
    return kinks.where(still_rising, 0).amax(2).clamp(max=1e6)
