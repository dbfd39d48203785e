"""A moving column's values, cut where the pipeline's real steps change their answer."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from scipy.sparse import issparse
from sklearn.preprocessing import FunctionTransformer, QuantileTransformer

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.followed import MAX_FEATURE_CELLS, TABLE_VALUES, Read, features_at
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Bins, Feature, Shape, Tap
from lightning_robust.threat.columns import as_table, is_frame

PROBE_VALUES = 2**17  # in each table that looks for raw thresholds
MAX_LOOKUP = 2**17  # whole numbers, on each of which a step that we cannot read is tried
SHORT_LOOKUP = 2**12  # whole numbers that are tried one by one, whatever the steps are
SLICES = 1024  # into which a column is cut if several of its features rise at once
_SIGN = np.int64(-(2**63))


@dataclass(frozen=True)
class Pieces:
    """Adjoining stretches of one column, in each of which some features are constant or rise.

    Attributes:
        features: (f,). Their places among the model's features.
        least, greatest: (P,). The ends of each piece, as raw values.
        first, last: (P, f). The features at those ends.
        is_flat: Whether every feature is constant within each piece.
    """

    features: np.ndarray
    least: np.ndarray
    greatest: np.ndarray
    first: np.ndarray
    last: np.ndarray
    is_flat: bool

    def index(self, values: np.ndarray) -> np.ndarray:
        """The piece of each value, or the nearest one."""
        return np.minimum(np.searchsorted(self.greatest, values), len(self.greatest) - 1)


class Prober:
    """Asks the real steps, in the columns' real types, about the values that the rows can reach.

    Inverting a step would miss its thresholds by a rounding, which is where rows often lie.

    Attributes:
        lowest, highest: (d,). No row's region passes these.
    """

    def __init__(self, job: Job, features: Sequence[Feature], read: Read) -> None:
        self._job = job
        self._features = features
        self._read = read
        bent = [f for f in features if f.shape > Shape.AFFINE and not f.others]
        bent = [feature for feature in bent if job.moving[feature.column]]
        self.lowest, self.highest = _span(job, exact=bool(bent))
        curves: dict[Tap, dict[int, int]] = {}
        for feature in bent:
            for tap, at in feature.curves:
                curves.setdefault(tap, {})[at] = feature.column
        for tap, columns in curves.items():
            self._require_defined(tap, columns)

    def thresholds(
        self, features: np.ndarray, columns: np.ndarray, limits: np.ndarray
    ) -> np.ndarray:
        """The greatest value of each column at which a rising feature is at most its limit.

        It is infinite where that holds for all values from `lowest` to `highest`, or for none.
        """
        return self._bisect(self._model_inputs, features, columns, limits)

    def are_within(
        self, features: np.ndarray, columns: np.ndarray, limits: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """(m, n), bool: where n features are at most their limits, at m values of their columns."""
        return self._ask(self._model_inputs, features, columns, values) <= limits

    def pieces(self, column: int, places: np.ndarray) -> Pieces:
        """The pieces of a moving column for some of its features."""
        features = [self._features[at] for at in places]
        count = self.highest[column] - self.lowest[column] + 1
        is_whole = self._job.region.integer[column]
        unread = [feature for feature in features if feature.shape == Shape.ANY and feature.slope]
        if is_whole and count <= (MAX_LOOKUP if unread else SHORT_LOOKUP):
            return self._lookup(column, places)
        if unread:
            raise self._unread_error(column, unread[0])

        all_bins = dict.fromkeys(bins for feature in features for bins in feature.bins)
        cuts = [self._edges(column, bins) for bins in all_bins]
        rises = np.array([f.shape <= Shape.RISING and f.slope != 0 for f in features])
        if rises.sum() > 1:
            evenly = np.linspace(self.lowest[column], self.highest[column], SLICES + 1)
            cuts.append(self._job.precision.down(evenly, np.full(len(evenly), column)))
        inner = np.unique(np.concatenate([[], *cuts]))
        inner = inner[(self.lowest[column] <= inner) & (inner < self.highest[column])]
        greatest = np.append(inner, self.highest[column])
        following = self._job.precision.above(inner, np.full(len(inner), column))
        least = np.append(self.lowest[column], following)
        first, last = np.split(self._table(column, places, np.append(least, greatest)), 2)
        if not np.allclose(first[:, ~rises], last[:, ~rises], rtol=1e-12, atol=0):
            raise NoProofError(
                f"the features of {self._title(column)} change within one of its bins, so we have "
                f"misread its {features[0].cause}. Please report it, with the model."
            )
        return Pieces(places, least, greatest, first, last, is_flat=not rises.any())

    def _lookup(self, column: int, places: np.ndarray) -> Pieces:
        values = np.arange(self.lowest[column], self.highest[column] + 1)
        values = np.unique(self._job.precision.down(values, np.full(len(values), column)))
        table = self._table(column, places, values)
        changes = np.flatnonzero((table[1:] != table[:-1]).any(axis=1))
        starts = np.append(0, changes + 1)
        ends = np.append(changes, len(values) - 1)
        return Pieces(places, values[starts], values[ends], table[starts], table[ends], True)

    def _edges(self, column: int, bins: Bins) -> np.ndarray:
        """The last value of each bin."""
        numbers = np.arange(bins.count - 1)
        if not len(numbers):
            return np.zeros(0)

        def outputs(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
            return dense(bins.tap(self._job.real.table(rows, points)))

        places = np.full(len(numbers), bins.at)
        return self._bisect(outputs, places, np.full(len(numbers), column), numbers)

    def _table(self, column: int, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        """(values, places): features at values of one column. They must be finite."""
        cause = max((self._features[at] for at in places), key=lambda each: each.shape).cause
        if len(values) * len(places) > MAX_FEATURE_CELLS:
            raise NoProofError(
                f"its {cause} makes {len(places):,} features of each of {len(values):,} values of "
                f"{self._title(column)}, too many to try them all. Pass rows of a narrower range."
            )
        table = np.empty((len(values), len(places)))
        height = max(1, TABLE_VALUES // self._job.region.columns.count)
        try:
            for start in range(0, len(values), height):
                part = slice(start, start + height)
                rows = np.zeros(len(values[part]), np.int64)
                points = self._job.region.values[rows]
                points[:, column] = values[part]
                table[part] = features_at(self._job, rows, points, self._read, places)
        except (ValueError, LookupError) as error:
            self._require_answer(column, values[[0, -1]], cause)
            raise NoProofError(
                f"its {cause} fails on a value of {self._title(column)} between {values.min():g} "
                f"and {values.max():g} ({error})."
            ) from error
        undefined = ~np.isfinite(table).all(axis=1)
        if undefined.any():
            self._refuse_undefined(column, values[undefined][0], cause)
        return table

    def _model_inputs(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        return self._read(self._job.inputs(rows, points))

    def _ask(
        self,
        outputs: Callable[[np.ndarray, np.ndarray], np.ndarray],
        places: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
    ) -> np.ndarray:
        """(m, n): n outputs, each at m values of its own column, from one table."""
        order = np.argsort(columns, kind="stable")
        turn = np.empty_like(order)
        turn[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        height = turn.max() + 1
        rows = np.zeros(height * len(values), np.int64)
        points = self._job.region.values[rows]
        at = turn + height * np.arange(len(values))[:, None]
        points[at, columns] = values
        return outputs(rows, points)[at, places]

    def _bisect(
        self,
        outputs: Callable[[np.ndarray, np.ndarray], np.ndarray],
        places: np.ndarray,
        columns: np.ndarray,
        limits: np.ndarray,
    ) -> np.ndarray:
        precision = self._job.precision
        left = self.lowest[columns]
        right = self.highest[columns]
        ever, always = self._ask(outputs, places, columns, np.stack([left, right])) <= limits
        right = np.where(ever & ~always, right, left)
        size = np.bincount(columns).max() * self._job.region.columns.count
        ways = int(np.clip(PROBE_VALUES // size, 2, 64))
        each = np.arange(len(left))
        while (precision.above(left, columns) < right).any():
            tried = precision.up(_evenly(left, right, ways), columns)
            # Rounding up may have led every try to the right end. The one before it then decides.
            before = np.maximum(left, precision.down(np.nextafter(right, -np.inf), columns))
            tried[:-1] = np.minimum(tried[:-1], before)
            within = self._ask(outputs, places, columns, tried[1:-1]) <= limits
            count = np.logical_and.accumulate(within, axis=0).sum(axis=0)
            left = tried[count, each]
            right = tried[count + 1, each]
        return np.where(always, np.inf, np.where(ever, left, -np.inf))

    def _require_defined(self, tap: Tap, columns: dict[int, int]) -> None:
        """A known function rises between two values at which it is finite.

        It is asked itself, since a later imputer would hide where it is not.
        """
        job = self._job
        for at, column in columns.items():
            dtype = job.region.columns.dtypes[column]
            is_short = dtype is not None and dtype.kind in "iu" and dtype.itemsize <= 2
            takes_fractions = not job.region.integer[column]
            if is_short and takes_fractions and isinstance(tap.step, FunctionTransformer):
                raise NoProofError(
                    f"its {tap.title} rounds the {dtype} of {self._title(column)} more coarsely "
                    "than the fractions that the threat gives it. Keep it whole with a budget, or "
                    "pass it as floats."
                )
            for value in (self.lowest[column], self.highest[column]):
                try:
                    output = tap(self._row_with(column, value))
                except ValueError:
                    self._refuse_undefined(column, value, tap.title)
                if issparse(output) and isinstance(tap.step, QuantileTransformer):
                    raise NoProofError(
                        f"its {tap.title} leaves the zeros of sparse rows alone, so it need not "
                        f"rise with {self._title(column)}. Fit it on dense rows."
                    )
                cells = as_table(output if len(output.shape) == 2 else np.reshape(output, (1, 1)))
                if not np.isfinite(float(cells.iat[0, at] if is_frame(cells) else cells[0, at])):
                    self._refuse_undefined(column, value, tap.title)

    def _row_with(self, column: int, value: float) -> Any:
        rows = np.zeros(1, np.int64)
        points = self._job.region.values[rows]
        points[0, column] = value
        return self._job.real.table(rows, points)

    def _refuse_undefined(self, column: int, value: float, step: str) -> NoReturn:
        self._require_answer(column, np.array([value]), step)
        raise NoProofError(self._undefined(column, value, step))

    def _require_answer(self, column: int, values: np.ndarray, step: str) -> None:
        """Not even an attack can go on where the model itself fails."""
        for value in values:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._job.fitted.predict(self._row_with(column, value))
            except (ValueError, LookupError) as error:
                raise ValueError(self._undefined(column, value, step)) from error

    def _undefined(self, column: int, value: float, step: str) -> str:
        return (
            f"the threat lets {self._title(column)} reach {value:g}, where the model's {step} "
            "gives no finite number. Give that column's budget a min or a max, or the threat "
            "bounds=."
        )

    def _unread_error(self, column: int, feature: Feature) -> NoProofError:
        if self._job.region.integer[column]:
            advice = f"Its whole numbers span over {MAX_LOOKUP:,} values, too many to try them all."
        else:
            advice = (
                "We follow scalers, bins, quantile and power transforms, and NumPy's rising "
                "functions such as np.log1p itself. Any step works on a column whose budget says "
                "integer or one_of."
            )
        return NoProofError(
            f"we cannot follow {self._title(column)} through its {feature.cause}. {advice} A "
            "threat in which that column does not move can be proved too."
        )

    def _title(self, column: int) -> str:
        return self._job.region.columns.title(column)


def _span(job: Job, exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """(d,) twice: values of each column between which all regions lie.

    Args:
        exact: Whether some region must reach them, as a step may be undefined just beyond.
    """
    region = job.region
    if exact:
        low, high = region.box()
    else:
        radius = region.threat.radius * (1 + 1e-12)
        low = np.maximum(region.values - radius * region.down, region.floor)
        high = np.minimum(region.values + radius * region.up, region.ceiling)
    return job.precision.up(np.fmin.reduce(low)), job.precision.down(np.fmax.reduce(high))


def _evenly(low: np.ndarray, high: np.ndarray, ways: int) -> np.ndarray:
    """(ways + 1, n): from `low` to `high`, with equally many float64 between two neighbours."""
    first = _ranks(low)
    last = _ranks(high)
    # Unsigned, since two ranks can be more than 2**63 apart.
    gap = (last - first).view(np.uint64)
    steps = np.arange(ways + 1, dtype=np.uint64)[:, None] * (gap // np.uint64(ways)).clip(1)
    ranks = first + np.minimum(steps, gap).view(np.int64)
    ranks[-1] = last
    return np.where(ranks < 0, _SIGN - ranks, ranks).view(np.float64)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the float64 values, with no gaps."""
    bits = np.ascontiguousarray(values).view(np.int64)
    return np.where(bits < 0, _SIGN - bits, bits)
