"""Formats 1 and 3 of the prior's and the posterior's checkpoints."""

from pathlib import Path

import pytest
import torch

from lightning_robust import Certificate, PosteriorModule, PriorModule, certify
from tests import toys

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def data():
    # Stored, since torch's normal numbers may differ in their last bit between processors.
    x, y = torch.load(FIXTURES / "vote_data.pt", weights_only=True)
    return toys.PacBayesDataModule(toys.TensorDataset(x, y), bound_size=120)


def test_a_stored_posterior_certifies_as_it_did(data):
    posterior = PosteriorModule.load_from_checkpoint(
        FIXTURES / "posterior_v1.ckpt", net=toys.network(seed=9)
    )
    stored = Certificate.load(FIXTURES / "certificate_v1.json")
    again = certify(posterior, data, risk="averaged", n=3, draws=5000, progress=False)
    assert (again.priors, again.attack, again.data) == (stored.priors, stored.attack, stored.data)
    assert (again.kl, again.bound) == pytest.approx((stored.kl, stored.bound), abs=0.002)


def test_a_stored_vote_must_be_redrawn_once_for_a_drawn_certificate(data):
    posterior = PosteriorModule.load_from_checkpoint(
        FIXTURES / "posterior_v1.ckpt", net=toys.network()
    )
    with pytest.raises(ValueError, match="redraw"):
        certify(posterior, data, vote="drawn")
    before = posterior.scores(data.split.x)
    posterior.redraw()
    assert not torch.equal(posterior.scores(data.split.x), before)
    assert certify(posterior, data, vote="drawn").form == "drawn_kl"
    with pytest.raises(ValueError, match="only once"):
        posterior.redraw()


def test_a_stored_prior_is_the_one_that_the_posterior_started_from(data):
    prior, posterior = (
        kind.load_from_checkpoint(FIXTURES / name, net=toys.network(seed=9))
        for kind, name in ((PriorModule, "prior_v1.ckpt"), (PosteriorModule, "posterior_v1.ckpt"))
    )
    x = data.bound_set[:][0]
    assert torch.equal(prior(x), posterior.prior_network()(x))
    assert certify(PosteriorModule(prior), data, n=1, draws=1, progress=False).priors == 5


def test_format_3_keeps_the_normalisation(data):
    prior = PriorModule.load_from_checkpoint(FIXTURES / "prior_v3.ckpt", net=toys.network(seed=9))
    posterior = PosteriorModule.load_from_checkpoint(
        FIXTURES / "posterior_v3.ckpt", net=toys.network(seed=9)
    )
    assert prior.gaussian.normalized == posterior.prior.normalized == (0.5, 0.25)
    assert torch.equal(prior(data.split.x), posterior.prior_network()(data.split.x))
    assert certify(posterior, data, progress=False).empirical == 47 / 120
