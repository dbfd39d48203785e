"""A user's own module and Trainer, which know nothing of this package."""

import lightning.pytorch as unified
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import AttackCallback


class Steps:
    def __init__(self, net):
        super().__init__()
        self.net, self.batches = net, []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        x, y = list(batch.values() if isinstance(batch, dict) else batch)[:2]
        return nn.functional.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Classifier(Steps, pl.LightningModule):
    pass


class UnifiedClassifier(Steps, unified.LightningModule):
    pass


def trainer(*callbacks, namespace=pl, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "max_epochs": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return namespace.Trainer(callbacks=list(callbacks), **defaults | options)


def loader(*tensors, batch_size=64, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def measure(module, loaders, attack, trainer_options=None, **options):
    """The figures that a test run logs."""
    run = trainer(AttackCallback(attack, **options), **trainer_options or {})
    run.test(module, loaders, verbose=False)
    return {key: value.item() for key, value in run.callback_metrics.items()}


def small_problem(n=24):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, 2)
    )
    x = torch.rand(n, 4)
    return net, x, (x[:, 0] > 0.5).long()
