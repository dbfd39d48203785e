"""Networks from awkward parts are sound against a float64 oracle, or refused."""

import itertools
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import TensorDataset

from lightning_robust import Threat, Uniform, certify_network, verify
from lightning_robust.core.errors import ContradictionError, UnsupportedOperation
from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.verification import verifiers
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region
from lightning_robust.votes.gaussian import GaussianNetwork
from tests import grid
from tests.networks.verification.parts import Function


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4, 4))
        self.ws = [self.w]

    def forward(self, x):
        return x @ self.ws[0].T


def hooked(hook, before=False):
    layer = nn.Linear(4, 4)
    (layer.register_forward_pre_hook if before else layer.register_forward_hook)(hook)
    return layer


def through_a_view(x):
    x = x.clone()
    x[:, :2].mul_(-3)
    return x


def assigned(x):
    x = x.clone()
    x[:, 0] = 5 * x[:, 1]
    return x


def forgiving(x):
    with suppress(ValueError):
        return x - 4 * x.new_tensor(x.tolist())
    return x


PLAIN = {
    "shared": lambda: Function(lambda x, a, b: b(a(x).relu()), *[nn.Linear(4, 4)] * 2),
    "listed": Listed,
    "hook": lambda: hooked(
        lambda _, x, out: out.clamp(max=0.2) if isinstance(out, Tensor) else out
    ),
    "pre-hook": lambda: hooked(lambda _, x: (-2 * x[0],), before=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "in place": lambda: Function(lambda x, fc: fc(x).add_(x).relu_().mul_(-2), nn.Linear(4, 4)),
}
DUBIOUS = {
    "view": lambda: Function(through_a_view),
    "assignment": lambda: Function(assigned),
    "data": lambda: Function(lambda x: x + 4 * x.data),
    "numpy": lambda: Function(lambda x: x - 4 * torch.tensor(x.numpy(force=True))),
    "list": lambda: Function(lambda x: x - 4 * x.new_tensor(x.tolist())),
    "caught refusal": lambda: Function(forgiving),
    "branch": lambda: Function(lambda x: x if x.max() < 0.9 else -x),
    "batch mean": lambda: Function(lambda x: x - x.mean(0)),
    "script": lambda: torch.jit.script(nn.Linear(4, 4)),
}
SHAPES = [None, (), (2,), (2, 1), (1, 2), (2, 2)]
CORNERS = (
    torch.tensor(list(itertools.product([-1.0, 0.0, 1.0], repeat=4))).double().view(-1, 1, 2, 2)
)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    names=st.lists(st.sampled_from([*PLAIN, *PLAIN, *DUBIOUS]), min_size=1, max_size=3),
    offset=st.sampled_from([0.0, 1e4, 1e7]),
    shape=st.sampled_from(SHAPES),
    radius=st.sampled_from([0.02, 0.3]),
    method=st.sampled_from(["intervals", "linear", "branch"]),
    seed=st.integers(0, 10**6),
)
def test_awkward_networks_are_sound_or_refused(names, offset, shape, radius, method, seed):
    torch.manual_seed(seed)
    first = nn.Linear(4, 4)
    first.bias.data -= offset * first.weight.sum(1)
    parts = [(PLAIN | DUBIOUS)[name]() for name in names]
    net = nn.Sequential(nn.Flatten(), first, *parts, nn.Linear(4, 3)).eval()
    x, y, std = offset + torch.rand(5, 2, 2), torch.arange(5) % 3, torch.ones(())
    normalized = None if shape is None else (torch.rand(shape), std := 0.2 + torch.rand(shape))
    try:
        region = Region(x, Threat("linf", radius), normalized)
        proved = Prover(net, method).margins(region, y, effort=0.01)
    except UnsupportedOperation:
        assert DUBIOUS.keys() & names
        return
    for part in filter(parametrize.is_parametrized, parts):  # A proof takes them as computed.
        parametrize.remove_parametrizations(part, "weight")
    net.double()
    reach = radius / (std[:, None] if shape == (2,) else std).double()  # One for each channel.
    for points in x.double() + reach * CORNERS:
        assert (margins_of(net(points), y) >= proved - 1e-14 * (1 + 100 * offset)).all()


@settings(max_examples=20)
@given(st.lists(st.sampled_from(list(PLAIN)), min_size=1, max_size=3), st.integers(0, 10**6))
def test_an_awkward_voter_depends_on_its_drawn_weights_alone(names, seed):
    torch.manual_seed(seed)
    net = nn.Sequential(*(PLAIN[name]() for name in names), nn.Linear(4, 3)).eval()
    gaussian, x = GaussianNetwork(net, 0.1).eval(), torch.randn(5, 4)
    voter = gaussian.voter()
    before = voter(x)
    for weight in (*net.parameters(), *gaussian.parameters()):
        weight.data = weight.data + 1
    assert torch.equal(voter(x), before)


def test_a_hook_that_matters_only_late_in_the_data_is_followed():
    net = grid.threshold()
    net.bias.data += torch.tensor([1.5, 1.5])
    net.register_forward_hook(
        lambda _, x, out: out.clamp(max=1.5) if isinstance(out, Tensor) else out
    )
    x = torch.cat([torch.linspace(0, 0.3, 2000), torch.linspace(0.7, 1, 2000)])[:, None]
    data = TensorDataset(x, (x[:, 0] > 0.5).long())
    assert certify_network(net, data, grid.THREAT, allow_duplicates=True).empirical == 0.5


def test_normalising_each_pixel_gives_the_region_that_attacks_search():
    x = torch.zeros(100, 4, 4)
    x[:, 3, 0] = grid.X[:, 0]
    std = torch.tensor([[0.1, 1, 1, 10]])
    net = Function(lambda x, fc: fc(0.1 * x[:, 3, :1]), grid.threshold())
    attack = Uniform(grid.THREAT, normalized=(0, std))
    found = verify(net, x / std, grid.Y, grid.THREAT, attack=attack, normalized=(0, std))
    assert torch.equal(found.proved, grid.ASTUTE)


@pytest.mark.parametrize(("offset", "radius"), [(1e4, 0.05), (1e7, 0.05), (2**24, 0.9)])
@pytest.mark.parametrize("method", ["intervals", "linear"])
def test_rounding_at_a_large_offset_proves_nothing_false(offset, radius, method):
    torch.manual_seed(0)
    net, x = nn.Linear(6, 2), offset + 3 * torch.randn(2000, 6)
    net.bias.data -= offset * net.weight.sum(1)
    lead = (net.weight[1].double() - net.weight[0].double()).detach()
    exact = x.double() @ lead + net.bias[1].double() - net.bias[0].double()
    proved = Prover(net, method).proves(Region(x, Threat("linf", radius)), (exact > 0).long())
    assert proved.any()
    assert (exact.abs()[proved] > radius * lead.abs().sum()).all()


def test_proofs_ignore_autocast_and_reduced_precision():
    x, y = 0.6 + torch.tensor([[-1e-5], [1e-5]]), torch.tensor([1, 1])
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            proved = Prover(grid.threshold()).proves(Region(x, grid.THREAT), y)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert proved.tolist() == [False, True]


def test_a_witness_against_a_proof_asks_for_a_bug_report():
    class Credulous(verifiers.Verifier):
        name = "credulous"

        def tighten(self, subject, findings):
            findings.margins[:] = 1

    with pytest.raises(ContradictionError, match="report"):
        verify(grid.threshold(), grid.X, grid.Y, grid.THREAT, method=Credulous())


def test_an_error_of_the_networks_own_rounding_leaves_the_example_undecided():
    net = Function(lambda x, fc: fc(x) + 2**22, grid.threshold())
    x, y = torch.tensor([[0.8]]), torch.tensor([1])
    with pytest.warns(UserWarning, match="own rounding"):
        assert verify(net, x, y, grid.THREAT).undecided.all()
