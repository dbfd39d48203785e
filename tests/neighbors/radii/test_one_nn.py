from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from lightning_robust import KNNModule
from lightning_robust.neighbors.radii import one_nn
from tests.neighbors.oracles import ORDERS, check_witnesses, one_nn_radius, sample, yang_split


@pytest.mark.slow
@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("bounds", [None, (0, 1)])
@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    d=st.sampled_from([1, 2, 3, 6, 20]),
    classes=st.integers(2, 3),
    integers=st.booleans(),
    spread=st.sampled_from([1, 1.5]),
)
def test_radii_equal_one_program_per_opposite_point(
    norm, bounds, seed, d, classes, integers, spread
):
    points, labels, x = sample(seed, 20, d, classes, integers, queries=2)
    points = (points - 0.5) * spread + 0.5  # some training points outside the box
    model = KNNModule().fit(points, labels)
    y = model.predict(x).numpy()
    radii = model.robust_radii(x, y, norm, bounds)
    check_witnesses(model, x, y, radii)
    expected = [
        one_nn_radius(points, labels, *pair, norm, bounds) for pair in zip(x, y, strict=True)
    ]
    np.testing.assert_allclose(radii.lower, expected, atol=1e-7)
    # A cell may only touch the box, at a tie that it loses.
    assert radii.exact.all() or (integers and spread > 1 and bounds)


@pytest.mark.parametrize("norm", ORDERS)
def test_images_with_integer_pixels_and_more_blockers_than_the_first_pool(norm, monkeypatch):
    monkeypatch.setattr(one_nn, "THREADED_VALUES", 0)
    images, labels = load_digits(return_X_y=True)
    model = KNNModule().fit(images[:1500].reshape(-1, 8, 8), labels[:1500])
    radii = model.robust_radii(images[1500:].reshape(-1, 8, 8), labels[1500:], norm, (0, 16))
    check_witnesses(model, images[1500:], labels[1500:], radii)
    assert radii.exact.all()

    few = np.r_[np.flatnonzero(labels == 3)[:100], np.flatnonzero(labels == 8)[:8]]
    x = images[labels == 3][-1]
    radius = KNNModule().fit(images[few], labels[few]).robust_radii(x[None], [3], norm, (0, 16))
    expected = one_nn_radius(images[few], labels[few], x, 3, norm, (0, 16))
    assert radius.lower.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("d", [2, 30])
@pytest.mark.parametrize(("offset", "scale"), [(10_000, 1), (0, 1e-8), (0, 1e8)])
def test_radii_follow_shifts_and_scales_and_ignore_constant_features(norm, d, offset, scale):
    points, labels, x = sample(1, 200, d, queries=20)
    model = KNNModule().fit(points, labels)
    y = model.predict(x)
    expected = model.robust_radii(x, y, norm).lower
    points, x = (np.c_[a, np.ones(len(a))] * scale + offset for a in (points, x))
    radii = model.fit(points, labels).robust_radii(x, y, norm)
    check_witnesses(model, x, y, radii)
    assert radii.exact.all()
    np.testing.assert_allclose(radii.lower / scale, expected, atol=1e-8)


def test_of_duplicate_points_only_the_first_label_counts():
    assert KNNModule().fit([0, 2, 2, 6], [0, 0, 1, 1]).robust_radii([0], [0]).upper.item() == (
        pytest.approx(4)
    )
    assert KNNModule().fit([0, 2, 2, 6], [0, 1, 0, 1]).robust_radii([0], [0]).upper.item() == (
        pytest.approx(1)
    )
    assert KNNModule().fit([2, 2], [0, 1]).robust_radii([0], [0]).lower.isinf().all()


def test_witnesses_survive_float32():
    points, labels, x = (torch.tensor(a).float() for a in sample(0, 200, 5, queries=100))
    model = KNNModule().fit(points, labels)
    y = model.predict(x)
    assert (model.predict(model.robust_radii(x, y).witness.float()) != y).all()


@pytest.mark.parametrize(("name", "mean"), [("diabetes", 0.0317), ("breast-cancer", 0.1338)])
def test_published_mean_radii(real_data, name, mean):
    points, labels, x, y = yang_split(real_data, name)
    radii = KNNModule().fit(points, labels).robust_radii(x, y, "linf")
    assert radii.exact.all()
    assert radii.lower[radii.lower > 0].mean().item() == pytest.approx(mean, abs=5e-5)


@pytest.mark.parametrize("offset", [1e4, 1e6, 1.7e9])
def test_lower_bounds_stay_below_the_rational_radius_far_from_the_origin(offset):
    for points in offset + np.random.default_rng(0).random((40, 3, 2)):
        own, rival, x = (np.array([*map(Fraction, point)]) for point in points)
        lead = ((rival - x) ** 2).sum() - ((own - x) ** 2).sum()
        exact = max(0, lead / (2 * abs(rival - own).sum()))
        radii = KNNModule().fit(points[:2], [0, 1]).robust_radii(points[2:], [0])
        assert exact - 1e-6 <= Fraction(radii.lower.item()) <= exact
