"""The backward pass: linear functions of a layer, rewritten over ever earlier ones."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.linear.coefficients import Coefficients, Tiles, Window
from lightning_robust.networks.verification.linear.program import Effort, Program
from lightning_robust.networks.verification.linear.relaxations import Relaxation
from lightning_robust.networks.verification.linear.steps import Linear, Step
from lightning_robust.networks.verification.memory import in_parts, values_at_once

T = TypeVar("T")
_CACHES = 3
_FEWEST_AT_ONCE = 16  # Fewer functions would spend their time on reading the weights.


def walk(
    program: Program, start: Step, a: Coefficients, planes: Mapping[Step, Relaxation]
) -> Iterator[tuple[Step, Coefficients]]:
    """Each step that the functions depend on, last first, with all their coefficients on it."""
    waiting = {start: a}
    for step in reversed(program.steps):
        if step not in waiting:
            continue
        a = waiting.pop(step)
        yield step, a
        if isinstance(step, Linear):
            passed = [step.backward(a)] * len(step.inputs)
        else:
            passed = planes[step].backward(a) if step.inputs else []
        for earlier, part in zip(step.inputs, passed, strict=False):
            waiting[earlier] = waiting[earlier] + part if earlier in waiting else part


@dataclass(frozen=True)
class Targets:
    """Some of m linear functions of a step, for each of B examples.

    Attributes:
        wanted: (m, B), bool.
        like: A tensor of the dtype and device to work in.
        weights: (B, m, step's size). Without them, the functions are the values.
        signs: (m, B). A factor on each of the values.
    """

    step: Step
    wanted: Tensor
    like: Tensor
    weights: Tensor | None = None
    signs: Tensor | None = None

    @cached_property
    def as_patches(self) -> bool:
        return self.weights is None and self.step.image is not None

    def tiles(self, widest: int) -> Tiles:
        """Their owners are the examples or, for patches, the places of each example in turn."""
        if not self.as_patches:
            return Tiles.of(self.wanted.T, widest)
        assert self.step.image is not None
        by_channel = self.wanted.unflatten(0, (self.step.image.channels, -1))
        return Tiles.of(by_channel.permute(2, 1, 0).flatten(0, 1), widest)

    def positions(self, tiles: Tiles) -> tuple[Tensor, Tensor]:
        """(P, T) and (P,): which function each is, or m for a filler, and each tile's example."""
        functions, examples = tiles.members, tiles.owners
        if self.as_patches:
            assert self.step.image is not None
            area = self.step.size // self.step.image.channels
            functions = functions * area + examples[:, None] % area
            examples = examples // area
        return functions.masked_fill(tiles.members < 0, len(self.wanted)), examples

    def coefficients(self, tiles: Tiles) -> Coefficients:
        members = tiles.members.clamp(min=0)
        if self.weights is not None:
            weights = self.weights[tiles.owners[:, None], members]
            return Coefficients(weights.permute(2, 0, 1).contiguous(), tiles.owners)
        image = self.step.image
        values = self.like.new_zeros(image.channels if image else self.step.size, *members.shape)
        if self.signs is None:
            values.scatter_(0, members[None], 1.0)
        else:
            functions, examples = self.positions(Tiles(tiles.owners, members))
            values.scatter_(0, members[None], self.signs[functions, examples[:, None]][None])
        if image is None:
            return Coefficients(values, tiles.owners, only=members)
        area = image.height * image.width
        places = torch.stack([tiles.owners % area // image.width, tiles.owners % image.width])
        return Coefficients(values, tiles.owners // area, Window(image, places))

    def effort(self, program: Program, planes: Mapping[Step, Relaxation]) -> Effort:
        """That of one function, measured once for each step."""
        key = (self.step, self.as_patches)
        if key not in program.efforts:
            first = self.wanted.new_zeros(1, 1, dtype=torch.int64)
            a = self.coefficients(Tiles(first[0], first))
            trial = walk(program, self.step, a.with_values(a.values.double()), planes)
            sizes = [(len(a.values), step.fan_in) for step, a in trial]
            products = sum(size * fan_in for size, fan_in in sizes)
            program.efforts[key] = Effort(max(size for size, _ in sizes), products)
        return program.efforts[key]

    def each_part(
        self, work: Callable[[Coefficients], T], effort: Effort, deadline: Deadline
    ) -> Iterator[tuple[Tensor, Tensor, T]]:
        """`positions` and the result of `work`, for a few tiles at a time while there is time."""
        if deadline.expired:
            return
        values = _CACHES * values_at_once(self.like) * 8 // self.like.element_size()
        at_once = max(_FEWEST_AT_ONCE, values // effort.values)
        tiles = self.tiles(at_once)
        functions, examples = self.positions(tiles)
        parts = in_parts(
            lambda part: work(self.coefficients(tiles.part(part))),
            len(examples),
            at_once // functions.shape[1],
        )
        for part, result in parts:
            yield functions[part], examples[part], result
            if deadline.expired:
                return
