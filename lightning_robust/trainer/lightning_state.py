"""Every use of Lightning's private state, so that a new release can break only this file."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_fabric.utilities.logger import _convert_params, _flatten_dict


class TrainingPosition(NamedTuple):
    """Where the next training batch stands. A resumed run gives the same.

    Attributes:
        epoch: The number of finished epochs.
        batch: The number of batches before this one in its epoch.
        batches: The length of an epoch. For a loader without one, that is the mean of the
            finished epochs, and infinite during the first.
    """

    epoch: int
    batch: int
    batches: float

    @property
    def epochs_done(self) -> float:
        """The epochs of training, this batch included. An unknown length counts whole epochs."""
        return self.epoch + min(1.0, (self.batch + 1) / self.batches or 1.0)


def training_position(trainer: Any) -> TrainingPosition:
    """The position of the batch that is being prepared."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    epoch = trainer.current_epoch
    batches = trainer.num_training_batches
    if batches == math.inf and epoch:
        batches = (progress.total.ready - progress.current.ready) / epoch or math.inf
    return TrainingPosition(epoch, progress.current.ready, batches)


def replace_training_batches(trainer: Any, change: Callable[[Any], Any]) -> None:
    """Pass each training batch through `change`, after the module's batch-transfer hooks.

    No callback hook can replace a batch, so this wraps the last step that prepares it. That is
    done on the strategy, which leaves the module fit to be copied and pickled, and stays in force
    while a Tuner has swapped the callbacks out. Several changes apply in the order of the calls.
    """
    to_device = trainer.strategy.batch_to_device

    def changed(*args: Any, **kwargs: Any) -> Any:
        batch = to_device(*args, **kwargs)
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        # During a step, only the user's own code moves batches.
        is_next_batch = trainer.training and progress.ready == progress.completed
        return change(batch) if is_next_batch and batch is not None else batch

    trainer.strategy.batch_to_device = changed


def restore_training_batches(trainer: Any) -> None:
    """Undo every `replace_training_batches`."""
    vars(trainer.strategy).pop("batch_to_device", None)


def evaluation_loaders(trainer: Any) -> list[Any]:
    """The running validation's or test's loaders, in the order of `dataloader_idx`."""
    fitting = trainer.state.fn == "fit"
    loop = trainer.fit_loop.epoch_loop.val_loop if fitting else trainer._active_loop
    return loop._combined_loader.flattened


def stage_loader(trainer: Any) -> Any:
    """The training loader if there was a fit, and else the first one of the test or validation."""
    if trainer.train_dataloader is not None:
        return trainer.train_dataloader
    loop = trainer.test_loop if trainer.state.fn == "test" else trainer.validate_loop
    return loop._combined_loader.flattened[0]


def measured_loaders(trainer: Any) -> tuple[str, list[Any]]:
    """The split that a stage's figures are about, as "test", "val" or "train", and its loaders."""
    fit = trainer.fit_loop
    loops = {
        "test": [("test", trainer.test_loop)],
        "validate": [("val", trainer.validate_loop)],
        "fit": [("val", fit.epoch_loop.val_loop), ("train", fit)],
    }
    for split, loop in loops.get(trainer.state.fn.value, []):
        if loop._combined_loader is not None and loop._combined_loader.flattened:
            return split, loop._combined_loader.flattened
    return "train", []


def has_validation_data(trainer: Any) -> bool:
    """Whether `fit` was given a validation loader, in any of the ways."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def attached_trainer(module: Any) -> Any:
    """A module's or a DataModule's Trainer, or None where `module.trainer` would raise."""
    return vars(module).get("_trainer") or vars(module).get("trainer")


@contextmanager
def logging_apart(module: Any) -> Iterator[set[str]]:
    """At an evaluation's end, log beside the module. Yields the keys that it has logged itself.

    Lightning files a value under its hook, and fails if the module's hook of the same name then
    logs the same key in another way. So ours go under a hook in which nobody logs results.
    """
    hook = module._current_fx_name
    module._current_fx_name = own_hook = hook.replace("_end", "_start")
    theirs = [metric.meta for metric in module.trainer._results.values()]
    try:
        yield {m.name + loader_suffix(m.dataloader_idx) for m in theirs if m.fx != own_hook}
    finally:
        module._current_fx_name = hook


def flat_parameters(parameters: Any) -> dict[str, Any]:
    """Hyperparameters under the keys that Lightning's loggers give them."""
    return _flatten_dict(_convert_params(parameters))


def place_of(logger: Any) -> tuple[str, str]:
    """An MLflow logger's tracking URI and the name of its experiment."""
    return logger._tracking_uri, logger._experiment_name


def attach_run(logger: Any, run_id: str, experiment_id: str) -> None:
    """In place of an MLflow logger's own set-up, which changes MLflow's global tracking URI."""
    logger._run_id = run_id
    logger._experiment_id = experiment_id
    logger._initialized = True


def attached_run(logger: Any) -> str | None:
    """An MLflow logger's run, on any rank and without starting one."""
    return logger._run_id


def loader_suffix(dataloader: int | None) -> str:
    """What Lightning adds to a key, where there are several dataloaders."""
    return "" if dataloader is None else f"/dataloader_idx_{dataloader}"
