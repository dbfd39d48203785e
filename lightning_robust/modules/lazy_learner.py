"""The Trainer's side of a model that learns by remembering its training set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_robust.neighbors.arrays import as_labels, as_points
from lightning_robust.trainer.accuracy import CleanAccuracy
from lightning_robust.trainer.batches import entry
from lightning_robust.trainer.checkpoints import CheckpointedModule
from lightning_robust.trainer.shards import gather_examples
from lightning_robust.trainer.strategies import check_strategy


class LazyLearner(CheckpointedModule):
    """Collects one epoch of (x, y) batches from all ranks, and hands them to `fit`."""

    def __init__(self) -> None:
        super().__init__()
        # DDP refuses a module without parameters, and without optimizer steps nothing is saved.
        self._placeholder = nn.Parameter(torch.zeros(()))
        self._batches: list[tuple[np.ndarray, np.ndarray]] | None = None
        self._fitted_batches = 0
        self._accuracy = CleanAccuracy()

    def fit(self, x: Any, y: Any) -> Any:
        raise NotImplementedError

    def predict(self, x: Any) -> Tensor:
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer, self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self._placeholder], lr=0.0)

    def on_train_start(self) -> None:
        self._batches = []
        self._fitted_batches = 0

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self._batches is not None:
            x = entry(batch, 0)
            y = entry(batch, 1)
            points = as_points(x, copy=True)
            self._batches.append((points, as_labels(y, len(points))))
            if self.trainer.is_last_batch:  # before any callback's end of epoch
                self._fit_collected()
        return self._placeholder * 0

    def on_train_epoch_end(self) -> None:
        self._fit_collected()
        self._batches = None
        self.trainer.should_stop = True  # a second epoch has nothing to add

    def on_train_end(self) -> None:
        self._batches = None

    def on_validation_start(self) -> None:
        self._fit_collected()
        self._accuracy = CleanAccuracy()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if not self.trainer.sanity_checking:
            self._count(dataloader_idx, batch)

    def on_validation_epoch_end(self) -> None:
        self._accuracy.log(self, "val")

    def on_test_start(self) -> None:
        self._accuracy = CleanAccuracy()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._count(dataloader_idx, batch)

    def on_test_epoch_end(self) -> None:
        self._accuracy.log(self, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self.predict(entry(batch, 0) if isinstance(batch, Mapping | Sequence) else batch)

    def _fit_collected(self) -> None:
        if self._batches and len(self._batches) > self._fitted_batches:
            x, y = (np.concatenate(part) for part in zip(*self._batches, strict=True))
            self.fit(*gather_examples(x, y, self.trainer.train_dataloader))
            self._fitted_batches = len(self._batches)

    def _count(self, loader: int, batch: Any) -> None:
        x = entry(batch, 0)
        y = entry(batch, 1)
        right = self.predict(x).cpu().numpy() == as_labels(y, len(x))
        self._accuracy.add(self.trainer, loader, right)
