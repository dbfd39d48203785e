"""The clean accuracy that our modules log, exact on any number of ranks."""

from dataclasses import dataclass

import numpy as np
import pytorch_lightning as pl
import torch

from lightning_robust.trainer.lightning_state import evaluation_loaders, loader_suffix
from lightning_robust.trainer.shards import real_examples


@dataclass
class _Counts:
    right: int = 0
    real: int = 0  # Those that are not padding.


class CleanAccuracy:
    """Counts for each dataloader. Lightning's own mean would count DDP's padding, and round."""

    def __init__(self) -> None:
        self._counts: dict[int, _Counts] = {}

    def add(self, trainer: pl.Trainer, loader: int, right: np.ndarray) -> None:
        counts = self._counts.setdefault(loader, _Counts())
        left = real_examples(evaluation_loaders(trainer)[loader]) - counts.real
        real = int(min(left, len(right)))
        counts.right += int(right[:real].sum())
        counts.real += real

    def log(self, module: pl.LightningModule, stage: str) -> None:
        for loader, counts in self._counts.items():
            local = torch.tensor([counts.right, counts.real], device=module.device)
            right, real = module.trainer.strategy.reduce(local, reduce_op="sum").tolist()
            suffix = loader_suffix(loader if len(self._counts) > 1 else None)
            key = f"{stage}/accuracy{suffix}"
            module.log(key, right / real, sync_dist=True, add_dataloader_idx=False)
