"""Users' modules and data, for the callbacks that train."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_robust import Threat
from tests.callbacks.users import loader, trainer

THREAT = Threat("linf", 0.1)


class Student(pl.LightningModule):
    """Its step is `loss(module, batch)`, and it keeps every loss."""

    def __init__(self, net, loss=None, rate=0.1, optimizer=torch.optim.SGD):
        super().__init__()
        self.net, self.loss, self.rate, self.optimizer = net, loss, rate, optimizer
        self.losses = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = self.loss(self, batch) if self.loss else cross_entropy(self(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), self.rate)


class Residual(nn.Module):
    def __init__(self, width=12, classes=2):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(20, width), nn.BatchNorm1d(width), nn.ReLU(True))
        self.block = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.05))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        x = self.first(x)
        out = self.block(x)
        out += x
        return self.head(out.relu())


def fragile_data(count=256, seed=0):
    """Feature 0 is robust and right 9 times in 10. The others are always right, but tiny."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (count,), generator=generator)
    x = 0.05 * (2.0 * y[:, None] - 1) + 0.02 * torch.randn(count, 20, generator=generator)
    x[:, 0] = (2.0 * y - 1) * torch.where(torch.rand(count, generator=generator) < 0.9, 1, -1)
    return x, y


def mlp(classes=2, *tail):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 6), nn.ReLU(), nn.Linear(6, classes), *tail)


def fit(module, callback, data=None, ckpt_path=None, **options):
    run = trainer(*[callback] * (callback is not None), **options)
    run.fit(module, data or loader(*fragile_data(32), batch_size=16), ckpt_path=ckpt_path)
    return run


def weights(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()
