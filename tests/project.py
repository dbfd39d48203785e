"""An ordinary Lightning project, written once for each namespace. It knows nothing of us."""

import lightning as L
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import PacBayesDataModule

MEAN = [0.4, 0.5]
STD = [0.2, 0.4]


def images(count, seed):
    """Normalised 2 × 4 × 4 images, whose class is the brighter channel."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (count,), generator=generator)
    raw = 0.3 * torch.rand(count, 2, 4, 4, generator=generator)
    raw[torch.arange(count), y] += 0.7
    return TensorDataset((raw - torch.tensor([[MEAN]]).T) / torch.tensor([[STD]]).T, y)


class Network(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        layers = nn.Linear(32, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)
        super().__init__(nn.Flatten(), *layers)


class Steps:
    def __init__(self):
        super().__init__()
        self.net = Network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        x = x.roll(batch_idx + 1, -1)
        scores = self(x.lerp(x.flip(0), 0.1))
        return 0.9 * cross_entropy(scores, y) + 0.1 * cross_entropy(scores, y.flip(0))

    def validation_step(self, batch, batch_idx):
        pass

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Loaders:
    def __init__(self):
        super().__init__()
        self.transfers = 0

    def train_dataloader(self):
        return DataLoader(images(64, 0), 16)

    def val_dataloader(self):
        return DataLoader(images(8, 1), 8)

    def test_dataloader(self):
        return DataLoader(images(8, 2), 8)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        return batch


class Classifier(Steps, pl.LightningModule):
    pass


class Data(Loaders, pl.LightningDataModule):
    pass


class UnifiedClassifier(Steps, L.LightningModule):
    pass


class UnifiedData(Loaders, L.LightningDataModule):
    pass


class SplitData(PacBayesDataModule):
    def __init__(self):
        super().__init__(images(96, 0), images(8, 2), bound_size=32, batch_size=16)
