"""Exact verdicts and radii of a tree ensemble behind a pipeline."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from lightning_robust.core.errors import ContradictionError, NoProofError
from lightning_robust.core.jit import interruptible
from lightning_robust.estimators.cells import Cells
from lightning_robust.estimators.conversion import Conversion
from lightning_robust.estimators.fitted import per_class
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Feature, Shape
from lightning_robust.threat import NORM_ORDERS
from lightning_robust.trees.schedule import search_rows
from lightning_robust.trees.search import RowSearch
from lightning_robust.trees.walks import totals

WORK = 3e8  # for each row without a time budget: about a second
BALL_WORK = 5e7  # the same under L1 and L2, where most of the hard rows stay open anyway
PROBES = 512  # thresholds of each column on which a conversion is checked


def search_trees(convert: Callable[[Any], Conversion], job: Job) -> None:
    evidence = job.evidence
    conversion, region = convert(evidence.fitted.final), evidence.region
    features = _features(job, conversion)
    # A scaler's rounding decides the side of a threshold, so it must get the rows' own precision.
    evidence.wide = not evidence.fitted.steps
    inputs = job.inputs(np.arange(len(region)), region.values)
    numbers = np.array(conversion.read(inputs), order="C")
    if numbers.shape[1] != len(features):
        raise NoProofError("its features could not be traced to the table's columns")
    if conversion.sparse_is_missing and issparse(inputs):
        ensemble = conversion.ensemble.with_missing(0.0, 0.0, np.arange(len(features)))
        conversion = replace(conversion, ensemble=ensemble)
    cells = Cells(job, conversion.ensemble, features, conversion.read)
    own, low, high = cells.ranges()
    with interruptible():
        _check(job, conversion, cells, numbers)
        scores, _ = totals(cells.grid, numbers, own)

    stop, lock = np.zeros(1, bool), threading.Lock()

    def points_of(rows: np.ndarray, found: np.ndarray) -> np.ndarray:
        points = cells.values(rows, found)
        return points if evidence.wide else evidence.rounded(rows, points, outward=True)

    def errs_at(row: int, point: np.ndarray) -> bool:
        with lock:
            return bool(evidence.offer(rows := np.array([row]), points_of(rows, point[None]))[0])

    searches = {
        row: RowSearch(
            grid=cells.grid,
            features=numbers[row],
            own=own[row],
            low=low[row],
            high=high[row],
            radius=evidence.radius,
            order=NORM_ORDERS[region.threat.norm],
            label=(label := int(evidence.classes[row])),
            rivals=[rival for rival in np.argsort(-scores[row]).tolist() if rival != label],
            costs=partial(cells.costs, row, own[row], low[row], high[row]),
            errs_at=partial(errs_at, row),
            stop=stop,
        )
        for row in np.flatnonzero(evidence.correct).tolist()
    }
    calls = [search.measure if job.measures else search.decide for search in searches.values()]
    work = WORK if region.threat.norm == "linf" else BALL_WORK
    search_rows(calls, work, job.deadline, stop, job.search.progress)

    evidence.lower[list(searches)] = [search.lower for search in searches.values()]
    evidence.solved[list(searches)] = [s.lower >= s.upper * (1 - 1e-8) for s in searches.values()]
    if found := {row: s.point for row, s in searches.items() if s.upper < math.inf}:
        rows = np.array(list(found))
        if not (wrong := evidence.offer(rows, points_of(rows, np.array([*found.values()])))).all():
            raise ContradictionError(
                f"our copy of the {evidence.fitted.title} errs near example {rows[~wrong][0]}, "
                "but the model itself does not"
            )


def _features(job: Job, conversion: Conversion) -> list[Feature]:
    """The features that the trees test. Columns that they read as categories stop moving."""
    features = job.lineage.features
    if conversion.order is not None and len(conversion.order) == len(features):
        features = [features[at] for at in conversion.order]
    nodes = conversion.ensemble.nodes
    coded = {*nodes.feature[list(nodes.categories)].tolist(), *conversion.categorical}
    job.freeze({feature.column for at, feature in enumerate(features) if at in coded})
    job.features(Shape.RISING)
    return features


def _check(job: Job, conversion: Conversion, cells: Cells, numbers: np.ndarray) -> None:
    """Compare our trees with the model's on the rows, and on both sides of the thresholds."""
    evidence, grid, generator = job.evidence, cells.grid, np.random.default_rng(0)
    region, starts = evidence.region, grid.first_cell[cells.categories : -1]
    counts = np.diff(grid.first_cell)[cells.categories :] - 1
    height = int(np.clip(counts.max(initial=0), 16, PROBES))
    rows = np.tile(generator.integers(len(region), size=height), 2)
    cuts = starts + (np.arange(height)[:, None] * np.maximum(1, counts // height)) % counts
    cuts = generator.permuted(cuts, axis=0)
    points, columns = region.values[rows], cells.columns[cells.categories :]
    sides = np.concatenate([cells.greatest[cuts], cells.least[cuts + 1]])
    points[:, columns] = np.where(np.isnan(points[:, columns]), np.nan, sides)
    # Values beyond every row's region were not cut into cells.
    low, high = region.box()
    points = points.clip(np.fmin.reduce(low, axis=0), np.fmax.reduce(high, axis=0))
    for column, codes in region.choices.items():
        free = np.isin(points[:, column], codes)
        points[free, column] = generator.choice(codes, free.sum())
    rows = np.append(rows, np.arange(len(region)))
    points = np.concatenate([points, region.values])

    ours, doubt = (part * grid.unit for part in totals(grid, numbers[rows], cells.of(points)))
    theirs = per_class(conversion.scores(job.inputs(rows, points)))
    slack = 2 * conversion.ensemble.rounding_error() + (len(grid.roots) + 1) * grid.unit
    agrees = theirs.shape == ours.shape and (np.abs(ours - theirs) <= slack).all()
    second, first = np.sort(ours, axis=1)[:, -2:].T if ours.shape[1] > 1 else (ours.T[0],) * 2
    labels = np.asarray(evidence.fitted.classes)[ours.argmax(axis=1)]
    same = labels == evidence.fitted.predict(evidence.table(rows, points))
    if not agrees or not same[(first - second > doubt) | (doubt == 0)].all():
        raise NoProofError("our copy of its trees does not predict as it does")
