from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_robust import IFGSM, PGD, MarginAttack, TorchAttack
from lightning_robust.networks.calling.outputs import Logits
from tests.networks.attacks.linear import linear_case, survivors

Z = 200 * torch.tensor([[1.0, -2.0, 0.5], [-1.0, 3.0, 0.0]])


def overwritten(z):
    shares = z.softmax(1)
    z.zero_()
    return shares


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "net",
    [
        lambda z: {"loss": z.sum(), "logits": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: (z,),
        lambda z: z.squeeze(),
        lambda z: z.softmax(-1).squeeze(),
        lambda z: {"shares": functional.softmax(z[..., None, None], dim=1).flatten(1).double()},
        lambda z: z.log_softmax(1).exp(),
        lambda z: torch.special.softmax(z, 1).log(),
        nn.Softmax(1),
        nn.Sigmoid(),
        torch.compile(nn.Softmax(1), backend="eager"),
        overwritten,
    ],
)
def test_saturated_outputs_give_back_their_logits(net, rows):
    logits = Logits(net)
    for _ in range(2):
        assert torch.equal(logits(Z[:rows].clone()), Z[:rows])


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "tail", [nn.Identity(), torch.squeeze, torch.sigmoid, torch.sigmoid_, nn.LogSigmoid()]
)
def test_a_single_output_is_the_second_of_two_logits(tail, rows):
    z = torch.tensor([[0.25], [0.75]])[:rows]
    assert torch.equal(Logits(tail)(z.clone()), torch.cat([0 * z, z], 1))


def masked(z):
    shares = z.softmax(1)
    shares[:, 0] = 0
    return shares


@pytest.mark.parametrize(
    "net",
    [
        masked,
        lambda z: z.softmax(1).mul_(torch.tensor([0.0, 1, 1])),
        lambda z: z.softmax(1).flip(1),
        lambda z: z.softmax(0),
        lambda z: z.sigmoid().clamp(max=0.6),
        lambda z: z.softmax(1).long().float() - 1,
        lambda z: (z.softmax(1) + (2 * z).flip(1).softmax(1)) / 2,
    ],
)
def test_the_predicted_class_is_always_the_networks_own(net):
    z = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Logits(net)(z).argmax(1), net(z).argmax(1))


@pytest.mark.parametrize("net", [lambda z: 1 - z.sigmoid(), lambda z: 1 / (1 + z.exp())])
def test_one_hidden_probability_needs_outputs(net):
    z = torch.tensor([[-1.0], [2.0]])
    with pytest.raises(ValueError, match="outputs='probabilities'"):
        Logits(net)(z)
    assert Logits(net, "probabilities")(z).argmax(1).tolist() == [1, 0]
    assert Logits(net, "logits")(z).argmax(1).tolist() == [1, 1]


def test_hidden_probabilities_become_logarithms_and_saturation_is_warned_of():
    def by_hand(z):
        return (z - z.logsumexp(1, keepdim=True)).exp()

    torch.testing.assert_close(Logits(by_hand)(Z / 200), (Z / 200).log_softmax(1))
    with pytest.warns(match="rounded to 0 or 1"):
        Logits(by_hand)(Z)
    simplex = (Z / 200).softmax(1)
    assert torch.equal(Logits(nn.Identity())(simplex), simplex)
    with pytest.raises(ValueError, match="outputs='logits'"):
        Logits(nn.Identity(), "probabilities")(Z)
    with pytest.raises(ValueError, match="outputs must be"):
        Logits(by_hand, "probs")


def test_each_mode_is_read_on_its_own():
    class SoftmaxInEval(nn.Module):
        def forward(self, z):
            return z if self.training else z.softmax(1)

    net = SoftmaxInEval()
    logits = Logits(net)
    for mode in (True, False, True):
        net.train(mode)
        assert torch.equal(logits(Z), Z)
        assert net.training == mode


@pytest.mark.parametrize("kind", [PGD, IFGSM, MarginAttack, lambda t: TorchAttack(t, "APGDT")])
@pytest.mark.parametrize("head", [lambda z: z.softmax(1), lambda z: z.diff().sigmoid().squeeze()])
def test_attacks_solve_a_confident_model_that_returns_probabilities(kind, head):
    case = linear_case(classes=2, scale=100, n=40)
    if kind is PGD:  # From a random start, short steps may not reach the corner.
        kind = lambda threat: PGD(threat, 2, 2 * threat.radius)  # noqa: E731
    assert torch.equal(survivors(case, kind(case.threat), lambda x: head(case.net(x))), case.astute)


@pytest.mark.parametrize("columns", [1, 4])
def test_probabilities_behind_an_embedding_are_read(columns):
    table = nn.Embedding(5, 3)

    def net(x):
        z = (table(x[:, 0].long()) + x[:, 1:].sum(1, keepdim=True)).exp()
        return z / z.sum(1, keepdim=True)

    x = torch.cat([torch.arange(5)[:, None], torch.rand(5, 3)], 1)[:, :columns]
    torch.testing.assert_close(Logits(net)(x), net(x).log())
