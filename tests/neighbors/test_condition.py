import numpy as np
import pytest

from lightning_robust import HistogramModule, KernelModule, KNNModule


def test_closed_forms_on_a_line():
    x, y = [0, 1, 2, 10], [0, 0, 1, 1]
    # From 0 the two neighbours are 0 and 1 away; from -0.5, the second is 1.5 away.
    model = KNNModule(2).fit(x, y)
    assert model.weight_condition(0, 1.2, [0]) == 0
    assert model.weight_condition(0.5, 1.2, [0]) == 0.5
    assert HistogramModule(4).fit(x, y).weight_condition(0, 3) == pytest.approx((3 / 4 + 3 / 4) / 4)


def test_it_vanishes_for_a_gaussian_kernel_but_not_for_a_polynomial_one():
    x = np.random.default_rng(0).random((300, 2))

    def estimate(kernel):
        return KernelModule(0.02, kernel).fit(x, x[:, 0] > 0.5).weight_condition(0.05, 0.2, x[:50])

    assert estimate("gaussian") < 1e-3
    assert estimate(lambda u: 1 / (1 + u)) > 0.5


def test_a_must_be_below_b():
    with pytest.raises(ValueError, match="0 <= a < b"):
        KNNModule().fit([0], [0]).weight_condition(0.2, 0.1)
