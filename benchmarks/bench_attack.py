"""The default AttackCallback against torchattacks' PGD, on an adversarially trained network."""

import sys
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import torchattacks
from harness import Job, Outcome, Row, speedup
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_robust import PGD, AdversarialTraining, AttackCallback, Threat, load_mnist

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from adversarial_training import Classifier

THREAT = Threat("linf", 0.2, bounds=(0, 1))
BATCH, MOST_RESTARTS = 250, 10
# (steps, step size in radii): Madry's rule of 2.5 radii in all, and torchattacks' own ratio.
SCHEDULES = [(10, 0.25), (20, 0.125), (40, 0.25), (100, 0.025), (100, 0.25)]


def trainer(callback: pl.Callback) -> pl.Trainer:
    return pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def pgd_until(
    goal: int,
    net: nn.Module,
    x: torch.Tensor,
    y: torch.Tensor,
    steps: int,
    size: float,
    limit: float,
) -> tuple[int, int, float]:
    """Restart on survivors until `goal` errors or `limit` seconds: errors, restarts, seconds."""
    attack = torchattacks.PGD(net, eps=THREAT.radius, alpha=size * THREAT.radius, steps=steps)
    start, restarts = time.perf_counter(), 0
    right = net(x).argmax(1) == y
    while (
        restarts < MOST_RESTARTS and (~right).sum() < goal and time.perf_counter() - start < limit
    ):
        restarts += 1
        for rows in right.nonzero()[:, 0].split(BATCH):
            right[rows] = net(attack(x[rows], y[rows])).argmax(1) == y[rows]
    return int((~right).sum()), restarts, time.perf_counter() - start


def measure(job: Job) -> Outcome:
    pl.seed_everything(0, verbose=False)
    train_set, test_set = load_mnist(job.data_dir / "mnist")
    module, n = Classifier(), job.scaled(1000)
    train = DataLoader(Subset(train_set, range(32_000)), batch_size=64, shuffle=True)
    trainer(AdversarialTraining(PGD(THREAT, steps=5), warmup_epochs=0.3)).fit(module, train)

    test = DataLoader(Subset(test_set, range(n)), batch_size=BATCH)
    [figures] = job.ours(lambda: trainer(AttackCallback(THREAT)).test(module, test, verbose=False))
    errors = round(n * (1 - figures["test/astuteness_upper"]))

    net, (x, y) = module.net.eval(), test_set[:n]
    runs, limit = [], float("inf")
    for steps, size in SCHEDULES:
        found, restarts, seconds = pgd_until(errors, net, x, y, steps, size, limit)
        runs.append((min(found, errors), -seconds, found, steps, restarts))
        limit = min(limit, seconds) if found >= errors else limit
    # The fastest that finds as many errors; failing that, the fastest of those that find most.
    _, negated, found, steps, restarts = max(runs)
    job.figures.update(baseline_seconds=-negated, speedup=-negated / job.figures["seconds"])
    note = f"we find {errors} errors; PGD, {steps} steps × {restarts} restarts, finds {found}"
    return Outcome(f"{n:,} images", agrees=errors >= 0.98 * max(run[2] for run in runs), note=note)


ROWS = [
    Row(
        "attack-mnist",
        "Default AttackCallback on an adversarially trained MNIST net",
        measure,
        [speedup(2)],
        needs=["mnist"],
    )
]
