"""PAC-Bayes jobs that run as processes of their own: `python -m tests.workflows.jobs NAME`."""

import os
import signal
import sys

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from lightning_robust import BoundLogger, PosteriorModule, certify, evaluate_vote
from tests import toys


class KillAt(pl.Callback):
    """SIGKILL in the middle of the third epoch of one stage."""

    def __init__(self, stage):
        self.stage = stage

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (module._name, trainer.current_epoch, batch_idx) == (self.stage, 2, 1):
            os.kill(os.getpid(), signal.SIGKILL)


def resumable(kill=None, folder=".", workers=0):
    """Both stages, each from its last checkpoint in `folder` if there is one."""
    data = toys.split(augment=lambda x: x + torch.rand(4) / 9, num_workers=workers)

    def fit(module, epochs):
        saver = ModelCheckpoint(f"{folder}/{module._name}", save_last=True)
        last = f"{saver.dirpath}/last.ckpt"
        trainer = toys.trainer(epochs, callbacks=[saver, KillAt(kill)], enable_checkpointing=True)
        trainer.fit(
            module, data, ckpt_path=last if os.path.exists(last) else None, weights_only=True
        )
        return module

    net = toys.network(2, nn.BatchNorm1d(8), nn.Dropout(0.2))
    prior = fit(toys.new_prior(net, variance=[1e-3, 1e-2]), 4)
    return certify(fit(PosteriorModule(prior), 4), data, n=2, draws=2000, progress=False)


def certify_together():
    data = toys.PacBayesDataModule(toys.blobs(700), toys.blobs(251, seed=1), 451)
    options = {"devices": 2, "strategy": "ddp"}
    prior = toys.fitted(toys.new_prior(toys.network(2, nn.BatchNorm1d(8))), data, **options)
    posterior = toys.fitted(PosteriorModule(prior), data, callbacks=BoundLogger(), **options)
    rank = torch.distributed.get_rank()
    for name, shared in (("shared", True), ("alone", False)):
        settings = {"n": 2, "progress": False, "across_ranks": shared}
        certify(posterior, data, draws=900, **settings).save(f"{name}{rank}.json")
        with open(f"{name}{rank}.txt", "w") as file:
            file.write(repr(evaluate_vote(posterior, data, **settings)))
    (tested,) = toys.trainer(**options).test(posterior, data, verbose=False)
    x, y = data.test_set.tensors
    assert abs(tested["test/accuracy"] - (posterior(x).argmax(1) == y).float().mean()) < 1e-6


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
