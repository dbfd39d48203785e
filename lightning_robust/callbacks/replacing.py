"""The base of the callbacks that change what a module is trained on."""

import math
import warnings
from typing import Any

from lightning_robust.callbacks.base import BatchCallback
from lightning_robust.trainer.lightning_state import (
    TrainingPosition,
    replace_training_batches,
    restore_training_batches,
    training_position,
)


class ReplacingCallback(BatchCallback):
    """Hands the module's own `training_step` another batch, also during a Tuner's search.

    A subclass implements `_replace`. Several such callbacks apply in the Trainer's order.
    """

    _replaced = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        super().setup(trainer, pl_module, stage)

        def change(batch: Any) -> Any:
            self._replaced = True
            return self._replace(trainer, pl_module, batch, training_position(trainer))

        self._replaced = False
        replace_training_batches(trainer, change)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._replaced:
            raise RuntimeError(
                f"{type(self).__name__} cannot reach the batches of a training_step that takes "
                "dataloader_iter. Change the inputs in that step instead."
            )
        self._replaced = False

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        restore_training_batches(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        restore_training_batches(trainer)

    def _replace(self, trainer: Any, module: Any, batch: Any, position: TrainingPosition) -> Any:
        """The batch to train on. It must leave `batch`, which may be the user's data, as it is."""
        raise NotImplementedError

    def _ramp(self, position: TrainingPosition, epochs: float) -> float:
        """A share that grows to 1, batch by batch, over so many epochs."""
        if not epochs:
            return 1.0
        if position.batches == math.inf and position.batch == 0:
            warnings.warn(
                f"the training loader has no length, so {type(self).__name__} cannot ramp up "
                "within the first epoch. Give the Trainer limit_train_batches=N, or the dataset "
                "a __len__.",
                stacklevel=2,
            )
        return min(1.0, position.epochs_done / epochs)
