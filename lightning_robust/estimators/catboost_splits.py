"""CatBoost's splits on categories, as tests that follow from the model's own answers.

Such a split reads a few categorical columns, and on which side of a border a few numbers lie. The
columns that can move become tests. What the others contribute is a constant for each row.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.followed import (
    FIXED,
    MAX_FEATURE_CELLS,
    followed_features,
    option_features,
    with_categories,
)
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Feature, require_traced
from lightning_robust.threat.columns import as_table, is_frame

FALSE = -1  # in place of a child: the whole split is decided
TRUE = -2
MAX_ANSWERS = 2**25  # about splits, that the model is asked for in one call
MAX_SETTINGS = 2**20  # of the changing columns that splits read together, in all
QUERY_VALUES = 2**22  # rows × trees in each question
_LOWEST = float(np.finfo(np.float32).min)

# Columns, each with a border. A categorical column has an infinite one.
Reads = tuple[tuple[int, float], ...]


class Test(NamedTuple):
    """A feature goes left if, as a float32, it is at most the border."""

    feature: int
    border: float
    left: int
    right: int


class CategorySplit(NamedTuple):
    """Its answer is this bit of the number of the leaf that this tree reaches."""

    tree: int
    bit: int
    reads: Reads


class CatBoostInputs:
    """The model's F columns as numbers, with a code for each category that a job can reach.

    Attributes:
        features: Where each column comes from.
        can_change: (F,), bool.
        categories: For each categorical column, the code of each value.
        missing_highest: The columns in which a missing value counts as the highest.
        own: (N, F). The job's rows.
    """

    def __init__(self, job: Job, written: dict[str, Any]) -> None:
        self.model = job.fitted.final
        numeric = written.get("float_features", [])
        coded = written.get("categorical_features", [])
        columns = sorted([*numeric, *coded], key=lambda each: each["flat_feature_index"])
        if any(each["flat_feature_index"] != at for at, each in enumerate(columns)):
            raise NoProofError(
                "we cannot tell its columns apart after drop_unused_features. Pass the model as it "
                "was before, which gives the same answers."
            )
        self._names = [each.get("feature_id", "") for each in columns]
        self.missing_highest = [
            each["flat_feature_index"]
            for each in numeric
            if each["has_nans"] and each["nan_value_treatment"] == "AsTrue"
        ]
        table = as_table(job.inputs(np.arange(len(job.region)), job.region.values))
        features = followed_features(job)
        require_traced(features, table.shape[1])
        self._places = self._find_columns(table)
        places = [each["flat_feature_index"] for each in coded]
        self.features = with_categories(job, [features[at] for at in self._places], places)
        for at in places:
            feature = features[self._places[at]]
            moving = [column for column in sorted(feature.sources) if job.moving[column]]
            if moving and feature.slope:
                raise NoProofError(
                    f"we cannot follow {job.region.columns.title(moving[0])} through its "
                    f"{feature.cause} into a category. Leave that feature out of cat_features."
                )
        switches = [switch for switch in job.region.switching if len(switch.options)]
        changing = {*np.flatnonzero(job.moving), *(at for s in switches for at in s.columns)}
        self.can_change = np.array([bool(each.sources & changing) for each in self.features])
        tables = [table, *(option_features(job, switch, as_table) for switch in switches)]
        self.categories: dict[int, dict[Any, int]] = {}
        for at in places:
            values = dict.fromkeys(value for each in tables for value in self._cells(each, at))
            self.categories[at] = {value: code for code, value in enumerate(values)}
        self.own = self.read(table)

    def read(self, inputs: Any) -> np.ndarray:
        """(n, F), from what the model takes."""
        table = as_table(inputs)
        found = np.empty((len(table), len(self._places)))
        numeric = [at for at in range(found.shape[1]) if at not in self.categories]
        chosen = self._places[numeric]
        found[:, numeric] = dense(table.iloc[:, chosen] if is_frame(table) else table[:, chosen])
        for at, codes in self.categories.items():
            found[:, at] = _looked_up(codes, self._cells(table, at))
        return found

    def leaves(self, numbers: np.ndarray) -> np.ndarray:
        """(n, trees): the leaves that the model reaches for (n, F) numbers."""
        with np.errstate(over="ignore"):
            frame = pd.DataFrame(numbers.astype(np.float32))
        for at, codes in self.categories.items():
            frame[at] = np.array(list(codes), object)[numbers[:, at].astype(np.int64)]
        if all(self._names):
            frame.columns = self._names
        return self.model.calc_leaf_indexes(frame)

    def levels(self, numbers: np.ndarray, column: int, borders: np.ndarray) -> np.ndarray:
        """(n,): a column's codes, or how many of these borders it is above."""
        if column in self.categories:
            return numbers[:, column].astype(np.int64)
        with np.errstate(over="ignore"):
            values = numbers[:, column].astype(np.float32)
        missing = len(borders) if column in self.missing_highest else 0
        return np.where(np.isnan(values), missing, np.searchsorted(borders, values))

    def _find_columns(self, table: Any) -> np.ndarray:
        """CatBoost finds a frame's columns by name, if it was fitted with names."""
        given = [str(name) for name in table.columns] if is_frame(table) else []
        if all(self._names) and set(self._names) <= set(given):
            return np.array([given.index(name) for name in self._names])
        # It also does so if only columns that no tree tests are absent.
        names = enumerate(self._names)
        is_moved = any(name in given and given.index(name) != at for at, name in names)
        if is_moved or table.shape[1] < len(self._names):
            raise NoProofError(f"we need all the {len(self._names)} columns that it was fitted on.")
        return np.arange(len(self._names))

    def _cells(self, table: Any, column: int) -> list[Any]:
        at = self._places[column]
        return (table.iloc[:, at] if is_frame(table) else table[:, at]).tolist()


class _Table(NamedTuple):
    """The points at which the model is asked about the splits that read the same things.

    Attributes:
        moving: For each column that can change, the borders between its levels.
        context: (N,). Rows have the same one if the other columns are at the same levels.
        queries: (contexts, *levels). The number of each point.
    """

    moving: dict[int, np.ndarray]
    context: np.ndarray
    queries: np.ndarray


class CategorySplits:
    """Its features are the model's columns, and then the constants of each row.

    Attributes:
        tests: For each split, its tests with the first on top, or its answer if that never changes.
    """

    def __init__(self, inputs: CatBoostInputs, splits: dict[int, CategorySplit]) -> None:
        self.inputs = inputs
        self._settings: dict[Reads, int] = {}
        self._constants: dict[bytes, int] = {}
        self._answers_left = MAX_ANSWERS
        tables: dict[Reads, _Table] = {}
        for split in splits.values():
            if split.reads not in tables:
                tables[split.reads] = self._table(split.reads)
            self._spend(tables[split.reads].queries.size)
        answers = self._ask([(split, tables[split.reads].queries) for split in splits.values()])
        self.tests: dict[int, Sequence[Test] | bool] = {}
        for (index, split), answer in zip(splits.items(), answers, strict=True):
            tests: list[Test] = []
            top = self._add_tests(tests, answer, tables[split.reads])
            self.tests[index] = tests or top == TRUE
        self.features = [*inputs.features, *[Feature(FIXED, slope=0.0)] * len(self._constants)]

        constants = np.frombuffer(b"".join(self._constants), bool)
        self._by_row = constants.reshape(len(self._constants), len(inputs.own)).T
        everything = _by_column([read for reads in tables for read in reads])
        self._fixed = {at: own for at, own in everything.items() if not inputs.can_change[at]}
        self._rows = {key: row for row, key in enumerate(self._keys(inputs.own))}

    def read(self, table: Any) -> np.ndarray:
        """The features, for points around the job's rows."""
        numbers = self.inputs.read(table)
        if not self._constants:
            return numbers
        return np.hstack([numbers, self._by_row[_looked_up(self._rows, self._keys(numbers))]])

    def _keys(self, numbers: np.ndarray) -> list[bytes]:
        return [row.tobytes() for row in self._levels(numbers, self._fixed)]

    def _levels(self, numbers: np.ndarray, columns: dict[int, np.ndarray]) -> np.ndarray:
        levels = [self.inputs.levels(numbers, *column) for column in columns.items()]
        return np.column_stack([np.zeros(len(numbers), np.int64), *levels])

    def _table(self, reads: Reads) -> _Table:
        inputs = self.inputs
        fixed = {}
        moving = {}
        values = []
        for column, borders in _by_column(reads).items():
            if not inputs.can_change[column]:
                fixed[column] = borders
            elif column in inputs.categories:
                codes = np.arange(len(inputs.categories[column]), dtype=np.float64)
                moving[column] = codes[:-1]
                values.append(codes.tolist())
            else:
                # The outer levels get values that other splits share, to ask fewer questions.
                moving[column] = borders
                values.append([_LOWEST, *borders[1:].tolist(), math.inf])
        context = np.zeros(len(inputs.own), np.int64)
        for levels in self._levels(inputs.own, fixed).T:
            context = pd.factorize(context * (levels.max() + 1) + levels)[0]
        firsts = np.unique(context, return_index=True)[1]
        count = math.prod(map(len, values))
        if len(self._settings) + count > MAX_SETTINGS:
            raise NoProofError(
                f"its splits read more than {MAX_SETTINGS:,} combinations of categories. Let fewer "
                "categories switch, or fit with max_ctr_complexity=1."
            )
        self._spend(len(firsts) * count)
        settings = [
            self._settings.setdefault(tuple(zip(moving, chosen, strict=True)), len(self._settings))
            for chosen in itertools.product(*values)
        ]
        queries = firsts[:, None] + np.array(settings) * len(inputs.own)
        return _Table(moving, context, queries.reshape(len(firsts), *map(len, values)))

    def _spend(self, answers: int) -> None:
        self._answers_left -= answers
        if self._answers_left < 0:
            raise NoProofError(
                f"its splits on categories have more than {MAX_ANSWERS:,} cases for these rows. "
                "Pass fewer rows at a time, or let fewer categories switch."
            )

    def _ask(self, wanted: list[tuple[CategorySplit, np.ndarray]]) -> list[np.ndarray]:
        """Each split's answers at its queries. A query is a row with some columns set."""
        if not wanted:
            return []
        sizes = [queries.size for _, queries in wanted]
        trees, bits = np.repeat([split[:2] for split, _ in wanted], sizes, axis=0).T
        every = np.concatenate([queries.ravel() for _, queries in wanted])
        distinct, place = np.unique(every, return_inverse=True)
        order = np.argsort(place)
        ranks = place[order]
        settings = list(self._settings)
        answers = np.empty(len(every), bool)
        height = max(1, QUERY_VALUES // self.inputs.model.tree_count_)
        for start in range(0, len(distinct), height):
            setting, rows = np.divmod(distinct[start : start + height], len(self.inputs.own))
            numbers = self.inputs.own[rows]
            used, firsts = np.unique(setting, return_index=True)
            for each, alike in zip(used.tolist(), np.split(numbers, firsts[1:]), strict=True):
                for column, value in settings[each]:
                    alike[:, column] = value
            at = order[slice(*np.searchsorted(ranks, [start, start + height]))]
            answers[at] = self.inputs.leaves(numbers)[place[at] - start, trees[at]] >> bits[at] & 1
        parts = zip(np.split(answers, np.cumsum(sizes)[:-1]), wanted, strict=True)
        return [part.reshape(queries.shape) for part, (_, queries) in parts]

    def _add_tests(self, tests: list[Test], answers: np.ndarray, table: _Table) -> int:
        """Add tests for answers (contexts, *levels) of the last columns, and give the first."""
        if answers.all() or not answers.any():
            return TRUE if answers.all() else FALSE
        if answers.ndim == 1:
            tests.append(Test(self._constant(answers[table.context]), 0.0, FALSE, TRUE))
            return len(tests) - 1
        column, borders = list(table.moving.items())[1 - answers.ndim]
        first = len(tests)
        others = (0, *range(2, answers.ndim))
        changes = np.flatnonzero((answers[:, 1:] != answers[:, :-1]).any(axis=others)).tolist()
        if not changes:
            return self._add_tests(tests, answers[:, 0], table)
        # A chain of tests, each of which sends one run of levels to the left.
        tests += [Test(column, borders[level], 0, 0) for level in changes]
        below = [self._add_tests(tests, answers[:, level], table) for level in (*changes, -1)]
        following = [*range(first + 1, first + len(changes)), below[-1]]
        for turn, right in enumerate(following):
            tests[first + turn] = tests[first + turn]._replace(left=below[turn], right=right)
        return first

    def _constant(self, by_row: np.ndarray) -> int:
        """The place of the feature with these values."""
        place = self._constants.setdefault(by_row.tobytes(), len(self._constants))
        if len(self._constants) * len(by_row) > MAX_FEATURE_CELLS:
            raise NoProofError(
                f"its splits on categories allow for fewer than {len(by_row):,} rows in a call. "
                "Pass fewer at a time."
            )
        return len(self.inputs.features) + place


def _by_column(reads: Sequence[tuple[int, float]]) -> dict[int, np.ndarray]:
    """Each column's borders, in rising order."""
    groups = itertools.groupby(sorted(set(reads)), key=lambda read: read[0])
    return {column: np.array([border for _, border in own]) for column, own in groups}


def _looked_up(known: dict[Any, int], values: list[Any]) -> np.ndarray:
    try:
        return np.array([known[value] for value in values], np.int64)
    except KeyError:
        raise NoProofError(
            "its steps make categories that depend on several columns, or on the batch. Give each "
            "categorical column its own ColumnTransformer branch."
        ) from None
