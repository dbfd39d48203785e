import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist
from sklearn.datasets import load_svmlight_file, make_moons

from lightning_robust import Threat, prune
from lightning_robust.neighbors.conflicts import graph, multiclass, screen

METRICS = {"linf": "chebyshev", "l2": "euclidean", "l1": "cityblock"}


def conflicts(x, y, threat):
    return (cdist(x, x, METRICS[threat.norm]) <= 2 * threat.radius) & (y[:, None] != y)


def largest_by_exhaustion(joined):
    subsets = np.array(list(itertools.product([0, 1], repeat=len(joined))))
    separated = ((subsets @ joined) * subsets).sum(axis=1) == 0
    return subsets[separated].sum(axis=1).max()


def assert_separated_and_maximal(pruning, joined):
    keep = pruning.keep.numpy()
    assert not joined[keep][:, keep].any()
    assert joined[~keep][:, keep].any(axis=1).all()


@st.composite
def samples(draw, sizes, classes):
    """Points in both regimes of dimension, with ties, copies and an offset."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, features = draw(sizes), draw(st.sampled_from([1, 2, 4, 5, 30]))
    x = rng.random((n, features))
    if draw(st.booleans()):
        x = np.round(3 * x)
    x += draw(st.sampled_from([0, 1e4, 1e9]))
    norm = draw(st.sampled_from(list(METRICS)))
    # Some pair lies at exactly twice the radius.
    share = draw(st.sampled_from([0.02, 0.1, 0.3, 0.6]))
    reach = np.quantile(cdist(x, x, METRICS[norm]), share, method="higher")
    return x, rng.integers(draw(classes), size=n), Threat(norm, reach / 2)


@pytest.mark.slow
@settings(max_examples=200)
@given(samples(st.integers(1, 12), st.integers(2, 5)))
def test_equals_exhaustive_search(sample):
    pruning, joined = prune(*sample), conflicts(*sample)
    assert_separated_and_maximal(pruning, joined)
    assert pruning.exact
    assert pruning.kept == largest_by_exhaustion(joined)
    assert pruning.ceiling == pruning.kept / len(joined)


@settings(max_examples=60)
@given(samples(st.integers(50, 400), st.just(2)))
def test_two_classes_drop_as_many_as_scipy_matches(sample):
    pruning, joined, y = prune(*sample), conflicts(*sample), sample[1]
    matched = maximum_bipartite_matching(csr_array(joined[y == 0][:, y == 1])) >= 0
    assert_separated_and_maximal(pruning, joined)
    assert pruning.exact
    assert pruning.dropped == matched.sum()


@settings(max_examples=100)
@given(samples(st.integers(6, 12), st.integers(3, 6)))
def test_an_approximation_brackets_the_optimum(sample):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiclass, "SMALL_COMPONENT", 0)
        patch.setattr(multiclass, "MAX_SWEPT_CLASSES", 2)
        pruning = prune(*sample)
    joined = conflicts(*sample)
    assert_separated_and_maximal(pruning, joined)
    assert pruning.kept / len(joined) <= largest_by_exhaustion(joined) / len(joined)
    assert largest_by_exhaustion(joined) / len(joined) <= pruning.ceiling
    assert pruning.exact == (pruning.kept / len(joined) == pruning.ceiling)


@pytest.mark.parametrize(("features", "radius"), [(2, 0.06), (6, 0.22)])
def test_a_large_component_is_approximate_under_the_relaxed_optimum(features, radius):
    rng = np.random.default_rng(0)
    x, threat = rng.random((400, features)), Threat("linf", radius)
    y = (4 * x[:, 0] + rng.normal(0, 0.7, 400)).clip(0, 3).astype(int)
    pruning, joined = prune(x, y, threat), conflicts(x, y, threat)
    assert_separated_and_maximal(pruning, joined)
    assert not pruning.exact
    assert "approximate" in str(pruning)
    assert np.bincount(y).max() < pruning.kept < 400 * pruning.ceiling
    incidence = np.eye(400)[np.argwhere(np.triu(joined))].sum(axis=1)
    relaxed = -linprog(-np.ones(400), incidence, np.ones(len(incidence)), bounds=(0, 1)).fun
    assert 400 * pruning.ceiling == pytest.approx(np.floor(relaxed + 1e-6))


@pytest.mark.parametrize("features", [1, 8])
def test_many_copies_with_three_labels_keep_each_majority(features):
    counts = [500, 400, 450, 300, 350, 250]
    x = np.repeat([0, 0, 0, 1, 1, 1], counts)[:, None] * np.ones(features)
    pruning = prune(x, np.repeat([0, 1, 2, 0, 1, 2], counts), Threat("l2", 0))
    assert pruning.exact
    assert pruning.kept == 500 + 350


@pytest.mark.parametrize("norm", METRICS)
@pytest.mark.parametrize("features", [1, 50])
@pytest.mark.parametrize("unit", [1e-90, 1.0, 1e60])
def test_balls_are_closed_to_the_last_bit(norm, features, unit):
    x = np.zeros((3, features))
    x[:, 0] = 0, unit, 1000 * unit
    assert prune(x, [0, 1, 1], Threat(norm, unit / 2)).kept == 2
    assert prune(x, [0, 1, 1], Threat(norm, np.nextafter(unit / 2, 0))).kept == 3


def test_squares_that_underflow_make_no_conflict():
    assert prune([0, 1e-200], [0, 1], Threat("l2", 0)).kept == 2
    with pytest.raises(ValueError, match="Rescale"):
        prune([0, 1e-200], [0, 1], Threat("l2", 1e-201))


def test_clusters_far_apart_defeat_float32_but_not_the_result():
    rng = np.random.default_rng(0)
    x = rng.random((200, 10)) + 1e7 * rng.integers(2, size=(200, 1))
    y, threat = rng.integers(2, size=200), Threat("l2", 0.4)
    pruning = prune(x, y, threat)
    assert pruning.dropped > 0
    assert_separated_and_maximal(pruning, conflicts(x, y, threat))


def test_blocks_and_the_tree_for_dense_graphs_change_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    sample = rng.random((300, 9)), rng.integers(2, size=300), Threat("l1", 0.8)
    expected = prune(*sample).keep
    monkeypatch.setattr(screen, "BLOCK", 37)
    assert torch.equal(prune(*sample).keep, expected)
    monkeypatch.setattr(graph, "MAX_EDGES", 0)
    assert torch.equal(prune(*sample).keep, expected)


def test_order_dtype_shape_and_box_change_nothing():
    x, y = make_moons(500, noise=0.2, random_state=0)
    x = np.round(16 * x) / 16
    expected = prune(x, y, Threat("linf", 0.125)).keep
    images = torch.tensor(x, dtype=torch.bfloat16, requires_grad=True).reshape(500, 1, 2, 1)
    boxed = Threat("linf", 0.125, bounds=(x.min(), x.max()))
    assert torch.equal(prune(images, torch.tensor(y), boxed).keep, expected)
    assert torch.equal(prune(x[::-1], 7 * y[::-1], boxed).keep.flip(0), expected)


def test_a_tie_goes_to_the_lower_class():
    assert prune([0, 0], [1, 0], Threat("l2", 1)).keep.tolist() == [False, True]


@pytest.mark.parametrize(("radius", "kept"), [(0.05, 484), (0.15, 458), (0.25, 427)])
def test_australian_keeps_the_published_counts(real_data, radius, kept):
    x, y = load_svmlight_file(real_data / "tabular" / "australian.libsvm")
    train = np.random.RandomState(0).permutation(len(y))[:-200]
    x = x.toarray()[train]
    x = (x - x.min(axis=0)) / np.ptp(x, axis=0)
    assert prune(x, y[train] > 0, Threat("linf", radius)).kept == kept


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([0, np.nan], [0, 1], "NaN"),
        ([0, 1], [0, 1, 1], "one class index for each"),
        ([0, 1], [-1, 1], "±1"),
        ([], [], "no points"),
        ([0, 1.01], [0, 1], r"range from 0 to 1.01, but the threat's bounds are \(0, 1\)"),
    ],
)
def test_bad_input_is_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        prune(x, y, Threat("linf", 0.1, bounds=(0, 1)))


def test_a_bare_radius_is_refused():
    with pytest.raises(TypeError, match="needs a Threat"):
        prune([0, 1], [0, 1], 0.1)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2_600_000, 4), "limit is 2,500,000 points"),
        ((1_100_000, 10), "comparing all pairs"),
        ((100_000, 101), "pairs conflict at this radius"),
    ],
)
def test_jobs_beyond_the_limits_are_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        prune(np.zeros(shape), np.arange(shape[0]) % 2, Threat("l2", 1))
