"""Small data, networks and Trainers for the PAC-Bayes tests."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import PGD, PacBayesDataModule, PosteriorModule, PriorModule, Threat

THREAT = Threat("linf", 0.1)
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


def blobs(count=300, classes=2, seed=0, spread=0.5):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (count,), generator=generator)
    x = 1.5 * torch.eye(4)[y] + spread * torch.randn(count, 4, generator=generator)
    return TensorDataset(x, y)


def split(classes=2, **options):
    options = {"bound_size": 120, "batch_size": 30} | options
    return PacBayesDataModule(blobs(300, classes), blobs(60, classes, seed=1), **options)


def network(classes=2, *middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.ReLU(), nn.Linear(8, classes))


def trainer(epochs=1, **options):
    defaults = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", **QUIET}
    return pl.Trainer(max_epochs=epochs, **defaults | options)


def new_prior(net=None, **options):
    defense = PGD(THREAT, steps=2, noise=0.01)
    options = {"variance": 1e-3, "defense": defense, "learning_rate": 0.05} | options
    return PriorModule(network() if net is None else net, **options)


def fitted(module, data, epochs=2, **options):
    trainer(epochs, **options).fit(module, data)
    return module


def trained_posterior(data, net=None, **options):
    return fitted(PosteriorModule(fitted(new_prior(net), data), **options), data, 1)


class BlobsData(PacBayesDataModule):
    """`split()` under a name that a YAML file can give."""

    def __init__(self):
        super().__init__(blobs(), bound_size=120, batch_size=30)
