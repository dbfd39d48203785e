"""Examples 1 to 3 of Bhattacharjee and Chaudhuri (2020): accurate, yet not astute."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from _cli import run
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    AttackCallback,
    HistogramModule,
    KernelModule,
    KNNModule,
    Threat,
    TrackedRun,
    mlflow_logger,
)

UNIT_INTERVAL = Threat("linf", 0.1, bounds=(0, 1))


def main(
    train_size: int = 5000, test_size: int = 2000, seed: int = 0, directory: Path | None = None
) -> pd.DataFrame:
    """Fit and attack each example's classifiers, as nested MLflow runs.

    Args:
        train_size: The number of training points.
        test_size: The number of test points.
        seed: Seeds the data.
        directory: The folder of the MLflow store.
    """
    logger, rows = mlflow_logger("non-parametric-examples", directory, run_name="examples"), {}
    with TrackedRun(logger) as parent:
        for number, example in enumerate([fast_sine, empty_cell, heavy_tails], start=1):
            threat, (x, y), models = example(np.random.default_rng(seed), train_size + test_size)
            for name, (model, own_set) in models.items():
                child = parent.child(f"example {number}: {name}", threat=threat, seed=seed)
                trainer = Trainer(
                    logger=child.logger,
                    callbacks=[AttackCallback(threat)],
                    max_epochs=1,
                    accelerator="cpu",
                    devices=1,
                    enable_checkpointing=False,
                    enable_progress_bar=False,
                    enable_model_summary=False,
                )
                with child:
                    trainer.fit(model, loader(*(own_set or (x[test_size:], y[test_size:]))))
                    test_set = loader(x[:test_size], y[:test_size])
                    [rows[number, name]] = trainer.test(model, test_set, verbose=False)
        table = pd.DataFrame(rows).T.rename_axis(["example", "classifier"])
        parent.log_text(table.to_csv(), "results.csv")
    print(table.round(3).to_string())
    return table


def fast_sine(rng, n):
    """The likelier label flips every r/4, so the Bayes classifier is astute nowhere."""
    r = UNIT_INTERVAL.radius
    x = rng.random(n)
    y = rng.random(n) < (1 + np.sin(4 * np.pi * x / r)) / 2
    # 1-NN on the centres of those stretches is exactly the Bayes classifier.
    centres = np.arange(r / 8, 1, r / 4)
    models = {
        "Bayes": (KNNModule(), (centres, np.sin(4 * np.pi * centres / r) > 0)),
        "constant": (KNNModule(), ([0.5], [1])),
        "1-NN": (KNNModule(), None),
        "pruned 1-NN": (KNNModule(prune=UNIT_INTERVAL), None),
    }
    return UNIT_INTERVAL, (x, y), models


def empty_cell(rng, n):
    """The histogram's cell (¼, ½) stays empty, so it predicts class 0 right beside class 1."""
    y = rng.random(n) < 0.5
    x = np.where(y, rng.uniform(0, 0.25, n), rng.uniform(0.5, 1, n))
    models = {"histogram": (HistogramModule(root=(0, 1)), None), "1-NN": (KNNModule(), None)}
    return UNIT_INTERVAL, (x, y), models


def heavy_tails(rng, n):
    """A kernel that decays slowly lets the heavier of two atoms outvote the lighter."""
    y = rng.random(n) < 0.9
    kernels = {
        "exp(-min(u, 0.2)²) kernel": lambda u: torch.exp(-(u.clamp(max=0.2) ** 2)),
        "1/(1 + u) kernel": lambda u: 1 / (1 + u),
        "Gaussian kernel": "gaussian",
    }
    models = {
        name: (KernelModule(lambda n: n**-0.5, kernel, non_increasing=True), None)
        for name, kernel in kernels.items()
    }
    return Threat("linf", 0.3), (2.0 * y - 1, y), models


def loader(x, y):
    x, y = torch.tensor(x, dtype=torch.float64), torch.tensor(y, dtype=torch.int64)
    return DataLoader(TensorDataset(x[:, None], y), batch_size=1000)


if __name__ == "__main__":
    run(main)
