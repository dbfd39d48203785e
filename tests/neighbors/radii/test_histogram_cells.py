import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_robust import HistogramModule
from tests.neighbors.oracles import ORDERS, check_witnesses, sample


@pytest.mark.parametrize("bounds", [None, (0, 1), (-0.1, 1.1)])
@given(
    seed=st.integers(0, 999),
    d=st.integers(1, 4),
    k=st.sampled_from([1, 4, 100]),
    norm=st.sampled_from(list(ORDERS)),
)
def test_radii_equal_the_distance_to_the_nearest_wrong_tile(bounds, seed, d, k, norm):
    # Training points at the centres of 4^d tiles, so that no cell is smaller than a tile.
    points, labels, x = sample(seed, 40, d, classes=3)
    model = HistogramModule(k, root=(0, 1)).fit((points * 4).astype(int) / 4 + 1 / 8, labels)
    y = model.predict(x).numpy()
    radii = model.robust_radii(x, y, norm, bounds)
    check_witnesses(model, x, y, radii)
    ticks = np.arange(4) if bounds == (0, 1) else np.arange(-1, 5)
    tiles = np.array(list(itertools.product(ticks / 4 + 1 / 8, repeat=d)))
    gaps = np.linalg.norm((np.abs(tiles - x[:, None]) - 1 / 8).clip(0), ORDERS[norm], axis=2)
    gaps[model.predict(tiles).numpy() == y[:, None]] = np.inf
    np.testing.assert_allclose(radii.lower, gaps.min(axis=1), atol=1e-9)
    assert radii.exact.all()


def test_a_cell_that_meets_the_box_only_at_its_open_face_is_out_of_reach():
    model = HistogramModule(1, root=(0, 1)).fit([0.25, 0.75], [0, 1])
    assert model.robust_radii([0.75], [1], bounds=(0.5, 1)).lower.item() == np.inf
    assert model.robust_radii([0.25], [0], bounds=(0, 0.5)).upper.item() == pytest.approx(0.25)


def test_empty_cells_in_many_dimensions():
    points, _, _ = sample(0, 30, 200)
    model = HistogramModule(1, root=(0, 1)).fit(points, np.ones(30))
    radii = model.robust_radii(points, np.ones(30), "l2", (0, 1))
    np.testing.assert_allclose(radii.upper, np.abs(points - 0.5).min(axis=1), atol=1e-10)
