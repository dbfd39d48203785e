"""Attacks, proofs and radii under conditions other than "the label wins"."""

import math

import pytest
import torch
from torch import nn

from lightning_robust import PGD, Threat
from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.model import NetworkModel
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.search.model import Search
from lightning_robust.threat.region import Region
from lightning_robust.threat.specification import KeepsLabel, LinearSpecification, Specification
from tests import grid

# The first output is at most 0.7, and one of the two is at least 0.2 or 0.4.
WEIGHTS = [[-1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]
OFFSETS = torch.tensor([0.7, -0.2, -0.4], dtype=torch.float64)
THREAT = Threat("linf", 0.1)


def corner_case(device):
    torch.manual_seed(0)
    x = torch.rand(60, 2, dtype=torch.float64)
    specification = LinearSpecification(WEIGHTS, OFFSETS.expand(60, 3), [0, 1, 1], closed=True)
    radii = (0.7 - x[:, 0]).minimum((x[:, 0] - 0.2).maximum(x[:, 1] - 0.4))
    net = nn.Linear(2, 2).double()
    net.weight.data, net.bias.data = torch.eye(2).double(), torch.zeros(2).double()
    return net.to(device), x, specification, radii


@pytest.mark.slow
@pytest.mark.parametrize("method", ["intervals", "linear", "branch"])
@pytest.mark.parametrize("tail", [nn.Identity(), nn.Hardtanh(-0.05, 2)])
def test_groups_of_rows_with_offsets_are_decided_exactly(method, tail, device):
    net, x, specification, radii = corner_case(device)
    model = NetworkModel(nn.Sequential(net, tail))
    found = model.verdicts(x, specification, THREAT, Search(method=method))
    assert torch.equal(found.correct, radii >= 0)
    assert torch.equal(found.proved, radii > 0.1)
    assert torch.equal(found.refuted, radii < 0.1)
    assert not specification.is_met(found.witness)[found.refuted].any()
    torch.testing.assert_close(found.margin[found.proved], (radii - 0.1)[found.proved])


def test_their_radii_are_bracketed(device):
    net, x, specification, radii = corner_case(device)
    found = NetworkModel(net).radii(x, specification, Threat("linf", 1), Search(method="intervals"))
    exact = radii.clamp(min=0)
    assert ((found.lower <= exact + 1e-12) & (exact <= found.upper)).all()
    assert (found.upper - found.lower).max() < 0.002


def test_pgd_follows_a_specification():
    net, x, specification, radii = corner_case("cpu")
    broken = ~specification.is_met(PGD(THREAT)(net, x, specification))
    assert not (broken & (radii > 0.1)).any()
    assert broken[radii < 0.05].all()


@pytest.mark.parametrize("closed", [False, True])
def test_a_margin_of_zero_is_safe_only_if_closed(closed):
    at_least_zero = LinearSpecification([[1.0]], torch.zeros(1, 1), closed=closed)
    x = torch.tensor([[0.05]])
    found = NetworkModel(nn.ReLU()).verdicts(x, at_least_zero, THREAT, Search(prove=False))
    assert found.refuted.item() != closed


@pytest.mark.parametrize("method", ["intervals", "linear"])
def test_a_last_log_softmax_counts_where_outputs_are_not_just_compared(method):
    x = torch.tensor([[5.0, 5.0]])
    for floor, holds in [(-0.5, False), (-1.5, True)]:
        above = LinearSpecification([[1.0, 0.0]], [[-floor]])
        assert Prover(nn.LogSoftmax(1), method).proves(Region(x, THREAT), above).item() == holds


def test_the_shortcuts_for_labels_equal_their_rows():
    torch.manual_seed(0)
    labels, outputs = KeepsLabel(torch.tensor([2, 0, 1])), torch.rand(3, 4).double()
    other = labels.rows(4).offsets < math.inf
    for name, given in [("products", outputs), ("magnitudes", outputs), ("composed", outputs.T)]:
        general = getattr(Specification, name)(labels, given)
        torch.testing.assert_close(getattr(labels, name)(given)[other], general[other])
    general = Specification.margins_from(labels, labels.products(outputs), 4)
    torch.testing.assert_close(labels.margins(outputs), general)


def test_many_classes_need_no_rows(monkeypatch):
    monkeypatch.setattr(KeepsLabel, "rows", None)
    torch.manual_seed(0)
    net, x = nn.Linear(3, 1000), torch.randn(8, 3)
    search = Search(method="intervals")
    found = NetworkModel(net).verdicts(x, net(x).argmax(1), Threat("linf", 0.001), search)
    assert not found.undecided.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1.0]], [0.0]), "offsets must have shape"),
        (([[math.nan]], [[0.0]]), "finite"),
        (([[1.0]], [[0.0]], [1]), "from 0 upwards"),
        (([[1.0, 1.0, 1.0]], [[0.0]]), "about 3 outputs"),
    ],
)
def test_a_malformed_specification_is_refused(arguments, message):
    model = NetworkModel(grid.threshold())
    with pytest.raises(ValueError, match=message):
        model.verdicts(grid.X[:1], LinearSpecification(*arguments), THREAT, Search())


@pytest.mark.parametrize("ask", ["verdicts", "radii"])
def test_without_time_the_network_is_passed_over_once(ask):
    net, sizes = grid.threshold(), []
    net.register_forward_hook(lambda _, x, out: sizes.append(len(out)))
    x, y = grid.X.repeat(200, 1), grid.Y.repeat(200)
    getattr(NetworkModel(net), ask)(x, y, grid.THREAT, Search(deadline=Deadline(0)))
    assert len(x) <= sum(sizes) < 1.2 * len(x)
