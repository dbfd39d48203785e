"""Tree ensembles beside Veritas, on one thread each.

Our time is the whole call, with the conversion of the model and the checks against its own
`predict`. Veritas's time is its search alone.
"""

import math
import time
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from harness import Job, Outcome, Row, Target, speedup
from sklearn.datasets import load_svmlight_file
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale

from lightning_robust import Threat, load_mnist, robust_radii, verify

PIXEL_RADIUS = 10.5 / 255  # between two grey levels, so that no region ends on a threshold
SECONDS_AN_IMAGE = 0.02  # for each side


class Veritas:
    """Its documented search for a point of a box with the other sign, with its own settings."""

    def __init__(self, model):
        import veritas

        self.library, trees = veritas, veritas.get_addtree(model, silent=True)
        self.against = trees, trees.negate_leaf_values()
        self.splits = trees.get_splits()

    def breaks(self, row, label, radius, seconds=math.inf):
        """True, False, or None if the time ran out."""
        library, deadline = self.library, time.perf_counter() + seconds
        config = library.Config(library.HeuristicType.MAX_OUTPUT)
        config.ignore_state_when_worse_than, config.stop_when_num_solutions_exceeds = 0.0, 1
        config.max_focal_size, config.focal_eps = 1000, 0.2
        box = {at: library.Interval(row[at] - radius, row[at] + radius) for at in self.splits}
        search = config.get_search(self.against[label], box)
        while time.perf_counter() < deadline:
            reason = search.steps(20)
            if search.num_solutions():
                return True
            if reason != library.StopReason.NONE:
                return False if reason == library.StopReason.NO_MORE_OPEN else None
        return None

    def radius(self, row, label):
        """Bisect over the distances to the thresholds."""
        gaps = [np.abs(np.array(cuts) - row[at]) for at, cuts in self.splits.items()]
        steps = np.unique(np.concatenate(gaps))
        low, high = 0, len(steps)
        while low < high:
            middle = (low + high) // 2
            if self.breaks(row, label, steps[middle] + 1e-9):
                high = middle
            else:
                low = middle + 1
        return steps[low]

    def verdicts(self, x, y, radius, seconds):
        """Rounds of growing time let the easy rows go first, as ours do."""
        found, deadline, each = [None] * len(x), time.perf_counter() + seconds, seconds / len(x) / 2
        while None in found and time.perf_counter() < deadline:
            for at in range(len(x)):
                if found[at] is None and (left := deadline - time.perf_counter()) > 0:
                    found[at] = self.breaks(x[at], y[at], radius, min(each, left))
            each *= 6
        return found


def forest():
    return RandomForestClassifier(100, max_depth=8, random_state=0)


def as_applied(model):
    """scikit-learn compares float32 inputs with float64 thresholds, so these predict the same.

    Without this, Veritas finds errors between two thresholds that no float32 lies between.
    """
    model = deepcopy(model)
    for tree in getattr(model, "estimators_", ()):
        cuts = tree.tree_.threshold
        near = cuts.astype(np.float32)
        cuts[:] = np.where(near > cuts, np.nextafter(near, -np.inf), near)
    return model


def xgboost(trees=100):
    from xgboost import XGBClassifier

    return XGBClassifier(n_estimators=trees, max_depth=6, random_state=0, n_jobs=1)


def diabetes(folder):
    x, y = load_svmlight_file(folder / "tabular" / "diabetes.libsvm")
    x, y = minmax_scale(x.toarray()), np.unique(y, return_inverse=True)[1]
    return train_test_split(x, y, test_size=0.2, random_state=0)


def exact_radii(make, repeats: int, job: Job) -> Outcome:
    torch.set_num_threads(1)
    x, x_test, y, _ = diabetes(job.data_dir)
    model, rows, threat = make().fit(x, y), x_test[: job.scaled(20)], Threat("linf", 1)
    labels, peer = model.predict(rows), Veritas(as_applied(model))
    robust_radii(model, rows[:1], labels[:1], threat)  # Loads the compiled loops.
    ours = job.ours(lambda: robust_radii(model, rows, labels, threat), repeats)
    theirs = job.baseline(lambda: list(map(peer.radius, rows, labels)), repeats)
    same = bool(ours.exact.all()) and np.allclose(ours.lower, theirs, rtol=0, atol=1e-6)
    return Outcome(f"{len(rows)} rows", same, f"mean radius {ours.lower.mean():.6f}")


def digits(folder, train, pair=(4, 9)):
    x, y = load_mnist(folder, pair)[0 if train else 1].tensors
    return x.flatten(1).double().numpy(), y.numpy()


def one_radius(job: Job) -> Outcome:
    torch.set_num_threads(1)
    model, threat = xgboost(200).fit(*digits(job.data_dir, True)), Threat("linf", PIXEL_RADIUS)
    x, y = (part[: job.scaled(500)] for part in digits(job.data_dir, False))
    peer, seconds = Veritas(model), SECONDS_AN_IMAGE * len(x)
    verify(model, x[:2], y[:2], threat, time_budget=seconds)
    ours = job.ours(lambda: verify(model, x, y, threat, time_budget=seconds))
    theirs = job.baseline(lambda: peer.verdicts(x, y, threat.radius, seconds))
    decided = int((~ours.undecided).sum()), len(x) - theirs.count(None)
    job.figures["more_decided"] = decided[0] - decided[1]
    against = {True: ours.proved, False: ours.refuted}
    clash = any(against[broken][at] for at, broken in enumerate(theirs) if broken is not None)
    note = "we decide {}, and Veritas {}; {} are proved".format(*decided, int(ours.proved.sum()))
    return Outcome(f"{len(x)} images", not clash, note)


TABLE = ["tabular/diabetes.libsvm"]
ROWS = [
    Row(
        "trees-forest",
        "Exact L∞ radii of a forest",
        partial(exact_radii, forest, 1),
        [speedup(30)],
        TABLE,
    ),
    Row(
        "trees-xgboost",
        "Exact L∞ radii of XGBoost",
        partial(exact_radii, xgboost, 5),
        [speedup(3)],
        TABLE,
    ),
    Row(
        "trees-mnist",
        "XGBoost with 200 trees on MNIST 4v9, at one radius",
        one_radius,
        [Target("as many decided", "more_decided", at_least=0)],
        ["mnist"],
    ),
]
