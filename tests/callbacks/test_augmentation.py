"""Each training callback defends what the step really gives the network, or says why it cannot."""

from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

from lightning_robust import (
    IFGSM,
    AdversarialTraining,
    CertifiedTraining,
    NoiseTraining,
    Threat,
    margin_bounds,
)
from tests.callbacks.students import THREAT, Student, fit, fragile_data, mlp, weights
from tests.callbacks.users import loader, trainer

X, Y = fragile_data(32)


def certified(method="ibp", threat=THREAT, **options):
    return CertifiedTraining(threat, method, overshoot=1, ramp_epochs=0, **options)


def adversarial(threat=THREAT, **options):
    return AdversarialTraining(IFGSM(threat, 1), **options)


def linear():
    torch.manual_seed(0)
    return nn.Linear(20, 2)


def worst_loss(net, x, y):
    """In closed form, for a linear network with two classes."""
    direction = (net.weight[1] - net.weight[0]).sign()
    return cross_entropy(net(x - 0.1 * (2 * y[:, None] - 1) * direction), y)


def mixed(x):
    return 0.3 * x + 0.7 * x.flip(0)


def soft(y):
    return mixed(one_hot(y, 2).float())


def in_place(x):
    return x.mul_(0.5)


# Each is a step in terms of `loss(x, y)`, the cross-entropy of the network on these examples.
STEPS = {
    "a shift": lambda loss, x, y: loss(x.roll(2, 1), y),
    "in place": lambda loss, x, y: loss(in_place(x), y),
    "several calls": lambda loss, x, y: loss(x, y) + 2 * loss(x.roll(1, 1), y) + loss(0 * x, y),
    "two views at once": lambda loss, x, y: loss(torch.cat([x, -x]), y.repeat(2)),
    "some rows": lambda loss, x, y: loss(x[3::2], y[3::2]),
    "another order": lambda loss, x, y: loss(x.flip(0), y.flip(0)),
}
EXACT = {
    "adversarial": adversarial,
    "ibp": certified,
    "sabr": lambda **options: certified("sabr", **options),
    "mtl-ibp": lambda **options: certified("mtl-ibp", **options),
}


def second_loss(step, callback):
    """A step's loss without learning, once the callback has seen what the step does."""
    module = Student(linear(), step, rate=0.0)
    fit(module, callback, loader(X, Y), max_epochs=2)
    return module.losses[1]


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("defense", ["adversarial", "ibp"])
def test_the_loss_is_the_worst_one_around_what_the_step_passes(defense, name):
    def step(module, batch):
        return STEPS[name](lambda x, y: cross_entropy(module(x), y), *batch)

    expected = STEPS[name](lambda x, y: worst_loss(linear(), x, y), X.clone(), Y)
    assert second_loss(step, EXACT[defense]()) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("forward", [None, lambda module, x, batch: module.net(x)])
@pytest.mark.parametrize("defense", EXACT)
def test_each_term_of_mixup_gets_the_worst_case_of_its_own_labels(defense, forward):
    def step(module, batch):
        x, y = batch
        scores = module.net(mixed(x)).float()
        return 0.3 * cross_entropy(scores, y) + 0.7 * nn.CrossEntropyLoss()(scores, y.flip(0))

    terms = [worst_loss(linear(), mixed(X), y).item() for y in (Y, Y.flip(0))]
    found = second_loss(step, EXACT[defense](forward=forward))
    assert found == pytest.approx(0.3 * terms[0] + 0.7 * terms[1], rel=1e-5)


@pytest.mark.parametrize("defense", ["adversarial", "ibp"])
def test_soft_labels_from_the_step_defend_their_likeliest_class(defense):
    net = linear()
    direction = (net.weight[1] - net.weight[0]).sign()
    worst = mixed(X) - 0.1 * (2 * Y.flip(0)[:, None] - 1) * direction
    found = second_loss(lambda m, b: cross_entropy(m(mixed(b[0])), soft(b[1])), EXACT[defense]())
    assert found == pytest.approx(cross_entropy(net(worst), soft(Y)).item(), rel=1e-5)


@pytest.mark.parametrize("defense", ["adversarial", "ibp"])
def test_a_loss_of_ones_own_is_refused_only_if_it_is_about_other_labels(defense):
    def step_with(labels):
        return lambda m, b: -(labels(b[1]) * m(b[0].roll(1, 1)).log_softmax(1)).sum(1).mean()

    found = second_loss(step_with(one_hot), EXACT[defense]())
    assert found == pytest.approx(worst_loss(linear(), X.roll(1, 1), Y).item(), rel=1e-5)
    with pytest.raises(ValueError, match="which labels to defend"):
        second_loss(step_with(lambda y: one_hot(1 - y)), EXACT[defense]())


@pytest.mark.parametrize("consistency", [0, 5])
def test_noise_has_its_full_size_around_mixed_inputs(consistency):
    seen = []
    module = Student(mlp(), lambda m, b: cross_entropy(m(mixed(b[0])), b[1]))
    module.net[0].register_forward_pre_hook(lambda layer, args: seen.append(args[0]))
    x, y = fragile_data(500)
    callback = NoiseTraining(0.5, consistency=consistency)
    fit(module, callback, loader(x, y, batch_size=500), max_epochs=2)
    assert (seen[-1] - mixed(x)).std().item() == pytest.approx(0.5, rel=0.03)


class Parts(pl.LightningModule):
    """Its forward is `head(body(prepare(x)))`, and its step is `loss(module, x, y)`."""

    def __init__(self, loss, prepare=None, frozen=False):
        super().__init__()
        self.body = mlp()[:2].requires_grad_(not frozen)
        self.head = mlp()[2]
        self.prepare = prepare or nn.Identity()
        self.loss = loss
        self.losses = []

    def forward(self, x):
        return self.head(self.body(self.prepare(x)))

    def training_step(self, batch):
        loss = self.loss(self, *batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.0)


def in_parts(module, x, batch=None):
    return module.head(module.body(module.prepare(x)))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("defense", ["adversarial", "ibp"])
def test_each_pass_through_a_network_in_parts_is_its_own(defense, frozen):
    def run(scores, **options):
        def loss(module, x, y):
            views = enumerate((mixed(x), x, 0 * x), 1)
            return sum(weight * cross_entropy(scores(module, view), y) for weight, view in views)

        module = Parts(loss, frozen=frozen)
        fit(module, EXACT[defense](**options), loader(X, Y), max_epochs=2)
        return module.losses[1]

    assert run(in_parts, forward=in_parts) == pytest.approx(run(Parts.__call__), rel=1e-5)
    with pytest.raises(ValueError, match=r"(?s)more layers.*forward="):
        run(in_parts)


@pytest.mark.parametrize("defense", [adversarial, certified, lambda **o: NoiseTraining(1, **o)])
def test_a_step_that_prepares_the_inputs_itself_may_not_also_augment_them(defense):
    def run(scores):
        module = Parts(lambda m, x, y: cross_entropy(scores(m, x), y), lambda x: 3 * x)
        fit(module, defense(forward=in_parts), loader(X, Y))
        return module.losses

    assert run(in_parts) == pytest.approx(run(Parts.__call__), rel=1e-5)
    with pytest.raises(ValueError, match="both changes the inputs and prepares them"):
        run(lambda module, x: in_parts(module, x.roll(1, 1)))


@pytest.mark.parametrize("defense", [adversarial, certified, lambda: NoiseTraining(1)])
def test_changed_inputs_that_bypass_the_forward_are_refused(defense):
    module = Student(mlp(), lambda m, b: cross_entropy(m.net[2](m.net[0](-b[0])), b[1]))
    with pytest.raises(ValueError, match="calls a Linear on changed inputs"):
        fit(module, defense())
    assert torch.equal(weights(module), weights(mlp()))
    assert not any("forward" in vars(part) for part in module.modules())


@pytest.mark.parametrize("defense", ["adversarial", "ibp"])
def test_a_batch_of_bytes_is_defended_once_the_step_has_converted_it(defense):
    pixels = (255 * X.sigmoid()).byte()
    module = Student(linear(), lambda m, b: cross_entropy(m(b[0] / 255), b[1]))
    fit(module, EXACT[defense](), loader(pixels, Y))
    assert module.losses == pytest.approx([worst_loss(linear(), pixels / 255, Y).item()], rel=1e-5)


def test_a_module_may_take_the_whole_batch():
    class Whole(Student):
        def forward(self, batch):
            return self.net(batch.x)

    def forward(module, x, batch):
        return module(SimpleNamespace(x=x))

    module = Whole(linear(), lambda m, b: cross_entropy(m(b), b.y))
    data = DataLoader([SimpleNamespace(x=X, y=Y)], None, collate_fn=lambda batch: batch)
    fit(module, certified(input_key="x", target_key="y", forward=forward), data)
    assert module.losses == pytest.approx([worst_loss(linear(), X, Y).item()], rel=1e-5)


def test_an_augmentation_may_leave_the_bounds_by_rounding_and_no_further():
    box = Threat("linf", 0.1, (0, 1))
    x = (X > 0).float()

    def run(factor):
        module = Student(mlp(), lambda m, b: cross_entropy(m(factor * b[0]), b[1]))
        fit(module, certified(threat=box), loader(x, Y))
        return module.losses

    expected = cross_entropy(-margin_bounds(mlp(), x, Y, box), Y).item()
    assert run(1 + 2e-7) == pytest.approx([expected], rel=1e-5)
    with pytest.raises(ValueError, match="bounds are"):
        run(1.01)


def test_two_callbacks_share_a_plain_step_and_refuse_an_augmenting_one():
    data = loader(X, Y)
    module = Student(linear(), rate=0.0)
    trainer(adversarial(), certified()).fit(module, data)
    attacked = IFGSM(THREAT, 1)(linear(), X, Y)
    assert module.losses == pytest.approx([worst_loss(linear(), attacked, Y).item()], rel=1e-5)
    module = Student(linear(), lambda m, b: cross_entropy(m(-b[0]), b[1]))
    with pytest.raises(ValueError, match="two training callbacks"):
        trainer(adversarial(), NoiseTraining(0.1)).fit(module, data)
