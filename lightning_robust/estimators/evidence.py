"""What is known about each row. Every witness enters through the model's own `predict`."""

import math
from typing import Any

import numpy as np
import torch

from lightning_robust.core.errors import ContradictionError
from lightning_robust.estimators.fitted import Fitted
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.threat.columns import is_frame
from lightning_robust.threat.table import TableRegion

OVERSHOOT = 2e-6  # how far past an exact radius its witness may lie, as `Radii` promises


class Evidence:
    """Lower bounds, which the methods raise, and the nearest confirmed witnesses.

    Attributes:
        classes: (N,). Each label's index among the model's classes, or -1.
        lower: (N,). Every nearer point gets the right label.
        distances, points: The nearest witnesses. Without one, infinity and the row itself.
        solved: (N,), bool. An exact method has set `lower`.
        wide: Whether float32 columns reach the model as float64, so that a witness need not be
            rounded. It is for models that give both the same label.
    """

    def __init__(self, fitted: Fitted, region: TableRegion, y: np.ndarray, x: Any) -> None:
        self.fitted, self.region, self.y, self.wide = fitted, region, y, False
        self._is_tensor, self._shape = torch.is_tensor(x), np.shape(x)[1:]
        kinds = region.source.dtypes if is_frame(region.source) else [region.source.dtype]
        kinds = np.broadcast_to(np.array([str(k).lower() for k in kinds]), region.columns.count)
        self._narrow = {k: np.flatnonzero(kinds == k) for k in ("float16", "float32") if k in kinds}
        self.correct = np.zeros(0, bool)
        if len(y):
            predicted = fitted.predict(self._shaped(region.source))
            _require_same_kind(y, predicted if fitted.classes is None else fitted.classes, fitted)
            self.correct = predicted == y
        known = [] if fitted.classes is None else fitted.classes.tolist()
        index = {label: at for at, label in enumerate(known)}
        self.classes = np.array([index.get(label, -1) for label in y.tolist()], np.int64)
        self.lower, self.solved = np.zeros(len(y)), np.zeros(len(y), bool)
        self.distances, self.points = np.where(self.correct, math.inf, 0.0), region.values.copy()

    @property
    def radius(self) -> float:
        return self.region.threat.radius

    def undecided(self) -> np.ndarray:
        """The rows that are neither proved nor refuted at the radius."""
        return np.flatnonzero((self.lower <= self.radius) & (self.distances > self.radius))

    def table(self, rows: np.ndarray, points: np.ndarray) -> Any:
        """Points around these rows, as the model takes them."""
        if not self.wide:
            points = points.copy()
            for kind, columns in self._narrow.items():
                points[:, columns] = points[:, columns].astype(kind)
        table = self.region[rows].rows(points)
        if self.wide and self._narrow and not is_frame(table):
            table = table.astype(np.float64)
        elif self.wide:
            for columns in self._narrow.values():
                table = table.astype(dict.fromkeys(table.columns[columns], np.float64))
        return self._shaped(table)

    def rounded(self, rows: np.ndarray, points: np.ndarray, outward: bool = False) -> np.ndarray:
        """Points in their columns' own precision, rounded towards the rows or away from them."""
        points = points.copy()
        for kind, columns in self._narrow.items():
            exact = points[:, columns]
            way = np.sign(exact - self.region.values[rows][:, columns]) * (1 if outward else -1)
            near = exact.astype(kind)
            beside = np.nextafter(near, np.copysign(np.inf, way).astype(kind))
            points[:, columns] = np.where((near - exact) * way < 0, beside, near)
        return points

    def offer(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Say which points the model gets wrong, and keep each row's nearest valid one."""
        if not len(rows):
            return np.zeros(0, bool)
        points = points if self.wide else self.rounded(rows, points)
        wrong = self.fitted.predict(self.table(rows, points)) != self.y[rows]
        distances = np.where(wrong, self.region[rows].distances(points), math.inf)
        nearer = distances < self.distances[rows]
        np.minimum.at(self.distances, rows, distances)
        best = nearer & (distances == self.distances[rows])
        self.points[rows[best]] = points[best]
        return wrong

    def prove(self, rows: np.ndarray, radius: np.ndarray | float) -> None:
        """Record that the closed regions of this radius are safe."""
        self.lower[rows] = np.maximum(self.lower[rows], np.nextafter(radius, math.inf))

    def verdicts(self, subject: str, method: str) -> Verdicts:
        self._require_no_contradiction(method)
        refuted = self.distances <= self.radius
        self._restore_precision(np.flatnonzero(refuted & self.correct))
        witness = self.region.rows(np.where(refuted[:, None], self.points, self.region.values))
        if not is_frame(witness):
            witness = witness.reshape(len(witness), *self._shape)
        return Verdicts(
            proved=torch.from_numpy(self.lower > self.radius),
            refuted=torch.from_numpy(refuted),
            witness=torch.from_numpy(witness) if self._is_tensor else witness,
            correct=torch.from_numpy(self.correct),
            labels=self.y,
            threat=self.region.threat,
            subject=subject,
            method=method,
        )

    def radii(self, method: str) -> Radii:
        self._require_no_contradiction(method)
        found = self.distances < math.inf
        met = self.solved & (self.distances <= self.lower + OVERSHOOT * self.lower.clip(min=1))
        witness: Any = torch.from_numpy(np.where(found[:, None], self.points, np.nan))
        if is_frame(self.region.source):
            witness = self.region.rows(self.points)
            witness = witness.where(np.broadcast_to(found[:, None], witness.shape))
        elif self.region.columns.categories:
            witness = np.where(found[:, None], self.region.rows(self.points), np.nan)
        ends = self.lower, np.where(met, self.lower, self.distances), self.distances
        lower, upper, distances = map(torch.from_numpy, ends)
        return Radii.under(self.region.threat, lower, upper, witness, distances)

    def _shaped(self, table: Any) -> Any:
        """Images stay images for a model that does not say how many features it takes."""
        flat = len(self._shape) == 1 or hasattr(self.fitted.model, "n_features_in_")
        return table if flat else table.reshape(len(table), *self._shape)

    def _restore_precision(self, rows: np.ndarray) -> None:
        """Round the witnesses to the inputs' precision, wherever they stay witnesses."""
        for outward in (False, True) if self.wide and self._narrow else ():
            if len(rows):
                points, part = self.rounded(rows, self.points[rows], outward), self.region[rows]
                kept = self.fitted.predict(self._shaped(part.rows(points))) != self.y[rows]
                kept &= part.distances(points) <= self.radius
                self.points[rows[kept]], rows = points[kept], rows[~kept]

    def _require_no_contradiction(self, method: str) -> None:
        for row in np.flatnonzero(self.distances < self.lower)[:1]:
            raise ContradictionError(
                f"example {row} is proved ({method}) up to radius {self.lower[row]:.17g}, but "
                f"{self.fitted.title} gets a point at {self.distances[row]:.17g} wrong"
            )


def _require_same_kind(y: np.ndarray, labels: np.ndarray, fitted: Fitted) -> None:
    """Labels of another kind would all count as errors. One unseen class is only an error."""
    given, own = set(y.tolist()), set(labels.tolist())
    if any(isinstance(label, float) and label % 1 != 0 for label in own - given):
        raise ValueError(f"{fitted.title}.predict must return labels, but returned scores.")
    texts = {isinstance(label, str) for label in given}, {isinstance(label, str) for label in own}
    unseen = given - own if fitted.classes is not None else set()
    # Several rows of unseen classes and a class with none: 1/2 for 0/1, or -1/1.
    shifted = len(unseen) > 0 and len(given) == len(own) and np.isin(y, [*unseen]).mean() > 0.1
    if not texts[0] & texts[1] or shifted or (len(unseen) == len(given) > 1):
        raise ValueError(
            f"y holds {sorted(given, key=str)[:10]}, but {fitted.title} predicts "
            f"{sorted(own, key=str)[:10]}. Pass the labels that it was fitted on."
        )
