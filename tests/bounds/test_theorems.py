"""Each theorem on a case worked by hand. With no empirical loss, kl⁻¹(0, c) = 1 - exp(-c)."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from lightning_robust.bounds import theorems
from lightning_robust.bounds.binomial import clopper_pearson_upper
from lightning_robust.bounds.kl import binary_kl
from lightning_robust.bounds.objectives import theorem6_objective, theorem7_objective


def test_seeger_by_hand():
    # 2 · 5 · √100 / 0.1 = 1000, and (3 + ln 1000) / 100 = 0.0990776.
    assert theorems.seeger_bound(0.0, 3.0, 100, 0.1, 5) == pytest.approx(0.0943276, abs=1e-6)


def test_theorem6_by_hand():
    # 2 · 100 / 0.2 = 1000, and (3 + ln 1000) / 99 = 0.1000783.
    assert theorems.theorem6_bound(0.0, 3.0, 99, 0.2, 2) == pytest.approx(0.0952335, abs=1e-6)
    assert theorems.theorem6_sqrt_bound(0.1, 3.0, 99, 0.2, 2) == pytest.approx(0.3236944, abs=1e-6)


def test_theorem7_by_hand():
    # 0.1 + √(0.0990776 / 2).
    assert theorems.theorem7_bound(0.1, 3.0, 100, 0.1, 5) == pytest.approx(0.3225731, abs=1e-6)


def test_theorem5_is_tight_for_a_tied_vote():
    # Half the voters err on a share 0.3 of the data: the surrogate is 0.15, the vote's risk 0.3.
    assert theorems.vote_bound(0.15) == 0.3
    assert theorems.vote_bound(0.7) == 1.0


def test_monte_carlo_by_hand():
    # 1 - 0.01 ** (1 / 1000).
    assert theorems.monte_carlo_bound(0.0, 1000, 0.01) == pytest.approx(0.0045946, abs=1e-7)


def test_a_finite_vote_exceeds_its_bound_with_probability_at_most_delta():
    # The extreme case: a voter is always wrong with probability 0.05, and else always right.
    bound = theorems.finite_vote_bound(0.05, 200, 0.01)
    assert 0.001 < stats.binom.sf(200 * bound / 2, 200, 0.05) <= 0.01


@pytest.mark.parametrize("m", [1, 2, 3, 7, 8, 50, 1000])
def test_maurers_constant_holds_for_small_samples_too(m):
    k = np.arange(m + 1)
    moment = np.exp(stats.binom.logpmf(k, m, 0.3) + m * binary_kl(k / m, 0.3)).sum()
    assert math.log(moment) <= theorems.maurer_confidence(m, 1.0, 1) + 1e-12


def test_the_best_c_gives_theorem6():
    c = torch.logspace(-2, 1, 4000, dtype=torch.float64)
    objective = theorem6_objective(torch.tensor(0.1), torch.tensor(4.0), c, 500, 0.05, 3)
    assert objective.min() == pytest.approx(theorems.theorem6_bound(0.1, 4.0, 500, 0.05, 3), 1e-5)


def test_the_theorem7_objective_by_hand():
    objective = theorem7_objective(torch.tensor(0.1), torch.tensor(3.0), 100, 0.1, 5)
    assert objective == pytest.approx(0.3225731, abs=1e-6)


@pytest.mark.parametrize(("errors", "n"), [(0, 10), (3, 10), (10, 10), (25, 5000)])
def test_clopper_pearson_matches_scipy(errors, n):
    interval = stats.binomtest(errors, n, alternative="less").proportion_ci(0.95)
    assert clopper_pearson_upper(errors, n, 0.05) == pytest.approx(interval.high, abs=1e-9)
