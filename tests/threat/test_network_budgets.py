import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from lightning_robust import IFGSM, PGD, MarginAttack, Threat, Uniform
from lightning_robust.threat.region import Region

# Columns: an amount, an age, a debt, a category and one that is frozen.
THREAT = Threat.from_budgets(
    {
        0: "10%",
        1: {"change": 2, "integer": True, "min": 18},
        2: {"up": 5, "max": 12},
        3: {"one_of": [0.1, 1, 3]},
    }
)
NORMALIZED = ([3.3, 40.7, -2.0, 1.1, 0.3], [7.0, 11.3, 0.3, 0.7, 2.0])


def table(count=60, dtype=torch.float32, normalized=None):
    rng = np.random.default_rng(0)
    columns = [
        rng.normal(0, 20, count).round(2),
        rng.integers(18, 24, count),
        rng.uniform(0, 12, count).round(2),
        rng.choice([0.1, 1, 2, 3], count),
        rng.normal(size=count),
    ]
    raw = torch.tensor(np.stack(columns, 1))
    mean, std = (torch.tensor(part, dtype=dtype) for part in normalized or (0, 1))
    return raw.numpy(), (raw.to(dtype) - mean) / std


def unnormalize(points, normalized):
    mean, std = map(np.array, normalized or (0, 1))
    return points.double().numpy() * std + mean


def corners(row, radius):
    """Every valid age and category, with both ends of the other budgets."""
    amount, age, debt, category, frozen = row
    return np.array(
        list(
            itertools.product(
                [amount * (1 - radius / 10), amount * (1 + radius / 10)],
                [a for a in range(18, 40) if abs(a - age) <= 2 * radius],
                [debt, min(12, debt + 5 * radius)],
                [0.1, 1, 3] if category != 2 and radius >= 1 else [category],
                [frozen],
            )
        )
    )


def assert_valid(points, x, raw, radius, normalized):
    assert (points[..., 4] == x[:, 4]).all()
    for row, found in zip(raw, unnormalize(points, normalized).swapaxes(0, -2), strict=True):
        valid, found = corners(row, radius), found.reshape(-1, 5)
        assert ((valid.min(0) - 2e-5 <= found) & (found <= valid.max(0) + 2e-5)).all()
        for at in (1, 3):
            assert np.abs(found[:, at, None] - valid[:, at]).min(1).max() < 2e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("normalized", [None, NORMALIZED])
@pytest.mark.parametrize("radius", [0, 0.7, 1, 2.5])
def test_points_are_valid_rows_and_the_enclosure_is_their_box(dtype, normalized, radius):
    raw, x = table(dtype=dtype, normalized=normalized)
    region = Region(x, THREAT.with_radius(radius), normalized)
    torch.manual_seed(0)
    points = region.project(
        x + torch.randn(20, *x.shape) * torch.logspace(-2, 3, 20)[:, None, None]
    )
    assert_valid(points, x, raw, radius, normalized)
    assert region.distances(points).max() <= radius * (1 + 1e-12)
    assert torch.equal(region.project(x), x)
    assert torch.equal(region.project(points), points)

    low, high = region.enclosure()[:2]
    assert ((low <= points) & (points <= high)).all()
    assert torch.equal(low[:, 4], high[:, 4])
    for end, pick in ((low, np.min), (high, np.max)):
        expected = [pick(corners(row, radius), axis=0) for row in raw]
        np.testing.assert_allclose(unnormalize(end, normalized), expected, atol=3e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1e4, 2**24, 1e17])
def test_far_from_the_origin_attacks_stay_inside_and_proofs_cover_the_budget(dtype, offset):
    x = (offset + torch.arange(40.0).double()[:, None].expand(-1, 2)).to(dtype)
    region = Region(x, Threat.from_budgets({0: 0.9, 1: {"change": 3, "integer": True}}))
    found, covered = region.project(x.double() + 1e30), region.enclosure().high
    for at, budget in enumerate([Fraction(0.9), 3]):
        for row in zip(*(t[:, at].tolist() for t in (x, found, covered)), strict=True):
            start, inside, outside = map(Fraction, row)
            assert inside <= start + budget <= outside
    assert torch.equal(found[:, 1], found[:, 1].round())


@pytest.mark.parametrize("attack", [MarginAttack, PGD, IFGSM])
@pytest.mark.parametrize("normalized", [None, NORMALIZED])
def test_attacks_break_exactly_the_rows_that_brute_force_breaks(attack, normalized):
    raw, x = table(200, normalized=normalized)
    weights, net = np.array([0.3, -1.0, 0.5, 2.0, 1.0]), nn.Linear(5, 2)
    mean, std = (np.broadcast_to(part, 5) for part in normalized or (0, 1))
    net.weight.data = torch.tensor(np.stack([0 * weights, weights * std])).float()
    net.bias.data = torch.tensor([0, 15 + weights @ mean]).float()
    y = net(x).argmax(1)
    broken = [len(set(corners(row, 1) @ weights + 15 > 0)) > 1 for row in raw]
    found = attack(THREAT, normalized=normalized, noise=1e-4)(net, x, y)
    assert_valid(found, x, raw, 1, normalized)
    assert 30 < sum(broken) < 170
    assert (net(found).argmax(1) != y).tolist() == broken


def test_uniform_draws_every_valid_value_equally_often():
    x = torch.tensor([[50.0, 19, 1, 1, 7]])
    points = Uniform(THREAT).with_noise(x, x, 3000)[0].numpy()
    assert stats.kstest(points[:, 0], "uniform", (45, 10)).pvalue > 0.01
    assert stats.kstest(points[:, 2], "uniform", (1, 5)).pvalue > 0.01
    for at, values in ((1, [18, 19, 20, 21]), (3, [0.1, 1, 3])):
        found, counts = np.unique(points[:, at], return_counts=True)
        assert found.tolist() == np.float32(values).tolist()
        assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("threat", [THREAT, Threat("linf", 1, (-99, 99)), Threat("l2", 1)])
def test_a_radius_for_each_row_is_that_rows_own_region(threat):
    x, radii = table(4)[1], torch.tensor([0.25, 0.5, 1, 2.5])
    together = Region(x, threat).at(radii)
    for row, radius in enumerate(radii):
        alone, part = Region(x[row, None], threat.with_radius(radius)), together[row : row + 1]
        assert torch.equal(part.project(x[row, None] + 9), alone.project(x[row, None] + 9))
        torch.testing.assert_close(part.enclosure(), alone.enclosure())


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        ({"age": 1}, "unknown column 'age'.*for_columns"),
        ({7: 1}, "unknown column 7"),
        ({0: {"change": 1, "integer": True}}, "column 0 holds .* integer"),
        ({1: {"change": 1, "min": 30}}, "column 1 holds .* outside"),
        ({3: {"one_of": ["rent", "own"]}}, "column 3 holds numbers"),
    ],
)
def test_a_budget_that_does_not_fit_the_inputs_names_its_column(budgets, message):
    with pytest.raises(ValueError, match=message):
        Region(table()[1], Threat.from_budgets(budgets))
