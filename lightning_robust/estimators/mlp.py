"""scikit-learn's perceptrons, as networks for our verifier."""

from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators import black_box
from lightning_robust.estimators.affine import EPS, AffineFeatures
from lightning_robust.estimators.bracketing import Methods, bracket
from lightning_robust.estimators.copies import EstimatorCopy, Scores, clear_winners
from lightning_robust.estimators.job import Job
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.networks.verification.task import Task
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.specification import AboutClasses, Specification

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid, "identity": nn.Identity}


def verify_perceptron(job: Job) -> str:
    """Fill the evidence, and return the verifier's name."""
    copy = PerceptronCopy(job)
    features = copy.features
    prover = Prover(copy.net, job.search.method)
    gradient = partial(_gradient, copy.net, job.specification)

    def proves(rows: np.ndarray, radius: np.ndarray) -> np.ndarray:
        owners, sets = features.enclosures(rows, radius)
        task = Task(
            (sets.low + sets.high) / 2,
            _on_outputs(job.specification[rows[owners]]),
            partial(_some, sets),
            deadline=job.deadline,
        )
        # A search at every step of a bisection would take too long.
        whole = (radius == job.evidence.radius).all()
        findings = (prover if whole else prover.quick()).solve(task)
        if whole:
            margins = np.full(len(rows), np.inf)
            np.minimum.at(margins, owners, findings.margins.amin(1).numpy())
            bounded = np.isfinite(margins)
            job.evidence.raise_margins(rows[bounded], margins[bounded], findings.method)
        return ~np.isin(np.arange(len(rows)), owners[~findings.proved.numpy()])

    methods = Methods(
        name=prover.name,
        attack=partial(features.ascend, gradient, goals=np.arange(len(job.region))),
        proves=proves,
        last_attack=partial(black_box.attack, job, rounds=8),
    )
    for rows in job.chunks("Perceptron", features.own.shape[1], most=256):
        copy.check_regions(rows)
        slopes = gradient(features.own[rows], rows)
        corners = features.best(rows, slopes, np.full(len(rows), job.evidence.radius))
        copy.check(rows, job.rounded(rows, job.region[rows].project(corners)))
        bracket(job, methods, rows)
    return prover.name


class PerceptronCopy(EstimatorCopy):
    """As for any network, its proofs hold for the stored weights in exact arithmetic."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        model = job.fitted.final
        if model.activation not in _ACTIVATIONS:
            raise NoProofError(f"we cannot yet bound the activation {model.activation!r}.")
        self._is_regressor = job.fitted.is_regressor
        if self._is_regressor and model.out_activation_ != "identity":
            raise NoProofError(f"we cannot yet bound a perceptron with loss={model.loss!r}.")
        self.features = AffineFeatures(job)
        self.net = _network(model, classifies=not self._is_regressor)
        self._eps = float(np.finfo(model.coefs_[0].dtype).eps) + EPS

    def real_scores(self, table: Any) -> np.ndarray:
        scores = self.job.fitted.call("predict" if self._is_regressor else "predict_proba", table)
        return np.asarray(scores, np.float64).reshape(len(scores), -1)

    def own_scores(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        values = torch.from_numpy(self.features.at(rows, points))
        error = torch.from_numpy(self.features.error(rows, points))
        for layer in self.net:
            if isinstance(layer, nn.Linear):
                summing = (layer.in_features + 2) * self._eps
                error = (error + summing * values.abs()) @ layer.weight.abs().T
                error += summing * layer.bias.abs()
            values = layer(values)
            # No activation is steeper than 1.
            error += 4 * self._eps * values.abs()
        if self._is_regressor:
            return Scores(values.numpy(), error.numpy())
        logits = values.numpy()
        # Nor does a probability move further than the logits do.
        allowed = error.amax(1).numpy() + (logits.shape[1] + 8) * self._eps
        winners = clear_winners(logits, 2 * allowed)
        return Scores(softmax(logits, axis=1), allowed[:, None], winners)

    def holds(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        specification = self.job.specification[rows]
        logits = self.net(torch.from_numpy(self.features.at(rows, points)))
        return specification.is_safe(specification.margins(logits)).numpy()


def _on_outputs(specification: Specification) -> Specification:
    """A network knows a class by its place among the outputs, and not by the estimator's label."""
    if isinstance(specification, AboutClasses):
        return type(specification)(specification.classes)
    return specification


def _some(sets: Enclosure, rows: Tensor, precision: torch.dtype) -> Enclosure:
    return sets.map(lambda part: part[rows])


def _network(model: Any, classifies: bool) -> nn.Sequential:
    """The same outputs, in float64. A single logit is the lead of class 1."""
    layers: list[nn.Module] = []
    for turn, (weight, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True), 1):
        if classifies and turn == len(model.coefs_) and len(bias) == 1:
            weight = np.pad(weight, ((0, 0), (1, 0)))
            bias = np.pad(bias, (1, 0))
        with torch.inference_mode(False):
            layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
            layer.weight = _constant(weight.T.copy())
            layer.bias = _constant(bias)
        layers += [layer, _ACTIVATIONS[model.activation]()]
    return nn.Sequential(*layers[:-1]).eval()


def _constant(values: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values, dtype=torch.float64), requires_grad=False)


def _gradient(
    net: nn.Module, specification: Specification, features: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """(n, F): the direction in which each row's least margin falls."""
    with torch.inference_mode(False), torch.enable_grad():
        points = torch.tensor(features, requires_grad=True)
        margins = specification[rows].margins(net(points)).amin(1)
        return -torch.autograd.grad(margins.sum(), points)[0].numpy()
