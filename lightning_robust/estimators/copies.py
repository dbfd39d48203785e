"""What our copies of estimators have in common, for the shared check against the real model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_robust.estimators.job import Job
from lightning_robust.threat.columns import as_table


@dataclass(frozen=True)
class Scores:
    """What a copy says at n points.

    Attributes:
        values: (n, C).
        allowed: Like `values`, or one number: how far rounding may put the model's from them.
        classes: (n,). The class that the model must answer, or -1 where rounding decides.
    """

    values: np.ndarray
    allowed: np.ndarray | float
    classes: np.ndarray | None = None


class EstimatorCopy(ABC):
    """A `Copy`. Besides the scores it compares the answer of the whole model's `predict`."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def real_scores(self, table: Any) -> np.ndarray:
        """(n, C): the real model's scores for rows in the user's container."""

    @abstractmethod
    def own_scores(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        """The copy's scores at points around these rows."""

    def check(self, rows: np.ndarray, points: np.ndarray) -> None:
        """Run the shared check at rounded points."""
        self.job.evidence.check_copy(self, rows, points)

    def check_regions(self, rows: np.ndarray) -> None:
        """Run it on these rows themselves, and on a random point around each."""
        self.check(rows, self.job.region.values[rows])
        self.check(rows, self.job.random_points(rows))

    def compare(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, ...]:
        real = self.job.real
        clean = np.array_equal(points, real.region.values[rows], equal_nan=True)
        # The user's own rows also test our way of rebuilding them.
        table = real.given(rows) if clean else real.table(rows, points)
        theirs = self.real_scores(table)
        if self.job.head is not None:
            theirs = np.column_stack([theirs, *self.job.head.real_outputs(table)])
        ours = self._own_outputs(rows, points)
        allowed = np.broadcast_to(ours.allowed, ours.values.shape)
        # A witness's answer is known already, and each call of a large model is costly.
        confirmed = not clean and np.array_equal(points, self.job.evidence.points[rows], True)
        if confirmed or ours.classes is None or theirs.shape != ours.values.shape:
            return theirs, ours.values, allowed
        answers = real.answers[rows] if clean else real.fitted.predict(table)
        return (
            np.column_stack([theirs, real.fitted.class_indices(answers)]),
            np.column_stack([ours.values, ours.classes]),
            np.column_stack([allowed, np.where(ours.classes < 0, np.inf, 0)]),
        )

    def holds(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Nowhere, for a proof that allows for the model's rounding: that excuses no witness."""
        return np.zeros(len(rows), bool)

    def explain(self, row: int, point: np.ndarray) -> str:
        real = self.job.real
        rows = np.array([row])
        given = _types(real.given(rows))
        rebuilt = _types(real.table(rows, real.region.values[rows]))
        theirs, ours, allowed = self.compare(rows, point[None])
        scores = slice(len(self._own_outputs(rows, point[None]).values[0]))
        if given != rebuilt:
            cause = f"We rebuild rows of {given} as {rebuilt}, which the model rounds differently."
        elif theirs.shape == ours.shape and (np.abs(theirs - ours) <= allowed)[0, scores].all():
            cause = "Those are class indices: its predict does not answer with the highest score."
        else:
            cause = "We misread one of its settings" + (" or steps." if real.fitted.steps else ".")
        return f"{cause} The limit is lightning_robust's. Please report it, with the model."

    def _own_outputs(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        """The scores, and beside them what the model around them makes of them."""
        scores = self.own_scores(rows, points)
        if self.job.head is None:
            return scores
        allowed = np.broadcast_to(scores.allowed, scores.values.shape)
        outputs, errors, classes = self.job.head.own_outputs(scores.values, allowed)
        return Scores(np.hstack([scores.values, outputs]), np.hstack([allowed, errors]), classes)


def clear_winners(scores: np.ndarray, doubt: np.ndarray | float) -> np.ndarray:
    """(n,): the class with the highest score, or -1 if its lead is not above the doubt."""
    if scores.shape[1] < 2:
        return np.zeros(len(scores), np.int64)
    second, first = np.partition(scores, -2, axis=1)[:, -2:].T
    return np.where(first - second > doubt, scores.argmax(axis=1), -1)


def _types(table: Any) -> str:
    table = as_table(table)
    dtypes = [table.dtype] if isinstance(table, np.ndarray) else table.dtypes
    return ", ".join(dict.fromkeys(map(str, dtypes)))
