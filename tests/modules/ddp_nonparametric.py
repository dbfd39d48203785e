"""Two ranks share 11 examples, which DDP pads to 12. Run by test_nonparametric.py."""

import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import KNNModule


def trainer(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    return Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet, **settings)


def fit_and_test():
    x, y, seen = torch.arange(11.0), torch.arange(11) % 2, {}
    for name in ("whole", "shuffled", "split"):
        model, runner = KNNModule(), trainer(use_distributed_sampler=name != "whole")
        runner.fit(model, DataLoader(TensorDataset(x, y), 4, shuffle=name == "shuffled"))
        seen[name] = model.state_dict()["_extra_state"]["x"].flatten().tolist()
    y[0] = 1  # the one error is the example that the padding repeats
    seen["accuracy"] = runner.test(model, DataLoader(TensorDataset(x, y), 5))[0]["test/accuracy"]
    torch.save(seen, f"rank{runner.global_rank}.pt")
