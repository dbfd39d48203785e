"""5-NN prediction, from fitting to labels, against the best of three libraries."""

from functools import partial

import faiss
import numpy as np
from harness import Job, Outcome, Row, within
from scipy.spatial import KDTree
from sklearn.neighbors import KNeighborsClassifier

from lightning_robust import KNNModule, load_mnist

K = 5
SIZES = {2: (200_000, 200_000), 25: (50_000, 10_000), 784: (60_000, 10_000)}
TREE_QUERIES = 50  # in many dimensions a tree is far too slow to time on them all


def data(job, d):
    n, queries = map(job.scaled, SIZES[d])
    if d == 784:
        (x, y), (x_test, _) = (part.tensors for part in load_mnist(job.data_dir))
        return x[:n].flatten(1).numpy(), y[:n].numpy(), x_test[:queries].flatten(1).numpy()
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n + queries, d)).astype(np.float32)
    return x[:n], (x[:n, 0] + rng.normal(size=n) > 0).astype(int), x[n:]


def vote(labels, classes):
    slots = labels + classes * np.arange(len(labels))[:, None]
    return (
        np.bincount(slots.ravel(), minlength=len(labels) * classes).reshape(-1, classes).argmax(1)
    )


def with_faiss(x, y, x_test):
    index = faiss.IndexFlatL2(x.shape[1])
    index.add(x)
    return vote(y[index.search(x_test, K)[1]], y.max() + 1)


def with_tree(x, y, x_test):
    return vote(y[KDTree(x).query(x_test, K, workers=-1)[1]], y.max() + 1)


def with_sklearn(x, y, x_test):
    return KNeighborsClassifier(K, n_jobs=-1).fit(x, y).predict(x_test)


def prediction(job: Job, d) -> Outcome:
    x, y, x_test = data(job, d)
    repeats = 2 if d == 784 else 3
    ours = job.ours(lambda: KNNModule(K).fit(x, y).predict(x_test), repeats).numpy()
    # The library that does not suit this dimension runs on a few queries, and is extrapolated.
    suited, unsuited = (with_tree, with_faiss) if d == 2 else (with_faiss, with_tree)
    few = x_test[: 2000 if d == 2 else TREE_QUERIES]
    job.baseline(partial(unsuited, x, y, few), extrapolate=len(x_test) / len(few))
    job.baseline(partial(suited, x, y, x_test), repeats)
    before = job.figures["baseline_seconds"]
    theirs = job.baseline(partial(with_sklearn, x, y, x_test), repeats if d < 784 else 1)
    best = with_sklearn if job.figures["baseline_seconds"] < before else suited
    note = f"best baseline: {best.__name__.removeprefix('with_')}; labels equal scikit-learn's"
    return Outcome(f"{len(x_test):,} × {len(x):,} points", bool((ours == theirs).all()), note)


ROWS = [
    Row(
        f"predict-{d}d",
        f"5-NN prediction, {d} dimensions",
        partial(prediction, d=d),
        [within(1.2)],
        ["mnist"] if d == 784 else [],
    )
    for d in SIZES
]
