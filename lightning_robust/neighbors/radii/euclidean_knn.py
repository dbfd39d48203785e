"""Euclidean k-NN: an attack on cells, and an exhaustive search that proves lower bounds.

The vote is lost only where `need` rivals are nearer than all but `spare` points of the own class.
Each choice of those rivals and excused points is a convex cell.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from lightning_robust.core.progress import Effort
from lightning_robust.neighbors.cells.constraints import Query
from lightning_robust.neighbors.cells.search import make_query, pair_bounds, solve
from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.radii.brackets import Brackets
from lightning_robust.neighbors.radii.closed_form import losing_counts, smallest
from lightning_robust.neighbors.radii.one_nn import Cell, enter_cells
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


def search_cells(brackets: Brackets, weighting: KNNWeights, row: int, effort: Effort) -> None:
    labels, y = brackets.vote.labels, brackets.y[row]
    distances = weighting.index.distances(brackets.x[row, None])[0]

    def query(blocking: np.ndarray) -> Query:
        return make_query(weighting.index, brackets.balls, row, distances, np.flatnonzero(blocking))

    rivals = np.flatnonzero(labels != y)
    starts = rivals[smallest(distances[rivals], STARTS)]
    for rival_class in dict.fromkeys(labels[starts]):
        spare, need = losing_counts(weighting.k, wins_ties=y < rival_class)
        members = np.flatnonzero(labels == rival_class)
        if len(members) >= need:
            rival = _Rival(members, starts[labels[starts] == rival_class], spare, need)
            _attack(brackets, row, query(labels != rival_class), rival)

    spare, need = losing_counts(weighting.k, wins_ties=y == labels.min())
    q = query(labels == y)
    if len(q.blockers) <= spare or len(brackets.open(np.array([row]))) == 0:
        return
    end = min(brackets.upper[row], brackets.cutoff)
    bounds = _rival_bounds(q, rivals, spare, end)
    order = bounds.argsort()
    brackets.raise_lower(row, min(bounds[order[need - 1]], end))
    if weighting.k > MAX_EXHAUSTIVE_K:
        return
    # The cost grows steeply with the radius, so smaller radii come first and cost little.
    start = brackets.lower[row]
    for cutoff in [start + (end - start) * share for share in (0.2, 0.4, 0.6, 0.8)] + [end]:
        search = _Exhaustive(q, row, need, cutoff, effort)
        complete = search.run(rivals[order], bounds[order], spare)
        if search.best is not None:
            enter_cells(brackets, [search.best])
        if complete:
            brackets.raise_lower(row, search.cutoff)
        if not complete or search.best is not None:
            brackets.solved[row] = complete
            return


def _attack(brackets: Brackets, row: int, q: Query, rival: _Rival) -> None:
    """Solve the cell that is likeliest at each of a few points, then the cells around the best."""
    members, origins, spare, need = rival
    local = 200 + 8 * need
    members, blockers = (side[smallest(q.distances[side], local)] for side in (members, q.blockers))
    member_points, blocker_points = q.points[members] - q.x, q.points[blockers] - q.x
    steps = [np.zeros_like(q.x), *(q.points[origins] - q.x), *(q.points[origins] - q.x) / 2]
    if math.isfinite(brackets.upper[row]):
        steps.append(brackets.witness[row] - q.x)
    best, tried, rng = None, set(), np.random.default_rng(0)
    cutoff = 1.5 * brackets.upper[row]  # a slightly worse cell may lead on to a better one
    while steps:
        step = steps.pop()[None]
        targets = members[smallest(cdist(step, member_points)[0], need)].tolist()
        excused = blockers[smallest(cdist(step, blocker_points)[0], spare)]
        if (key := (frozenset(targets), frozenset(excused))) in tried:
            continue
        tried.add(key)
        loose = q._replace(excused=np.zeros_like(q.excused))
        loose.excused[excused] = True
        bound, found, _ = solve(loose, targets, cutoff)
        if bound < cutoff:
            best, cutoff = Cell(row, loose, targets, bound), bound * (1 - 1e-9)
            noise = rng.normal(size=(8, len(found))) * 0.2 * math.sqrt(np.mean(found**2))
            steps += [*(0.9 * found + noise), *(found * (1 - pull) for pull in PULLS)]
    if best is not None and best.distance < brackets.upper[row]:
        enter_cells(brackets, [best])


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

    def __init__(self, q: Query, row: int, need: int, cutoff: float, effort: Effort) -> None:
        self.q, self.row, self.need, self.cutoff, self.effort = q, row, need, cutoff, effort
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
        reached, missing = bound < self.cutoff, self.need - len(targets)
        if reached and missing:
            for j in range(len(others) - missing + 1):
                if self._complete:
                    self._visit([*targets, others[j]], others[j + 1 :], spare, kept)
            return True
        if reached:
            frozen = self.q._replace(excused=self.q.excused.copy())
            self.best, self.cutoff = Cell(self.row, frozen, targets, bound), bound
        for blocker in set(core.tolist()) - kept if spare else ():
            self.q.excused[blocker] = True
            reached |= self._visit(targets, others, spare - 1, kept)
            self.q.excused[blocker] = False
            kept |= {blocker}
        return reached
