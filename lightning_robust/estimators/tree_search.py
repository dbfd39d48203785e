"""Exact verdicts and radii of a tree ensemble behind a pipeline."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import ContradictionError
from lightning_robust.core.progress import progress_bar
from lightning_robust.estimators.conversion import Conversion
from lightning_robust.estimators.job import CHUNK_VALUES, Job
from lightning_robust.estimators.tree_copy import TreeCopy
from lightning_robust.threat import NORM_ORDERS
from lightning_robust.trees.schedule import search_rows
from lightning_robust.trees.search import RowSearch

METHOD = "tree search"
WORK = 3e8  # for each row without a time budget: about a second
BALL_WORK = 5e7  # the same under L1 and L2, where most of the hard rows stay open anyway
BATCH_ROWS = 1024  # that are prepared or recorded together, since each call of a model is costly
BATCH_SECONDS = 2.0  # after which fewer are recorded


def search_trees(convert: Callable[[Any], Conversion], job: Job) -> None:
    _TreeSearch(TreeCopy(job, convert(job.fitted.final))).run()


class _TreeSearch:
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

    def run(self) -> None:
        job = self._job
        rows = job.open_rows()
        work = WORK if job.region.threat.norm == "linf" else BALL_WORK
        results = search_rows(self._searches(rows), len(rows), self._step, work, self._deadline)
        batch: list[RowSearch] = []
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

    def _searches(self, rows: np.ndarray) -> Iterator[RowSearch]:
        """One for each row, made only when its turn comes."""
        job = self._job
        for start in range(0, len(rows), self._batch_rows):
            if self._deadline.expired:
                return
            chunk = rows[start : start + self._batch_rows]
            values = job.region.values[chunk]
            with self._model_lock:
                self._copy.check(chunk, values)
            numbers = self._copy.numbers(chunk)
            likeliest = np.argsort(-self._copy.own_scores(chunk, values).values, axis=1)
            own, low, high = self._cells.ranges(chunk)
            for at, row in enumerate(chunk.tolist()):
                label = int(job.specification.classes[row])
                yield RowSearch(
                    row=row,
                    grid=self._cells.grid,
                    features=numbers[at],
                    own=own[at],
                    low=low[at],
                    high=high[at],
                    radius=job.evidence.radius,
                    order=NORM_ORDERS[job.region.threat.norm],
                    label=label,
                    rivals=[rival for rival in likeliest[at].tolist() if rival != label],
                    costs=partial(self._cells.costs, row, own[at], low[at], high[at]),
                    errs_at=partial(self._errs_at, row),
                    stop=self._deadline.flag,
                    lower=float(job.evidence.lower[row]),
                    upper=float(job.evidence.distances[row]),
                )

    def _step(self, search: RowSearch, work: float) -> bool:
        with self._job.evidence.timing(search.row):
            return search.measure(work) if self._job.measures else search.decide(work)

    def _errs_at(self, row: int, cells: np.ndarray) -> bool:
        rows = np.array([row])
        with self._model_lock:
            return bool(self._job.evidence.offer(rows, self._cells.values(rows, cells[None]))[0])

    def _record(self, searches: list[RowSearch]) -> None:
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
        with self._model_lock:
            if not self._thresholds_checked:
                probes.append(self._copy.beside_thresholds(rows))
                self._thresholds_checked = True
            self._copy.check(*map(np.concatenate, zip(*probes, strict=True)))
            wrong = evidence.offer(found, witnesses)
            if not wrong.all():
                self._copy.check(found[~wrong], witnesses[~wrong])
                raise ContradictionError(
                    f"our copy of the {self._job.fitted.title} errs near example "
                    f"{found[~wrong][0]}, but the model itself does not"
                )
        # The search proves that no rival leads, which may be more than the first bound shows.
        margins = np.where(lower > evidence.radius, np.fmax(margins, 0), margins)
        evidence.raise_margins(rows, margins, METHOD)
        evidence.raise_lower(rows, lower, METHOD, solved=lower >= upper * (1 - 1e-8))

    def _points(self, cells: dict[int, np.ndarray | None]) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have cells, and (n, d) their points there."""
        given = {row: point for row, point in cells.items() if point is not None}
        rows = np.array(list(given), np.int64)
        shape = len(rows), len(self._cells.columns)
        return rows, self._cells.values(rows, np.array(list(given.values()), int).reshape(shape))
