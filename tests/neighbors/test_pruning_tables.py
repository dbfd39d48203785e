import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist

from lightning_robust import KNNModule, Threat, prune
from lightning_robust.neighbors.conflicts import graph, sweep
from tests.neighbors.test_pruning import (
    METRICS,
    assert_separated_and_maximal,
    largest_by_exhaustion,
)

BUDGETS = {
    "amount": {"change": "25%", "integer": False},
    "age": {"change": 1.5, "integer": True, "min": 18},
    "debt": {"up": 2, "max": 5, "integer": False},
    "term": {"down": 2},
    "housing": {"one_of": ["rent", "own"]},
}


def loans(rng, n):
    columns = {
        "amount": rng.choice([-4.0, 3, 4, 5], n),
        "age": rng.integers(18, 22, n),
        "debt": rng.choice([0, 2, 3, 5, math.nan], n),
        "term": rng.integers(3, size=n),
        "housing": rng.choice(["rent", "own", "rent", "own", "parents", None], n),
        "sex": rng.choice(["f", "m"], n, p=[0.8, 0.2]),
    }
    return pd.DataFrame(columns)


def reachable(row, radius):
    """For each column, the values on a grid of sixteenths that the row can take."""
    grid = np.arange(-160, 400) / 16

    def between(low, high):
        return set(grid[(low <= grid) & (grid <= high)])

    switches = radius >= 1 and row.housing in ("rent", "own")
    return {
        "amount": between(*sorted(row.amount * (1 + way * radius / 4) for way in (-1, 1))),
        "age": {age for age in range(18, 30) if abs(age - row.age) <= 1.5 * radius},
        "debt": between(row.debt, min(5, row.debt + 2 * radius)) or {"missing"},
        "term": set(range(row.term - int(2 * radius), row.term + 1)),  # Its type keeps it whole.
        "housing": {"rent", "own"} if switches else {str(row.housing)},
        "sex": {row.sex},
    }


def conflicts(x, y, radius):
    rows, joined = [reachable(row, radius) for row in x.itertuples()], y[:, None] != y
    for name in x:
        values = set().union(*(row[name] for row in rows))
        takes = np.array([[value in row[name] for value in values] for row in rows], dtype=float)
        joined &= takes @ takes.T > 0
    return joined


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([0, 0.5, 1, 2]), st.integers(2, 4))
def test_budgets_equal_exhaustive_search(seed, radius, classes):
    rng = np.random.default_rng(seed)
    x, y = loans(rng, 12), rng.integers(classes, size=12)
    pruning = prune(x, y, Threat.from_budgets(BUDGETS, radius))
    joined = conflicts(x, y, radius)
    assert_separated_and_maximal(pruning, joined)
    assert pruning.kept == largest_by_exhaustion(joined) == 12 * pruning.ceiling


@pytest.mark.parametrize("radius", [0.5, 1])
@pytest.mark.parametrize("max_edges", [0, 10**8], ids=["tree", "sweep"])
def test_budgets_drop_as_many_as_scipy_matches(radius, max_edges, monkeypatch):
    monkeypatch.setattr(graph, "MAX_EDGES", max_edges)
    monkeypatch.setattr(sweep, "BLOCK_PAIRS", 300)
    rng = np.random.default_rng(0)
    x, y = loans(rng, 250), rng.integers(2, size=250)
    pruning = prune(x, np.array(["bad", "good"])[y], Threat.from_budgets(BUDGETS, radius))
    joined = conflicts(x, y, radius)
    assert_separated_and_maximal(pruning, joined)
    matched = maximum_bipartite_matching(csr_array(joined[y == 0][:, y == 1])) >= 0
    assert 10 < pruning.dropped == matched.sum()


@pytest.mark.parametrize(
    ("budget", "values", "kept"),
    [
        (1, [0, 2], 1),
        ({"up": 1}, [0, 2], 2),
        ({"up": 1}, [0, 1], 1),
        ({"change": 0.5, "integer": True}, [0, 1], 2),
        ({"change": 1.9, "integer": True}, [0, 3], 2),
        ({"one_of": [0, 2]}, [0, 2], 1),
        ({"one_of": [0, 2]}, [0, 1], 2),
        (1, [math.nan, 0], 2),
        (1, [math.nan, math.nan], 1),
    ],
)
def test_rows_conflict_exactly_when_they_share_a_valid_row(budget, values, kept):
    assert prune(values, [0, 1], Threat.from_budgets({0: budget})).kept == kept


@pytest.mark.parametrize("norm", METRICS)
@pytest.mark.parametrize("radius", [0, 1, 50])
def test_a_ball_moves_neither_categories_nor_missing_values(norm, radius):
    rng = np.random.default_rng(0)
    x, y = loans(rng, 300), rng.integers(2, size=300)
    kinds = np.array([f"{row.housing} {row.sex} {math.isnan(row.debt)}" for row in x.itertuples()])
    numbers = x.iloc[:, :4].fillna(0)
    joined = (cdist(numbers, numbers, METRICS[norm]) <= 2 * radius) & (kinds[:, None] == kinds)
    assert_separated_and_maximal(prune(x, y, Threat(norm, radius)), joined & (y[:, None] != y))


def test_a_module_prunes_under_budgets_that_name_its_columns():
    x = pd.DataFrame({"debt": [0, 1, 0.5], "age": [30, 30, 31]})
    threat = Threat.from_budgets({"debt": {"up": 1}})
    pruning = KNNModule(prune=threat).fit(x, [0, 1, 1]).pruning
    assert (pruning.keep.tolist(), pruning.threat) == ([True, False, True], threat)
    with pytest.raises(ValueError, match="unknown column 'det'"):
        prune(x, [0, 1, 1], Threat.from_budgets({"det": 1}))


def test_bounds_for_each_feature_are_checked():
    x, threat = np.array([[0, 5], [1, 6]]), Threat("l2", 1, (0, [1, 6]))
    assert prune(x, [0, 1], threat).kept == 1
    with pytest.raises(ValueError, match="feature 0"):
        prune(x[:, ::-1], [0, 1], threat)


def test_the_ceiling_prints_rounded_up():
    assert "0.8334" in str(prune(np.arange(6) // 1.5, [0, 1, 0, 0, 0, 0], Threat("linf", 0)))
