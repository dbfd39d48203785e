import math

import pytest
import torch
from scipy.stats import beta, norm
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import (
    PGD,
    AttackCallback,
    SmoothedModule,
    Threat,
    certify_network,
    robust_radii,
    verify,
)
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.ranks import Ranks
from lightning_robust.search.journal import Journal
from lightning_robust.search.model import Search
from tests.callbacks.users import loader, trainer
from tests.smoothing.linear import at_distances, false_shares, plane

THREAT = Threat("l2", 0.5)
DISTANCES = [-1.0, 0.2, 0.35, 0.7, 3.0]
ROBUST = [False, False, False, True, True]


def smoothed(net=None, **options):
    return SmoothedModule(net or plane(), 0.5, **{"samples": 4000} | options)


def counted(net):
    sizes = []
    net.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    return net, sizes


@pytest.mark.slow
def test_false_answers_stay_within_alpha_just_inside_the_limit():
    shares = false_shares(1500, alpha=0.2, samples=500)
    assert max(shares.values()) <= 0.2
    assert shares["proofs"] > 0.05  # Or the simulation could not see a fault.


def test_verdicts_match_the_closed_form_and_say_how_sure_they_are(device):
    x, y = at_distances(DISTANCES)
    verdicts = verify(smoothed().to(device), x, y, THREAT)
    assert verdicts.proved.tolist() == (~verdicts.refuted).tolist() == ROBUST
    assert verdicts.correct.tolist() == [False, True, True, True, True]
    assert (verdicts.witness[verdicts.refuted, 0] < 0).all()
    assert ((verdicts.witness - x).norm(dim=1) <= 0.5).all()
    assert "probability 0.999" in str(verdicts)


def test_radii_bracket_the_distance_to_the_plane():
    x, y = at_distances([-1.0, 0.2, 0.7])
    radii, true = robust_radii(smoothed(), x, y, Threat("l2", 1.0)), x[:, 0].clamp(min=0)
    assert ((true - 0.08 < radii.lower) & (radii.lower <= true)).all()
    assert ((true <= radii.upper) & (radii.upper < true + 0.2)).all()
    assert (radii.witness[:, 0] < 0).all()
    assert "probability 0.999" in repr(radii)


def test_the_sample_size_caps_the_radius_and_says_so():
    model, (x, y) = smoothed(samples=100), at_distances([50.0])
    assert model.max_radius == pytest.approx(0.5 * norm.ppf(0.001 ** (1 / 100)), abs=1e-4)
    assert verify(model, x, y, Threat("l2", model.max_radius - 1e-3)).proved.all()
    with pytest.warns(UserWarning, match="proves no L2 radius above 0.75"):
        assert verify(model, x, y, Threat("l2", 0.76)).undecided.all()
    with pytest.warns(UserWarning, match="raise samples"):
        assert 0.7 < robust_radii(model, x, y, Threat("l2", 2)).lower < model.max_radius


def test_linf_needs_the_ball_around_its_corners():
    net = nn.Linear(16, 2, bias=False)
    net.weight.data = torch.stack([torch.zeros(16), torch.ones(16)])
    x, y = torch.tensor([[0.08], [0.15]]).expand(2, 16), torch.ones(2, dtype=torch.long)
    verdicts = verify(smoothed(net), x, y, Threat("linf", 0.1))
    assert verdicts.proved.tolist() == (~verdicts.refuted).tolist() == [False, True]
    radii = robust_radii(smoothed(net), x, y, Threat("linf", 0.2))
    assert ((x[:, 0] - 0.02 < radii.lower) & (radii.lower <= x[:, 0])).all()


def test_noise_and_threat_are_in_raw_units_and_noise_is_not_clipped():
    x, y = at_distances(DISTANCES)
    verdicts = verify(smoothed(normalized=(0, 0.1)), 10 * x, y, Threat("l2", 0.5, (-1, 3)))
    assert verdicts.proved.tolist() == (~verdicts.refuted).tolist() == ROBUST
    # With clipping, no copy would ever reach the plane.
    assert not verify(smoothed(), *at_distances([0.2]), Threat("l2", 0.5, (0.0, 1.0))).proved.any()


def test_a_network_that_leaves_torch_is_proved():
    class InNumpy(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.numpy()[:, :1])

    verdicts = verify(smoothed(InNumpy()), *at_distances(DISTANCES), THREAT)
    assert verdicts.proved.tolist() == ROBUST
    assert verdicts.refuted.tolist() == [True, False, False, False, False]


def test_nan_is_never_a_right_vote():
    class Failing(nn.Module):
        def forward(self, x):
            return torch.stack([x[:, 0].sqrt(), -1 + 0 * x[:, 0]], 1)

    x, y = at_distances(DISTANCES[1:])
    assert verify(smoothed(Failing()), x, 0 * y, THREAT).proved.tolist() == ROBUST[1:]


def test_it_predicts_or_abstains_and_leaves_no_trace():
    net = nn.Sequential(plane(), nn.Dropout(0.5), nn.BatchNorm1d(2))
    model, (x, _), state = smoothed(net), at_distances([-1, 0, 0.5]), torch.get_rng_state()
    assert model.predict(x).tolist() == [0, -1, 1]
    assert model(x)[:, 1].tolist() == pytest.approx(norm.cdf([-2, 0, 1]), abs=0.15)
    assert net.training
    assert net[2].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())
    assert trainer().predict(model, loader(x))[0].tolist() == [0, -1, 1]


def test_equal_rows_get_their_own_noise_whatever_the_batch_size():
    x, y = at_distances([0.6] * 150)
    found = [
        verify(smoothed(samples=500, **options), x, y, THREAT).proved
        for options in ({}, {"batch_size": 333}, {"seed": 1})
    ]
    assert 10 < found[0].sum() < 140
    assert torch.equal(found[0], found[1])
    assert not torch.equal(found[0], found[2])


def test_clear_examples_take_few_samples_in_bounded_batches():
    net, sizes = counted(plane())
    x, y = at_distances([-1.0, 3.0] * 10)
    verify(smoothed(net, samples=100_000, batch_size=64), x, y, Threat("l2", 1.0))
    assert sum(sizes) < 20 * 300
    assert max(sizes) <= 64


def test_without_time_nothing_is_proved():
    verdicts = verify(smoothed(), *at_distances([-3.0, 3.0]), THREAT, time_budget=0)
    assert not verdicts.proved.any()
    assert verdicts.correct.tolist() == [False, True]


def test_without_time_the_network_sees_no_more_than_in_one_prediction():
    net, sizes = counted(plane())
    x, y = at_distances([-3.0, 3.0] * 150)
    smoothed(net).predict(x)
    one_pass = sum(sizes)
    for measure in (verify, robust_radii):
        sizes.clear()
        measure(smoothed(net), x, y, THREAT, time_budget=0)
        assert sum(sizes) <= one_pass


@pytest.mark.parametrize("measure", ["verdicts", "radii"])
def test_resuming_gives_no_example_a_second_chance(measure):
    # With so large an alpha, fresh noise would change many of these answers.
    x, y = at_distances([0.5, 0.55, 0.45, 0.0] * 10)
    net = plane()
    model = smoothed(net, alpha=0.3, samples=300).as_robust_model()
    whole = getattr(model, measure)(x, y, THREAT, Search())
    for calls in (3, 6, 12, 20, 30, 45, 70, math.inf, math.inf):
        deadline = Deadline(steps=calls)

        def count(*_, deadline=deadline):
            deadline.spend()

        hook = net.register_forward_hook(count)
        journal = Journal("run.pt", {}, Ranks())
        resumed = getattr(model, measure)(x, y, THREAT, Search(deadline=deadline, journal=journal))
        journal.close()
        hook.remove()
    fields = ("proved", "refuted", "correct") if measure == "verdicts" else ("lower", "upper")
    for field in fields:
        assert len(getattr(whole, field).unique()) > 1
        torch.testing.assert_close(getattr(resumed, field), getattr(whole, field))


def test_a_saved_witness_is_tested_again():
    x, y = at_distances([0.2])
    for net, refuted in ((plane(), True), (plane(), True), (nn.Linear(2, 2), False)):
        if not refuted:  # Class 1 wins everywhere.
            net.weight.data.zero_()
            net.bias.data = torch.tensor([0.0, 1.0])
        journal = Journal("run.pt", {}, Ranks())
        deadline = Deadline(0 if len(journal.lookup(y.numpy() * 0).witnesses) else None)
        search = Search(deadline=deadline, journal=journal)
        assert smoothed(net).as_robust_model().verdicts(x, y, THREAT, search).refuted == refuted
        journal.close()


@pytest.mark.slow
@pytest.mark.parametrize("attack", [THREAT, {"pgd": PGD(THREAT, 5), "default": THREAT}])
def test_the_callback_agrees_with_verify(attack):
    x, y = at_distances([-1.0, 0.2, 0.25, 0.7, 3.0] + [0.6] * 25)
    model = smoothed(samples=500)
    run = trainer(callback := AttackCallback(attack))
    [figures] = run.test(model, loader(x, y, batch_size=7), verbose=False)
    expected = verify(model, x, y, THREAT)
    assert torch.equal(callback.verdicts.proved, expected.proved)
    assert callback.verdicts.alpha == 0.001
    assert figures["test/astuteness_lower"] == pytest.approx(expected.lower)
    assert figures["test/astuteness_upper"] == pytest.approx(27 / 30)


def test_the_certificate_pays_for_alpha():
    x, y = at_distances([-3.0] * 10 + [3.0] * 90)
    x[:, 1] = torch.arange(100)
    certificate = certify_network(smoothed(alpha=0.1), TensorDataset(x, y), THREAT)
    assert certificate.bound == pytest.approx(beta.ppf(0.95, 11, 90) / 0.9)
    assert "smoothed" in str(certificate)


def test_a_checkpoint_holds_the_settings_and_weights():
    smoothed(alpha=0.01, seed=3).save("smoothed.ckpt")
    loaded = SmoothedModule.load_from_checkpoint("smoothed.ckpt", net=nn.Linear(2, 2, bias=False))
    assert (loaded.sigma, loaded.alpha, loaded.hparams["seed"]) == (0.5, 0.01, 3)
    assert torch.equal(loaded.net.weight, plane().weight)


def by_batch():
    return nn.Sequential(nn.BatchNorm1d(2, track_running_stats=False), plane())


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda x, y: SmoothedModule(plane(), math.nan), "sigma"),
        (lambda x, y: smoothed(alpha=1), "alpha"),
        (lambda x, y: smoothed(samples=10**8), "at most 10,000,000"),
        (lambda x, y: SmoothedModule(len, 0.5), "nn.Module"),
        (lambda x, y: smoothed(smoothed()), "already smoothed"),
        (lambda x, y: verify(smoothed(by_batch()), x, y, THREAT), "not independent"),
        (lambda x, y: verify(smoothed(), x, y + 1, THREAT), "class indices"),
        (lambda x, y: verify(smoothed(), x / 0, y, THREAT), "NaN or infinity"),
        (lambda x, y: verify(smoothed(), x, y, Threat("l1", 1)), "L1"),
        (lambda x, y: verify(smoothed(), x, y, Threat.from_budgets({0: 1})), "smoothing does not"),
        (lambda x, y: verify(smoothed(), x, y, THREAT, normalized=(0, 2)), "SmoothedModule takes"),
        (lambda x, y: trainer().fit(smoothed(), loader(x, y)), "NoiseTraining"),
    ],
)
def test_bad_input_is_named(start, message):
    with pytest.raises((ValueError, TypeError), match=message):
        start(*at_distances(DISTANCES))


def test_each_attack_is_credited_with_its_own_witnesses():
    class Idle(PGD):
        def __call__(self, net, x, y, **options):
            return x

    attacks = {"idle": Idle(THREAT), "pgd": PGD(THREAT)}
    model = smoothed().as_robust_model()
    verdicts = model.verdicts(*at_distances([-1.0, 0.2, 3.0]), THREAT, Search(attacks=attacks))
    assert verdicts.refuted_by["idle"].tolist() == [True, False, False]
    assert verdicts.refuted_by["pgd"].tolist() == [True, True, False]
