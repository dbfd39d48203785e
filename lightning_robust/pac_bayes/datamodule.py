"""The split into S′, which trains the prior, and S, on which the bound is computed."""

from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from lightning_robust.core.checks import check_count
from lightning_robust.core.seeds import seeded
from lightning_robust.data import tensors
from lightning_robust.data.seen import history_of, remember
from lightning_robust.pac_bayes.split import BoundSize, Split
from lightning_robust.trainer.namespaces import LightningDataModule


class PacBayesDataModule(LightningDataModule):
    """Splits a training set at random, and serves each module the part that it may see.

    A `PosteriorModule` trains on S. Any other module trains on S′, and only our modules validate
    on S. The training set is copied into memory, up to 8 GiB. Only testing reads the test set.

    Args:
        train_set: A Dataset of (x, y), with no random transform. Labels are 0…C−1, as
            indices or one-hot.
        test_set: The same, for testing.
        bound_size: m, the size of S. The default is 5,000, or half of a smaller training set.
            "all" leaves no S′, for a data-free prior.
        batch_size: The batch size of every loader.
        seed: It decides the split, the shuffling and the augmentation.
        augment: Maps one input to a changed one, using torch's random numbers. For S′ alone.
        num_workers: The loaders' worker processes. Results do not depend on it.
        allow_duplicates: Accept equal rows in continuous data as independent draws.
        groups: One id for each training row, where rows are related. A group lies on one side of
            the split, and S keeps one random row of each, so `bound_size` counts groups.

    Attributes:
        prior_set: S′. Pretrain on this part only.
        bound_set: S.
    """

    def __init__(
        self,
        train_set: Dataset,
        test_set: Dataset | None = None,
        bound_size: BoundSize = None,
        batch_size: int = 64,
        seed: int = 0,
        augment: Callable[[Tensor], Tensor] | None = None,
        num_workers: int = 0,
        allow_duplicates: bool = False,
        groups: Any = None,
    ) -> None:
        super().__init__()
        self.test_set = test_set
        self.seed = int(seed)
        self.batch_size = check_count("batch_size", batch_size)
        self._augment = augment
        self._num_workers = num_workers
        self.split = Split.of(train_set, bound_size, self.seed, groups, allow_duplicates)
        whole = TensorDataset(self.split.x, self.split.y)
        self._sets = {part: Subset(whole, rows.tolist()) for part, rows in self.split.rows.items()}

    @property
    def prior_set(self) -> Subset:
        return self._sets["prior"]

    @property
    def bound_set(self) -> Subset:
        return self._sets["bound"]

    def train_dataloader(self) -> DataLoader:
        part = self._module_part() or "prior"
        trainer = self._running_trainer()
        if len(self.split.rows[part]) == 0:
            raise ValueError("S′ is empty, since bound_size='all'. A prior cannot be trained.")
        if trainer and trainer.overfit_batches:  # type: ignore[attr-defined]
            raise ValueError(
                "overfit_batches would validate on training batches, and PacBayesDataModule keeps "
                "the two apart. For a short run use limit_train_batches."
            )
        if trainer and not self._module_part():
            module = trainer.lightning_module
            remember(module, history_of(module) | self.split.history(part))
        batches = Batches(self.split, part, self.seed, self._augment if part == "prior" else None)
        sampler = _EpochSampler(batches, trainer)
        # BatchNorm cannot train on a batch of one.
        lone = part == "prior" and len(sampler) > 1 and len(sampler) % self.batch_size == 1
        return self._loader(batches, sampler=sampler, collate_fn=_collate, drop_last=lone)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        # Another module would pick its weights on S without being counted in T.
        return self._loader(self.bound_set) if self._module_part() else []

    def test_dataloader(self) -> DataLoader:
        return self._loader(TensorDataset(*read_test_set(self)))

    def _loader(self, dataset: Dataset, **options: Any) -> DataLoader:
        return DataLoader(dataset, self.batch_size, num_workers=self._num_workers, **options)

    def _module_part(self) -> str | None:
        trainer = self._running_trainer()
        return getattr(trainer and trainer.lightning_module, "trains_on", None)

    def _running_trainer(self) -> pl.Trainer | None:
        # A finished Trainer stays attached, and its posterior must not make us serve S to others.
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None


def read_test_set(data: PacBayesDataModule) -> tuple[Tensor, Tensor]:
    if data.test_set is None:
        raise ValueError("this PacBayesDataModule was given no test_set.")
    return tensors.read(data.test_set, "test_set")


class Batches(Dataset):
    """One part of the split. It is indexed by (epoch, position), which seed the augmentation."""

    def __init__(
        self, split: Split, part: str, seed: int, augment: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.x = split.x
        self.y = split.y
        self.rows = split.rows[part]
        self.part = part
        self.augment = augment
        self.seed = seed

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> tuple[Tensor, Tensor]:
        return self.x[self.rows[position]], self.y[self.rows[position]]

    def __getitems__(self, keys: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        rows = self.rows[[position for _, position in keys]]
        x = self.x[rows]
        if self.augment is not None:
            with seeded("augment", self.seed, *keys[0]):
                x = torch.stack([self.augment(example) for example in x])
        return x, self.y[rows]


def _collate(fetched: tuple[Tensor, Tensor] | list[tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
    """The loader fetches whole batches. Code that only peeks at its data brings single examples."""
    return tuple(default_collate(fetched)) if isinstance(fetched, list) else fetched


class _EpochSampler(DistributedSampler):
    """Shuffles by (seed, epoch). Lightning leaves a DistributedSampler in place under DDP."""

    def __init__(self, batches: Batches, trainer: pl.Trainer | None) -> None:
        ranks, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        super().__init__(batches, ranks, rank, seed=batches.seed)
        self._progress: Any = trainer.fit_loop.epoch_progress if trainer else None

    def __iter__(self) -> Iterator[tuple[int, int]]:
        # On resuming, workers fetch their first batches before Lightning calls set_epoch.
        if self._progress is not None:
            self.epoch = self._progress.current.processed
        return ((self.epoch, position) for position in super().__iter__())
