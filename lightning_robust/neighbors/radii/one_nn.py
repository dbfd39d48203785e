"""Exact radii of Euclidean 1-NN: the distance to the nearest Voronoi cell of another class."""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.threads import in_parallel
from lightning_robust.neighbors.cells.constraints import Query
from lightning_robust.neighbors.cells.search import Nearest, make_query, nearest_cell, solve
from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.radii import attack
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KNNWeights

METHOD = "Voronoi cells"
# How far past the boundary to aim. The first survives float32; the next suit thin cells, coarse
# coordinates, and cells that only touch the box.
DEPTHS = (4e-7, 4e-9, 4e-11, 0.0, 4e-5, 4e-3)
THREADED_VALUES = 200_000  # on smaller training sets threads only contend for the interpreter

T = TypeVar("T")
R = TypeVar("R")


class Cell(NamedTuple):
    row: int
    query: Query
    targets: list[int]
    distance: float


def one_nn_radii(problem: Problem, weighting: KNNWeights, rows: np.ndarray) -> None:
    for part in chunks(len(rows), len(problem.vote.points)):
        if not problem.deadline.expired:
            _solve_batch(problem, weighting, rows[part])


def _solve_batch(problem: Problem, weighting: KNNWeights, rows: np.ndarray) -> None:
    labels = problem.vote.labels
    threaded = problem.vote.points.size > THREADED_VALUES and torch.get_num_threads() > 1
    distances = weighting.index.distances(problem.x[rows])

    @cache
    def sides(label: int) -> tuple[np.ndarray, np.ndarray]:
        is_rival = problem.is_error(labels, label)
        return np.flatnonzero(~is_rival), np.flatnonzero(is_rival)

    def search(at: int) -> tuple[Query, Nearest]:
        row = rows[at]
        own, rivals = sides(problem.y[row])
        q = make_query(weighting.index, problem.balls, row, distances[at], own, problem.slack[row])
        if len(rivals) == 0:
            return q, Nearest(math.inf, math.inf, -1)
        return q, nearest_cell(q, rivals, problem.cutoff, problem.deadline)

    lower = np.zeros(len(rows))
    solved = np.zeros(len(rows), bool)
    cells = []
    for at, (q, nearest) in _each(search, range(len(rows)), problem.deadline, threaded):
        lower[at] = nearest.lower
        solved[at] = nearest.lower == nearest.distance
        if nearest.target >= 0:
            cells.append(Cell(rows[at], q, [nearest.target], nearest.distance))
    # Witnesses come first, since a run that is resumed does not return to a solved row.
    enter_cells(problem, cells, threaded)
    problem.raise_lower(rows[lower > 0], lower[lower > 0], METHOD)
    attack.walk_to_rivals(problem, problem.open(rows[~problem.is_reached(rows, lower)]))
    if problem.deadline.expired:
        solved &= problem.is_reached(rows, lower) | ~problem.is_open(rows)
    problem.raise_lower(rows[solved], lower[solved], METHOD, solved=True)


def enter_cells(problem: Problem, cells: list[Cell], threaded: bool = False) -> None:
    """Offer a point just inside each cell, solving again with a margin on every constraint."""

    def inside(depth: float, cell: Cell) -> np.ndarray:
        q = cell.query._replace(slack=0.0) if cell.query.slack else cell.query
        normal = q.points[cell.targets[-1]] - q.points[q.pool[0]]
        steepness = problem.balls.gain(normal) or problem.extent
        margin = 2 * steepness * depth * max(cell.distance, min(1.0, problem.extent))
        return q.x + solve(q, cell.targets, 2 * cell.distance + problem.extent, margin).step

    for depth in DEPTHS:
        if not cells:
            return
        # A cell that was found in time gets its first try, which is quick beside the search.
        found = list(_each(partial(inside, depth), cells, Deadline(), threaded))
        cells = [cell for cell, _ in found]
        rows = np.array([cell.row for cell in cells])
        problem.offer(rows, np.array([point for _, point in found]))
        if problem.deadline.expired:
            return
        reached = problem.is_reached(rows, np.array([cell.distance for cell in cells]))
        cells = list(compress(cells, ~reached))


def _each(
    work: Callable[[T], R], items: Iterable[T], deadline: Deadline, threaded: bool
) -> Iterable[tuple[T, R]]:
    if threaded:
        return in_parallel(work, items, deadline)
    return ((item, work(item)) for item in items if not deadline.expired)
