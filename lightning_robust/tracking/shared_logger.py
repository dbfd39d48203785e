"""An MLflow logger that several Trainers can share."""

import math
import sys
import warnings
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import MLFlowLogger
from pytorch_lightning.utilities import rank_zero_only

from lightning_robust.tracking.data_tag import tag_data
from lightning_robust.tracking.keys import Keys, write_metrics, write_parameters
from lightning_robust.tracking.own_module import log_module
from lightning_robust.tracking.status import best_effort, failure_status, set_status
from lightning_robust.trainer.lightning_state import (
    attach_run,
    attached_run,
    attached_trainer,
    flat_parameters,
)
from lightning_robust.trainer.namespaces import register_logger


class SharedLogger(MLFlowLogger):
    """What `mlflow_logger` returns. A stage is one call of a Trainer, such as `fit` or `test`."""

    keeps_unicode = True

    def __init__(
        self,
        experiment: str,
        uri: str,
        own_folder: Path,
        *,
        log_model: bool = False,
        share_rows: bool = False,
    ) -> None:
        super().__init__(experiment, tracking_uri=uri)
        self.own_folder = own_folder
        self.share_rows = share_rows
        self.held_open = False
        self._logs_model = log_model
        self._keys = Keys()
        self._in_stage = False
        self._trainer: Any = None
        # Each key's last step before this stage, or None until the store has been asked.
        self._earlier: dict[str, int] | None = None
        self._last_step = -1
        self._step_offset: int | None = None

    def attach(self, run: Any) -> None:
        """Log to this run from now on."""
        attach_run(self, run.info.run_id, run.info.experiment_id)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process must ask the store, since other such processes may have logged to it.
        return vars(self) | {"_earlier": None, "_trainer": None}

    @property
    def save_dir(self) -> str:
        # One folder a run, since LightningCLI refuses to overwrite the config.yaml it puts here.
        # Never beside a shared store, since a Trainer's checkpoints may hold rows.
        return str(self.own_folder / "runs" / str(attached_run(self)))

    @property
    def name(self) -> str:
        # Lightning joins save_dir, name, version and "checkpoints". A join starts again at an
        # absolute path, so they land in save_dir/checkpoints.
        return str(self.own_folder.absolute() / "runs")

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Begin a stage. A Trainer calls this first, unless `enable_autolog_hparams` is off."""
        trainer = attached_trainer(model)
        if trainer is None:
            return
        fitting = trainer.state.fn == "fit"
        set_status(self, "RUNNING", resuming=fitting and trainer.ckpt_path is not None)
        self._in_stage = True
        self._trainer = trainer
        self._earlier = self._step_offset = None

    @rank_zero_only
    def save(self) -> None:
        """Only a Trainer calls this, so it shows a stage that began without `log_graph`."""
        if not self._in_stage:
            self._in_stage = True
            set_status(self, "RUNNING")

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        numbers = {name: value for name, value in metrics.items() if not isinstance(value, str)}
        values = {self._keys.of(name): _storable(name, value) for name, value in numbers.items()}
        if self._earlier is None:
            logged = self.experiment.get_run(attached_run(self)).data.to_proto().metrics
            self._earlier = {metric.key: metric.step for metric in logged}
            self._last_step = max(self._earlier.values(), default=-1)
        if step is None:
            step = max(self._last_step, 0)
        else:
            # MLflow reports a metric's highest step, which would hide a stage that starts at 0.
            hidden = any(self._earlier.get(key, step) > step for key in values)
            if self._step_offset is None and (self._in_stage or hidden):
                self._step_offset = max(self._last_step + 1 - step, 0)
            step += self._step_offset or 0
        self._last_step = max(self._last_step, step)
        write_metrics(self, values, step)

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        flat = flat_parameters(params)
        write_parameters(self, {self._keys.of(key): value for key, value in flat.items()})

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        trainer = self._trainer
        self._trainer = None
        self._in_stage = False
        self._earlier = self._step_offset = None
        if status == "success" and trainer is not None:
            tag_data(self, trainer)
        if status == "success" and self._logs_model:
            with best_effort("the module"):
                log_module(self, trainer)
        if status == "success" and self.held_open:
            return
        names = {
            "success": "FINISHED",
            "failed": failure_status(sys.exception()),
            "finished": "KILLED",  # Lightning's word for a job that SLURM pre-empted.
        }
        with best_effort("the run's status"):
            set_status(self, names.get(status, status))


register_logger(SharedLogger)


def _storable(name: str, value: float) -> float:
    if not math.isinf(value):
        return value
    warnings.warn(
        f"{name} is infinite, which MLflow would store as 1.8e308. It is logged as NaN.",
        RuntimeWarning,
        stacklevel=2,
    )
    return math.nan
