"""Propositions 3 and 4 of Viallard et al.: how the three risks relate."""

from collections import Counter
from fractions import Fraction

import torch
from _cli import run
from _digits import small_digits
from _networks import mlp

from lightning_robust import Threat, Uniform, evaluate_vote, fit_and_certify, mlflow_logger


def proposition4(aim: Fraction) -> tuple[Fraction, Fraction, Fraction]:
    """The exact worst-case risk, TV(Π‖Δ) and averaged risk of a threshold on six points.

    x is uniform on 0…5, and its label and the classifier's are x ≥ 3. The ball is {-1, 0, 1}.
    ω steps towards the threshold with probability `aim`, and else stays put.
    """
    worst, drawn = Counter(), Counter()
    for x in range(6):
        label = x >= 3
        towards = x - 1 if label else x + 1
        worst[towards, label] += Fraction(1, 6)
        drawn[towards, label] += aim / 6
        drawn[x, label] += (1 - aim) / 6

    def risk(distribution: Counter) -> Fraction:
        return sum(mass for (x, label), mass in distribution.items() if (x >= 3) != label)

    tv = sum(abs(worst[point] - drawn[point]) for point in {*worst, *drawn}) / 2
    return risk(worst), tv, risk(drawn)


def main(radius: float = 0.15, epochs: int = 30, n: int = 100, seed: int = 0) -> list[list[float]]:
    """Show Proposition 3 on scikit-learn's digits, and Proposition 4 on a finite example.

    Args:
        radius: The L∞ radius.
        epochs: The prior's epochs.
        n: The most perturbations for each example.
        seed: It decides everything random.
    """
    torch.manual_seed(seed)
    threat, logger = Threat("linf", radius, bounds=(0, 1)), mlflow_logger("propositions")
    result = fit_and_certify(
        mlp(64, 10, hidden=64),
        *small_digits(),
        threat,
        risk="averaged",
        prior_epochs=epochs,
        n=n,
        draws=5000,
        seed=seed,
        logger=logger,
        prior_kwargs={"learning_rate": 0.01},
        trainer_kwargs={"enable_progress_bar": False},
    )
    uniform = evaluate_vote(result.posterior, result.data, Uniform(threat), n=n, seed=seed)
    counts, rows = [k for k in (3, 10, 30) if k < n] + [n], []
    print(f"Proposition 3: the vote's test risks (estimates) under {threat}.")
    print(
        f"{'':8}",
        *(f"{t:>10}" for t in ["averaged", *(f"max of {k}" for k in counts), "white-box"]),
    )
    for name, risks in (("UNIF", uniform), ("PGD_U", result.test_risks)):
        maxima = [risks.averaged_max_by_n[k - 1] for k in counts]
        rows.append([risks.averaged, *maxima, risks.white_box])
        print(f"{name:8}", *(f"{value:10.4f}" for value in rows[-1]))

    print("\nProposition 4, exactly: worst case - TV ≤ averaged ≤ worst case.")
    for aim in (Fraction(0), Fraction(1, 2), Fraction(9, 10), Fraction(1)):
        worst, tv, averaged = proposition4(aim)
        print(f"  ω aims with probability {aim}: {worst} - {tv} ≤ {averaged} ≤ {worst}")
    return rows


if __name__ == "__main__":
    run(main)
