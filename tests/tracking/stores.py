"""A quick new store, and a small module to log to it."""

import functools
import shutil
import tempfile
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

from lightning_robust.tracking.store import opened, tracking_uri


@functools.cache
def _empty_store():
    folder = tempfile.TemporaryDirectory()
    with opened(tracking_uri(folder.name)):
        return folder


def new_store(directory="mlruns"):
    """Copy an empty store into place, which saves the two seconds that its migrations take."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(_empty_store().name, "mlflow.db"), directory)
    return directory


class Logs(BoringModel):
    """Logs `value` at each step, and raises `error` at the second."""

    def __init__(self, value=1.0, error=None):
        super().__init__()
        self.save_hyperparameters("value")
        self.error = error
        self.statuses = []

    def training_step(self, batch, batch_idx):
        self.statuses.append(status(self.logger))
        if self.error is not None and batch_idx == 1:
            raise self.error
        self.log("value", self.hparams.value)
        return super().training_step(batch, batch_idx)


def trainer(logger, namespace=pl, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    short = {"max_steps": 3, "limit_val_batches": 0, "limit_test_batches": 1}
    return namespace.Trainer(logger=logger, log_every_n_steps=1, **quiet | short | settings)


def run_of(logger):
    return logger.experiment.get_run(logger.run_id)


def status(logger):
    return run_of(logger).info.status
