import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_robust import KNNModule
from lightning_robust.neighbors.radii import dispatch
from tests.neighbors.oracles import ORDERS, check_witnesses, knn_radius, sample, yang_split


@pytest.mark.slow
@pytest.mark.parametrize("norm", ORDERS)
@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    k=st.integers(2, 5),
    classes=st.integers(2, 3),
    bounds=st.sampled_from([None, (0, 1)]),
)
def test_brackets_hold_the_minimum_over_all_sets_of_neighbours(norm, seed, k, classes, bounds):
    points, labels, x = sample(seed, 8, 4, classes, queries=1)
    model = KNNModule(k).fit(points, labels)
    y = model.predict(x).numpy()
    radii = model.robust_radii(x, y, norm, bounds, tolerance=1e-7)
    check_witnesses(model, x, y, radii)
    expected = knn_radius(points, labels, x[0], y[0], k, norm, bounds)
    assert radii.lower.item() - 1e-7 <= expected <= radii.upper.item() + 1e-7
    assert radii.exact.all() or classes > 2


@pytest.mark.slow
@pytest.mark.parametrize("k", [2, 3, 5])
@pytest.mark.parametrize("integers", [False, True])
def test_cells_agree_with_boxes(k, integers):
    # Constant features change no radius, but send the same problem to the other method.
    points, labels, x = sample(k, 60, 2, integers=integers, queries=8)
    model = KNNModule(k).fit(points, labels)
    y = model.predict(x)
    flat = model.robust_radii(x, y, "l2", (0, 1))
    points, x = (np.c_[a, np.zeros((len(a), 2))] for a in (points, x))
    padded = model.fit(points, labels).robust_radii(x, y, "l2", (0, 1))
    check_witnesses(model, x, y, padded)
    assert (padded.lower <= flat.witness_distance).all()
    assert (flat.lower <= padded.witness_distance).all()
    assert integers or (padded.upper - flat.lower < 1.1e-4).all()


def test_a_time_budget_closes_what_the_fixed_effort_left_open(monkeypatch):
    monkeypatch.setattr(dispatch, "CELLS", 0)
    points, labels, x = sample(0, 100, 6, queries=8)
    model = KNNModule(3).fit(points, labels)
    y = model.predict(x)
    quick = model.robust_radii(x, y, "l2")
    patient = model.robust_radii(x, y, "l2", time_budget=300)
    assert (quick.upper - quick.lower).max() > 1e-2
    assert (patient.upper - patient.lower).max() <= 1e-4
    assert (quick.lower <= patient.lower).all()
    assert quick.upper.mean() < 1.1 * patient.upper.mean()  # the attack alone


@pytest.mark.slow
@pytest.mark.parametrize(("name", "published"), [("diabetes", 0.078), ("breast-cancer", 0.204)])
def test_upper_bounds_are_below_the_published_ones(real_data, name, published):
    points, labels, x, y = yang_split(real_data, name)
    model = KNNModule(3).fit(points, labels)
    right = np.flatnonzero(model.predict(x).numpy() == y)[:100]
    assert model.robust_radii(x[right], y[right], "linf").upper.mean() <= published
