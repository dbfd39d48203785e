"""Certify a vote on scikit-learn's handwritten digits. It needs no download."""

import torch
from _cli import run
from _digits import small_digits
from _networks import mlp

from lightning_robust import Certificate, Threat, certify, fit_and_certify, mlflow_logger
from lightning_robust.results.rounding import rounded_up


def main(radius: float = 0.05, epochs: int = 100, seed: int = 0) -> Certificate:
    """Train a prior and a posterior on all ten digits, and bound the vote's adversarial risk.

    Args:
        radius: The L∞ radius, for pixels in [0, 1].
        epochs: The prior's epochs.
        seed: It decides the split, the initial weights and all else.
    """
    torch.manual_seed(seed)
    train_set, test_set = small_digits()
    logger = mlflow_logger("demo", run_name=f"digits, L∞ {radius:g}")

    result = fit_and_certify(
        mlp(64, 10),
        train_set,
        test_set,
        Threat("linf", radius, bounds=(0, 1)),
        bound_size=600,
        prior_epochs=epochs,
        prior_kwargs={"pick_last": 1, "learning_rate": 0.01},
        seed=seed,
        logger=logger,
        trainer_kwargs={"enable_progress_bar": False},
    )
    averaged, tested = result.certificate, result.test_risks
    worst = certify(result.posterior, result.data, risk="worst_case", seed=seed, logger=logger)

    print(f"{result}\n\nRisk under {worst.threat}. Each upper bound holds with probability 0.95.")
    print(f"{'':50}{'vote':>8}{'one voter':>11}{'prior mean':>12}")
    for title, c in (("worst case, any attack", worst), ("averaged, PGD_U on the prior", averaged)):
        vote, voter, mean = map(rounded_up, (c.bound, c.voter_bound, c.baseline.bound))
        print(f"{title + ' (upper bound)':50}{vote:>8}{voter:>11}{mean:>12}")
    print(f"{'white-box attack on the vote (test estimate)':50}{tested.white_box:8.4f}")
    print(
        f"\nOpen the run: make ui  (mlflow ui --backend-store-uri {logger.experiment.tracking_uri})"
    )
    return averaged


if __name__ == "__main__":
    run(main)
