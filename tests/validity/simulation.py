"""Repeat the whole pipeline where the true risks are known, and count the bounds that fail.

The distribution is uniform on a finite population, and the voters are linear, so a vote predicts
as its mean weights do. The truth is computed here in NumPy, sharing no code with the package; the
expectations over the attack's noise and over voters are sampled, to about 0.003.
"""

from collections import Counter
from itertools import product

import numpy as np
import torch
from scipy import special, stats
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import (
    IFGSM,
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    Threat,
    certify,
)
from lightning_robust.bounds.forms import RISKS, exact_forms
from lightning_robust.core.seeds import stream
from tests import toys

DELTA, RADIUS, NOISE, N, M = 0.5, 0.1, 0.05, 3, 300
ATTACK = IFGSM(Threat("linf", RADIUS), steps=1, noise=NOISE)


def population():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2000, 3)), rng.integers(2, size=2000)
    x[:, 0] += 1.5 * (2 * y - 1)
    return x, y


def true_risks(posterior, x, y, seed):
    """The vote's risk and a drawn voter's expected loss, for the posterior's objective."""
    rng, sign = np.random.default_rng(seed), 2.0 * y[:, None] - 1
    mean = np.diff(posterior.gaussian.net.weight.numpy(force=True), axis=0)[0]
    drawn = mean + np.sqrt(2 * posterior.gaussian.variance) * rng.normal(size=(100, len(mean)))
    w = np.vstack([mean, drawn])
    if posterior.hparams["objective"] == "worst_case":
        margins = (sign * x) @ w.T - RADIUS * np.abs(w).sum(1)
    else:
        attacked = posterior.prior.draw(stream("omega", seed))["weight"].numpy(force=True)
        step = -RADIUS * sign * np.sign(attacked[1] - attacked[0])
        count = N if posterior.hparams["objective"] == "averaged_max" else 1
        noisy = (step + rng.uniform(-NOISE, NOISE, (count, *x.shape))).clip(-RADIUS, RADIUS)
        margins = ((sign * (x + noisy)) @ w.T).min(0)
    losses = special.expit(-margins) if posterior.hparams["voters"] == "soft" else margins <= 0
    return (margins[:, 0] <= 0).mean(), losses[:, 1:].mean()


def repetition(seed):
    """Yield (risk, form, voters), the certificate, and the two true risks."""
    x, y = population()
    rows = np.random.default_rng(seed).integers(len(y), size=M + 60)
    sample = TensorDataset(torch.tensor(x[rows], dtype=torch.float32), torch.tensor(y[rows]))
    data = PacBayesDataModule(sample, None, M, 100, seed, allow_duplicates=True)
    torch.manual_seed(seed)
    net = nn.Linear(3, 2, bias=False)
    prior = PriorModule(net, 0.003, ATTACK, learning_rate=0.5, seed=seed)
    toys.fitted(prior, data, 4, limit_val_batches=0)
    for risk, voters in product(RISKS, ("hard", "soft")):
        posterior = PosteriorModule(prior, risk, voters, learning_rate=0.01, seed=seed)
        toys.fitted(posterior, data, 1, limit_val_batches=0)
        truth = true_risks(posterior, x, y, seed)
        for form in exact_forms(risk):
            options = {"form": form, "n": N, "draws": 3000, "seed": seed, "progress": False}
            yield (
                (risk, form, voters),
                certify(posterior, data, delta=DELTA, risk=risk, **options),
                *truth,
            )


def simulate(repetitions):
    """For each (risk, form, voters): the counts of violations, and the sums of the figures."""
    totals = {}
    for seed in range(repetitions):
        for key, certificate, vote, voter in repetition(seed):
            totals.setdefault(key, Counter()).update(
                vote_violations=int(certificate.bound < vote),
                voter_violations=int(certificate.voter_bound < voter),
                not_vacuous=int(certificate.bound < 1),
                empirical=certificate.empirical,
                true_voter=voter,
                voter_bound=certificate.voter_bound,
            )
    return totals


def monte_carlo_violations(draws, repetitions, delta):
    """The block bound alone, where a voter is right on nearly all of S or wrong on nearly all.

    Sharing a network between blocks, or counting examples as draws, then fails often.
    """
    x = 1 + 0.01 * torch.arange(60.0)[:, None] / 60
    data = PacBayesDataModule(TensorDataset(x, torch.ones(60)), bound_size="all")
    net = nn.Linear(1, 2, bias=False)
    net.weight.data = torch.tensor([[0.0], [0.5]])
    posterior = PosteriorModule(PriorModule(net, 0.5, ATTACK), "worst_case", data_free=True)
    truth = stats.norm.cdf(-0.5)
    certificates = (
        certify(posterior, data, delta=5 * delta, draws=draws, seed=seed, progress=False)
        for seed in range(repetitions)
    )
    return sum(certificate.empirical_upper < truth for certificate in certificates)
