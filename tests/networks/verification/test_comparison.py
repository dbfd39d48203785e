"""The recorded graph is the network, or nothing is proved."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import AttackCallback, Threat, certify_network, robust_radii, verify
from lightning_robust.core.errors import (
    ContradictionError,
    CopyMismatchError,
    FallbackWarning,
    NoProofWarning,
    UnsupportedOperation,
)
from lightning_robust.networks.graph import curves, nodes, rules, tracing
from lightning_robust.networks.verification import verifiers
from lightning_robust.networks.verification.comparison import checked_graph
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region
from lightning_robust.votes.model import VoteModel
from lightning_robust.votes.vote import DrawnVote
from tests import grid
from tests.networks.verification.parts import Function

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.core.errors.NoProofWarning")
DATA = TensorDataset(grid.X, grid.Y)


def certify(net, data=DATA, threat=grid.THREAT):
    return certify_network(net, data, threat, allow_duplicates=True)


@pytest.fixture
def miscopied(monkeypatch):
    """A threshold behind a ReLU. Its wrong rule is right on the examples, which are positive."""

    def plant():
        def wrong(site, x):
            return nodes.Activation((x.node,), curves.leaky(0.01))

        monkeypatch.setitem(rules.RULES, functional.relu, wrong)

    net = nn.Sequential(nn.ReLU(), grid.threshold())
    assert verify(net, grid.X, grid.Y, grid.THREAT, method="intervals").lower == 0.8
    plant()
    return net


def vote_of(net):
    return DrawnVote([net] * 3, "hard", grid.X)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda net: net, vote_of])
def test_a_wrong_rule_leaves_the_attacks_bracket(miscopied, wrap):
    question = (wrap(miscopied), grid.X, grid.Y, grid.THREAT)
    with pytest.warns(NoProofWarning, match="our copy"):
        found = verify(*question)
    assert (found.lower, found.upper, found.method) == (0, 0.8, "none")
    with pytest.warns(NoProofWarning, match="our copy"):
        radii = robust_radii(*question)
    assert not radii.lower.any()
    assert torch.equal(radii.refuted(0.1), ~grid.ASTUTE)


@pytest.mark.parametrize(
    "prove",
    [
        certify,
        lambda net: certify(vote_of(net)),
        lambda net: (
            VoteModel(vote_of(net)).prover(None).proves(Region(grid.X, grid.THREAT), grid.Y)
        ),
        lambda net: checked_graph(net, Region(grid.X, grid.THREAT), grid.Y),
    ],
)
def test_a_wrong_rule_gives_no_certificate(miscopied, prove):
    with pytest.raises(CopyMismatchError, match="near example"):
        prove(miscopied)


def under_callback(net, x, y, threat, **options):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            return self.net(x)

        def test_step(self, batch, index):
            pass

    callback = AttackCallback(threat, **options)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
    trainer = pl.Trainer(accelerator="cpu", callbacks=[callback], **quiet)
    trainer.test(Module(), DataLoader(TensorDataset(x, y), len(x)), verbose=False)
    return callback.verdicts


def test_a_wrong_rule_is_caught_under_the_callback(miscopied):
    with pytest.warns(NoProofWarning, match="our copy"):
        found = under_callback(miscopied, grid.X, grid.Y, grid.THREAT, verify=True)
    assert (found.lower, found.upper) == (0, 0.8)


def test_a_rule_that_is_wrong_only_at_a_witness_voids_the_proofs(monkeypatch):
    def wrong(site, x, low):
        return x.node

    monkeypatch.setitem(rules.RULES, torch.clamp_min, wrong)
    net = Function(lambda x, fc: fc(torch.clamp_min(x, 0.48)), grid.threshold())
    with pytest.warns(NoProofWarning, match="our copy"):
        verify(net, torch.tensor([[0.55]]), torch.tensor([1]), grid.THREAT)


def test_a_wrong_bound_contradicts_the_compared_points(monkeypatch):
    def narrow(self, x, unit):
        return nodes.Interval(self.at(x.middle), 0 * x.spread)

    monkeypatch.setattr(nodes.Activation, "bound", narrow)
    with pytest.raises(ContradictionError):
        certify(nn.Sequential(nn.ReLU(), grid.threshold()))


def deep_network():
    def block(x, first, norm, second):
        return (x + second(norm(first(x)).relu())).relu()

    def conv():
        return nn.Conv2d(8, 8, 3, padding=1)

    torch.manual_seed(0)
    blocks = [Function(block, conv(), nn.BatchNorm2d(8), conv()) for _ in range(12)]
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 5)]
    return nn.Sequential(nn.Conv2d(1, 8, 3), *blocks, *head).eval()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_deep_network_is_not_refused_for_its_rounding(dtype, device):
    net = deep_network().to(device, dtype)
    x = torch.cat([torch.rand(3, 1, 8, 8), torch.full((1, 1, 8, 8), 0.3)]).to(device, dtype)
    y = net(x).argmax(1)
    graph, _ = checked_graph(net, Region(x, Threat("linf", 0.01)), y)
    assert graph.coarsest == dtype


def test_errors_that_add_up_are_still_rounding():
    torch.manual_seed(0)
    equal_terms = nn.Conv2d(512, 2, 3)
    nn.init.constant_(equal_terms.weight, 0.013)
    cases = {
        equal_terms: torch.rand(4, 1, 1, 1).expand(4, 512, 3, 3),
        nn.AvgPool2d(64): torch.rand(4, 2, 1, 1).expand(4, 2, 64, 64),
        nn.Upsample(size=1777, mode="linear"): torch.rand(4, 1, 1000),
    }
    for layer, x in cases.items():
        net = nn.Sequential(layer, nn.Flatten())
        graph, _ = checked_graph(net, Region(x, Threat("linf", 0)), torch.zeros(4).long())
        assert graph.logits.shape == net(x).shape


def test_a_small_fault_in_one_layer_of_a_deep_network_is_caught(monkeypatch):
    def wrong(site, x, approximate="none"):
        return site.scaled(nodes.Activation((x.node,), curves.SMOOTH["gelu"]), 1.002)

    monkeypatch.setitem(rules.RULES, functional.gelu, wrong)
    net, x = deep_network(), torch.rand(4, 1, 8, 8)
    with pytest.raises(CopyMismatchError):
        checked_graph(net, Region(x, Threat("linf", 0.01)), net(x).argmax(1))


@pytest.mark.parametrize("method", ["intervals", "linear"])
def test_a_resize_reads_the_pixel_that_the_network_reads(method):
    resize, pixels = nn.Upsample(size=46), torch.arange(28.0).view(1, 1, 28)
    real, replayed = resize(pixels)[0, 0].long(), resize(pixels.double())[0, 0].long()
    output = int((real != replayed).nonzero()[0]) if (real != replayed).any() else 23
    net = Function(lambda x, fc: fc(resize(x)[:, :, output]), grid.threshold())
    x = torch.ones(100, 1, 28)
    x[:, 0, real[output]] = grid.X[:, 0]
    assert torch.equal(verify(net, x, grid.Y, grid.THREAT, method=method).proved, grid.ASTUTE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_a_resize_of_many_pixels_is_copied_exactly(dtype, mode):
    net = nn.Sequential(nn.Upsample(size=(46, 37), mode=mode), nn.Flatten())
    x = torch.rand(2, 1, 28, 22).to(dtype)
    graph, _ = checked_graph(net, Region(x, Threat("linf", 0)), torch.tensor([0, 1]))
    assert torch.equal(graph.result.at(graph.result.inputs[0].at(x)), net(x))


def smuggler(copy):
    def forward(x, fc):
        return fc(x - 2 * (copy(fc.weight, x) > 0.9).float())

    return Function(forward, grid.threshold())


NEAR_THE_STEP = TensorDataset(torch.linspace(0.86, 0.88, 20)[:, None], torch.ones(20).long())


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "copy",
    [
        lambda w, x: w.new_tensor(x),
        lambda w, x: w.new_tensor(data=x),
        lambda w, x: w.new_full((), x[0, 0]),
        lambda w, x: torch.full_like(x, x[0, 0]),
    ],
)
def test_values_that_are_copied_out_of_the_input_are_no_constants(copy):
    with pytest.raises(UnsupportedOperation):
        certify(smuggler(copy), NEAR_THE_STEP)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_the_comparison_catches_what_the_recording_misses(monkeypatch):
    monkeypatch.setattr(tracing, "_FIRST_IS_TEMPLATE", set())
    monkeypatch.setattr(tracing, "_REST_ARE_TEMPLATES", {"new_tensor"})
    with pytest.raises(CopyMismatchError):
        certify(smuggler(lambda w, x: w.new_tensor(x)), NEAR_THE_STEP)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.max(),
        lambda x: x + (x.max() - 5).relu(),  # Only inputs unlike these would show it.
        lambda x: x.roll(1, 0),
        lambda x: x * len(x),
        lambda x: x + 0.01 * torch.arange(len(x))[:, None],
    ],
)
def test_an_example_may_not_depend_on_its_batch(mix):
    net = Function(lambda x, fc: fc(mix(x)), grid.threshold())
    x = torch.tensor([[0.9], [0.3], [0.2], [0.1]])
    with pytest.raises((UnsupportedOperation, CopyMismatchError), match="batch"):
        Prover(net).proves(Region(x, Threat("linf", 0.01)), net(x).argmax(1))


@pytest.mark.parametrize("count", [1, 100])
def test_batch_norm_without_running_statistics_is_named(count):
    net = nn.Sequential(nn.BatchNorm1d(1, track_running_stats=False), grid.threshold())
    with pytest.warns(NoProofWarning, match="track_running_stats=True"):
        found = verify(net, grid.X[:count], grid.Y[:count], grid.THREAT)
    assert found.lower == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.core.errors.MaskedGradientWarning")
@pytest.mark.parametrize("method", ["intervals", "linear"])
@pytest.mark.parametrize(
    ("tail", "outputs"), [(nn.Sigmoid(), None), (nn.Sigmoid(), "logits"), (nn.Tanh(), None)]
)
def test_saturated_outputs_count_as_the_network_answers(tail, outputs, method):
    # Class 1 leads by 1 everywhere, but from about 17 on both outputs are 1, and class 0 wins.
    net = Function(lambda x: tail(torch.cat([x, x + 1], 1)))
    x, y = torch.tensor([[0.0], [25.0], [9.0]]), torch.ones(3).long()
    radii = {0.01: [True, False], 12: [False, False]}
    for radius, proved in radii.items():
        threat = Threat("linf", radius, (0, 30))
        found = verify(net, x, y, threat, method=method, outputs=outputs)
        assert torch.equal(found.correct, net(x).argmax(1) == y)
        assert found.proved[:2].tolist() == proved
    assert not found.proved[2]


def test_the_method_is_the_one_that_really_ran(monkeypatch):
    import warnings

    from lightning_robust.networks.verification.linear import run

    net = Function(lambda x, fc: fc(2 * x.relu() - x), grid.threshold())
    found = verify(net, grid.X, grid.Y, grid.THREAT)
    assert found.method == "linear"
    assert set(found.methods[found.proved]) == {"intervals", "linear"}
    assert (found.margin[found.proved] > 0).all()
    assert (found.seconds > 0).all()
    monkeypatch.setattr(run, "run_linear", lambda *_: warnings.warn("", FallbackWarning, 1))
    with pytest.warns(FallbackWarning):
        found = verify(net, grid.X, grid.Y, grid.THREAT, method=verifiers.Linear())
    assert found.method == "intervals"
    assert set(found.methods) == {"intervals"}


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="an older torch")
def test_the_precision_switches_still_follow_their_parent_after_a_proof():
    backends = torch.backends
    switches = [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]
    switches += [backends.cuda.matmul, backends.cudnn.conv]
    backends.mkldnn.matmul.fp32_precision = backends.cuda.matmul.fp32_precision = "none"

    def under(parent):
        with backends.flags(fp32_precision=parent):
            return [switch.fp32_precision for switch in switches]

    before = [under(parent) for parent in ("none", "ieee", "tf32")]
    for parent in ("none", "tf32"):
        with backends.flags(fp32_precision=parent):
            verify(grid.threshold(), grid.X, grid.Y, grid.THREAT, method="intervals")
    assert [under(parent) for parent in ("none", "ieee", "tf32")] == before
    assert before[1] != before[2]


def test_rounded_inputs_do_not_fool_the_callback():
    torch.manual_seed(0)
    linear = nn.Linear(200, 2)
    net = Function(lambda x, fc: fc((x * 255).round() / 255), linear)
    x, threat = (torch.rand(50, 200) * 255).round() / 255, Threat("linf", 16 / 255)
    y = net(x).argmax(1)
    exact = verify(linear, x, y, threat, method="intervals")
    assert exact.lower == exact.upper == under_callback(net, x, y, threat).upper < 0.5
