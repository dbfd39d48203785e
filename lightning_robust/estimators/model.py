"""A fitted estimator as a `RobustModel`."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_robust.core.errors import NoProofError
from lightning_robust.core.labels import class_indices
from lightning_robust.estimators.black_box import attack_only
from lightning_robust.estimators.evidence import Evidence
from lightning_robust.estimators.fitted import Fitted
from lightning_robust.estimators.job import Job
from lightning_robust.estimators.preprocessing import Lineage
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel, Search
from lightning_robust.threat import Threat
from lightning_robust.threat.columns import as_table, is_frame
from lightning_robust.threat.table import TableRegion


@dataclass(frozen=True)
class Method:
    """A way to fill a job's evidence, and its name in results. It may return a closer name."""

    name: str
    run: Callable[[Job], str | None]


ATTACK_ONLY = Method("none", attack_only)


class EstimatorModel(RobustModel):
    """Measures in the units of the raw columns, with the estimator's own labels."""

    def __init__(self, fitted: Fitted, method: Method) -> None:
        self._fitted, self._method = fitted, method
        self.subject = self._subject(method.name)

    def predict(self, x: Any) -> np.ndarray:
        flat = hasattr(self._fitted.model, "n_features_in_") or is_frame(x)
        return self._fitted.predict(flattened(x) if flat else _array(x))

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        job = self._job(x, y, threat, search, measures=False)
        method = self._run(job)
        return job.evidence.verdicts(self._subject(method), method)

    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        job = self._job(x, y, threat, search, measures=True)
        return job.evidence.radii(self._run(job))

    def _subject(self, method: str) -> str:
        title = self._fitted.title + (" pipeline" if self._fitted.steps else "")
        return f"{title} (gradient-free attack only)" if method == ATTACK_ONLY.name else title

    def _job(self, x: Any, y: Any, threat: Threat, search: Search, measures: bool) -> Job:
        seconds = math.inf if search.time_budget is None else search.time_budget
        deadline, fitted, table = time.monotonic() + seconds, self._fitted, flattened(x)
        columns, names = range(table.shape[1]), fitted.names
        if names is not None and is_frame(table) and fitted.steps:
            # A ColumnTransformer finds its columns by name, among others and in any order.
            columns = (
                table.columns.get_indexer(names).tolist() if table.columns.is_unique else columns
            )
        incomplete = set(np.flatnonzero(np.asarray(pd.isna(table)).any(axis=0)).tolist())
        lineage = Lineage(fitted.steps, columns, incomplete)
        names = names if names is not None and len(names) == table.shape[1] else None
        known = {column: real for column, real in lineage.encoded.items() if column >= 0}
        region = TableRegion(table, threat, names, known)
        evidence = Evidence(fitted, region, own_labels(y, len(table)), x)
        job = Job(
            evidence=evidence, lineage=lineage, search=search, deadline=deadline, measures=measures
        )
        job.freeze(known)
        return job

    def _run(self, job: Job) -> str:
        if not job.evidence.correct.any():
            return self._method.name
        try:
            return self._method.run(job) or self._method.name
        except NoProofError as error:
            warnings.warn(
                f"Nothing can be proved about this {self._fitted.title}, because {error}. It is "
                "attacked without gradients, and its lower bounds are 0.",
                stacklevel=4,
            )
        job.evidence.wide, job.evidence.lower[:] = False, 0
        attack_only(job)
        return ATTACK_ONLY.name


def flattened(x: Any) -> Any:
    """A DataFrame as it is, and anything else as an array with one row for each example."""
    if not is_frame(x) and getattr(x, "ndim", 0) > 2:
        x = x.reshape(len(x), math.prod(x.shape[1:]))
    return as_table(x.float() if torch.is_tensor(x) and x.dtype == torch.bfloat16 else x)


def own_labels(y: Any, count: int) -> np.ndarray:
    """(N,): labels of any kind. One-hot rows become class indices."""
    labels = _array(y)
    if labels.ndim == 2 and labels.shape[1] > 1 and len(labels) == count:
        labels = class_indices(labels).numpy()
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"expected a label for each of {count} rows, but y has shape {labels.shape}."
        )
    if (missing := pd.isna(labels.reshape(count))).any():
        raise ValueError(f"the label of row {missing.argmax()} is missing. Remove such rows.")
    return labels.reshape(count)


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if torch.is_tensor(values) else np.asarray(values)
