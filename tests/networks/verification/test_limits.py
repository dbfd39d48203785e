"""What the verifiers do at their limits of size, and how their work grows below them."""

import pytest
import torch
from torch import nn

from lightning_robust import OutputRange, Threat
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import FallbackWarning
from lightning_robust.networks.verification import memory
from lightning_robust.networks.verification.branch import folding, run
from lightning_robust.networks.verification.comparison import checked_graph
from lightning_robust.networks.verification.linear import examples
from lightning_robust.networks.verification.linear.bounds import Bounds
from lightning_robust.networks.verification.linear.lowering import lowered
from lightning_robust.networks.verification.linear.program import TooLarge
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region
from tests.networks.verification.oracles import relu_network
from tests.networks.verification.parts import Function

LABEL = torch.tensor([0])


def around_zero(inputs):
    return Region(torch.zeros(1, inputs, dtype=torch.float64), Threat("linf", 1.0))


def program_of(net, inputs):
    graph, enclosure = checked_graph(net.eval(), around_zero(inputs), LABEL)
    return lowered(graph, enclosure.low), enclosure


@pytest.mark.parametrize(
    ("module", "name", "limit", "cause"),
    [
        (examples, "MAX_DEPTH", 2, "more than 2 nonlinear layers deep"),
        (memory, "_main_memory", lambda: 1000, "over half of the memory"),
    ],
)
def test_beyond_its_limits_the_linear_pass_gives_way(monkeypatch, module, name, limit, cause):
    net = relu_network(0, 4, 8, 8, 8, 2)
    intervals = Prover(net, "intervals").margins(around_zero(4), LABEL)
    monkeypatch.setattr(module, name, limit)
    with pytest.warns(FallbackWarning, match=cause):
        assert torch.equal(Prover(net, "linear").margins(around_zero(4), LABEL), intervals)


def test_a_range_on_many_outputs_never_takes_their_square():
    net = relu_network(0, 2, 2, 200_000)
    with pytest.warns(FallbackWarning, match="over half of the memory"):
        margins = Prover(net).margins(around_zero(2), OutputRange(-1e3, 1e3))
    assert (margins > 0).all()


def test_the_limit_on_connections_follows_the_memory(monkeypatch):
    monkeypatch.setattr(folding, "TERMS_ALWAYS", 10)
    bounds = Bounds(*program_of(relu_network(0, 4, 8, 8, 2), 4), Deadline())
    row = torch.tensor([[1.0, -1.0]]).double(), torch.zeros(1).double()
    assert folding.fold(bounds, *row, 0, memory=10**6).system.terms > 10
    with pytest.raises(TooLarge, match="more than 10 connections"):
        folding.fold(bounds, *row, 0, memory=0)


def test_inputs_are_not_split_for_too_many_rows(monkeypatch):
    monkeypatch.setattr(run, "MOST_ROWS", 1)
    monkeypatch.setattr(run, "InputSplitting", None)
    net = nn.Sequential(Function(lambda x: x.relu() - x.relu()), nn.Flatten())
    assert Prover(net, "branch").proves(around_zero(2), OutputRange(-0.1, 0.1)).all()


def test_no_layer_is_carried_back_after_the_deadline():
    program, enclosure = program_of(relu_network(0, 4, 8, 8, 8, 2), 4)
    Bounds(program, enclosure, Deadline(0))
    assert not program.efforts
    Bounds(program, enclosure, Deadline())
    assert program.efforts


def test_a_stack_of_many_parts_does_not_take_their_square():
    count = 200
    net = Function(lambda x: torch.stack([x + part for part in range(count)], 2).flatten(1))
    program, _ = program_of(net, 2)
    assert program.size < 30 * 2 * count
    x = torch.rand(3, 2, dtype=torch.float64)
    torch.testing.assert_close(program.outputs_at(x), net(x))
