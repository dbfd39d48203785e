"""The Monte Carlo estimate of a drawn voter's mean loss, by blocks.

Each pass cuts S into equal blocks and draws a fresh network for each. The blocks' mean losses are
independent, lie in [0, 1], and their expectations average to the target.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_robust.attacks.base import check_count
from lightning_robust.certification.losses import Margins
from lightning_robust.stochastic.gaussian import GaussianNetwork
from lightning_robust.stochastic.votes import Voters, voter_loss

MAX_DRAWS = 10**8
# Networks are drawn in stacks of about this many weights, and run on this many input values.
_STACK_WEIGHTS = 2**22
_STACK_INPUTS = 2**18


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


@dataclass(frozen=True)
class BlockSampler:
    """Estimates each example's loss under the posterior."""

    posterior: GaussianNetwork
    margins: Margins
    voters: Voters
    blocks: Blocks
    averaged: bool

    def __call__(self, points: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Sums over whole blocks of examples, whose points have shape (N, n, ...).

        The three sums are of an example's loss (r, g or the interval loss), and of its terms in
        a and in TV of Theorem 7, which mean something only for the averaged-max risk.
        """
        size, passes, n = self.blocks.size, self.blocks.passes, points.shape[1]
        used = 1 if self.averaged else n
        inputs = size * used * points[0, 0].numel()
        width = max(1, min(_STACK_WEIGHTS // self.posterior.size, _STACK_INPUTS // inputs))
        count = len(y) // size

        total = torch.zeros((), dtype=torch.float64)
        loss_sums = torch.zeros(len(y), used, dtype=torch.float64)
        times_worst = torch.zeros_like(loss_sums)
        for start in range(0, count * passes, width):
            terms = torch.arange(start, min(start + width, count * passes))
            rows = (terms % count)[:, None] * size + torch.arange(size)
            if self.averaged:
                # One perturbation at random has the same expected loss as the mean over all n.
                x = points[rows, torch.randint(n, rows.shape, generator=generator)]
            else:
                x = points[rows].flatten(1, 2)
            weights = self.posterior.draw(generator, len(terms))
            margins = self.margins.stacked(weights, x, y[rows].repeat_interleave(used, 1))
            losses = voter_loss(margins, self.voters).cpu().double().view(-1, used)
            worst, which = losses.max(1)
            total += worst.sum()
            loss_sums.index_add_(0, rows.flatten(), losses)
            times_worst.index_put_((rows.flatten(), which), total.new_ones(()), accumulate=True)
        a = loss_sums.amax(1).sum() / passes
        tv = (1 - (times_worst / passes).square().sum(1)).sum()
        return torch.stack([total / passes, a, tv])
