"""scikit-learn's perceptron, as a network for our verifier."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.estimators import black_box
from lightning_robust.estimators.affine import AffineFeatures
from lightning_robust.estimators.bracketing import Methods, bracket
from lightning_robust.estimators.job import Job
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.networks.verification.task import Task
from lightning_robust.threat.enclosure import Enclosure

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid, "identity": nn.Identity}


def verify_perceptron(job: Job) -> str:
    """Fill the evidence, and return the verifier's name."""
    evidence, features = job.evidence, AffineFeatures(job)
    net = _network(evidence.fitted.final)
    features.require_same_labels(net(torch.from_numpy(features.probes[0])).numpy())
    prover = Prover(net, job.search.method)

    def proves(rows: np.ndarray, radius: np.ndarray) -> np.ndarray:
        owners, sets = features.enclosures(rows, radius)
        task = Task(
            (sets.low + sets.high) / 2,
            torch.from_numpy(evidence.classes[rows[owners]]),
            partial(_some, sets),
            deadline=job.search.deadline,
        )
        # A search at every step of a bisection would take too long.
        chosen = prover if (radius == evidence.radius).all() else prover.quick()
        return ~np.isin(np.arange(len(rows)), owners[~chosen.solve(task).proved.numpy()])

    methods = Methods(
        attack=partial(features.ascend, partial(_gradient, net)),
        proves=proves,
        last_attack=partial(black_box.attack, job, rounds=8),
    )
    for rows in job.chunks("Perceptron", features.own.shape[1], most=256):
        bracket(job, methods, rows)
    return prover.name


def _some(sets: Enclosure, rows: Tensor, precision: torch.dtype) -> Enclosure:
    return sets.map(lambda part: part[rows])


def _network(model: Any) -> nn.Module:
    """The same logits, in float64. A single one is the lead of class 1."""
    layers: list[nn.Module] = []
    for turn, (weight, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True), 1):
        if turn == len(model.coefs_) and len(bias) == 1:
            weight, bias = np.pad(weight, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
        with torch.inference_mode(False):
            layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
            layer.weight, layer.bias = (
                nn.Parameter(torch.tensor(part, dtype=torch.float64), requires_grad=False)
                for part in (weight.T.copy(), bias)
            )
        layers += [layer, _ACTIVATIONS[model.activation]()]
    return nn.Sequential(*layers[:-1]).eval()


def _gradient(net: nn.Module, features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """(N, F): the slope of the best rival's lead."""
    with torch.inference_mode(False), torch.enable_grad():
        points, labels = torch.tensor(features, requires_grad=True), torch.tensor(classes)[:, None]
        logits = net(points)
        leads = logits.scatter(1, labels, -torch.inf).amax(1) - logits.gather(1, labels)[:, 0]
        return torch.autograd.grad(leads.sum(), points)[0].numpy()
