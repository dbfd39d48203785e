import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_robust import HistogramModule
from tests.neighbors.oracles import sample


def predict_by_recursion(x, y, query, k, low=0.0, side=1.0):
    if len(x) <= k or (x == x[0]).all():
        return np.bincount(y, minlength=1).argmax()
    middle = low + side / 2
    together = ((x >= middle) == (query >= middle)).all(axis=1)
    low = np.where(query >= middle, middle, low)
    return predict_by_recursion(x[together], y[together], query, k, low, side / 2)


@given(
    seed=st.integers(0, 999),
    d=st.sampled_from([1, 2, 3, 11]),
    k=st.sampled_from([1, 3, 10, 500]),
    integers=st.booleans(),
)
def test_predictions_equal_the_papers_recursion(seed, d, k, integers):
    x, y, queries = sample(seed, 300, d, 3, integers, queries=40)
    queries = np.vstack([queries, x[:20]])
    predicted = HistogramModule(k, root=(0, 1)).fit(x, y).predict(queries)
    assert predicted.tolist() == [predict_by_recursion(x, y, query, k) for query in queries]


def test_the_outside_predicts_class_zero_and_the_default_root_holds_the_data():
    model = HistogramModule(5).fit([[0, 7], [4, 7]], [1, 1])
    assert model.predict([[0, 7], [4, 9], [4, 9.1], [-0.1, 7]]).tolist() == [1, 1, 0, 0]


def test_points_one_float_apart_and_many_dimensions_terminate():
    assert HistogramModule(1).fit([0, 5e-324, 1], [1, 1, 0]).predict([0, 1]).tolist() == [1, 0]
    x, y, _ = sample(0, 50, 784)
    assert HistogramModule(1).fit(x, y).predict(x).tolist() == y.tolist()


def test_a_root_must_hold_the_data():
    with pytest.raises(ValueError, match="outside root"):
        HistogramModule(root=(0, 1)).fit([0.5, 2], [0, 1])
    with pytest.raises(ValueError, match="low < high"):
        HistogramModule(root=(1, 0))
