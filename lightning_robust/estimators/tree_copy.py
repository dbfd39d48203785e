"""A tree ensemble behind a pipeline, pulled back to the raw columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse

from lightning_robust.core.errors import NoProofError
from lightning_robust.core.jit import interruptible
from lightning_robust.estimators.cells import Cells
from lightning_robust.estimators.conversion import Conversion
from lightning_robust.estimators.copies import EstimatorCopy, Scores, clear_winners
from lightning_robust.estimators.fitted import Fitted, dense, per_class
from lightning_robust.estimators.followed import followed_features, with_categories
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Feature, require_traced
from lightning_robust.trees.ensemble import Ensemble
from lightning_robust.trees.walks import totals

PROBES = 512  # thresholds of each column on which the copy is checked
REPEATS = 8  # of each within that number, since the leaves on its two sides may score alike


@dataclass(frozen=True, kw_only=True)
class TracedTrees:
    """A `Conversion` for one call's rows. Its functions take what `fitted`'s steps give.

    Attributes:
        features: Where each of the numbers that `read` gives comes from.
        rounds_integers: Whether these rows reach the library as integers, and it rounds them.
    """

    fitted: Fitted
    ensemble: Ensemble
    features: list[Feature]
    read: Callable[[Any], np.ndarray]
    scores: Callable[[Any], np.ndarray] = dense
    divisor: int = 1
    rounds_integers: bool = False

    def real(self, table: Any) -> np.ndarray:
        """(n, C): the library's own scores for rows in the user's container."""
        scores = np.asarray(self.fitted.through_steps(self.scores, table), np.float64)
        return (
            scores.reshape(len(scores), -1) if len(self.ensemble.base) == 1 else per_class(scores)
        )

    def require_readable(self, cells: Cells) -> None:
        """Beyond float32's whole numbers, the same values would be read in two ways."""
        largest = np.fmax.reduce(np.abs([*cells.lowest, *cells.highest]))
        if self.rounds_integers and largest > 2**24:
            raise NoProofError(
                "LightGBM rounds an array of integers to float32, which changes values above "
                "16,777,216. Pass x.astype('float32'), which it reads in the same way."
            )


def trace(job: Job, conversion: Conversion) -> TracedTrees:
    features = conversion.features or _features(job, conversion)
    ensemble = conversion.ensemble
    read = conversion.read
    inputs = job.fitted.transform(job.real.given(np.zeros(1, np.int64)))
    require_traced(features, read(inputs).shape[1])
    if conversion.sparse_is_missing and issparse(inputs):
        _refuse_stored_zeros(job)
        ensemble = ensemble.with_missing(0.0, 0.0, np.arange(len(features)))
        read = _zero_only_if_absent
    are_integers = getattr(inputs, "dtype", np.dtype(float)).kind in "iu"
    return TracedTrees(
        fitted=job.fitted,
        ensemble=ensemble,
        features=features,
        read=read,
        scores=conversion.scores,
        divisor=conversion.divisor,
        rounds_integers=conversion.rounds_integers and are_integers,
    )


class TreeCopy(EstimatorCopy):
    """Its search allows for the library's rounding, and leaves close calls to the real model."""

    def __init__(self, job: Job, trees: TracedTrees) -> None:
        super().__init__(job)
        self._trees = trees
        self.cells = Cells(job, trees.ensemble, trees.features, trees.read)
        trees.require_readable(self.cells)
        grid = self.cells.grid
        self.unit = grid.unit / trees.divisor
        rounding = 2 * trees.ensemble.rounding_error() + (len(grid.roots) + 1) * grid.unit
        self._allowed = rounding / trees.divisor
        self._numbers = np.empty((len(job.region), len(trees.features)))
        self._known = np.zeros(len(job.region), bool)

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        """(n, F): what the trees test, for the rows themselves."""
        new = np.unique(rows[~self._known[rows]])
        if len(new):
            inputs = self.job.inputs(new, self.job.region.values[new])
            self._numbers[new] = self._trees.read(inputs)
            self._known[new] = True
        return self._numbers[rows]

    def real_scores(self, table: Any) -> np.ndarray:
        return self._trees.real(table)

    def own_scores(self, rows: np.ndarray, points: np.ndarray) -> Scores:
        sums, doubt = self.totals(rows, points)
        # Without any doubt, a tie goes to the lower class in the model too.
        winners = np.where(doubt == 0, sums.argmax(axis=1), clear_winners(sums, doubt))
        return Scores(sums * self.unit, self._allowed, winners)

    def totals(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sums of the leaves (n, C) in the grid's unit, and the doubt about them (n,)."""
        with interruptible():
            return totals(self.cells.grid, self.numbers(rows), self.cells.of(points))

    def beside_thresholds(self, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some of these rows, with their values moved to either side of the thresholds."""
        cells = self.cells
        region = self.job.region
        generator = np.random.default_rng(0)
        starts = cells.grid.first_cell[cells.categories : -1]
        counts = np.diff(cells.grid.first_cell)[cells.categories :] - 1
        height = int(np.clip(REPEATS * counts.max(initial=0), 16, PROBES))
        rows = np.tile(generator.choice(among, height), 2)
        cuts = starts + (np.arange(height)[:, None] * np.maximum(1, counts // height)) % counts
        cuts = generator.permuted(cuts, axis=0)
        points = region.values[rows]
        columns = cells.columns[cells.categories :]
        sides = np.concatenate([cells.greatest[cuts], cells.least[cuts + 1]])
        points[:, columns] = np.where(np.isnan(points[:, columns]), np.nan, sides)
        for switch in region.switching:
            if len(switch.options):
                chosen = generator.integers(len(switch.options), size=len(points))
                switch.put(points, chosen, switch.index(points) >= 0)
        return rows, points


def _features(job: Job, conversion: Conversion) -> list[Feature]:
    """The features that the trees test. Columns that they read as categories stop moving."""
    features = followed_features(job)
    if conversion.order is not None and len(conversion.order) == len(features):
        features = [features[at] for at in conversion.order]
    nodes = conversion.ensemble.nodes
    coded = {*nodes.feature[list(nodes.categories)].tolist(), *conversion.categorical}
    return with_categories(job, features, [at for at in coded if at < len(features)])


def _zero_only_if_absent(inputs: Any) -> np.ndarray:
    """A stored zero becomes the nearest other float64, which float32 trees still read as 0."""
    stored = inputs.tocsr().astype(np.float64)
    tiny = np.copysign(np.finfo(np.float64).smallest_subnormal, stored.data)
    stored.data = np.where(stored.data == 0, tiny, stored.data)
    return dense(stored)


def _refuse_stored_zeros(job: Job) -> None:
    """A column has one cell for 0, which cannot mean "absent" in one row and 0 in another."""
    if not issparse(job.region.source):
        return
    stored = job.region.source.tocoo()
    for column in np.unique(stored.col[stored.data == 0]).tolist():
        if job.moving[column] or column in job.region.choices:
            raise NoProofError(
                f"{job.region.columns.title(column)} stores zeros, which the model tells apart "
                "from absent entries, and we cannot yet. If they mean the same, call "
                "x.eliminate_zeros(). If absent means missing, pass an array with NaN there."
            )
