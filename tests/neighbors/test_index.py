import faiss
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_robust.neighbors.index import NeighborIndex
from tests.neighbors.oracles import ORDERS, sample


def nearest_by_sorting(points, x, k, metric):
    distances = np.linalg.norm(points - x[:, None], ORDERS[metric], axis=2)
    return np.sort(distances.argsort(kind="stable")[:, :k])


@pytest.mark.parametrize("metric", ORDERS)
@given(
    seed=st.integers(0, 999),
    d=st.sampled_from([1, 2, 9, 40]),
    k=st.sampled_from([1, 4, 79, 80]),
    integers=st.booleans(),
    scale=st.sampled_from([1, 2.0**-100, 2.0**100]),
)
def test_search_equals_a_stable_sort(metric, seed, d, k, integers, scale):
    points, _, x = sample(seed, 80, d, integers=integers, queries=20)
    found = NeighborIndex(points * scale, metric).search(x * scale, np.int64(k))
    assert (np.sort(found) == nearest_by_sorting(points, x, k, metric)).all()


@pytest.mark.parametrize("metric", ["l2", "l1"])
def test_float32_cancellation_does_not_reach_the_answer(metric):
    # Two far clusters, so that no centre suits both, and a query beyond float32's range.
    points, _, x = sample(0, 400, 30, queries=200)
    points[::2] += 1e6
    x[::2] += 1e6
    x[0] = 1e50
    threshold = faiss.cvar.distance_compute_blas_threshold
    index = NeighborIndex(points, metric)
    assert (np.sort(index.search(x, 3)) == nearest_by_sorting(points, x, 3, metric)).all()
    exact = np.linalg.norm(points - x[:, None], ORDERS[metric], axis=2)
    np.testing.assert_allclose(index.distances(x), exact, rtol=1e-11)
    assert faiss.cvar.distance_compute_blas_threshold == threshold
