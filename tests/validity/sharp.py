"""Settings with a closed-form risk, in each of which one part of a bound has nothing to spare.

Each takes a seed, runs the real `certify` on a new sample, and returns the bound and the truth.
"""

from functools import partial

import torch
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import (
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    Threat,
    Uniform,
    certify,
)
from tests import grid, toys

DELTA = 0.2
STILL = Uniform(Threat("linf", 0))


def whole(x, y):
    return PacBayesDataModule(TensorDataset(x, y), bound_size="all", allow_duplicates=True)


def certified(posterior, data, **options):
    options = {"risk": "averaged"} | options
    return certify(posterior, data, delta=DELTA, n=1, progress=False, **options)


def untrained(net, variance, seed, attack=STILL, **options):
    prior = PriorModule(net, variance, attack)
    return PosteriorModule(prior, data_free=True, seed=seed, **{"vote_size": 1} | options)


def noise(seed, count=100):
    """y·x is standard normal in 200 dimensions, so every classifier errs half of the time."""
    torch.manual_seed(seed)
    net = nn.Linear(200, 1, bias=False)
    nn.init.zeros_(net.weight)
    return net, torch.randn(count, 200), torch.randint(2, (count,))


def moved(seed, deviations, **options):
    """A posterior that lies this many standard deviations along the sample's mean."""
    net, x, y = noise(seed)
    posterior, mean = untrained(net, 1.0, seed, **options), (2.0 * y - 1) @ x
    posterior.gaussian.net.weight.data[0] = 0.9999 * deviations * mean / mean.norm()
    return posterior, whole(x, y)


def at_the_budget(deviations, seed):
    posterior, data = moved(seed, deviations, kl_budget=deviations**2 / 2)
    return certified(posterior, data, vote="drawn").bound, 0.5


def without_a_budget(seed):
    return certified(*moved(seed, 8), vote="drawn").bound, 0.5


def far_from_the_prior(seed):
    return certified(*moved(seed, 8), draws=2000, seed=seed).voter_bound, 0.5


def best_of_rough_voters(seed):
    """The least change of w makes sign(sin 20 w·x) another classifier, on the same drawn noise."""
    net, x, y = noise(seed)
    rough, posteriors = grid.Then(net, lambda out: (20 * out).sin()), []
    for _ in range(20):
        posteriors.append(untrained(rough, 1.0, seed, kl_budget=0.02))
        posteriors[-1].gaussian.net.net.weight.data = 0.01 * torch.randn(1, 200)
    best = max(posteriors, key=lambda posterior: (posterior(x).argmax(1) == y).sum())
    return certified(best, whole(x, y), vote="drawn", tried=20).bound, 0.5


def memorising_prior(seed):
    net, x, y = noise(seed, 200)
    data = PacBayesDataModule(TensorDataset(x, y), None, 100, 100, seed)
    prior = PriorModule(net, 1e-8, pick_last=1, learning_rate=0.1)
    posterior = PosteriorModule(toys.fitted(prior, data), attack=STILL, kl_budget=0, vote_size=1)
    return certified(posterior, data, vote="drawn").bound, 0.5


def contested(position, seed):
    """A fifth of the inputs lie at (position, position), and the rest far on the right side."""
    torch.manual_seed(seed)
    x = torch.where(torch.rand(1000, 1) < 0.2, position, torch.tensor([10.0, 0.0]))
    net = nn.Linear(2, 2, bias=False)
    net.weight.data = torch.tensor([[0.0, 0.0], [10.0, -10.3]])
    posterior = untrained(net, 1.0, seed)
    return certified(posterior, whole(x, torch.ones(1000)), draws=4000, seed=seed).bound, 0.2


def threshold_on_a_line(seed):
    torch.manual_seed(seed)
    x = torch.rand(200, 1)
    posterior = untrained(grid.threshold(), 1e-12, seed, Uniform(grid.THREAT), kl_budget=0)
    return certified(posterior, whole(x, x[:, 0] > 0.5), risk="worst_case", vote="drawn").bound, 0.2


SHARP = {
    **{f"a shift of {mu} at the budget": partial(at_the_budget, mu) for mu in (0, 1, 2)},
    "a shift of 8 without a budget": without_a_budget,
    "a shift of 8, one voter of the exact vote": far_from_the_prior,
    "the best of 20 rough voters": best_of_rough_voters,
    "a prior that memorises": memorising_prior,
    "a bare majority errs": partial(contested, 1.0),
    "every voter ties": partial(contested, 0.0),
    "a threshold's worst case": threshold_on_a_line,
}


def count(name, repetitions):
    """How many bounds are below 1, and how many of those are false."""
    results = [SHARP[name](seed) for seed in range(repetitions)]
    return sum(bound < 1 for bound, _ in results), sum(bound < truth for bound, truth in results)


def allowed(bounds, delta=DELTA):
    """A valid method exceeds this many failures in one simulation of a hundred."""
    return int(stats.binom.ppf(0.99, bounds, delta))
