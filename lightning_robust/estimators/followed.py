"""What a proof needs of a pipeline: each feature follows one column, or one switch, at most."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from lightning_robust.core.errors import NoProofError
from lightning_robust.estimators.fitted import dense
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Feature, Shape, Tap
from lightning_robust.threat.columns import as_table, take_rows
from lightning_robust.threat.switches import Switch

MAX_FEATURE_CELLS = 2**27  # rows × features, once a step such as a vectorizer has widened them
MAX_COMBINATIONS = 2**18  # of categories, on which a step that reads several columns is tried
TABLE_VALUES = 2**22  # in each table that the pipeline is asked about
SAMPLE_ROWS = 16  # on which an unknown step shows that it treats each row alone

# The column of a feature that reads switching columns, and yet is changed by none of them.
FIXED = -1

Read = Callable[[Any], np.ndarray]


def followed_features(job: Job) -> list[Feature]:
    """The final model's features. `separated` must see them before a proof rests on them."""
    lineage = job.lineage
    if lineage.obstacle:
        raise NoProofError(f"{lineage.obstacle}.")
    features = lineage.features
    if lineage.every_feature is not None:
        inputs = job.fitted.transform(job.real.given(np.zeros(1, np.int64)))
        features = [lineage.every_feature] * math.prod(np.shape(inputs)[1:])
    widened = len(features) > job.region.columns.count
    if widened and len(features) * len(job.region) > MAX_FEATURE_CELLS:
        raise NoProofError(
            f"its steps make {len(features):,} features of each row, which allows for "
            f"{MAX_FEATURE_CELLS // len(features):,} rows in a call. Pass fewer at a time."
        )
    return features


def with_categories(job: Job, features: Sequence[Feature], coded: Collection[int]) -> list[Feature]:
    """The features, once the model reads these as categories. Columns of categories stop moving.

    A number stays a number if a step makes a category of it, by rounding it or marking its gaps.
    """
    codes = [features[at] for at in coded]
    job.freeze({code.column for code in codes if code.shape <= Shape.AFFINE and code.slope})
    found = list(features)
    for at, code in zip(coded, codes, strict=True):
        if code.shape == Shape.RISING:  # Categories have no order to rise in.
            found[at] = replace(code, shape=Shape.ANY, cause=f"{code.cause} into a category")
    return found


def separated(job: Job, features: Sequence[Feature], read: Read) -> list[Feature]:
    """The features, each under the one column that can change it, if there is one.

    Args:
        read: From the final model's input to these features, as float64.
    """
    switches = [switch for switch in job.region.switching if len(switch.options)]
    mixed: dict[frozenset[int], list[int]] = {}
    for at, feature in enumerate(features):
        if feature.others:
            mixed.setdefault(feature.sources, []).append(at)
    for sources, places in mixed.items():
        moving = sorted(column for column in sources if job.moving[column])
        if moving:
            raise _mixing_error(job, features[places[0]], moving[0])
    for tap in dict.fromkeys(tap for feature in features for tap in feature.unknown):
        _require_row_by_row(job, tap)

    found = list(features)
    for sources, places in mixed.items():
        inside = [switch for switch in switches if sources.intersection(switch.columns.tolist())]
        if not inside:
            continue
        if sources <= set(inside[0].columns.tolist()):
            continue  # They come from the dummies of one group.
        owners = _owners(job, features[places[0]], inside, read, places)
        for at, owner in zip(places, owners, strict=True):
            column = FIXED if owner < 0 else int(inside[owner].columns[0])
            found[at] = replace(features[at], column=column, others=sources - {column}, slope=0.0)
    return found


def option_features(job: Job, switch: Switch, read: Read) -> np.ndarray:
    """(options, F): the features of the first row under each option of a switch."""
    rows = np.zeros(len(switch.options), np.int64)
    points = job.region.values[rows]
    points[:, switch.columns] = switch.options
    return read(job.inputs(rows, points))


def features_at(
    job: Job, rows: np.ndarray, points: np.ndarray, read: Read, places: Sequence[int] | np.ndarray
) -> np.ndarray:
    """(n, places): some features at rounded points, in tables of a bounded size."""
    found = np.empty((len(rows), len(places)))
    start = 0
    height = 1024
    while start < len(rows):
        part = slice(start, start + height)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            numbers = read(job.inputs(rows[part], points[part]))
        found[part] = numbers[:, places]
        start += height
        height = max(1, TABLE_VALUES // max(numbers.shape[1], points.shape[1]))
    return found


def _owners(
    job: Job, feature: Feature, switches: list[Switch], read: Read, places: list[int]
) -> np.ndarray:
    """For each of these features, the one switch that it is a lookup of, or -1 if none moves it.

    Every combination of categories is tried beside every row's other values, so this is a proof.
    """
    region = job.region
    sources = sorted(feature.sources)
    # Rows that can switch reach the same combinations, whichever options they hold now.
    contexts = region.values.copy()
    for switch in switches:
        free = region.switches(switch.columns[0], 1.0)
        switch.put(contexts, np.zeros(len(region), np.int64), free)
    firsts = np.flatnonzero(~pd.DataFrame(contexts[:, sources]).duplicated().to_numpy())
    # One more choice stands for keeping a value that cannot switch.
    keeps = [not region.switches(switch.columns[0], 1.0).all() for switch in switches]
    sizes = [len(switch.options) + keep for switch, keep in zip(switches, keeps, strict=True)]
    count = len(firsts) * math.prod(sizes)
    if count > MAX_COMBINATIONS or count * max(len(places), len(contexts[0])) > 8 * TABLE_VALUES:
        raise _mixing_error(job, feature, int(switches[0].columns[0]))

    context, *chosen = np.indices((len(firsts), *sizes)).reshape(len(sizes) + 1, count)
    rows = firsts[context]
    points = contexts[rows]
    for switch, option in zip(switches, chosen, strict=True):
        switch.put(points, option % len(switch.options), option < len(switch.options))
    values = features_at(job, rows, points, read, places).reshape(len(firsts), *sizes, -1)

    owners = np.full(len(places), -1)
    for place, switch in enumerate(switches):
        # The axes are this switch's choices, the contexts, all other choices, and the features.
        table = np.moveaxis(values, place + 1, 0).reshape(
            sizes[place], len(firsts), -1, len(places)
        )
        varies = ~_same(table, table[:1]).all(axis=(0, 1, 2))
        options = table[: len(switch.options)]
        is_lookup = _same(options, options[:, :1, :1]).all(axis=(0, 1, 2))
        is_lookup &= _same(table, table[:, :, :1]).all(axis=(0, 1, 2))
        if (varies & ~is_lookup).any():
            raise _mixing_error(job, feature, int(switch.columns[0]))
        owners[varies] = place
    return owners


def _same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first == second) | (np.isnan(first) & np.isnan(second))


def _mixing_error(job: Job, feature: Feature, column: int) -> NoProofError:
    advice = "If the step treats each column alone, give this one its own ColumnTransformer branch"
    if feature.cause.startswith("FunctionTransformer"):
        advice += ", or pass it a function that we know to rise, such as np.log1p itself"
    if feature.cause in ("KNNImputer", "IterativeImputer"):
        advice = "Rows without gaps can be proved"
    return NoProofError(
        f"we cannot follow {job.region.columns.title(column)} through its {feature.cause}, which "
        f"may mix it with other columns. {advice}. A threat in which that step's columns do not "
        "move can be proved too."
    )


def _require_row_by_row(job: Job, tap: Tap) -> None:
    """Refuse a step that looks at the batch, such as one that subtracts its mean, or is random."""
    rows = np.linspace(0, len(job.region) - 1, SAMPLE_ROWS).astype(np.int64)
    points = job.region.values[rows]
    points[1:] = job.random_points(rows[1:])
    table = job.real.table(rows, points)
    try:
        together = _cells(tap(table), SAMPLE_ROWS)
        ends = [0, SAMPLE_ROWS - 1]
        alone = [_cells(tap(take_rows(table, [at])), 1)[0] for at in ends]
    except Exception as error:  # The step is the user's code.
        raise NoProofError(
            f"its {tap.title} fails on single rows, or on rows that the threat allows ({error}). "
            "If it is only defined on some values, give the budgets a min or a max."
        ) from error
    for at, single in zip(ends, alone, strict=True):
        if single.shape != together[at].shape or not _agree(single, together[at], together):
            raise NoProofError(
                f"its {tap.title} gives a row other features alone than in a batch, so the model "
                "has no one answer for a row. Let the step learn what it needs in fit."
            )


def _cells(output: Any, count: int) -> np.ndarray:
    is_table = len(getattr(output, "shape", ())) == 2
    cells = dense(output) if issparse(output) else as_table(output) if is_table else output
    return np.asarray(cells).reshape(count, -1)


def _agree(first: np.ndarray, second: np.ndarray, batch: np.ndarray) -> bool:
    """A matrix product rounds differently for each shape of batch."""
    if first.dtype.kind != "f" or second.dtype.kind != "f":
        return pd.Series(first, dtype=object).equals(pd.Series(second, dtype=object))
    scale = np.abs(np.nan_to_num(batch, posinf=0, neginf=0)).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=1e-5 * scale, equal_nan=True)
