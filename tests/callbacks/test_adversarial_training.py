import copy
from collections import namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import lightning.pytorch as unified
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust import IFGSM, PGD, AdversarialTraining, KNNModule, Threat, TorchAttack
from lightning_robust.trainer.batches import unpack, with_entry
from tests.callbacks.users import (
    Classifier,
    UnifiedClassifier,
    loader,
    measure,
    small_problem,
    trainer,
)
from tests.networks.attacks.linear import distances

THREAT = Threat("linf", 0.1)
Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "keys"),
    [
        (lambda x, y: (x, y, "more"), (0, 1)),
        (lambda x, y: [x, y], (0, 1)),
        (Pair, ("x", "y")),
        (lambda x, y: {"x": x, "y": y}, ("x", "y")),
    ],
)
def test_each_kind_of_batch_is_attacked_and_the_dataset_is_not(pack, keys, device):
    net, x, y = small_problem()
    stored, module = pack(x.clone(), y), Classifier(net)
    callback = AdversarialTraining(IFGSM(THREAT, 1), input_key=keys[0], target_key=keys[1])
    run = trainer(callback, accelerator=device.type, devices=1)
    run.fit(module, DataLoader([stored], batch_size=None, collate_fn=lambda b: b))
    [seen] = module.batches
    assert (type(seen), len(seen)) == (type(stored), len(stored))
    assert distances(unpack(seen, *keys)[0].cpu(), x, "linf").min() == pytest.approx(0.1, abs=1e-6)
    assert torch.equal(unpack(stored, *keys)[0], x)


def test_an_augmentation_that_leaves_the_bounds_is_named():
    net, x, y = small_problem()
    x[0, 0] = 3
    callback = AdversarialTraining(Threat("linf", 0.1, (0, 1)), normalized=(0.5, 0.25))
    with pytest.raises(ValueError, match="random erasing") as raised:
        trainer(callback).fit(Classifier(net), loader(x, y))
    assert "pass normalized" not in str(raised.value)


@pytest.mark.parametrize("pack", [Frozen, lambda **entries: MappingProxyType(entries)])
def test_frozen_batches_are_copied(pack):
    batch = pack(x=torch.zeros(1), y=torch.zeros(1))
    assert unpack(with_entry(batch, "x", torch.ones(1)), "x", "y") == (1, 0)
    assert unpack(batch, "x", "y") == (0, 0)


@pytest.mark.parametrize("attack", [IFGSM(THREAT, 3), TorchAttack(THREAT, "FGSM")])
def test_it_equals_a_plain_loop_under_gradient_accumulation(attack):
    net, x, y = small_problem()
    net[2].p = 0
    plain = copy.deepcopy(net)
    run = trainer(AdversarialTraining(attack), accumulate_grad_batches=2)
    run.fit(Classifier(net), loader(x, y, batch_size=6), loader(x, y))
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step, (xs, ys) in enumerate(loader(x, y, batch_size=6)):
        found = attack(copy.deepcopy(plain).eval(), xs, ys)
        (nn.functional.cross_entropy(plain(found), ys) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


def test_clean_share_and_warm_up():
    net, x, y = small_problem(16)
    module = Classifier(net)
    callback = AdversarialTraining(
        IFGSM(THREAT, 1),
        clean_share=0.25,
        warmup_epochs=2,
        forward=lambda module, x, batch: module(x) + 0 * batch[1][:, None],
    )
    trainer(callback, max_epochs=3).fit(module, loader(x, y, batch_size=8))
    moved = distances(torch.cat([b[0] for b in module.batches]), x.repeat(3, 1), "linf").view(6, 8)
    assert (moved == 0).sum(1).tolist() == [2] * 6
    assert moved.amax(1).tolist() == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1, 0.1], abs=1e-6)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("namespace", [pl, unified])
def test_precisions_and_namespaces_stay_within_the_radius(precision, namespace):
    net, x, y = small_problem()
    module = (Classifier if namespace is pl else UnifiedClassifier)(net)
    before = net[0].weight.detach().clone()
    trainer(AdversarialTraining(THREAT), precision=precision, namespace=namespace).fit(
        module, loader(x, y)
    )
    seen = module.batches[0][0]
    assert 0.09 < distances(seen, x.to(seen.dtype), "linf").max() <= 0.1
    assert not torch.equal(net[0].weight, before.to(seen.dtype))


def test_only_training_batches_are_attacked_and_a_failed_fit_leaves_no_hook():
    class Failing(Classifier):
        def validation_step(self, batch, batch_idx):
            self.batches.append(batch)
            raise OSError("disk full")

    net, x, y = small_problem()
    module, run = Failing(net), trainer(AdversarialTraining(THREAT), num_sanity_val_steps=0)
    with pytest.raises(OSError, match="disk full"):
        run.fit(module, loader(x, y), loader(x, y))
    assert [torch.equal(batch[0], x) for batch in module.batches] == [False, True]
    assert "batch_to_device" not in vars(run.strategy)


@pytest.mark.slow
def test_it_teaches_a_model_to_drop_fragile_features():
    def astuteness(*callbacks):
        torch.manual_seed(0)
        y = torch.arange(256) % 2
        sign = 2.0 * y[:, None] - 1
        x = torch.cat([0.3 * sign, 0.08 * sign.expand(-1, 40)], 1)
        module = Classifier(nn.Linear(41, 2))
        trainer(*callbacks, max_epochs=10).fit(module, loader(x, y))
        return measure(module, loader(x, y), Threat("linf", 0.15))["test/astuteness_upper"]

    assert (astuteness(), astuteness(AdversarialTraining(PGD(Threat("linf", 0.15), 2)))) == (0, 1)


def test_refusals():
    class Iterating(Classifier):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    net, x, y = small_problem()
    with (
        pytest.raises(RuntimeError, match="dataloader_iter"),
        pytest.warns(match="dataloader_iter"),
    ):
        trainer(AdversarialTraining(THREAT)).fit(Iterating(net), loader(x, y))
    with pytest.raises(ValueError, match="prune="):
        trainer(AdversarialTraining(THREAT)).fit(KNNModule(), loader(x, y))
    with pytest.raises(ValueError, match="clean_share"):
        AdversarialTraining(THREAT, clean_share=2)
    with pytest.raises(ValueError, match="warmup_epochs"):
        AdversarialTraining(THREAT, warmup_epochs=-1)
