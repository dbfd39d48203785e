"""Robust radii of nearest neighbours, on the LIBSVM tables and on MNIST."""

from functools import partial

import faiss
import numpy as np
from harness import Job, Outcome, Row, Target, gigabytes, seconds, speedup, within
from scipy import sparse
from scipy.optimize import linprog, nnls
from scipy.spatial.distance import cdist
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import MinMaxScaler

from lightning_robust import KernelModule, KNNModule, Threat, load_mnist, verify


def table(job, name):
    """The split and the scaling of Yang et al., and the first rows of each part."""
    x, y = load_svmlight_file(str(job.data_dir / "tabular" / f"{name}.libsvm"))
    order = np.random.RandomState(0).permutation(len(y))
    x, y = x.toarray()[order], np.unique(y, return_inverse=True)[1][order]
    x = MinMaxScaler().fit(x[:-200]).transform(x)
    train, test = slice(job.scaled(len(y) - 200)), slice(len(y) - job.scaled(200), None)
    return x[train], y[train], x[test], y[test]


def digits(job, queries):
    train, test = (part.tensors for part in load_mnist(job.data_dir))
    counts = [job.scaled(60_000)] * 2 + [job.scaled(queries)] * 2
    x, y, x_test, y_test = (t[:n].numpy() for t, n in zip(train + test, counts, strict=True))
    return x.reshape(len(x), -1), y, x_test.reshape(len(x_test), -1), y_test


def warm_up(norm):
    """Load the compiled solvers, which a process does once."""
    KNNModule().fit([0, 1, 2], [0, 1, 1]).robust_radii([0], [0], norm)
    KNNModule(3).fit(np.eye(6), [0, 0, 0, 1, 1, 1]).robust_radii([[1, 1, 0, 0, 0, 0]], [0], norm)


def half_spaces(x, z, own):
    """rows @ step <= limits wherever z is as near to x + step as every own point."""
    x, z, own = (np.asarray(a, dtype=np.float64) for a in (x, z, own))
    return 2 * (own - z), ((own - x) ** 2).sum(axis=1) - ((z - x) ** 2).sum()


def linf_program(x, z, own, box=False):
    rows, limits = half_spaces(x, z, own)
    eye, ones = sparse.eye(len(x)), np.ones((len(x), 1))
    matrix = sparse.bmat([[rows, None], [eye, -ones], [-eye, -ones]])
    bounds = [(-v, 1 - v) if box else (None, None) for v in x] + [(0, None)]
    cost = np.append(np.zeros(len(x)), 1)
    result = linprog(cost, matrix, np.append(limits, np.zeros(2 * len(x))), bounds=bounds)
    return result.fun if result.status == 0 else np.inf


def l2_program(x, z, own):
    """Least distance programming, by Lawson and Hanson's reduction to NNLS."""
    rows, limits = half_spaces(x, z, own)
    matrix, goal = -np.vstack([rows.T, limits]), np.append(np.zeros(len(x)), 1)
    residual = matrix @ nnls(matrix, goal)[0] - goal
    return np.linalg.norm(residual[:-1] / residual[-1])


def tables(job: Job, name) -> Outcome:
    x, y, x_test, y_test = table(job, name)
    model = KNNModule().fit(x, y)
    radii = job.ours(lambda: model.robust_radii(x_test, y_test, "linf"), repeats=5)
    right = np.flatnonzero(radii.lower > 0)
    # Two of each class, since a class's size decides how many programs there are.
    few = np.concatenate([right[y_test[right] == label][:2] for label in (0, 1)])

    def brute_force():
        sides = ((i, x[y == y_test[i]], x[y != y_test[i]]) for i in few)
        return [min(linf_program(x_test[i], z, own) for z in rivals) for i, own, rivals in sides]

    theirs = job.baseline(brute_force, extrapolate=len(right) / len(few))
    agrees = bool(radii.exact.all()) and np.allclose(radii.lower[few], theirs, rtol=0, atol=1e-6)
    note = f"linprog timed on {len(few)} points; mean radius {radii.lower[right].mean():.4f}"
    return Outcome(f"{len(x_test)} × {len(x)} points", agrees, note)


def digits_agree(x, y, x_test, y_test, radii, program):
    """All exact, and on three images SciPy's distance to the witness's cell is the radius."""
    agrees = bool(radii.exact.all())
    for i in np.flatnonzero(radii.lower > 0)[:3]:
        to_witness = np.linalg.norm(x - radii.witness[i].numpy().astype(np.float32), axis=1)
        own, rivals = x[y == y_test[i]], np.flatnonzero(y != y_test[i])
        # Leaving constraints out can only lower a program's value, so equality still confirms.
        near = own[to_witness[y == y_test[i]].argsort()[:300]]
        value = program(x_test[i], x[rivals[to_witness[rivals].argmin()]], near)
        agrees &= abs(value - radii.lower[i].item()) < 1e-5
    return agrees


def digits_l2(job: Job) -> Outcome:
    x, y, x_test, y_test = digits(job, 10_000)
    warm_up("l2")
    radii = job.ours(lambda: KNNModule().fit(x, y).robust_radii(x_test, y_test, "l2"))

    def plain_search():
        index = faiss.IndexFlatL2(x.shape[1])
        index.add(x)
        return y[index.search(x_test, 1)[1][:, 0]]

    same_errors = ((job.baseline(plain_search) == y_test) == (radii.lower > 0).numpy()).all()
    agrees = same_errors and digits_agree(x, y, x_test, y_test, radii, l2_program)
    note = f"mean radius {radii.lower[radii.lower > 0].mean():.3f}"
    return Outcome(f"{len(x_test):,} × {len(x):,} images", agrees, note)


def digits_linf(job: Job) -> Outcome:
    x, y, x_test, y_test = digits(job, 100)
    warm_up("linf")
    radii = job.ours(lambda: KNNModule().fit(x, y).robust_radii(x_test, y_test, "linf", (0, 1)))
    job.figures["points_per_second"] = len(x_test) / job.figures["seconds"]
    agrees = digits_agree(x, y, x_test, y_test, radii, partial(linf_program, box=True))
    note = (
        f"{job.figures['points_per_second']:.1f} points a second; "
        f"mean radius {radii.lower[radii.lower > 0].mean():.4f}"
    )
    return Outcome(f"{len(x_test):,} × {len(x):,} images", agrees, note)


def three_neighbors(job: Job) -> Outcome:
    x, y, x_test, y_test = table(job, "diabetes")
    model = KNNModule(k=3).fit(x, y)
    warm_up("l2")
    radii = job.ours(lambda: model.robust_radii(x_test, y_test, "l2"))
    right = np.flatnonzero(radii.upper > 0)
    few = right[:20]
    exact = model.robust_radii(x_test[few], y_test[few], "l2", time_budget=60, tolerance=1e-6)
    job.figures["excess"] = (radii.upper[few].mean() / exact.lower.mean()).item() - 1
    agrees = bool(exact.exact.all() and (radii.lower[few] <= exact.upper + 1e-9).all())
    note = (
        f"mean upper bound {abs(job.figures['excess']):.3%} from the exact one on {len(few)} "
        f"points; {int(radii.exact[right].sum())} of {len(right)} exact by default"
    )
    return Outcome(f"{len(x_test)} × {len(x)} points", agrees, note)


def gaussian_kernel(name, bandwidth, radius, job: Job) -> Outcome:
    x, y, x_test, y_test = table(job, name)
    model, threat = KernelModule(bandwidth).fit(x, y), Threat("linf", radius)
    verify(model, x_test[:20], y_test[:20], threat)
    found = job.ours(lambda: verify(model, x_test, y_test, threat))
    job.figures["width"] = 100 * (found.upper - found.lower)
    weights = np.exp(-cdist(found.witness, x, "sqeuclidean") / 2 / bandwidth**2)
    wrong = (weights @ (2 * y - 1) > 0) != y_test
    note = f"{found.lower:.1%} proved, and {found.upper:.1%} not broken"
    return Outcome(
        f"{len(x_test)} × {len(x)} points", bool((wrong == found.refuted.numpy()).all()), note
    )


ROWS = [
    *(
        Row(
            f"kernel-{name}",
            f"A Gaussian kernel at L∞ {radius}, {name}",
            partial(gaussian_kernel, name, bandwidth, radius),
            [Target("under 3 points wide", "width", at_most=2.99)],
            [f"tabular/{name}.libsvm"],
        )
        for name, bandwidth, radius in [("diabetes", 0.15, 0.03), ("australian", 0.4, 0.1)]
    ),
    *(
        Row(
            f"radii-{name}",
            f"Exact 1-NN radii, L∞, {name}",
            partial(tables, name=name),
            [speedup(3000)],
            [f"tabular/{name}.libsvm"],
        )
        for name in ("diabetes", "australian")
    ),
    Row(
        "radii-mnist-l2",
        "Exact 1-NN radii, L2, MNIST",
        digits_l2,
        [within(10), gigabytes(2)],
        ["mnist"],
    ),
    Row(
        "radii-mnist-linf",
        "Exact 1-NN radii, L∞ in the box, MNIST",
        digits_linf,
        [Target("2 points a second", "points_per_second", at_least=2)],
        ["mnist"],
    ),
    Row(
        "radii-3nn",
        "3-NN radii, L2, diabetes",
        three_neighbors,
        [seconds(20), Target("within 2% of exact", "excess", at_most=0.02)],
        ["tabular/diabetes.libsvm"],
    ),
]
