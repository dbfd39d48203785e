"""An attack that only asks the model for labels, and for scores if it gives any."""

from functools import partial

import numpy as np
import torch

from lightning_robust.estimators.bracketing import Methods, bracket
from lightning_robust.estimators.job import Job
from lightning_robust.threat.steepest import steepest
from lightning_robust.threat.table import TableRegion

TRIES = 8  # points for each row in a round
ROUNDS = 40
QUICK_ROUNDS = 2
MAX_PROBED_COLUMNS = 100


def attack_only(job: Job) -> None:
    methods = Methods(
        attack=partial(attack, job, rounds=QUICK_ROUNDS), last_attack=partial(attack, job)
    )
    for rows in job.chunks("Attacking", TRIES * job.region.columns.count, most=256):
        bracket(job, methods, rows)


def attack(job: Job, rows: np.ndarray, radius: np.ndarray, rounds: int = ROUNDS) -> None:
    """Follow finite differences, and then keep the best of random changes to a few columns.

    All rows get the same random numbers, so that a row's result does not depend on its batch.
    """
    if not len(rows) or job.deadline.expired:
        return
    generator = np.random.default_rng(rounds)
    points = job.region.values[rows]
    leads = _leads(job, rows, points[None])
    for turn in range(rounds):
        if not len(rows) or job.deadline.expired:
            return
        part = job.region[rows]
        if leads is not None and turn % 16 == 0 and 0 < job.moving.sum() <= MAX_PROBED_COLUMNS:
            tries = _along_differences(job, rows, points, radius)
        else:
            share = 1.0 if leads is None else 1 / (1 + turn / 4)
            tries = _random_changes(part, points, radius, share, generator)
        tries = part.project(tries, radius)
        if leads is None:
            job.offer(np.tile(rows, len(tries)), tries.reshape(-1, points.shape[1]))
        else:
            leads = np.concatenate([np.asarray(_leads(job, rows, tries)), leads])
            best = leads.argmax(axis=0), np.arange(len(rows))
            points = np.concatenate([tries, points[None]])[best]
            leads = leads[best][None]
            job.offer(rows, points)
        left = job.evidence.distances[rows] > radius
        rows = rows[left]
        radius = radius[left]
        points = points[left]
        leads = None if leads is None else leads[:, left]


def _leads(job: Job, rows: np.ndarray, points: np.ndarray) -> np.ndarray | None:
    """(n, N): minus the least margin at (n, N, d) points, or None if the model gives no scores."""
    rows = np.tile(rows, len(points))
    flat = job.rounded(rows, points.reshape(len(rows), -1))
    scores = job.fitted.scores(job.real.table(rows, flat))
    if scores is None:
        return None
    margins = job.specification[rows].margins(torch.tensor(scores)).amin(1)
    return np.nan_to_num(-margins.numpy()).reshape(points.shape[:2])


def _along_differences(
    job: Job, rows: np.ndarray, points: np.ndarray, radius: np.ndarray
) -> np.ndarray:
    """Two points towards the corner that each column's own effect points to."""
    part = job.region[rows]
    slopes = np.zeros_like(points)
    low, high = part.box(radius)
    for column in np.flatnonzero(job.moving):
        if job.deadline.expired:
            break
        pair = np.stack([points, points])
        pair[:, :, column] = low[:, column], high[:, column]
        below, above = np.asarray(_leads(job, rows, pair))
        span = np.nan_to_num(high[:, column] - low[:, column])
        slopes[:, column] = np.divide(above - below, span, out=np.zeros(len(rows)), where=span > 0)
    corner = part.values + steepest(part, slopes, radius)
    corner[:, list(part.choices)] = points[:, list(part.choices)]
    return np.stack([corner, (corner + points) / 2])


def _random_changes(
    part: TableRegion,
    points: np.ndarray,
    radius: np.ndarray,
    share: float,
    generator: np.random.Generator,
) -> np.ndarray:
    """(TRIES, N, d). Most new values lie at an end of their range."""
    low, high = part.box(radius)
    shape = TRIES, 1, points.shape[1]
    place = generator.normal(0.5, 2, shape).clip(0, 1)
    fresh = low + (high - low) * place
    if part.threat.norm != "linf":
        # Projection shrinks the point to the ball, so large values would drown what was found.
        fresh = points + (fresh - part.values) * generator.random((TRIES, 1, 1)) ** 2 * share
        share = generator.random((TRIES, 1, 1)) ** 2  # type: ignore[assignment]
    movable = (part.down > 0) | (part.up > 0)
    draws = np.where(movable, generator.random(shape), np.inf)
    for switch in part.switching:
        if len(switch.options):
            # One draw serves all the dummies of a group, so that they change together.
            chosen = generator.integers(len(switch.options), size=(TRIES, 1))
            fresh[..., switch.columns] = switch.options[chosen]
            draws[..., switch.columns] = generator.random((TRIES, 1, 1))
    return np.where(draws <= np.maximum(share, draws.min(axis=2, keepdims=True)), fresh, points)
