"""Train an ordinary image classifier with CertifiedTraining, and prove how robust it is."""

from pathlib import Path
from typing import Literal

import pytorch_lightning as pl
import torch
from _cifar import load_cifar
from _classifier import Classifier, batch_norm_cnn, cnn7, fit, held_back, log_bracket
from _cli import run
from _sparse import fold, make_sparse

from lightning_robust import (
    CertifiedTraining,
    Threat,
    TrackedRun,
    Verdicts,
    load_mnist,
    mlflow_logger,
    verify,
)


def main(
    data_dir: str | None = None,
    dataset: Literal["mnist", "cifar10"] = "mnist",
    radius: float = 0.1,
    method: Literal["ibp", "sabr", "mtl-ibp"] = "ibp",
    box_share: float = 0.7,
    interval_weight: float = 0.1,
    attack_steps: int = 1,
    attack_overshoot: float = 1.0,
    overshoot: float = 1.5,
    ramp: float = 0.3,
    clean_weight: float = 0.0,
    initialize: bool = True,
    sparse: bool = False,
    spread: float = 0.01,
    network: Literal["small", "cnn7"] = "small",
    threshold: bool = False,
    channels: tuple[int, ...] = (16, 32, 64),
    hidden: int = 128,
    gray_kernel: Literal[3, 5] = 5,
    epochs: int = 2,
    batch_size: int = 128,
    learning_rate: float = 5e-3,
    milestones: tuple[int, ...] = (),
    weight_decay: float = 0.05,
    beta2: float = 0.999,
    l1: float = 0.0,
    averaged_epochs: int = 0,
    jitter: float = 0.0,
    verifier: Literal["intervals", "linear", "branch"] = "linear",
    time_budget: float | None = None,
    examples: int | None = None,
    split: Literal["validation", "test"] = "validation",
    checkpoint: Path | None = None,
    seed: int = 0,
) -> Verdicts:
    """Train a CNN with BatchNorm for proofs under L∞, and log its bracket to MLflow.

    Args:
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded. For CIFAR-10, a
            folder with train/<class>/*.png and test/<class>/*.png.
        dataset: CIFAR-10's training images are shifted and mirrored at random.
        radius: The L∞ radius, for pixels in [0, 1].
        method: As for `CertifiedTraining`.
        box_share: As for `CertifiedTraining`.
        interval_weight: As for `CertifiedTraining`.
        attack_steps: As for `CertifiedTraining`.
        attack_overshoot: As for `CertifiedTraining`.
        overshoot: As for `CertifiedTraining`.
        ramp: As for `CertifiedTraining`.
        clean_weight: As for `CertifiedTraining`.
        initialize: As for `CertifiedTraining`.
        sparse: In place of that, start each unit as a copy of one input, and train the weights as
            signed squares. Far fewer units die.
        spread: With `sparse`, the sum of the sizes of a unit's other weights at the start.
        network: "small" has the next four settings. "cnn7" is the literature's, and needs a GPU.
        threshold: Begin with a steep sigmoid, which pushes each pixel to black or white.
        channels: Those of the convolutions that each halve the image.
        hidden: The units of the dense layer.
        gray_kernel: The side of the first kernel on MNIST.
        epochs: The number of epochs.
        batch_size: The images in one step.
        learning_rate: The peak of AdamW's rate.
        milestones: In place of one cycle, the epochs at which the rate falls to a fifth.
        weight_decay: AdamW's.
        beta2: AdamW's.
        l1: The weight of the weights' L1 norm in the loss.
        averaged_epochs: Average the weights after so many last epochs, and then take BatchNorm's
            statistics from the whole training set.
        jitter: How far training images are turned, stretched and shifted. 1 is about 6°.
        verifier: The `method` of `verify`.
        time_budget: The seconds of `verify`.
        examples: Measure only the first so many images.
        split: The images to measure: a thirtieth of the training set, kept aside, or the test set.
        checkpoint: A file to save after each epoch. If it exists, training goes on from there.
        seed: It decides everything random.
    """
    settings = dict(locals())
    if examples is not None and examples < 1:
        raise ValueError(f"examples must be at least 1, but is {examples}.")
    sets = load_cifar(data_dir) if dataset == "cifar10" else load_mnist(data_dir)
    train, measured = held_back(*sets, split)
    x, y = (part[:examples] for part in measured)
    threat = Threat("linf", radius, bounds=(0, 1))
    pl.seed_everything(seed, verbose=False)
    shape = x.shape[1:]
    if network == "cnn7":
        net = cnn7(shape)
    else:
        net = batch_norm_cnn(channels, hidden, threshold, shape, gray_kernel)
    if sparse:
        make_sparse(net, spread)
    module = Classifier(
        net,
        learning_rate,
        weight_decay,
        jitter,
        beta2=beta2,
        crop=dataset == "cifar10",
        l1=l1,
        milestones=milestones,
        averaged_epochs=averaged_epochs,
    )
    defense = CertifiedTraining(
        threat,
        method,
        box_share=box_share,
        interval_weight=interval_weight,
        attack_steps=attack_steps,
        attack_overshoot=attack_overshoot,
        overshoot=overshoot,
        ramp=ramp,
        clean_weight=clean_weight,
        initialize=initialize and not sparse,
        seed=seed,
    )
    logger = mlflow_logger("certified-training")
    with TrackedRun(logger, threat=threat, model_kind="CNN", data=(x, y), seed=seed) as tracked:
        logger.log_hyperparams(settings)
        options = {"max_epochs": epochs, "gradient_clip_val": 10, "logger": logger}
        fit(module, train, batch_size, checkpoint, defense, **options)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        module.to(device).settle(train)
        fold(net)
        verdicts = verify(module, x.to(device), y, threat, method=verifier, time_budget=time_budget)
        log_bracket(tracked, split, verdicts)
    print(verdicts)
    return verdicts


if __name__ == "__main__":
    run(main)
