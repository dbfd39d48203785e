import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from lightning_robust import PGD, Threat, Uniform
from lightning_robust.networks.margins import margins_of
from lightning_robust.threat.region import Region
from lightning_robust.verification.prover import Prover
from lightning_robust.verification.tracing import UnsupportedOperation


class IntervalNetwork:
    def __init__(self, net, method="intervals"):
        self.prover = Prover(net, method)

    def margins(self, x, y, threat, normalized=None):
        return self.prover.margins(Region(x, threat, normalized), y).to(x.dtype)


class Function(nn.Module):
    """A forward written by hand, around some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def residual(x, conv):
    out = conv(x)
    out += x
    return out.relu_()


def batch_norm():
    layer = nn.BatchNorm2d(2)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        tensor.data.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def conv(**options):
    return nn.Conv2d(2, 2, 3, padding=1, **options)


LAYERS = [
    conv,
    lambda: conv(groups=2, bias=False, padding_mode="reflect"),
    lambda: nn.utils.parametrizations.weight_norm(conv()),
    batch_norm,
    nn.ReLU,
    nn.ReLU6,
    nn.ELU,
    nn.AlphaDropout,
    lambda: Function(lambda x, fc: x.clone().clamp(0.2, 0.7) @ fc.weight, nn.Linear(4, 4)),
    nn.Tanh,
    nn.Sigmoid,
    nn.Dropout,
    nn.Dropout2d,
    nn.Identity,
    lambda: nn.Sequential(conv(), nn.LeakyReLU(0.3, inplace=True)),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.AdaptiveAvgPool2d(4),
    lambda: nn.Linear(4, 4),
    lambda: Function(residual, conv()),
    lambda: Function(lambda x, layer: x - 2 * torch.tanh(layer(x)), conv()),
    lambda: Function(lambda x: (0.5 - x) / torch.tensor([0.2, -3.0]).view(2, 1, 1)),
    lambda: Function(lambda x: torch.cat([x[:, 1:], -x[:, :1]], dim=1).transpose(2, 3)),
    lambda: Function(lambda x: x.mean(1, keepdim=True) * torch.ones(2, 1, 1)),
]
HEADS = [
    lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 3)),
    lambda: nn.Sequential(nn.Conv2d(2, 3, 4), nn.Flatten()),
    lambda: Function(
        lambda x, fc: functional.log_softmax(fc(x.reshape(x.size(0), -1)), dim=1), nn.Linear(32, 3)
    ),
]


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(LAYERS), max_size=4),
    st.sampled_from(HEADS),
    st.sampled_from(["linf", "l2"]),
    st.sampled_from([None, (0, 1)]),
    st.sampled_from([0.003, 0.05, 0.5]),
    st.integers(0, 10**6),
)
def test_no_sampled_or_attacked_point_leaves_the_intervals(layers, head, norm, box, radius, seed):
    torch.manual_seed(seed)
    net = nn.Sequential(*(layer() for layer in layers), head()).double()
    x, y = torch.rand(6, 2, 4, 4, dtype=torch.float64), torch.arange(6) % 3
    threat, intervals = Threat(norm, radius, box), IntervalNetwork(net, "linear")
    proved = intervals.margins(x, y, threat)
    assert net.training
    net.eval()
    points = [PGD(threat, steps=8)(net, x, y), *Uniform(threat).with_noise(x, x, 8).unbind(1)]
    for point in points:
        assert (margins_of(net(point), y) >= proved - 1e-9).all()
    at_zero = intervals.margins(x, y, Threat(norm, 0, box))
    torch.testing.assert_close(at_zero, margins_of(net(x), y))


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_a_linear_model_is_bounded_exactly(norm, dual):
    torch.manual_seed(0)
    net, x, y = nn.Linear(5, 3), torch.randn(7, 5), torch.arange(7) % 3
    expected = margins_of(net(x), y) - 0.2 * (net.weight[y, None] - net.weight).norm(dual, dim=2)
    torch.testing.assert_close(IntervalNetwork(net).margins(x, y, Threat(norm, 0.2)), expected)


def test_the_box_cuts_the_ball():
    torch.manual_seed(0)
    net, x, y = nn.Linear(3, 2), torch.tensor([[0.05, 0.5, 0.95]]), torch.tensor([0])
    corners = torch.tensor(list(itertools.product([0, 0.25], [0.3, 0.7], [0.75, 1])))
    proved = IntervalNetwork(net).margins(x, y, Threat("linf", 0.2, (0, 1)))
    torch.testing.assert_close(proved[0], margins_of(net(corners), y.expand(8)).amin(0))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_normalised_inputs_equal_normalising_in_the_network(norm):
    torch.manual_seed(0)
    net, x, y = (
        nn.Sequential(conv(), nn.ReLU(), HEADS[0]()),
        torch.rand(3, 2, 4, 4),
        torch.arange(3),
    )
    mean, std = torch.tensor([0.4, 0.6]).view(2, 1, 1), torch.tensor([0.2, 0.5]).view(2, 1, 1)
    whole, threat = Function(lambda x, net: net((x - mean) / std), net), Threat(norm, 0.1, (0, 1))
    outside = IntervalNetwork(net).margins((x - mean) / std, y, threat, ([0.4, 0.6], [0.2, 0.5]))
    torch.testing.assert_close(outside, IntervalNetwork(whole).margins(x, y, threat))


def test_hooks_are_followed():
    net, x, y = nn.Linear(4, 2), torch.ones(1, 4), torch.tensor([0])
    net.register_forward_hook(lambda module, args, output: -3 * output)
    proved = IntervalNetwork(net).margins(x, y, Threat("linf", 0))
    torch.testing.assert_close(proved, margins_of(net(x), y))


def test_tracing_leaves_no_proxy_in_the_network():
    net = prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5)
    IntervalNetwork(net)
    assert isinstance(net.weight, torch.Tensor)


def mask(x, layer):
    layer.weight.data *= 0
    return layer(x)


def overwrite(x):
    flat = x.view(-1, 4)
    flat += 1
    return x


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Softsign(), "in Softsign '1'"),
        (nn.BatchNorm1d(4, track_running_stats=False), "BatchNorm1d"),
        (Function(lambda x: 1 / x), "div'"),
        (Function(lambda x: torch.div(x, 2, rounding_mode="floor")), "'div'"),
        (Function(lambda x: x.view(torch.int32).float()), "'view'"),
        (Function(lambda x: x * (x > 0)), "'gt'"),
        (Function(lambda x: functional.dropout(x, 0.5)), "stays random"),
        (Function(lambda x: x if x.sum() > 0 else -x), "cannot trace"),
        (Function(overwrite), "read again"),
        (Function(lambda x: torch.tanh(x, out=torch.empty(0))), "out="),
    ],
)
def test_what_is_unsupported_is_refused_by_name(layer, name):
    net = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 2))
    with pytest.raises(UnsupportedOperation, match=name):
        IntervalNetwork(net).margins(torch.ones(2, 4), torch.tensor([0, 1]), Threat("linf", 0.1))


def test_l1_is_refused():
    with pytest.raises(ValueError, match="non-parametric"):
        IntervalNetwork(nn.Linear(1, 2)).margins(
            torch.ones(1, 1), torch.tensor([0]), Threat("l1", 1)
        )
