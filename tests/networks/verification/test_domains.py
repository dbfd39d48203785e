"""Functions with a domain, and tables that whole numbers index: sound, and closed in doubt."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_robust import Threat, verify
from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.curves import Staircase
from lightning_robust.networks.graph.graph import trace_for_proof
from lightning_robust.networks.graph.precision import EPS, proof_like
from lightning_robust.networks.verification.linear import relaxations
from lightning_robust.networks.verification.linear.relaxations import Range
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region
from tests.networks.verification.parts import Function

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.NoProofWarning")
METHODS = ["intervals", "linear", "branch"]


def ranges(*shape):
    """Of many sizes and widths."""
    middle = torch.randn(shape).double() * 10 ** (2 * torch.rand(shape) - 1)
    spread = 10 ** (4 * torch.rand(shape[-1]).double() - 3) * torch.rand(shape)
    return Range(middle - spread, middle + spread)


def points_in(z, count=200):
    shares = (3 * torch.rand(count, *z.low.shape).double() - 1).clamp(0, 1)  # Many are ends.
    return torch.lerp(z.low, z.high, shares).clamp(z.low, z.high)


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x, p=p: x**p for p in (2, 3, 4, 5, 0.5, 1.5, -0.5, -1, -2, -3)),
        *(torch.exp, torch.log, torch.erf, torch.floor, torch.round),
    ],
)
def test_a_curve_lies_between_its_lines_wherever_it_is_defined(function):
    torch.manual_seed(0)
    x = torch.ones(1, 2).double()
    curve = trace_for_proof(function, x, proof_like(x)).result.curve
    z = ranges(1, 500)
    points = points_in(z)
    values = function(points)
    least, most = curve.range(*z, EPS)
    lower_slope, lower_shift, upper_slope, upper_shift = relaxations.curve_lines(curve, z)
    defined = least.isfinite()
    assert defined.sum() > 150
    assert values[:, defined].isfinite().all()
    assert lower_shift[~defined].isnan().all()
    for low, high in (
        (least, most),
        (lower_slope * points + lower_shift, upper_slope * points + upper_shift),
    ):
        assert ((low <= values) & (values <= high))[:, defined].all()


def assert_encloses(planes, inputs, outputs):
    linear = sum(slope.forward(x) for slope, x in zip(planes.slopes, inputs, strict=True))
    assert ((outputs - linear - planes.middle).abs() <= planes.spread + 1e-11).all()
    assert ((planes.range.low <= outputs) & (outputs <= planes.range.high)).all()


def test_the_parts_of_attention_lie_between_their_planes():
    torch.manual_seed(0)
    mask = torch.tensor([[0, 0, 0], [0, -math.inf, 0], [-1e9, 0, -math.inf]]).double()[:, :, None]
    z, v = ranges(9, 300), ranges(6, 300)
    shares = relaxations.boxed(nodes.Softmax((), mask[..., 0]), [(3, 3)], z).range
    log_sum = relaxations.log_sum_exp(mask, z)
    average = relaxations.average(1, 3, shares, v)
    for scores, values in zip(points_in(z), points_in(v), strict=True):
        masked = scores.view(3, 3, -1) + mask
        weights = masked.softmax(1)
        assert_encloses(log_sum, [scores], masked.logsumexp(1))
        assert (
            (shares.low <= weights.flatten(0, 1)) & (weights.flatten(0, 1) <= shares.high)
        ).all()
        mixed = torch.einsum("ike,kje->ije", weights, values.view(3, 2, -1)).flatten(0, 1)
        assert_encloses(average, [weights.flatten(0, 1), values], mixed)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("function", "safe", "unsafe"),
    [
        (torch.reciprocal, -0.7, 0.3),
        (torch.sqrt, 0.7, 0.3),
        (torch.rsqrt, 0.7, 0.5),
        (torch.log, 0.7, 0.3),
        (lambda x: (functional.pad(x.log(), (0, 1)).softmax(1)[:, :1] - 2).relu(), 0.7, 0.3),
        (lambda x: x.exp().clamp(max=1), 5.0, 88.5),
        (lambda x: x.half().square().float().clamp(max=1), 5.0, 255.6),
        (lambda x: x / x.norm(dim=1, keepdim=True), 0.7, 0.3),
        (lambda x: x.exp() / x.exp().sum(1, keepdim=True), 5.0, 88.5),
        (lambda x: x.exp() / x.exp().sum(1, keepdim=True), -5.0, -87.0),
    ],
)
def test_nothing_is_proved_where_a_value_may_overflow_or_be_undefined(
    function, safe, unsafe, method
):
    """Wherever it is finite, class 0 wins by far."""
    lead = torch.tensor([9.0, 0.0])
    net = Function(lambda x: function(x).tanh().expand(-1, 2) * lead / 9 + lead)
    region = Region(torch.tensor([[safe], [unsafe]]), Threat("linf", 0.5))
    proved = Prover(net, method).proves(region, torch.tensor([0, 0]), effort=0.001)
    assert proved.tolist() == [True, False]


@pytest.mark.parametrize("method", METHODS[:2])
def test_a_norm_that_can_be_zero_is_still_bounded(method):
    net = Function(lambda x: functional.pad(x.norm(dim=1, keepdim=True) - 1, (1, 0)))
    region = Region(torch.full((1, 4), 0.1), Threat("linf", 0.3))
    assert Prover(net, method).margins(region, torch.tensor([0]))[0, 1] == pytest.approx(0.2, 1e-4)


class Tabular(nn.Module):
    """Column 0 is a number, and columns 1 and 2 are codes from 1 to 5."""

    def __init__(self, hidden, look_up=lambda table, codes: table(codes)):
        super().__init__()
        self.table, self.look_up = nn.Embedding(10, 6), look_up
        self.head = nn.Sequential(nn.Linear(13, 8), hidden, nn.Linear(8, 3))

    def forward(self, x):
        codes = x[:, 1:].long() + torch.tensor([-1, 4])
        return self.head(torch.cat([x[:, :1], self.look_up(self.table, codes).flatten(1)], 1))


def table_case(net, dtype=torch.float32):
    x = torch.cat([torch.rand(30, 1), torch.randint(2, 5, (30, 2))], 1).to(dtype)
    return x, net.to(dtype)(x).argmax(1)


def least_margins(net, x, y, codes):
    margins = []
    for step, code in itertools.product(torch.linspace(-0.1, 0.1, 21), codes):
        points = x + torch.tensor([step, 0, 0])
        points[:, 1] = x[:, 1] if code is None else code
        margins.append(margins_of(net(points), y))
    return torch.stack(margins).amin(0).double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", METHODS[:2])
def test_an_embedding_of_a_fixed_column_is_a_constant(method, dtype):
    torch.manual_seed(0)
    net = Tabular(nn.Identity())
    net.head = nn.Linear(13, 3) if method == "intervals" else net.head
    x, y = table_case(net, dtype)
    proved = Prover(net, method).margins(Region(x, Threat.from_budgets({0: 0.1})), y)
    torch.testing.assert_close(proved, least_margins(net, x, y, [None]), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, codes: table(codes),
        lambda table, codes: table.weight[codes],
        lambda table, codes: table.weight.index_select(0, codes.flatten()).view(len(codes), -1),
    ],
)
def test_a_switching_embedding_before_linear_layers_is_bounded_exactly(look_up):
    torch.manual_seed(0)
    net = Tabular(nn.Identity(), look_up)
    x, y = table_case(net)
    threat = Threat.from_budgets({0: 0.1, 1: {"one_of": [2, 3, 4]}})
    proved = Prover(net, "linear").margins(Region(x, threat), y)
    torch.testing.assert_close(proved, least_margins(net, x, y, [2, 3, 4]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("function", [torch.trunc, torch.floor, torch.ceil, torch.round])
def test_a_range_is_cut_exactly_at_one_of_its_steps(function):
    curve = Staircase(function, dtype=torch.float64, is_input=True)
    low, high = torch.combinations(torch.arange(-3, 3.1, 0.25).double()).T
    edge = curve.edge(low, high)
    has_step = function(low) < function(high)
    assert torch.equal(edge.isfinite(), has_step)
    assert (function(edge) < function(edge.nextafter(high)))[has_step].all()


@pytest.mark.filterwarnings("ignore:Masked gradients")
@pytest.mark.parametrize("hidden", [nn.ReLU(), nn.LayerNorm(8)])
def test_branching_decides_a_network_with_a_switching_embedding(hidden):
    torch.manual_seed(1)
    net = Tabular(hidden)
    net.table.weight.data *= 0.3
    net.head[2].bias.data -= net(table_case(net)[0]).detach().mean(0) - torch.tensor([0.03, 0, 0])
    x, y = table_case(net)
    threat = Threat.from_budgets({0: 0.1, 1: {"one_of": [2, 3, 4]}})
    robust = least_margins(net, x, y, [2, 3, 4]).amin(1) > 0
    found = verify(net, x, y, threat, method="branch")
    assert 0 < robust.sum() < len(y)
    assert torch.equal(found.proved, robust)
    assert torch.equal(found.refuted, ~robust)


@pytest.mark.parametrize("method", METHODS)
def test_an_index_that_the_networks_own_rounding_may_move_counts_as_both(method):
    """Just above 1 in exact arithmetic, the index may be just below it in float32."""
    table = torch.tensor([[-1.0, 1.0], [1.0, -1.0]])
    net = Function(lambda x: table[(x[:, 0] * 2).long()])
    region = Region(torch.tensor([[0.5000001], [0.6]]), Threat("linf", 0))
    proved = Prover(net, method).proves(region, torch.tensor([0, 0]), effort=0.005)
    assert proved.tolist() == [False, True]


SEVEN_TENTHS = torch.tensor([[0.7, 0.0]])  # Just below 0.7, and yet 1000 times it rounds to 700.
BUCKETS = {
    "shift": lambda x: x[:, 0] * SEVEN_TENTHS[0, 0] - 699,
    "clamp": lambda x: (x[:, 0] * SEVEN_TENTHS[0, 0] - 699).clamp(0, 1.5),
    "dense": lambda x: functional.linear(x, SEVEN_TENTHS)[:, 0] - 699,
    "two inputs": lambda x: x[:, 0] * SEVEN_TENTHS[0, 0] - x[:, 1],
}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", BUCKETS)
def test_an_index_counts_as_both_where_terms_cancel(name, method):
    table = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    net = Function(lambda x: table[BUCKETS[name](x).long()] + 0 * x)
    x = torch.tensor([[999.75, 699.0], [999.5, 699.0]])
    assert net(x + torch.tensor([0.25, 0])).argmax(1).tolist() == [1, 0]
    region = Region(x, Threat("linf", 0.25, bounds=((0, 699), (1000, 699))))
    proved = Prover(net, method).proves(region, torch.tensor([0, 0]), effort=0.005)
    assert proved.tolist() == [False, True]


def test_an_index_counts_as_both_where_it_was_held_in_a_lower_precision():
    table = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    net = Function(lambda x: table[(x[:, 0] * 0.9999).half().float().long()])
    x = torch.tensor([[0.75], [0.5]])
    assert net(x + 0.25).argmax(1).tolist() == [1, 0]
    proved = Prover(net).proves(Region(x, Threat("linf", 0.25)), torch.tensor([0, 0]))
    assert proved.tolist() == [False, True]


def test_a_range_of_rows_is_bounded_by_their_extremes_and_none_may_be_missing():
    torch.manual_seed(0)
    node = nodes.Lookup((), torch.randn(11, 3).double())
    ends = torch.tensor([*itertools.combinations_with_replacement(range(11), 2), (-1, 2), (9, 11)])
    found = node.bound(nodes.Interval.between(*ends.double().T), unit=EPS)
    rows = [node.table[first : last + 1] for first, last in ends[:-2]]
    torch.testing.assert_close(found.low[:-2], torch.stack([part.amin(0) for part in rows]))
    torch.testing.assert_close(found.high[:-2], torch.stack([part.amax(0) for part in rows]))
    assert found.low[-2:].isnan().all()
