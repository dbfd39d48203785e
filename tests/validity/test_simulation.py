"""The quick, seeded part of `make validity`."""

import pytest

from tests.validity import sharp
from tests.validity.faults import FAULTS, ROOT
from tests.validity.simulation import DELTA, monte_carlo_violations, simulate

REPETITIONS = {"a shift of 2 at the budget": 150, "the best of 20 rough voters": 12}


@pytest.mark.slow
def test_every_form_of_the_exact_vote_holds_after_real_training():
    totals = simulate(2)
    assert len(totals) == 14
    for counts in totals.values():
        assert (
            max(counts["vote_violations"], counts["voter_violations"])
            <= DELTA * counts["not_vacuous"]
        )
    assert totals["averaged", "kl", "hard"]["voter_bound"] / 2 < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", sharp.SHARP)
def test_sharp_bounds_fail_at_most_as_delta_allows(name):
    repetitions = REPETITIONS.get(name, 8)
    bounds, false = sharp.count(name, repetitions)
    assert bounds == repetitions
    assert false <= sharp.allowed(bounds)


@pytest.mark.slow
@pytest.mark.parametrize("draws", [12, 240])
def test_the_monte_carlo_bound_alone(draws):
    assert monte_carlo_violations(draws, 100, 0.15) <= 15


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_still_has_its_place_in_the_source(name):
    path, original, *_ = FAULTS[name]
    assert (ROOT / "lightning_robust" / path).read_text().count(original) == 1
