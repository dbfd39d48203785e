"""The hot loops of the linear pass."""

import numpy as np

from lightning_robust.core.jit import jit
from lightning_robust.networks.verification.linear.layers import LANES, Wiring

# Products of this size fit the cache, and are too small for BLAS to start threads of its own.
_TILE = 64
_WORTH_BLAS = 20
# The allowance for rounding holds for any order of summation.
_REORDER = {"reassoc", "contract"}


@jit(fastmath=_REORDER)
def row_ranges(wiring: Wiring, start: int, stop: int, box: np.ndarray) -> np.ndarray:
    """Each row's middle, spread and magnitude, from those of the variables in `box`, (V, 3)."""
    result = np.empty((3, stop - start))
    for row in range(start, stop):
        middle = spread = size = 0.0
        for k in range(wiring.starts[row], wiring.starts[row + 1]):
            weight, column = wiring.weights[np.uint64(k)], np.uint32(wiring.columns[np.uint64(k)])
            middle += weight * box[column, 0]
            spread += abs(weight) * box[column, 1]
            size += abs(weight) * box[column, 2]
        result[0, row - start], result[1, row - start], result[2, row - start] = (
            middle,
            spread,
            size,
        )
    return result


@jit(fastmath=_REORDER)
def substitute(
    wiring: Wiring,
    top: int,
    targets: np.ndarray,
    factors: np.ndarray,
    lines: np.ndarray,
    ball: np.ndarray,
    kept: np.ndarray,
    recorded: np.ndarray,
    scratch: np.ndarray,
    allowance: float,
) -> np.ndarray:
    """Lower bounds on Σ factor * variable, for each row of `targets`. -1 stands for none.

    Args:
        wiring: The network.
        top: The index of the targets' layer, where the inputs are layer 0.
        targets, factors: (K, m).
        lines: (V, 4): each variable's lower and upper line over its row, without the row's offset.
        ball: (2, d) with the center and axes of an ellipsoid that holds the inputs, or (2, 0).
        kept: (V,): for a variable that is not to be substituted its column in `recorded`, else -1.
        recorded: (K, kept variables), which gets their coefficients.
        scratch: (V, LANES) of zeros, which it is again afterwards.
        allowance: After this many multiplications the remaining targets get NaN.
    """
    count, inputs = len(targets), wiring.edges[1]
    bounds, touched = np.full(count, np.nan), np.zeros(len(lines), np.bool_)
    dead = (lines[:, 0] == 0) & (lines[:, 1] == 0) & (lines[:, 2] == 0) & (lines[:, 3] == 0)
    dead &= kept < 0
    waiting, firsts = np.zeros((_TILE, LANES)), np.zeros(_TILE, np.int64)
    for block in range(0, count, LANES):
        if allowance < 0:
            break
        used = min(LANES, count - block)
        lanes = (used + 15) // 16 * 16
        for lane in range(used):
            for side in range(targets.shape[1]):
                target = targets[block + lane, side]
                if target >= 0:
                    scratch[target, lane] += factors[block + lane, side]
                    touched[target] = True
        total, in_ball, squares = np.zeros(lanes), np.zeros(lanes), np.zeros(lanes)
        for layer in range(top, -1, -1):
            if layer == 0:
                in_ball[:] = total
            held = leader = 0
            for variable in wiring.order[wiring.edges[layer] : wiring.edges[layer + 1]]:
                if not touched[variable]:
                    continue
                touched[variable] = False
                if kept[variable] >= 0:
                    for lane in range(used):
                        recorded[block + lane, kept[variable]] = scratch[variable, lane]
                        scratch[variable, lane] = 0
                    continue
                if held == _TILE or (held and wiring.pattern[variable] != wiring.pattern[leader]):
                    allowance -= _spread(
                        wiring, leader, firsts, waiting, held, lanes, scratch, dead, touched
                    )
                    held = 0
                if variable < inputs and ball.shape[1]:
                    center, axis = ball[0, variable], ball[1, variable]
                    for lane in range(lanes):
                        in_ball[lane] += scratch[variable, lane] * center
                        squares[lane] += (scratch[variable, lane] * axis) ** 2
                low_slope, low_shift, high_slope, high_shift = lines[variable]
                for lane in range(lanes):
                    a = scratch[variable, lane]
                    total[lane] += a * (low_shift if a > 0 else high_shift)
                    waiting[held, lane] = a * (low_slope if a > 0 else high_slope)
                    scratch[variable, lane] = 0
                if low_slope != 0 or high_slope != 0:
                    leader, firsts[held] = variable, wiring.starts[variable]
                    held += 1
            if held:
                allowance -= _spread(
                    wiring, leader, firsts, waiting, held, lanes, scratch, dead, touched
                )
        for lane in range(used):
            bound = total[lane]
            if ball.shape[1]:
                bound = max(bound, in_ball[lane] - np.sqrt(squares[lane]) * (1 + 1e-10))
            bounds[block + lane] = bound if np.isfinite(bound) else -np.inf
    return bounds


@jit(fastmath=_REORDER)
def _spread(
    wiring: Wiring,
    leader: int,
    firsts: np.ndarray,
    waiting: np.ndarray,
    held: int,
    lanes: int,
    scratch: np.ndarray,
    dead: np.ndarray,
    touched: np.ndarray,
) -> int:
    """Pass the coefficients of rows with the same columns on to those columns."""
    columns = wiring.columns[wiring.starts[leader] : wiring.starts[leader + 1]]
    live = 0
    for k in range(np.uint64(len(columns))):
        column = np.uint32(columns[k])
        if not dead[column]:
            touched[column] = True
            live += 1
    if held >= _WORTH_BLAS and 3 * live > 2 * len(columns):
        rows = np.ascontiguousarray(waiting[:held, :lanes])
        _add_by_tiles(wiring.weights, columns, firsts, rows, scratch, dead)
        return len(columns) * lanes * held
    padded = (held + 3) // 4 * 4
    firsts[held:padded], waiting[held:padded] = firsts[0], 0
    for row in range(0, held, 4):
        _add_four(wiring.weights, columns, firsts[row:], waiting[row:], lanes, scratch, dead)
    return len(columns) * lanes * padded


@jit(fastmath=_REORDER)
def _add_four(
    weights: np.ndarray,
    columns: np.ndarray,
    firsts: np.ndarray,
    rows: np.ndarray,
    lanes: int,
    scratch: np.ndarray,
    dead: np.ndarray,
) -> None:
    p0, p1 = np.uint64(firsts[0]), np.uint64(firsts[1])
    p2, p3 = np.uint64(firsts[2]), np.uint64(firsts[3])
    for k in range(np.uint64(len(columns))):
        column = np.uint32(columns[k])
        if dead[column]:
            continue
        w0, w1, w2, w3 = weights[p0 + k], weights[p1 + k], weights[p2 + k], weights[p3 + k]
        for lane in range(np.uint64(lanes)):
            scratch[column, lane] += (
                w0 * rows[0, lane] + w1 * rows[1, lane] + w2 * rows[2, lane] + w3 * rows[3, lane]
            )


@jit(fastmath=_REORDER)
def _add_by_tiles(
    weights: np.ndarray,
    columns: np.ndarray,
    firsts: np.ndarray,
    rows: np.ndarray,
    scratch: np.ndarray,
    dead: np.ndarray,
) -> None:
    for start in range(0, len(columns), _TILE):
        part = columns[start : start + _TILE]
        tile = np.empty((len(rows), len(part)))
        for row in range(len(rows)):
            source = weights[firsts[row] + start :]
            for k in range(np.uint64(len(part))):
                tile[row, k] = source[k]
        products = tile.T @ rows
        for k in range(len(part)):
            column = np.uint32(part[k])
            if not dead[column]:
                for lane in range(np.uint64(rows.shape[1])):
                    scratch[column, lane] += products[k, lane]
