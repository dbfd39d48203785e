"""An MLflow logger that several Trainers can share."""

import contextlib
import math
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_fabric.utilities.logger import _convert_params, _flatten_dict
from pytorch_lightning.loggers import MLFlowLogger
from pytorch_lightning.utilities import rank_zero_only

from lightning_robust.tracking import store
from lightning_robust.tracking.artifacts import is_mlflow, writes_to_mlflow
from lightning_robust.tracking.context import version_tags
from lightning_robust.tracking.keys import Keys, write_metrics, write_parameters
from lightning_robust.tracking.status import best_effort, failure_status, set_status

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
) -> MLFlowLogger:
    """Start or continue an MLflow run, and return its logger.

    Trainers may share the logger: each stage marks the run RUNNING and continues its steps. A run
    that failed or was interrupted stays FAILED or KILLED until a fit resumes from a checkpoint.

    Args:
        experiment: The experiment's name. It is created if need be.
        directory: The folder of `mlflow.db`, the artifacts and the checkpoints. None takes the
            store of a `parent` logger, else `MLFLOW_TRACKING_URI`, else `mlruns`.
        run_name: The name of a new run.
        run_id: A run to continue, in place of a new one.
        parent: The run to nest this one under, as an id or a logger. The default is the run of
            an enclosing `mlflow.start_run`, if it is in the same store.
        tags: Tags for the run.
    """
    uri = store.tracking_uri(directory)
    if parent is not None and not isinstance(parent, str):
        uri = parent._tracking_uri if directory is None else uri
        parent = parent.run_id
    with store.opened(uri) as client:
        logger = _SharedLogger(experiment, uri)
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            text = {key: str(value) for key, value in (tags or {}).items()}
            if run_id is None:
                logger._attach(_new_run(client, experiment, run_name, parent, text))
            else:
                logger._attach(store.get_run(client, run_id))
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
    outermost = not getattr(logger, "_held", False)
    logger._held = True
    status = "FINISHED" if outermost else "RUNNING"
    try:
        with best_effort("the run's status"):
            set_status(logger, "RUNNING")
        yield
    except BaseException as error:
        status = failure_status(error)
        raise
    finally:
        logger._held = not outermost
        with best_effort("the run's status"):
            set_status(logger, status)


def child_logger(parent: Any, run_name: str) -> MLFlowLogger | None:
    """A new run under `parent`'s, or None if `parent` is not an MLflow logger."""
    if not is_mlflow(parent):
        return None
    return mlflow_logger(parent._experiment_name, run_name=run_name, parent=parent)


class _SharedLogger(MLFlowLogger):
    keeps_unicode = True

    def __init__(self, experiment: str, uri: str) -> None:
        super().__init__(experiment, tracking_uri=uri)
        database = store.database_path(uri)
        self._directory = database.parent if database else Path(store.DEFAULT_DIRECTORY).resolve()
        self._keys = Keys()
        self._held = False
        self._in_stage = False
        self._last_step = -1
        self._step_offset: int | None = None

    def _attach(self, run: "Run") -> None:
        # Lightning's own set-up, which this skips, changes MLflow's global tracking URI.
        self._run_id, self._experiment_id = run.info.run_id, run.info.experiment_id
        self._last_step = _last_step(run)
        self._initialized = True

    @property
    def save_dir(self) -> str:
        # One folder a run, since LightningCLI refuses to overwrite the config.yaml it puts here.
        return str(self._directory / "runs" / str(self._run_id))

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Begin a stage: this is the one call that a Trainer makes at the start of each."""
        trainer = model._trainer
        if trainer is None:
            return
        resuming = trainer.state.fn == "fit" and trainer.ckpt_path is not None
        set_status(self, "RUNNING", resuming=resuming)
        # From the store, since an earlier stage may have run in a spawned process.
        self._last_step = _last_step(self.experiment.get_run(self._run_id))
        self._in_stage, self._step_offset = True, None

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if step is None:
            step = max(self._last_step, 0)
        elif self._in_stage:
            # The UI shows a metric's highest step, which would hide a Trainer that starts at 0.
            if self._step_offset is None:
                self._step_offset = max(self._last_step + 1 - step, 0)
            step += self._step_offset
        self._last_step = max(self._last_step, step)
        numbers = {k: v for k, v in metrics.items() if not isinstance(v, str)}
        write_metrics(self, {self._keys.of(k): _storable(k, v) for k, v in numbers.items()}, step)

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        flat = _flatten_dict(_convert_params(params))
        write_parameters(self, {self._keys.of(key): value for key, value in flat.items()})

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        self._in_stage = False
        if status == "success" and self._held:
            return
        # "finished" is Lightning's word for a job that SLURM pre-empted.
        names = {"success": "FINISHED", "failed": failure_status(sys.exception())}
        names["finished"] = "KILLED"
        with best_effort("the run's status"):
            set_status(self, names.get(status, status))


def _new_run(
    client: "MlflowClient",
    experiment: str,
    name: str | None,
    parent: str | None,
    tags: dict[str, str],
) -> "Run":
    import mlflow
    from mlflow.tracking.context.registry import resolve_tags

    if parent is None and (active := mlflow.active_run()) is not None:
        with contextlib.suppress(ValueError):  # It belongs to another store.
            parent = store.get_run(client, active.info.run_id).info.run_id
    tags = version_tags() | tags | ({} if parent is None else {PARENT_TAG: parent})
    experiment_id = store.experiment_id(client, experiment)
    return client.create_run(experiment_id, tags=resolve_tags(tags), run_name=name)


def _last_step(run: "Run") -> int:
    return max((metric.step for metric in run.data.to_proto().metrics), default=-1)


def _storable(name: str, value: float) -> float:
    if not math.isinf(value):
        return value
    warnings.warn(
        f"{name} is infinite, which MLflow would store as 1.8e308. It is logged as NaN.",
        RuntimeWarning,
        stacklevel=2,
    )
    return math.nan
