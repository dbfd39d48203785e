import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust import BoundLogger, PosteriorModule, PriorModule, certify
from tests import toys


def quick(posterior, data, draws=2000):
    risk = posterior.hparams["objective"]
    return certify(posterior, data, risk=risk, n=3, draws=draws, progress=False)


@pytest.fixture(scope="module")
def data():
    return toys.split()


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["averaged", "averaged_max", "worst_case"])
@pytest.mark.parametrize(("voters", "classes"), [("hard", 3), ("soft", 2)])
def test_training_lowers_the_bound_of_a_weak_prior(objective, voters, classes):
    data = toys.PacBayesDataModule(toys.blobs(1200, classes, spread=0.2), None, "all", 20)
    torch.manual_seed(0)
    prior = toys.new_prior(nn.Linear(4, classes), variance=0.25)
    posterior = PosteriorModule(prior, objective, voters, data_free=True, learning_rate=0.1)
    before = quick(posterior, data)
    trainer = toys.trainer(3, callbacks=BoundLogger())
    trainer.fit(posterior, data)
    after = quick(posterior, data, draws=20_000)
    assert after.bound < min(0.5, before.bound - 0.3)
    assert (after.risk, after.priors, before.kl) == (objective, 1, 0)
    logged = trainer.callback_metrics
    assert logged["posterior/kl"] == pytest.approx(after.kl, rel=1e-5)
    assert logged["posterior/empirical"] == pytest.approx(after.empirical, abs=0.03)
    assert logged["posterior/bound_estimate"] == pytest.approx(after.bound, abs=0.08)


@pytest.mark.slow
def test_the_default_learning_rate_improves_a_weak_prior_and_spares_a_narrow_one(data):
    large = toys.PacBayesDataModule(toys.blobs(2000), None, "all", 40)
    weak = PosteriorModule(toys.new_prior(variance=0.05), data_free=True)
    before = quick(weak, large).bound
    assert quick(toys.fitted(weak, large, 5), large).bound < before - 0.3
    assert weak.log_c > math.log(0.1)
    narrow = PosteriorModule(toys.new_prior(variance=1e-10), data_free=True)
    assert quick(toys.fitted(narrow, data), data).kl < 1


def test_an_untrained_prior_is_refused_unless_asked_for():
    with pytest.raises(ValueError, match="data_free=True"):
        PosteriorModule(toys.new_prior())


def test_plain_loaders_and_other_splits_are_refused(data):
    posterior = toys.trained_posterior(data)
    with pytest.raises(ValueError, match="not on plain loaders"):
        toys.trainer().fit(posterior, DataLoader(data.bound_set))
    with pytest.raises(ValueError, match="not the split"):
        toys.fitted(posterior, toys.split(bound_size=121))


def test_it_copies_the_prior_and_notices_a_changed_one(data):
    prior = toys.fitted(toys.new_prior(), data)
    posterior = PosteriorModule(prior)
    before = quick(posterior, data)
    prior.picked.net[0].weight += 1
    assert quick(posterior, data) == before
    with pytest.raises(ValueError, match="changed after it was picked"):
        PosteriorModule(prior)


def test_only_a_counted_variance_can_be_chosen(data):
    prior = toys.fitted(toys.new_prior(variance=[1e-4, 1.0]), data)
    assert quick(PosteriorModule(prior), data).variance == 1e-4
    assert quick(PosteriorModule(prior, variance=1.0), data).variance == 1.0
    with pytest.raises(ValueError, match="not counted in T"):
        PosteriorModule(prior, variance=0.5)


def test_batch_norm_and_frozen_weights_learn_nothing_from_s(data):
    net = toys.network(2, nn.BatchNorm1d(8), nn.Dropout())
    net[0].requires_grad_(False)
    posterior = toys.trained_posterior(data, net).train()
    posterior(data.test_set.tensors[0])
    constants = posterior.gaussian.constants()
    torch.testing.assert_close(constants, posterior.prior.constants(), rtol=0, atol=0)
    assert torch.equal(constants["0.weight"], net[0].weight)


def test_the_vote_is_fixed_by_its_seed_and_survives_a_checkpoint(data):
    net = toys.network()
    net[0].bias.requires_grad_(False)
    posterior, trainer = toys.trained_posterior(data, net, voters="soft"), toys.trainer()
    trainer.fit(posterior, data)
    trainer.save_checkpoint("q.ckpt")
    loaded = PosteriorModule.load_from_checkpoint("q.ckpt", net=toys.network(seed=5))
    x = data.test_set.tensors[0]
    assert torch.equal(loaded(x), posterior(x))
    torch.testing.assert_close(posterior(x).sum(1), torch.ones(60))
    assert quick(loaded, data) == quick(posterior, data)
    assert trainer.test(loaded, data, verbose=False)[0]["test/accuracy"] == pytest.approx(
        (posterior(x).argmax(1) == data.test_set.tensors[1]).float().mean().item()
    )
    with pytest.raises(ValueError, match="net="):
        PosteriorModule.load_from_checkpoint("q.ckpt")


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_other_precisions(data, precision):
    prior = toys.fitted(toys.new_prior(), data)
    posterior = toys.fitted(PosteriorModule(prior), data, precision=precision)
    single = toys.fitted(PosteriorModule(prior), data)
    assert quick(posterior, data).bound == pytest.approx(quick(single, data).bound, abs=0.005)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"objective": "worst"}, "one of"),
        ({"objective": "worst_case"}, "needs threat="),
        ({"voters": "signed"}, "voters"),
        ({"delta": 1.0}, "delta"),
        ({"vote_size": 10**6}, "limit"),
        ({"learning_rate": 0.1, "optimizer": torch.optim.SGD}, "not both"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ValueError, match=cause):
        PosteriorModule(PriorModule(toys.network()), data_free=True, **options)
