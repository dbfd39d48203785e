from pathlib import Path

import numpy as np
import pytest
import torch
from _cli import run
from embeddings import main

from lightning_robust.workflows.runs import load_results
from tests.tracking.stores import new_store

CONFIG = str(Path(__file__).parents[2] / "recipes" / "configs" / "embeddings.yaml")
SMALL = ["--k", "1", "--test-size", "10"]


@pytest.mark.slow
def test_the_shipped_config_audits_digits(capsys):
    new_store()
    report = run(main, ["--config", CONFIG, *SMALL])
    assert "1,797 rows, 16 features" in capsys.readouterr().out
    assert report.summary.accuracy["1-NN"] >= 0.8
    assert set(load_results("embeddings").units) == {"the encoder's feature space"}


@pytest.mark.slow
def test_a_users_encoder_gets_its_weights_and_its_data():
    new_store()
    np.savez("data.npz", x=np.arange(20.0)[:, None], y=["low"] * 10 + ["high"] * 10)
    torch.save({"weight": torch.tensor([[7.0]]), "bias": torch.zeros(1)}, "encoder.pt")
    encoder = [
        "--encoder",
        "torch.nn.Linear",
        "--encoder.in_features=1",
        "--encoder.out_features=1",
    ]
    report = run(main, [*encoder, "--weights", "encoder.pt", "--data", "data.npz", *SMALL])
    assert report.separation == 7
