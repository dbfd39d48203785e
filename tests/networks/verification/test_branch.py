import signal
import sys
import time
from concurrent.futures import FIRST_COMPLETED, wait
from functools import cache
from traceback import walk_stack

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

from lightning_robust import Threat, robust_radii, verify
from lightning_robust.core.deadline import CLOCK
from lightning_robust.networks.verification.branch import (
    folding,
    matrices,
    neurons,
    parts,
    run,
    search,
)
from lightning_robust.networks.verification.branch.ascent import Ascent
from lightning_robust.networks.verification.branch.cells import ACTIVE, INACTIVE, WHOLE
from lightning_robust.networks.verification.branch.cuts import Cuts
from lightning_robust.networks.verification.branch.problem import Problem
from lightning_robust.networks.verification.branch.tree import Tree
from lightning_robust.networks.verification.linear import bounds
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region
from tests.networks.verification.oracles import l2_radius, linf_radius, relu_network

CASES = {"linf": (linf_radius, (4, 8, 8, 3)), "l2": (l2_radius, (3, 4, 4, 3))}


@pytest.fixture(params=["neurons", "inputs"])
def splitting(request, monkeypatch):
    """Each way of splitting must decide the small networks by itself."""
    monkeypatch.setattr(run, "INPUT_SHARES", [(10, float(request.param == "inputs"))])


@cache
def exact(norm, seed, count):
    oracle, widths = CASES[norm]
    net = relu_network(seed, *widths)
    x = torch.randn(count, widths[0], dtype=torch.float64) / 2
    y = net(x).argmax(1)
    radii = [oracle(net, row, label) for row, label in zip(x.numpy(), y.tolist(), strict=True)]
    return net, x, y, torch.tensor(radii).double()


@pytest.mark.slow
@pytest.mark.parametrize("norm", CASES)
@pytest.mark.parametrize("seed", [0, 1, 2, 28])  # HiGHS fails on 2, and 28's bound rises slowly.
def test_examples_are_decided_just_either_side_of_the_exact_radius(norm, seed, splitting):
    net, x, y, radii = exact(norm, seed, 4)
    assert (radii < 1).any()
    for row in (radii < 1).nonzero():
        for factor in (0.9995, 1.0005):
            threat = Threat(norm, factor * radii[row].item())
            found = verify(net, x[row], y[row], threat, method="branch")
            assert (found.proved.item(), found.refuted.item()) == (factor < 1, factor > 1)


@pytest.mark.slow
@pytest.mark.parametrize("norm", CASES)
@pytest.mark.parametrize("seed", range(4, 8))
def test_without_an_attack_nothing_beyond_the_radius_is_proved(norm, seed):
    net, x, y, radii = exact(norm, seed, 4)
    for factor in (0.99, 1.001, 1.05):
        tried = factor * radii.clamp(max=0.9)
        proved = Prover(net, "branch").proves(Region(x, Threat(norm, 1)).at(tried), y, effort=0.3)
        assert proved.tolist() == (tried < radii).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("norm", CASES)
def test_radii_close_on_the_exact_ones(norm):
    net, x, y, radii = exact(norm, 1, 5)
    loose, tight = (robust_radii(net, x, y, Threat(norm, 1), method=m) for m in (None, "branch"))
    for found in (loose, tight):
        assert (found.lower <= radii + 1e-6).all()
        assert (radii <= found.upper + 1e-6).all()
    assert (tight.upper - tight.lower)[radii < 1].max() < 0.005
    assert (tight.lower - loose.lower).max() > 0.01


def spied(monkeypatch, owner, name):
    """The arguments and the result of each call."""
    original, calls = getattr(owner, name), []

    def spy(*args, **options):
        calls.append((args, original(*args, **options)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, spy)
    return calls


def blind_search(monkeypatch):
    """It is kept from seeing counterexamples, so that only sound bounds leave an example open."""
    monkeypatch.setattr(run, "INPUT_SHARES", [])
    monkeypatch.setattr(Problem, "look_at", lambda *_: False)


def check_either_side(net, x, y, radii):
    for factor in (0.999, 1.001):
        region = Region(x, Threat("linf", 1)).at(factor * radii)
        proved = Prover(net, "branch").proves(region, y, effort=1 if factor < 1 else 0.03)
        assert proved.tolist() == [factor < 1] * len(x)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_planes_and_clipping_keep_the_counterexample(monkeypatch, layout):
    blind_search(monkeypatch)
    clipped = spied(monkeypatch, search, "clip")
    monkeypatch.setattr(search, "_TRIAL_LEAVES", 0)
    if layout == "sparse":
        monkeypatch.setattr(matrices, "_SPARSE_FROM", 0)
        monkeypatch.setattr(matrices, "_SPARSE_COST", 0)
    check_either_side(*with_many_open_neurons())
    assert clipped


@pytest.mark.slow
def test_cuts_keep_the_counterexample(monkeypatch):
    blind_search(monkeypatch)
    planted = spied(monkeypatch, Cuts, "__init__")
    net, x, y, radii = with_a_large_tree()
    check_either_side(net, x, y, radii)
    planted.clear()
    radius = 1.5 * radii.item()
    Prover(net, "branch").proves(Region(x, Threat("linf", radius)), y, effort=0.03)
    (cuts, system), _ = max(planted, key=lambda call: len(call[0][0]))
    points = radius * (3 * torch.randn(20_000, 10, dtype=x.dtype)).clamp(-1, 1)
    errors = points[net(points).argmax(1) != y]
    assert len(cuts) > 0
    assert len(errors) > 0
    signs = torch.where(net[0](errors)[:, system.layers[0].places].T > 0, ACTIVE, INACTIVE)
    assert not cuts.apply(signs)[1].any()
    implications = 0
    for neuron in torch.arange(len(signs)):
        implied = cuts.apply(signs.index_fill(0, neuron, WHOLE))[0][neuron]
        assert ((implied == WHOLE) | (implied == signs[neuron])).all()
        implications += (implied != WHOLE).sum()
    assert implications > 0


@pytest.mark.slow
def test_halving_keeps_the_counterexample(monkeypatch):
    blind_search(monkeypatch)
    halved = spied(monkeypatch, search.Part, "halves")
    for name in ("_SLOW", "_TRIAL", "_LEAST_TRIAL", "FEW_NEURONS"):
        monkeypatch.setattr(search, name, -1)
    monkeypatch.setattr(parts, "_MOST_PARTS", 3)
    check_either_side(*with_a_large_tree())
    assert halved


def with_radii(net, x):
    y = net(x).argmax(1)
    radii = [linf_radius(net, *each) for each in zip(x.numpy(), y.tolist(), strict=True)]
    return net, x, y, torch.tensor(radii).double()


@cache
def with_many_open_neurons():
    net = relu_network(1, 12, 16, 12, 2)
    net[0].weight.data *= torch.rand(16, 12) < 0.6
    return with_radii(net, torch.randn(2, 12, dtype=torch.float64))


@cache
def with_a_large_tree():
    """Pairs of neurons nearly cancel, which no relaxation of single neurons can see."""
    net = relu_network(0, 10, 18, 2)
    first, last = net[0], net[2]
    first.weight.data[9:] = first.weight.data[:9] + 0.05 * torch.randn(9, 10)
    first.bias.data[9:] = first.bias.data[:9]
    last.weight.data[:, 9:] = -last.weight.data[:, :9]
    last.bias.data = last.bias.new_tensor([0.3, 0])
    return with_radii(net, torch.zeros(1, 10, dtype=torch.float64))


@pytest.mark.slow
@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU])
def test_smooth_networks_of_two_inputs_close_their_brackets(activation):
    net = relu_network(2, 2, 6, 6, 2)
    net[1] = net[3] = activation()
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 201).double()] * 2)
    leads = (net(grid) @ grid.new_tensor([1, -1])).detach()
    x, y = grid.new_zeros(1, 2), torch.tensor([0])
    bias = net[-1].bias.data[0].item() - leads.min().item()
    for margin in (0.01, -0.001):
        net[-1].bias.data[0] = bias + margin
        assert not Prover(net).proves(Region(x, Threat("linf", 1)), y)
        found = verify(net, x, y, Threat("linf", 1), method="branch")
        assert (found.proved.item(), found.refuted.item()) == (margin > 0, margin < 0)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU])
def test_smooth_neurons_are_split_where_the_inputs_are_many(activation):
    """Three neurons that cancel one another leave a constant margin."""
    net = relu_network(0, 30, 3, 2)
    net[0].weight.data[:] = net[0].weight.data[0].clone()
    net[0].bias.data[:] = 0
    net[1] = activation()
    net[2].weight.data = net[2].weight.new_tensor([[2, -1, -1], [0, 0, 0]])
    net[2].bias.data = net[2].bias.new_tensor([0.05, 0])
    region, y = Region(torch.zeros(1, 30).double(), Threat("linf", 0.3)), torch.tensor([0])
    linear, branch = (Prover(net, m).margins(region, y)[0, 1] for m in ("linear", "branch"))
    assert linear < 0 < branch <= 0.05


def test_a_tree_lasts_from_one_turn_to_the_next(monkeypatch):
    blind_search(monkeypatch)
    monkeypatch.setattr(run, "_FIRST_WORK", 0.02)
    monkeypatch.setattr(run, "_LONGEST_TURN", 0.02)
    monkeypatch.setattr(neurons, "batch_width", lambda *_: 4)
    turns = spied(monkeypatch, parts.GroupSearch, "run")
    net, x, y, radii = with_a_large_tree()
    assert Prover(net, "branch").proves(Region(x, Threat("linf", 0.99 * radii.item())), y)
    assert len(turns) > 1
    assert len({args[0] for args, _ in turns}) == 1


@pytest.mark.slow
def test_a_search_goes_on_with_smaller_batches_where_the_memory_runs_out(monkeypatch):
    monkeypatch.setattr(run, "INPUT_SHARES", [])
    split, refused = Tree.split, []

    def within_memory(tree, places):
        if len(places) > 4:
            refused.append(tree.frontier.take(places))
            raise torch.OutOfMemoryError
        split(tree, places)

    monkeypatch.setattr(Tree, "split", within_memory)
    check_either_side(*with_a_large_tree())
    assert refused


class NoWaiting(TorchDispatchMode):
    """Refuses what makes the host wait for an accelerator."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not any(
            "dynamic_output" in str(tag) or "data_dep" in str(tag) for tag in function.tags
        )
        return function(*args, **(kwargs or {}))


@pytest.mark.slow
def test_the_ascent_never_waits_for_its_device(monkeypatch, device):
    ascend, checked = Ascent.ascend, []

    def without_waiting(*args):
        with NoWaiting():
            checked.append(ascend(*args))
        return checked[-1]

    monkeypatch.setattr(Ascent, "ascend", without_waiting)
    net, x, y, threat = hard(1)
    Prover(net.to(device), "branch").margins(Region(x.to(device), threat), y, effort=0.001)
    assert checked
    with NoWaiting(), pytest.raises(AssertionError):
        x.sum().item()


def hard(count=8):
    net = relu_network(0, 30, 60, 60, 60, 60, 2).float()
    net[-1].bias.data[0] += 12
    return net, torch.randn(count, 30), torch.zeros(count).long(), Threat("linf", 0.5)


@pytest.mark.slow
def test_a_fixed_effort_repeats_on_any_number_of_threads():
    net, x, y, threat = hard(3)
    found, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(Prover(net, "branch").margins(Region(x, threat), y, effort=0.02))
    torch.set_num_threads(before)
    torch.testing.assert_close(*found)
    assert (found[0] > Prover(net).margins(Region(x, threat), y))[:, 1].all()


def test_what_is_open_when_time_ends_is_undecided(capsys, monkeypatch):
    take_turn = run.Case.take_turn

    def outlast_the_budget(case, deadline):
        take_turn(case, deadline)
        monkeypatch.setattr(CLOCK, "now", lambda: time.monotonic() + 600)

    monkeypatch.setattr(run.Case, "take_turn", outlast_the_budget)
    monkeypatch.setattr(run, "tqdm", lambda **bar: tqdm(**bar | {"delay": 0, "mininterval": 0}))
    found = verify(*hard(), method="branch", time_budget=600)
    assert found.undecided.any()
    assert "open=" in capsys.readouterr().err


def is_branching():
    frames = (frame for top in sys._current_frames().values() for frame, _ in walk_stack(top))
    return any(frame.f_code is run.Case.take_turn.__code__ for frame in frames)


def test_ctrl_c_stops_the_workers(monkeypatch):
    def interrupted(futures, *_):
        if is_branching():
            signal.raise_signal(signal.SIGINT)
        return wait(futures, 0.001, FIRST_COMPLETED)

    monkeypatch.setattr("lightning_robust.core.threads.wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        verify(*hard(), method="branch", time_budget=600)
    assert not is_branching()


@pytest.mark.parametrize(
    ("module", "limit", "method"),
    [(bounds, "LAYER_ALLOWANCE", "linear"), (folding, "MAX_NEURONS", "branch")],
)
def test_a_network_that_is_too_large_falls_back_and_says_so(monkeypatch, module, limit, method):
    net, x, y, threat = hard(2)
    looser, linear = (Prover(net, m).margins(Region(x, threat), y) for m in ("intervals", "linear"))
    monkeypatch.setattr(module, limit, 50)
    with pytest.warns(UserWarning, match="too large.*fall back"):
        found = Prover(net, method).margins(Region(x, threat), y)
    assert (looser <= found).all()
    assert (found[:, 1] < linear[:, 1]).all() if method == "linear" else found.allclose(linear)
