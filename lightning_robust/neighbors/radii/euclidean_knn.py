"""Euclidean k-NN: an attack on cells, and an exhaustive search that proves lower bounds.

The vote is lost only where `need` rivals are nearer than all but `spare` points of the own class.
Each choice of those rivals and excused points is a convex cell.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from lightning_robust.core.deadline import Deadline
from lightning_robust.neighbors.cells.constraints import Query
from lightning_robust.neighbors.cells.search import make_query, pair_bounds, solve
from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.radii.closed_form import losing_counts, smallest
from lightning_robust.neighbors.radii.one_nn import METHOD, Cell, enter_cells
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KNNWeights

STARTS = 12
PULLS = (0.02, 0.1, 0.25, 0.5, -0.1)  # shares of the way from a cell back to the input
MAX_EXHAUSTIVE_K = 200  # it recurses k deep, and is hopeless long before


class _Rival(NamedTuple):
    """A class that wins where `need` of its members are nearer than all but `spare` others."""

    members: np.ndarray
    origins: np.ndarray  # the members that the attack starts from
    spare: int
    need: int


def search_cells(problem: Problem, weighting: KNNWeights, row: int, effort: Deadline) -> None:
    labels = problem.vote.labels
    y = problem.y[row]
    distances = weighting.index.distances(problem.x[row, None])[0]

    def query(blocking: np.ndarray) -> Query:
        blockers = np.flatnonzero(blocking)
        slack = problem.slack[row]
        return make_query(weighting.index, problem.balls, row, distances, blockers, slack)

    rivals = np.flatnonzero(labels != y)
    starts = rivals[smallest(distances[rivals], STARTS)]
    for rival_class in dict.fromkeys(labels[starts]):
        spare, need = losing_counts(weighting.k, wins_ties=y < rival_class)
        members = np.flatnonzero(labels == rival_class)
        if len(members) >= need:
            rival = _Rival(members, starts[labels[starts] == rival_class], spare, need)
            _attack(problem, row, query(labels != rival_class), rival)

    spare, need = losing_counts(weighting.k, wins_ties=y == labels.min())
    q = query(labels == y)
    if len(q.blockers) <= spare or not problem.is_open(row) or problem.deadline.expired:
        return
    end = min(problem.evidence.distances[row], problem.cutoff)
    bounds = _rival_bounds(q, rivals, spare, end)
    order = bounds.argsort()
    problem.raise_lower(row, min(bounds[order[need - 1]], end), METHOD)
    if weighting.k > MAX_EXHAUSTIVE_K:
        return
    # The cost grows steeply with the radius, so smaller radii come first and cost little.
    start = problem.evidence.lower[row]
    for cutoff in [start + (end - start) * share for share in (0.2, 0.4, 0.6, 0.8)] + [end]:
        search = _Exhaustive(q, row, need, cutoff, effort)
        complete = search.run(rivals[order], bounds[order], spare)
        if search.best is not None:
            enter_cells(problem, [search.best])
        if not complete:
            return
        problem.raise_lower(row, search.cutoff, METHOD, solved=search.best is not None)
        if search.best is not None:
            return


def _attack(problem: Problem, row: int, q: Query, rival: _Rival) -> None:
    """Solve the cell that is likeliest at each of a few points, then the cells around the best."""
    local = 200 + 8 * rival.need
    members = rival.members[smallest(q.distances[rival.members], local)]
    blockers = q.blockers[smallest(q.distances[q.blockers], local)]
    member_points = q.points[members] - q.x
    blocker_points = q.points[blockers] - q.x
    origins = q.points[rival.origins] - q.x
    steps = [np.zeros_like(q.x), *origins, *(origins / 2)]
    if math.isfinite(problem.evidence.distances[row]):
        steps.append(problem.evidence.points[row] - q.x)
    best = None
    tried = set()
    rng = np.random.default_rng(0)
    cutoff = (
        1.5 * problem.evidence.distances[row]
    )  # a slightly worse cell may lead on to a better one
    while steps and not problem.deadline.expired:
        step = steps.pop()[None]
        targets = members[smallest(cdist(step, member_points)[0], rival.need)].tolist()
        excused = blockers[smallest(cdist(step, blocker_points)[0], rival.spare)]
        key = (frozenset(targets), frozenset(excused))
        if key in tried:
            continue
        tried.add(key)
        loose = q._replace(excused=np.zeros_like(q.excused))
        loose.excused[excused] = True
        bound, found, _ = solve(loose, targets, cutoff)
        if bound < cutoff:
            best = Cell(row, loose, targets, bound)
            cutoff = bound * (1 - 1e-9)
            noise = rng.normal(size=(8, len(found))) * 0.2 * math.sqrt(np.mean(found**2))
            steps += [*(0.9 * found + noise), *(found * (1 - pull) for pull in PULLS)]
    if best is not None and best.distance < problem.evidence.distances[row]:
        enter_cells(problem, [best])


def _rival_bounds(q: Query, rivals: np.ndarray, spare: int, cutoff: float) -> np.ndarray:
    """How far each rival is from being nearer than all but `spare` blockers, at least."""
    blockers = q.blockers[smallest(q.distances[q.blockers], 2 * spare + 4)]
    bounds = np.empty(len(rivals))
    for part in chunks(len(rivals), len(blockers)):
        pairs = pair_bounds(q, rivals[part], blockers, float(cutoff))
        bounds[part] = np.partition(pairs, -spare - 1)[:, -spare - 1]
    return bounds


class _Exhaustive:
    """Finds the nearest cell below a cutoff, depth first.

    A cell that is too far can only come nearer by excusing a blocker that its bound rests on.
    """

    def __init__(self, q: Query, row: int, need: int, cutoff: float, effort: Deadline) -> None:
        self.q = q
        self.row = row
        self.need = need
        self.cutoff = cutoff
        self.effort = effort
        self.best: Cell | None = None
        self._complete = True

    def run(self, rivals: np.ndarray, bounds: np.ndarray, spare: int) -> bool:
        """Search the rivals, sorted by their bounds. Returns whether the effort sufficed."""
        viable: list[int] = []
        for z, bound in zip(rivals, bounds, strict=True):
            if bound >= self.cutoff or not self._complete:
                break
            if self._visit([z], viable, spare, frozenset()):
                viable = [z, *viable]
        return self._complete

    def _visit(
        self, targets: list[int], others: Sequence[int], spare: int, kept: frozenset[int]
    ) -> bool:
        """Search the cells with these targets, and say whether the targets alone are in reach."""
        self._complete = self._complete and self.effort.spend(1 + len(self.q.x) / 50)
        if not self._complete:
            return False
        bound, _, core = solve(self.q, targets, self.cutoff)
        reached = bound < self.cutoff
        missing = self.need - len(targets)
        if reached and missing:
            for j in range(len(others) - missing + 1):
                if self._complete:
                    self._visit([*targets, others[j]], others[j + 1 :], spare, kept)
            return True
        if reached:
            frozen = self.q._replace(excused=self.q.excused.copy())
            self.best = Cell(self.row, frozen, targets, bound)
            self.cutoff = bound
        for blocker in set(core.tolist()) - kept if spare else ():
            self.q.excused[blocker] = True
            reached |= self._visit(targets, others, spare - 1, kept)
            self.q.excused[blocker] = False
            kept |= {blocker}
        return reached
