import inspect

import pytest
import torch
import torchattacks

from lightning_robust import Threat, TorchAttack
from lightning_robust.networks.attacks.torchattack import adopt
from tests.networks.attacks.linear import MEAN, STD, distances, linear_case, survivors

WITH_RADIUS = [
    name
    for name in torchattacks.__all__
    if "eps" in inspect.signature(getattr(torchattacks, name)).parameters
]


@pytest.fixture
def short_square(monkeypatch):
    """AutoAttack's last stage spends 5,000 queries on examples that cannot be broken."""
    original = torchattacks.Square.__init__
    monkeypatch.setattr(
        torchattacks.Square, "__init__", lambda *a, **k: original(*a, **k | {"n_queries": 20})
    )


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize(("inputs", "scale"), [("flat", 1), ("images", 1), ("flat", 1000)])
def test_autoattack_finds_a_linear_models_astuteness(norm, classes, inputs, scale, short_square):
    case = linear_case(norm, classes, inputs, scale, n=400)
    found = survivors(case, TorchAttack(case.threat, "AutoAttack", normalized=case.normalized))
    assert (found >= case.astute).all()
    assert found.double().mean() <= case.exact + 0.005


@pytest.mark.parametrize("name", WITH_RADIUS)
def test_every_attack_with_a_radius_breaks_examples_within_it(name):
    norm = "l2" if name.endswith("L2") else "linf"
    case = linear_case(norm, 2, "images", n=20, astute=0.2)
    options = {"Square": {"n_queries": 50}, "AutoAttack": {"version": "rand"}}.get(name, {})
    attack = TorchAttack(case.threat, name, normalized=case.normalized, **options)
    found = attack(case.net, case.x, case.y)
    std = torch.tensor(STD, dtype=torch.float64).view(3, 1, 1)
    assert distances(found, case.x, norm, std).max() <= case.threat.radius
    assert (case.net(found).argmax(1) != case.y).sum() > 2


@pytest.mark.parametrize("shape", [(12,), (3, 4), (1, 2, 3, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_shape_and_a_network_without_parameters(shape, dtype):
    case = linear_case("l2", 2)
    net, x = case.net.to(dtype), case.x.to(dtype).view(-1, *shape)
    found = TorchAttack(case.threat, "PGDL2", steps=50)(lambda points: net(points), x, case.y)
    assert (found.shape, found.dtype) == (x.shape, dtype)
    assert torch.equal(net(found).argmax(1) == case.y, case.astute)


@pytest.mark.parametrize(
    ("name", "norm"), [("Square", "l2"), ("Square", "linf"), ("DIFGSM", "linf"), ("TIFGSM", "linf")]
)
@pytest.mark.parametrize("shape", [(12,), (1, 2, 6)])
def test_attacks_on_images_take_other_shapes(name, norm, shape):
    case = linear_case(norm, 2, n=50, astute=0.1)
    case.x = case.x.view(-1, *shape)
    options = {"Square": {"n_queries": 30}, "TIFGSM": {"len_kernel": 1}}.get(name, {})
    assert survivors(case, TorchAttack(case.threat, name, **options)).sum() < 35


def test_on_unit_images_it_is_torchattacks_own_result():
    case = linear_case(inputs="images")
    x = torch.rand(30, 3, 4, 4)
    theirs = torchattacks.BIM(case.net, eps=0.1, alpha=0.02, steps=3)
    for ours in (
        adopt(theirs),
        TorchAttack(Threat("linf", 0.1, (0, 1)), "BIM", alpha=0.02, steps=3),
    ):
        torch.testing.assert_close(ours(case.net, x, case.y[:30]), theirs(x, case.y[:30]))


def test_a_ready_made_object_keeps_its_normalisation():
    case = linear_case(inputs="images")
    theirs = torchattacks.FGSM(case.net, eps=0.03)
    theirs.set_normalization_used(MEAN, STD)
    torch.testing.assert_close(adopt(theirs)(case.net, case.x, case.y), theirs(case.x, case.y))


def test_with_ids_an_example_does_not_depend_on_its_batch():
    case = linear_case(n=10)
    attack, ids = TorchAttack(case.threat, "PGD", steps=1), torch.arange(10)
    together = attack(case.net, case.x, case.y, ids=ids)
    assert torch.equal(together[4:], attack(case.net, case.x[4:], case.y[4:], ids=ids[4:]))


@pytest.mark.parametrize(
    ("norm", "attack", "options", "message"),
    [
        ("l2", "PGD", {}, "norm"),
        ("linf", "PGDL2", {}, "norm"),
        ("linf", "APGD", {"norm": "L2"}, "norm"),
        ("linf", torchattacks.APGD(torch.nn.Linear(1, 2), norm="L2", eps=0.1), {}, "norm"),
        ("linf", torchattacks.PGD(torch.nn.Linear(1, 2), eps=0.3), {}, "eps is 0.3"),
        ("l2", "CW", {}, "no radius"),
        ("linf", "PDG", {}, "Choose from"),
        ("linf", "PGD", {"stpes": 3}, "not stpes"),
    ],
)
def test_refusals(norm, attack, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TorchAttack(Threat(norm, 0.1), attack, **options)
