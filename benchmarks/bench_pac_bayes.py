"""PAC-Bayes on MNIST 1v7 with the small network: certifying, and training the posterior."""

import logging
import math
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from harness import Job, Outcome, Row, Target, speedup, timed, within
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    PGD,
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    Threat,
    certify,
    load_mnist,
)
from lightning_robust.core.seeds import stream
from lightning_robust.votes.perturbations import Perturbations, chunk_size

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from _networks import small_cnn

THREAT = Threat("linf", 0.1, bounds=(0, 1))
ATTACK = PGD(THREAT, steps=20, noise=0.01)
N, DRAWS, TIMED_PASSES = 50, 30_000, 20


def fit(module, data, epochs=1):
    logging.disable(logging.WARNING)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=epochs, enable_checkpointing=False, accelerator="cpu", **quiet)
    trainer.fit(module, data)
    return module


def trained_prior(job, epochs):
    torch.manual_seed(0)
    data = PacBayesDataModule(*load_mnist(job.data_dir, classes=(1, 7)), job.scaled(5000))
    return fit(PriorModule(small_cnn(2), 1e-6, THREAT, pick_last=1), data, epochs), data


def certifying(job: Job) -> Outcome:
    prior, data = trained_prior(job, 5)
    posterior, (x, y) = PosteriorModule(prior), data.bound_set[:]
    omega, chunks = Perturbations(posterior.prior, ATTACK, N, 0), torch.arange(len(y))

    def attack():
        parts = chunks.split(chunk_size(x, N))
        return torch.cat([omega(x[rows], y[rows], rows, "S")[:, 0].clone() for rows in parts])

    points, attack_seconds = timed(attack, 2)
    draws = job.scaled(DRAWS)
    certificate = job.ours(
        lambda: certify(posterior, data, ATTACK, draws=draws, progress=False), repeats=2
    )
    job.figures["seconds"] -= attack_seconds
    job.figures["slack"] = certificate.empirical_upper - certificate.empirical

    @torch.no_grad()
    def full_passes():
        wrong = 0
        for network in posterior.gaussian.voters(TIMED_PASSES, stream("baseline")):
            for inputs, labels in zip(points.split(250), y.split(250), strict=True):
                wrong += (network(inputs).argmax(1) != labels).sum().item()
        return wrong / TIMED_PASSES / len(y)

    empirical = job.baseline(full_passes, repeats=2, extrapolate=certificate.draws / TIMED_PASSES)
    agrees = abs(empirical - certificate.empirical) <= 0.1 / math.sqrt(len(y))
    note = f"slack {job.figures['slack']:.4f}; the attack, {attack_seconds:.3g} s, is left out"
    return Outcome(f"m = {len(y):,}, {certificate.draws:,} draws", agrees, note)


class Plain(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net.requires_grad_().train()

    def training_step(self, batch):
        x, y = batch
        logits = self.net(ATTACK(self.net, x, y, seed=self.global_step))
        return (1 - logits.softmax(1).gather(1, y[:, None])).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2.5e-6)


def training(job: Job) -> Outcome:
    prior, data = trained_prior(job, 2)
    x, y = data.bound_set[:]
    loader = DataLoader(TensorDataset(x, y), data.batch_size, shuffle=True)
    posterior = job.ours(lambda: fit(PosteriorModule(prior, attack=ATTACK), data), repeats=2)
    plain = job.baseline(lambda: fit(Plain(posterior.prior_network()), loader), repeats=2)
    same = (posterior(x[:500]).argmax(1) == plain.net(x[:500]).argmax(1)).float().mean()
    return Outcome(f"{len(y):,} images", bool(same > 0.99))


ROWS = [
    Row(
        "certify",
        "`certify` on MNIST, against one full pass for each network",
        certifying,
        [speedup(100), Target("slack 0.002", "slack", at_most=0.002)],
        needs=["mnist"],
    ),
    Row("posterior", "An epoch of posterior training", training, [within(1.3)], needs=["mnist"]),
]
