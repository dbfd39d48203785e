"""Slow, plain answers to compare with, which share no code with the package."""

import itertools

import numpy as np
from scipy.optimize import linprog
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import MinMaxScaler

from tests.least_squares import nonnegative_solution

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}
SKLEARN_METRICS = {"linf": "chebyshev", "l2": "euclidean", "l1": "manhattan"}


def sample(seed, n, d, classes=2, integers=False, queries=6):
    """Training points, labels that follow the first feature loosely, and queries, in [0, 1]."""
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 5, (n + queries, d)) / 4 if integers else rng.random((n + queries, d))
    y = ((x[:n, 0] + rng.normal(0, 0.25, n)) * classes).clip(0, classes - 1).astype(int)
    return x[:n], y, x[n:]


def cell_distance(x, targets, blockers, norm, bounds):
    """The distance from x to where every target is as near as every blocker, by an LP or QP."""
    d = len(x)
    pairs = [(z - x, b - x) for z in targets for b in blockers]
    rows = [2 * (b - z) for z, b in pairs]
    limits = [b @ b - z @ z for z, b in pairs]
    if bounds is not None:
        rows += [*np.eye(d), *-np.eye(d)]
        limits += [*(bounds[1] - x), *(x - bounds[0])]
    rows, limits = np.reshape(rows, (-1, d)), np.array(limits)
    if (limits >= 0).all():
        return 0.0
    if norm == "l2":  # least distance programming (Lawson and Hanson)
        matrix, goal = -np.vstack([rows.T, limits]), np.eye(d + 1)[d]
        residual = matrix @ nonnegative_solution(matrix, goal) - goal
        return np.linalg.norm(residual[:d] / residual[d]) if residual[d] < -1e-9 else np.inf
    sizes = np.ones((d, 1)) if norm == "linf" else np.eye(d)
    extra = sizes.shape[1]
    matrix = np.block(
        [[rows, np.zeros((len(rows), extra))], [np.eye(d), -sizes], [-np.eye(d), -sizes]]
    )
    cost = np.r_[np.zeros(d), np.ones(extra)]
    result = linprog(cost, matrix, np.r_[limits, np.zeros(2 * d)], bounds=(None, None))
    return result.fun if result.status == 0 else np.inf


def one_nn_radius(points, labels, x, y, norm, bounds=None):
    points, first = np.unique(points, axis=0, return_index=True)
    own = labels[first] == y
    distances = (cell_distance(x, [z], points[own], norm, bounds) for z in points[~own])
    return min(distances, default=np.inf)


def knn_radius(points, labels, x, y, k, norm, bounds=None):
    """Try every set of k neighbours that votes for another class."""
    best = np.inf
    for chosen in map(list, itertools.combinations(range(len(points)), k)):
        if np.bincount(labels[chosen]).argmax() != y:
            rest = np.delete(points, chosen, axis=0)
            best = min(best, cell_distance(x, points[chosen], rest, norm, bounds))
    return best


def grid_radii(model, x, y, norm, low, high, steps):
    """The distance to the nearest error on a grid: never below the radius."""
    axes = [np.linspace(low, high, steps)] * x.shape[1]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, x.shape[1])
    predicted = model.predict(grid).numpy()
    return np.array(
        [
            np.linalg.norm(grid[predicted != label] - point, ORDERS[norm], axis=1).min(
                initial=np.inf
            )
            for point, label in zip(x, np.asarray(y), strict=True)
        ]
    )


def check_witnesses(model, x, y, radii):
    """Assert all that a Radii promises about its witnesses."""
    lower, upper, witness = radii.lower.numpy(), radii.upper.numpy(), radii.witness.numpy()
    found = np.isfinite(upper)
    assert (lower >= 0).all()
    assert (lower <= upper).all()
    assert np.isnan(witness[~found]).all()
    assert (model.predict(witness[found]).numpy() != np.asarray(y)[found]).all()
    distance = np.linalg.norm((witness - x)[found], ORDERS[radii.norm], axis=1)
    assert (distance >= upper[found] * (1 - 1e-12)).all()
    assert (distance <= upper[found] + 2.01e-6 * np.maximum(1, upper[found])).all()
    np.testing.assert_allclose(distance, radii.witness_distance.numpy()[found], rtol=1e-12)
    if radii.bounds is not None:
        assert (witness[found] == witness[found].clip(*radii.bounds)).all()


def yang_split(directory, name):
    """A LIBSVM table under the protocol of Yang et al. (2020)."""
    x, y = load_svmlight_file(str(directory / "tabular" / f"{name}.libsvm"))
    order = np.random.RandomState(0).permutation(len(y))
    x, y = x.toarray()[order], np.unique(y, return_inverse=True)[1][order]
    x = MinMaxScaler().fit(x[:-200]).transform(x)
    return x[:-200], y[:-200], x[-200:], y[-200:]
