"""What the shortest calls certify, with normalised data, under a deadline, and when resumed."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import (
    PGD,
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    Threat,
    certify,
    evaluate_vote,
    fit_and_certify,
)
from lightning_robust.pac_bayes.stages import default_schedule
from tests import toys

quick = partial(certify, n=2, progress=False)
ATTACK = PGD(toys.THREAT, steps=2)
DRAWN, EXACT = "drawn vote", "majority vote"
SHORT = {"prior_epochs": 2, "posterior_epochs": 1, "n": 2, "logger": False}
SHORT["trainer_kwargs"] = toys.QUIET


@pytest.fixture(scope="module")
def data():
    return toys.split(3)


@pytest.fixture(scope="module")
def posterior(data):
    net = toys.network(3, nn.ReLU(), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
    return toys.trained_posterior(data, net, kl_budget=0.1, vote_size=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (DRAWN, "worst_case", "linear")),
        ({"threat": toys.THREAT, "method": "intervals"}, (DRAWN, "worst_case", "intervals")),
        ({"attack": ATTACK}, (DRAWN, "averaged", None)),
        ({"attack": ATTACK, "risk": "worst_case"}, (DRAWN, "worst_case", "linear")),
        ({"draws": 120}, (EXACT, "worst_case", "intervals")),
        ({"draws": 120, "attack": ATTACK}, (EXACT, "averaged", None)),
        ({"draws": 120, "vote": "drawn"}, (DRAWN, "worst_case", "linear")),
        ({"form": "theorem6"}, (EXACT, "averaged", None)),
        ({"form": "theorem7", "draws": 120}, (EXACT, "averaged_max", None)),
    ],
)
def test_what_certify_is_asked_for(posterior, data, options, expected):
    certificate = quick(posterior, data, **options)
    assert (certificate.subject, certificate.risk, certificate.verifier) == expected


@pytest.mark.parametrize(
    ("threat", "options", "expected"),
    [
        (toys.THREAT, {}, (DRAWN, "worst_case", "drawn_budget", "linear")),
        (ATTACK, {}, (DRAWN, "averaged", "drawn_budget", None)),
        (toys.THREAT, {"form": "theorem6", "draws": 150}, (EXACT, "averaged", "theorem6", None)),
    ],
)
def test_what_fit_and_certify_is_asked_for(threat, options, expected):
    c = fit_and_certify(nn.Linear(4, 2), toys.blobs(), None, threat, **SHORT, **options).certificate
    assert (c.subject, c.risk, c.form, c.verifier) == expected


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"draws": 120, "method": "linear"}, "leave out vote='exact', form= and draws="),
        ({"vote": "drawn", "form": "theorem6"}, "Leave out vote='drawn'"),
        ({"attack": ATTACK, "resume": "run.pt"}, "Leave it out"),
    ],
)
def test_settings_that_do_not_go_together(posterior, data, options, advice):
    with pytest.raises(ValueError, match=advice):
        quick(posterior, data, **options)


@pytest.mark.parametrize("vote", ["drawn", "exact"])
@pytest.mark.parametrize("risk", ["averaged", "averaged_max", "worst_case"])
def test_without_time_every_example_is_an_error(posterior, data, vote, risk):
    certificate = quick(posterior, data, vote=vote, risk=risk, time_budget=0)
    assert (certificate.empirical, certificate.baseline.empirical) == (1, 1)
    assert "raise time_budget" in " ".join(str(certificate).split())


def test_time_that_ends_within_a_monte_carlo_chunk_proves_nothing_of_it(posterior, data):
    assert quick(posterior, data, draws=10**8, time_budget=0.3).empirical == 1


def test_the_drawn_votes_proofs_resume_by_any_method(posterior, data):
    first = quick(posterior, data, method="intervals", resume="run.pt")
    whole = quick(posterior, data)
    assert whole.empirical < first.empirical < 1
    assert quick(posterior, data, time_budget=0, resume="run.pt") == first
    assert quick(posterior, data, resume="run.pt") == whole
    assert quick(posterior, data, time_budget=0, resume="run.pt") == whole
    other = toys.trained_posterior(data, toys.network(3))
    with pytest.raises(ValueError, match="another model"):
        quick(other, data, resume="run.pt")


MEAN, STD = 0.5, 0.125
BOX = Threat("linf", 0.1, (0, 1))


def normalised_line():
    """Class 1 lies above 0.5, so a fifth of the points are within the radius of the boundary."""
    raw = (torch.arange(200.0)[:, None] + 0.5) / 200
    net = nn.Linear(1, 2, bias=False)
    net.weight.data = torch.tensor([[0.0], [1.0]])
    return net, TensorDataset((raw - MEAN) / STD, (raw[:, 0] > 0.5).long())


def test_a_normalised_vote_is_certified_and_tested_in_raw_units_also_after_a_checkpoint(device):
    net, line = normalised_line()
    data = PacBayesDataModule(line, line, "all")
    PriorModule(net, 1e-14, PGD(BOX), normalized=(MEAN, STD)).save("prior.ckpt")
    PosteriorModule("prior.ckpt", net=net, data_free=True, vote_size=1).save("posterior.ckpt")
    posterior = PosteriorModule.load_from_checkpoint("posterior.ckpt", net=net).to(device)
    for options in ({}, {"draws": 200}, {"attack": PGD(BOX)}, {"form": "theorem7", "draws": 200}):
        certificate = quick(posterior, data, **options)
        assert (certificate.empirical, certificate.baseline.empirical) == (0.2, 0.2)
    risks = evaluate_vote(posterior, data, n=1, progress=False)
    assert (risks.clean, risks.averaged, risks.white_box) == (0, 0.2, 0.2)
    with pytest.raises(ValueError, match="the attack has normalized="):
        quick(posterior, data, PGD(BOX, normalized=(0.5, 1)))


def test_fit_and_certify_takes_the_normalized_that_it_advises():
    net, line = normalised_line()
    with pytest.raises(ValueError, match="normalized="):
        fit_and_certify(net, line, line, BOX, **SHORT)
    run = fit_and_certify(net, line, line, BOX, normalized=(MEAN, STD), **SHORT)
    near = (run.data.bound_set[:][0].abs() * STD < 0.1).double().mean().item()
    assert (run.certificate.empirical, run.test_risks.white_box) == (near, 0.2)


def test_the_default_schedule_counts_few_epochs_only_where_the_last_are_sure_to_come():
    assert default_schedule(toys.split(batch_size=2), {}) == (2000 // 90, 3)
    large = toys.split(batch_size=1)
    assert default_schedule(large, {}) == (20, 3)
    assert default_schedule(large, {"max_time": "00:00:01:00"}) == (20, None)
    assert default_schedule(toys.split(), {}) == (150, None)


@pytest.mark.parametrize(("variance", "size"), [(1e-6, 5), ((1e-6, 1e-3), 25)])
def test_a_narrow_prior_gets_a_small_vote(variance, size):
    settings = SHORT | {"posterior_epochs": 0, "variance": variance}
    run = fit_and_certify(toys.network(), toys.blobs(40), None, toys.THREAT, **settings)
    assert run.certificate.vote_size == size
