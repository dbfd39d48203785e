"""Branch and bound over the neurons of one system."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.verification.branch import duality
from lightning_robust.networks.verification.branch.ascent import Ascent, Objective, Parameters
from lightning_robust.networks.verification.branch.cuts import Cuts
from lightning_robust.networks.verification.branch.frontier import Frontier, pick, twice
from lightning_robust.networks.verification.branch.system import System
from lightning_robust.networks.verification.branch.work import cost_of_passes
from lightning_robust.networks.verification.memory import values_at_once

# A child starts from its parent's parameters, so more subproblems pay better than more steps.
_CHILD_STEPS = 3
# With few neurons a split moves the minimiser far, and a batch costs little beyond its calls.
FEW_NEURONS, _STEPS_FOR_FEW = 100, 10
_CHILD_RATE = 1.0
_CHECKED_EVERY = 4  # An open leaf's bound proves nothing yet, so few levels get the exact check.
_STALL = 0.02  # A split stalls if it closes less than this share of the way to 0.
_PRIOR = 1.0
_GROW, _SHRINK = 1.3, 0.4


class Leaves(NamedTuple):
    """One row for each.

    Attributes:
        goal: The goal that it bounds.
        bound: What is proved of that goal, on the inputs where the neurons lie in these cells.
        estimate: What the ascent made of it.
        cells: (n,), int8.
        slopes, shares, prices, weights: The `Parameters` that its children start from.
        choice: The neuron to split next, or -1 if none can be.
        promise: What that split is thought to gain.
        depth: The number of splits.
        stalls: How many splits in a row have barely raised its estimate.
        rate: That of its children's ascent. It falls where steps only overshoot.
    """

    goal: Tensor
    bound: Tensor
    estimate: Tensor
    cells: Tensor
    slopes: Tensor
    shares: Tensor
    prices: Tensor
    weights: Tensor
    choice: Tensor
    promise: Tensor
    depth: Tensor
    stalls: Tensor
    rate: Tensor

    @classmethod
    def roots(cls, parameters: Parameters, rate: float) -> "Leaves":
        size, count = parameters.slopes.shape
        goal = torch.arange(count, device=parameters.slopes.device)
        bound = torch.full_like(goal, -torch.inf, dtype=torch.float64)
        cells = goal.new_zeros(count, size, dtype=torch.int8)
        zeros = torch.zeros_like(goal)
        start = stored(parameters).values()
        counts = (zeros, zeros.float(), zeros, zeros, zeros.float() + rate)
        return cls._make([goal, bound, bound.float(), cells, *start, *counts])

    @property
    def parameters(self) -> Parameters:
        parts = (self.slopes, self.shares, self.prices, self.weights)
        return Parameters(*(part.float().T.contiguous() for part in parts))


def stored(parameters: Parameters) -> dict[str, Tensor]:
    """As leaves keep them. A start for the ascent needs few digits of a share."""
    slopes, shares, prices, weights = (part.T.contiguous() for part in parameters)
    return {"slopes": slopes.half(), "shares": shares.half(), "prices": prices, "weights": weights}


class Tree:
    """Splits neurons until the goals are above 0. Its leaves always cover the whole region.

    Args:
        parameters: Where each goal's root starts, and takes `steps` steps from.
        cuts: Where to keep cuts, if the objective is one margin.

    Attributes:
        frontier: The leaves that are still open.
        finished: For each goal, the least bound of its other leaves.
        latest: The ascent on the latest batch.
        cost: The work that the latest batch took.
    """

    def __init__(
        self,
        system: System,
        objective: Objective,
        parameters: Parameters,
        steps: int,
        rate: float = 1.0,
        cuts: Cuts | None = None,
    ) -> None:
        self.system = system
        self.objective = objective
        self._cuts = cuts
        # For each neuron, what its splits have gained and what they had promised.
        self._gained, self._promised = parameters.slopes.new_zeros(2, system.size)
        roots = Leaves.roots(parameters, rate)
        self.finished = -roots.bound
        self.frontier = Frontier(roots)
        roots = self._bounded(roots, steps)
        self.file(roots._replace(rate=torch.full_like(roots.rate, _CHILD_RATE)))

    @property
    def bounds(self) -> Tensor:
        """What is proved of each goal."""
        slots = self.frontier.slots
        return self.finished.scatter_reduce(0, slots.goal, slots.bound, "amin")

    def split(self, places: Tensor) -> None:
        """Replace these leaves by their halves, or finish those that have nothing left to split."""
        parents = self.frontier.take(places)
        whole = parents.choice < 0
        self._finish(parents, whole)
        parents = pick(parents, ~whole)
        if not len(parents.goal):
            return
        steps = _CHILD_STEPS if self.system.size > FEW_NEURONS else _STEPS_FOR_FEW
        children = self._bounded(self._halves(parents), steps)
        gains = (children.estimate.clamp(max=0).view(2, -1) - parents.estimate).nan_to_num(0, 0, 0)
        gains.clamp_(min=0)
        self._gained.index_add_(0, parents.choice, gains.prod(0).sqrt() + gains.mean(0) / 4)
        self._promised.index_add_(0, parents.choice, parents.promise)
        self.file(children)

    def learn(self, cells: Tensor, proof: duality.Proof) -> None:
        """Keep as cuts the splits that the proofs of these leaves (n, B) need."""
        if self._cuts is not None:
            self._cuts.learn(cells, duality.needed_cells(self.system, proof, cells))

    def close_by_cuts(self, places: Tensor) -> bool:
        """Finish those of these leaves that a later cut has excluded, and say if there were any."""
        if not self._cuts:
            return False
        closed = places[self._cuts.apply(self.frontier.slots.cells[places].T.long())[1]]
        leaves = self.frontier.take(closed)
        self.file(leaves._replace(bound=torch.full_like(leaves.bound, duality.BARELY)))
        return len(closed) > 0

    def file(self, leaves: Leaves) -> None:
        closed = leaves.bound > 0
        self._finish(leaves, closed)
        self.frontier.add(pick(leaves, ~closed))

    def _finish(self, leaves: Leaves, which: Tensor) -> None:
        self.finished.scatter_reduce_(0, leaves.goal, leaves.bound.where(which, torch.inf), "amin")

    def _halves(self, parents: Leaves) -> Leaves:
        children = twice(parents)
        cell = parents.cells.gather(1, parents.choice[:, None])
        halves = torch.cat([2 * cell + 1, 2 * cell + 2])
        children.cells.scatter_(1, children.choice[:, None], halves)
        return children._replace(depth=children.depth + 1)

    def _bounded(self, leaves: Leaves, steps: int) -> Leaves:
        cells = leaves.cells.T.contiguous().long()
        bound = leaves.bound.clone()
        if self._cuts:
            cells, closed = self._cuts.apply(cells)
            bound.masked_fill_(closed, duality.BARELY)
            self.finished.clamp_(max=duality.BARELY)
        objective = self.objective.pick(leaves.goal)
        self.latest = Ascent(self.system, objective.float(), cells)
        best, estimate, rose = self.latest.ascend(leaves.parameters, steps, leaves.rate)

        checked = (estimate > 0) | (leaves.depth % _CHECKED_EVERY == 0)
        checked = (checked | (objective.goals is not None)).nonzero()[:, 0]
        if len(checked):
            proved = self._proved(objective.pick(checked), checked, cells, best.weights)
            bound[checked] = bound[checked].maximum(proved)
        self.cost = cost_of_passes(self.system, 2 * steps + 5, len(bound))
        self.cost += cost_of_passes(self.system, 5, len(checked))

        promise = functional.pad(self.latest.promise(), (0, 0, 1, 0))
        choice = (promise * self._trust(promise)).T.contiguous().argmax(1)
        estimate = estimate.nan_to_num(-1e30, 1e30, -1e30)
        return leaves._replace(
            bound=bound,
            estimate=estimate,
            cells=cells.char().T,
            choice=choice - 1,
            promise=promise.gather(0, choice[None])[0],
            stalls=(leaves.stalls + 1) * (estimate < (1 - _STALL) * leaves.estimate),
            rate=(leaves.rate * torch.where(rose, _GROW, _SHRINK)).clamp(0.01, _CHILD_RATE),
            **stored(best),
        )

    def _proved(
        self, objective: Objective, which: Tensor, cells: Tensor, weights: Tensor
    ) -> Tensor:
        """The exact bounds of some leaves of the latest batch."""
        cells = cells[:, which]
        goals = duality.combined(objective.goals, objective.rows, weights[:, which])
        proof = duality.prove(self.system, goals, cells, self.latest.multipliers[:, :, which])
        self.learn(cells, proof)
        return proof.bounds

    def _trust(self, promise: Tensor) -> Tensor:
        """(1 + n, 1): the share of its promise that a split of each neuron has kept so far."""
        tiny = torch.finfo(promise.dtype).tiny
        usual = self._gained.sum() / (self._promised.sum() + tiny)
        prior = _PRIOR * promise.amax(0).mean() + tiny
        kept = (self._gained + 1.5 * usual * prior) / (self._promised + prior)
        return functional.pad(kept.nan_to_num(0, 0, 0) + 1e-6, (1, 0))[:, None]


def batch_width(system: System, room: float) -> int:
    """How many leaves to split at once: this share of what fills a core's cache, or a device."""
    fitting = values_at_once(system.radii) // (2 * system.size + system.inputs // 4 + 128)
    return max(1, int(room * max(32, fitting // 16 * 16)))
