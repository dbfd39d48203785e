"""Proofs of one example by splitting neurons: one system, and a search for each open group."""

import math
from functools import partial

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.branch.ascent import Objective, Parameters
from lightning_robust.networks.verification.branch.folding import Folded, fold
from lightning_robust.networks.verification.branch.parts import GroupSearch
from lightning_robust.networks.verification.branch.problem import Problem
from lightning_robust.networks.verification.branch.refinement import most_important, refine
from lightning_robust.networks.verification.branch.search import ROOT_STEPS
from lightning_robust.networks.verification.branch.system import Goals, Layer, System
from lightning_robust.networks.verification.branch.tree import Tree, batch_width
from lightning_robust.networks.verification.branch.work import (
    Pace,
    cost_of_folding,
    cost_of_passes,
    cost_of_planes,
)
from lightning_robust.networks.verification.linear.bounds import Bounds
from lightning_robust.networks.verification.linear.relaxations import Range
from lightning_robust.networks.verification.linear.steps import Step

_NEGLECT = 1e-4
_FIRST_STEPS = 12
_ROWS_AT_ONCE = 64
_LINEAR_SHARE = 0.3  # About what the linear pass had cost, as a share of the first turn.
_BYTES_A_TERM = 32
_FEW_NEURONS = 40  # A tree over so few ends soon, however slowly its bound rises until then.
# The shares of the work that go to the hidden ranges, while that pays and while it does not.
_REFINING, _TRYING = 0.7, 0.1
_SHALLOW_TRIAL = 0.2
_WORTH_A_FOLD = 0.93  # Ranges that shrink to this share are worth a new system, and new trees.
_LAYER_WORTH_A_FOLD = 0.8
_DEEP = 4  # Layers.


class NeuronSplitting:
    """What it finds goes to the problem. Its trees last from one `run` to the next.

    Attributes:
        exhausted: Whether more work cannot lead to a proof.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._known: dict[Step, Range] = {}
        self._neglect = _NEGLECT
        self._pays = True
        self._folds = 0
        self._pace = Pace()
        self._folded: Folded | None = None
        self._searches: dict[int, GroupSearch] = {}
        self._groups = problem.groups[:0]
        self._importance = problem.margins[:0]
        self.exhausted = False

    @property
    def bytes(self) -> int:
        if self._folded is None:
            return 0
        searches = sum(search.bytes for search in self._searches.values())
        return _BYTES_A_TERM * self._folded.system.terms + searches

    def release(self) -> None:
        """Give up the system and the trees for their memory. The hidden ranges stay."""
        self._folded = None
        self._searches = {}

    def remaining(self, spent: float) -> float:
        """The work that a proof is likely to need still."""
        margins = self._problem.margins
        paces = [each.pace for group, each in self._searches.items() if margins[group] <= 0]
        likely = sum(pace.remaining for pace in paces if pace.is_known) or self._pace.remaining
        is_small = self._folded is not None and self._folded.system.size <= _FEW_NEURONS
        # While new ranges keep replacing the trees, those say little about the end.
        return min(
            likely, spent * (1 if is_small else 3 if self._folds > 1 and self._pays else math.inf)
        )

    def run(self, work: float, deadline: Deadline) -> float:
        """It returns about the work done, which can be more than it was given."""
        first = float(self._problem.margins.min())
        spent = self._turn(work, deadline)
        if not self._pace.is_known:
            self._pace.record(spent * _LINEAR_SHARE, first)
        self._pace.record(spent, float(self._problem.margins.min()))
        return spent

    def _turn(self, work: float, deadline: Deadline) -> float:
        problem = self._problem
        share, is_new = 0.0, self._folded is None
        if self._folded is None:
            self._fold(deadline)
        elif len(self._folded.system.layers) > 1:
            share = _REFINING if self._pays else _TRYING
            if self._pays and self._folds == 1 and len(self._folded.system.layers) < _DEEP:
                share = _SHALLOW_TRIAL
            self._refine(share * work, deadline)
        if self._folded is None:
            return work
        system = self._folded.system
        root = ROOT_STEPS * (cost_of_planes(system) + cost_of_passes(system, 2, 1))
        if is_new and cost_of_folding(system) > work:  # Other examples may be nearer a proof.
            return 2 * cost_of_folding(system)
        work = max(work, 2 * root)
        turn = deadline.share(steps=(1 - share) * work)
        while self._folded is not None and not (problem.is_decided or turn.expired):
            group = problem.worst_group(self._groups)
            if group is None:  # These groups are proved, and the next ones need their own rows.
                self.release()
            else:
                self._search(self._folded, group, turn, deadline)
        return work

    def _search(self, folded: Folded, group: int, turn: Deadline, deadline: Deadline) -> None:
        if group not in self._searches:
            rows = folded.rows.pick((self._groups == group).nonzero()[:, 0])
            look_at = partial(self._look_at, folded, rows)
            width = batch_width(folded.system, self._problem.room)
            self._searches[group] = GroupSearch(folded.system, rows, width, look_at)
        search = self._searches[group]
        # Halves would be left behind with ranges that are soon to be outdated.
        search.run(turn, deadline, may_halve=not (self._pays and len(folded.system.layers) > 1))
        self._problem.raise_group(group, search.bound)
        if search.bound > 0:
            del self._searches[group]
        elif search.stuck:
            self.exhausted = folded.whole or not self._neglect
            self._neglect = 0
            self.release()

    def _fold(self, deadline: Deadline) -> None:
        """Fold the network for the worst groups, and give all their rows a first ascent."""
        problem = self._problem
        self.release()
        bounds = Bounds(problem.program, problem.enclosure, deadline, self._known)
        self._known = {step: z[0] for step, z in bounds.ranges.items()}
        problem.raise_rows(bounds.row_bounds(problem.weights[None], problem.offsets[None])[0])
        if problem.is_decided or deadline.expired:
            return
        if not problem.margins.min().isfinite():  # The bounds have overflowed.
            self.exhausted = True
            return
        rows = problem.rows_of_worst_groups(_ROWS_AT_ONCE)
        weights, offsets = problem.weights[rows], problem.offsets[rows]
        folded = fold(bounds, weights, offsets, self._neglect, problem.memory)
        if folded is None:
            return
        system = folded.system
        start = Parameters.first(system, problem.offsets.new_zeros(0, len(rows)))
        objective = Objective(folded.rows, folded.rows.pick(slice(0)))
        tree = Tree(system, objective, start, _FIRST_STEPS)
        problem.raise_rows(
            torch.full_like(problem.offsets, -math.inf).index_copy(0, rows, tree.bounds)
        )
        self._importance = tree.latest.importance()
        self._groups = problem.groups[rows]
        self._folds += 1
        self._folded = folded

    def _refine(self, work: float, deadline: Deadline) -> None:
        """Layer by layer, since each one's ranges are only as tight as those before it."""
        assert self._folded is not None
        steps = [layer.step for layer in self._folded.system.layers[1:]]
        # In a deep network, the last layers seem important only for the first ones' slack.
        weights = [1] * len(steps)
        if len(steps) + 1 < _DEEP:
            weights = most_important(self._folded.system, self._importance, work)[1:]
        self._pays = is_stale = False
        for done, step in enumerate(steps):
            if self._folded is None:
                return
            system = self._folded.system
            depth = next((at for at, each in enumerate(system.layers) if each.step is step), 0)
            if not (depth and weights[done]):
                continue
            share = max(work, 0) * weights[done] / sum(weights[done:])
            work -= refine(system, depth, self._importance, share, self._problem.room, deadline)
            layer = system.layers[depth]
            self._remember(system, layer)
            is_stale |= self._slack_left(system, layer.neurons) < _LAYER_WORTH_A_FOLD
            # A new system passes the gain on to all later layers, more cheaply than ascent does.
            if is_stale and cost_of_folding(system) < 3 * share:
                self._fold_again(deadline)
                is_stale = False
        if self._folded is None:
            return
        if is_stale or self._slack_left(self._folded.system, slice(None)) < _WORTH_A_FOLD:
            self._fold_again(deadline)

    def _remember(self, system: System, layer: Layer) -> None:
        known = self._known[layer.step]
        known.low[layer.places] = system.neurons.low[layer.neurons]
        known.high[layer.places] = system.neurons.high[layer.neurons]

    def _slack_left(self, system: System, neurons: slice) -> float:
        importance = self._importance[neurons]
        return float(importance @ system.slack_left()[neurons, 0].float() / importance.sum())

    def _fold_again(self, deadline: Deadline) -> None:
        """A search that has come far goes on with the old system."""
        kept = {group: each for group, each in self._searches.items() if each.is_divided}
        self._fold(deadline)
        self._searches = kept if self._folded else {}
        self._pays = True

    def _look_at(self, folded: Folded, rows: Goals, points: Tensor) -> bool:
        """The system picks the likeliest of these points, and the network judges it."""
        if folded.system.unit.low is not None:
            points = points / points.norm(dim=0).clamp(min=1)
        values = folded.system.evaluate(points.float()).double()
        margins = (rows.coefficients.T @ values + rows.floor[:, None]).amax(0)
        least, column = margins.nan_to_num(math.inf).min(0)
        return bool(least <= 0) and self._problem.look_at(folded.point(points[:, column])[None])
