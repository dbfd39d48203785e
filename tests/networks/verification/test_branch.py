import _thread
import sys
import threading
import time
from functools import cache
from traceback import walk_stack

import pytest
import torch

from lightning_robust import Threat, robust_radii, verify
from lightning_robust.networks.verification.branch import folding, run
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


@pytest.mark.parametrize("norm", CASES)
@pytest.mark.parametrize("seed", range(4, 8))
def test_without_an_attack_nothing_beyond_the_radius_is_proved(norm, seed):
    net, x, y, radii = exact(norm, seed, 4)
    for factor in (0.99, 1.001, 1.05):
        tried = factor * radii.clamp(max=0.9)
        proved = Prover(net, "branch").proves(Region(x, Threat(norm, 1)).at(tried), y, effort=0.3)
        assert proved.tolist() == (tried < radii).tolist()


@pytest.mark.parametrize("norm", CASES)
def test_radii_close_on_the_exact_ones(norm):
    net, x, y, radii = exact(norm, 1, 5)
    loose, tight = (robust_radii(net, x, y, Threat(norm, 1), method=m) for m in (None, "branch"))
    for found in (loose, tight):
        assert (found.lower <= radii + 1e-6).all()
        assert (radii <= found.upper + 1e-6).all()
    assert (tight.upper - tight.lower)[radii < 1].max() < 0.005
    assert (tight.lower - loose.lower).max() > 0.01


def hard(count=8):
    net = relu_network(0, 30, 60, 60, 60, 60, 2).float()
    net[-1].bias.data[0] += 12
    return net, torch.randn(count, 30), torch.zeros(count).long(), Threat("linf", 0.5)


def test_a_fixed_effort_repeats_on_any_number_of_threads():
    net, x, y, threat = hard(3)
    found, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(Prover(net, "branch").margins(Region(x, threat), y, effort=0.02))
    torch.set_num_threads(before)
    torch.testing.assert_close(*found)
    assert (found[0] > Prover(net).margins(Region(x, threat), y))[:, 1].all()


def test_what_is_open_when_time_ends_is_undecided(capsys):
    found = verify(*hard(), method="branch", time_budget=4)
    assert found.undecided.any()
    assert "open=" in capsys.readouterr().err


def is_branching():
    frames = (frame for top in sys._current_frames().values() for frame, _ in walk_stack(top))
    return any(frame.f_code is run.Case.take_turn.__code__ for frame in frames)


def test_ctrl_c_stops_the_workers():
    def interrupt_the_branching():
        while not is_branching():
            time.sleep(0.05)
        _thread.interrupt_main()

    threading.Thread(target=interrupt_the_branching, daemon=True).start()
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
