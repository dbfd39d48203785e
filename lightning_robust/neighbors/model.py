"""k-NN, kernels and histograms as a `RobustModel`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor

from lightning_robust.core.errors import NoProofError
from lightning_robust.core.jit import interruptible
from lightning_robust.neighbors.arrays import as_labels
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.definitions import VoteCopy
from lightning_robust.neighbors.radii.dispatch import search_radii
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KernelWeights
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.evidence import Evidence
from lightning_robust.search.model import RobustModel, Search, TrainingRows
from lightning_robust.threat import Threat
from lightning_robust.threat.balls import Balls
from lightning_robust.threat.columns import Columns, is_frame, is_other_frame, take_rows
from lightning_robust.threat.specification import (
    AboutClasses,
    KeepsLabel,
    NeverClass,
    Specification,
    about_classes,
)

# Scores are compared for one example in so many, since each costs passes over the training set.
CHECK_EVERY = 64
DEFAULT_TOLERANCE = 1e-4  # of the widest range of a training feature


@dataclass(frozen=True)
class Voter:
    """A `RealModel` that answers flat float64 points with class indices."""

    title: str
    predict: Callable[[np.ndarray], np.ndarray]
    balls: Balls
    specification: AboutClasses

    def violates(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        return ~self.specification[rows].holds(self.predict(points))

    def distances(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        low, high = self.balls.limits(rows)
        inside = ((low <= points) & (points <= high)).all(axis=1)
        return np.where(inside, self.balls.lengths(points - self.balls.centers[rows]), np.inf)


def pose(
    vote: WeightedVote,
    voter: Voter,
    correct: np.ndarray,
    threat: Threat,
    search: Search,
    decide: bool,
) -> Problem:
    """The search for a vote's radii, with evidence whose witnesses `voter` confirms."""
    y = voter.specification.classes
    avoids = isinstance(voter.specification, NeverClass)
    if avoids and vote.classes == 2:  # The methods for a label are tighter.
        y = 1 - y
        avoids = False
    return Problem(
        vote=vote,
        balls=voter.balls,
        y=y,
        avoids=avoids,
        evidence=Evidence(voter, voter.balls.centers, correct, threat, search),
        deadline=search.deadline,
        decide=decide,
        tolerance=search.tolerance or DEFAULT_TOLERANCE * vote.extent,
        slack=np.zeros(len(correct)),
    )


class NeighborsModel(RobustModel):
    """A vote of training points, whose geometry gives both proofs and witnesses.

    Args:
        fitted: Returns the vote. A callback adapts a module before the Trainer has fitted it.
        subject: The kind of classifier.
        training_set: Returns all the points that it was given, with those that pruning dropped.
        own_predict: A user's `predict`, if it replaces the vote's. Then nothing is proved.
    """

    gives_radii = True

    def __init__(
        self,
        fitted: Callable[[], WeightedVote],
        subject: str,
        training_set: Callable[[], np.ndarray],
        own_predict: Callable[[Any], Any] | None = None,
    ) -> None:
        self._fitted = fitted
        self._training_set = training_set
        self._own_predict = own_predict
        self.subject = subject

    @property
    def vote(self) -> WeightedVote:
        return self._fitted()

    def predict(self, x: Any) -> Tensor:
        if self._own_predict is not None:
            return torch.as_tensor(self._own_predict(x)).cpu()
        return torch.from_numpy(self.vote.predict(self.vote.inputs(x)))

    def training_rows(self) -> list[TrainingRows]:
        return [TrainingRows(torch.from_numpy(self._training_set()))]

    def radii(self, x: Any, y: Any, threat: Threat, search: Search, decide: bool = False) -> Radii:
        """With `decide`, an inexact method stops at any witness inside the threat's ball."""
        problem = self._solve(x, y, threat, search, decide)
        return problem.evidence.radii(unit=min(1.0, problem.extent))

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        problem = self._solve(x, y, threat, search, decide=True)
        evidence = problem.evidence
        return evidence.verdicts(
            witness=self._witnesses_like(x, evidence),
            labels=problem.y,
            subject=self.subject,
            method="geometry"
            if evidence.obstacle is None and VoteCopy.covers(self.vote)
            else "none",
        )

    def _solve(self, x: Any, y: Any, threat: Threat, search: Search, decide: bool) -> Problem:
        vote = self.vote
        points = vote.inputs(x)
        wanted = y if isinstance(y, Specification) else KeepsLabel(as_labels(y, len(points)))
        specification = about_classes(wanted, len(points), vote.classes, self.subject)
        balls = Balls.around(points, threat, x)
        if isinstance(vote.weighting, KernelWeights) and not vote.weighting.non_increasing:
            warnings.warn(
                "Lower bounds for your own kernel are 0. If it never rises with distance, pass "
                "non_increasing=True to KernelModule.",
                stacklevel=4,
            )
        if self._own_predict is None:
            answers = vote.predict(points, search.progress)
        else:
            answers = self.predict(x).numpy()
        voter = Voter(self.subject, self._predictor(x), balls, specification)
        problem = pose(vote, voter, specification.holds(answers), threat, search, decide)
        with interruptible():
            try:
                if self._own_predict is not None:
                    raise NoProofError("its class replaces predict(), which our proofs are about.")
                _search(problem, specification, search.progress)
            except NoProofError as error:
                problem.evidence.give_up_proofs(error)
                _search(problem, specification, search.progress)
        return problem

    def _predictor(self, x: Any) -> Callable[[np.ndarray], np.ndarray]:
        if self._own_predict is None:
            return self.vote.predict

        def predict(points: np.ndarray) -> np.ndarray:
            if not len(points):
                return np.zeros(0, np.int64)
            template = take_rows(x, np.zeros(len(points), np.int64))
            return self.predict(_like(template, points)).numpy()

        return predict

    def _witnesses_like(self, x: Any, evidence: Evidence) -> Any:
        """The witnesses as the kind of object that x is: in float64, unless float32 serves too."""
        centers = evidence.centers
        found = np.where(evidence.refuted[:, None], evidence.points, centers)
        if getattr(x, "dtype", None) in (torch.float32, np.float32):
            narrow = found.astype(np.float32)
            beyond = np.abs(narrow - centers) > np.abs(found - centers)
            narrow = np.where(beyond, np.nextafter(narrow, centers.astype(np.float32)), narrow)
            moved = np.flatnonzero((found != centers).any(axis=1))
            if evidence.model.violates(moved, narrow[moved].astype(np.float64)).all():
                found = narrow
        return _like(x, found)


def _search(problem: Problem, specification: Specification, progress: bool) -> None:
    """Fill the evidence, while comparing the geometry with the model's own scores."""
    evidence = problem.evidence
    balls = problem.balls
    proves = evidence.obstacle is None and VoteCopy.covers(problem.vote)
    copy = VoteCopy(problem.vote, specification)
    generator = np.random.default_rng(0)

    def check(batch: np.ndarray) -> None:
        if proves:
            rows = batch[::CHECK_EVERY]
            nearby = balls.sample(rows, min(evidence.radius, problem.extent), generator)
            evidence.check_copy(copy, np.tile(rows, 2), np.vstack([problem.x[rows], nearby]))

    for _ in search_radii(problem, evidence.unsolved(), check, progress):
        pass
    evidence.slack = 1e-9 * evidence.distances + 1e-12 * problem.extent
    evidence.slack += 4 * balls.lengths(np.spacing(problem.x))
    evidence.reconcile(every=CHECK_EVERY)


def _like(x: Any, points: np.ndarray) -> Any:
    """Flat points, in the shape and the container of x."""
    if issparse(x):
        return type(x)(points)
    if is_other_frame(x):
        frame = nw.from_native(x, eager_only=True)
        return nw.from_numpy(points, frame.columns, backend=frame.implementation).to_native()
    if is_frame(x):
        numeric = x.astype({name: float for name in x if x[name].dtype.kind not in "fiu"})
        return Columns(numeric, Threat("linf", 0)).decode(points, numeric)
    points = points.reshape(len(points), *np.shape(x)[1:])
    return torch.from_numpy(points) if isinstance(x, Tensor) else points
