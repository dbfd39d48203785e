"""One subproblem solved precisely, on the CPU, which decides the leaves that ascent cannot.

The solvers only propose multipliers, so their tolerances cannot make a proof false.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import optimize, sparse
from torch import Tensor

from lightning_robust.networks.verification.branch.ascent import Ascent, Objective, Parameters
from lightning_robust.networks.verification.branch.system import Goals, System

# The price of breaking a row by its whole range, as a multiple of the goal's range. With it an
# empty subproblem still has multipliers, and they prove a large bound. The solver can lose
# precision at a high price, and then gets the next one.
_PENALTIES = (1e7, 1e5, 1e3)
_NUMERICAL_TROUBLE = 4


class Solution(NamedTuple):
    """Multipliers and weights as `duality` takes them, and the inputs at the minimum.

    Attributes:
        slack: (n,). How far each ReLU's relaxed output lies above its real one there.
    """

    multipliers: Tensor
    weights: Tensor
    point: Tensor
    slack: Tensor | None = None


def solutions(
    system: System, rows: Goals, cells: Tensor, start: Parameters, seconds: float
) -> Iterator[Solution]:
    """For the largest of the rows. First over the box; the ball that cuts it needs other means."""
    found = _linear_program(system, rows, cells, seconds)
    if found is not None:
        yield found
    if system.unit.low is not None and system.size:
        yield _smooth_ascent(system, rows, cells, start)


def _flat(values: Tensor) -> np.ndarray:
    return values.flatten().numpy(force=True)


def _matrix(shape: tuple[int, int], *terms: tuple[ArrayLike, ...]) -> sparse.coo_array:
    """From triples of rows, columns and values, which broadcast."""
    parts = zip(*(np.broadcast_arrays(*triple) for triple in terms), strict=True)
    rows, columns, values = map(np.concatenate, parts)
    return sparse.coo_array((values.astype(float), (rows, columns)), shape)


def _linear_program(system: System, rows: Goals, cells: Tensor, seconds: float) -> Solution | None:
    """Its variables are the system's, each z, three errors of each row, and the largest row."""
    inputs, size = system.inputs, system.size
    cell = system.cells.pick(cells)
    neurons = system.neurons
    slope, middle, error = map(_flat, (neurons.slope, neurons.middle, neurons.error))
    goal = rows.coefficients.T.numpy(force=True)
    scale = (np.abs(goal) @ _flat(system.radii)).max()
    if not 0 < scale < np.inf:
        return None

    floor, ceiling = (-1, 1) if system.unit.low is None else map(_flat, system.unit)  # type: ignore[arg-type]
    free = np.full(size, np.inf)
    lowest = [np.broadcast_to(floor, inputs), -free, _flat(cell.low), -error, np.zeros(2 * size)]
    highest = [np.broadcast_to(ceiling, inputs), free, _flat(cell.high), error, free, free]
    limits = np.stack([np.r_[*lowest, -np.inf], np.r_[*highest, np.inf]], 1)

    own = np.arange(size)
    residual, z, errors = inputs + own, inputs + size + own, inputs + 2 * size + own
    count = len(limits)
    rows_terms = []
    for layer, matrix in zip(system.layers, system.rows, strict=True):
        values = matrix.dense_rows(slice(None)).numpy(force=True)
        neurons_of, columns = values.nonzero()
        rows_terms.append((neurons_of + layer.neurons.start, columns, values[neurons_of, columns]))
    signs = [(z, -1), (errors, 1), (errors + size, 1), (errors + 2 * size, -1)]
    equalities = _matrix((size, count), *rows_terms, *((own, *each) for each in signs))

    goals_of, columns = goal.nonzero()
    terms: list[tuple[np.ndarray, np.ndarray | int, np.ndarray | int]]
    terms = [(goals_of, columns, goal[goals_of, columns] / scale)]
    terms.append((np.arange(len(goal)), count - 1, -1))
    ends = [-_flat(rows.floor) / scale]
    lower_slope, lower_shift = _flat(cell.lower_slope), _flat(cell.lower_shift)
    # Each is side * (output - line) ≤ 0, where output = residual + slope * z + middle.
    for side, line_slope, line_shift in (
        (1, _flat(cell.upper_slope), _flat(cell.upper_shift)),
        (-1, lower_slope, lower_shift),
        (-1, np.where(_flat(system.is_relu), 1, lower_slope), lower_shift),
    ):
        places = sum(map(len, ends)) + own
        terms += [(places, residual, side), (places, z, side * (slope - line_slope))]
        ends.append(side * (line_shift - middle))
    inequalities = _matrix((len(goal) + 3 * size, count), *terms)
    widths = np.maximum(_flat(neurons.high - neurons.low), 1e-9)
    for price in _PENALTIES:
        result = optimize.linprog(
            np.r_[np.zeros(inputs + 3 * size), price / widths, price / widths, 1],
            A_ub=inequalities,
            b_ub=np.concatenate(ends),
            A_eq=equalities,
            b_eq=-_flat(neurons.offset),
            bounds=limits,
            options={"time_limit": seconds, "dual_feasibility_tolerance": 1e-10},
        )
        if result.status != _NUMERICAL_TROUBLE:
            break
    if not result.success:
        return None
    point, residuals, z, _ = np.split(result.x, [inputs, inputs + size, inputs + 2 * size])
    multipliers = np.zeros((size, system.ways, 1))
    multipliers[:, 0, 0] = -scale * result.eqlin.marginals
    weights = -result.ineqlin.marginals[: len(goal), None]
    slack = residuals + slope * z + middle - z.clip(0)
    parts = (multipliers, weights, point[:, None], slack)
    return Solution(*(torch.from_numpy(part).to(rows.floor) for part in parts))


def _smooth_ascent(system: System, rows: Goals, cells: Tensor, start: Parameters) -> Solution:
    """Over a ball the bound is smooth in the prices of each end, so L-BFGS converges on it."""
    ascent = Ascent(system, Objective(None, rows), cells)
    cell = system.cells.pick(cells)
    start = Parameters(*(part.double().nan_to_num(0) for part in start))

    def negated(values: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, above, below = torch.tensor(values).to(rows.floor).view(3, -1, 1)
        bound = ascent.bound(start._replace(slopes=slopes, prices=above - below))
        bound -= (above.minimum(below) * (cell.high - cell.low)).sum()
        z, slope_gradient = ascent.gradients()
        return -bound.item(), -_flat(torch.cat([slope_gradient, z - cell.high, cell.low - z]))

    first = _flat(torch.cat([start.slopes, start.prices.relu(), start.prices.neg().relu()]))
    limits = optimize.Bounds(0, np.repeat([1, 1e12, 1e12], system.size))
    options = {"maxfun": 200, "ftol": 1e-13, "gtol": 1e-10}
    negated(optimize.minimize(negated, first, jac=True, bounds=limits, options=options).x)
    return Solution(ascent.multipliers, start.weights, ascent.values[: system.inputs])
