from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_robust import KNNModule, Threat, certify_network, robust_radii, verify
from lightning_robust.core.errors import NoProofWarning, RoundingWarning
from lightning_robust.estimators.knn_rounding import Rounding
from lightning_robust.neighbors.classifier import WeightedVote

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.NoProofWarning")

ORDERS = {"euclidean": 2, "l2": 2, "manhattan": 1, "chebyshev": np.inf}


def blobs(columns, offset=0.0, dtype=np.float64, count=120, seed=0):
    """Training points and labels, then 20 inputs and theirs."""
    y = np.arange(count + 20) % 2
    x = np.random.default_rng(seed).normal(size=(len(y), columns)) + 1.5 * y[:, None]
    x[:, 0] += offset
    x = x.astype(dtype)
    return x[20:], y[20:], x[:20], y[:20]


def broken_by_noise(model, x, y, radius):
    steps = np.random.default_rng(1).normal(size=(100, *x.shape))
    steps *= 0.99 * radius / np.linalg.norm(steps, axis=2, keepdims=True)
    answers = model.predict((x + steps).reshape(-1, x.shape[1]))
    return (answers.reshape(len(steps), -1) != y).any(axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 3])
def test_a_column_of_timestamps_gives_no_false_proof(k):
    points, labels, x, y = blobs(16, offset=1.7e9)
    threat = Threat("l2", 0.5)
    model = KNeighborsClassifier(k).fit(points, labels)
    with pytest.warns(RoundingWarning, match="StandardScaler"):
        verdicts = verify(model, x, y, threat)
    broken = broken_by_noise(model, x, y, 0.5)
    assert (broken & verdicts.correct.numpy()).any()
    assert not verdicts.proved[broken].any()

    # Both pieces of advice work.
    tree = KNeighborsClassifier(k, algorithm="kd_tree")
    for mended in (tree, make_pipeline(StandardScaler(), KNeighborsClassifier(k))):
        proved = verify(mended.fit(points, labels), x, y, threat).proved
        assert proved.sum() >= 10
        assert not proved[broken_by_noise(mended, x, y, 0.5)].any()


@pytest.mark.slow
@pytest.mark.parametrize(("k", "columns"), [(1, 2), (1, 5), (3, 2), (3, 5)])
def test_radii_allow_for_rounding_that_only_blurs_the_boundary(k, columns):
    points, labels, x, y = blobs(columns, offset=2e4, count=30)
    model = KNeighborsClassifier(k, algorithm="brute").fit(points, labels)
    threat = Threat("l2", 5)
    radii = robust_radii(model, x[:6], y[:6], threat, tolerance=1e-7)
    exact = robust_radii(KNNModule(k).fit(points, labels), x[:6], y[:6], threat, tolerance=1e-9)
    right = exact.lower > 0
    shortfall = (exact.lower - radii.lower)[right]
    assert ((shortfall > 3e-7) & (shortfall < 1e-3)).all()
    assert (radii.upper - exact.upper)[right].abs().max() < 1e-3


SEARCHES = [
    (metric, algorithm)
    for metric in ORDERS
    for algorithm in ("brute", "kd_tree", "ball_tree", "sparse")
    if (metric, algorithm) != ("chebyshev", "sparse")
]


@pytest.mark.parametrize(("metric", "algorithm"), SEARCHES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("offset", [0, 1e4, 1.7e9])
def test_the_allowance_covers_the_errors_against_rational_arithmetic(
    metric, algorithm, dtype, offset
):
    # All points lie on one sphere around x, so that rounding decides which are its neighbours.
    order = ORDERS[metric]
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1, 12)).astype(dtype)
    x[0, 0] += offset
    steps = generator.normal(size=(40, 12))
    points = (x + 3 * steps / np.linalg.norm(steps, order, axis=1, keepdims=True)).astype(dtype)
    container = sparse.csr_matrix if algorithm == "sparse" else np.asarray
    settings = {"metric": metric, "algorithm": algorithm.replace("sparse", "brute")}
    model = KNeighborsClassifier(20, leaf_size=2, **settings)
    model.fit(container(points), np.arange(40) % 2)
    rounding = Rounding.of(model, points.astype(float), order, algorithm == "sparse")

    exact = np.vectorize(Fraction, otypes=[object])
    gaps = abs(exact(points.astype(float)) - exact(x.astype(float)))
    keys = gaps.max(axis=1) if order == np.inf else (gaps**order).sum(axis=1)
    true = keys.astype(float) ** (1 / rounding.power)
    size = np.linalg.norm(x[0].astype(float), order)
    [distances], [found] = model.kneighbors(container(x))
    assert keys[found].max() - np.delete(keys, found).min() <= rounding.slack(size, true.max())
    assert (abs(distances - true[found]) <= rounding.distance_error(size, true[found])).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("algorithm", ["brute", "kd_tree", "ball_tree"])
def test_ordinary_radii_stay_exact_however_far_the_search_may_go(dtype, algorithm):
    points, labels, x, y = blobs(5, dtype=dtype)
    model = KNeighborsClassifier(1, algorithm=algorithm).fit(points, labels)
    radii = robust_radii(model, x, y, Threat("linf", 1e6))
    expected = KNNModule().fit(points, labels).robust_radii(x, y)
    assert radii.exact.all()
    np.testing.assert_allclose(radii.lower, expected.lower, atol=1e-8)
    assert (model.predict(radii.witness.numpy().astype(dtype)) != y).all()


def shifted(weights, points, labels, classes):
    return WeightedVote(weights, points + 1e-6, labels, classes)


def relabelled(weights, points, labels, classes):
    return WeightedVote(weights, points, np.roll(labels, 1), classes)


@pytest.mark.parametrize("fault", [shifted, relabelled])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_copy_that_is_not_the_model_proves_nothing(fault, metric, monkeypatch):
    points, labels, x, y = blobs(4)
    question = (KNeighborsClassifier(3, metric=metric).fit(points, labels), x, y)
    assert verify(*question, Threat("linf", 0.02)).proved.any()
    monkeypatch.setattr("lightning_robust.estimators.knn.WeightedVote", fault)
    with pytest.warns(NoProofWarning, match="our copy of the KNeighborsClassifier"):
        assert not verify(*question, Threat("linf", 0.02)).proved.any()


@pytest.mark.filterwarnings("ignore:Parameter p is found")
def test_two_values_of_p_are_refused():
    points, labels, x, y = blobs(4)
    model = KNeighborsClassifier(p=1, metric_params={"p": 2}).fit(points, labels)
    with pytest.warns(NoProofWarning, match="Set only p"):
        assert not verify(model, x, y, Threat("linf", 0.02)).proved.any()


@pytest.mark.parametrize("steps", [None, [StandardScaler()]])
def test_its_training_rows_cannot_certify_it(steps):
    points, labels, x, y = blobs(4)
    model = KNeighborsClassifier(1)
    model = (make_pipeline(*steps, model) if steps else model).fit(points, labels)
    threat = Threat("linf", 0.01)
    with pytest.raises(ValueError, match="was trained on 120 of the 120"):
        certify_network(model, (points, labels), threat)
    assert certify_network(model, (x, y), threat).bound < 1
