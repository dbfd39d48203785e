"""Train an ordinary MNIST module with CertifiedTraining, and prove how robust it is."""

from pathlib import Path
from typing import Literal

import pytorch_lightning as pl
from _classifier import Classifier, batch_norm_cnn, fit, log_bracket, mnist_split
from _cli import run

from lightning_robust import CertifiedTraining, Threat, TrackedRun, Verdicts, mlflow_logger, verify


def main(
    data_dir: str | None = None,
    radius: float = 0.1,
    method: Literal["ibp", "sabr"] = "ibp",
    box_share: float = 0.7,
    overshoot: float = 1.5,
    ramp: float = 0.3,
    clean_weight: float = 0.0,
    initialize: bool = True,
    threshold: bool = False,
    channels: tuple[int, ...] = (16, 32, 64),
    hidden: int = 128,
    epochs: int = 2,
    batch_size: int = 128,
    learning_rate: float = 5e-3,
    jitter: float = 0.0,
    verifier: Literal["intervals", "linear", "branch"] = "linear",
    split: Literal["validation", "test"] = "validation",
    checkpoint: Path | None = None,
    seed: int = 0,
) -> Verdicts:
    """Train a CNN with BatchNorm for proofs under L∞, and log its bracket to MLflow.

    Args:
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        radius: The L∞ radius, for pixels in [0, 1].
        method: As for `CertifiedTraining`.
        box_share: As for `CertifiedTraining`.
        overshoot: As for `CertifiedTraining`.
        ramp: As for `CertifiedTraining`.
        clean_weight: As for `CertifiedTraining`.
        initialize: As for `CertifiedTraining`.
        threshold: Begin with a steep sigmoid, which pushes each pixel to black or white.
        channels: Those of the convolutions that each halve the image.
        hidden: The units of the dense layer.
        epochs: The number of epochs.
        batch_size: The images in one step.
        learning_rate: The peak of AdamW's rate.
        jitter: How far training images are turned, stretched and shifted. 1 is about 6°.
        verifier: The `method` of `verify`.
        split: The images to measure: a thirtieth of the training set, kept aside, or the test set.
        checkpoint: A file to save after each epoch. If it exists, training goes on from there.
        seed: It decides everything random.
    """
    settings = dict(locals())
    train, (x, y) = mnist_split(data_dir, split)
    threat = Threat("linf", radius, bounds=(0, 1))
    pl.seed_everything(seed, verbose=False)
    module = Classifier(batch_norm_cnn(channels, hidden, threshold), learning_rate, jitter=jitter)
    defense = CertifiedTraining(
        threat,
        method,
        box_share=box_share,
        overshoot=overshoot,
        ramp=ramp,
        clean_weight=clean_weight,
        initialize=initialize,
        seed=seed,
    )
    logger = mlflow_logger("certified-training")
    with TrackedRun(logger, threat=threat, model_kind="CNN", data=(x, y), seed=seed) as tracked:
        logger.log_hyperparams(settings)
        options = {"max_epochs": epochs, "gradient_clip_val": 10, "logger": logger}
        fit(module, train, batch_size, checkpoint, defense, **options)
        verdicts = verify(module, x, y, threat, method=verifier)
        log_bracket(tracked, split, verdicts)
    print(verdicts)
    return verdicts


if __name__ == "__main__":
    run(main)
