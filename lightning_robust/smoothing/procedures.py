"""Predicting, proving one radius, and bounding a radius, each with as few samples as it needs."""

from collections.abc import Iterator

import numpy as np

from lightning_robust.smoothing.settings import Smoothing
from lightning_robust.smoothing.statistics import (
    RadiusTest,
    clear_winners,
    looks,
    lower_radius,
    upper_radius,
)
from lightning_robust.smoothing.votes import Votes

ABSTAIN = -1
_FIRST_LOOK = 32
# Enough to tell 52% of the votes from 48%. Nearer to a tie, no useful radius can be proved.
_MOST_FOR_A_PREDICTION = 10_000


def predict(votes: Votes, alpha: float, samples: int) -> np.ndarray:
    """(N,): the smoothed classifier's class, wrong with probability at most alpha, or ABSTAIN."""
    classes = np.full(len(votes.counts), ABSTAIN)
    rows = np.arange(len(votes.counts))
    sizes = looks(_FIRST_LOOK, min(samples, _MOST_FOR_A_PREDICTION), 3)
    for size in sizes:
        # The first look is taken even when time is up, so that an accuracy can be reported.
        if len(rows) == 0 or not votes.extend(rows, size, on_time=size > sizes[0]):
            break
        classes[rows] = clear_winners(votes.counts[rows], alpha / len(sizes))
        rows = rows[classes[rows] == ABSTAIN]
    return classes


def prove(votes: Votes, y: np.ndarray, test: RadiusTest) -> Iterator[np.ndarray]:
    """The rows that pass the sequential test, as they do."""
    rows = np.arange(len(y))
    for size in looks(_FIRST_LOOK // 2, test.samples, 1.1):
        if len(rows) == 0 or not test.can_prove or not votes.extend(rows, size):
            break
        errors = votes.errors(rows, y)
        proved = test.proves(errors, size)
        if proved.any():
            yield rows[proved]
        rows = rows[~proved & ~test.is_futile(errors, size)]


def lower_radii(
    votes: Votes, y: np.ndarray, settings: Smoothing, enough: float, tolerance: float
) -> Iterator[np.ndarray]:
    """(N,), after each look: L2 radii, which all hold for an example with probability 1 - α.

    The last look has half of α, and the earlier ones share the rest. A point stops once its radius
    exceeds `enough`, or more samples are unlikely to add more than `tolerance`.
    """
    radii = np.zeros(len(y))
    rows = np.arange(len(y))
    sizes = looks(_FIRST_LOOK, settings.samples, 2)
    for size in sizes:
        if len(rows) == 0 or not votes.extend(rows, size):
            break
        alpha = settings.alpha / 2 / (1 if size == sizes[-1] else len(sizes) - 1)
        errors = votes.errors(rows, y)
        radii[rows] = np.maximum(radii[rows], settings.sigma * lower_radius(errors, size, alpha))
        hope = settings.sigma * upper_radius(errors, size, alpha)
        rows = rows[(radii[rows] <= enough) & (hope - radii[rows] > tolerance)]
        yield radii
