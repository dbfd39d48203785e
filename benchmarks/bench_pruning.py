"""Adversarial pruning: half-moons, whose graph is dense, and MNIST, whose points are long."""

from functools import partial

import numpy as np
from harness import Job, Outcome, Row, gigabytes, seconds, speedup, timed
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching, maximum_flow
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.datasets import make_moons
from sklearn.metrics import euclidean_distances
from tqdm import tqdm

from lightning_robust import Threat, load_mnist, prune
from lightning_robust.neighbors.conflicts.graph import conflict_graph
from lightning_robust.neighbors.conflicts.matching import maximum_matching
from lightning_robust.threat.footprints import Footprints

MOONS = Threat("linf", 0.1)
DIGITS = Threat("l2", 3.0)


def half_moons(n):
    x, y = make_moons(n, noise=0.2, random_state=0)
    return (x - x.min(axis=0)) / np.ptp(x, axis=0), y


def timed_pruning(job, x, y, threat):
    prune(x[:100], y[:100], threat)  # loads the compiled code
    return job.ours(lambda: prune(x, y, threat))


def moons_against_scipy(job: Job) -> Outcome:
    x, y = half_moons(job.scaled(20_000))
    pruning = timed_pruning(job, x, y, MOONS)
    matched = job.baseline(lambda: size_by_matching(dense_graph(x, y)))
    flow, flow_seconds = timed(lambda: size_by_flow(dense_graph(x, y)))
    note = f"with SciPy's Dinic flow instead: {flow_seconds:.3g} s"
    agrees = pruning.dropped == matched == flow and moons_are_separated(x, y, pruning)
    return Outcome(f"{len(x):,} points", agrees, note)


def dense_graph(x, y):
    return csr_array(cdist(x[y == 0], x[y == 1], "chebyshev") <= 2 * MOONS.radius)


def size_by_matching(graph):
    return int((maximum_bipartite_matching(graph) >= 0).sum())


def size_by_flow(graph):
    left, right = graph.shape
    source, sink = np.ones((1, left), bool), np.ones((right, 1), bool)
    network = block_array(
        [
            [csr_array((1, 1), dtype=bool), source, None, None],
            [None, None, graph, None],
            [None, None, None, sink],
            [None, None, None, csr_array((1, 1), dtype=bool)],
        ],
        format="csr",
        dtype=np.int32,
    )
    return maximum_flow(network, 0, left + right + 1).flow_value


def moons_are_separated(x, y, pruning):
    keep = pruning.keep.numpy()
    gaps, _ = KDTree(x[keep & (y == 0)]).query(x[keep & (y == 1)], p=np.inf)
    return gaps.min() > 2 * MOONS.radius


def many_moons(job: Job) -> Outcome:
    """Too large for any baseline, so check the proof: one disjoint conflict per dropped point."""
    x, y = half_moons(job.scaled(200_000))
    pruning = timed_pruning(job, x, y, MOONS)
    graph = conflict_graph(Footprints.of_points(x, MOONS), y, progress=False)
    mates, _ = maximum_matching(graph, graph.labels == 1, graph.labels == 0, tqdm(disable=True))
    first, second = graph.order[mates >= 0], graph.order[mates[mates >= 0]]
    proved = (
        len(np.union1d(first, second)) == 2 * len(first) == 2 * pruning.dropped
        and (y[first] != y[second]).all()
        and np.abs(x[first] - x[second]).max() <= 2 * MOONS.radius
    )
    agrees = proved and moons_are_separated(x, y, pruning)
    return Outcome(f"{len(x):,} points", agrees, f"keeps {pruning.kept:,}, exact")


def digits(job: Job, classes) -> Outcome:
    """Checked on scikit-learn's float64 distances: by SciPy's flow for a pair, else as maximal."""
    x, y = load_mnist(job.data_dir, classes)[0].tensors
    x, y = x[: job.scaled(len(x))], y[: job.scaled(len(x))]
    pruning = timed_pruning(job, x, y, DIGITS)
    order = y.argsort(stable=True)
    x, y, keep = x[order].flatten(1).double().numpy(), y[order].numpy(), pruning.keep[order].numpy()
    graph = digit_conflicts(x, y)
    agrees = np.array_equal((graph + graph.T) @ keep, ~keep)
    if classes:
        agrees &= pruning.dropped == size_by_flow(graph[y == 0][:, y == 1])
    kind = "exact" if pruning.exact else f"of at most {round(pruning.ceiling * len(x)):,}"
    note = f"{graph.nnz:,} edges; keeps {pruning.kept:,}, {kind}"
    return Outcome(f"{len(x):,} images", agrees, note)


def digit_conflicts(x, y):
    """The upper triangle of the conflict graph, for images sorted by label."""
    pairs = []
    for start in range(0, len(x), 1000):
        later = np.searchsorted(y, y[start], side="right")
        if later < len(x):
            distances = euclidean_distances(x[start : start + 1000], x[later:])
            pairs.append(np.argwhere(distances <= 2 * DIGITS.radius) + np.array([start, later]))
    first, second = np.vstack(pairs).T
    graph = csr_array((y[first] < y[second], (first, second)), shape=(len(x), len(x)))
    graph.eliminate_zeros()
    return graph


ROWS = [
    Row("prune-moons", "Pruning half-moons, L∞ 0.1", moons_against_scipy, [speedup(20)]),
    Row(
        "prune-many-moons", "The same, ten times as many", many_moons, [seconds(120), gigabytes(2)]
    ),
    Row(
        "prune-mnist-pair",
        "Pruning MNIST 4 and 9, L2 3",
        partial(digits, classes=(4, 9)),
        [seconds(15), gigabytes(4)],
        needs=["mnist"],
    ),
    Row(
        "prune-mnist-all",
        "Pruning all of MNIST, L2 3",
        partial(digits, classes=None),
        [seconds(300), gigabytes(4)],
        needs=["mnist"],
    ),
]
