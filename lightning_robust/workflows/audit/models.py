"""The models that an audit compares, each with a bracket on the same test rows."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.attacks.margin import MarginAttack
from lightning_robust.attacks.network import MaskedGradientWarning
from lightning_robust.data.independence import read_sample
from lightning_robust.modules.nonparametric import KernelModule, KNNModule, NonParametricModule
from lightning_robust.neighbors.index import NeighborIndex, lengths
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.radii import Radii
from lightning_robust.seeds import seeded
from lightning_robust.threat import NORM_ORDERS, Threat
from lightning_robust.tracking.status import best_effort
from lightning_robust.verification.intervals import IntervalNetwork
from lightning_robust.workflows.audit.split import Split
from lightning_robust.workflows.pac_bayes.fit_and_certify import fit_and_certify

_HIDDEN_UNITS = 64
_PRIOR_STEPS = 1000
_BATCH_SIZE = 64
_BANDWIDTH_FACTORS = (2, 1, 1 / 2, 1 / 4, 1 / 8)
_TUNING_ROWS = 1000
_TOLERANCE = 0.005  # In radii: the width at which a bracket is closed enough.


@dataclass(frozen=True, eq=False)
class Audited:
    """A model, its predictions on the test rows and on their witnesses, and its bracket."""

    model: nn.Module
    radii: Radii
    predicted: np.ndarray
    witness_predicted: np.ndarray
    certificate: Certificate | None = None


def neighbor_models(
    split: Split, threat: Threat, k: int, kinds: Sequence[str]
) -> dict[str, NonParametricModule]:
    """Unfitted 1-NN, k-NN and kernel classifiers, each without and with pruning.

    All are Euclidean, which makes the radii of 1-NN exact in any norm.
    """
    builders: dict[str, Callable[..., NonParametricModule]] = {}
    if "knn" in kinds:
        for count in (1, k):  # Pruning may leave fewer points than that.
            builders[f"{count}-NN"] = partial(KNNModule, partial(min, count))
    if "kernel" in kinds:
        builders["kernel"] = partial(KernelModule, _bandwidth(split))
    return {
        name + suffix: build(prune=prune)
        for name, build in builders.items()
        for suffix, prune in (("", None), (", pruned", threat))
    }


def _bandwidth(split: Split) -> float:
    """The most accurate multiple of the training rows' typical spacing, on some held back."""
    order = np.random.default_rng(0).permutation(split.train)
    held, rest = np.split(order, [min(len(order) // 4, _TUNING_ROWS)])
    x, y = split.x[rest], split.y[rest]
    nearest = NeighborIndex(x, "l2").search(split.x[held], 1)[:, 0]
    distances = lengths(split.x[held] - x[nearest], "l2")
    spacing = float(np.median(distances[distances > 0])) if distances.any() else 0.1

    def correct(bandwidth: float) -> int:
        predicted = KernelModule(bandwidth).fit(x, y).predict(split.x[held]).numpy()
        return int((predicted == split.y[held]).sum())

    return max((float(f"{spacing * factor:.2g}") for factor in _BANDWIDTH_FACTORS), key=correct)


def audit_neighbors(
    model: NonParametricModule, split: Split, threat: Threat, known: dict[str, Radii], logger: Any
) -> Audited:
    """Fit a classifier on the training rows, and bracket its radii on the test rows.

    `known` keeps the brackets so far: where pruning drops nothing, two models are the same.
    """
    model.fit(split.x[split.train], split.y[split.train])
    if logger is not None:
        with best_effort("a fitted model"):
            model._log_fit(logger)
    x, y = split.x[split.test], split.y[split.test]
    key = repr({**model.hparams, "prune": model.pruning.dropped if model.pruning else 0})
    if key not in known:
        tolerance = threat.radius * _TOLERANCE or None
        known[key] = model.robust_radii(x, y, threat.norm, tolerance=tolerance)
    radii = known[key]
    witnesses = np.where(radii.witness.isnan(), x, radii.witness)
    return Audited(model, radii, model.predict(x).numpy(), model.predict(witnesses).numpy())


def audit_network(
    split: Split, classes: int, threat: Threat, grid: np.ndarray, seed: int, logger: Any
) -> Audited:
    """Train and certify a small network, and bracket its radii to the steps of `grid`."""
    epochs = math.ceil(_PRIOR_STEPS / math.ceil(len(split.prior) / _BATCH_SIZE))
    run = fit_and_certify(
        _fresh_network(split.x[split.prior], classes, seed),
        split.train_set(),
        None,  # The run's test figures are the network's bracket, not the vote's.
        threat,
        risk="worst_case",
        bound_size=split.bound_size,
        prior_epochs=epochs,
        draws=10 * split.bound_size,  # More would tighten the bound little, beside the KL term.
        seed=seed,
        logger=logger or False,
        prior_kwargs={"pick_last": 1, "learning_rate": 0.01},  # One candidate, so T = 1.
        trainer_kwargs={"enable_progress_bar": False},
    )
    # In float64, so that the balls are centred on the very rows that the other models get.
    network = copy.deepcopy(run.posterior.prior_network()).cpu().double().eval()
    x, y = torch.from_numpy(split.x[split.test]), torch.from_numpy(split.y[split.test])
    # Certified training leaves flat regions, and here the proved end shows what an attack missed.
    with warnings.catch_warnings(action="ignore", category=MaskedGradientWarning):
        radii = network_radii(network, x, y, threat.norm, grid)
    with torch.no_grad():
        witnesses = x.where(radii.witness.isnan(), radii.witness)
        predicted, fooled = (network(points).argmax(1).numpy() for points in (x, witnesses))
    return Audited(network, radii, predicted, fooled, run.certificate)


def _fresh_network(x: np.ndarray, classes: int, seed: int) -> nn.Module:
    """One hidden layer behind a fixed centring, without which it trains badly on small ranges."""
    features = x.shape[1]
    centring = nn.BatchNorm1d(features, affine=False).eval()
    centring.running_mean = torch.tensor(x.mean(axis=0)).float()
    centring.running_var = torch.full((features,), x.var(axis=0).mean() or 1.0)
    with seeded("audit", seed):
        hidden, output = nn.Linear(features, _HIDDEN_UNITS), nn.Linear(_HIDDEN_UNITS, classes)
    return nn.Sequential(centring, hidden, nn.ReLU(), output)


def network_radii(net: nn.Module, x: Tensor, y: Tensor, norm: str, grid: np.ndarray) -> Radii:
    """At each radius of a rising grid, prove rows by intervals and attack the rest."""
    lower = torch.zeros(len(x), dtype=torch.float64)
    upper, witness = torch.full_like(lower, math.inf), torch.full_like(x, math.nan)
    intervals = IntervalNetwork(net)
    for radius in grid:
        threat = Threat(norm, radius)
        with torch.no_grad():
            proved = (intervals.margins(x, y, threat) > 0).all(1)
        # The proof covers the closed ball, so the radius lies above this one.
        lower[proved] = math.nextafter(radius, math.inf)
        rows = (~proved & upper.isinf()).nonzero()[:, 0]
        if len(rows):
            found = MarginAttack(threat)(net, x[rows], y[rows]) if radius > 0 else x[rows]
            wrong = net(found).argmax(1) != y[rows]
            rows, found = rows[wrong], found[wrong]
            witness[rows] = found
            upper[rows] = (found - x[rows]).norm(NORM_ORDERS[norm], dim=1)
    return Radii(lower, upper, witness, norm)


def network_obstacle(split: Split, threat: Threat) -> str | None:
    """Why no network can be certified, if that is so."""
    if threat.norm == "l1":
        return "networks are not certified under L1"
    if split.bound_size == 0:
        return "there are too few training rows"
    try:
        read_sample(split.train_set(), "the table", allow_duplicates=False)
    except ValueError:
        return "rows of continuous data repeat, so they are not independent. Remove the copies"
    return None
