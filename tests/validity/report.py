"""`make validity`: simulate the certificates, and fail if a guarantee does."""

import logging
import sys
import warnings

from jsonargparse import auto_cli

from tests.validity import sharp
from tests.validity.faults import FAULTS, first_failure
from tests.validity.simulation import DELTA, monte_carlo_violations, simulate


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *cells):
    print(f"\n{title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def main(repetitions: int = 200):
    """Simulate the guarantees, then plant faults.

    Args:
        repetitions: How often each sharp simulation runs. The whole pipeline runs a tenth as often.
    """
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    good = True
    header(
        f"Sharp: {repetitions} repetitions at delta {sharp.DELTA}",
        "setting",
        "bounds below 1",
        "false",
    )
    for name in sharp.SHARP:
        bounds, false = sharp.count(name, repetitions)
        row(name, bounds, false)
        good &= bounds > 0 and false <= sharp.allowed(bounds)

    runs, means = max(1, repetitions // 10), ["empirical", "true_voter", "voter_bound"]
    counts = ["not_vacuous", "vote_violations", "voter_violations"]
    header(
        f"Trained: {runs} repetitions at delta {DELTA}", "risk", "form", "voters", *counts, *means
    )
    for key, totals in simulate(runs).items():
        bounds, *false = (totals[name] for name in counts)
        row(*key, bounds, *false, *(f"{totals[figure] / runs:.3f}" for figure in means))
        good &= bounds > 0 and max(false) <= sharp.allowed(bounds, DELTA)

    header(f"Monte Carlo alone: {5 * repetitions} repetitions at delta 0.15", "draws", "violations")
    for draws in (12, 60, 240):
        violations = monte_carlo_violations(draws, 5 * repetitions, 0.15)
        row(draws, violations)
        good &= violations <= 0.15 * 5 * repetitions

    header("Planted faults", "fault", "first test that fails")
    for name, fault in FAULTS.items():
        row(name, failure := first_failure(fault))
        good &= failure is not None
    sys.exit(0 if good else "A guarantee failed, or a fault went unnoticed.")


if __name__ == "__main__":
    auto_cli(main)
