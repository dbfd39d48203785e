"""An attack on any weight function: walk to the decision boundary, then slide along it."""

from collections.abc import Iterable

import numpy as np

from lightning_robust.neighbors.index import NeighborIndex, chunks
from lightning_robust.neighbors.radii.brackets import Brackets
from lightning_robust.neighbors.radii.closed_form import smallest
from lightning_robust.neighbors.weights import KernelWeights, KNNWeights

RIVAL_RANKS = np.array([0, 1, 2, 3, 5, 8, 15, 30, 60, 120])
LANDMARKS = 1000
STRIDES = (8, 2, 0.5, 0.12)  # of a slide, in radii
BLURS = (0.3, 0.1, 0.03, 0.01)  # distances this close, in radii, count as tied


def walk_to_rivals(brackets: Brackets, rows: np.ndarray, halvings: int = 16) -> None:
    """Head for points of other classes. Failing that, for anything that is classified otherwise."""
    points, labels, index = brackets.vote.points, brackets.vote.labels, _index(brackets)
    for part in chunks(len(rows), len(points)):
        batch = rows[part]
        distances = index.distances(brackets.x[batch])
        distances[brackets.y[batch, None] == labels] = np.inf
        ranks = RIVAL_RANKS[len(points) > RIVAL_RANKS]
        rivals = np.array([smallest(row, ranks[-1] + 1)[ranks] for row in distances])
        _bisect(brackets, batch, points[rivals] - brackets.x[batch, None], halvings)

    lost = rows[np.isinf(brackets.upper[rows])]
    if len(lost):
        rng = np.random.default_rng(0)
        afar = points[0] + rng.normal(size=(32, points.shape[1])) * 4 * brackets.extent
        landmarks = np.vstack([points[rng.permutation(len(points))[:LANDMARKS]], afar])
        low, high = brackets.balls.floor[lost], brackets.balls.ceiling[lost]
        landmarks = landmarks.clip(low.min(axis=0), high.max(axis=0))
        predicted = brackets.vote.predict(landmarks)
        for row in lost:
            steps = landmarks[predicted != brackets.y[row]] - brackets.x[row]
            if len(steps):
                nearest = steps[smallest(brackets.balls.lengths(steps), 8)]
                _bisect(brackets, np.array([row]), nearest[None], 16)


def follow_boundary(brackets: Brackets, rows: np.ndarray, turns: Iterable[int]) -> None:
    """Push each witness further into the wrong side, and see if a smaller ball then holds it."""
    rows, index = rows[np.isfinite(brackets.upper[rows])], _index(brackets)
    for turn in turns:
        noise = np.random.default_rng(turn).normal(size=(1, brackets.x.shape[1]))
        rows = brackets.open(rows)
        for part in chunks(len(rows), len(index.points)):
            batch = rows[part]
            distances = index.distances(brackets.witness[batch])
            pairs = zip(batch, distances, strict=True)
            normals = np.array([_normal(brackets, index, *pair, turn) for pair in pairs])
            # Two random directions get past corners, and serve where the normal is a poor guess.
            pushes = [_unit(brackets, normals) * stride for stride in STRIDES]
            jitter = _unit(brackets, noise) * BLURS[turn % len(BLURS)] * 2
            pushes += [pushes[-1] + jitter, pushes[-1] - jitter]
            steps = np.expand_dims(brackets.witness[batch] - brackets.x[batch], 1)
            _bisect(
                brackets, batch, steps + brackets.upper[batch, None, None] * np.stack(pushes, 1), 9
            )


def _bisect(brackets: Brackets, rows: np.ndarray, steps: np.ndarray, halvings: int) -> None:
    """Find the smallest ball in which the projection of one of each row's steps is an error."""
    x = brackets.x[rows]
    steps = steps.clip(*(end[:, None] - x[:, None] for end in brackets.balls.limits(rows)))
    low = brackets.lower[rows]
    high = np.minimum(brackets.upper[rows], brackets.balls.lengths(steps).max(axis=1))
    alive, radii = np.ones(steps.shape[:2], dtype=bool), high
    for halving in range(halvings + 1):
        which, step = np.nonzero(alive)
        tried = x[which] + brackets.balls.shorten(steps[which, step], radii[which])
        wrong = np.zeros_like(alive)
        wrong[which, step] = brackets.offer(rows[which], tried)
        found = wrong.sum(axis=1) > 0
        alive = np.where(found[:, None] | (halving == 0), wrong, alive)
        if not alive.any():
            break
        low, high = np.where(found, low, radii), np.where(found, radii, high)
        radii = (low + high) / 2


def _normal(
    brackets: Brackets, index: NeighborIndex, row: int, distances: np.ndarray, turn: int
) -> np.ndarray:
    """A direction away from the own points that decide the vote, and towards the rivals."""
    weighting = brackets.vote.weighting
    k = weighting.k if isinstance(weighting, KNNWeights) else 1
    local = smallest(distances, 512 if isinstance(weighting, KernelWeights) else 32 + 4 * k)
    distances, own = distances[local], brackets.vote.labels[local] == brackets.y[row]
    blur = brackets.upper[row] * BLURS[turn % len(BLURS)] + 1e-300
    scores = -np.abs(distances - distances[min(k, len(local)) - 1]) / blur
    if isinstance(weighting, KernelWeights):  # the log of the kernel's slope
        inner, outer = (weighting.log_kernel((distances + s).clip(min=0)) for s in (-blur, blur))
        fall = (inner.clip(min=-1e300) - outer.clip(min=-1e300)).clip(1e-300, None)
        sharpness = fall[0] / 2 if np.isfinite(outer[0]) else 0
        scores = (inner.clip(min=-1e300) + np.log(-np.expm1(-fall))) / max(1, sharpness)
    pull = np.zeros(len(local))
    pull[own], pull[~own] = _softmax(scores[own]), -_softmax(scores[~own])
    offsets = brackets.witness[row] - index.points[local]
    if index.metric == "l1":
        return pull @ np.sign(offsets)
    if index.metric == "l2":
        return (pull / distances.clip(min=1e-300)) @ offsets
    share = np.exp((np.abs(offsets) - distances[:, None]).clip(max=0) / blur)
    return (pull / share.sum(axis=1)) @ (share * np.sign(offsets))


def _softmax(scores: np.ndarray) -> np.ndarray:
    shares = np.exp(scores - scores.max(initial=-np.inf))
    return shares / shares.sum()


def _unit(brackets: Brackets, directions: np.ndarray) -> np.ndarray:
    return directions / brackets.balls.lengths(directions)[:, None].clip(min=1e-300)


def _index(brackets: Brackets) -> NeighborIndex:
    weighting = brackets.vote.weighting
    if isinstance(weighting, KNNWeights | KernelWeights):
        return weighting.index
    return NeighborIndex(brackets.vote.points, "l2")
