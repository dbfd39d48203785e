import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_robust import kl_inverse
from lightning_robust.bounds.kl import binary_kl, kl_deviation

RISKS = [0.0, 1e-300, 1e-12, 1e-4, 0.3, 0.5, 0.999, 1 - 1e-12]


@pytest.fixture(autouse=True)
def sixty_digits():
    with mpmath.workdps(60):
        yield


def exact_kl(q, p):
    q, p = mpmath.mpf(q), mpmath.mpf(p)
    if p == 1:
        return 0 if q == 1 else mpmath.inf
    heads = q * mpmath.log(q / p) if q else 0
    return heads + ((1 - q) * (mpmath.log1p(-q) - mpmath.log1p(-p)) if q < 1 else 0)


@pytest.mark.parametrize("q", [*RISKS, 1.0])
@pytest.mark.parametrize("p", RISKS[1:])
def test_kl_matches_a_high_precision_oracle(q, p):
    assert binary_kl(q, p) == pytest.approx(float(exact_kl(q, p)), rel=1e-11, abs=0)


@pytest.mark.parametrize("q", RISKS)
@pytest.mark.parametrize("c", [1e-18, 1e-9, 1e-3, 0.7, 30.0, 1e6])
def test_inverse_is_at_or_just_above_the_root(q, c):
    p = kl_inverse(q, c)
    assert exact_kl(q, p) >= c
    assert exact_kl(q, max(q, p * (1 - 1e-11))) <= c if q else p <= -math.expm1(-c) * (1 + 1e-11)


@given(st.floats(0, 1, exclude_max=True), st.floats(1e-15, 50))
def test_inverse_never_rounds_down(q, c):
    with mpmath.workdps(60):
        assert exact_kl(q, kl_inverse(q, c)) >= c


def test_edges():
    assert kl_inverse(0.3, 0.0) == 0.3
    assert kl_inverse(1.0, 0.5) == kl_inverse(0.2, math.inf) == 1.0
    assert binary_kl(0.5, 0.0) == binary_kl(0.5, 1.0) == math.inf
    assert binary_kl(0.0, 0.0) == binary_kl(1.0, 1.0) == 0


@pytest.mark.parametrize(("q", "c"), [(-0.1, 1), (1.1, 1), (math.nan, 1), (0, -1), (0, math.nan)])
def test_nonsense_is_refused(q, c):
    with pytest.raises(ValueError, match=r"must lie|cannot be"):
        kl_inverse(q, c)


def test_gradients_match_finite_differences():
    q = torch.tensor([0.01, 0.3, 0.8], dtype=torch.float64, requires_grad=True)
    c = torch.tensor([[0.002], [0.2]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(kl_inverse, (q, c))


def test_gradients_are_finite_at_the_edges():
    q = torch.tensor([0.0, 0.0, 0.5, 1.0, 0.5], requires_grad=True)
    c = torch.tensor([0.0, 0.1, 0.0, 0.1, 1e3], requires_grad=True)
    kl_inverse(q, c).sum().backward()
    assert torch.cat([q.grad, c.grad]).isfinite().all()


def test_deviation_inverts_the_first_argument():
    assert float(exact_kl(kl_deviation(0.05, 0.1), 0.05)) == pytest.approx(0.1, rel=1e-10)
    assert kl_deviation(0.5, 1.0) == 1.0  # kl(1‖½) = ln 2
