"""Exact radii of Euclidean 1-NN: the distance to the nearest Voronoi cell of another class."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_robust.neighbors.cells.constraints import Query
from lightning_robust.neighbors.cells.search import make_query, nearest_cell, solve
from lightning_robust.neighbors.index import chunks
from lightning_robust.neighbors.radii import attack
from lightning_robust.neighbors.radii.brackets import OVERSHOOT, Brackets
from lightning_robust.neighbors.weights import KNNWeights

# How far past the boundary to aim. The first survives float32; the next suit thin cells, coarse
# coordinates, and cells that only touch the box.
DEPTHS = (4e-7, 4e-9, 4e-11, 0.0, 4e-5, 4e-3)
THREADED_VALUES = 200_000  # on smaller training sets threads only contend for the interpreter


class Cell(NamedTuple):
    row: int
    query: Query
    targets: list[int]
    distance: float


def one_nn_radii(brackets: Brackets, weighting: KNNWeights, rows: np.ndarray) -> None:
    points, labels = brackets.vote.points, brackets.vote.labels

    @cache
    def sides(label: int) -> tuple[np.ndarray, np.ndarray]:
        return np.flatnonzero(labels == label), np.flatnonzero(labels != label)

    def nearest(row: int, distances: np.ndarray) -> Cell | None:
        own, rivals = sides(brackets.y[row])
        if len(rivals) == 0:
            brackets.lower[row] = math.inf
            return None
        q = make_query(weighting.index, brackets.balls, row, distances, own)
        brackets.lower[row], target = nearest_cell(q, rivals, brackets.cutoff)
        return None if target < 0 else Cell(row, q, [target], brackets.lower[row])

    brackets.solved[rows] = True
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        each = threads.map if points.size > THREADED_VALUES else map
        for part in chunks(len(rows), len(points)):
            sides.cache_clear()
            found = each(nearest, rows[part], weighting.index.distances(brackets.x[rows[part]]))
            enter_cells(brackets, [cell for cell in found if cell], each)
    attack.walk_to_rivals(brackets, brackets.open(rows[~brackets.met(rows)]))


def enter_cells(brackets: Brackets, cells: list[Cell], each: Callable[..., Any] = map) -> None:
    """Offer a point just inside each cell, solving again with a margin on every constraint."""

    def inside(cell: Cell, depth: float) -> np.ndarray:
        q = cell.query
        normal = q.points[cell.targets[-1]] - q.points[q.pool[0]]
        steepness = brackets.balls.gain(normal) or brackets.extent
        margin = 2 * steepness * depth * max(cell.distance, min(1.0, brackets.extent))
        return q.x + solve(q, cell.targets, 2 * cell.distance + brackets.extent, margin).step

    for depth in DEPTHS:
        if not cells:
            break
        rows = np.array([cell.row for cell in cells])
        brackets.offer(rows, np.array(list(each(inside, cells, [depth] * len(cells)))))
        reached = np.array([cell.distance for cell in cells]) + OVERSHOOT * brackets.unit(rows)
        cells = list(compress(cells, brackets.upper[rows] > reached))
