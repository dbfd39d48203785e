import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from scipy import optimize, special, stats
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import (
    IFGSM,
    PGD,
    Certificate,
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    Threat,
    Uniform,
    certify,
    certify_network,
    evaluate_vote,
    finite_vote_bound,
    mlflow_logger,
)
from lightning_robust.core.seeds import stream
from lightning_robust.votes.perturbations import Perturbations
from tests import toys

quick = partial(certify, risk="averaged", n=3, draws=500, progress=False)


def oracle_inverse(q, c):
    def gap(p):
        return special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - c

    return optimize.brentq(gap, q, 1 - 1e-15, xtol=1e-14)


@pytest.fixture(scope="module")
def data():
    return toys.split()


@pytest.fixture(scope="module")
def posterior(data):
    return toys.trained_posterior(data)


def linear_vote(voters="hard"):
    """Logits (0, w·x), with T = 6, λ = 0.04 and KL = (0.3² + 0.2²) / 0.08."""
    net = nn.Linear(4, 2, bias=False)
    net.weight.data = torch.tensor([[0.0, 0, 0, 0], [-1, 1, 0.1, 0]])
    prior = PriorModule(net, [0.04, 0.5], tried=3)
    posterior = PosteriorModule(prior, voters=voters, variance=0.04, data_free=True)
    posterior.gaussian.net.weight.data[1, :2] += torch.tensor([-0.3, 0.2])
    return posterior


@pytest.mark.parametrize("voters", ["hard", "soft"])
@pytest.mark.parametrize("draws", [60, 40_000])
def test_a_linear_voter_checks_every_term(data, voters, draws, device):
    posterior, (x, y) = linear_vote(voters), data.bound_set[:]
    certificate = quick(posterior.to(device), data, IFGSM(toys.THREAT, 1), 0.1, draws=draws, seed=4)
    posterior.cpu()

    # The attack on a linear network has a closed form, and a voter's margin is then Gaussian.
    attacked = posterior.prior.draw(stream("omega", 4))["weight"]
    sign = 2 * y[:, None] - 1
    x = x - 0.1 * sign * (attacked[1] - attacked[0]).sign()
    mean = (sign * x) @ torch.tensor([-1.3, 1.2, 0.1, 0])
    spread = math.sqrt(2 * 0.04) * x.norm(dim=1)
    risk = stats.norm.cdf(-mean / spread).mean()
    if voters == "soft":
        nodes, weights = special.roots_hermitenorm(40)
        losses = special.expit(-(mean.numpy()[:, None] + spread.numpy()[:, None] * nodes))
        risk = (losses @ weights / weights.sum()).mean()

    assert certificate.draws == (60 if draws == 60 else 40_080)
    assert certificate.empirical == pytest.approx(risk, abs=0.6 / math.sqrt(draws))
    assert (certificate.m, certificate.priors) == (120, 6)
    assert certificate.kl == pytest.approx(1.625, rel=1e-5)
    upper = oracle_inverse(certificate.empirical, math.log(3 / 0.02) / certificate.draws)
    voter = oracle_inverse(upper, (1.625 + math.log(2 * 6 * math.sqrt(120) / 0.08)) / 120)
    assert certificate.voter_bound == pytest.approx(voter, rel=1e-6)
    assert certificate.bound == pytest.approx(min(1, 2 * voter), rel=1e-6)
    errors = int(((sign * x) @ torch.tensor([-1, 1, 0.1, 0]) <= 0).sum())
    assert stats.binom.cdf(errors, 120, certificate.baseline.bound) == pytest.approx(0.1 / 6)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_the_worst_case_of_a_linear_voter(data, norm, dual, device):
    x, y = data.bound_set[:]
    w = torch.tensor([-1.3, 1.2, 0.1, 0]) + 0.08**0.5 * torch.randn(20_000, 4, generator=stream(0))
    risk = (((2 * y[:, None] - 1) * x) @ w.T <= 0.3 * w.norm(dual, dim=1)).float().mean()
    certificate = quick(
        linear_vote().to(device), data, threat=Threat(norm, 0.3), risk="worst_case", draws=20_000
    )
    assert certificate.empirical == pytest.approx(risk.item(), abs=0.006)
    assert certificate.attack is None


def test_theorem7_terms_against_a_direct_computation(data):
    posterior, (x, y), attack = linear_vote("soft"), data.bound_set[:], Uniform(Threat("linf", 0.3))
    points = Perturbations(posterior.prior, attack, 3, 0)(x, y, torch.arange(120), "S")
    w = torch.tensor([-1.3, 1.2, 0.1, 0]) + 0.08**0.5 * torch.randn(4000, 4, generator=stream(0))
    losses = torch.sigmoid(-(2 * y[:, None, None] - 1) * points @ w.T)
    pi = nn.functional.one_hot(losses.argmax(1), 3).float().mean(1)
    g, a, tv = losses.amax(1).mean(), losses.mean(2).amax(1).mean(), (1 - pi.square().sum(1)).mean()

    direct, plain, with_tv = (
        quick(posterior, data, attack, risk="averaged_max", form=form, draws=30_000)
        for form in ("kl", "theorem7", "theorem7_tv")
    )
    assert direct.empirical == plain.empirical == pytest.approx(g.item(), abs=0.002)
    assert with_tv.tv == pytest.approx(tv.item(), abs=0.01)
    assert with_tv.empirical - with_tv.tv == pytest.approx(a.item(), abs=0.002)
    s = math.sqrt((1.625 + math.log(2 * 6 * math.sqrt(120) / 0.04)) / 240)
    assert plain.voter_bound == pytest.approx(plain.empirical_upper + s, rel=1e-6)
    assert direct.voter_bound < plain.voter_bound < with_tv.voter_bound


def test_the_forms_of_theorem6_are_ordered(posterior, data):
    tight, paper, root = (
        quick(posterior, data, form=f) for f in ("kl", "theorem6", "theorem6_sqrt")
    )
    assert tight.bound < paper.bound < root.bound


def test_the_three_risks_are_ordered(posterior, data):
    attack = Uniform(Threat("linf", 0.4))
    risks = [("averaged", 8), ("averaged_max", 2), ("averaged_max", 30), ("worst_case", 1)]
    found = [quick(posterior, data, attack, risk=r, n=n, draws=3000).empirical for r, n in risks]
    assert found == sorted(set(found))


def test_a_seed_fixes_the_certificate_and_global_randomness_is_untouched(posterior, data):
    state = torch.get_rng_state()
    with torch.inference_mode():
        first = quick(posterior, data)
    assert torch.equal(state, torch.get_rng_state())
    assert first == quick(posterior, data)
    assert first.empirical != quick(posterior, data, seed=1).empirical


@pytest.mark.slow
def test_threads_that_draw_ahead_change_nothing(posterior, data, monkeypatch):
    monkeypatch.setattr("lightning_robust.votes.monte_carlo._STACK_WEIGHTS", 1)
    certificates = []
    before = torch.get_num_threads()
    for threads in (4, 1):
        torch.set_num_threads(threads)
        certificates.append(quick(posterior, data))
    torch.set_num_threads(before)
    assert certificates[0] == certificates[1]


def test_the_perturbations_ignore_the_posterior(data):
    posterior, attack = linear_vote(), PGD(Threat("linf", 0.5), noise=0.01)
    before = quick(posterior, data, attack).baseline
    posterior.gaussian.net.weight.data.neg_()
    assert quick(posterior, data, attack).baseline == before


def test_a_network_that_vmap_cannot_run(data):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.LSTM(2, 6, batch_first=True), nn.Linear(6, 2)

        def forward(self, x):
            return self.head(self.rnn(x.view(-1, 2, 2))[0][:, -1]) if x.isfinite().all() else x

    torch.manual_seed(0)
    prior = toys.fitted(toys.new_prior(Recurrent(), variance=1e-14), data)
    certificate = quick(PosteriorModule(prior), data, n=1, draws=120)
    assert certificate.empirical == certificate.baseline.empirical < 0.4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delta": 0}, "delta"),
        ({"delta": 1}, "delta"),
        ({"risk": "clean"}, "one of"),
        ({"form": "theorem7"}, "has the forms"),
        ({"n": 0}, "n must"),
        ({"n": 10**6}, "limit"),
        ({"draws": 10**12}, "limit"),
        ({"tried": 0}, "tried"),
        ({"threat": Threat("l1", 0.1)}, "non-parametric"),
        ({"threat": Threat("linf", 0.1, (0, 1))}, "threat's bounds"),
        ({"attack": PGD(toys.THREAT), "threat": Threat("l2", 0.1)}, "attack is for"),
        ({"attack": PGD(toys.THREAT, normalized=(0.5, 2))}, "normalized"),
        ({"attack": lambda net, x, y: x}, "could look at the posterior"),
    ],
)
def test_refusals(posterior, data, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        quick(posterior, data, **options)


def test_another_split_or_changed_data_is_refused(posterior):
    changed = toys.split()
    changed.bound_set[0][0].add_(1)
    for other in (toys.split(seed=1), toys.split(bound_size=200), changed):
        with pytest.raises(ValueError, match="not the split"):
            quick(posterior, other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda p: p.prior.load_state_dict(p.gaussian.state_dict()), "prior changed"),
        (lambda p: setattr(p.prior, "variance", 1.0), "prior changed"),
        (lambda p: setattr(p.gaussian, "variance", 1e-12), "variance differs"),
        (lambda p: p.gaussian.net[1].running_mean.add_(0.1), "running_mean differs"),
        (lambda p: p.gaussian.net[0].bias.add_(0.1), "0.bias differs"),
    ],
)
def test_learning_outside_the_kl_is_refused(data, tamper, cause):
    net = toys.network(2, nn.BatchNorm1d(8))
    net[0].bias.requires_grad_(False)
    posterior = toys.trained_posterior(data, net)
    tamper(posterior)
    with pytest.raises(ValueError, match=cause):
        quick(posterior, data)


@pytest.mark.slow
def test_a_store_that_fails_late_does_not_lose_the_certificate(posterior, data):
    logger = mlflow_logger("late", "store")
    logger.experiment.delete_run(logger.run_id)
    with pytest.warns(RuntimeWarning, match="could not log"):
        certificate = quick(posterior, data, logger=logger)
    (rescued,) = Path().glob("certificate-*/certificate.json")
    assert Certificate.load(rescued) == certificate
    assert json.loads(rescued.read_text())["format"] == 3


def test_a_finite_vote_pays_for_its_size(posterior, data):
    certificate = quick(posterior, data)
    small, large = finite_vote_bound(certificate, 100), finite_vote_bound(certificate, 10**7)
    assert certificate.bound < large < certificate.bound + 0.002 < small
    with pytest.raises(ValueError, match="single network"):
        finite_vote_bound(certificate.baseline, 100)


def test_test_risks_of_a_nearly_deterministic_linear_vote():
    data = PacBayesDataModule(toys.blobs(), toys.blobs(500, seed=1), 100)
    net = linear_vote().prior_network().requires_grad_()
    posterior = PosteriorModule(PriorModule(net, 1e-14), data_free=True, vote_size=3)
    risks = evaluate_vote(posterior, data, Uniform(Threat("linf", 0.4)), n=10, progress=False)
    x, y = data.test_set.tensors
    margins = (2 * y - 1) * (x @ net.weight[1])
    assert risks.clean == pytest.approx((margins <= 0).float().mean().item())
    assert risks.white_box == pytest.approx((margins <= 0.4 * 2.1).float().mean().item())
    assert risks.averaged < risks.averaged_max < risks.white_box
    assert list(risks.averaged_max_by_n) == sorted(risks.averaged_max_by_n)


def test_a_plain_network_gets_the_exact_binomial_bound(posterior):
    net = nn.Linear(1, 2, bias=False)
    net.weight.data = torch.tensor([[-1.0], [1.0]])
    # The point at 0.25 has the boundary on its closed ball, so four are not robust.
    held_out = TensorDataset(torch.arange(1, 101.0)[:, None] / 16, torch.ones(100))
    certificate = certify_network(net, held_out, Threat("linf", 0.25), 0.1, tried=2)
    assert (certificate.empirical, certificate.risk, net.training) == (0.04, "worst_case", True)
    assert stats.binom.cdf(4, 100, certificate.bound) == pytest.approx(0.05)
    with pytest.raises(TypeError, match="picked on S"):
        certify_network(posterior, held_out, toys.THREAT)


def test_the_priors_mean_remembers_that_it_was_picked_on_s(posterior, data):
    plain = certify_network(
        posterior.prior_network(), data.bound_set, toys.THREAT, method="intervals"
    )
    assert (plain.priors, plain.bound) == (
        2,
        quick(posterior, data, risk="worst_case").baseline.bound,
    )


def test_weights_that_are_read_from_parameters_are_the_drawn_ones(data):
    class Baked(nn.Linear):
        def forward(self, x):
            weight, bias = self.parameters()
            return nn.functional.linear(x, weight * 1.0, bias * 1.0)

    def certificate(kind):
        torch.manual_seed(0)
        posterior = PosteriorModule(PriorModule(kind(4, 2), 1.0), data_free=True)
        return quick(posterior, data, threat=toys.THREAT, risk="worst_case")

    assert certificate(Baked) == certificate(nn.Linear)


def test_a_half_open_box_and_a_generous_delta(posterior, data):
    certificate = quick(posterior, data, threat=Threat("l2", 0.1, (-9, math.inf)), delta=0.99)
    certificate.save("c.json")
    assert Certificate.load("c.json") == certificate
