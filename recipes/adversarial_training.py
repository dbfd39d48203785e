"""Train an ordinary MNIST module with and without AdversarialTraining, and compare the runs."""

import pytorch_lightning as pl
import torch
from _cli import run
from _networks import small_cnn
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from lightning_robust import (
    PGD,
    AdversarialTraining,
    AttackCallback,
    Threat,
    TrackedRun,
    load_mnist,
    mlflow_logger,
    rounded_up,
)


class Classifier(pl.LightningModule):
    """A module that knows nothing about robustness."""

    def __init__(self) -> None:
        super().__init__()
        self.net = small_cnn(10)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self._loss("train", *batch)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._loss("val", *batch)

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self._loss("test", *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3)

    def _loss(self, stage: str, x: Tensor, y: Tensor) -> Tensor:
        loss = nn.functional.cross_entropy(self(x), y)
        self.log(f"{stage}/loss", loss)
        return loss


def main(
    data_dir: str | None = None,
    radius: float = 0.2,
    epochs: int = 3,
    train_size: int = 20_000,
    val_size: int = 250,
    test_size: int = 2_000,
    seed: int = 0,
) -> dict[str, dict[str, float]]:
    """Train the same network twice, and attack both. Each is a run of one MLflow experiment.

    Args:
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        radius: The L∞ radius, for pixels in [0, 1].
        epochs: The number of epochs. The radius warms up during the first.
        train_size: How many training images to learn from.
        val_size: How many further training images to attack after each epoch.
        test_size: How many test images to attack at the end.
        seed: It decides the initial weights and the order of the batches.
    """
    train_set, test_set = load_mnist(data_dir)
    if min(train_size, val_size) < 1 or train_size + val_size > len(train_set):
        raise ValueError(
            f"train_size and val_size must be positive and share {len(train_set):,} images."
        )
    if not 0 < test_size <= len(test_set):
        raise ValueError(f"test_size must lie between 1 and {len(test_set):,}.")
    train = DataLoader(Subset(train_set, range(train_size)), batch_size=64, shuffle=True)
    val = DataLoader(Subset(train_set, range(train_size, train_size + val_size)), batch_size=250)
    test = DataLoader(Subset(test_set, range(test_size)), batch_size=250)
    threat = Threat("linf", radius, bounds=(0, 1))

    results = {}
    defense = AdversarialTraining(PGD(threat, steps=7), warmup_epochs=1)
    for name, defenses in (("plain", []), ("adversarial", [defense])):
        pl.seed_everything(seed, verbose=False)
        logger = mlflow_logger("adversarial-training", run_name=name, log_model=True)
        logger.log_hyperparams({"training": name, "epochs": epochs, "train_size": train_size})
        callbacks = [AttackCallback(threat), *defenses]
        trainer = pl.Trainer(
            max_epochs=epochs, logger=logger, callbacks=callbacks, enable_model_summary=False
        )
        module = Classifier()
        with TrackedRun(logger, model_kind=f"{name} CNN", data=train_set[:train_size], seed=seed):
            trainer.fit(module, train, val)
            results[name] = dict(trainer.test(module, test, verbose=False)[0])

    print(f"\n{test_size:,} test images, {threat}")
    print(f"{'training':14}{'accuracy':>10}{'astuteness (upper bound)':>27}")
    for name, figures in results.items():
        # Lightning rounds a logged share to float32, and its count of images is exact.
        upper = rounded_up(round(figures["test/astuteness_upper"] * test_size) / test_size)
        print(f"{name:14}{figures['test/accuracy']:10.4f}{upper:>27}")
    print(f"\nCompare the runs: mlflow ui --backend-store-uri {logger.experiment.tracking_uri}")
    return results


if __name__ == "__main__":
    run(main)
