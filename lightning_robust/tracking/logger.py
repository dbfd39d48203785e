"""Starting, nesting and ending runs."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytorch_lightning.loggers import MLFlowLogger
from pytorch_lightning.utilities import rank_zero_only

from lightning_robust.tracking import store
from lightning_robust.tracking.artifacts import is_mlflow, writes_to_mlflow
from lightning_robust.tracking.context import check_format, version_tags
from lightning_robust.tracking.privacy import own_folder
from lightning_robust.tracking.shared_logger import SharedLogger
from lightning_robust.tracking.status import best_effort, failure_status, set_status
from lightning_robust.trainer.lightning_state import place_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

PARENT_TAG = "mlflow.parentRunId"


def mlflow_logger(
    experiment: str,
    directory: str | Path | None = None,
    run_name: str | None = None,
    run_id: str | None = None,
    parent: str | MLFlowLogger | None = None,
    tags: Mapping[str, Any] | None = None,
    *,
    log_model: bool = False,
    share_rows: bool = False,
) -> SharedLogger:
    """Start or continue an MLflow run, and return its logger.

    Trainers may share the logger: each stage marks the run RUNNING and continues its steps. A run
    that failed or was interrupted stays FAILED or KILLED until a fit resumes from a checkpoint.

    Args:
        experiment: The experiment's name. It is created if need be.
        directory: The folder of `mlflow.db`, the artifacts and the checkpoints. None takes the
            store of a `parent` logger, else `MLFLOW_TRACKING_URI`, else that of an enclosing
            `mlflow.start_run`, else `mlruns`.
        run_name: The name of a new run.
        run_id: A run to continue, in place of a new one. As in MLflow, `MLFLOW_RUN_ID` names
            it for the first logger of a process.
        parent: The run to nest this one under, as an id or a logger. The default is the run of
            an enclosing `mlflow.start_run`, if it is in the same store.
        tags: Tags for the run.
        log_model: Log your module's weights for `load_run`, and its `forward` as an MLflow model:
            at the end of each fit, and again if other weights are tested, as with
            `ckpt_path="best"`.
        share_rows: Let rows, witnesses, images and models that hold rows go to a store outside
            `directory` or `mlruns`, such as a server. Otherwise they stay in `private/<run id>`
            there. A run under a `parent` logger that shares them, in its store, does so too.
    """
    for name, flag in {"log_model": log_model, "share_rows": share_rows}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    uri = store.tracking_uri(directory)
    folder = store.own_folder(directory)
    if parent is not None and not isinstance(parent, str):
        if directory is None:
            uri = place_of(parent)[0]
            folder = own_folder(parent)
            share_rows = share_rows or getattr(parent, "share_rows", False)
        parent = parent.run_id
    with store.opened(uri) as client:
        logger = SharedLogger(experiment, uri, folder, log_model=log_model, share_rows=share_rows)
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            text = {key: str(value) for key, value in (tags or {}).items()}
            if run_id is None and parent is None:
                run_id = _requested_run(client, elsewhere_is_fine=directory is not None)
            if run_id is None:
                logger.attach(_new_run(client, experiment, run_name, parent, text))
            else:
                run = store.get_run(client, run_id)
                check_format(run)
                logger.attach(run)
                for key, value in text.items():
                    client.set_tag(run_id, key, value)
    return logger


@contextlib.contextmanager
def tracked(logger: Any) -> Iterator[None]:
    """Keep a run RUNNING across Trainers and other work; end it FINISHED, FAILED or KILLED.

    Blocks may nest, and the outermost ends the run.

    Args:
        logger: An MLflow logger. With None or any other logger the block just runs.
    """
    if not writes_to_mlflow(logger):
        yield
        return
    outermost = not getattr(logger, "held_open", False)
    logger.held_open = True
    status = "FINISHED" if outermost else "RUNNING"
    try:
        with best_effort("the run's status"):
            set_status(logger, "RUNNING")
        yield
    except BaseException as error:
        status = failure_status(error)
        raise
    finally:
        logger.held_open = not outermost
        with best_effort("the run's status"):
            set_status(logger, status)


def child_logger(parent: Any, run_name: str) -> MLFlowLogger | None:
    """A new run under `parent`'s, or None if `parent` is not an MLflow logger."""
    if not is_mlflow(parent):
        return None
    return mlflow_logger(place_of(parent)[1], run_name=run_name, parent=parent)


def _requested_run(client: "MlflowClient", elsewhere_is_fine: bool) -> str | None:
    run_id = os.environ.get("MLFLOW_RUN_ID")
    if not run_id:
        return None
    try:
        store.get_run(client, run_id)
    except ValueError as error:
        if elsewhere_is_fine:
            return None
        raise ValueError(f"MLFLOW_RUN_ID is set, but {error}") from error
    return os.environ.pop("MLFLOW_RUN_ID")


def _new_run(
    client: "MlflowClient",
    experiment: str,
    name: str | None,
    parent: str | None,
    tags: dict[str, str],
) -> "Run":
    import mlflow
    from mlflow.tracking.context.registry import resolve_tags

    active = mlflow.active_run()
    if parent is None and active is not None:
        with contextlib.suppress(ValueError):  # It belongs to another store.
            parent = store.get_run(client, active.info.run_id).info.run_id
    tags = version_tags() | tags | ({} if parent is None else {PARENT_TAG: parent})
    experiment_id = store.experiment_id(client, experiment)
    return client.create_run(experiment_id, tags=resolve_tags(tags), run_name=name)
