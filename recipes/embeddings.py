"""Audit k-NN on the features of a frozen encoder. See configs/embeddings.yaml."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from _cli import run
from sklearn.datasets import load_digits
from torch import nn

from lightning_robust import audit_embeddings


def main(
    *,
    encoder: nn.Module,
    weights: Path | None = None,
    data: Path | None = None,
    radius: float | None = None,
    norm: Literal["l2", "linf", "l1"] = "l2",
    k: int = 5,
    test_size: int | None = None,
    seed: int = 0,
    out: Path = Path("outputs/embeddings"),
    experiment: str = "embeddings",
):
    """How robust is k-NN on an encoder's features? The radii are in feature space.

    Args:
        encoder: The import path of a module's class, or of a function that returns a module.
        weights: A state dict for the encoder.
        data: An NPZ file with the encoder's inputs as x and the labels as y. The default is
            scikit-learn's digits, of shape (1, 8, 8).
        radius: The threat's radius, in feature space. By default it is chosen from the data.
        norm: The threat's norm.
        k: The number of neighbours of the second k-NN.
        test_size: The number of test rows. The default is a quarter, and at most 1,000.
        seed: It decides the split.
        out: The folder for the report, the figure and the CSV files.
        experiment: The MLflow experiment.
    """
    if weights is not None:
        encoder.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    if data is None:
        digits = load_digits()
        x, y = digits.images[:, None] / 16, digits.target
    else:
        with np.load(data, allow_pickle=False) as arrays:
            if not {"x", "y"} <= set(arrays):
                raise ValueError(f"{data} must hold the arrays x and y, not {arrays.files}.")
            x, y = arrays["x"], arrays["y"]
    dataset = list(zip(torch.tensor(x, dtype=torch.float32), y.tolist(), strict=True))

    report = audit_embeddings(
        encoder,
        dataset,
        radius,
        norm=norm,
        k=k,
        test_size=test_size,
        seed=seed,
        experiment=experiment,
    )
    print(report)
    print("\nWrote", ", ".join(map(str, report.save(out))), f"and the MLflow run {report.run_id}.")
    return report


if __name__ == "__main__":
    run(main)
