"""The chord bound, against a vote that is computed here."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from lightning_robust import KernelModule, Threat, verify
from lightning_robust.neighbors.radii.kernel_margins import Kernel, Patches, margins
from tests.neighbors.oracles import ORDERS, check_witnesses, sample, yang_split


@settings(max_examples=200)
@given(
    st.integers(0, 10**6),
    st.booleans(),
    st.sampled_from([(np.inf, 1.0), (2, 2.0), (1, np.inf)]),
    st.sampled_from([0.05, 0.3, 2.0]),
    st.sampled_from([0.003, 0.05, 0.4]),
    st.sampled_from([1, 2, 5]),
)
def test_no_point_of_a_ball_has_less_than_the_bound(seed, gaussian, orders, h, radius, d):
    rng, (order, dual) = np.random.default_rng(seed), orders
    points, x = rng.random((12, d)), rng.random((1, d))
    steps = rng.normal(size=(2000, d))
    steps[:500] = np.sign(steps[:500])
    steps *= (
        radius * rng.uniform(0, 3, (2000, 1)).clip(max=1) / np.linalg.norm(steps, order, 1, True)
    )
    distances = cdist(x + steps, points).reshape(-1, 3, 4) / h
    scores = logsumexp(-(distances**2) / 2 if gaussian else -distances, axis=2)

    side, cut = np.full((1, d), radius), np.array([np.inf if order == np.inf else radius])
    reach = np.array([radius * d ** max(0, 0.5 - 1 / order)])
    kernel = Kernel(points, np.arange(12), np.array([0, 4, 8, 12]), h, gaussian)
    label = scores.mean(0).argmax()
    patches = Patches(x, -side, side, cut, dual, reach, steps[-1:] / 2)
    [bound] = margins(kernel, patches, np.array([label]))[0]
    least = (scores[:, [label]] - np.delete(scores, label, axis=1)).min()
    assert bound <= least or np.exp(-least) <= np.exp(-bound) + 1e-9
    assert bound > 0 or least < 0.5 or radius > h / 20


@pytest.mark.parametrize("kernel", ["gaussian", "exponential"])
@pytest.mark.parametrize("norm", ORDERS)
def test_brackets_are_narrow_in_six_dimensions(kernel, norm):
    points, labels, x = sample(0, 150, 6, classes=3, queries=20)
    model = KernelModule(0.25, kernel).fit(points, labels)
    y = model.predict(x).numpy()
    radii = model.robust_radii(x, y, norm)
    check_witnesses(model, x, y, radii)
    assert (radii.lower / radii.upper).median() > 0.7


@pytest.mark.parametrize(
    ("name", "h", "radius"), [("diabetes", 0.15, 0.03), ("australian", 0.4, 0.1)]
)
def test_the_published_tables_are_nearly_decided(real_data, name, h, radius):
    points, labels, x, y = yang_split(real_data, name)
    found = verify(KernelModule(h).fit(points, labels), x, y, Threat("linf", radius))
    assert found.upper - found.lower < 0.03
