"""An attack on any weight function: walk to the decision boundary, then slide along it."""

from collections.abc import Iterable

import numpy as np

from lightning_robust.neighbors.index import NeighborIndex, chunks
from lightning_robust.neighbors.radii.closed_form import smallest
from lightning_robust.neighbors.radii.problem import Problem
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights
from lightning_robust.search.bisection import bisect

RIVAL_RANKS = np.array([0, 1, 2, 3, 5, 8, 15, 30, 60, 120])
LANDMARKS = 1000
STRIDES = (8, 2, 0.5, 0.12)  # of a slide, in radii
BLURS = (0.3, 0.1, 0.03, 0.01)  # distances this close, in radii, count as tied


def walk_to_rivals(problem: Problem, rows: np.ndarray, halvings: int = 16) -> None:
    """Head for points of other classes. Failing that, for anything that is classified otherwise."""
    points = problem.vote.points
    labels = problem.vote.labels
    index = _index(problem)
    for part in chunks(len(rows), len(points)):
        if problem.deadline.expired:
            return
        batch = rows[part]
        distances = index.distances(problem.x[batch])
        distances[~problem.is_error(labels, problem.y[batch, None])] = np.inf
        ranks = RIVAL_RANKS[len(points) > RIVAL_RANKS]
        rivals = np.array([smallest(row, ranks[-1] + 1)[ranks] for row in distances])
        _draw_in(problem, batch, points[rivals] - problem.x[batch, None], halvings)

    lost = rows[np.isinf(problem.evidence.distances[rows])]
    if len(lost) and not problem.deadline.expired:
        rng = np.random.default_rng(0)
        afar = points[0] + rng.normal(size=(32, points.shape[1])) * 4 * problem.extent
        landmarks = np.vstack([points[rng.permutation(len(points))[:LANDMARKS]], afar])
        low = problem.balls.floor[lost]
        high = problem.balls.ceiling[lost]
        landmarks = landmarks.clip(low.min(axis=0), high.max(axis=0))
        predicted = problem.vote.predict(landmarks)
        for row in lost:
            steps = landmarks[problem.is_error(predicted, problem.y[row])] - problem.x[row]
            if len(steps) and not problem.deadline.expired:
                nearest = steps[smallest(problem.balls.lengths(steps), 8)]
                _draw_in(problem, np.array([row]), nearest[None], 16)


def follow_boundary(problem: Problem, rows: np.ndarray, turns: Iterable[int]) -> None:
    """Push each witness further into the wrong side, and see if a smaller ball then holds it."""
    evidence = problem.evidence
    index = _index(problem)
    rows = rows[np.isfinite(evidence.distances[rows])]
    for turn in turns:
        noise = np.random.default_rng(turn).normal(size=(1, problem.x.shape[1]))
        rows = problem.open(rows)
        for part in chunks(len(rows), len(index.points)):
            if problem.deadline.expired:
                return
            batch = rows[part]
            pairs = zip(batch, index.distances(evidence.points[batch]), strict=True)
            normals = np.array([_normal(problem, index, *pair, turn) for pair in pairs])
            # Two random directions get past corners, and serve where the normal is a poor guess.
            pushes = [_unit(problem, normals) * stride for stride in STRIDES]
            jitter = _unit(problem, noise) * BLURS[turn % len(BLURS)] * 2
            pushes += [pushes[-1] + jitter, pushes[-1] - jitter]
            steps = np.expand_dims(evidence.points[batch] - problem.x[batch], 1)
            steps = steps + evidence.distances[batch, None, None] * np.stack(pushes, 1)
            _draw_in(problem, batch, steps, 9)


def _draw_in(problem: Problem, rows: np.ndarray, steps: np.ndarray, halvings: int) -> None:
    """Find the smallest ball in which the projection of one of each row's steps is an error."""
    x = problem.x[rows]
    steps = steps.clip(*(end[:, None] - x[:, None] for end in problem.balls.limits(rows)))
    alive = np.ones(steps.shape[:2], dtype=bool)

    def survives(places: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Where some steps are errors at this radius, only those are kept."""
        which, step = np.nonzero(alive[places])
        owners = places[which]
        tried = x[owners] + problem.balls.shorten(steps[owners, step], radii[which])
        wrong = np.zeros((len(places), alive.shape[1]), dtype=bool)
        wrong[which, step] = problem.offer(rows[owners], tried)
        found = np.any(wrong, axis=1)
        alive[places[found]] = wrong[found]
        return ~found

    high = np.minimum(problem.evidence.distances[rows], problem.balls.lengths(steps).max(axis=1))
    low = np.where(survives(np.arange(len(rows)), high), high, problem.evidence.lower[rows])
    bisect(survives, low, high, problem.deadline, steps=halvings)


def _normal(
    problem: Problem, index: NeighborIndex, row: int, distances: np.ndarray, turn: int
) -> np.ndarray:
    """A direction away from the own points that decide the vote, and towards the rivals."""
    weighting = problem.vote.weighting
    k = weighting.k if isinstance(weighting, KNNWeights) else 1
    local = smallest(distances, 512 if isinstance(weighting, KernelWeights) else 32 + 4 * k)
    distances = distances[local]
    own = ~problem.is_error(problem.vote.labels[local], problem.y[row])
    blur = problem.evidence.distances[row] * BLURS[turn % len(BLURS)] + 1e-300
    scores = -np.abs(distances - distances[min(k, len(local)) - 1]) / blur
    if isinstance(weighting, KernelWeights):  # the log of the kernel's slope
        inner, outer = (weighting.log_kernel((distances + s).clip(min=0)) for s in (-blur, blur))
        fall = (inner.clip(min=-1e300) - outer.clip(min=-1e300)).clip(1e-300, None)
        sharpness = fall[0] / 2 if np.isfinite(outer[0]) else 0
        scores = (inner.clip(min=-1e300) + np.log(-np.expm1(-fall))) / max(1, sharpness)
    pull = np.zeros(len(local))
    pull[own] = _softmax(scores[own])
    pull[~own] = -_softmax(scores[~own])
    offsets = problem.evidence.points[row] - index.points[local]
    if index.metric == "l1":
        return pull @ np.sign(offsets)
    if index.metric == "l2":
        return (pull / distances.clip(min=1e-300)) @ offsets
    share = np.exp((np.abs(offsets) - distances[:, None]).clip(max=0) / blur)
    return (pull / share.sum(axis=1)) @ (share * np.sign(offsets))


def _softmax(scores: np.ndarray) -> np.ndarray:
    shares = np.exp(scores - scores.max(initial=-np.inf))
    return shares / shares.sum()


def _unit(problem: Problem, directions: np.ndarray) -> np.ndarray:
    return directions / problem.balls.lengths(directions)[:, None].clip(min=1e-300)


def _index(problem: Problem) -> NeighborIndex:
    weighting = problem.vote.weighting
    if isinstance(weighting, KNNWeights | KernelWeights):
        return weighting.index
    return NeighborIndex(problem.vote.points, "l2")
