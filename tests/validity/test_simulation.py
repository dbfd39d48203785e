"""The quick, seeded part of `make validity`."""

import pytest

from tests.validity.faults import FAULTS, ROOT
from tests.validity.simulation import DELTA, SCENARIOS, monte_carlo_violations, simulate


@pytest.mark.parametrize("name", SCENARIOS)
def test_bounds_fail_no_more_often_than_delta(name):
    totals = simulate(SCENARIOS[name], 4)
    assert len(totals) == 14
    for counts in totals.values():
        assert max(counts["vote_violations"], counts["voter_violations"]) <= DELTA * 4
    tightest = totals["averaged", "kl", "hard"]
    if name == "overfitted":
        assert tightest["empirical"] / 4 < 0.05 < 0.4 < tightest["true_voter"] / 4
    else:
        assert tightest["voter_bound"] / 4 < 0.3


@pytest.mark.parametrize("draws", [12, 240])
def test_the_monte_carlo_bound_alone(draws):
    assert monte_carlo_violations(draws, 100, 0.15) <= 15


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_still_has_its_place_in_the_source(name):
    path, original, _ = FAULTS[name]
    assert (ROOT / "lightning_robust" / path).read_text().count(original) == 1
