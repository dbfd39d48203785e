import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.neighbors import KNeighborsClassifier

from lightning_robust import KernelModule, KNNModule
from lightning_robust.modules.nonparametric import NonParametricModule
from lightning_robust.neighbors.weights import WeightFunction
from tests.neighbors.oracles import ORDERS, SKLEARN_METRICS, check_witnesses, sample

cases = given(
    seed=st.integers(0, 999),
    d=st.sampled_from([1, 2, 25]),
    classes=st.integers(2, 4),
    metric=st.sampled_from(list(ORDERS)),
    offset=st.sampled_from([0, 10_000]),
)


def sklearn_weights(x, y, queries, metric, k, weights="uniform"):
    oracle = KNeighborsClassifier(
        k, weights=weights, metric=SKLEARN_METRICS[metric], algorithm="kd_tree"
    )
    return oracle.fit(x, y).predict_proba(queries)


@pytest.mark.parametrize("k", [1, 4, 9])
@cases
def test_knn_equals_scikit_learn(k, seed, d, classes, metric, offset):
    x, y, queries = sample(seed, 100, d, classes, queries=50)
    x, queries = x + offset, queries + offset
    model, expected = KNNModule(k, metric).fit(x, y), sklearn_weights(x, y, queries, metric, k)
    np.testing.assert_allclose(model(queries), expected)
    assert (model.predict(queries).numpy() == expected.argmax(axis=1)).all()


@pytest.mark.parametrize(
    ("kernel", "profile"),
    [
        ("gaussian", lambda u: np.exp(-(u**2) / 2)),
        ("exponential", lambda u: np.exp(-u)),
        (lambda u: 1 / (1 + u), lambda u: 1 / (1 + u)),
    ],
)
@cases
def test_kernels_equal_scikit_learn(kernel, profile, seed, d, classes, metric, offset):
    x, y, queries = sample(seed, 60, d, classes, queries=20)
    x, queries = x + offset, queries + offset
    model = KernelModule(0.5, kernel, metric).fit(x, y)
    expected = sklearn_weights(x, y, queries, metric, 60, lambda d: profile(d / 0.5))
    np.testing.assert_allclose(model(queries), expected, rtol=1e-9)
    assert (model.predict(queries).numpy() == expected.argmax(axis=1)).all()


def test_a_tiny_bandwidth_is_one_nearest_neighbour_and_does_not_underflow():
    x, y, queries = sample(0, 50, 3, 3, queries=50)
    expected = KNNModule().fit(x, y).predict(queries)
    assert torch.equal(KernelModule(1e-6).fit(x, y).predict(queries), expected)


def test_ties_go_to_the_lowest_index_then_the_lowest_class():
    assert KNNModule(1).fit([1, -1], [1, 0]).predict([0]).item() == 1
    assert KNNModule(1).fit([5, 5, 5], [2, 0, 1]).predict([0]).item() == 2
    assert KNNModule(2).fit([0, 9], [2, 1]).predict([0]).item() == 1
    x = np.random.default_rng(0).random(20)
    mirrored = KernelModule(1.0).fit(np.r_[x, x[::-1]], [2] * 20 + [1] * 20)
    assert (mirrored.predict(x) == 1).all()
    assert (mirrored(x).argmax(dim=1) == 1).all()


def test_no_weight_at_all_means_class_zero():
    model = KernelModule(1.0, lambda u: (1 - u).clamp(min=0)).fit([0, 0.1], [1, 1])
    assert model([0, 5]).tolist() == [[0, 1], [1, 0]]


def test_k_and_bandwidth_may_be_functions_of_n():
    x, y, _ = sample(0, 50, 2)
    assert KNNModule(np.sqrt).fit(x, y).hparams.k == 8
    assert KernelModule(lambda n: 1 / n).fit(x, y).hparams.bandwidth == 0.02


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: KNNModule(0), "k must be a whole number"),
        (lambda: KNNModule(1.5), "k must be a whole number"),
        (lambda: KNNModule(metric="cosine"), "metric must be"),
        (lambda: KNNModule(3).fit([0, 1], [0, 1]), "k = 3 is above the number of training points"),
        (lambda: KernelModule(0), "bandwidth must be"),
        (lambda: KernelModule(lambda n: np.nan).fit([0], [0]), "bandwidth must be"),
        (lambda: KernelModule(1, "box"), "kernel must be"),
        (lambda: KernelModule(1, lambda u: -u).fit([0], [0])([1]), "not negative"),
        (lambda: KernelModule(1, lambda u: u.sin() + 1, non_increasing=True), "rises"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


class Ball(WeightFunction):
    """Equal weights on the points within a radius."""

    def __init__(self, wrap):
        self.wrap = wrap

    def fit(self, points):
        self.points = points

    def weights(self, x):
        return self.wrap(np.linalg.norm(x[:, None] - self.points, axis=2) <= 1)


@pytest.mark.parametrize("wrap", [np.asarray, csr_array])
def test_a_users_weight_function_predicts_and_is_attacked(wrap):
    model = NonParametricModule(Ball(wrap)).fit([[0, 0], [0.5, 0], [0.5, 0.1]], [0, 1, 1])
    np.testing.assert_allclose(model([[0, 0], [-0.9, 0]]), [[1 / 3, 2 / 3], [1, 0]])
    x = np.array([[1.0, 0.0]])
    radii = model.robust_radii(x, [1], "l2")
    check_witnesses(model, x, [1], radii)
    assert radii.lower.item() == 0
    assert radii.upper.item() < 0.55  # the ball around (0.5, 0.1) ends within 0.5


def test_a_users_bad_weights_are_named():
    with pytest.raises(ValueError, match=r"Ball.weights must return"):
        NonParametricModule(Ball(lambda w: -1.0 * w)).fit([0, 1], [0, 1]).predict([0])
