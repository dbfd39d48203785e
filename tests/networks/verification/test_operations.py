import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from lightning_robust import PGD, Threat, Uniform
from lightning_robust.core.errors import UnsupportedOperation
from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region
from tests.networks.verification.parts import HEADS, LAYERS, Function, conv

pytestmark = pytest.mark.filterwarnings("error:.*fall back")


def bounds(net, x, y, threat, normalized=None, method="intervals"):
    region = Region(x, threat, normalized)
    return Prover(net, method).margins(region, y, effort=0.01).to(x.dtype)


def check_sound(net, threat, methods, device="cpu"):
    net = net.to(device, torch.float64)
    x = torch.rand(6, 2, 4, 4, dtype=torch.float64).to(device)
    y = torch.arange(6, device=device) % 3
    proved = [bounds(net, x, y, threat, method=method) for method in methods]
    assert net.training
    assert all((looser <= tighter).all() for looser, tighter in itertools.pairwise(proved))
    net.eval()
    points = [PGD(threat, steps=8)(net, x, y), *Uniform(threat).with_noise(x, x, 8).unbind(1)]
    for point in points:
        assert (margins_of(net(point.clone()), y) >= proved[-1] - 1e-12).all()
    at_zero = bounds(net, x, y, threat.with_radius(0), method="linear")
    torch.testing.assert_close(at_zero, margins_of(net(x), y), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_each_operation_is_bounded(name, device):
    torch.manual_seed(0)
    net = nn.Sequential(conv(), LAYERS[name](), conv(), nn.ReLU(), HEADS[0]())
    net[0].weight.data *= 4
    for threat in (Threat("linf", 0.01), Threat("l2", 0.5, (0, 1))):
        check_sound(net.train(), threat, ["intervals", "linear"], device)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(list(LAYERS)), max_size=4),
    st.sampled_from(HEADS),
    st.sampled_from(["linf", "l2"]),
    st.sampled_from([None, (0, 1)]),
    st.sampled_from([0.003, 0.05, 0.5]),
    st.integers(0, 10**6),
)
def test_no_sampled_or_attacked_margin_is_below_a_bound(names, head, norm, box, radius, seed):
    torch.manual_seed(seed)
    net = nn.Sequential(conv(), *(LAYERS[name]() for name in names), head())
    check_sound(net, Threat(norm, radius, box), ["intervals", "linear", "branch"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["attention", "gru", "cube", "exp", "quotient", "unit length", "embedding", "SELU"]
)
def test_branching_gains_on_linear_bounds_and_stays_below_a_grid(name):
    torch.manual_seed(0)
    first, last = nn.Linear(2, 32), nn.Linear(32, 2)
    net = nn.Sequential(first, nn.Unflatten(1, (2, 4, 4)), LAYERS[name](), nn.Flatten(), last)
    net.double().eval()
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 60).double()] * 2)
    last.bias.data[0] += 0.002 - (net(grid) @ grid.new_tensor([1, -1])).min().item()
    x, y, threat = grid.new_zeros(1, 2), torch.tensor([0]), Threat("linf", 1)
    linear, branch = (bounds(net, x, y, threat, method=m)[0, 1] for m in ("linear", "branch"))
    assert linear < branch <= 0.002


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ReLU", "GELU", "SiLU", "Tanh", "Mish", "softplus", "prelu"])
def test_an_activations_bounds_hold_at_every_point_of_a_line(name):
    """One neuron and a skip connection, so that a line which cuts the curve anywhere shows."""
    torch.manual_seed(0)
    act, x, y = LAYERS[name]().double(), 3 * torch.randn(40, 1).double(), torch.arange(40) % 2
    for slope, radius in itertools.product([0.0, 0.4, 0.9], [0.1, 1.5]):
        net = Function(
            lambda x, act, s=slope: (act(x.expand(-1, 2)) - s * x) * torch.eye(2)[0], act
        )
        line = x + torch.linspace(-radius, radius, 201, dtype=x.dtype)[:, None, None]
        least = torch.stack([margins_of(net(points), y) for points in line]).amin(0)
        assert (bounds(net, x, y, Threat("linf", radius), method="linear") <= least + 1e-12).all()


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_a_linear_model_is_bounded_exactly(norm, dual):
    torch.manual_seed(0)
    net, x, y = nn.Linear(5, 3), torch.randn(7, 5), torch.arange(7) % 3
    expected = margins_of(net(x), y) - 0.2 * (net.weight[y, None] - net.weight).norm(dual, dim=2)
    torch.testing.assert_close(bounds(net, x, y, Threat(norm, 0.2)), expected)


def test_the_box_cuts_the_ball():
    torch.manual_seed(0)
    net, x, y = nn.Linear(3, 2), torch.tensor([[0.05, 0.5, 0.95]]), torch.tensor([0])
    corners = torch.tensor(list(itertools.product([0, 0.25], [0.3, 0.7], [0.75, 1])))
    proved = bounds(net, x, y, Threat("linf", 0.2, (0, 1)))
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
    outside = bounds(net, (x - mean) / std, y, threat, ([0.4, 0.6], [0.2, 0.5]))
    torch.testing.assert_close(outside, bounds(whole, x, y, threat))


def test_hooks_are_followed():
    net, x, y = nn.Linear(4, 2), torch.ones(1, 4), torch.tensor([0])
    net.register_forward_hook(lambda module, args, output: -3 * output)
    proved = bounds(net, x, y, Threat("linf", 0))
    torch.testing.assert_close(proved, margins_of(net(x), y))


def test_a_pruned_layer_is_proved_with_its_mask():
    net = prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5)
    x, y = torch.ones(1, 4), torch.tensor([0])
    torch.testing.assert_close(bounds(net, x, y, Threat("linf", 0)), margins_of(net(x), y))


def overwrite(x):
    flat = x.view(-1, 4)
    flat += 1
    return x


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Softsign(), "in Softsign '1'"),
        (nn.BatchNorm1d(4, track_running_stats=False), "BatchNorm1d"),
        (Function(lambda x: x.abs() ** x), "both depend"),
        (Function(lambda x: x.masked_fill(x > 0, 0)), "'gt'"),
        (Function(lambda x: x + len(torch.where(x.relu())[0])), "'where'"),
        (Function(lambda x: x + len(x[x.to(torch.bool)])), "'getitem'"),
        (Function(lambda x: x + functional.one_hot(x.abs().long()).shape[-1]), "'one_hot'"),
        (Function(lambda x: x + len(x[: x[0, 0].abs().long()])), "'getitem'"),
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
        bounds(net, torch.ones(2, 4), torch.tensor([0, 1]), Threat("linf", 0.1))


def test_l1_is_refused():
    with pytest.raises(ValueError, match="non-parametric"):
        bounds(nn.Linear(1, 2), torch.ones(1, 1), torch.tensor([0]), Threat("l1", 1))
