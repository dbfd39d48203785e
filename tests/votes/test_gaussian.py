import pytest
import torch
from torch import nn

from lightning_robust.core.seeds import stream
from lightning_robust.networks.calling.margins import cross_entropy, margins_of, voter_loss
from lightning_robust.votes.gaussian import GaussianNetwork
from lightning_robust.votes.vote import vote, vote_scores
from tests.toys import network


def test_draws_have_the_variance_not_its_square():
    gaussian = GaussianNetwork(network(), 0.04)
    noise = gaussian.draw(stream(0), 5000)["0.weight"] - gaussian.net[0].weight
    assert noise.var().item() == pytest.approx(0.04, rel=0.02)
    assert abs(noise.mean()) < 0.002


def test_kl_matches_torch_distributions():
    prior, posterior = (GaussianNetwork(network(seed=seed), 0.3) for seed in (0, 1))
    q, p = (
        torch.distributions.Normal(nn.utils.parameters_to_vector(g.parameters()), 0.3**0.5)
        for g in (posterior, prior)
    )
    expected = torch.distributions.kl_divergence(q, p).sum().item()
    assert posterior.kl(prior).item() == pytest.approx(expected, rel=1e-5)


def test_frozen_parameters_are_neither_drawn_nor_in_the_kl():
    net = network()
    net[0].requires_grad_(False)
    prior, posterior = GaussianNetwork(net, 1.0), GaussianNetwork(net, 1.0)
    posterior.net[0].weight += 1
    assert set(prior.draw()) == {"2.weight", "2.bias"}
    assert posterior.kl(prior) == 0


def test_tied_weights_are_drawn_once():
    layer = nn.Linear(3, 3, bias=False)
    gaussian = GaussianNetwork(nn.Sequential(layer, layer), 1.0)
    (weight,) = gaussian.draw(stream(0)).values()
    torch.testing.assert_close(gaussian.voter(stream(0))(torch.eye(3)), (weight @ weight).T)


@pytest.mark.parametrize(
    ("net", "variance", "cause"),
    [
        (nn.Linear(2, 2), 0.0, "variance"),
        (nn.Linear(2, 2).requires_grad_(False), 1.0, "no trainable"),
        (nn.LazyLinear(2), 1.0, "lazy"),
    ],
)
def test_refusals(net, variance, cause):
    with pytest.raises(ValueError, match=cause):
        GaussianNetwork(net, variance)


def test_losses_match_their_definitions():
    logits, y = torch.randn(50, 4, generator=stream(0)), torch.arange(50) % 4
    margins = margins_of(logits, y)
    torch.testing.assert_close(voter_loss(margins, "soft"), 1 - logits.softmax(1)[range(50), y])
    torch.testing.assert_close(voter_loss(margins, "hard"), (logits.argmax(1) != y).float())
    expected = nn.functional.cross_entropy(logits, y, reduction="none")
    torch.testing.assert_close(cross_entropy(margins), expected)


def test_ties_and_nan_are_errors():
    margins = margins_of(torch.tensor([[1.0, 1.0], [torch.nan, 0.0]]), torch.tensor([0, 0]))
    assert voter_loss(margins, "hard").tolist() == [1, 1]
    assert voter_loss(margins, "soft").tolist() == [0.5, 1]


def test_a_hard_vote_counts_ballots_and_has_the_soft_votes_gradient():
    networks = [network(3, seed=seed) for seed in range(5)]
    x = torch.randn(20, 4, generator=stream(0), requires_grad=True)
    hard, soft = (vote(networks, x, kind)[0] for kind in ("hard", "soft"))
    ballots = torch.stack([net(x).argmax(1) for net in networks])
    torch.testing.assert_close(hard[:, 2], (ballots == 2).float().mean(0))
    torch.testing.assert_close(soft, torch.stack([n(x).softmax(1) for n in networks]).mean(0))
    assert (hard.argmax(1) != soft.argmax(1)).any()
    assert torch.equal(vote_scores(*vote(networks, x, "hard")).argmax(1), hard.argmax(1))
    torch.testing.assert_close(*(torch.autograd.grad(s[:, 0].sum(), x) for s in (hard, soft)))
