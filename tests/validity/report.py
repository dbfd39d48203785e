"""`make validity`: print the tables of docs/validity.md, and fail if a guarantee does."""

import logging
import sys
import warnings

from jsonargparse import auto_cli

from tests.validity.faults import FAULTS, failing_tests
from tests.validity.simulation import DELTA, SCENARIOS, monte_carlo_violations, simulate


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *cells):
    print(f"\n{title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def main(repetitions: int = 200):
    """Simulate the guarantees, then plant faults.

    Args:
        repetitions: How often the whole pipeline runs in each scenario.
    """
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    good = True
    for name, scenario in SCENARIOS.items():
        means = ["empirical", "true_voter", "voter_bound"]
        columns = ["risk", "form", "voters", "vote violations", "voter violations", *means]
        header(f"{name}: {repetitions} repetitions at delta {DELTA}", *columns)
        for key, totals in simulate(scenario, repetitions).items():
            counts = totals["vote_violations"], totals["voter_violations"]
            row(*key, *counts, *(f"{totals[figure] / repetitions:.3f}" for figure in means))
            good &= max(counts) <= DELTA * repetitions

    header(f"Monte Carlo alone: {5 * repetitions} repetitions at delta 0.15", "draws", "violations")
    for draws in (12, 60, 240):
        violations = monte_carlo_violations(draws, 5 * repetitions, 0.15)
        row(draws, violations)
        good &= violations <= 0.15 * 5 * repetitions

    header("Planted faults", "fault", "failing tests", "of them simulations")
    for fault in (None, *FAULTS):
        failed = failing_tests(fault)
        row(fault or "none", len(failed), sum("validity" in test for test in failed))
        good &= bool(failed) == (fault is not None)
    sys.exit(0 if good else "A guarantee failed, or a fault went unnoticed.")


if __name__ == "__main__":
    auto_cli(main)
