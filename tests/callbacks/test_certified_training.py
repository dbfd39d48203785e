import copy
import pickle
import warnings

import lightning.pytorch as unified
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    CertifiedTraining,
    NoiseTraining,
    PacBayesDataModule,
    PriorModule,
    Threat,
    margin_bounds,
    verify,
)
from tests.callbacks.students import THREAT, Residual, Student, fit, fragile_data, mlp, weights
from tests.callbacks.users import UnifiedClassifier, loader, trainer


def at_once(threat=THREAT, method="ibp", **options):
    return CertifiedTraining(threat, method, **{"overshoot": 1, "ramp_epochs": 0} | options)


def by_hand(clean_weight=0.0):
    def loss(module, batch):
        x, y = batch
        robust = cross_entropy(-margin_bounds(module.net, x, y, THREAT), y)
        return torch.lerp(robust, cross_entropy(module(x), y), clean_weight)

    module = Student(mlp(), loss)
    fit(module, None)
    return module


def proved(net, threat=THREAT):
    return verify(net, *fragile_data(seed=1), threat, method="intervals").lower


def train_residual(callback, **options):
    torch.manual_seed(0)
    module = Student(Residual(), rate=0.03, optimizer=torch.optim.Adam)
    fit(module, callback, loader(*fragile_data(), batch_size=32), max_epochs=6, **options)
    return module


def test_plain_training_leaves_nothing_to_prove():
    assert proved(train_residual(None)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "precision"), [("ibp", "32-true"), ("sabr", "32-true"), ("sabr", "bf16-mixed")]
)
def test_a_residual_network_with_batch_norm_becomes_provable(method, precision, device):
    options = {"precision": precision, "accelerator": device.type, "devices": 1}
    module = train_residual(CertifiedTraining(THREAT, method), **options)
    assert proved(module) > 0.8
    assert module.net.first[1].num_batches_tracked == 48


def test_budgets_are_trained_for():
    threat = Threat.from_budgets({0: "20%"} | dict.fromkeys(range(1, 20), 0.1))
    assert proved(train_residual(CertifiedTraining(threat, "sabr")), threat) > 0.8


def test_a_prior_with_batch_norm_becomes_provable():
    torch.manual_seed(0)
    data = PacBayesDataModule(TensorDataset(*fragile_data(320)), bound_size=64, batch_size=32)
    prior = PriorModule(Residual(), defense=THREAT, learning_rate=0.03)
    trainer(max_epochs=6).fit(prior, data)
    assert proved(prior) > 0.8


@pytest.mark.parametrize("clean_weight", [0.0, 0.3])
def test_it_takes_the_steps_of_a_hand_written_loss(clean_weight):
    module, expected = Student(mlp()), by_hand(clean_weight)
    fit(module, at_once(clean_weight=clean_weight))
    assert module.losses == pytest.approx(expected.losses, rel=1e-5)
    torch.testing.assert_close(weights(module), weights(expected))


def test_sabr_bounds_a_box_in_the_corner_that_the_attack_found():
    # On a linear model that corner is the worst point, so a box of any size gives the exact loss.
    losses = []
    for callback in (at_once(), at_once(method="sabr", box_share=0.3)):
        torch.manual_seed(0)
        fit(module := Student(nn.Linear(20, 2)), callback)
        losses.append(module.losses)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    fit(module := Student(mlp()), at_once(method="sabr", box_share=0.3))
    assert module.losses[0] < by_hand().losses[0] - 0.01


def test_mtl_ibp_mixes_two_losses_under_the_clean_batchs_statistics(monkeypatch):
    x, y = fragile_data(16)
    points = x + 0.1 * x.sign().flip(0)
    monkeypatch.setattr(CertifiedTraining, "_attacked", lambda *args: points)

    def network():
        first, *rest = mlp()
        return nn.Sequential(first, nn.BatchNorm1d(6), *rest)

    def loss(module, batch):
        first, norm, *rest = module.net
        hidden = first(x)
        normed = (first(points) - hidden.mean(0)) / (hidden.var(0, False) + norm.eps).sqrt()
        attacked = cross_entropy(nn.Sequential(*rest)(normed * norm.weight + norm.bias), y)
        return 0.8 * attacked + 0.2 * cross_entropy(-margin_bounds(module, x, y, THREAT), y)

    fit(expected := Student(network(), loss), None, loader(x, y))
    fit(module := Student(network()), at_once(method="mtl-ibp", interval_weight=0.2), loader(x, y))
    assert module.losses == pytest.approx(expected.losses, rel=1e-5)
    torch.testing.assert_close(module.state_dict(), expected.state_dict())


def test_mtl_ibp_can_attack_beyond_the_intervals_radius():
    def first_loss(callback):
        torch.manual_seed(0)
        fit(module := Student(nn.Linear(20, 2)), callback)
        return module.losses[0]

    attack_alone = at_once(method="mtl-ibp", interval_weight=0, attack_overshoot=2)
    assert first_loss(attack_alone) == pytest.approx(first_loss(at_once(overshoot=2)), rel=1e-5)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, *, pixels):
        return {"logits": self.net(pixels)}


STEPS = {
    "a submodule": (mlp, lambda m, b: cross_entropy(m.net(b[0]), b[1])),
    "forward by name": (mlp, lambda m, b: cross_entropy(m.forward(b[0]), b[1])),
    "a reshaped copy": (mlp, lambda m, b: cross_entropy(m(b[0].clone().view(-1, 20)), b[1])),
    "log-softmax": (
        lambda: mlp(2, nn.LogSoftmax(1)),
        lambda m, b: functional.nll_loss(m(b[0]), b[1]),
    ),
    "softmax": (
        lambda: mlp(2, nn.Softmax(1)),
        lambda m, b: functional.nll_loss(m(b[0]).log(), b[1]),
    ),
    "a dict": (Wrapped, lambda m, b: cross_entropy(m.net(pixels=b[0])["logits"], b[1])),
    "a compiled network": (lambda: torch.compile(mlp(), backend="eager"), None),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_of_every_style_get_the_same_loss(name):
    build, loss = STEPS[name]
    fit(module := Student(build(), loss), at_once())
    torch.testing.assert_close(weights(module), weights(by_hand()))


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_single_output_gets_its_worst_case(sigmoid):
    torch.manual_seed(0)
    linear, (x, y) = nn.Linear(20, 1), fragile_data(16)
    worst = linear(x) - (2 * y[:, None] - 1) * 0.1 * linear.weight.abs().sum()
    expected = functional.binary_cross_entropy_with_logits(worst, y[:, None].float()).item()
    loss = nn.BCELoss() if sigmoid else nn.BCEWithLogitsLoss()
    net = nn.Sequential(linear, nn.Sigmoid()) if sigmoid else linear
    module = Student(net, lambda m, b: loss(m(b[0]), b[1]))
    fit(module, at_once(), loader(x, y[:, None].float()))
    assert module.losses == pytest.approx([expected], rel=1e-5)


def test_dict_batches_with_soft_labels_and_normalised_inputs():
    x, y = fragile_data(32)
    rows = [{"image": 2 * a, "label": torch.eye(2)[b]} for a, b in zip(x, y, strict=True)]
    module = Student(mlp(), lambda m, b: cross_entropy(m(b["image"]), b["label"]))
    fit(module, at_once(normalized=(0, 0.5)), DataLoader(rows, 16))
    fit(
        expected := Student(mlp()),
        at_once(THREAT.with_radius(0.2)),
        loader(2 * x, y, batch_size=16),
    )
    torch.testing.assert_close(weights(module), weights(expected))


def test_a_step_in_two_parts_is_refused_until_forward_names_the_way():
    def scores(module, x, batch=None):
        return module.net[2](module.net[1](module.net[0](x)))

    def student():
        return Student(mlp(), lambda m, b: cross_entropy(scores(m, b[0]), b[1]))

    with pytest.raises(ValueError, match=r"(?s)more layers.*forward="):
        fit(student(), at_once())
    fit(module := student(), at_once(forward=scores))
    torch.testing.assert_close(weights(module), weights(by_hand()))


def test_an_operation_without_bounds_is_named():
    with pytest.raises(ValueError, match=r"'softshrink'.*SmoothedModule"):
        fit(Student(mlp(2, nn.Softshrink(0.01))), at_once())


def test_manual_optimisation_and_the_other_namespace():
    class Manual(UnifiedClassifier):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    module = Manual(mlp())
    module.automatic_optimization = False
    fit(module, at_once(), namespace=unified)
    torch.testing.assert_close(weights(module), weights(by_hand()))


def test_validation_sees_the_plain_network_and_the_module_can_be_copied():
    seen = []

    class Validating(Student):
        def validation_step(self, batch, batch_idx):
            seen.append(torch.equal(self(batch[0]), copy.deepcopy(self.net)(batch[0])))
            pickle.dumps(self.net)

    data = loader(*fragile_data(16))
    trainer(at_once()).fit(Validating(mlp()), data, data)
    assert seen == [True, True]


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({"ramp": 0.5}, {"max_epochs": 4}),
        ({"ramp": 0.5}, {"max_epochs": -1, "max_steps": 8}),
        ({"ramp_epochs": 2}, {"max_epochs": 4}),
    ],
)
def test_the_radius_grows_batch_by_batch_while_the_clean_loss_fades(options, limits):
    x, y = fragile_data(16)
    module = Student(mlp(), rate=0.0)
    data = loader(x.repeat(2, 1), y.repeat(2), batch_size=16)
    callback = CertifiedTraining(THREAT, "ibp", overshoot=2, **options)
    run = fit(module, callback, data, logger=CSVLogger("."), **limits)
    expected = []
    for grown in (0.25, 0.5, 0.75, 1, 1, 1, 1, 1):
        robust = cross_entropy(-margin_bounds(module, x, y, THREAT.with_radius(0.2 * grown)), y)
        expected.append(cross_entropy(module(x), y).lerp(robust, grown).item())
    assert module.losses == pytest.approx(expected, rel=1e-5)
    assert run.callback_metrics["train/certified_radius"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    "callback",
    [
        lambda: CertifiedTraining(THREAT, "sabr", attack_steps=2, ramp=0.9, initialize=True),
        lambda: NoiseTraining(0.5, consistency=5),
    ],
    ids=["certified", "noise"],
)
def test_a_resumed_run_ends_with_the_same_weights(callback):
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole, resumed = (Student(mlp(2, nn.BatchNorm1d(2))) for _ in range(2))
    data = loader(*fragile_data(32), batch_size=16)
    trainer(callback(), saver, max_epochs=3, enable_checkpointing=True).fit(whole, data)
    fit(resumed, callback(), ckpt_path="epoch=0.ckpt", max_epochs=3)
    assert resumed.losses == whole.losses[2:]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_more_epochs_than_planned_keep_the_radius():
    fit(Student(mlp()), CertifiedTraining(THREAT)).save_checkpoint("last.ckpt")
    options = {
        "max_epochs": 100,
        "max_steps": 3,
        "logger": CSVLogger("."),
        "ckpt_path": "last.ckpt",
    }
    run = fit(Student(mlp()), CertifiedTraining(THREAT, ramp_epochs=50), **options)
    assert run.callback_metrics["train/certified_radius"] == pytest.approx(0.11)


def test_weights_are_drawn_anew_only_when_asked():
    for initialize in (False, True):
        fit(module := Student(mlp(), rate=0.0), at_once(initialize=initialize))
        assert torch.equal(weights(module), weights(mlp())) != initialize


def test_the_learning_rate_finder_searches_on_the_robust_loss():
    module, data = Student(mlp()), loader(*fragile_data(32), batch_size=16)
    Tuner(trainer(at_once())).lr_find(module, data, num_training=3, attr_name="rate")
    assert module.losses[0] == pytest.approx(by_hand().losses[0], rel=1e-5)


def test_only_a_collapse_gives_a_warning():
    with pytest.warns(UserWarning, match="collapsed") as caught:
        train_residual(CertifiedTraining(THREAT.with_radius(5)))
    assert sum("collapsed" in str(warning.message) for warning in caught) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*collapsed")
        train_residual(CertifiedTraining(THREAT))


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda: CertifiedTraining(0.1), "must be a Threat"),
        (lambda: CertifiedTraining(Threat("l1", 1)), "L1"),
        (lambda: CertifiedTraining(THREAT, "crown"), "'ibp', 'sabr' or 'mtl-ibp'"),
        (lambda: CertifiedTraining(THREAT, interval_weight=2), "interval_weight"),
        (lambda: CertifiedTraining(THREAT, attack_overshoot=0), "attack_overshoot"),
        (lambda: CertifiedTraining(THREAT, box_share=0), "box_share"),
        (lambda: CertifiedTraining(THREAT, ramp=2), "ramp"),
        (lambda: fit(Student(mlp()), CertifiedTraining(THREAT), max_epochs=-1), "no planned end"),
        (lambda: fit(Student(mlp()), at_once(Threat("linf", 0.1, (0, 1)))), "bounds are"),
        (lambda: trainer(at_once(), NoiseTraining(1)).fit(Student(mlp()), [0]), "takes one"),
    ],
)
def test_bad_settings_are_named(start, message):
    with pytest.raises((ValueError, TypeError), match=message):
        start()
