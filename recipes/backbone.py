"""Fine-tune a pretrained Hugging Face model on noisy images, and certify it by smoothing."""

from pathlib import Path

import pytorch_lightning as pl
import torch
from _classifier import Classifier, fit
from _cli import run
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForImageClassification

from lightning_robust import (
    Certificate,
    NoiseTraining,
    SmoothedModule,
    Threat,
    TrackedRun,
    certify_network,
    load_mnist,
    mlflow_logger,
)


class Pretrained(nn.Module):
    """An ImageNet model with a new head, for grey images in [0, 1].

    Resizing and normalising are inside, so that noise and threat are about the raw pixels.
    """

    def __init__(self, name: str, classes: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.model = AutoModelForImageClassification.from_pretrained(
            name, num_labels=classes, ignore_mismatched_sizes=True
        ).train()  # It is loaded in eval mode, and a Trainer would leave it there.
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.interpolate(x, self.side, mode="bilinear")
        return self.model((x - self.mean) / self.std).logits


def main(
    data_dir: str | None = None,
    fashion: bool = False,
    backbone: str = "microsoft/resnet-18",
    side: int = 32,
    sigma: float = 0.5,
    radius: float = 0.5,
    alpha: float = 0.001,
    samples: int = 1000,
    train_size: int = 30_000,
    held_out_size: int = 1000,
    epochs: int = 1,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    checkpoint: Path | None = None,
    seed: int = 0,
) -> Certificate:
    """Fine-tune a backbone, and log a certificate of its worst-case risk to MLflow.

    It needs the package `transformers`.

    Args:
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        fashion: Use Fashion-MNIST.
        backbone: An image model's name on the Hugging Face Hub, or its folder.
        side: The width and height at which the backbone sees an image.
        sigma: The noise's standard deviation, for pixels in [0, 1].
        radius: The L2 radius to certify.
        alpha: The probability that one image is falsely proved. The certificate pays for it.
        samples: The most noisy copies that one image may take.
        train_size: How many training images to learn from.
        held_out_size: How many test images, drawn at random, to certify on.
        epochs: The number of epochs.
        batch_size: The images in one step.
        learning_rate: The peak of AdamW's rate.
        checkpoint: A file to save after each epoch. If it exists, training goes on from there.
        seed: It decides everything random.
    """
    settings = dict(locals())
    pl.seed_everything(seed, verbose=False)
    train_set, test_set = load_mnist(data_dir, fashion=fashion)
    train, held_out = draw(train_set, train_size), draw(test_set, held_out_size)
    module = Classifier(Pretrained(backbone, 10, side), learning_rate)
    smoothed = SmoothedModule(module, sigma, alpha, samples=samples, seed=seed)
    threat, noise = Threat("l2", radius), NoiseTraining(sigma, seed=seed)
    logger = mlflow_logger("backbone")
    with TrackedRun(logger, model_kind=f"smoothed {backbone}", seed=seed):
        logger.log_hyperparams(settings)
        fit(module, train, batch_size, checkpoint, noise, max_epochs=epochs, logger=logger)
        certificate = certify_network(smoothed, held_out, threat, logger=logger)
    print(certificate)
    return certificate


def draw(images: TensorDataset, count: int) -> TensorDataset:
    if not 0 < count <= len(images):
        raise ValueError(f"cannot draw {count:,} of {len(images):,} images.")
    return TensorDataset(*images[torch.randperm(len(images))[:count]])


if __name__ == "__main__":
    run(main)
