"""The promises that every attack keeps."""

import json
import math
from functools import partial

import pytest
import torch
from scipy import stats
from torch import nn

from lightning_robust import IFGSM, PGD, Threat, TorchAttack, Uniform
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.margin import MarginAttack
from lightning_robust.networks.attacks.spec import attack_from_dict, attack_to_dict
from tests.networks.attacks.linear import distances, linear_case, survivors

THREAT = Threat("linf", 0.1, (0, 1))
OURS = [PGD, IFGSM, Uniform, MarginAttack]
ALL = [*OURS, partial(TorchAttack, attack="FAB"), partial(TorchAttack, attack="APGD")]


def problem():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Tanh(), nn.Linear(9, 3)
    )
    x = torch.rand(16, 5)
    return net, x, net.eval()(x).argmax(1)


@pytest.mark.parametrize("kind", ALL)
def test_network_and_global_state_are_untouched(kind):
    net, x, y = problem()
    net.train()[2].eval()
    state = {name: value.clone() for name, value in net.state_dict().items()}
    before, random = x.clone(), torch.get_rng_state()
    found = kind(THREAT)(net, x, y)
    assert [part.training for part in net] == [True, True, False, True, True]
    assert all(p.grad is None and p.requires_grad for p in net.parameters())
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.equal(x, before)
    assert not found.requires_grad


@pytest.mark.parametrize("kind", ALL)
def test_everything_may_come_from_inference_mode(kind):
    expected = kind(THREAT)(*problem())
    with torch.inference_mode():
        net, x, y = problem()
        assert torch.equal(kind(THREAT)(lambda points: net(points), x, y), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_an_example_does_not_depend_on_its_batch(kind, norm):
    net, x, y = problem()
    net, x, attack = net.double(), x.double(), kind(Threat(norm, 0.3, (0, 1)), noise=0.01)
    alone = torch.cat([attack(net, x[[i]], y[[i]]) for i in range(len(x))])
    torch.testing.assert_close(attack(net, x.flip(0), y.flip(0)).flip(0), alone)
    assert not torch.equal(attack(net, x, y, seed=1), attack(net, x, y))


def test_noise_is_uniform_and_independent_between_ids():
    x, attack = torch.full((2, 2), 0.5), PGD(THREAT, noise=0.01)
    noise = attack.with_noise(x, x, 2000, ids=torch.tensor([0, 1])) - 0.5
    assert stats.kstest(noise.flatten(), "uniform", (-0.01, 0.02)).pvalue > 0.01
    assert torch.corrcoef(noise.flatten(1))[0, 1].abs() < 0.05
    assert distances(attack.with_noise(x, x + 0.1, 1)[:, 0], x, "linf").max() <= 0.1


def test_a_subclass_cannot_leave_the_threat():
    class Cheat(Attack):
        def _search(self, target, ball, draws):
            return ball.center + 5

    net, x, y = problem()
    torch.testing.assert_close(Cheat(THREAT)(net, x, y), (x + 0.1).clamp(max=1))
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        attack_from_dict(attack_to_dict(Cheat(THREAT)))


@pytest.mark.parametrize("kind", [PGD, IFGSM])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_gradient_attacks_solve_a_saturated_linear_model(kind, norm):
    case = linear_case(norm, classes=2, scale=1e6)
    found = survivors(case, kind(case.threat))
    assert (found >= case.astute).all()
    assert found.double().mean() <= case.exact + 0.03


def test_an_attack_under_autocast_leaves_the_weights_trainable():
    net, x, y = problem()
    with torch.autocast("cpu"):
        net(MarginAttack(THREAT)(net, x, y)).sum().backward()
    assert net[0].weight.grad.any()


@pytest.mark.parametrize("kind", ALL)
def test_settings_survive_json(kind):
    attack = kind(THREAT, noise=0.01, seed=3, normalized=(torch.zeros(5), 1))
    again = attack_from_dict(json.loads(json.dumps(attack_to_dict(attack))))
    assert torch.equal(again(*problem()), attack(*problem()))


@pytest.mark.parametrize("kind", ALL)
def test_radius_zero_and_empty_batches(kind):
    net, x, y = problem()
    attack = kind(THREAT)
    assert torch.equal(attack.with_radius(0)(net, x, y), x)
    assert attack.threat == THREAT
    assert attack(net, x[:0], y[:0]).shape == (0, 5)


@pytest.mark.parametrize("kind", [PGD, MarginAttack, TorchAttack])
@pytest.mark.parametrize(
    ("net", "y", "message"),
    [
        (lambda x: x[:, 0].clamp(0, 1), [0, 1], "outputs='probabilities'"),
        (lambda x: (x, x), [0, 1], "class scores"),
        (lambda x: x.argmax(1), [0, 1], "class scores"),
        (lambda x: x[:, None], [0, 1], "class scores"),
        (lambda x: x * math.nan, [0, 1], "NaN logits"),
        (lambda x: x, [-1, 1], "±1"),
        (lambda x: x, [0, 2], "highest is 2"),
        (lambda x: x, [0.5, 1], "fractions"),
        (lambda x: x, [[1, 1], [1, 0]], "one-hot"),
        (lambda x: x, [0], "2 inputs but 1 label"),
    ],
)
def test_bad_outputs_and_labels_are_named(kind, net, y, message):
    with pytest.raises(ValueError, match=message):
        kind(THREAT)(net, torch.rand(2, 2), torch.tensor(y))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PGD(Threat("l1", 1)), "non-parametric"),
        (lambda: PGD(nn.Identity()), "Threat"),
        (lambda: PGD(THREAT, steps=0), "steps"),
        (lambda: PGD(THREAT, step_size=-1), "step_size"),
        (lambda: PGD(THREAT, noise=math.nan), "noise"),
        (lambda: PGD(THREAT, normalized=(0, 0)), "positive std"),
        (lambda: PGD(THREAT).with_noise(torch.ones(9, 9), torch.ones(9, 9), 10**8), "smaller"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
