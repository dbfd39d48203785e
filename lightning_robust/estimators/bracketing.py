"""Verdicts and radii from an attack and a proof that each work at a given radius."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_robust.estimators.job import Job
from lightning_robust.search.bisection import bisect

MAX_STEPS = 24
RELATIVE_TOLERANCE = 2e-3


@dataclass(frozen=True, kw_only=True)
class Methods:
    """Each takes rows and a radius for each. Attacks offer their points to the job.

    Attributes:
        name: What results call the proof.
        attack: It comes first, and serves every step towards a radius.
        proves: Gives (N,), bool.
        last_attack: A costlier one, for what is still open at the threat's radius.
    """

    name: str = "none"
    attack: Callable[[np.ndarray, np.ndarray], object]
    proves: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    last_attack: Callable[[np.ndarray, np.ndarray], None]


def bracket(job: Job, methods: Methods, rows: np.ndarray) -> None:
    """Decide these rows at the threat's radius, and then narrow their radii if those are wanted."""
    evidence = job.evidence
    radius = evidence.radius
    proves = methods.proves if job.search.prove or job.measures else None

    def still_open() -> tuple[np.ndarray, np.ndarray]:
        left = rows[(evidence.lower[rows] <= radius) & (evidence.distances[rows] > radius)]
        return left, np.full(len(left), radius)

    def prove(left: np.ndarray, radii: np.ndarray) -> np.ndarray:
        if proves is None or not len(left) or job.deadline.expired:
            return np.zeros(len(left), bool)
        safe = proves(left, radii)
        evidence.prove(left[safe], radii[safe], methods.name)
        return safe

    def survives(left: np.ndarray, radii: np.ndarray) -> np.ndarray:
        # The last witness, drawn in, is the best guess at a nearer one.
        part = job.region[left]
        change = (evidence.points[left] - part.values) * (radii / evidence.distances[left])[:, None]
        missed = ~job.offer(left, part.project(part.values + change, radii))
        methods.attack(left[missed], radii[missed])
        return evidence.distances[left] > radii

    methods.attack(*still_open())
    prove(*still_open())
    methods.last_attack(*still_open())
    if job.measures:
        _narrow(job, survives, rows[evidence.distances[rows] <= radius])
        if proves is not None:
            _narrow(job, prove, rows[evidence.lower[rows] <= radius])


def _narrow(
    job: Job, holds: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: np.ndarray
) -> None:
    """Look for the greatest radius at which something holds, below the nearest witness."""
    evidence = job.evidence
    tolerance = job.search.tolerance
    bisect(
        lambda places, radii: holds(rows[places], radii),
        evidence.lower[rows],
        np.full(len(rows), evidence.radius),
        job.deadline,
        steps=MAX_STEPS,
        tolerance=tolerance or 0.0,
        relative=0.0 if tolerance else RELATIVE_TOLERANCE,
        ceiling=lambda: evidence.distances[rows],
    )
