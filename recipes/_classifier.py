"""An ordinary Lightning classifier, which knows nothing of robustness, and its data and fit."""

import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from _cifar import cropped_and_flipped
from _networks import SoftThreshold
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample
from torch.optim.lr_scheduler import MultiStepLR, OneCycleLR
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import TrackedRun, Verdicts, load_mnist


class Classifier(pl.LightningModule):
    """Trains `net` with AdamW, on images that are moved a little.

    Args:
        net: The network.
        learning_rate: The peak of a one-cycle schedule, or with `milestones` the first rate.
        weight_decay: AdamW's.
        jitter: The strength of `jittered`.
        beta2: AdamW's.
        crop: Use `cropped_and_flipped`.
        l1: The weight of the L1 norm of the dense and convolutional weights in the loss.
        milestones: The epochs at which the rate falls to a fifth.
        averaged_epochs: `settle` averages the weights after so many last epochs.
    """

    def __init__(
        self,
        net: nn.Module,
        learning_rate: float,
        weight_decay: float = 0.05,
        jitter: float = 0.0,
        *,
        beta2: float = 0.999,
        crop: bool = False,
        l1: float = 0.0,
        milestones: Sequence[int] = (),
        averaged_epochs: int = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="net")
        self.net = net.to(memory_format=torch.channels_last)
        self._last_weights: list[list[Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def on_after_batch_transfer(self, batch: list[Tensor], dataloader_idx: int) -> list[Tensor]:
        x, y = batch
        if self.trainer.training and self.hparams["jitter"]:
            x = jittered(x, self.hparams["jitter"])
        if self.trainer.training and self.hparams["crop"]:
            x = cropped_and_flipped(x)
        return [x, y]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        loss = cross_entropy(self(x), y)
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        if not self.hparams["l1"]:
            return loss
        sizes = sum(weight.abs().sum() for weight in self.parameters() if weight.ndim > 1)
        return loss + self.hparams["l1"] * sizes

    def on_train_epoch_end(self) -> None:
        if self.trainer.max_epochs - self.current_epoch <= self.hparams["averaged_epochs"]:
            self._last_weights.append([w.detach().cpu().clone() for w in self.parameters()])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["random"] = torch.get_rng_state()  # For the same batches after resuming.
        checkpoint["last_weights"] = self._last_weights

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        torch.set_rng_state(checkpoint["random"])
        self._last_weights = checkpoint.get("last_weights", [])

    def configure_optimizers(self) -> dict:
        rate, decay = self.hparams["learning_rate"], self.hparams["weight_decay"]
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        betas = 0.9, self.hparams["beta2"]
        optimizer = torch.optim.AdamW(trained, rate, betas, weight_decay=decay, fused=True)
        if self.hparams["milestones"]:
            stairs = MultiStepLR(optimizer, self.hparams["milestones"], gamma=0.2)
            return {"optimizer": optimizer, "lr_scheduler": stairs}
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = OneCycleLR(
            optimizer, rate, steps, pct_start=0.15, anneal_strategy="linear", cycle_momentum=False
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @torch.no_grad()
    def settle(self, data: TensorDataset) -> None:
        """After `fit`: average the last weights, and take BatchNorm's statistics from all data."""
        if not self._last_weights:
            return
        for weight, *values in zip(self.parameters(), *self._last_weights, strict=True):
            weight.copy_(torch.stack(values).mean(0))
        images = data.tensors[0]
        update_bn(images.tensor_split(-(-len(images) // 500)), self.net, self.device)


def mnist_split(
    data_dir: str | None, split: str, every: int = 1
) -> tuple[TensorDataset, tuple[Tensor, ...]]:
    """`held_back` for MNIST."""
    return held_back(*load_mnist(data_dir), split, every)


def held_back(
    train: TensorDataset, test: TensorDataset, split: str, every: int = 1
) -> tuple[TensorDataset, tuple[Tensor, ...]]:
    """The training images, and every n-th of the split's. Validation has the last thirtieth."""
    if every < 1:
        raise ValueError(f"every must be at least 1, but is {every}.")
    cut = len(train) * 29 // 30
    return TensorDataset(*train[:cut]), test[::every] if split == "test" else train[cut::every]


def log_bracket(tracked: TrackedRun, split: str, verdicts: Verdicts) -> None:
    stage, accuracy = "test" if split == "test" else "val", verdicts.correct.double().mean().item()
    tracked.log_metrics(
        {
            f"{stage}/accuracy": accuracy,
            f"{stage}/astuteness_lower": verdicts.lower,
            f"{stage}/astuteness_upper": verdicts.upper,
        }
    )


def fit(
    module: Classifier,
    data: TensorDataset,
    batch_size: int,
    checkpoint: Path | None,
    callback: pl.Callback,
    **settings: Any,
) -> None:
    """Train with these settings of a Trainer. A checkpoint is resumed, and saved each epoch."""
    if not 1 < batch_size <= len(data):
        raise ValueError(f"batch_size must lie between 2 and {len(data):,}, but is {batch_size}.")
    callbacks, resumed = [callback], None
    if checkpoint is not None:
        saver = ModelCheckpoint(checkpoint.parent, checkpoint.stem, enable_version_counter=False)
        saver.FILE_EXTENSION = checkpoint.suffix
        callbacks, resumed = [callback, saver], checkpoint if checkpoint.exists() else None
    trainer = pl.Trainer(
        callbacks=callbacks,
        enable_checkpointing=checkpoint is not None,
        enable_model_summary=False,
        **settings,
    )
    started, cpu = time.monotonic(), time.process_time()
    loader = DataLoader(data, batch_size, shuffle=True, drop_last=True)
    trainer.fit(module, loader, ckpt_path=resumed, weights_only=True)
    print(f"Trained in {time.monotonic() - started:.0f} s ({time.process_time() - cpu:.0f} CPU s).")


def jittered(images: Tensor, strength: float) -> Tensor:
    """Turn, shear, stretch and shift each image, by up to a tenth of its half-width each."""
    change = 0.1 * strength * (2 * torch.rand(len(images), 2, 3) - 1)
    grid = affine_grid((torch.eye(2, 3) + change).to(images), images.shape, align_corners=False)
    # Blending pixels would blur the strokes, which costs more of the margin than it teaches.
    return grid_sample(images, grid, mode="nearest", align_corners=False)


def batch_norm_cnn(
    channels: Sequence[int],
    hidden: int,
    threshold: bool = False,
    shape: Sequence[int] = (1, 28, 28),
    gray_kernel: int = 5,
) -> nn.Module:
    """Convolutions that each halve a square image, and one dense layer, all with BatchNorm.

    With `threshold`, each pixel is first pushed to black or white. `gray_kernel` is the side of
    the first kernel on an image with one channel.
    """
    layers: list[nn.Module] = [SoftThreshold()] if threshold else []
    side = shape[1]
    for before, after in pairwise((shape[0], *channels)):
        kernel = 3 if side % 2 else gray_kernel if before == 1 else 4
        layers += [nn.Conv2d(before, after, kernel, 2, (kernel - 1) // 2, bias=False)]
        layers += [nn.BatchNorm2d(after), nn.ReLU()]
        side = (side + 1) // 2
    dense = [nn.Linear(channels[-1] * side**2, hidden, bias=False), nn.BatchNorm1d(hidden)]
    return nn.Sequential(*layers, nn.Flatten(), *dense, nn.ReLU(), nn.Linear(hidden, 10))


def cnn7(shape: Sequence[int]) -> nn.Module:
    """The network of Shi et al. (2021), on which certified training is compared."""
    layers: list[nn.Module] = []
    for place, (before, after) in enumerate(pairwise((shape[0], 64, 64, 128, 128, 128))):
        layers += [nn.Conv2d(before, after, 3, 2 if place == 2 else 1, 1, bias=False)]
        layers += [nn.BatchNorm2d(after), nn.ReLU()]
    dense = [nn.Linear(128 * (shape[1] // 2) ** 2, 512, bias=False), nn.BatchNorm1d(512)]
    return nn.Sequential(*layers, nn.Flatten(), *dense, nn.ReLU(), nn.Linear(512, 10))
