"""Which method bounds which classifier's radii."""

import time
import warnings
from typing import Any

import numpy as np

from lightning_robust.core.jit import interruptible
from lightning_robust.core.progress import Effort, progress_bar
from lightning_robust.neighbors.arrays import as_labels
from lightning_robust.neighbors.classifier import WeightedVote
from lightning_robust.neighbors.histogram import HistogramWeights
from lightning_robust.neighbors.index import CHUNK_VALUES
from lightning_robust.neighbors.radii import attack, boxes, euclidean_knn
from lightning_robust.neighbors.radii.brackets import Brackets, Goal
from lightning_robust.neighbors.radii.closed_form import closed_form_bounds
from lightning_robust.neighbors.radii.histogram_cells import histogram_radii
from lightning_robust.neighbors.radii.kernels import KernelSearch
from lightning_robust.neighbors.radii.one_nn import one_nn_radii
from lightning_robust.neighbors.threads import each
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights
from lightning_robust.results.radii import Radii
from lightning_robust.threat import Threat
from lightning_robust.threat.balls import Balls

FEW_DIMENSIONS = 3  # boxes close the bracket
SOME_DIMENSIONS = 10  # boxes narrow it, given time
BOXES = {1: 20_000, 2: 50_000, 3: 600_000}  # the default effort per input, by dimension
CELLS = 4_000
ATTACK_ROUNDS = 24


def robust_radii(vote: WeightedVote, x: Any, y: Any, threat: Threat, goal: Goal) -> Radii:
    """Bracket each input's radius. The goal, and not the threat's radius, says how far."""
    points = vote.inputs(x)
    labels = as_labels(y, len(points))
    if isinstance(vote.weighting, KernelWeights) and not vote.weighting.non_increasing:
        warnings.warn(
            "Lower bounds for your own kernel are 0. If it never rises with distance, pass "
            "non_increasing=True to KernelModule.",
            stacklevel=3,
        )
    with interruptible():
        return search(vote, Balls.around(points, threat, x), labels, goal).result(threat)


def search(vote: WeightedVote, balls: Balls, y: np.ndarray, goal: Goal) -> Brackets:
    """Spend the fixed effort on every ball, and then the goal's time on those still open."""
    brackets, points = Brackets(vote, balls, y, goal), balls.centers
    done, size = 0, 16
    with progress_bar("Robust radii", len(points), goal.progress) as advance:
        while done < len(points):
            rows, start = np.arange(done, min(done + size, len(points))), time.monotonic()
            _bracket(brackets, rows[~brackets.offer(rows, points[rows])])
            done += len(rows)
            advance(len(rows))
            # Inputs are independent, so the batch may grow for as long as progress stays visible.
            if time.monotonic() - start < 1:
                size = min(4 * size, max(16, CHUNK_VALUES // (16 * points.shape[1])))
    if goal.time_budget:
        _narrow(brackets, goal.time_budget, goal.progress)
    return brackets


def _bracket(brackets: Brackets, rows: np.ndarray) -> None:
    """The fixed effort, on inputs that are classified correctly."""
    weighting, dimensions = brackets.vote.weighting, brackets.x.shape[1]
    if isinstance(weighting, HistogramWeights):
        histogram_radii(brackets, weighting, rows)
    elif isinstance(weighting, KNNWeights) and (weighting.k, weighting.metric) == (1, "l2"):
        one_nn_radii(brackets, weighting, rows)
    elif smooth := _smooth_kernel(brackets):
        kernel = KernelSearch(brackets, smooth)
        kernel.bracket(rows)
        if dimensions <= FEW_DIMENSIONS:
            _cover_with_boxes(brackets, smooth, rows)
        elif brackets.balls.are_boxes:
            kernel.split(rows, kernel.default_boxes())
    else:
        if bounded := _bounded(brackets):
            closed_form_bounds(brackets, bounded, rows)
        attack.walk_to_rivals(brackets, brackets.open(rows))
        euclidean = _euclidean_knn(brackets)
        if bounded and dimensions <= FEW_DIMENSIONS:
            _cover_with_boxes(brackets, bounded, rows)
        if euclidean:
            left, search_cells = brackets.open(rows), euclidean_knn.search_cells
            list(each(lambda row: search_cells(brackets, euclidean, row, Effort(CELLS)), left))
        else:
            attack.follow_boundary(brackets, brackets.open(rows), range(ATTACK_ROUNDS))

    # A witness steps past the boundary, which may take it just out of the ball in question.
    edge = rows[brackets.met(rows) & (brackets.lower[rows] < brackets.cutoff)]
    edge = edge[brackets.upper[edge] > brackets.max_radius]
    steps, radii = (
        brackets.witness[edge] - brackets.x[edge],
        np.full(len(edge), brackets.max_radius),
    )
    brackets.offer(edge, brackets.x[edge] + brackets.balls.shorten(steps, radii))


def _cover_with_boxes(
    brackets: Brackets, weighting: KNNWeights | KernelWeights, rows: np.ndarray
) -> None:
    for row in brackets.open(rows):
        boxes.branch_and_bound(brackets, weighting, row, Effort(BOXES[brackets.x.shape[1]]))


def _narrow(brackets: Brackets, seconds: float, progress: bool) -> None:
    """Share the time among the open brackets. What one leaves over goes to the rest."""
    deadline, rows = time.monotonic() + seconds, brackets.open(np.flatnonzero(~brackets.solved))
    bounded, euclidean, dimensions = _bounded(brackets), _euclidean_knn(brackets), len(brackets.x.T)
    smooth = _smooth_kernel(brackets)
    if smooth and brackets.balls.are_boxes and dimensions > FEW_DIMENSIONS:
        KernelSearch(brackets, smooth).split_until(rows, deadline)
        return
    with progress_bar("Narrowing", len(rows), progress) as advance:
        for done, row in enumerate(rows):
            share = (deadline - time.monotonic()) / (len(rows) - done)
            if share <= 0:
                break
            whole = Effort(seconds=share)
            if euclidean and dimensions > FEW_DIMENSIONS:
                euclidean_knn.search_cells(brackets, euclidean, row, Effort(seconds=0.8 * share))
            elif bounded and dimensions <= SOME_DIMENSIONS:
                boxes.branch_and_bound(brackets, bounded, row, Effort(seconds=0.8 * share))
            turn = ATTACK_ROUNDS
            while len(left := brackets.open(np.array([row]))) and whole.spend():
                if np.isinf(brackets.upper[row]):
                    break
                attack.follow_boundary(brackets, left, [turn := turn + 1])
            advance(1)


def _bounded(brackets: Brackets) -> KNNWeights | KernelWeights | None:
    """The weight function, if distances alone bound its weights."""
    weighting = brackets.vote.weighting
    if isinstance(weighting, KernelWeights):
        return weighting if weighting.non_increasing else None
    return weighting if isinstance(weighting, KNNWeights) else None


def _smooth_kernel(brackets: Brackets) -> KernelWeights | None:
    """The weight function, if it is a Euclidean Gaussian or exponential kernel."""
    weighting = brackets.vote.weighting
    if isinstance(weighting, KernelWeights) and weighting.power and weighting.metric == "l2":
        return weighting
    return None


def _euclidean_knn(brackets: Brackets) -> KNNWeights | None:
    weighting = brackets.vote.weighting
    return weighting if isinstance(weighting, KNNWeights) and weighting.metric == "l2" else None
