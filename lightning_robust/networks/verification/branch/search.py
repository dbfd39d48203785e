"""A part of an example's region: planes and clipping at its root, and then a tree."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.branch import duality, programs, work
from lightning_robust.networks.verification.branch.ascent import Ascent, Objective, Parameters
from lightning_robust.networks.verification.branch.cells import WHOLE
from lightning_robust.networks.verification.branch.cuts import Cuts
from lightning_robust.networks.verification.branch.planes import Planes
from lightning_robust.networks.verification.branch.refinement import clip
from lightning_robust.networks.verification.branch.system import Goals, System
from lightning_robust.networks.verification.branch.tree import FEW_NEURONS, Tree, stored

ROOT_STEPS = 40
_LAST_ROOT_RATE = 0.15
_PLANE_RATE = 0.3
_LEAST_PATIENCE = 3
_ROUNDS_A_LOOK = 4
_TRIAL_ROUNDS, _TRIAL_LEAVES = 8, 16
_CLIP_GAIN = 0.85
_ADAPT_RATE = 0.15
_ADAPT_EVERY = 20  # In the costs of one step of the planes.
# A tree gets this share of its root's work, or more, before it is taken to be slow.
_TRIAL, _LEAST_TRIAL = 0.7, 0.2
_SLOW = 4.0  # Roots' worth of work that it is then expected to need.
_HALF_STEPS, _HALF_RATE = 20, 0.5


class Part:
    """Shows that the rows are nowhere all at most 0.

    Args:
        system: It is not changed, and gives the search its ranges whenever that goes on.
        width: How many leaves to split at once.
        look_at: It gets inputs of the system (inputs, B) that may be counterexamples, and says
            whether one is.

    Attributes:
        found: Whether the latest `run` met a counterexample.
        estimate: What the ascent made of its root.
        spent: Its work so far.
    """

    def __init__(
        self, system: System, rows: Goals, width: int, look_at: Callable[[Tensor], bool]
    ) -> None:
        self._width = width
        self._shared = system
        self._system = system.fork()
        self._objective = Objective(None, rows)
        self._look_at = look_at
        self._planes: Planes | None = None
        if system.unit.low is None and system.size:
            self._planes = Planes(self._system)
        count = len(rows.floor)
        self._root = Parameters.first(system, rows.floor.new_full((count, 1), 1 / count))
        self._root.shares.fill_(0.5 if self._planes else 0)
        self._tree: Tree | None = None
        self._ceiling = torch.inf
        self._patience = _LEAST_PATIENCE
        self._rounds = 0
        self._solving = self._splitting = 0.0
        self._floor = -torch.inf  # What was proved of the part that it is a half of.
        self._root_work = 0.0
        self._next_adapting = 0.0
        self._split = -1
        self.found = False
        self.estimate = -torch.inf
        self.spent = 0.0
        self.pace = work.Pace()

    @property
    def bound(self) -> float:
        """What is proved of the largest row."""
        if self._system.is_empty:
            return duality.BARELY
        own = -torch.inf if self._tree is None else min(self._tree.bounds.item(), self._ceiling)
        return max(own, self._floor)

    @property
    def is_slow(self) -> bool:
        """Whether its tree has had a trial, and would take longer than two parts."""
        tried = self.spent - self._root_work > max(_LEAST_TRIAL, _TRIAL * self._root_work)
        can_pay = self._split >= 0 and self._system.size > FEW_NEURONS
        return tried and can_pay and self.pace.remaining > _SLOW * self._root_work

    def halves(self) -> list["Part"]:
        """They start from its planes, its parameters and its ranges, and need new trees."""
        halves = []
        for system in self._system.halves(self._split):
            half = copy.copy(self)
            half._system, half._root, half._tree = system, self._root.clone(), None
            half._planes = self._planes and self._planes.copy_for(system)
            half._floor, half._split, half.spent = self.bound, -1, 0.0
            halves.append(half)
        return halves

    @property
    def stuck(self) -> bool:
        """Whether a leaf that cannot be split has stayed open, so that this system has no proof."""
        return self._tree is not None and self._tree.finished.item() <= 0

    @property
    def bytes(self) -> int:
        return 4 * self._system.terms + (0 if self._tree is None else self._tree.frontier.bytes)

    def run(self, turn: Deadline, deadline: Deadline, may_halve: bool) -> None:
        """Go on for the turn. The root is finished beyond it, unless the deadline passes."""
        self.found = False
        self._system.narrow_to(self._shared)
        if self._planes is not None:
            self._planes.install()
        if self._tree is None:
            self._start(turn, deadline)
            self._root_work = self.spent
        while not (turn.expired or self._is_over or (may_halve and self.is_slow)):
            self._round(turn)
        if self._planes is not None:
            self._planes.uninstall()

    @property
    def _is_over(self) -> bool:
        return self.found or self.bound > 0 or self.stuck

    def _start(self, turn: Deadline, deadline: Deadline) -> None:
        """Tighten the root by planes and by clipping, for as long as that pays."""
        is_half = self._floor > -torch.inf
        steps, rate = (_HALF_STEPS, _HALF_RATE) if is_half else (ROOT_STEPS, 1.0)
        gap, importance = self._ascend(steps, rate, turn, deadline)
        self._plant(turn)
        # Most trees are so small that they are done sooner than one clipping.
        for _ in range(0 if is_half else _TRIAL_ROUNDS):
            if self._is_over or deadline.expired or not 0 < self._open < _TRIAL_LEAVES:
                break
            self._round(turn)
        while not (self._is_over or deadline.expired) and gap > 0:
            self._ceiling = duality.BARELY
            self._spend(turn, clip(self._system, self._objective.rows, self._root, gap, importance))
            before = gap
            gap, importance = self._ascend(ROOT_STEPS // 2, 0.4, turn, deadline)
            self._plant(turn)
            if not gap < _CLIP_GAIN * before:
                break

    @property
    def _open(self) -> int:
        return 0 if self._tree is None else len(self._tree.frontier)

    def _spend(self, turn: Deadline, cost: float) -> None:
        turn.spend(cost)
        self.spent += cost

    def _ascend(
        self, steps: int, rate: float, turn: Deadline, deadline: Deadline
    ) -> tuple[float, Tensor]:
        """Move the root's parameters and the planes. It returns the gap to 0, and the promises."""
        system = self._system
        cells = torch.full_like(self._root.slopes, WHOLE, dtype=torch.int64)
        ascent = Ascent(system, self._objective.float(), cells)
        value = ascent.bound(self._root)
        ascent.prepare(self._root, value)
        top = value
        moving = [*self._root, *([] if self._planes is None else self._planes.shares)]
        best = [part.clone() for part in moving]
        for step in range(steps):
            if deadline.expired or (step % 4 == 0 and value.item() > 0):
                break
            now = rate * _LAST_ROOT_RATE ** (step / steps)
            ascent.step(self._root, now)
            if self._planes is not None:
                self._planes.lower_at(ascent.values[:, 0], _PLANE_RATE * now)
                self._spend(turn, work.cost_of_planes(system))
            value = ascent.bound(self._root)
            self._spend(turn, work.cost_of_passes(system, 2, 1))
            better = (value > top).to(value)
            for kept, latest in zip(best, moving, strict=True):
                kept.lerp_(latest, better)
            top = top.fmax(value)
        for kept, latest in zip(best, moving, strict=True):
            latest.copy_(kept)
        if self._planes is not None:
            self._planes.install()
        return -top.item(), ascent.promise()[:, 0]

    def _plant(self, turn: Deadline) -> None:
        self._tree = Tree(self._system, self._objective, self._root, 2, 0.1, Cuts(self._system))
        self.pace = work.Pace()
        self._next_adapting = self.spent + _ADAPT_EVERY * work.cost_of_planes(self._system)
        self._spend(turn, self._tree.cost)
        self.found = self._look_at(self._tree.latest.point)
        if len(self._tree.frontier):
            self._split = int(self._tree.frontier.slots.choice[0])
            self.estimate = float(self._tree.frontier.slots.estimate[0])

    def _round(self, turn: Deadline) -> None:
        assert self._tree is not None
        tree, frontier = self._tree, self._tree.frontier
        slots = frontier.slots
        places = frontier.worst(self._width, slots.estimate)
        worst = None if frontier.crowded else slots.estimate[places[0]].item()
        # A program knows no planes, so on a large system it is dearer and no better than ascent.
        is_cheap = work.cost_of_program(self._system) < 0.05
        stalled = (slots.stalls[places] >= self._patience) & is_cheap
        stalled &= self._solving <= self._splitting  # A batch of splits costs no more than one.
        hard = ((slots.choice[places] < 0) | stalled) & (slots.stalls[places] >= 0)
        if hard.any():
            if tree.close_by_cuts(places):
                return
            cost = self._solve(places[hard][:1], turn)
            self._solving += cost
        else:
            tree.split(places)
            cost = tree.cost
            self._splitting += cost
            self._rounds += 1
            if self._rounds % _ROUNDS_A_LOOK == 0:
                self.found = self._look_at(tree.latest.point)
            if self._planes is not None and self.spent > self._next_adapting:
                self._next_adapting = self.spent + _ADAPT_EVERY * work.cost_of_planes(self._system)
                self._planes.lower_at(tree.latest.values.mean(1), _ADAPT_RATE)
                self._planes.install()
        self._spend(turn, cost)
        self.pace.record(cost, worst)

    def _solve(self, place: Tensor, turn: Deadline) -> float:
        """Bound a leaf precisely. If it stays open, -1 stalls mark it as due to be split."""
        assert self._tree is not None
        system, rows = self._system, self._objective.rows
        leaf = self._tree.frontier.take(place)
        cells = leaf.cells.T.long()
        before = leaf.estimate
        bound, choice, cost = leaf.bound, leaf.choice, 0.0
        for found in programs.solutions(system, rows, cells, leaf.parameters, turn.left):
            cost += work.cost_of_program(system)
            goals = duality.combined(None, rows, found.weights)
            proof = duality.prove(system, goals, cells, found.multipliers)
            bound = bound.maximum(proof.bounds)
            if proof.bounds > leaf.estimate:
                start = Parameters.like(proof, system.cells.pick(cells), found.weights)
                leaf = leaf._replace(estimate=proof.bounds.float(), **stored(start))
            if bound > 0:
                self._tree.learn(cells, proof)
                break
            self.found |= self._look_at(found.point)
            if found.slack is not None and system.unit.low is None and system.size:
                slack = found.slack * (system.is_relu & system.open & (cells == WHOLE))[:, 0]
                choice = choice.where(slack.max() <= 0, slack.argmax())
        # Where ascent was about right, the next program waits longer.
        helped = bound > before / 2
        self._patience = max(_LEAST_PATIENCE, self._patience + (-1 if helped else 1))
        # A solver that the deadline cut short has shown nothing, so the leaf will get it again.
        stalls = leaf.stalls if turn.left == 0 else torch.full_like(leaf.stalls, -1)
        self._tree.file(leaf._replace(bound=bound, choice=choice, stalls=stalls))
        return cost + work.cost_of_passes(system, 5, 1)
