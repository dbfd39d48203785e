"""What is known about each example. Every proof and every witness of every model passes here."""

import math
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch

from lightning_robust.core.errors import (
    ContradictionError,
    CopyMismatchError,
    NoProofError,
    NoProofWarning,
    RoundingWarning,
)
from lightning_robust.core.printing import counted
from lightning_robust.results.joining import in_words
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.copies import Copy, check_copy
from lightning_robust.search.journal import Entries
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat

OVERSHOOT = 2e-6  # How far past an exact radius its witness may lie, as `Radii` promises.


class RealModel(Protocol):
    """The user's own object, called on the user's own container.

    `points` are flat, (n, d), and `rows` (n,) say which example each one lies around.
    """

    @property
    def title(self) -> str:
        """The model, as messages name it."""

    def violates(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(n,), bool: where its own answer breaks the specification."""

    def distances(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(n,), float64: the radius from which the threat allows each point, or infinity."""


class Evidence:
    """Lower bounds, which the methods raise, and the nearest witnesses that the model confirmed.

    Several threads may add to it. Under `search.journal` it starts from what an earlier call
    found, and is saved as it grows, so a method should work only on the rows that are still open.

    Args:
        model: The real model.
        centers: (N, d). The examples, flat. Witnesses are kept in their dtype.
        correct: (N,), bool. Where the model meets the specification on the example itself.

    Attributes:
        lower: (N,). Every nearer point is safe.
        solved: (N,), bool. An exact method has set `lower`.
        distances, points: The nearest witnesses. Without one, infinity and the example itself.
        margins: (N,). A lower bound on the least margin at the threat's radius, or NaN.
        methods: (N,). The method that gave the best bound, or "none".
        seconds: (N,). The time spent on each example.
        slack: How far rounding may put `lower` above a witness: a number, or (N,).
        obstacle: Why nothing is proved, once `give_up_proofs` was called.
    """

    def __init__(
        self,
        model: RealModel,
        centers: np.ndarray,
        correct: np.ndarray,
        threat: Threat,
        search: Search,
    ) -> None:
        count = len(centers)
        self.model = model
        self.centers = centers
        self.correct = correct
        self.threat = threat
        self.lower = np.zeros(count)
        self.solved = np.zeros(count, bool)
        self.distances = np.where(correct, math.inf, 0.0)
        self.points = centers.copy()
        self.margins = np.full(count, math.nan)
        self.methods = np.full(count, "none", object)
        self.seconds = np.zeros(count)
        self.slack: float | np.ndarray = 0.0
        self.obstacle: str | None = None
        self._copy: Copy | None = None
        self._lock = threading.RLock()
        self._journal = search.journal
        self._positions = np.arange(count)
        if search.positions is not None:
            self._positions = search.positions.numpy(force=True)
        if self._journal is not None:
            self._restore(self._journal.lookup(self._positions))
            self._journal.follow(self._entries)
        self._earlier_seconds = self.seconds.copy()

    @property
    def radius(self) -> float:
        return self.threat.radius

    @property
    def proved(self) -> np.ndarray:
        """(N,), bool, at the threat's radius."""
        return self.lower > self.radius

    @property
    def refuted(self) -> np.ndarray:
        """(N,), bool, at the threat's radius."""
        return self.distances <= self.radius

    def undecided(self) -> np.ndarray:
        """The rows that are neither proved nor refuted."""
        return self._least_tried_first(~(self.proved | self.refuted))

    def unsolved(self) -> np.ndarray:
        """The rows whose radius is neither known nor known to exceed the threat's."""
        return self._least_tried_first(self.correct & ~(self.solved | self.proved))

    def offer(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Say which points the real model gets wrong, and keep each row's nearest valid one."""
        if not len(rows):
            return np.zeros(0, bool)
        wrong = self.model.violates(rows, points)
        distances = np.where(wrong, self.model.distances(rows, points), math.inf)
        with self._changing():
            nearer = distances < self.distances[rows]
            np.minimum.at(self.distances, rows, distances)
            best = nearer & (distances == self.distances[rows])
            self.points[rows[best]] = points[best]
        return wrong

    def prove(self, rows: np.ndarray, radius: np.ndarray | float, method: str) -> None:
        """Record that the closed regions of this radius are safe."""
        self.raise_lower(rows, np.nextafter(radius, math.inf), method)

    def raise_lower(self, rows: Any, bounds: Any, method: str, solved: Any = False) -> None:
        """Record that every point nearer than these bounds is safe, and where they are exact."""
        with self._changing():
            better = (bounds > self.lower[rows]) | (self.methods[rows] == "none")
            self.methods[rows] = np.where(better, method, self.methods[rows])[()]
            self.lower[rows] = np.fmax(self.lower[rows], bounds)
            self.solved[rows] |= solved

    def raise_margins(self, rows: np.ndarray, margins: np.ndarray, method: str) -> None:
        """Record lower bounds on the least margin at the threat's radius. They prove nothing."""
        with self._changing():
            better = ~(margins <= self.margins[rows]) & ~self.proved[rows]
            self.methods[rows[better]] = method
            self.margins[rows] = np.fmax(self.margins[rows], margins)

    @contextmanager
    def timing(self, rows: Any) -> Iterator[None]:
        """Share the block's time equally among these rows."""
        start = time.monotonic()
        yield
        with self._changing():
            self.seconds[rows] += (time.monotonic() - start) / max(1, np.size(rows))

    def check_copy(self, copy: Copy, rows: np.ndarray, points: np.ndarray) -> None:
        """Compare scores at these points, before any proof about the copy is recorded.

        Give it the clean rows, random points of their regions, and the corners that the proof
        finds worst. The witnesses are compared at the end. A mismatch voids every proof.
        """
        self._copy = copy
        try:
            check_copy(copy, rows, points, self.model.title, self._positions)
        except CopyMismatchError:
            self._void_proofs()
            raise

    def reconcile(self, every: int = 1) -> None:
        """Check the copy on every witness, and settle those that lie inside a proved region.

        Such a witness is put down to rounding only if the copy agrees with the model there.

        Args:
            every: Of the witnesses that contradict no proof, compare only each so-manyth.
        """
        found = np.flatnonzero(self.correct & (self.distances < math.inf))
        clashes = np.flatnonzero(self.distances + self.slack < self.lower)
        if self._copy is not None:
            compared = np.union1d(found[::every], clashes)
            self.check_copy(self._copy, compared, self.points[compared])
        explained = np.zeros(len(clashes), bool)
        if len(clashes) and self._copy is not None:
            explained = self._copy.holds(clashes, self.points[clashes])
        if not explained.all():
            row = clashes[~explained][0]
            message = (
                f"example {self._positions[row]} is proved ({self.methods[row]}) up to radius "
                f"{self.lower[row]:.17g}, but the {self.model.title} gets a point at "
                f"{self.distances[row]:.17g} wrong"
            )
            self._void_proofs()
            raise ContradictionError(message)
        if len(clashes):
            self._leave_undecided(clashes)
        with self._changing():
            self.lower = np.minimum(self.lower, self.distances)

    def give_up_proofs(self, error: NoProofError) -> None:
        """Go on with witnesses alone, and tell the user why."""
        self._void_proofs()
        self.obstacle = str(error)
        warnings.warn(
            f"This {self.model.title} is only attacked, so its lower bounds are 0: {error}",
            NoProofWarning,
            stacklevel=2,
        )

    def verdicts(self, **fields: Any) -> Verdicts:
        """Call `reconcile` first. `fields` are `witness`, `labels`, `subject` and so on."""
        fields.setdefault("method", in_words(self.methods))
        return Verdicts(
            proved=torch.from_numpy(self.proved),
            refuted=torch.from_numpy(self.refuted),
            correct=torch.from_numpy(self.correct),
            threat=self.threat,
            margin=torch.from_numpy(self.margins),
            methods=self.methods.astype(str),
            seconds=torch.from_numpy(self.seconds),
            obstacle=self.obstacle,
            **fields,
        )

    def radii(self, witness: Any = None, unit: float = 1.0, alpha: float = 0.0) -> Radii:
        """Call `reconcile` first.

        Args:
            witness: The witnesses in the user's container. By default they are flat float64.
            unit: The least length that the step past an exact radius is measured in.
        """
        if witness is None:
            found = self.distances[:, None] < math.inf
            witness = torch.from_numpy(np.where(found, self.points, math.nan)).double()
        confirmed = self.distances <= self.lower + OVERSHOOT * np.maximum(self.lower, unit)
        upper = np.where(self.solved & confirmed, self.lower, self.distances)
        return Radii(
            lower=torch.from_numpy(self.lower),
            upper=torch.from_numpy(upper),
            witness=witness,
            norm=self.threat.norm,
            bounds=self.threat.bounds,
            witness_distance=torch.from_numpy(self.distances),
            threat=self.threat,
            alpha=alpha,
            methods=self.methods.astype(str),
            seconds=torch.from_numpy(self.seconds),
            obstacle=self.obstacle,
        )

    def _least_tried_first(self, mask: np.ndarray) -> np.ndarray:
        """So that a run of many short calls reaches every row."""
        rows = np.flatnonzero(mask)
        return rows[np.argsort(self._earlier_seconds[rows], kind="stable")]

    def _leave_undecided(self, rows: np.ndarray) -> None:
        warnings.warn(
            f"{counted(len(rows), 'example is', 'examples are')} robust in exact arithmetic, but "
            f"left undecided, since the {self.model.title}'s own rounding misclassifies a point "
            "nearby. Run it in higher precision, or centre its inputs.",
            RoundingWarning,
            stacklevel=2,
        )
        with self._changing():
            self._forget_proofs(rows)
            self.distances[rows] = math.inf
            self.points[rows] = self.centers[rows]

    def _forget_proofs(self, rows: np.ndarray | slice) -> None:
        self.lower[rows] = 0
        self.solved[rows] = False
        self.margins[rows] = math.nan

    def _void_proofs(self) -> None:
        self._copy = None
        self._forget_proofs(slice(None))
        self.methods[:] = "none"
        if self._journal is not None:
            self._journal.void_proofs()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            if self._journal is not None:
                self._journal.save_if_due()

    def _entries(self) -> Entries:
        found = self.correct & (self.distances < math.inf)
        return Entries(
            positions=self._positions,
            lower=self.lower,
            solved=self.solved,
            margins=self.margins,
            methods=self.methods,
            seconds=self.seconds,
            witness_positions=self._positions[found],
            witnesses=self.points[found].astype(np.float64),
        )

    def _restore(self, saved: Entries) -> None:
        """Its positions are our rows. A saved witness is confirmed again, like any other."""
        self.offer(saved.witness_positions, saved.witnesses.astype(self.points.dtype))
        for name in ("lower", "solved", "margins", "methods", "seconds"):
            getattr(self, name)[saved.positions] = getattr(saved, name)
