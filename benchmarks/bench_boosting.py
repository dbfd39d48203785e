"""Robust boosting beside the published figures, and beside LightGBM's speed.

Errors are those of `verify` on test rows, which choose nothing. A row that it leaves undecided
counts as an error. Our time is that of the fit.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import Job, Outcome, Row, Target, gigabytes, seconds, within

from lightning_robust import RobustBoostingClassifier, Threat, load_mnist, verify

HELD_BACK_IMAGES = 2_000
TABLES = (
    "banknote-authentication",
    "breast-cancer",
    "diabetes",
    "ionosphere",
    "parkinsons",
    "sonar",
    "spambase",
)


def booster(threat: Threat, **settings) -> RobustBoostingClassifier:
    """With the compiled loops loaded, so that no time includes compiling them."""
    RobustBoostingClassifier(Threat("linf", 0.1), progress=False).fit([[0.0], [1.0]], [0, 1])
    return RobustBoostingClassifier(threat, random_state=0, progress=False, **settings)


def fit(job: Job, work):
    start = time.process_time()
    result = job.ours(work)
    job.figures["cpu_seconds"] = time.process_time() - start
    return result


def images(job: Job, fashion: bool, classes) -> list[np.ndarray]:
    """The training images and labels, then the test ones. Fashion-MNIST may be the system's."""
    elsewhere = fashion and not (job.data_dir / "fashion-mnist").exists()
    parts = []
    for part in load_mnist(None if elsewhere else job.data_dir, classes, fashion):
        x, y = (tensor[: job.scaled(len(tensor))] for tensor in part.tensors)
        parts += [x.flatten(1).numpy(), y.numpy()]
    return parts


def with_shifts(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image also one pixel left, right, up and down, as the published figure had."""
    padded = np.pad(x.reshape(-1, 28, 28), ((0, 0), (1, 1), (1, 1)))
    corners = ((1, 1), (1, 0), (1, 2), (0, 1), (2, 1))
    shifted = [padded[:, top : top + 28, left : left + 28] for top, left in corners]
    return np.concatenate(shifted).reshape(-1, 784), np.tile(y, len(corners))


def measured(job: Job, model: RobustBoostingClassifier, x, y) -> Outcome:
    verdicts = verify(model, x, y, model.threat, progress=False)
    claimed = model.proved_margin(x, y) > 0
    job.figures["error"] = 100 * (1 - verdicts.lower)
    note = (
        f"worst-case error {job.figures['error']:.2f}% with {int(verdicts.undecided.sum())} "
        f"undecided; by the margin {100 * (1 - claimed.mean()):.2f}%; "
        f"plain error {100 * (1 - model.score(x, y)):.2f}%; {model.n_estimators_} rounds; "
        f"{job.figures['cpu_seconds']:.0f} s of CPU"
    )
    return Outcome(f"{len(x):,} test images", not verdicts.refuted.numpy()[claimed].any(), note)


def by_default(fashion: bool, classes, radius: float, job: Job) -> Outcome:
    x, y, x_test, y_test = images(job, fashion, classes)
    model = booster(Threat("linf", radius, bounds=(0, 1)))
    fit(job, lambda: model.fit(x, y))
    return measured(job, model, x_test, y_test)


def shifted_digits(job: Job) -> Outcome:
    """Images are held back before they are shifted, or their copies would be learnt."""
    x, y, x_test, y_test = images(job, False, None)
    held = job.scaled(HELD_BACK_IMAGES)
    shifted = with_shifts(x[held:], y[held:])
    model = booster(Threat("linf", 0.3, bounds=(0, 1)), learning_rate=0.4, n_estimators=120)
    fit(job, lambda: model.fit(*shifted, X_val=x[:held], y_val=y[:held]))
    return measured(job, model, x_test, y_test)


def folds(folder: Path, count: int):
    for name in TABLES:
        with np.load(folder / "robust-trees" / f"{name}.npz") as stored:
            threat = Threat("linf", stored["radius"], bounds=(0, 1))
            for fold in range(count):
                parts = ("x_train", "y_train", "x_test", "y_test")
                yield threat, *(stored[f"{part}_{fold}"] for part in parts)


def seven_tables(job: Job) -> Outcome:
    splits = list(folds(job.data_dir, job.scaled(5)))
    models = [booster(threat) for threat, *_ in splits]
    fit(job, lambda: [model.fit(*split[1:3]) for model, split in zip(models, splits, strict=True)])
    astuteness = []
    undecided = 0
    sound = True
    for model, (threat, _, _, x, y) in zip(models, splits, strict=True):
        verdicts = verify(model, x, y, threat, progress=False)
        astuteness.append(verdicts.lower)
        undecided += int(verdicts.undecided.sum())
        sound &= not verdicts.refuted.numpy()[model.proved_margin(x, y) > 0].any()
    means = np.reshape(astuteness, (len(TABLES), -1)).mean(axis=1)
    job.figures["astuteness"] = means.mean()
    each = ", ".join(f"{name} {mean:.3f}" for name, mean in zip(TABLES, means, strict=True))
    note = f"mean astuteness {means.mean():.4f} with {undecided} undecided: {each}"
    return Outcome(f"{len(splits)} fits", sound, note)


def million_rows(job: Job) -> Outcome:
    from lightgbm import LGBMClassifier

    generator = np.random.default_rng(0)
    x = generator.standard_normal((job.scaled(1_000_000), 30), np.float32)
    signal = x[:, :10] @ np.linspace(1, 0.1, 10) + 2 * x[:, 10] * x[:, 11] + np.sin(2 * x[:, 12])
    y = signal + generator.logistic(size=len(x)) > 0
    trees = {"n_estimators": 100, "max_depth": 6, "learning_rate": 0.2}
    ours = booster(Threat("linf", 0.1), early_stopping=False, **trees)
    theirs = LGBMClassifier(num_leaves=64, n_jobs=torch.get_num_threads(), verbose=-1, **trees)
    fit(job, lambda: ours.fit(x, y))
    start = time.process_time()
    job.baseline(lambda: theirs.fit(x, y))
    note = (
        f"{job.figures['cpu_seconds']:.1f} s of CPU against {time.process_time() - start:.1f} s; "
        f"accuracy on 20,000 training rows {ours.score(x[:20_000], y[:20_000]):.3f} against "
        f"{theirs.score(x[:20_000], y[:20_000]):.3f}"
    )
    return Outcome(f"{len(x):,} rows of 30 columns", None, note)


def error_below(percent: float) -> Target:
    return Target(f"error below {percent}%", "error", at_most=percent - 1e-9)


ROWS = [
    Row(
        "boosting-mnist-1v5",
        "Robust boosting, MNIST 1v5 at 0.3",
        partial(by_default, False, (1, 5), 0.3),
        [error_below(1.3), seconds(60)],
        ["mnist"],
    ),
    Row(
        "boosting-mnist-2v6",
        "Robust boosting, MNIST 2v6 at 0.3",
        partial(by_default, False, (2, 6), 0.3),
        [error_below(3.8), seconds(60)],
        ["mnist"],
    ),
    Row(
        "boosting-fashion-shoes",
        "Robust boosting, sandal v sneaker at 0.1",
        partial(by_default, True, (5, 7), 0.1),
        [error_below(8.0), seconds(60)],
    ),
    Row(
        "boosting-ten-mnist",
        "Robust boosting, all of MNIST at 0.3, with shifted images",
        shifted_digits,
        [error_below(12.46), seconds(1200)],
        ["mnist"],
    ),
    Row(
        "boosting-ten-fashion",
        "Robust boosting, all of Fashion-MNIST at 0.1",
        partial(by_default, True, None, 0.1),
        [error_below(23.17), seconds(1200)],
    ),
    Row(
        "boosting-tables",
        "Robust boosting, seven tables with default settings",
        seven_tables,
        [Target("astuteness .72", "astuteness", at_least=0.72)],
        ["robust-trees"],
    ),
    Row(
        "boosting-million",
        "Robust boosting beside LightGBM, 100 trees of depth 6",
        million_rows,
        [within(5), gigabytes(2)],
    ),
]
