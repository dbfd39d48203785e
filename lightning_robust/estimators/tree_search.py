"""Exact verdicts and radii of trees behind a pipeline, alone or as members of a mixture."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial

import numpy as np

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import ContradictionError
from lightning_robust.core.progress import progress_bar
from lightning_robust.estimators.head import ClassifierHead, Limit
from lightning_robust.estimators.job import CHUNK_VALUES
from lightning_robust.estimators.mixture import Mixture
from lightning_robust.estimators.mixture_search import MixtureSearch
from lightning_robust.estimators.separable import separable
from lightning_robust.estimators.tree_copy import TreeCopy
from lightning_robust.threat import NORM_ORDERS
from lightning_robust.trees.schedule import search_rows
from lightning_robust.trees.search import CLOSED, Goal, RowSearch

METHOD = "tree search"
MIXTURE_METHOD = "branch and bound"
WORK = 3e8  # for each row without a time budget: about a second
BALL_WORK = 5e7  # the same under L1 and L2, where most of the hard rows stay open anyway
BATCH_ROWS = 1024  # that are prepared or recorded together, since each call of a model is costly
BATCH_SECONDS = 2.0  # after which fewer are recorded


Search = RowSearch | MixtureSearch


def search_trees(copy: TreeCopy, limits: list[list[Limit]]) -> None:
    """Search for points at which the sums of the leaves pass one of their row's limits."""
    _TreeRows(copy, limits).run()


def search_mixture(mixture: Mixture, head: ClassifierHead) -> None:
    _MixtureRows(mixture, head).run()


class _Rows(ABC):
    """Runs a search for each open row, and checks the copy before it records what they find."""

    method: str

    def __init__(self, copy: TreeCopy) -> None:
        self._copy = copy
        self._job = copy.job
        self._cells = copy.cells
        # An error stops this one, and leaves the job's own for the attack that may follow.
        self._deadline = copy.job.deadline.share()
        self._model_lock = threading.Lock()
        self._batch_rows = int(
            np.clip(CHUNK_VALUES // self._job.region.columns.count, 1, BATCH_ROWS)
        )
        self._thresholds_checked = False
        # We rebuild such rows just as they came, so they need no call of the model for themselves.
        source = self._job.region.source
        self._are_plain = isinstance(source, np.ndarray) and source.dtype == np.float64

    def run(self) -> None:
        job = self._job
        rows = job.open_rows()
        work = WORK if job.region.threat.norm == "linf" else BALL_WORK
        results = search_rows(self._searches(rows), len(rows), self._step, work, self._deadline)
        batch: list[Search] = []
        due = Deadline(BATCH_SECONDS)
        bar = progress_bar("Searching trees", len(rows), job.search.progress)
        with bar as advance, closing(results):
            for search, done in results:
                batch.append(search)
                advance(int(done))
                if len(batch) >= self._batch_rows or due.expired:
                    self._record(batch)
                    batch = []
                    due = Deadline(BATCH_SECONDS)
        self._record(batch)

    @abstractmethod
    def _prepare(self, rows: np.ndarray) -> Iterator[Search]:
        """A search for each of these rows."""

    @abstractmethod
    def _values(self, rows: np.ndarray, points: list[np.ndarray]) -> np.ndarray:
        """(n, d): the searches' points, as values of the table."""

    def _searches(self, rows: np.ndarray) -> Iterator[Search]:
        """One for each row, made only when its turn comes."""
        for start in range(0, len(rows), self._batch_rows):
            if self._deadline.expired:
                return
            chunk = rows[start : start + self._batch_rows]
            if not self._are_plain:
                with self._model_lock:
                    self._copy.check(chunk, self._job.region.values[chunk])
            yield from self._prepare(chunk)

    def _step(self, search: Search, work: float) -> bool:
        with self._job.evidence.timing(search.row):
            return search.measure(work) if self._job.measures else search.decide(work)

    def _errs_at(self, row: int, point: np.ndarray) -> bool:
        rows = np.array([row])
        with self._model_lock:
            return bool(self._job.evidence.offer(rows, self._values(rows, [point]))[0])

    def _record(self, searches: list[Search]) -> None:
        """Check the copy around these rows, and only then record their witnesses and proofs."""
        if not searches:
            return
        evidence = self._job.evidence
        # A worker may be on one of them again. Whatever it has written so far is true as well.
        rows = np.array([search.row for search in searches])
        lower = np.array([search.lower for search in searches])
        upper = np.array([search.upper for search in searches])
        margins = np.array([search.margin for search in searches]) * self._copy.unit
        corners = self._points({search.row: search.corner for search in searches})
        found, witnesses = self._points({search.row: search.point for search in searches})

        probes = [corners, (rows, self._job.random_points(rows))]
        if self._are_plain:
            probes.append((rows, self._job.region.values[rows]))
        with self._model_lock:
            if not self._thresholds_checked:
                probes.append(self._copy.beside_thresholds(rows))
                self._thresholds_checked = True
            self._copy.check(*map(np.concatenate, zip(*probes, strict=True)))
            wrong = evidence.offer(found, witnesses)
            if not wrong.all():
                self._copy.check(found[~wrong], witnesses[~wrong])
                raise ContradictionError(
                    f"our copy of the {self._job.real.title} errs near example "
                    f"{found[~wrong][0]}, but the model itself does not"
                )
        # The search proves that no limit is passed, which may be more than the first bound shows.
        is_raised = (lower > evidence.radius) & (margins < 0)
        evidence.raise_margins(rows, np.where(is_raised, 0, margins), self.method)
        evidence.raise_lower(rows, lower, self.method, solved=lower >= upper * (1 - CLOSED))

    def _points(self, points: dict[int, np.ndarray | None]) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have a point, and (n, d) its values."""
        given = {row: point for row, point in points.items() if point is not None}
        rows = np.array(list(given), np.int64)
        return rows, self._values(rows, list(given.values()))


class _TreeRows(_Rows):
    method = METHOD

    def __init__(self, copy: TreeCopy, limits: list[list[Limit]]) -> None:
        super().__init__(copy)
        self._limits = limits
        self._goal = cache(partial(Goal.beyond, self._cells.grid.unit))

    def _prepare(self, rows: np.ndarray) -> Iterator[RowSearch]:
        job = self._job
        numbers = self._copy.numbers(rows)
        sums, _ = self._copy.totals(rows, job.region.values[rows])
        own, low, high = self._cells.ranges(rows)
        for at, row in enumerate(rows.tolist()):
            goals = [self._goal(*limit) for limit in self._limits[row]]
            yield RowSearch(
                row=row,
                grid=self._cells.grid,
                features=numbers[at],
                own=own[at],
                low=low[at],
                high=high[at],
                radius=job.evidence.radius,
                order=NORM_ORDERS[job.region.threat.norm],
                goals=sorted(goals, key=partial(Goal.shortfall, scores=sums[at])),
                costs=partial(self._cells.costs, row, own[at], low[at], high[at]),
                errs_at=partial(self._errs_at, row),
                stop=self._deadline.flag,
                lower=float(job.evidence.lower[row]),
                upper=float(job.evidence.distances[row]),
            )

    def _values(self, rows: np.ndarray, points: list[np.ndarray]) -> np.ndarray:
        shape = len(rows), len(self._cells.columns)
        return self._cells.values(rows, np.array(points, np.int64).reshape(shape))


class _MixtureRows(_Rows):
    method = MIXTURE_METHOD

    def __init__(self, mixture: Mixture, head: ClassifierHead) -> None:
        super().__init__(mixture)
        self._mixture = mixture
        self._head = head
        self._separable = cache(partial(separable, mixture))

    def _prepare(self, rows: np.ndarray) -> Iterator[MixtureSearch]:
        job = self._job
        regions = self._mixture.regions(rows, job.evidence.radius)
        for own, region in zip(self._mixture.rows(rows), regions, strict=True):
            yield MixtureSearch(
                row=own.position,
                mixture=self._mixture,
                own=own,
                region=region,
                goals=self._head.goals(job.specification, own.position),
                separable=self._separable,
                radius=job.evidence.radius,
                errs_at=partial(self._errs_at, own.position),
                stop=self._deadline.flag,
                tolerance=job.search.tolerance or 0.0,
                lower=float(job.evidence.lower[own.position]),
                upper=float(job.evidence.distances[own.position]),
            )

    def _values(self, rows: np.ndarray, points: list[np.ndarray]) -> np.ndarray:
        return np.array(points).reshape(len(rows), self._job.region.columns.count)
