"""Every kind of model under every kind of threat that it accepts, on two features in [0, 1].

Run as a script, it measures all of them under two DDP ranks.
"""

import itertools

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from torch import nn

import lightning_robust as lr
from tests.callbacks.users import Classifier, loader, trainer
from tests.estimators.oracles import ENSEMBLES
from tests.networks.verification.oracles import relu_network

THREATS = ("linf", "l2", "l1", "budgets")
STEPS = torch.tensor(list(itertools.product(np.linspace(-1, 1, 31), repeat=2)))


def threat_and_steps(kind, radius):
    """The threat, and a fine grid of the changes that it allows."""
    if kind == "budgets":
        steps = STEPS[STEPS[:, 1] >= 0] * radius * torch.tensor([1, 2])
        return lr.Threat.from_budgets({0: radius, 1: {"up": 2 * radius}}), steps
    lengths = STEPS.norm({"linf": np.inf, "l2": 2, "l1": 1}[kind], dim=1, keepdim=True)
    return lr.Threat(kind, radius), radius * STEPS / lengths.clamp(min=1)


def network(seed, x, *middle):
    """A random one, whose classes are all likely on x."""
    net = relu_network(seed, 2, 8, 8, 3)
    net = nn.Sequential(*net[:3], *middle or net[3:4], net[4])
    net[-1].bias.data -= net(x).mean(0).detach()
    return net


def vote(seed, x, y):
    prior = lr.PriorModule(network(seed, x), 1e-5)
    return Classifier(lr.PosteriorModule(prior, data_free=True, vote_size=3).export())


def smoothed(seed, x, y):
    """Smoothing leaves a linear model of two classes as it is, so its truth is known."""
    net = relu_network(seed, 2, 2)
    net[0].bias.data -= net(x).mean(0).detach()
    return lr.SmoothedModule(net, 0.1, alpha=1e-6, samples=2000)


def estimator(make):
    return lambda seed, x, y: lr.EstimatorModule(make()).fit(x, y)


def neighbours(module):
    return lambda seed, x, y: module().fit(x, y)


NO_L1, BALLS = ("linf", "l2", "budgets"), THREATS[:3]
# By name: how to build it, the threats that it accepts, and its verifier.
MODELS = {
    **{
        f"network, {method}": (lambda seed, x, y: Classifier(network(seed, x)), NO_L1, method)
        for method in ("intervals", "linear", "branch")
    },
    "smooth network": (lambda seed, x, y: Classifier(network(seed, x, nn.GELU())), NO_L1, "linear"),
    "drawn vote": (vote, NO_L1, "linear"),
    "smoothed": (smoothed, ("linf", "l2"), None),
    "1-NN": (neighbours(lr.KNNModule), BALLS, None),
    "3-NN": (neighbours(lambda: lr.KNNModule(3)), BALLS, None),
    "kernel": (neighbours(lambda: lr.KernelModule(0.1)), BALLS, None),
    "histogram": (neighbours(lr.HistogramModule), BALLS, None),
    **{name: (estimator(make), THREATS, None) for name, make in ENSEMBLES.items()},
    "logistic": (estimator(LogisticRegression), THREATS, None),
    "sklearn's k-NN": (estimator(KNeighborsClassifier), THREATS, None),
    "perceptron": (
        estimator(lambda: MLPClassifier([5], solver="lbfgs", random_state=0)),
        THREATS,
        None,
    ),
    "anything else": (estimator(GaussianNB), THREATS, None),
}


def predict(model, x):
    if isinstance(model, lr.SmoothedModule):
        return model.net(x).argmax(1)
    return model(x).argmax(1) if isinstance(model, Classifier) else model.predict(x)


def case(name, seed):
    """A model, and nine examples of which it gets the first one wrong."""
    points = torch.rand(69, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    labels = (points[:, 0] > 0.4).long() + (points.sum(1) > 1.2)
    model, x = MODELS[name][0](seed, points[9:], labels[9:]), points[:9]
    y = predict(model, x)
    y[0] = y[0] == 0
    return model, x, y


def by_the_callback(model, x, y, threat, method, **options):
    callback = lr.AttackCallback(threat, verify=method or True)
    trainer(callback, **options).test(model, loader(x, y, batch_size=4), verbose=False)
    return callback.verdicts


def everything():
    """In a DDP job, each call shares its work among the ranks."""
    found, ranks = {}, 2 if torch.distributed.is_initialized() else 1
    for index, (name, (_, kinds, method)) in enumerate(MODELS.items()):
        (model, x, y), (threat, _) = case(name, 0), threat_and_steps(kinds[index % len(kinds)], 0.1)
        options = {"devices": 2, "strategy": "ddp"} if ranks == 2 else {}
        verdicts = (
            lr.verify(model, x, y, threat, method=method),
            by_the_callback(model, x, y, threat, method, **options),
        )
        found[name] = [[each.proved.tolist(), each.refuted.tolist()] for each in verdicts]
    return found


if __name__ == "__main__":
    first = trainer(devices=2, strategy="ddp")
    first.test(Classifier(nn.Identity()), loader(torch.zeros(2), torch.zeros(2)), verbose=False)
    torch.save(everything(), f"{first.global_rank}.pt")
    first.strategy.barrier()
