"""Trains and smooths under two DDP ranks, and saves what each one found."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_robust import CertifiedTraining, NoiseTraining, SmoothedModule, Threat, verify
from tests.callbacks.students import THREAT, Residual, Student, fragile_data, mlp, weights
from tests.callbacks.users import loader, trainer


class InOrder(Student):
    """Each step sees the same 16 examples, however many ranks share them."""

    def train_dataloader(self):
        data, ranks = TensorDataset(*fragile_data(64)), self.trainer.world_size
        sampler = DistributedSampler(data, ranks, self.global_rank, shuffle=False)
        return DataLoader(data, 16 // ranks, sampler=sampler)


class Saver(pl.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_end(self, run, module):
        smoothed, passes = SmoothedModule(net := mlp(), 0.5, samples=300), []
        net.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
        verdicts = verify(smoothed, *fragile_data(40), Threat("l2", 0.1))
        found = {"weights": weights(module), "proved": verdicts.proved, "passes": sum(passes)}
        torch.save(found, f"{self.name}-{run.world_size}-{run.global_rank}.pt")


def train(name, **options):
    if name == "ibp":
        run = trainer(CertifiedTraining(THREAT, "ibp"), Saver(name), **options)
        return run.fit(InOrder(mlp()))
    sabr, noise = CertifiedTraining(THREAT, "sabr"), NoiseTraining(0.5, consistency=5)
    run = trainer(sabr if name == "sabr" else noise, Saver(name), precision="bf16-mixed", **options)
    return run.fit(Student(Residual()), loader(*fragile_data(64), batch_size=8))


def train_each():
    for name in ("ibp", "sabr", "noise"):
        train(name, devices=2, strategy="ddp")
