"""Which methods bound which classifier's radii, and in what order."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lightning_robust.core.progress import progress_bar
from lightning_robust.core.threads import in_parallel
from lightning_robust.neighbors.histogram import HistogramWeights
from lightning_robust.neighbors.index import CHUNK_VALUES
from lightning_robust.neighbors.radii import attack, boxes, euclidean_knn
from lightning_robust.neighbors.radii.closed_form import closed_form_bounds
from lightning_robust.neighbors.radii.histogram_cells import histogram_radii
from lightning_robust.neighbors.radii.kernels import KernelSearch
from lightning_robust.neighbors.radii.one_nn import one_nn_radii
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights
from lightning_robust.search.evidence import Evidence
from lightning_robust.search.model import Search

FEW_DIMENSIONS = 3  # boxes close the bracket
SOME_DIMENSIONS = 10  # boxes narrow it, given time
BOXES = {1: 20_000, 2: 50_000, 3: 600_000}  # the default effort per input, by dimension
CELLS = 4_000
ATTACK_ROUNDS = 24
SMALL_BATCH = 16
FIRST_BATCH_WORK = 2**22  # inputs × training values

Stage = Callable[[np.ndarray], None]


def search_radii(
    problem: Problem, rows: np.ndarray, check: Stage, progress: bool
) -> Iterator[np.ndarray]:
    """Work on those rows that are open, and give each batch of them once a stage is through it.

    Each stage spends a fixed effort on all rows before the next, costlier one begins. So a short
    deadline still reaches many rows. The time that a deadline then has left narrows the brackets.

    Args:
        check: It sees each batch before anything is proved about it.
    """
    evidence = problem.evidence

    def still_open() -> np.ndarray:
        return problem.open(rows[~evidence.solved[rows]])

    for number, (task, stage) in enumerate(_stages(problem).items()):
        for batch in _batches(problem, still_open(), task, progress):
            with evidence.timing(batch):
                if number == 0:
                    check(batch)
                stage(batch)
                _try_the_edge(problem, batch)
            yield batch
    if problem.deadline.expired:
        return
    if problem.avoids:
        yield from _keep_the_answers(problem, still_open(), progress)
    elif problem.deadline.timed:
        yield from _narrow(problem, still_open(), progress)


@dataclass(frozen=True)
class _OwnAnswers:
    """The `RealModel` for the question whether the vote keeps these answers."""

    problem: Problem
    answers: np.ndarray
    title: str

    def violates(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        return self.problem.vote.predict(points) != self.answers[rows]

    def distances(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        return self.problem.evidence.model.distances(rows, points)


def _keep_the_answers(problem: Problem, rows: np.ndarray, progress: bool) -> Iterator[np.ndarray]:
    """A class is avoided as far as another one is kept, which every method can bound.

    That search has evidence of its own, since its witnesses may be of any class.
    """
    evidence = problem.evidence
    if len(rows) == 0 or _provable(problem) is None:
        return
    answers = problem.y.copy()
    answers[rows] = problem.vote.predict(problem.x[rows])
    is_other = answers != problem.y
    model = _OwnAnswers(problem, answers, evidence.model.title)
    kept = Evidence(model, problem.x, is_other, evidence.threat, Search())
    keeping = replace(problem, y=answers, evidence=kept, avoids=False)
    for batch in search_radii(keeping, rows[is_other[rows]], lambda batch: None, progress):
        found = batch[kept.distances[batch] < evidence.distances[batch]]
        evidence.offer(found, kept.points[found])
        lower = np.minimum(kept.lower[batch], kept.distances[batch])
        bounded = batch[lower > 0]
        evidence.raise_lower(bounded, lower[lower > 0], kept.methods[bounded])
        yield batch


def _stages(problem: Problem) -> dict[str, Stage]:
    weighting = _provable(problem)
    euclidean = _euclidean_knn(problem)
    if euclidean and euclidean.k == 1:
        return {"Robust radii": partial(one_nn_radii, problem, euclidean)}

    stages: dict[str, Stage] = {}
    if problem.avoids:
        if isinstance(weighting, KNNWeights):
            stages["Lower bounds"] = partial(closed_form_bounds, problem, weighting)
        stages["Attacking"] = partial(attack.walk_to_rivals, problem)
        turns = range(ATTACK_ROUNDS)
        stages["Following boundaries"] = partial(attack.follow_boundary, problem, turns=turns)
        return stages
    if isinstance(weighting, HistogramWeights):
        return {"Robust radii": partial(histogram_radii, problem, weighting)}

    few_dimensions = problem.x.shape[1] <= FEW_DIMENSIONS
    smooth = _smooth_kernel(problem)
    if smooth:
        kernel = KernelSearch(problem, smooth)
        stages["Robust radii"] = kernel.bracket
        if few_dimensions:
            stages["Splitting boxes"] = partial(_cover_with_boxes, problem, smooth)
        elif problem.balls.are_boxes:
            stages["Splitting boxes"] = partial(kernel.split, boxes=kernel.default_boxes())
        return stages

    if weighting:
        stages["Lower bounds"] = partial(closed_form_bounds, problem, weighting)
    stages["Attacking"] = partial(attack.walk_to_rivals, problem)
    if weighting and few_dimensions:
        stages["Splitting boxes"] = partial(_cover_with_boxes, problem, weighting)
    if euclidean:
        stages["Searching cells"] = partial(_search_cells, problem, euclidean)
    else:
        turns = range(ATTACK_ROUNDS)
        stages["Following boundaries"] = partial(attack.follow_boundary, problem, turns=turns)
    return stages


def _batches(problem: Problem, rows: np.ndarray, task: str, progress: bool) -> Iterator[np.ndarray]:
    """Inputs are independent, so a batch may grow while it is quick beside the time left."""
    seconds = problem.evidence.seconds
    largest = max(SMALL_BATCH, CHUNK_VALUES // (16 * problem.x.shape[1]))
    size = SMALL_BATCH
    if size * problem.vote.points.size < FIRST_BATCH_WORK and not problem.deadline.timed:
        size *= 4
    with progress_bar(task, len(rows), progress and len(rows) > size) as advance:
        while len(rows) and not problem.deadline.expired:
            batch = rows[:size]
            rows = rows[size:]
            before = seconds[batch].sum()
            yield batch
            advance(len(batch))
            if seconds[batch].sum() - before < min(1, problem.deadline.left / 16):
                size = min(4 * size, largest)


def _try_the_edge(problem: Problem, rows: np.ndarray) -> None:
    """A witness steps past the boundary, which may take it just out of the threat's ball."""
    evidence = problem.evidence
    lower = evidence.lower[rows]
    undecided = (lower <= evidence.radius) & (evidence.distances[rows] > evidence.radius)
    rows = rows[undecided & problem.is_reached(rows, lower)]
    if len(rows):
        steps = evidence.points[rows] - problem.x[rows]
        steps = problem.balls.shorten(steps, np.full(len(rows), evidence.radius))
        problem.offer(rows, problem.x[rows] + steps)


def _cover_with_boxes(
    problem: Problem, weighting: KNNWeights | KernelWeights, rows: np.ndarray
) -> None:
    for row in rows:
        if problem.deadline.expired:
            return
        effort = problem.deadline.share(steps=BOXES[problem.x.shape[1]])
        boxes.branch_and_bound(problem, weighting, row, effort)


def _search_cells(problem: Problem, weighting: KNNWeights, rows: np.ndarray) -> None:
    def search(row: int) -> None:
        euclidean_knn.search_cells(problem, weighting, row, problem.deadline.share(steps=CELLS))

    list(in_parallel(search, rows, problem.deadline))


def _narrow(problem: Problem, rows: np.ndarray, progress: bool) -> Iterator[np.ndarray]:
    """Share the time among the open brackets. What one leaves over goes to the rest."""
    smooth = _smooth_kernel(problem)
    if smooth and problem.balls.are_boxes and problem.x.shape[1] > FEW_DIMENSIONS:
        with problem.evidence.timing(rows):
            KernelSearch(problem, smooth).split_until_closed(rows)
        yield rows
        return
    with progress_bar("Narrowing", len(rows), progress) as advance:
        for done, row in enumerate(rows):
            if problem.deadline.expired:
                return
            with problem.evidence.timing(row):
                _narrow_one(problem, row, 1 / (len(rows) - done))
            yield np.array([row])
            advance(1)


def _narrow_one(problem: Problem, row: int, share: float) -> None:
    whole = problem.deadline.share(share)
    weighting = _provable(problem)
    euclidean = _euclidean_knn(problem)
    dimensions = problem.x.shape[1]
    if euclidean and dimensions > FEW_DIMENSIONS:
        euclidean_knn.search_cells(problem, euclidean, row, whole.share(0.8))
    elif isinstance(weighting, KNNWeights | KernelWeights) and dimensions <= SOME_DIMENSIONS:
        boxes.branch_and_bound(problem, weighting, row, whole.share(0.8))
    if problem.evidence.distances[row] == math.inf:
        return
    for turn in itertools.count(ATTACK_ROUNDS + 1):
        if whole.expired or not problem.is_open(row):
            return
        attack.follow_boundary(problem, np.array([row]), [turn])


def _provable(problem: Problem) -> KNNWeights | KernelWeights | HistogramWeights | None:
    """The weight function, if its geometry gives proofs."""
    weighting = problem.vote.weighting
    if problem.evidence.obstacle is not None:
        return None
    if isinstance(weighting, KernelWeights):
        return weighting if weighting.non_increasing else None
    return weighting if isinstance(weighting, KNNWeights | HistogramWeights) else None


def _smooth_kernel(problem: Problem) -> KernelWeights | None:
    """The weight function, if it is a Euclidean Gaussian or exponential kernel."""
    weighting = _provable(problem)
    if isinstance(weighting, KernelWeights) and weighting.power and weighting.metric == "l2":
        return weighting
    return None


def _euclidean_knn(problem: Problem) -> KNNWeights | None:
    weighting = _provable(problem)
    return weighting if isinstance(weighting, KNNWeights) and weighting.metric == "l2" else None
