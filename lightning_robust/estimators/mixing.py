"""Where one of several linear conditions must hold at each point, but none holds at all points.

A mixture of the conditions that is positive everywhere is a proof, and on a convex region there is
one whenever the claim is true (the minimax theorem). Kelley's cutting planes look for it.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from lightning_robust.estimators.job import Job

MAX_CUTS = 40

# From places among n rows and mixtures (m, K) to a lower bound (m,) on each mixture, the valid
# point (m, d) at which it is least, and the value (m, K) of each condition there.
Respond = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def best_mixtures(
    job: Job, rows: np.ndarray, radius: np.ndarray, count: int, respond: Respond
) -> np.ndarray:
    """(n,): the best lower bound found on a mixture of `count` conditions. It offers witnesses."""
    best = np.full(len(rows), -np.inf)
    left = np.arange(len(rows))
    mixtures = np.full((len(rows), count), 1 / count)
    points = np.empty((len(rows), 0, job.region.columns.count))
    values = np.empty((len(rows), 0, count))
    for _ in range(MAX_CUTS):
        if not len(left) or job.deadline.expired:
            break
        bounds, point, value = respond(left, mixtures)
        best[left] = np.maximum(best[left], bounds)
        points = np.concatenate([points, point[:, None]], axis=1)
        values = np.concatenate([values, value[:, None]], axis=1)
        solution = _solve_games(values)
        if solution is None:
            break
        mixtures, shares, upper = solution
        # No mixture is positive at all the points so far, so all conditions fail between them.
        lost = (upper <= 0) & (best[left] <= 0)
        own = job.region.values[rows[left]]
        between = own + np.einsum("ns,nsd->nd", shares, points - own[:, None])
        for tried in (between, point):
            valid = job.region[rows[left]].project(tried, radius[left])
            job.offer(rows[left[lost]], valid[lost])
        going = (best[left] <= 0) & ~lost
        left = left[going]
        mixtures = mixtures[going]
        points = points[going]
        values = values[going]
    return best


def _solve_games(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """For n games (n, S, K): the best mixtures of conditions (n, K), of points (n, S), and values.

    They are one linear program. Its answer only guides the search, and no proof rests on it.
    """
    games, points, count = values.shape
    scale = np.abs(values).max(axis=(1, 2), keepdims=True).clip(min=1e-300)
    # Each game's variables are its mixture, and then its value.
    blocks = np.concatenate([-values / scale, np.ones((games, points, 1))], axis=2)
    is_value = np.arange(count + 1) == count
    floors = np.tile(np.where(is_value, -np.inf, 0), games)
    result = linprog(
        -1.0 * np.tile(is_value, games),
        A_ub=sparse.block_diag(list(blocks), format="csr"),
        b_ub=np.zeros(games * points),
        A_eq=sparse.kron(sparse.eye(games), 1.0 * ~is_value[None], format="csr"),
        b_eq=np.ones(games),
        bounds=np.column_stack([floors, np.full(len(floors), np.inf)]),
    )
    if not result.success:
        return None
    found = result.x.reshape(games, count + 1)
    mixtures = found[:, :count].clip(min=0)
    shares = -result.ineqlin.marginals.reshape(games, points)
    return mixtures / mixtures.sum(axis=1, keepdims=True), shares, found[:, count]
