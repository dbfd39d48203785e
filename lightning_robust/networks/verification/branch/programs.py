"""One subproblem solved precisely, which decides the leaves that ascent cannot.

The solvers only propose multipliers, so their tolerances cannot make a proof false.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

from lightning_robust.networks.verification.branch.ascent import Relaxation
from lightning_robust.networks.verification.branch.duality import Goals, split_ranges
from lightning_robust.networks.verification.branch.system import System

# The price of breaking a row by its whole range, as a multiple of the goal's range. With it an
# empty subproblem still has multipliers, and they prove a large bound. The solver can lose
# precision at a high price, and then gets the next one.
_PENALTIES = (1e7, 1e5, 1e3)
_NUMERICAL_TROUBLE = 4


class Solution(NamedTuple):
    """Columns of multipliers, of inputs at the minimum, and of the relaxation's slack there."""

    multipliers: Tensor
    point: Tensor
    slack: Tensor | None = None


def solutions(
    system: System, goal: Goals, signs: Tensor, parameters: Tensor, seconds: float
) -> Iterator[Solution]:
    """First over the box. The ball that cuts it under L2 needs another solver."""
    if (found := _linear_program(system, goal, signs, seconds)) is not None:
        yield found
    if system.unit.low is not None and system.neurons:
        yield _smooth_ascent(system, goal, signs, parameters)


def _linear_program(system: System, goal: Goals, signs: Tensor, seconds: float) -> Solution | None:
    """Its variables are the inputs, the outputs h, the inputs z, and three errors of each row."""
    d, n = system.inputs, system.neurons
    low, high, cost, error, width = (
        part.flatten().numpy(force=True)
        for part in (
            *split_ranges(system, signs),
            goal.coefficients,
            system.error,
            system.high - system.low,
        )
    )
    ends = (-1, 1) if system.unit.low is None else (end[:, 0].cpu() for end in system.unit)  # type: ignore[index]
    floor, ceiling = (np.broadcast_to(end, d) for end in ends)
    zeros, unbounded, one = np.zeros(2 * n), np.full(2 * n, np.inf), sparse.eye_array(n)
    lowest = np.concatenate([floor, low.clip(0), low, -error, zeros])
    highest = np.concatenate([ceiling, high.clip(0), high, error, unbounded])
    if not (n and (scale := np.abs(cost) @ np.maximum(1, highest[: d + n])) > 0):
        return None

    rows = sparse.vstack([_padded(layer.matrix, d + n) for layer in system.layers])
    chord = np.where(low >= 0, 1, high.clip(0) / np.maximum(high - low, 1e-300))
    before = sparse.csr_array((n, d))
    triangle = sparse.block_array([[before, -one, one], [before, one, -sparse.diags_array(chord)]])
    for price in _PENALTIES:
        penalty = price / np.maximum(width, 1e-9)
        result = optimize.linprog(
            np.concatenate([cost / scale, zeros, penalty, penalty]),
            A_ub=_padded(triangle, d + 5 * n),
            b_ub=np.concatenate([zeros[:n], -chord * low.clip(max=0)]),
            A_eq=sparse.hstack([rows, -one, one, one, -one]),
            b_eq=-np.concatenate([layer.offset for layer in system.layers]),
            bounds=np.stack([lowest, highest], 1),
            options={"time_limit": seconds, "dual_feasibility_tolerance": 1e-10},
        )
        if result.status != _NUMERICAL_TROUBLE:
            break
    if not result.success:
        return None
    point, h, z, _ = np.split(result.x, [d, d + n, d + 2 * n])
    parts = (-scale * result.eqlin.marginals, point, h - z.clip(0))
    return Solution(*(torch.from_numpy(part).to(goal.floor)[:, None] for part in parts))


def _padded(matrix: sparse.sparray, columns: int) -> sparse.csr_array:
    rows = matrix.tocsr()
    return sparse.csr_array((rows.data, rows.indices, rows.indptr), (rows.shape[0], columns))


def _smooth_ascent(system: System, goal: Goals, signs: Tensor, parameters: Tensor) -> Solution:
    """Over a ball the bound is smooth in the prices, so L-BFGS converges on it."""
    relaxation = Relaxation(system, goal, signs)

    def negated(values: np.ndarray) -> tuple[float, np.ndarray]:
        bound = relaxation.bound(torch.tensor(values).to(goal.floor)[:, None])
        return -bound.item(), -relaxation.gradient()[:, 0].numpy(force=True)

    limits = optimize.Bounds(0, np.where(signs[:, 0].cpu() == 0, 1, 1e12))
    start = parameters[:, 0].double().nan_to_num(0).numpy(force=True)
    options = {"maxfun": 200, "ftol": 1e-13, "gtol": 1e-10}
    negated(optimize.minimize(negated, start, jac=True, bounds=limits, options=options).x)
    return Solution(relaxation.multipliers, relaxation.point)
