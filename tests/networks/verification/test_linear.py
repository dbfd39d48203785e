"""The hidden ranges of the linear pass, which float32 computes."""

import pytest
import torch
from torch import nn

from lightning_robust import Threat
from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.comparison import checked_graph
from lightning_robust.networks.verification.linear import steps, substitution
from lightning_robust.networks.verification.linear.bounds import Bounds
from lightning_robust.networks.verification.linear.lowering import lowered
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region
from tests.networks.verification.oracles import relu_network
from tests.networks.verification.parts import Function

BODIES = {
    "dense": lambda: [nn.Flatten(), nn.Linear(288, 40), Lifted(), nn.Linear(40, 30)],
    "padded": lambda: [nn.Conv2d(2, 4, 3, 1, 1), Lifted(), nn.Conv2d(4, 3, 4, 2, 1)],
    "plain": lambda: [nn.Conv2d(2, 4, 4, 2), Lifted(), nn.Conv2d(4, 3, (2, 3))],
    "grouped": lambda: [nn.Conv2d(2, 4, 3, 1, 2, 2, groups=2), Lifted(), nn.AvgPool2d(2)],
    "residual": lambda: [
        nn.Conv2d(2, 3, 3),
        Function(lambda x, f, lift, g: x + g(lift(f(x))), same(), Lifted(), same()),
    ],
}


def same():
    return nn.Conv2d(3, 3, 3, padding=1)


class Lifted(nn.Module):
    """A ReLU that is always active, at values far larger than their changes."""

    height = 4

    def forward(self, x):
        return (x + self.height).relu() - self.height


def hidden_ranges(net, x, threat):
    graph, enclosure = checked_graph(net.eval(), Region(x, threat), torch.tensor([0]))
    bounds = Bounds(lowered(graph, enclosure.low), enclosure, Deadline())
    return [(z.low[:, 0], z.high[:, 0]) for [z] in bounds.ranges.values()]


@pytest.mark.parametrize(
    ("norm", "dual", "height"), [("linf", 1, 4), ("linf", 1, 1e4), ("l2", 2, 4)]
)
@pytest.mark.parametrize("name", BODIES)
def test_ranges_lie_just_outside_the_exact_ones(monkeypatch, name, norm, dual, height):
    monkeypatch.setattr(Lifted, "height", height)
    monkeypatch.setattr(steps, "_WORTH_SORTING_OUT", 0)
    torch.manual_seed(0)
    body = nn.Sequential(*BODIES[name](), nn.Flatten()).double()
    x = torch.rand(1, 2, 12, 12, dtype=torch.float64)
    low, high = hidden_ranges(nn.Sequential(body, nn.Tanh()), x, Threat(norm, 0.01))[-1]
    reach = 0.01 * torch.func.jacrev(body)(x)[0].flatten(1).norm(dual, dim=1)
    for found in (high - body(x)[0], body(x)[0] - low):
        assert (reach <= found).all()
        assert (found <= 1.005 * reach).all()


@pytest.mark.parametrize("scale", [1e-44, 1e-22, 1, 1e22, 1e44])
def test_ranges_hold_on_a_grid_at_any_scale_of_the_weights(scale):
    net = relu_network(3, 2, 30, 30, 30, 30, 2)
    for layer, factor in ((net[0], scale), (net[2], 1 / scale)):
        layer.weight.data *= factor
    net[0].bias.data *= scale
    x = torch.zeros(1, 2, dtype=torch.float64)
    grid = torch.cartesian_prod(*[torch.linspace(-0.25, 0.25, 41).double()] * 2)
    for depth, (low, high) in enumerate(hidden_ranges(net, x, Threat("linf", 0.25))):
        least, most = net[: 2 * depth + 1](grid).aminmax(dim=0)
        assert ((low <= least) & (most <= high)).all()
        assert (high - low).sum() < 10 * (most - least).sum()


def test_inactive_neurons_are_left_out_of_products_without_a_change(monkeypatch):
    net, x = relu_network(0, 300, 40, 40, 3), torch.randn(5, 300, dtype=torch.float64)
    region, y = Region(x, Threat("linf", 0.01)), net(x).argmax(1)
    found = []
    for limit in (0, 10**12):
        monkeypatch.setattr(steps, "_WORTH_SORTING_OUT", limit)
        found.append(Prover(net).margins(region, y))
    torch.testing.assert_close(*found, rtol=0, atol=1e-5)


def test_batches_shrink_where_the_memory_runs_out(monkeypatch, device):
    net, x = relu_network(0, 10, 40, 40, 3).to(device), torch.randn(9, 10).double().to(device)
    region, y = Region(x, Threat("linf", 0.1)), net(x).argmax(1)
    expected = Prover(net).margins(region, y)
    coefficients, refused = substitution.Targets.coefficients, []

    def within_memory(targets, tiles):
        if len(tiles.owners) > 2:
            refused.append(tiles)
            raise torch.OutOfMemoryError
        return coefficients(targets, tiles)

    monkeypatch.setattr(substitution.Targets, "coefficients", within_memory)
    torch.testing.assert_close(Prover(net).margins(region, y), expected, rtol=0, atol=1e-5)
    assert refused
