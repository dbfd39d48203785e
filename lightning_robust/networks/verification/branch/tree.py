"""Branch and bound on several goals over one system."""

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.ascent import Relaxation, first_parameters
from lightning_robust.networks.verification.branch.budget import Budget, cost_of_passes
from lightning_robust.networks.verification.branch.duality import Goals, proved_bounds
from lightning_robust.networks.verification.branch.frontier import Frontier, Subproblems
from lightning_robust.networks.verification.branch.system import System

# A child starts from its parent's parameters, so more subproblems pay better than more steps.
_ROOT_STEPS, _CHILD_STEPS = 16, 3
_BATCH_VALUES = 2**17
_STALL = 0.02  # A split stalls if it closes less than this share of the way to 0.


class Tree:
    """Splits ReLUs until the goals are above 0. Its leaves always cover the whole region.

    Attributes:
        frontier: The leaves that are still open.
        relaxed: Each goal's bound before any split.
        finished: For each goal, the least bound of its other leaves.
        points: The relaxed minimisers of the latest batch, in the system's inputs.
    """

    def __init__(self, system: System, goals: Goals, known: Tensor, budget: Budget) -> None:
        """`known` holds bounds on the goals that were proved before.

        The leaves are not raised to them, which would hide which leaf is worst and what helps it.
        """
        self.system, self.goals, self._known, self._budget = system, goals, known, budget
        self._quick_goals = Goals(*(part.float() for part in goals))
        self.finished = torch.full_like(known, torch.inf)
        index = torch.arange(len(known), device=known.device)
        signs = index.new_zeros(len(known), system.neurons, dtype=torch.int8)
        parameters = first_parameters(system, len(known)).T
        roots = Subproblems(index, known, signs, parameters, *[torch.zeros_like(index)] * 3)
        roots = self._bounded(roots._replace(bound=-self.finished), _ROOT_STEPS)
        self.frontier, self.relaxed = Frontier(roots), roots.bound
        self.file(roots)

    @property
    def bounds(self) -> Tensor:
        """What is proved of each goal."""
        slots = self.frontier.slots
        least = self.finished.scatter_reduce(0, slots.goal, slots.bound, "amin")
        return least.maximum(self._known)

    def split(self, places: Tensor) -> None:
        """Replace these leaves by their halves, or finish those that have nothing left to split."""
        parents = self.frontier.take(places)
        if (whole := parents.choice < 0).any():
            self._finish(parents.goal[whole], parents.bound[whole])
            parents = parents.pick(~whole)
        if parents.size:
            self.file(self._bounded(_halves(parents), _CHILD_STEPS))

    def file(self, leaves: Subproblems) -> None:
        closed = leaves.bound > 0
        self._finish(leaves.goal[closed], leaves.bound[closed])
        self.frontier.add(leaves.pick(~closed))

    def _finish(self, goals: Tensor, bounds: Tensor) -> None:
        self.finished.scatter_reduce_(0, goals, bounds, "amin")

    def _bounded(self, leaves: Subproblems, steps: int) -> Subproblems:
        system, signs = self.system, leaves.signs.T.contiguous()
        relaxation = Relaxation(system, self._quick_goals.pick(leaves.goal), signs)
        found = relaxation.ascend(leaves.parameters.T.contiguous(), steps if system.neurons else 0)
        self._budget.spent += cost_of_passes(system, 2 * steps + 10, leaves.size)
        self.points = found.point
        bound = proved_bounds(system, self.goals.pick(leaves.goal), signs, found.multipliers)
        return leaves._replace(
            bound=bound.maximum(leaves.bound),
            parameters=found.parameters.T,
            choice=most_promising(found.promise),
            stalls=(leaves.stalls + 1) * (bound < (1 - _STALL) * leaves.bound),
        )


def _halves(parents: Subproblems) -> Subproblems:
    children = Subproblems(*(torch.cat([part, part]) for part in parents))
    for signs, sign in zip(children.signs.chunk(2), (1, -1), strict=True):
        signs.scatter_(1, parents.choice[:, None], sign)
    children.parameters.scatter_(1, children.choice[:, None], 0)
    return children._replace(depth=children.depth + 1)


def most_promising(promise: Tensor) -> Tensor:
    """For each column the neuron of the greatest promise, or -1 if none has any."""
    return torch.nn.functional.pad(promise.T, (1, 0)).argmax(1) - 1


def batch_width(system: System) -> int:
    """How many leaves to split at once: enough to fill a core's cache, or a GPU."""
    values = _BATCH_VALUES * (1 if system.low.is_cpu else 32)
    return max(16, values // (2 * system.neurons + system.inputs + 128) // 16 * 16)
