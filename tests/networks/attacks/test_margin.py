import pytest
import torch
from torch import nn

from lightning_robust import Threat
from lightning_robust.core.errors import MaskedGradientWarning
from lightning_robust.networks.attacks.margin import MarginAttack
from tests.networks.attacks.linear import linear_case, survivors

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.core.errors.MaskedGradientWarning")


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 10, 30])
@pytest.mark.parametrize("inputs", ["flat", "images"])
@pytest.mark.parametrize("scale", [1e-4, 1, 1000])
def test_it_breaks_exactly_the_breakable_examples_of_a_linear_model(norm, classes, inputs, scale):
    case = linear_case(norm, classes, inputs, scale)
    attack = MarginAttack(case.threat, normalized=case.normalized)
    assert torch.equal(survivors(case, attack), case.astute)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_it_matches_a_grid_search_on_a_curved_boundary(norm, device):
    torch.manual_seed(1)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4, bias=False))
    net[0].weight.data *= 8
    x = torch.rand(200, 2)
    y = net(x).argmax(1)
    grid = torch.cartesian_prod(*[torch.linspace(-0.1, 0.1, 31)] * 2)
    grid = grid if norm == "linf" else grid[grid.norm(dim=1) <= 0.1]
    by_grid = (net((x[:, None] + grid).clamp(0, 1)).argmax(2) != y[:, None]).any(1)
    net, x, y = net.to(device), x.to(device), y.to(device)
    broken = (net(MarginAttack(Threat(norm, 0.1, (0, 1)))(net, x, y)).argmax(1) != y).cpu()
    assert 20 < by_grid.sum() < 180
    assert (broken >= by_grid).all()


def test_broken_examples_are_dropped():
    case, sizes = linear_case(classes=2), []
    case.net.register_forward_hook(lambda net, args, out: sizes.append(len(out)))
    MarginAttack(case.threat)(case.net, case.x, case.y)
    assert max(sizes[4:]) == case.astute.sum()


def test_a_randomised_network_is_attacked_in_expectation():
    case = linear_case(classes=2)

    def shaky(x):
        # The right value, but each call's gradient is mostly noise.
        noise = (x - x.detach()) @ torch.randn(12, 2)
        return case.net(x) + 0.5 * noise + 0.01 * torch.randn(len(x), 2)

    single, averaged = (
        survivors(case, MarginAttack(case.threat, 10, 1, draws=draws), shaky).double().mean()
        for draws in (1, 32)
    )
    assert averaged <= case.exact + 0.02 < single


@pytest.mark.parametrize(
    ("mask", "sign"),
    [
        (lambda net, x: net((x * 1e4).long() / 1e4 + 0 * x), "every gradient is zero"),
        (lambda net, x: net(x.detach()), "Masked gradients"),
        (lambda net, x: net(2 * x.detach() - x), "random noise does better"),
    ],
)
def test_masked_gradients_are_reported_and_the_attack_goes_on_without_them(mask, sign):
    case = linear_case(classes=2)
    with pytest.warns(MaskedGradientWarning, match=sign):
        left = survivors(case, MarginAttack(case.threat, restarts=0), lambda x: mask(case.net, x))
    assert torch.equal(left, case.astute)


@pytest.mark.parametrize("step", [torch.round, torch.floor, torch.Tensor.ceil_])
def test_gradients_pass_straight_through_rounding(step):
    case = linear_case(classes=2)
    left = survivors(case, MarginAttack(case.threat), lambda x: case.net(step(x * 1e4) / 1e4))
    assert torch.equal(left, case.astute)


def test_a_network_that_squeezes_survives_being_left_with_one_example():
    x, y = torch.tensor([[-1.0], [0.05], [1.0]]), torch.zeros(3).long()
    found = MarginAttack(Threat("linf", 0.1))(lambda x: torch.cat([x, -x], 1).squeeze(), x, y)
    assert (found[:, 0] > 0).tolist() == [False, False, True]
