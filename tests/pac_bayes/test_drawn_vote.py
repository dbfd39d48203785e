import math
import sys

import pytest
import pytorch_lightning as pl
import torch
from scipy import stats
from torch import nn
from torch.distributions import Normal

from lightning_robust import (
    Certificate,
    PosteriorModule,
    PriorModule,
    Threat,
    Uniform,
    certify,
    certify_network,
    fit_and_certify,
    kl_inverse,
    load_run,
    verify,
)
from lightning_robust.pac_bayes.certify import ranks_agree
from tests import toys

DRAWN = {"vote": "drawn", "n": 4, "progress": False}


def trained(data, net=None, **options):
    return toys.trained_posterior(data, net, **{"kl_budget": 0.125, "vote_size": 5} | options)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_bound_of_linear_voters_from_first_principles(classes, device):
    data = toys.split(classes)
    posterior = trained(data, nn.Linear(4, classes), objective="worst_case")
    (x, y), proved = data.bound_set[:], 0
    for voter in posterior.export().networks:
        weight, bias = voter.parameters()
        logits = x @ weight.T + bias
        margins = (
            logits.gather(1, y[:, None]) - logits - 0.1 * (weight[y, None] - weight).abs().sum(2)
        )
        proved += (margins > 0).sum(1) == classes - 1
    errors = int((proved <= 2).sum())
    certificate = certify(posterior.to(device), data, **DRAWN)
    level = stats.norm.cdf(stats.norm.ppf(0.05 / 2) - 0.5)
    assert (certificate.empirical, certificate.priors) == (errors / 120, 2)
    assert certificate.bound == pytest.approx(stats.beta.isf(level, errors + 1, 120 - errors))
    certificate.save("certificate.json")
    assert Certificate.load("certificate.json") == certificate


def test_without_a_budget_the_density_ratio_is_that_of_the_deployed_voters():
    data = toys.split()
    posterior = trained(data, kl_budget=None)
    certificate, ratio = certify(posterior, data, **DRAWN), 0
    for voter in posterior.export().networks:
        for h, q, p in zip(
            voter.parameters(),
            posterior.gaussian.parameters(),
            posterior.prior.parameters(),
            strict=True,
        ):
            logs = [Normal(mean.double(), 1e-3**0.5).log_prob(h.double()).sum() for mean in (q, p)]
            ratio += (logs[0] - logs[1]).item()
    assert certificate.log_ratio == pytest.approx(ratio, abs=1e-3)
    complexity = (ratio + math.log(2 * 2 * 120**0.5 / 0.05)) / 120
    assert certificate.bound == pytest.approx(
        kl_inverse(certificate.empirical, complexity), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("voters", ["hard", "soft"])
def test_the_three_risks_are_ordered_and_a_tighter_verifier_helps(voters):
    data = toys.split(3)
    posterior = trained(data, toys.network(3, nn.ReLU(), nn.Linear(8, 8)), voters=voters)
    claims = [{"risk": "averaged"}, {"risk": "averaged_max"}]
    claims += [
        {"risk": "worst_case", "method": method} for method in ("branch", "linear", "intervals")
    ]
    losses = [certify(posterior, data, **claim, **DRAWN).empirical for claim in claims]
    assert losses == sorted(losses)
    assert losses[0] > 0
    assert losses[2] < losses[4]


def test_the_exported_vote_predicts_and_is_proved_as_was_certified():
    data = toys.split()
    posterior = trained(data, objective="worst_case")
    vote, (x, y) = posterior.export(), data.bound_set[:]
    assert not isinstance(vote, pl.LightningModule)
    assert torch.equal(vote(x), posterior(x))
    found = verify(vote, x, y, toys.THREAT)
    assert 1 - found.lower == pytest.approx(certify(posterior, data, **DRAWN).empirical)
    with pytest.raises(ValueError, match=r"seen|trained|learn"):
        certify_network(vote, data.bound_set, toys.THREAT)


def test_training_stays_within_the_budget_and_a_vote_beyond_it_is_refused():
    data = toys.split()
    posterior = trained(data, learning_rate=0.5)
    assert 0.1 < certify(posterior, data, **DRAWN).kl <= 0.125
    other = trained(data)
    other.gaussian.net[0].weight.data += 0.01
    with pytest.raises(ValueError, match="above its kl_budget"):
        certify(other, data, **DRAWN)


@pytest.mark.slow
def test_nothing_in_fit_sees_the_certified_vote():
    class Watcher(pl.Callback):
        def on_train_end(self, trainer, module):
            self.scores = module.scores(data.split.x)
            with pytest.raises(ValueError, match="hidden"):
                module.export()

    data, watcher = toys.split(), Watcher()
    posterior = PosteriorModule(toys.fitted(toys.new_prior(), data), kl_budget=0.1)
    toys.fitted(posterior, data, callbacks=[watcher])
    assert not torch.allclose(posterior.scores(data.split.x), watcher.scores)
    assert certify(posterior, data, **DRAWN).bound < 1


def test_a_vote_that_trains_on_after_it_was_seen_is_refused():
    data = toys.split()
    posterior = trained(data)
    posterior(data.split.x)
    with pytest.raises(ValueError, match="trained further"):
        certify(toys.fitted(posterior, data), data, **DRAWN)


@pytest.mark.slow
@pytest.mark.parametrize(
    "override", [{"kl_budget": 0.01}, {"kl_budget": None}, {"seed": 1}, {"vote_size": 3}]
)
def test_a_checkpoint_keeps_the_vote_and_refuses_another(override):
    data, trainer = toys.split(), toys.trainer()
    posterior = PosteriorModule(toys.fitted(toys.new_prior(), data), kl_budget=0.1)
    trainer.fit(posterior, data)
    trainer.save_checkpoint("vote.ckpt")
    loaded = PosteriorModule.load_from_checkpoint("vote.ckpt", net=toys.network())
    assert certify(loaded, data, **DRAWN) == certify(posterior, data, **DRAWN)
    with pytest.raises(ValueError, match=next(iter(override))):
        PosteriorModule.load_from_checkpoint("vote.ckpt", net=toys.network(), **override)


def test_a_tied_vote_is_an_error():
    data = toys.split()
    net = nn.Linear(4, 2)
    prior = toys.new_prior(net, variance=100.0, defense=Threat("linf", 0))
    posterior = PosteriorModule(prior, "worst_case", data_free=True, kl_budget=0, vote_size=2)
    x, y = data.bound_set[:]
    shares = posterior(x).gather(1, y[:, None])
    assert (shares == 0.5).any()
    for risk in ("averaged", "worst_case"):
        assert (
            certify(posterior, data, risk=risk, **DRAWN).empirical
            == (shares <= 0.5).sum().item() / 120
        )


def test_the_baseline_counts_a_tie_as_an_error():
    net = nn.Linear(4, 2, bias=False)
    nn.init.zeros_(net.weight)
    prior = PriorModule(net, 1e-3, Uniform(Threat("linf", 0.1)))
    posterior = PosteriorModule(prior, data_free=True, kl_budget=0, vote_size=1)
    assert certify(posterior, toys.split(), risk="averaged", **DRAWN).baseline.empirical == 1


def test_complex_weights_are_refused():
    net = nn.Linear(4, 2)
    net.phase = nn.Parameter(torch.ones(2, dtype=torch.cfloat))
    with pytest.raises(ValueError, match="complex weights"):
        trained(toys.split(), net)


@pytest.mark.slow
def test_a_runs_checkpoint_knows_that_its_vote_was_shown():
    data, threat = toys.split(), Threat("linf", 0.1)
    options = {"vote": "drawn", "risk": "worst_case", "prior_epochs": 1, "posterior_epochs": 1}
    run = fit_and_certify(nn.Linear(4, 2), data.bound_set, None, threat, **options)
    loaded = load_run(run.run_id, net=nn.Linear(4, 2))
    assert loaded.ledger.vote.revealed_at == run.posterior.ledger.vote.revealed_at is not None


def test_ranks_with_other_votes_do_not_share_a_count(monkeypatch):
    posterior, seen = trained(toys.split()), []

    class TwoRanks:
        def __init__(self, across_ranks):
            self.count = 2

        def gather(self, value):
            seen.append(value)
            return [seen[0], value]

    monkeypatch.setattr(sys.modules[certify.__module__], "Ranks", TwoRanks)
    assert ranks_agree(posterior, "S", True)
    assert not ranks_agree(posterior, "another S", True)
    posterior.hparams["seed"] += 1
    assert not ranks_agree(posterior, "S", True)
