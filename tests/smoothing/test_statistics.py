import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest, norm

from lightning_robust.smoothing.statistics import RadiusTest, clear_winners, lower_radius


def chance_of_a_proof(test, rate, samples):
    """Exact, for someone who looks after every sample and never gives up."""
    alive, total = np.ones(1), 0.0
    for seen in range(1, samples + 1):
        alive = np.convolve(alive, [1 - rate, rate])
        proved = test.proves(np.arange(seen + 1), seen)
        total, alive = total + alive[proved].sum(), np.where(proved, 0, alive)
    return total


@pytest.mark.parametrize(("deviations", "alpha"), [(0, 0.05), (1, 0.001), (2, 0.2)])
def test_the_exact_chance_of_a_false_proof_is_just_below_alpha(deviations, alpha):
    test, limit = RadiusTest(deviations, alpha, 400), norm.cdf(-deviations)
    assert alpha / 4 < chance_of_a_proof(test, limit, 400) <= alpha


def test_the_test_is_one_sided():
    test = RadiusTest(2, 0.001, 100_000)
    for seen in (1, 3, 100, 100_000):
        assert not test.proves(np.array([seen, seen // 2 + 1]), seen).any()
    assert test.is_futile(np.array(16), 16)
    assert test.proves(np.array(0), 400)


@given(st.integers(1, 10**5), st.floats(0, 1), st.sampled_from([1e-6, 0.001, 0.2]))
def test_a_radius_is_cohens_from_the_clopper_pearson_bound(seen, share, alpha):
    errors = int(seen * share**3)
    low = binomtest(seen - errors, seen, alternative="greater").proportion_ci(1 - alpha).low
    expected = max(0, norm.ppf(low))
    assert expected - 1e-4 <= lower_radius(np.array(errors), seen, alpha) <= expected


def test_a_tie_names_a_winner_with_chance_at_most_alpha():
    first = np.arange(201)
    named = clear_winners(np.stack([first, 200 - first, 0 * first], 1), 0.05) >= 0
    assert 0.03 < binom.pmf(first, 200, 0.5)[named].sum() <= 0.05
