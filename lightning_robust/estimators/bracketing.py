"""Verdicts and radii from an attack and a proof that each work at a given radius."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_robust.estimators.job import Job

MAX_STEPS = 24
RELATIVE_TOLERANCE = 2e-3


@dataclass(frozen=True, kw_only=True)
class Methods:
    """Each takes rows and a radius for each. Attacks offer their points to the evidence.

    Attributes:
        attack: It comes first, and serves every step towards a radius.
        proves: Gives (N,), bool.
        last_attack: A costlier one, for what is still open at the threat's radius.
    """

    attack: Callable[[np.ndarray, np.ndarray], None]
    proves: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    last_attack: Callable[[np.ndarray, np.ndarray], None]


def bracket(job: Job, methods: Methods, rows: np.ndarray) -> None:
    evidence, radius = job.evidence, job.evidence.radius
    proves = methods.proves if job.search.prove or job.measures else None

    def still_open() -> tuple[np.ndarray, np.ndarray]:
        left = np.intersect1d(rows, evidence.undecided())
        return left, np.full(len(left), radius)

    def prove(left: np.ndarray, radii: np.ndarray) -> np.ndarray:
        safe = proves(left, radii) if proves and len(left) else np.zeros(len(left), bool)
        evidence.prove(left[safe], radii[safe])
        return safe

    def survives(left: np.ndarray, radii: np.ndarray) -> np.ndarray:
        # The last witness, drawn in, is the best guess at a nearer one.
        part = evidence.region[left]
        change = (evidence.points[left] - part.values) * (radii / evidence.distances[left])[:, None]
        missed = ~evidence.offer(left, part.project(part.values + change, radii))
        methods.attack(left[missed], radii[missed])
        return evidence.distances[left] > radii

    methods.attack(*still_open())
    prove(*still_open())
    methods.last_attack(*still_open())
    if job.measures:
        _bisect(job, survives, rows[evidence.distances[rows] <= radius])
        if proves:
            _bisect(job, prove, rows[evidence.lower[rows] <= radius])


def _bisect(
    job: Job, holds: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: np.ndarray
) -> None:
    """Look for the greatest radius at which something holds, below the nearest witness."""
    evidence = job.evidence
    low, high = evidence.lower[rows], np.full(len(rows), evidence.radius)
    for _ in range(MAX_STEPS):
        high = np.minimum(high, evidence.distances[rows])
        wide = np.flatnonzero(high - low > (job.search.tolerance or RELATIVE_TOLERANCE * high))
        if not len(wide) or not job.has_time():
            return
        middle = (low[wide] + high[wide]) / 2
        held = holds(rows[wide], middle)
        low[wide[held]], high[wide[~held]] = middle[held], middle[~held]
