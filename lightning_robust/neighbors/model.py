"""k-NN, kernels and histograms as a `RobustModel`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.neighbors.arrays import as_labels
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.radii.brackets import Goal
from lightning_robust.neighbors.radii.dispatch import robust_radii
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel, Search
from lightning_robust.threat import Threat
from lightning_robust.threat.columns import Columns, is_frame


class NeighborsModel(RobustModel):
    """A vote of training points, whose geometry gives both proofs and witnesses.

    Args:
        fitted: Returns the vote. A callback adapts a module before the Trainer has fitted it.
        subject: The kind of classifier.
    """

    gives_radii = True

    def __init__(self, fitted: Callable[[], WeightedVote], subject: str) -> None:
        self._fitted, self.subject = fitted, subject

    @property
    def vote(self) -> WeightedVote:
        return self._fitted()

    def predict(self, x: Any) -> Tensor:
        return torch.from_numpy(self.vote.predict(self.vote.inputs(x)))

    def training_rows(self) -> Tensor:
        return torch.from_numpy(self.vote.points)

    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        return robust_radii(self.vote, x, y, threat, self._goal(threat, search, decide=False))

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        radii = robust_radii(self.vote, x, y, threat, self._goal(threat, search, decide=True))
        points, labels = self.vote.inputs(x), as_labels(y, len(radii))
        refuted = radii.refuted(threat.radius)
        found = np.where(refuted.numpy()[:, None], radii.witness.numpy(), points)
        return Verdicts(
            proved=radii.proved(threat.radius),
            refuted=refuted,
            witness=self._like(x, found, labels, threat),
            correct=radii.refuted(0).logical_not(),
            labels=labels,
            threat=threat,
            subject=self.subject,
            method="geometry",
        )

    def _goal(self, threat: Threat, search: Search, decide: bool) -> Goal:
        if search.method is not None:
            raise ValueError(
                f"method={search.method!r} names a verifier of networks, and a {self.subject} is "
                "proved by its geometry. Leave method= out."
            )
        return Goal(
            max_radius=threat.radius,
            decide=decide,
            tolerance=search.tolerance,
            time_budget=search.time_budget,
            progress=search.progress,
        )

    def _like(self, x: Any, found: np.ndarray, labels: np.ndarray, threat: Threat) -> Any:
        """The witnesses as the kind of object that x is: in float64, unless float32 serves too."""
        if is_frame(x):
            numeric = x.astype({name: float for name in x if x[name].dtype.kind not in "fiu"})
            return Columns(numeric, threat).decode(found, numeric)
        if threat.is_ball and getattr(x, "dtype", None) in (torch.float32, np.float32):
            points, narrow = self.vote.inputs(x), found.astype(np.float32)
            beyond = np.abs(narrow - points) > np.abs(found - points)
            narrow = np.where(beyond, np.nextafter(narrow, points.astype(np.float32)), narrow)
            moved = (found != points).any(axis=1)
            if (self.vote.predict(narrow[moved].astype(np.float64)) != labels[moved]).all():
                found = narrow
        found = found.reshape(np.shape(x))
        return torch.from_numpy(found) if isinstance(x, Tensor) else found
