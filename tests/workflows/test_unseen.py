"""On noise every model errs half of the time, so any certificate below one half is false."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import Threat, certify_network, fit_and_certify
from tests import toys
from tests.networks.verification.parts import Function

THREAT = Threat("linf", 0.001)


def noise(rows=400):
    torch.manual_seed(0)
    return TensorDataset(torch.randn(rows, 400), torch.randint(2, (rows,)))


def run(net, data, **options):
    settings = {"risk": "worst_case", "prior_epochs": 10, "posterior_epochs": 1, "draws": 2000}
    settings |= {"prior_kwargs": {"learning_rate": 0.05}, "trainer_kwargs": toys.QUIET}
    return fit_and_certify(net, data, None, THREAT, logger=False, **settings | options)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2, 400))
        self.ws = [self.w]

    def forward(self, x):
        return x @ self.ws[0].T


def compiled():
    net = nn.Linear(400, 2)
    net.forward = torch.compile(net.forward, backend="eager")
    return net


def under_two_names():
    net = Function(lambda x, body: body(x), nn.Sequential(nn.Linear(400, 2)))
    net.fc = net.layers[0][0]
    return net


@pytest.mark.parametrize("make", [Listed, compiled, under_two_names])
def test_a_voter_runs_on_its_drawn_weights_and_the_users_network_is_untouched(make):
    net = make()
    before = [weight.clone() for weight in net.parameters()]
    result = run(net, noise(), variance=[1e-6, 1], posterior_epochs=20)
    x, y = result.data.prior_set[:]
    assert result.certificate.bound >= 0.5
    assert (result.posterior.prior_network()(x).argmax(1) == y).float().mean() > 0.7
    assert all(map(torch.equal, before, net.parameters()))


def test_a_network_is_not_certified_on_rows_that_it_has_seen():
    data = noise()
    first = run(nn.Linear(400, 2), data)
    mean, learned = first.posterior.prior_network(), first.posterior.gaussian.net
    for attempt in (
        lambda: run(mean.requires_grad_(), data, seed=1),
        lambda: certify_network(mean, data, THREAT),
        lambda: certify_network(learned, first.data.bound_set, THREAT),
    ):
        with pytest.raises(ValueError, match=r"trained|seen|learn"):
            attempt()
    assert certify_network(mean, first.data.bound_set, THREAT).priors == 10


def test_near_copies_are_refused_and_groups_keep_them_together():
    groups = torch.arange(100).repeat(8)
    x, y = noise(100)[groups]
    data = TensorDataset(x + 1e-3 * torch.randn_like(x), y)
    with pytest.raises(ValueError, match="groups="):
        run(nn.Linear(400, 2), data, vote="drawn", prior_epochs=1)
    certificate = run(nn.Linear(400, 2), data, vote="drawn", groups=groups).certificate
    assert (certificate.m, certificate.bound >= 0.5) == (50, True)
    assert "new group" in " ".join(str(certificate).split())
