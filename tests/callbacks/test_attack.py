import math
import random
import subprocess
import sys
import warnings

import lightning.pytorch as unified
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchattacks
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust import IFGSM, PGD, AttackCallback, Threat, TorchAttack, Uniform
from lightning_robust.networks.attacks.margin import MarginAttack
from tests.callbacks.users import (
    Classifier,
    UnifiedClassifier,
    loader,
    measure,
    small_problem,
    trainer,
)
from tests.networks.attacks.linear import linear_case, survivors

THREAT = Threat("linf", 0.1, (0, 1))
UPPER, LOWER = "test/astuteness_upper", "test/astuteness_lower"


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize(("inputs", "scale"), [("flat", 1), ("images", 1), ("flat", 1000)])
def test_the_bracket_holds_a_linear_models_astuteness(norm, classes, inputs, scale):
    case = linear_case(norm, classes, inputs, scale)
    data = loader(case.x, case.y, batch_size=150)
    figures = measure(
        Classifier(case.net), data, case.threat, normalized=case.normalized, verify=True
    )
    assert figures["test/accuracy"] == pytest.approx(0.9)
    assert figures[UPPER] == pytest.approx(case.exact)
    if (norm, inputs) == ("l2", "images"):  # Uneven channels turn the ball into an ellipsoid.
        assert 0 < figures[LOWER] <= case.exact
    else:
        assert figures[LOWER] == pytest.approx(case.exact)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("namespace", [pl, unified])
def test_precisions_and_namespaces(precision, namespace):
    case, seen = linear_case(inputs="images"), set()
    case.net.register_forward_hook(lambda net, args, out: seen.add(out.dtype))
    module = (Classifier if namespace is pl else UnifiedClassifier)(case.net)
    attacks = {"default": case.threat, "theirs": TorchAttack(case.threat, "APGDT")}
    options = {"precision": precision, "namespace": namespace}
    figures = measure(
        module, loader(case.x, case.y, batch_size=200), attacks, options, normalized=case.normalized
    )
    assert seen == {torch.float64 if precision == "64-true" else torch.bfloat16}
    assert figures["test/default/astuteness_upper"] == pytest.approx(case.exact, abs=0.04)
    assert figures["test/theirs/astuteness_upper"] == pytest.approx(case.exact, abs=0.04)


def test_training_is_bit_identical_with_the_callback():
    class Noisy(Classifier):
        def forward(self, x):
            return self.net(x + 0.01 * (torch.randn_like(x) + random.random() + np.random.rand()))

    def train(*callbacks):
        pl.seed_everything(0, verbose=False)
        net, x, y = small_problem()
        run = trainer(*callbacks, max_epochs=2, accumulate_grad_batches=2, val_check_interval=3)
        run.fit(Noisy(net), loader(x, y, batch_size=6, shuffle=True), loader(x, y))
        return net.state_dict()

    attacks = {
        "ours": MarginAttack(THREAT, 2, 1, draws=2),
        "fab": TorchAttack(THREAT, "FAB", steps=2),
    }
    torch.testing.assert_close(train(AttackCallback(attacks)), train(), rtol=0, atol=0)


def test_the_unnamed_key_is_each_examples_worst_case():
    case = linear_case()
    attacks = {f"u{seed}": Uniform(case.threat, seed=seed) for seed in range(3)}
    each = torch.stack([survivors(case, attack) for attack in attacks.values()]).double()
    figures = measure(Classifier(case.net), loader(case.x, case.y, batch_size=7), attacks)
    assert [figures[f"test/{name}/astuteness_upper"] for name in attacks] == pytest.approx(
        each.mean(1).tolist()
    )
    assert figures[UPPER] == pytest.approx(each.amin(0).mean().item())
    assert figures[UPPER] < each.mean(1).min()


def test_different_threats_have_no_common_key():
    case = linear_case()
    attacks = {"a": case.threat, "b": Threat("linf", 0)}
    figures = measure(Classifier(case.net), loader(case.x, case.y), attacks)
    assert figures == pytest.approx(
        {
            "test/accuracy": 0.9,
            "test/a/astuteness_upper": case.exact,
            "test/b/astuteness_upper": 0.9,
        }
    )


def test_several_dataloaders_and_max_examples():
    case = linear_case()
    loaders = [loader(case.x, case.y), loader(case.x[150:], case.y[150:])]
    figures = measure(Classifier(case.net), loaders, case.threat, max_examples=70)
    assert figures[f"{UPPER}/dataloader_idx_0"] == pytest.approx(
        case.astute[:70].double().mean().item()
    )
    assert figures[f"{UPPER}/dataloader_idx_1"] == pytest.approx(
        case.astute[150:].double().mean().item()
    )
    assert UPPER not in figures


@pytest.mark.parametrize("name", ["default", "APGDT"])
def test_forward_gets_the_batch_rows_that_are_still_under_attack(name):
    case = linear_case()
    shifts = 100 * torch.randn_like(case.x)
    rows = [
        {"name": str(i), "image": x + shift, "label": y, "more": {"shift": shift}}
        for i, (x, y, shift) in enumerate(zip(case.x, case.y, shifts, strict=True))
    ]

    def forward(module, x, batch):
        assert len(batch["name"]) == len(x)
        return module.net(x - batch["more"]["shift"])

    attack = case.threat if name == "default" else TorchAttack(case.threat, name)
    options = {"input_key": "image", "target_key": "label", "forward": forward, "max_examples": 150}
    figures = measure(Classifier(case.net), DataLoader(rows, batch_size=100), attack, **options)
    assert figures[UPPER] == pytest.approx(case.astute[:150].double().mean().item())


def test_a_single_logit_network_and_a_ready_made_attack():
    net = nn.Linear(1, 1)
    net.weight.data[:], net.bias.data[:] = 1, -0.5
    x = torch.tensor([[0.1], [0.45], [0.55], [0.9]])
    figures = measure(
        Classifier(net),
        loader(x, (x[:, 0] > 0.5).float()),
        torchattacks.PGD(net, eps=0.1, alpha=0.05),
        forward=lambda module, x, batch: nn.functional.pad(module(x).view(-1, 1), (1, 0)),
    )
    assert figures == {"test/accuracy": 1.0, UPPER: 0.5}


@pytest.mark.parametrize("attack", [THREAT, IFGSM(THREAT)])
def test_a_nan_output_is_not_robust(attack):
    class Root(nn.Module):
        def forward(self, x):
            return torch.cat([5 + (x - 0.45).sqrt(), 0 * x], 1)

    data = loader(torch.tensor([[0.5], [0.9]]), torch.tensor([0, 0]))
    assert measure(Classifier(Root()), data, attack) == {"test/accuracy": 1.0, UPPER: 0.5}


def test_checkpoints_and_early_stopping_monitor_each_epochs_own_value():
    class Scripted(Classifier):
        def forward(self, x):
            edge = [0.3, 0.0, 0.5, 0.7, 0.0][self.current_epoch]
            return torch.cat([x - edge, 0 * self.net(x)], 1)

    key = "val/astuteness_upper"
    data = loader(torch.linspace(0.05, 0.95, 10)[:, None], torch.zeros(10).long())
    best = ModelCheckpoint("saved", monitor=key, mode="max")
    stop = EarlyStopping(key, mode="max", patience=2)
    run = trainer(
        AttackCallback(Threat("linf", 0.1)), best, stop, max_epochs=5, enable_checkpointing=True
    )
    run.fit(Scripted(nn.Linear(1, 1)), data, data)
    assert "epoch=1" in best.best_model_path
    assert (best.best_model_score, run.callback_metrics[key]) == pytest.approx((0.9, 0.2))
    assert run.current_epoch == 4


@pytest.mark.parametrize(
    ("monitors", "epochs"), [([], [1, 3]), (["val/astuteness_upper"], [0, 1, 3])]
)
def test_every_n_epochs_and_no_sanity_check(monitors, epochs):
    net, x, y = small_problem()
    logger, stops = (
        CSVLogger("logs"),
        [EarlyStopping(key, patience=9, mode="max") for key in monitors],
    )
    run = trainer(
        AttackCallback(PGD(THREAT, 1), every_n_epochs=2), *stops, max_epochs=4, logger=logger
    )
    run.fit(Classifier(net), loader(x, y), loader(x, y))
    table = np.genfromtxt(f"{logger.log_dir}/metrics.csv", delimiter=",", names=True)
    assert table["epoch"].tolist() == epochs


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_a_modules_own_accuracy_stays_its_own(hook):
    own = type(
        "Own", (Classifier,), {hook: lambda self, *_: self.log("val/accuracy", 7.0, prog_bar=True)}
    )
    net, x, y = small_problem()
    run = trainer(AttackCallback(PGD(THREAT, 1)), max_epochs=2)
    run.fit(own(net), loader(x, y), loader(x, y))
    assert run.callback_metrics["val/accuracy"] == 7
    assert "val/astuteness_upper" in run.callback_metrics


def test_a_module_that_would_never_be_attacked_is_refused():
    class Blind(Classifier):
        validation_step = pl.LightningModule.validation_step

    net, x, y = small_problem()
    with (
        pytest.raises(ValueError, match="no validation_step"),
        pytest.warns(match="val_dataloader"),
    ):
        trainer(AttackCallback(THREAT)).fit(Blind(net), loader(x, y), loader(x, y))
    with warnings.catch_warnings():  # Without validation data, it is there for the test.
        warnings.filterwarnings("error", ".*AttackCallback")
        run = trainer(AttackCallback(THREAT))
        run.fit(Blind(net), loader(x, y))
        assert "test/astuteness_upper" in run.test(Blind(net), loader(x, y), verbose=False)[0]


@pytest.mark.parametrize("watcher", [ModelCheckpoint, EarlyStopping])
def test_keeping_the_least_robust_epoch_is_refused(watcher):
    net, x, y = small_problem()
    callbacks = AttackCallback(THREAT), watcher(monitor="val/astuteness_upper")
    with pytest.raises(ValueError, match=f"{watcher.__name__} takes the lowest.*mode='max'"):
        trainer(*callbacks, enable_checkpointing=True).fit(
            Classifier(net), loader(x, y), loader(x, y)
        )


def test_a_bad_batch_is_refused_before_training():
    net, x, y = small_problem()
    module = Classifier(net)
    with pytest.raises(ValueError, match="normalized="):
        trainer(AttackCallback(THREAT)).fit(module, loader(x, y), loader(x - 1, y))
    assert module.batches == []


X, Y = torch.full((2, 2), 0.5), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (X, {}, "input_key="),
        ([X], {}, "target_key="),
        ({"a": X, "b": Y}, {}, r"keys \['a', 'b'\].*input_key="),
        ([X, "text"], {}, "target_key=1 picks a str"),
        ([X, Y[:1]], {}, "one row per example"),
        ([X, Y + 1], {}, "highest is 2"),
        ([X, 2 * Y - 1], {}, "±1"),
        ([X + 2, Y], {}, "normalized="),
        ([X * math.nan, Y], {}, "inputs hold NaN"),
        ([X, Y], {"forward": lambda m, x, b: {"a": x, "b": x}}, "class scores.*forward="),
        ([X, Y], {"forward": lambda m, x, b: x * math.nan}, "NaN logits"),
        ([X, Y], {"forward": lambda m, x, b: x.sin(), "verify": True}, "sin"),
        ([X, Y], {"forward": lambda m, x, b: x + b[0], "verify": True}, "not the batch"),
    ],
)
def test_bad_batches_and_outputs_are_named(batch, options, message):
    with pytest.raises(Exception, match=message):
        measure(Classifier(nn.Identity()), DataLoader([batch], batch_size=None), THREAT, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AttackCallback(0.1), "Threat"),
        (lambda: AttackCallback({}), "empty"),
        (lambda: AttackCallback({"pgd@0.1": THREAT}), "logged key"),
        (lambda: AttackCallback(THREAT, every_n_epochs=0), "every_n_epochs"),
        (lambda: AttackCallback(THREAT, max_examples=0), "max_examples"),
        (lambda: AttackCallback(PGD(THREAT, normalized=(0, 2)), normalized=(0, 3)), "different"),
        (lambda: measure(Classifier(nn.Identity()), loader(X, Y), Threat("l1", 1)), "L1"),
        (
            lambda: trainer(AttackCallback(THREAT), AttackCallback(THREAT)).test(
                Classifier(nn.Identity()), loader(X, Y)
            ),
            "dict of named attacks",
        ),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.slow
def test_importing_the_callbacks_loads_no_heavy_library():
    code = """
import sys, pytorch_lightning
before = set(sys.modules)
from lightning_robust import AdversarialTraining, AttackCallback
heavy = {"mlflow", "matplotlib", "pandas", "numba", "faiss", "torchattacks"}
print(*heavy & set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
