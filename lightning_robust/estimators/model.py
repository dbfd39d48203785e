"""A fitted estimator as a `RobustModel`."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse

from lightning_robust.core.errors import NoProofError
from lightning_robust.core.labels import class_indices
from lightning_robust.estimators.black_box import attack_only
from lightning_robust.estimators.fitted import Fitted
from lightning_robust.estimators.job import Job, lineage_of
from lightning_robust.estimators.kept_rows import kept_rows
from lightning_robust.estimators.real import RealEstimator
from lightning_robust.estimators.wrappers import is_wrapper, members_of
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import RobustModel, Search, TrainingRows
from lightning_robust.threat import Threat
from lightning_robust.threat.columns import as_table, is_frame, is_other_frame
from lightning_robust.threat.specification import AboutClasses, Specification
from lightning_robust.threat.table import TableRegion

NO_METHOD = "none"


@dataclass(frozen=True)
class Method:
    """A way to fill a job's evidence, or to raise `NoProofError`.

    Attributes:
        name: What results call it. `run` may return a closer name.
        takes_verifier: Whether it uses `Search.method`.
    """

    name: str
    run: Callable[[Job], str | None]
    takes_verifier: bool = False


class EstimatorModel(RobustModel):
    """Measures in the units of the raw columns, with the estimator's own labels."""

    def __init__(self, fitted: Fitted, method: Method) -> None:
        self._fitted = fitted
        self._method = method
        self.subject = self._subject(method.name)
        self.takes_verifier = method.takes_verifier

    def predict(self, x: Any) -> np.ndarray:
        if self._fitted.takes_tensor(x):
            return self._fitted.predict(x.detach().cpu())
        shaped = getattr(x, "ndim", 2) > 2 and not hasattr(self._fitted.model, "n_features_in_")
        return self._fitted.predict(_array(x) if shaped else flattened(x))

    def verdicts(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        job = self._job(x, y, threat, search, measures=False)
        return self._verdicts(job, self._prove_or_attack(job))

    def proofs(self, x: Any, y: Any, threat: Threat, search: Search) -> Verdicts:
        job = self._job(x, y, threat, search, measures=False)
        return self._verdicts(job, self._prove(job))

    def radii(self, x: Any, y: Any, threat: Threat, search: Search) -> Radii:
        job = self._job(x, y, threat, search, measures=True)
        self._prove_or_attack(job)
        return job.evidence.radii(job.real.nearest_witnesses(job.evidence))

    def training_rows(self) -> list[TrainingRows]:
        return kept_rows(self._fitted.model)

    def _subject(self, method: str) -> str:
        title = self._fitted.title + (" pipeline" if self._fitted.steps else "")
        return f"{title} (gradient-free attack only)" if method == NO_METHOD else title

    def _job(self, x: Any, y: Any, threat: Threat, search: Search, measures: bool) -> Job:
        fitted = self._asked(y)
        rows = flattened(x)
        table = as_table(rows)
        names = fitted.names
        lineage = lineage_of(fitted, table)
        for member in members_of(fitted) if is_wrapper(fitted.final) else ():
            member.require_own_order(rows)
            if member.steps:
                for column, own in lineage_of(member, table).encoded.items():
                    # Members that were fitted on folds may each lack a rare category.
                    lineage.encoded[column] = [
                        *dict.fromkeys(lineage.encoded.get(column, []) + own)
                    ]
        names = names if names is not None and len(names) == table.shape[1] else None
        known = {column: real for column, real in lineage.encoded.items() if column >= 0}
        region = TableRegion(rows, threat, names, known)
        if isinstance(y, Specification):
            wanted: Specification | np.ndarray = y.for_examples(len(region))
        else:
            wanted = own_labels(y, len(region))
        return Job(RealEstimator(fitted, region, x, wanted), lineage, search, measures)

    def _asked(self, y: Any) -> Fitted:
        """The model, as a classifier or a regressor, whichever the question is about."""
        fitted = self._fitted
        if isinstance(y, AboutClasses) or not isinstance(y, Specification):
            fitted.require_classifier()
            return fitted
        if fitted.classes is not None:
            raise ValueError(
                f"{fitted.title} answers with a class, so {type(y).__name__} does not apply. Pass "
                "labels, or NeverClass."
            )
        regressor = copy.copy(fitted)  # A model of the user's own need not say what it is.
        regressor.is_regressor = True
        return regressor

    def _prove(self, job: Job) -> str:
        """Fill the evidence, and return the name of the method that ran."""
        name = self._method.name
        if name == NO_METHOD or (len(job.open_rows()) and not job.deadline.expired):
            name = self._method.run(job) or name
        job.evidence.reconcile()
        return name

    def _prove_or_attack(self, job: Job) -> str:
        try:
            return self._prove(job)
        except NoProofError as error:
            job.evidence.give_up_proofs(error)
        attack_only(job)
        return NO_METHOD

    def _verdicts(self, job: Job, method: str) -> Verdicts:
        return job.evidence.verdicts(
            witness=job.real.witnesses(job.evidence),
            labels=getattr(job.specification, "labels", np.zeros(len(job.region), np.int64)),
            subject=self._subject(method),
            method=method,
        )


def flattened(x: Any) -> Any:
    """A frame or a sparse matrix as it is, and anything else as an array of flat rows."""
    if is_frame(x) or is_other_frame(x) or issparse(x):
        return x
    if getattr(x, "ndim", 0) > 2:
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
    labels = labels.reshape(count)
    missing = pd.isna(labels)
    if missing.any():
        raise ValueError(f"the label of row {missing.argmax()} is missing. Remove such rows.")
    return labels


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if torch.is_tensor(values) else np.asarray(values)
