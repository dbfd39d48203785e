"""Branch and bound on one example's margins, until they are proved or an error turns up."""

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch import programs
from lightning_robust.networks.verification.branch.budget import (
    Budget,
    cost_of_passes,
    cost_of_program,
)
from lightning_robust.networks.verification.branch.duality import Goals, proved_bounds
from lightning_robust.networks.verification.branch.folding import Folded
from lightning_robust.networks.verification.branch.tree import Tree, batch_width, most_promising

_LEAST_PATIENCE = 3
_ROUNDS_A_LOOK = 4


class MarginSearch:
    """Attributes:
    suspect: A point in the network's units at which the system has a margin below `alarm`.
    alarm: 0 at first, and then that margin.
    """

    def __init__(self, folded: Folded, known: Tensor, alarm: float, budget: Budget) -> None:
        self._folded, self._system, self._budget = folded, folded.system, budget
        self._goals = Goals.of(folded.margins, known)
        self._offsets = torch.from_numpy(folded.margins.offset).to(known)[:, None]
        self._patience = _LEAST_PATIENCE
        self.suspect: Tensor | None = None
        self.alarm = alarm
        self.tree = Tree(self._system, self._goals, known, budget)
        self._look_at(self.tree.points)

    @property
    def stuck(self) -> bool:
        """Whether a leaf that cannot be split has stayed open, so that this system has no proof."""
        return bool((self.tree.finished <= 0).any())

    def run(self, limit: float) -> None:
        frontier, width, rounds = self.tree.frontier, batch_width(self._system), 0
        while len(frontier) and self._budget.below(limit) and not self._over:
            # The worst leaves lead to errors. Going deep first keeps the frontier small.
            slots = frontier.slots
            places = frontier.first(width, -slots.depth if frontier.crowded else slots.bound)
            affordable = 4 * cost_of_program(self._system) < limit - self._budget.spent
            stalled = (slots.stalls[places] >= self._patience) & affordable
            hard = ((slots.choice[places] < 0) | stalled) & (slots.stalls[places] >= 0)
            if hard.any():
                for place in places[hard].split(1):
                    if self._budget.below(limit) and not self._over:
                        self._solve(place)
                continue
            self.tree.split(places)
            if (rounds := rounds + 1) % _ROUNDS_A_LOOK == 0:
                self._look_at(self.tree.points)

    @property
    def _over(self) -> bool:
        return self.suspect is not None or self.stuck

    def _solve(self, place: Tensor) -> None:
        """Bound a leaf precisely. If it stays open, -1 stalls mark it as due to be split."""
        system, budget, leaf = self._system, self._budget, self.tree.frontier.take(place)
        goal, signs = self._goals.pick(leaf.goal), leaf.signs.T
        bound, choice, seconds = leaf.bound, leaf.choice, budget.deadline.left
        for found in programs.solutions(system, goal, signs, leaf.parameters.T, seconds):
            budget.spent += cost_of_program(system)
            bound = bound.maximum(proved_bounds(system, goal, signs, found.multipliers))
            if bound > 0:
                break
            self._look_at(found.point)
            if found.slack is not None and system.unit.low is None:
                widest = most_promising(found.slack * (system.unstable & (signs == 0)))
                choice = torch.where(widest < 0, choice, widest)
        budget.spent += cost_of_passes(system, 10, 1)
        # Where ascent was about right, the next program waits longer.
        helped = bound > leaf.bound / 2
        self._patience = max(_LEAST_PATIENCE, self._patience + (-1 if helped else 1))
        stalls = torch.full_like(leaf.stalls, -1)
        self.tree.file(leaf._replace(bound=bound, choice=choice, stalls=stalls))

    def _look_at(self, points: Tensor) -> None:
        if self._system.unit.low is not None:
            points = points / points.norm(dim=0).clamp(min=1)
        values = self._system.evaluate(points.float()).to(self._offsets)
        margins = (self._goals.coefficients.T @ values + self._offsets).amin(0)
        self._budget.spent += cost_of_passes(self._system, 1, len(margins))
        least, column = margins.nan_to_num(torch.inf).min(0)
        if least <= self.alarm:
            self.alarm = least.item()
            self.suspect = self._folded.origin + self._folded.scale * points[:, column].cpu()
