"""One call's rows, and what a method must know to work on them."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightning_robust.core.progress import progress_bar
from lightning_robust.estimators.fitted import Fitted
from lightning_robust.estimators.head import Head
from lightning_robust.estimators.precision import Precision, choose_fallbacks
from lightning_robust.estimators.preprocessing import Lineage
from lightning_robust.estimators.real import RealEstimator
from lightning_robust.search.evidence import Evidence
from lightning_robust.search.model import Search
from lightning_robust.threat.columns import as_table, is_frame

CHUNK_VALUES = 2**18


def lineage_of(fitted: Fitted, table: Any) -> Lineage:
    """How a model's steps make its features of a table, which `as_table` gave."""
    columns = list(range(table.shape[1]))
    if fitted.names is not None and is_frame(table) and fitted.steps and table.columns.is_unique:
        # A ColumnTransformer finds its columns by name, among others and in any order.
        columns = table.columns.get_indexer(fitted.names).tolist()
    incomplete = set(np.flatnonzero(np.asarray(pd.isna(table)).any(axis=0)).tolist())
    return Lineage(fitted.steps, columns, incomplete)


class Job:
    """A method reads it, and records what it finds in `evidence` as it goes.

    Attributes:
        measures: Whether radii are wanted, and not only verdicts at one radius.
        moving: (d,), bool. The columns in which some row can move by a distance.
        head: What the user's model does with the scores of `fitted`, if more than rank them.
    """

    def __init__(
        self, real: RealEstimator, lineage: Lineage, search: Search, measures: bool
    ) -> None:
        self.real = real
        self.fitted = real.fitted
        self.region = real.region
        self.specification = real.specification
        self.lineage = lineage
        self.search = search
        self.deadline = search.deadline
        self.measures = measures
        self.head: Head | None = None
        self.moving = np.any(self.region.down, axis=0) | np.any(self.region.up, axis=0)
        self.freeze(column for column in lineage.encoded if column >= 0)
        traced = self.fitted.steps and not lineage.obstacle and len(self.region)
        choose_fallbacks(self.region, self.moving, self.fitted.transform if traced else None)
        self.precision = Precision(self.region)
        correct = np.asarray(self.specification.holds(real.answers), bool)
        self.evidence = Evidence(real, self.region.values, correct, self.region.threat, search)
        self._generator = np.random.default_rng(0)

    def about(self, member: Fitted, lineage: Lineage | None = None) -> "Job":
        """The same rows and evidence, for a model inside the user's."""
        view = copy.copy(self)
        view.fitted = member
        view.lineage = lineage or lineage_of(member, as_table(self.region.source))
        return view

    def under(self, head: Head) -> "Job":
        """The same job, whose copies the shared check follows through to the model's outputs."""
        view = copy.copy(self)
        view.head = head
        return view

    def open_rows(self) -> np.ndarray:
        """The rows that still need work."""
        return self.evidence.unsolved() if self.measures else self.evidence.undecided()

    def chunks(self, task: str, width: int, most: int = 1024) -> Iterator[np.ndarray]:
        """The open rows, a few at a time, until the time is up. The loop's time counts for them."""
        rows = self.open_rows()
        size = max(1, min(most, CHUNK_VALUES // max(1, width)))
        with progress_bar(task, len(rows), self.search.progress) as advance:
            for start in range(0, len(rows), size):
                if self.deadline.expired:
                    return
                chunk = rows[start : start + size]
                with self.evidence.timing(chunk):
                    yield chunk
                advance(len(chunk))

    def rounded(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Points that the columns' own types can hold, and that are no further from these rows."""
        return self.precision.towards(points, self.region.values[rows])

    def offer(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Say which points the model gets wrong, once rounded, and keep the nearest witnesses."""
        return self.evidence.offer(rows, self.rounded(rows, points))

    def random_points(self, rows: np.ndarray) -> np.ndarray:
        """A point of the box around each row's region. Many values lie at an end of their range."""
        shape = len(rows), self.region.columns.count
        shares = self._generator.uniform(-0.5, 1.5, shape).clip(0, np.nextafter(1, 0))
        return self.rounded(rows, self.region[rows].spread(shares))

    def inputs(self, rows: np.ndarray, points: np.ndarray) -> Any:
        """What the final classifier receives for rounded points around these rows."""
        return self.fitted.transform(self.real.table(rows, points))

    def freeze(self, columns: Iterable[int]) -> None:
        """Stop columns of numbers that the model reads as categories from moving by a distance."""
        region = self.region
        frozen = [column for column in sorted(columns) if self.moving[column]]
        if not frozen:
            return
        if not region.threat.is_ball:
            raise ValueError(
                f"the model reads {region.columns.title(frozen[0])} as categories, so its budget "
                "is a one_of."
            )
        warnings.warn(
            f"The model reads {', '.join(map(region.columns.title, frozen))} as categories, "
            "which do not move under a ball. To let them switch, use Threat.from_budgets "
            "with one_of.",
            stacklevel=2,
        )
        region.down[:, frozen] = 0
        region.up[:, frozen] = 0
        self.moving[frozen] = False
