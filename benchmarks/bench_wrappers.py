"""What a wrapper costs beside the models inside it, on one thread.

The baseline is the same call for each fold or member alone, added up.
"""

from functools import partial

import numpy as np
import torch
from bench_trees import TABLE, diabetes, forest, xgboost
from harness import Job, Outcome, Row, Target, timed
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier

from lightning_robust import Threat, robust_radii, verify

SAMPLES = 50  # corners of each proved box, on which the model itself must agree


def members():
    return [("forest", forest()), ("xgboost", xgboost()), ("logistic", LogisticRegression())]


WRAPPERS = {
    "threshold": lambda: FixedThresholdClassifier(xgboost(), threshold=0.3),
    "isotonic": lambda: CalibratedClassifierCV(xgboost(), method="isotonic", ensemble=False),
    "sigmoid folds": lambda: CalibratedClassifierCV(xgboost()),
    "isotonic folds": lambda: CalibratedClassifierCV(xgboost(), method="isotonic"),
    "linear folds": lambda: CalibratedClassifierCV(LogisticRegression()),
    "one against rest": lambda: OneVsRestClassifier(xgboost()),
    "soft vote": lambda: VotingClassifier(members(), voting="soft"),
    "hard vote": lambda: VotingClassifier(members()),
    "stack": lambda: StackingClassifier(members(), cv=2),
}


def inside(model):
    if hasattr(model, "calibrated_classifiers_"):
        return [fold.estimator for fold in model.calibrated_classifiers_]
    return getattr(model, "estimators_", None) or [model.estimator_]


def decide(model, rows, labels):
    """Each row's proved radius, and whether the row is settled."""
    found = verify(model, rows, labels, Threat("linf", 0.03), progress=False)
    return 0.03 * found.proved.numpy(), ~found.undecided.numpy()


def measure(model, rows, labels):
    found = robust_radii(model, rows, labels, Threat("linf", 1), progress=False)
    lower = found.lower.numpy()
    return (lower - 1e-12).clip(0, 1), found.upper.numpy() - lower <= 3e-3 * lower


def holds_at_corners(model, rows, labels, radii):
    signs = np.random.default_rng(0).choice([-1, 1], (SAMPLES, *rows.shape))
    answers = model.predict((rows + signs * radii[:, None]).reshape(-1, rows.shape[1]))
    return bool((answers.reshape(SAMPLES, -1) == labels).all())


def costs(ask, count: int, job: Job) -> Outcome:
    torch.set_num_threads(1)
    x, x_test, y, _ = diabetes(job.data_dir)
    rows = x_test[: job.scaled(count)]
    models = {name: make().fit(x, y) for name, make in WRAPPERS.items()}
    for name in ("threshold", "soft vote"):  # This loads the compiled loops.
        measure(models[name], rows[:1], models[name].predict(rows[:1]))

    def run(model):
        labels = model.predict(rows)
        (radii, settled), seconds = timed(lambda: ask(model, rows, labels))
        return seconds, settled, partial(holds_at_corners, model, rows, labels, radii)

    ours = job.ours(lambda: {name: run(model) for name, model in models.items()})
    alone = job.baseline(
        lambda: {name: sum(run(part)[0] for part in inside(m)) for name, m in models.items()}
    )
    ratios = {name: ours[name][0] / alone[name] for name in models}
    job.figures["worst_ratio"] = max(ratios.values())
    notes = []
    for name, (_, settled, _) in ours.items():
        left = "" if settled.all() else f" ({(~settled).sum()} open)"
        notes.append(f"{name} {ratios[name]:.1f}×{left}")
    agrees = all(check() for _, _, check in ours.values())
    return Outcome(f"{len(rows)} rows", agrees, ", ".join(notes))


TWICE = [Target("each within 2× its members", "worst_ratio", at_most=2)]
ROWS = [
    Row(
        "wrappers-verdicts",
        "Nine wrappers at one radius",
        partial(costs, decide, 150),
        TWICE,
        TABLE,
    ),
    Row("wrappers-radii", "L∞ radii of nine wrappers", partial(costs, measure, 20), TWICE, TABLE),
]
