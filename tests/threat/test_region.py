import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from lightning_robust import Threat, Uniform
from lightning_robust.threat.region import Region
from tests.networks.attacks.linear import MEAN, STD, distances

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm", ["linf", "l2"])
@given(radius=st.floats(0, 3), offset=st.sampled_from([0, 0.1, -300]), box=st.booleans())
def test_no_point_or_rounding_leaves_the_threat(dtype, norm, radius, offset, box):
    torch.manual_seed(0)
    x = (offset + torch.rand(50, 7, dtype=torch.float64)).to(dtype)
    bounds = (x.min().item() - 0.013, x.max().item() + 0.013) if box else None
    wild = x.double() + torch.randn(50, 7) * torch.logspace(-3, 3, 50)[:, None]
    wild[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    found = Region(x, Threat(norm, radius, bounds)).project(wild)
    assert found.dtype == dtype
    assert (distances(found, x, norm) <= radius).all()
    if box:
        assert bounds[0] <= found.double().min() <= found.double().max() <= bounds[1]


def test_the_ball_is_closed():
    ball = Region(torch.tensor([[0.5, 0.5]]), Threat("linf", 0.25))
    assert ball.project(torch.tensor([[9.0, -9.0]])).tolist() == [[0.75, 0.25]]


def test_l2_projection_within_a_box_is_the_nearest_point():
    torch.manual_seed(0)
    x, far = torch.rand(8, 6).double(), torch.randn(8, 6).double()
    found = Region(x, Threat("l2", 0.7, (0, 1))).project(far)
    for start, goal, ours in zip(x.numpy(), far.numpy(), found.numpy(), strict=True):
        inside = optimize.NonlinearConstraint(lambda p, s=start: ((p - s) ** 2).sum(), 0, 0.49)
        best = optimize.minimize(
            lambda p, g=goal: ((p - g) ** 2).sum(),
            start,
            bounds=[(0, 1)] * 6,
            constraints=inside,
            tol=1e-12,
        )
        np.testing.assert_allclose(ours, best.x, atol=1e-4)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_normalised_inputs_are_bounded_in_raw_units(norm):
    torch.manual_seed(0)
    mean, std = (torch.tensor(v, dtype=torch.float64).view(3, 1, 1) for v in (MEAN, STD))
    x = (torch.rand(20, 3, 2, 2).round() - mean.float()) / std.float()
    ball = Region(x, Threat(norm, 0.1, (0, 1)), (MEAN, STD))
    found = ball.project(100 * torch.randn(20, 12)).view_as(x)
    assert 0.0999 < distances(found, x, norm, std).max() <= 0.1
    raw = found * std + mean
    assert -1e-6 < raw.min() < raw.max() < 1 + 1e-6


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_uniform_fills_the_ball_evenly(norm):
    x = torch.zeros(1, 3)
    points = Uniform(Threat(norm, 2.0)).with_noise(x, x, 4000)[0]
    volumes = (distances(points, x, norm) / 2) ** 3
    assert stats.kstest(volumes, "uniform").pvalue > 0.01
    assert points.mean(0).abs().max() < 0.06


@pytest.mark.parametrize(
    ("x", "normalized", "message"),
    [
        (torch.tensor([[2.0]]), None, "normalized="),
        (torch.tensor([[2.0]]), (0.5, 0.5), "bounds"),
        (torch.tensor([[math.nan]]), None, "NaN"),
        (torch.ones(1, 1, dtype=torch.uint8), None, "floating-point"),
        (torch.zeros(1, 2, 4, 4), (MEAN, STD), "one per channel"),
    ],
)
def test_bad_inputs_are_named(x, normalized, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Region(x, Threat("linf", 0.1, (0, 1)), normalized)


@pytest.mark.parametrize(
    ("shape", "given", "meant"),
    [
        ((4, 4), (1, 4), (1, 4)),
        ((4, 4), (4, 1), (4, 1)),
        ((3, 2, 3), (3,), (3, 1, 1)),
        ((2, 2, 3), (3,), (1, 1, 3)),
        ((3, 2, 2), (1, 3, 1, 1), (3, 1, 1)),
        ((3, 2, 2), (2, 2), (1, 2, 2)),
        ((3, 2, 2), (3, 2, 2), (3, 2, 2)),
        ((3, 2, 2), (12,), (3, 2, 2)),
    ],
)
def test_every_shape_of_normalized_gives_attacks_and_proofs_one_region(shape, given, meant):
    torch.manual_seed(0)
    mean, std, raw = torch.randn(given), torch.rand(given) + 0.1, torch.rand(5, *shape)
    x = (raw - mean.view(meant)) / std.view(meant)
    region = Region(x, Threat("linf", 0.1, (0, 1)), (mean, std))
    expected = ((raw + 0.1).clamp(max=1) - mean.view(meant)) / std.view(meant)
    for end in (region.project(x.flatten(1) + 99), region.enclosure().high.float()):
        torch.testing.assert_close(end.view_as(x), expected)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("normalized", [None, (MEAN, STD)])
def test_bounds_for_each_channel_cut_attacks_and_proofs(norm, normalized):
    mean, std = (torch.tensor(part).view(-1, 1, 1) for part in normalized or (0, 1))
    x, high = (torch.full((2, 3, 2, 2), 0.5) - mean) / std, torch.tensor([0.5, 0.6, math.inf])
    region = Region(x, Threat(norm, 2, (0, high)), normalized)
    for end in (region.project(x.flatten(1) + 99), region.enclosure().high.float()):
        raw = end.view_as(x) * std + mean
        torch.testing.assert_close(raw[:, :2], high[:2, None, None].expand(2, 2, 2, 2))
        assert (raw[:, 2] > 1.4).all()
    with pytest.raises(ValueError, match="feature 4"):
        Region(x, Threat(norm, 2, (0, [1, 0.4, 1])), normalized)
