"""The one rule for where a user's rows may go.

Rows, witnesses, images and models that hold rows reach a store only if it keeps the run's files in
the user's own folder, or if its logger was made with `share_rows=True`. Otherwise they stay in the
`private` part of that folder.
"""

import functools
import logging
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from lightning_robust.tracking import store
from lightning_robust.trainer.lightning_state import place_of

# It names the folder of the files that the run's store does not have.
PRIVATE_TAG = "private_files"

# The parts of scikit-learn, and other libraries, whose fitted objects keep only parameters.
_WITHOUT_ROWS = (
    "catboost.",
    "lightgbm.",
    "xgboost.",
    "lightning_robust.trees.",
    "imblearn.pipeline.",
    "sklearn._loss.",
    "sklearn.compose.",
    "sklearn.decomposition._pca.",
    "sklearn.decomposition._truncated_svd.",
    "sklearn.discriminant_analysis.",
    "sklearn.dummy.",
    "sklearn.ensemble.",
    "sklearn.feature_selection.",
    "sklearn.impute._base.",
    "sklearn.linear_model.",
    "sklearn.metrics._scorer.",
    "sklearn.model_selection.",
    "sklearn.multiclass.",
    "sklearn.naive_bayes.",
    "sklearn.neural_network.",
    "sklearn.pipeline.",
    "sklearn.preprocessing.",
    "sklearn.svm._classes.LinearSVC",
    "sklearn.tree.",
    "sklearn.utils._bunch.",
)


def own_folder(logger: Any) -> Path:
    """The `directory=` that a logger was made with, or else `mlruns`."""
    return getattr(logger, "own_folder", None) or store.own_folder(None)


def private_folder(folder: Path, run_id: str) -> Path:
    """Where, in the user's own folder, the files are that a run's store did not get."""
    return folder / "private" / run_id


def takes_rows(logger: Any) -> bool:
    """Whether rows may go to an MLflow logger's store."""
    if getattr(logger, "share_rows", False):
        return True
    if store.database_path(str(place_of(logger)[0])) is None:
        return False
    # An experiment decides where its files go, so even a local database may send them away.
    place = logger.experiment.get_run(logger.run_id).info.artifact_uri
    if place.startswith("file:"):
        url = urlparse(place)
        place = "" if url.netloc else url2pathname(url.path)
    return Path(place).is_absolute() and Path(place).resolve().is_relative_to(own_folder(logger))


@functools.cache
def announce(folder: Path) -> None:
    """Tell the user where the files went, once for all runs."""
    logging.getLogger("lightning_robust").warning(
        "The MLflow store may be shared, so files that hold your rows stay in %s, under each "
        "run's id. To upload them, use mlflow_logger(..., share_rows=True), or give an "
        "audit --share-rows.",
        folder,
    )


def estimator_holds_rows(estimator: Any) -> bool:
    """Whether a fitted estimator may keep training rows: true unless every part is known not to.

    >>> from sklearn.svm import SVC, LinearSVC
    >>> estimator_holds_rows(SVC()), estimator_holds_rows(LinearSVC())
    (True, False)
    """
    parts = [estimator]
    seen: dict[int, Any] = {}
    while parts:
        part = parts.pop()
        if id(part) in seen or isinstance(part, type):
            continue
        seen[id(part)] = part
        if part is estimator or hasattr(part, "fit"):
            name = f"{type(part).__module__}.{type(part).__name__}"
            # On a small table, the quantiles are the columns' own values.
            if not name.startswith(_WITHOUT_ROWS) or name.endswith(".QuantileTransformer"):
                return True
            parts += getattr(part, "__dict__", {}).values()
        elif isinstance(part, dict):
            parts += part.values()
        elif isinstance(part, list | tuple):
            parts += part
    return False
