"""Train an ordinary MNIST module with NoiseTraining, and prove an L2 radius by smoothing."""

from pathlib import Path
from typing import Literal

import pytorch_lightning as pl
from _classifier import Classifier, batch_norm_cnn, fit, log_bracket, mnist_split
from _cli import run

from lightning_robust import (
    NoiseTraining,
    SmoothedModule,
    Threat,
    TrackedRun,
    Verdicts,
    mlflow_logger,
    verify,
)


def main(
    data_dir: str | None = None,
    sigma: float = 0.5,
    radius: float = 1.0,
    alpha: float = 0.001,
    samples: int = 100_000,
    consistency: float = 5.0,
    channels: tuple[int, ...] = (24, 48, 96),
    hidden: int = 192,
    epochs: int = 20,
    batch_size: int = 128,
    learning_rate: float = 3e-3,
    jitter: float = 0.5,
    split: Literal["validation", "test"] = "validation",
    every: int = 20,
    checkpoint: Path | None = None,
    seed: int = 0,
) -> Verdicts:
    """Train a CNN on noisy images, and log the bracket of its smoothed classifier to MLflow.

    Args:
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        sigma: The noise's standard deviation, for pixels in [0, 1].
        radius: The L2 radius to prove.
        alpha: The probability that one image's verdict is wrong.
        samples: The most noisy copies that one image may take.
        consistency: As for `NoiseTraining`. With 0, the noise is plain.
        channels: Those of the convolutions that each halve the image.
        hidden: The units of the dense layer.
        epochs: The number of epochs.
        batch_size: The images in one step.
        learning_rate: The peak of AdamW's rate.
        jitter: How far training images are turned, stretched and shifted. 1 is about 6°.
        split: The images to measure: a thirtieth of the training set, kept aside, or the test set.
        every: Measure only every n-th of them.
        checkpoint: A file to save after each epoch. If it exists, training goes on from there.
        seed: It decides everything random.
    """
    settings = dict(locals())
    train, (x, y) = mnist_split(data_dir, split, every)
    threat = Threat("l2", radius)
    pl.seed_everything(seed, verbose=False)
    module = Classifier(batch_norm_cnn(channels, hidden), learning_rate, jitter=jitter)
    smoothed = SmoothedModule(module, sigma, alpha, samples=samples, seed=seed)
    noise = NoiseTraining(sigma, consistency=consistency, seed=seed)
    logger, kind = mlflow_logger("smoothing"), "smoothed CNN"
    with TrackedRun(logger, threat=threat, model_kind=kind, data=(x, y), seed=seed) as tracked:
        logger.log_hyperparams(settings)
        fit(module, train, batch_size, checkpoint, noise, max_epochs=epochs, logger=logger)
        verdicts = verify(smoothed, x, y, threat)
        log_bracket(tracked, split, verdicts)
    print(verdicts)
    return verdicts


if __name__ == "__main__":
    run(main)
