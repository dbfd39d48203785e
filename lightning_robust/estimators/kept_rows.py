"""The training rows that the parts of a fitted estimator keep. They cannot certify it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from lightning_robust.search.model import TrainingRows

_ROWS = ("_fit_X", "_val_X", "support_vectors_", "X_train_", "X_")
# Parts that are given the same inputs as their owner.
_PARTS = (
    "best_estimator_",
    "base_estimator_",
    "estimator_",
    "estimator",
    "estimators_",
    "calibrated_classifiers_",
)
Steps = tuple[Callable[[Any], Any], ...]


def kept_rows(model: Any) -> list[TrainingRows]:
    return list(_walk(model, ()))


def _walk(part: Any, before: Steps) -> Iterator[TrainingRows]:
    fields = getattr(part, "__dict__", {})
    for name in _ROWS:
        shape = getattr(fields.get(name), "shape", ())
        if len(shape) == 2 and all(shape):
            yield TrainingRows(fields[name], partial(_through, before) if before else None)
    if isinstance(part, Pipeline):
        for _, step in part.steps:
            yield from _walk(step, before)
            # A sampler has no transform, and does nothing at prediction.
            before += (step.transform,) if hasattr(step, "transform") else ()
    elif isinstance(part, ColumnTransformer):
        for _, branch, columns in fields.get("transformers_", ()):
            yield from _walk(branch, (*before, partial(_safe_indexing, indices=columns, axis=1)))
    elif "estimators_features_" in fields:
        for member, columns in zip(part.estimators_, part.estimators_features_, strict=True):
            yield from _walk(member, (*before, partial(_safe_indexing, indices=columns, axis=1)))
    else:
        for held in filter(None, (_members(fields.get(name)) for name in _PARTS)):
            for member in held:
                yield from _walk(member, before)


def _members(held: Any) -> list[Any]:
    return [] if held is None else held if isinstance(held, list) else [held]


def _through(steps: Steps, x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x
