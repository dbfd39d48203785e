"""The Monte Carlo estimate of a drawn voter's mean loss, by blocks.

Each pass cuts S into equal blocks and draws a fresh network for each. The blocks' mean losses are
independent, lie in [0, 1], and their expectations average to the target.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_robust.core.checks import check_count
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.seeds import derive_seed
from lightning_robust.core.threads import in_parallel
from lightning_robust.networks.calling.margins import Voters, voter_loss
from lightning_robust.votes.gaussian import GaussianNetwork, Weights
from lightning_robust.votes.losses import Margins

MAX_DRAWS = 10**8
# Networks are drawn in stacks of about this many weights, and run on this many input values.
_STACK_WEIGHTS = 2**22
_STACK_INPUTS = 2**18
_MAX_THREADS = 8


@dataclass(frozen=True)
class Blocks:
    """`passes` passes over m examples, in blocks of `size`, which divides m."""

    m: int
    size: int
    passes: int

    @property
    def draws(self) -> int:
        return self.m // self.size * self.passes


def default_draws(weights: int) -> int:
    """As many as about half a minute of drawing allows. It depends on the architecture alone."""
    return min(50_000, max(2_000, 3 * 10**9 // weights))


def plan_blocks(m: int, draws: int, least_passes: int = 1) -> Blocks:
    """The cheapest plan with at least `draws` draws."""
    if check_count("draws", draws) > MAX_DRAWS:
        raise ValueError(f"draws is {draws:,}, above the limit of {MAX_DRAWS:,}.")
    passes = max(least_passes, math.ceil(draws / m))
    size = next(size for size in range(min(m, m * passes // draws), 0, -1) if m % size == 0)
    return Blocks(m, size, passes)


def within_logits(weights: Weights) -> Weights:
    """The weights under the names that they have in `GaussianNetwork.logits`."""
    return {f"net.{name}": weight for name, weight in weights.items()}


@dataclass(frozen=True)
class _Stack:
    """Some draws: their numbers, their weights, and the generator that goes on after them."""

    terms: Tensor
    weights: Weights
    generator: torch.Generator


@dataclass(frozen=True)
class BlockSampler:
    """Estimates each example's loss under the posterior. `margins` runs the prior's network."""

    posterior: GaussianNetwork
    margins: Margins
    voters: Voters
    blocks: Blocks
    averaged: bool
    seed: int
    deadline: Deadline

    def __call__(self, points: Tensor, y: Tensor, first_row: int) -> Tensor:
        """Sums over the whole blocks from `first_row` on, whose points have shape (N, n, ...).

        The three sums are of an example's loss (r, g or the interval loss), and of its terms in
        a and in TV of Theorem 7, which mean something only for the averaged-max risk. If time
        runs out, each example has the highest loss, which only loosens the bound.
        """
        size = self.blocks.size
        passes = self.blocks.passes
        n = points.shape[1]
        used = 1 if self.averaged else n
        inputs = size * used * points[0, 0].numel()
        width = max(1, min(_STACK_WEIGHTS // self.posterior.size, _STACK_INPUTS // inputs))
        count = len(y) // size

        total = torch.zeros((), dtype=torch.float64)
        loss_sums = torch.zeros(len(y), used, dtype=torch.float64)
        times_worst = torch.zeros_like(loss_sums)
        done = 0
        for stack in self._stacks(first_row * passes, count * passes, width):
            done += len(stack.terms)
            rows = (stack.terms % count)[:, None] * size + torch.arange(size)
            if self.averaged:
                # One perturbation at random has the same expected loss as the mean over all n.
                x = points[rows, torch.randint(n, rows.shape, generator=stack.generator)]
            else:
                x = points[rows].flatten(1, 2)
            margins = self.margins.stacked(
                within_logits(stack.weights), x, y[rows].repeat_interleave(used, 1)
            )
            losses = voter_loss(margins, self.voters).cpu().double().view(-1, used)
            worst, which = losses.max(1)
            total += worst.sum()
            loss_sums.index_add_(0, rows.flatten(), losses)
            times_worst.index_put_((rows.flatten(), which), total.new_ones(()), accumulate=True)
        if done < count * passes:
            return total.new_tensor([len(y), len(y), 0])
        a = loss_sums.amax(1).sum() / passes
        tv = (1 - (times_worst / passes).square().sum(1)).sum()
        return torch.stack([total / passes, a, tv])

    def _stacks(self, offset: int, draws: int, width: int) -> Iterator[_Stack]:
        """The draws in order, `width` at a time, until the deadline.

        Drawing is most of the work and uses one core, so threads draw the next stacks while the
        caller runs one. Each has its own seed, so the number of threads changes no result.
        """
        # Consecutive seeds, since torch keeps only 32 bits of one and hashes would collide.
        seed = derive_seed("monte carlo", self.seed) + offset

        @torch.no_grad()
        def draw(start: int) -> _Stack:
            terms = torch.arange(start, min(start + width, draws))
            generator = torch.Generator().manual_seed(seed + start)
            return _Stack(terms, self.posterior.draw(generator, len(terms)), generator)

        ready = {}
        due = 0
        starts = range(0, draws, width)
        for start, stack in in_parallel(draw, starts, self.deadline.share(), _MAX_THREADS):
            ready[start] = stack
            while due in ready:
                yield ready.pop(due)
                due += width
