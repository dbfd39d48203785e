"""The user's own estimator, asked about points in the user's own container and types."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from scipy.sparse import issparse

from lightning_robust.estimators.fitted import Fitted
from lightning_robust.search.evidence import Evidence
from lightning_robust.threat.columns import is_frame, is_other_frame
from lightning_robust.threat.specification import (
    AboutClasses,
    KeepsLabel,
    NeverClass,
    Specification,
)
from lightning_robust.threat.table import TableRegion


class RealEstimator:
    """The `RealModel` of an estimator. Points are coded as in `TableRegion`.

    Args:
        x: The inputs as they came in, before they were flattened.
        y: The labels, or what is asked in their place, for these rows.

    Attributes:
        answers: (N,). The model's labels or outputs for the rows themselves.
        specification: What they must meet. A label that the model does not know has the class -1.
    """

    def __init__(
        self, fitted: Fitted, region: TableRegion, x: Any, y: np.ndarray | Specification
    ) -> None:
        self.fitted = fitted
        self.region = region
        self._is_tensor = torch.is_tensor(x)
        self._as_tensor = fitted.takes_tensor(x)
        self._shape = tuple(getattr(x, "shape", region.values.shape)[1:])
        self.answers = self._predict_rows() if len(region) else np.zeros(0)
        self.specification = _specification(y, self.answers, fitted)

    @property
    def title(self) -> str:
        return self.fitted.title

    def violates(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        return ~self.specification[rows].holds(self.fitted.predict(self.table(rows, points)))

    def distances(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        return self.region[rows].distances(points)

    def given(self, rows: np.ndarray) -> Any:
        """These rows as the user passed them, without the way through our codes."""
        return self._shaped(self.region[rows].source)

    def table(self, rows: np.ndarray, points: np.ndarray) -> Any:
        """Points around these rows, as the user would pass them."""
        return self._shaped(self.region[rows].rows(points))

    def witnesses(self, evidence: Evidence) -> Any:
        """Like the inputs, with a witness in place of each refuted row."""
        points = np.where(evidence.refuted[:, None], evidence.points, self.region.values)
        table = self.region.rows(points)
        if isinstance(table, np.ndarray):
            table = table.reshape(len(table), *self._shape)
        return torch.from_numpy(table) if self._is_tensor else table

    def nearest_witnesses(self, evidence: Evidence) -> Any:
        """Flat, and blank where there is none. A sparse row has no blank, and stays the input."""
        found = evidence.distances < np.inf
        table = self.region.rows(evidence.points)
        if issparse(table):
            return table
        if is_other_frame(table):
            frame = nw.from_native(table, eager_only=True)
            mask = nw.new_series("found", found, backend=frame.implementation)
            kept = [nw.when(mask).then(nw.col(name)).alias(name) for name in frame.columns]
            return frame.select(kept).to_native()
        if is_frame(table):
            # Left to itself, pandas would make room for NaN in float64.
            for at, dtype in self.region.columns.fallbacks.items():
                if not found.all() and isinstance(table.dtypes.iloc[at], np.dtype):
                    table.isetitem(at, table.iloc[:, at].astype(dtype))
            return table.where(np.broadcast_to(found[:, None], table.shape))
        blanked = np.where(found[:, None], table, np.nan)
        return blanked if self.region.columns.categories else torch.from_numpy(_floats(blanked))

    def _predict_rows(self) -> np.ndarray:
        try:
            return self.fitted.predict(self._shaped(self.region.source))
        except (TypeError, ValueError) as error:
            # pandas gives an empty column a type of its own choice, which libraries trip over.
            empty = np.flatnonzero(np.isnan(self.region.values).all(axis=0)).tolist()
            if not empty:
                raise
            cause = str(error).partition("\n")[0]
            raise ValueError(
                f"{self.region.columns.title(empty[0])} is empty in these rows, and the model's "
                f"own predict fails on them ({cause}). Fill the column, or give it the dtype and "
                "the categories that it had in training."
            ) from error

    def _shaped(self, table: Any) -> Any:
        """Images stay images for a model that does not say how many features it takes."""
        if self._as_tensor:
            return torch.from_numpy(table)
        flat = len(self._shape) == 1 or hasattr(self.fitted.model, "n_features_in_")
        return table if flat else table.reshape(len(table), *self._shape)


def _floats(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def _specification(
    y: np.ndarray | Specification, answers: np.ndarray, fitted: Fitted
) -> Specification:
    """What is asked, in the terms of the model's own classes."""
    if isinstance(y, NeverClass):
        if fitted.classes is not None:
            _require_labels(answers, answers, fitted)
            return y.among(fitted.classes)
        _require_labels(y.labels, answers, fitted)
        return y
    labels = y.labels if isinstance(y, AboutClasses) else y
    if isinstance(labels, Specification):
        return labels
    _require_labels(labels, answers, fitted)
    return KeepsLabel(labels, fitted.class_indices(labels))


def _require_labels(y: np.ndarray, answers: np.ndarray, fitted: Fitted) -> None:
    """Labels of another kind would all count as errors. One unseen class is only an error."""
    if not len(y):
        return
    given = set(y.tolist())
    answered = set(answers.tolist())
    own = answered if fitted.classes is None else set(fitted.classes.tolist())
    fractions = any(isinstance(label, float) and label % 1 != 0 for label in answered - given)
    if answered - own or (fractions and fitted.classes is None):
        raise fitted.no_labels(f"values such as {min(answered - own or answered, key=str)!r}")
    same_kind = {isinstance(label, str) for label in given} & {isinstance(o, str) for o in own}
    unseen = given - own if fitted.classes is not None else set()
    # Several rows of unseen classes and a class with none: 1/2 for 0/1, or -1/1.
    shifted = len(unseen) > 0 and len(given) == len(own) and np.isin(y, [*unseen]).mean() > 0.1
    if not same_kind or shifted or (len(unseen) == len(given) > 1):
        raise ValueError(
            f"y holds {sorted(given, key=str)[:10]}, but {fitted.title} predicts "
            f"{sorted(own, key=str)[:10]}. Pass the labels that it was fitted on."
        )
