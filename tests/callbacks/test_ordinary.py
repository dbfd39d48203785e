"""Ordinary models, labels and batches get the plain model's figures at every entry point."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_robust import (
    IFGSM,
    PGD,
    AdversarialTraining,
    AttackCallback,
    Threat,
    TorchAttack,
    certify_network,
    robust_radii,
    verify,
)
from tests.callbacks.users import Classifier, loader, measure, trainer
from tests.grid import ASTUTE, THREAT, Then, X, Y, threshold

EXACT = {"test/accuracy": 1, "test/astuteness_lower": 0.8, "test/astuteness_upper": 0.8}
Output = namedtuple("Output", "features logits")


class Recording(Classifier):
    """It keeps its training batches, and learns nothing."""

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        return 0 * next(self.parameters()).sum()


def attacked_in_training(net, data, attack=None, **options):
    module = Recording(net)
    callback = AdversarialTraining(attack or IFGSM(THREAT, 1), **options)
    trainer(callback, limit_val_batches=0).fit(module, data)
    return module.batches


def assert_exact_everywhere(net, y, **options):
    verdicts = verify(net, X, y, THREAT, **options)
    assert verdicts.proved.tolist() == (~verdicts.refuted).tolist() == ASTUTE.tolist()
    radii = robust_radii(net, X[45:55], y[45:55], THREAT, tolerance=0.01, **options)
    assert radii.upper.tolist() == pytest.approx((X[45:55, 0] - 0.5).abs().tolist(), abs=0.002)
    data = loader(X, y, batch_size=99)  # The last batch holds one example.
    assert measure(Classifier(net), data, THREAT, verify=True, **options) == pytest.approx(EXACT)
    assert certify_network(net, data, THREAT, **options).empirical == 0.2
    towards_the_threshold = X - 0.1 * (X - 0.5).sign()
    torch.testing.assert_close(PGD(THREAT)(net, X, y, **options), towards_the_threshold)
    seen = map(torch.cat, zip(*attacked_in_training(net, data, **options), strict=True))
    torch.testing.assert_close([*seen], [towards_the_threshold, y])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "tail"),
    [
        (1, lambda z: z),
        (1, torch.sigmoid),
        (1, lambda z: z.sigmoid().squeeze()),
        (1, lambda z: functional.logsigmoid(z).view(-1)),
        (2, nn.Softmax(1)),
        (2, lambda z: z.log_softmax(-1).exp()),
        (2, torch.squeeze),
        (2, lambda z: SimpleNamespace(logits=z)),
        (2, lambda z: Output(z.sin(), z)),
        (2, lambda z: {"loss": None, "logits": z}),
        (2, lambda z: torch.clamp_(z, -1e4, 1e4)),
    ],
)
def test_any_head_on_a_confident_model(classes, tail):
    assert_exact_everywhere(Then(threshold(classes, slope=1000), tail), Y)


@pytest.mark.slow
def test_a_compiled_network():
    net = torch.compile(threshold(), backend="aot_eager")
    assert_exact_everywhere(net, Y)
    attacks = {"first": THREAT, "second": TorchAttack(THREAT, "APGD", steps=5)}
    figures = measure(Classifier(net), loader(X, Y), attacks)
    assert figures["test/second/astuteness_upper"] == pytest.approx(0.8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "y",
    [
        Y[:, None].float(),
        Y.bool(),
        functional.one_hot(Y),
        0.05 + 0.9 * functional.one_hot(Y),
        0.1 + 0.8 * Y[:, None],
    ],
    ids=["column", "bool", "one-hot", "soft", "soft column"],
)
def test_any_labels(y):
    assert_exact_everywhere(threshold(), y)


def test_a_number_between_0_and_1_needs_outputs():
    net = Then(threshold(1), lambda z: (z + 0.5).clamp(0, 1))
    for call in (
        lambda: verify(net, X, Y, THREAT),
        lambda: robust_radii(net, X, Y, THREAT),
        lambda: measure(Classifier(net), loader(X, Y), THREAT),
        lambda: certify_network(net, (X, Y), THREAT),
        lambda: attacked_in_training(net, loader(X, Y)),
        lambda: PGD(THREAT)(net, X, Y),
    ):
        with pytest.raises(ValueError, match="outputs='probabilities'"):
            call()
    options = {"outputs": "probabilities"}
    assert measure(Classifier(net), loader(X, Y), THREAT, verify=True, **options) == pytest.approx(
        EXACT
    )
    assert certify_network(net, (X, Y), THREAT, **options).empirical == 0.2


def test_a_padded_probability_is_not_taken_for_a_logit():
    net = Then(threshold(1), lambda z: functional.pad(z.sigmoid(), (1, 0)))
    with pytest.warns(match="always 0.*probability"):
        assert measure(Classifier(net), loader(X, Y), THREAT)["test/accuracy"] == 0.5


def test_a_mask_under_l2():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.mask = threshold(), torch.tensor([True, False])

        def forward(self, x):
            return self.net((x * self.mask).sum(1, keepdim=True))

    data, threat = loader(X.repeat(1, 2), Y), Threat("l2", 0.1)
    assert measure(Classifier(Masked()), data, threat, verify=True) == pytest.approx(EXACT)
    assert certify_network(Masked(), data, threat).empirical == 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pack", "options"),
    [
        (lambda x, y, shift: ((x, shift), y), {"input_key": (0, 0)}),
        (lambda x, y, shift: {"image": x, "label": y, "name": "a"}, {}),
        (
            lambda x, y, shift: (y, {"moved": x + shift, "shift": shift}),
            {
                "input_key": (1, "moved"),
                "target_key": 0,
                "forward": lambda module, x, batch: module(x - batch[1]["shift"]),
            },
        ),
    ],
)
def test_any_batch(pack, options):
    rows = [pack(*row) for row in zip(X, Y, torch.arange(100.0)[:, None] % 7, strict=True)]
    data, net = DataLoader(rows, batch_size=99), threshold()
    for method in ("intervals", "branch"):
        figures = measure(Classifier(net), data, THREAT, verify=method, **options)
        assert figures == pytest.approx(EXACT)
    for held_out in (rows, data):
        assert certify_network(net, held_out, THREAT, **options).empirical == 0.2
    assert len(attacked_in_training(net, data, **options)) == 2


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x.flatten(1), lambda x: 2 * x - x])
def test_a_forward_that_ignores_x_is_not_proved(read):
    options = {"forward": lambda module, x, batch: module(read(batch[0]))}
    with pytest.raises(ValueError, match="from x, not the batch"):
        measure(Classifier(threshold()), loader(X, Y), THREAT, verify=True, **options)
    with pytest.raises(ValueError, match="from x, not the batch"):
        certify_network(threshold(), TensorDataset(X, Y), THREAT, **options)


def test_batches_of_arrays_and_of_different_shapes():
    batches = [(X[:50].numpy(), Y[:50].tolist()), (X[50:, None].numpy(), Y[50:].numpy())]
    data = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    callback = AttackCallback(THREAT, verify=True)
    trainer(callback).test(
        Classifier(nn.Sequential(nn.Flatten(), threshold())), data, verbose=False
    )
    assert torch.equal(callback.verdicts.proved, ASTUTE)
    assert callback.verdicts.witness is None


class Endless(IterableDataset):
    def __iter__(self):
        return iter([(X[:2], Y[:2])] * 4)


def test_a_warm_up_without_a_length_warns_and_then_ramps():
    module, callback = Recording(threshold()), AdversarialTraining(THREAT, warmup_epochs=2)
    with pytest.warns(match="no length"):
        trainer(callback, max_epochs=2).fit(module, DataLoader(Endless(), batch_size=None))
    moved = [(x - X[:2]).max().item() for x, _ in module.batches]
    assert moved[4:] == pytest.approx([0.0625, 0.075, 0.0875, 0.1])


def test_the_learning_rate_finder_gets_attacked_batches():
    module = Recording(threshold())
    run = trainer(AdversarialTraining(THREAT), AttackCallback(THREAT), max_epochs=3)
    Tuner(run).lr_find(
        module,
        loader(X, Y, batch_size=100),
        num_training=3,
        update_attr=False,
        early_stop_threshold=None,
    )
    moved = [(x - X).abs().min().item() for x, _ in module.batches]
    assert moved == pytest.approx([0.1] * 3, abs=1e-6)


class LikeCudnn(torch.autograd.Function):
    """The identity, with the complaint of cuDNN's recurrent layers in eval mode."""

    @staticmethod
    def forward(ctx, x):
        ctx.used_cudnn = torch.backends.cudnn.enabled
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.used_cudnn:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return gradient


@pytest.mark.parametrize("attack", [THREAT, PGD(THREAT), TorchAttack(THREAT, "PGD", alpha=0.05)])
def test_a_recurrent_layer_is_attacked_in_eval_mode(attack):
    figures = measure(Classifier(Then(threshold(), LikeCudnn.apply)), loader(X, Y), attack)
    assert figures["test/astuteness_upper"] == pytest.approx(0.8)
    assert torch.backends.cudnn.enabled
