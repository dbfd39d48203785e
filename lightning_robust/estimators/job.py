"""One call's rows, and what a method must know to work on them."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_robust.core.errors import NoProofError
from lightning_robust.core.progress import progress_bar
from lightning_robust.estimators.evidence import Evidence
from lightning_robust.estimators.preprocessing import Feature, Lineage, Shape
from lightning_robust.search.model import Search

CHUNK_VALUES = 2**18


@dataclass(frozen=True, kw_only=True)
class Job:
    """A method reads it, and writes what it finds to `evidence`.

    Attributes:
        deadline: On `time.monotonic`'s clock, or infinity.
        measures: Whether radii are wanted, and not only verdicts at one radius.
    """

    evidence: Evidence
    lineage: Lineage
    search: Search
    deadline: float
    measures: bool

    @property
    def moving(self) -> np.ndarray:
        """(d,), bool: the columns in which some row can move by a distance."""
        region = self.evidence.region
        return np.asarray(((region.down > 0) | (region.up > 0)).any(axis=0))

    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def seconds_left(self) -> float | None:
        return None if self.search.time_budget is None else max(0, self.deadline - time.monotonic())

    def freeze(self, columns: Iterable[int]) -> None:
        """Stop columns of numbers that the model reads as categories from moving by a distance."""
        region, moving = self.evidence.region, self.moving
        frozen = [column for column in sorted(columns) if moving[column]]
        if frozen and not region.threat.is_ball:
            raise ValueError(
                f"the model reads {region.columns.title(frozen[0])} as categories, so its budget "
                "is a one_of."
            )
        if frozen:
            warnings.warn(
                f"The model reads {', '.join(map(region.columns.title, frozen))} as categories, "
                "which do not move under a ball. To let them switch, use Threat.from_budgets "
                "with one_of.",
                stacklevel=2,
            )
        region.down[:, frozen] = region.up[:, frozen] = 0

    def features(self, most: Shape) -> list[Feature]:
        """The final classifier's features. Those of a moving column must have such a shape."""
        if self.lineage.obstacle:
            raise NoProofError(self.lineage.obstacle)
        moving, columns = self.moving, self.evidence.region.columns
        for feature in self.lineage.features:
            if moving[feature.column] and feature.slope and feature.shape > most:
                raise NoProofError(
                    f"its {feature.cause} does more than scale {columns.title(feature.column)}"
                )
        return self.lineage.features

    def inputs(self, rows: np.ndarray, points: np.ndarray) -> Any:
        """What the final classifier receives for points around these rows."""
        return self.evidence.fitted.transform(self.evidence.table(rows, points))

    def category_features(self, read: Callable[[Any], np.ndarray]) -> dict[int, np.ndarray]:
        """For each column that can switch, (categories, F): the features under each category."""
        region, found = self.evidence.region, {}
        for column, codes in region.choices.items():
            if len(codes):
                rows = np.zeros(len(codes), np.int64)
                points = region.values[rows]
                points[:, column] = codes
                found[column] = read(self.inputs(rows, points))
        return found

    def chunks(self, task: str, width: int, most: int = 1024) -> Iterator[np.ndarray]:
        """The correctly classified rows, a few at a time, until the time is up."""
        rows = np.flatnonzero(self.evidence.correct)
        size = max(1, min(most, CHUNK_VALUES // max(1, width)))
        with progress_bar(task, len(rows), self.search.progress) as advance:
            for start in range(0, len(rows), size):
                if not self.has_time():
                    return
                yield rows[start : start + size]
                advance(len(rows[start : start + size]))
