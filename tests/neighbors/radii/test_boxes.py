import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_robust import KernelModule, KNNModule
from lightning_robust.neighbors.radii import box_proofs, dispatch
from tests.neighbors.oracles import ORDERS, check_witnesses, grid_radii, sample

MODELS = {
    "1-NN": lambda metric: KNNModule(1, metric),
    "4-NN": lambda metric: KNNModule(4, metric),
    "9-NN": lambda metric: KNNModule(9, metric),
    "gaussian": lambda metric: KernelModule(0.1, "gaussian", metric),
    "wide": lambda metric: KernelModule(0.3, "gaussian", metric),
    "exponential": lambda metric: KernelModule(0.1, "exponential", metric),
    "wide exponential": lambda metric: KernelModule(0.3, "exponential", metric),
    "compact": lambda metric: KernelModule(
        0.3, lambda u: (1 - u).clamp(min=0), metric, non_increasing=True
    ),
}
norms = st.sampled_from(list(ORDERS))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=12)
@given(seed=st.integers(0, 999), d=st.integers(1, 3), metric=norms, norm=norms)
def test_brackets_close_and_hold_a_grid_search(name, seed, d, metric, norm):
    points, labels, x = sample(seed, 40, d, classes=2 + seed % 2, queries=2)
    model = MODELS[name](metric).fit(points, labels)
    y = model.predict(x).numpy()
    radii = model.robust_radii(x, y, norm, (0, 1), tolerance=1e-3)
    check_witnesses(model, x, y, radii)
    on_grid = grid_radii(model, x, y, norm, 0, 1, {1: 4001, 2: 101, 3: 21}[d])
    assert (radii.lower.numpy() <= on_grid).all()
    assert (radii.upper <= radii.lower + 1e-3).all()


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=20)
@given(seed=st.integers(0, 999), d=st.integers(1, 3), metric=norms, integers=st.booleans())
def test_no_point_of_a_proved_box_is_misclassified(name, seed, d, metric, integers):
    points, labels, low = sample(seed, 30, d, 2 + seed % 2, integers, queries=150)
    model, rng = MODELS[name](metric).fit(points, labels), np.random.default_rng(seed)
    sides = 0.5 ** rng.integers(2, 8, low.shape)
    inside = low[:, None] + sides[:, None] * rng.integers(0, 5, (len(low), 30, d)) / 4
    predicted = model.predict(inside.reshape(-1, d)).reshape(len(low), -1).numpy()
    weighting, proofs = model._fitted().weighting, 0
    for y in np.unique(labels):
        safe = box_proofs.proved_safe(weighting, labels, y, np.arange(30), low, low + sides)
        assert (predicted[safe] == y).all()
        proofs += safe.sum()
    assert proofs > 0 or integers


@pytest.mark.parametrize("metric", ORDERS)
@pytest.mark.parametrize("seed", range(3))
def test_ties_may_leave_a_bracket_open_but_never_wrong(metric, seed, monkeypatch):
    monkeypatch.setitem(dispatch.BOXES, 2, 5000)
    points, labels, x = sample(seed, 40, 2, integers=True, queries=3)
    model = KNNModule(3, metric).fit(points, labels)
    y = model.predict(x).numpy()
    radii = model.robust_radii(x, y, "linf", (0, 1))
    check_witnesses(model, x, y, radii)
    assert (radii.lower.numpy() <= grid_radii(model, x, y, "linf", 0, 1, 65)).all()


@pytest.mark.parametrize("name", ["9-NN", "gaussian", "compact"])
def test_leaving_distant_points_out_changes_no_proof(name, monkeypatch):
    points, labels, low = sample(0, 300, 2, queries=200)
    weighting = MODELS[name]("l2").fit(points, labels)._fitted().weighting
    proofs = []
    for pairs in (10**9, 1000):
        monkeypatch.setattr(box_proofs, "MAX_PAIRS", pairs)
        proofs.append(box_proofs.proved_safe(weighting, labels, 1, np.arange(300), low, low + 0.01))
    assert 0 < proofs[0].sum() < 200
    assert (proofs[0] == proofs[1]).all()


@pytest.mark.parametrize("name", MODELS)
def test_far_from_the_origin_and_without_a_box(name):
    points, labels, x = sample(3, 50, 2, queries=3)
    model = MODELS[name]("l2").fit(points, labels)
    y = model.predict(x)
    near = model.robust_radii(x, y)
    far = model.fit(points + 1e4, labels).robust_radii(x + 1e4, y)
    np.testing.assert_allclose(far.lower, near.upper, atol=1.1e-4)
    np.testing.assert_allclose(far.upper, near.lower, atol=1.1e-4)
