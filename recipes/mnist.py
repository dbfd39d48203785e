"""Certify a vote on MNIST or Fashion-MNIST, with the paper's split."""

from functools import partial
from pathlib import Path
from typing import Literal

import torch
from _cli import run
from _digits import jitter, parse_classes
from _networks import NETWORKS

from lightning_robust import (
    Certificate,
    IntervalTraining,
    PacBayesDataModule,
    Threat,
    certify,
    fit_and_certify,
    load_mnist,
    mlflow_logger,
)

Risk = Literal["averaged", "averaged_max", "worst_case"]


def main(
    digits: str = "1v7",
    data_dir: Path | None = None,
    fashion: bool = False,
    radius: float = 0.1,
    risks: tuple[Risk, ...] = ("worst_case",),
    network: Literal["small", "thresholded", "madry", "dense"] = "small",
    epochs: int = 30,
    overshoot: float = 1.4,
    ramp: float = 0.3,
    clean_weight: float = 0.5,
    augmentation: float = 0.8,
    learning_rate: float = 3e-3,
    batch_size: int = 64,
    variance: tuple[float, ...] = (1e-8,),
    bound_size: int = 5000,
    draws: int = 20_000,
    test_examples: int = 2500,
    tried: int = 1,
    seed: int = 0,
    vote: Literal["drawn", "exact"] = "drawn",
    method: Literal["intervals", "linear", "branch"] | None = None,
    kl_budget: float | None = None,
    norm: Literal["linf", "l2"] = "linf",
    pilot: bool = False,
    exact_risks: tuple[Risk, ...] = (),
) -> list[Certificate]:
    """Train the prior with intervals, then the posterior, and bound the vote's risk.

    The averaged risks are against PGD_U with 20 steps, noise 0.01 and n = 50. delta is 0.05.

    Args:
        digits: A pair of classes such as 4v9, or "all".
        data_dir: The folder of the IDX files. Without it they are downloaded.
        fashion: Use Fashion-MNIST.
        radius: The threat's radius.
        risks: The risks to certify. The posterior trains for the first.
        network: "thresholded" first pushes each pixel to black or white. "madry" is the paper's,
            which is 13 times slower. "dense" has one hidden layer, and suits L2.
        epochs: The prior's epochs. The last is the only candidate.
        overshoot: Train at this multiple of the radius.
        ramp: The share of training over which the radius grows.
        clean_weight: The weight of the clean loss after that.
        augmentation: The strength of the random turns and shifts on S′.
        learning_rate: The prior's.
        batch_size: For both stages.
        variance: The values of λ to search, which T counts.
        bound_size: m. The rest of the training set is the prior's.
        draws: The Monte Carlo draws of each certificate for the exact vote.
        test_examples: The most examples that the vote is tested on.
        tried: How many settings you compare on S, which T counts.
        seed: It decides everything random.
        vote: "drawn" is the vote of 25 networks that you deploy, and "exact" is the paper's.
        method: The verifier of the worst case. The drawn vote's default is "linear".
        kl_budget: How far the posterior may move. The drawn vote's default is 0.02.
        norm: The threat's norm.
        pilot: Leave out S and the test set, and certify on a part of S′ that is a third of S's
            size. Settings that are chosen in this way cost the real certificate nothing.
        exact_risks: Also certify these risks of the same posterior's exact vote.
    """
    torch.manual_seed(seed)
    classes = parse_classes(digits)
    threat = Threat(norm, radius, bounds=(0, 1))
    train, test = load_mnist(data_dir, classes=classes, fashion=fashion)
    if pilot:
        train = PacBayesDataModule(train, bound_size=bound_size, seed=seed).prior_set
        test = None
        bound_size //= 3
    name = f"{digits}, {'L∞' if norm == 'linf' else 'L2'} {radius:g}{', pilot' if pilot else ''}"
    logger = mlflow_logger("fashion" if fashion else "mnist", run_name=name)
    augment = partial(jitter, strength=augmentation) if augmentation else None
    shared = {"draws": draws, "seed": seed, "logger": logger}
    asked = shared | {"vote": vote, "method": method}
    result = fit_and_certify(
        NETWORKS[network](len(classes)),
        train,
        test,
        threat,
        risk=risks[0],
        bound_size=bound_size,
        variance=variance,
        defense=IntervalTraining(threat, overshoot, ramp, clean_weight),
        prior_epochs=epochs,
        posterior_epochs=1,
        test_examples=test_examples,
        kl_budget=kl_budget,
        data_kwargs={"batch_size": batch_size, "augment": augment},
        prior_kwargs={"pick_last": 1, "learning_rate": learning_rate, "tried": tried},
        posterior_kwargs={"vote_size": 25},
        **asked,
    )
    others = [certify(result.posterior, result.data, risk=risk, **asked) for risk in risks[1:]]
    for risk in exact_risks:
        others.append(certify(result.posterior, result.data, risk=risk, vote="exact", **shared))
    print(result, *others, sep="\n\n")
    return [result.certificate, *others]


if __name__ == "__main__":
    run(main)
