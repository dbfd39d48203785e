import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from lightning_robust import PosteriorModule, PriorModule, Threat, certify, certify_network
from tests import toys


def priors(prior, data):
    return certify(
        PosteriorModule(prior), data, risk="averaged", n=1, draws=1, progress=False
    ).priors


class StopAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= self.step


def test_the_users_network_is_left_alone():
    net = toys.network(2, nn.BatchNorm1d(8), nn.Dropout())
    before = copy.deepcopy(net.state_dict())
    toys.trained_posterior(toys.split(), net)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert net.training
    assert all(weight.grad is None and weight.requires_grad for weight in net.parameters())


def test_t_counts_planned_epochs_variances_and_outside_searches():
    data, prior = toys.split(), toys.new_prior(variance=[1e-4, 1e-3, 1e-2], tried=2)
    stop = EarlyStopping("prior/selection_loss", min_delta=1, patience=1)
    trainer = toys.trainer(7, callbacks=stop)
    trainer.fit(prior, data)
    assert trainer.current_epoch == 2
    assert priors(prior, data) == 7 * 3 * 2


def test_pick_last_limits_both_t_and_the_choice():
    data = toys.split()
    prior = toys.fitted(toys.new_prior(pick_last=1, learning_rate=3.0, decay=False), data, 4)
    assert priors(prior, data) == 1
    torch.testing.assert_close(prior.picked.means(), prior.gaussian.means(), rtol=0, atol=0)


def test_the_epoch_with_the_lowest_loss_on_s_is_kept():
    class Spoil(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                self.good = copy.deepcopy(module.picked.net)
                module.gaussian.net[-1].bias.data[0] += 1000

    data, spoil = toys.split(), Spoil()
    prior = toys.fitted(toys.new_prior(), data, 3, callbacks=spoil)
    x, y = data.test_set.tensors
    assert torch.equal(prior(x), spoil.good(x))
    assert (prior(x).argmax(1) == y).float().mean() > 0.9


def test_an_epoch_cut_short_is_no_candidate():
    prior = toys.fitted(toys.new_prior(), toys.split(), callbacks=StopAt(3), val_check_interval=1)
    with pytest.raises(ValueError, match="stopped before the end"):
        PosteriorModule(prior)


@pytest.mark.parametrize(("stop", "planned", "expected"), [(12, 2, 2 + 2), (6, 3, 3 + 3 * 3)])
def test_a_changed_plan_is_counted_on_resuming(stop, planned, expected):
    data, saver = toys.split(), ModelCheckpoint(".")
    options = {"callbacks": [saver, StopAt(stop)], "enable_checkpointing": True}
    toys.fitted(toys.new_prior(), data, planned, **options)
    prior = toys.new_prior()
    with pytest.warns(UserWarning, match="max_epochs went"):
        toys.trainer(4).fit(prior, data, ckpt_path=saver.best_model_path, weights_only=True)
    assert priors(prior, data) == expected


def test_resuming_with_other_settings_or_another_split_is_refused():
    trainer = toys.trainer(2, callbacks=StopAt(6))
    trainer.fit(toys.new_prior(), toys.split())
    trainer.save_checkpoint("p.ckpt")
    with pytest.raises(ValueError, match="settings it began with"):
        toys.trainer(2).fit(toys.new_prior(variance=[1, 2]), toys.split(), ckpt_path="p.ckpt")
    with pytest.raises(ValueError, match="not the split"):
        toys.trainer(2).fit(toys.new_prior(), toys.split(seed=1), ckpt_path="p.ckpt")


def test_a_second_fit_is_refused():
    data = toys.split()
    with pytest.raises(ValueError, match="already trained"):
        toys.fitted(toys.fitted(toys.new_prior(), data), data)


@pytest.mark.parametrize("options", [{"epochs": -1}, {"epochs": None, "max_steps": 5}])
def test_unbounded_epochs_are_refused(options):
    with pytest.raises(ValueError, match="max_epochs"):
        toys.fitted(toys.new_prior(), toys.split(), **options)


def test_a_scheduler_that_watches_s_is_refused():
    class Watching(PriorModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "prior/loss"}

    with pytest.raises(ValueError, match="scheduler"):
        toys.fitted(Watching(toys.network()), toys.split())


def test_plain_loaders_are_refused_also_by_a_trainer_that_had_the_data_module():
    data, trainer = toys.split(), toys.trainer(0)
    with pytest.raises(ValueError, match="not on plain loaders"):
        toys.trainer().fit(toys.new_prior(), DataLoader(data.bound_set))
    trainer.fit(toys.new_prior(), data)
    trainer.fit_loop.max_epochs, trainer.fit_loop._combined_loader = 1, None
    with pytest.raises(ValueError, match="not on plain loaders"):
        trainer.fit(toys.new_prior(), DataLoader(data.bound_set))


class Hooked(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.BatchNorm1d(8, track_running_stats=False), "BatchNorm1d '1'"),
        (Hooked(lambda self, x: x - x.mean(0)), "rest of the batch"),
        (Hooked(lambda self, x: x / x.max()), "rest of the batch"),
        (Hooked(lambda self, x: x - vars(self).setdefault("mu", x.mean(0))), "rest of the batch"),
        (Hooked(lambda self, x: nn.functional.dropout(x)), "random in eval"),
        (Hooked(lambda self, x: x + 0 * self.seen.add_(1)), "changes '1.seen'"),
    ],
)
def test_networks_that_would_void_the_bound_are_refused(layer, cause):
    with pytest.raises(ValueError, match=cause):
        toys.fitted(toys.new_prior(toys.network(2, layer)), toys.split())


@pytest.mark.parametrize(
    ("prior", "options", "cause"),
    [
        ({}, {"data": toys.split(3)}, "highest is 2"),
        ({"defense": Threat("linf", 0.1, (0, 1))}, {}, "threat's bounds"),
        ({}, {"precision": "bf16-true"}, "half-precision"),
    ],
)
def test_other_refusals(prior, options, cause):
    with pytest.raises(ValueError, match=cause):
        toys.fitted(toys.new_prior(**prior), **{"data": toys.split()} | options)


def test_batch_norm_learns_from_s_prime_even_if_the_network_came_in_eval_mode():
    prior = toys.new_prior(toys.network(2, nn.BatchNorm1d(8)).eval(), pick_last=1)
    toys.fitted(prior.eval(), toys.split())
    assert prior.picked.net[1].num_batches_tracked == 2 * 180 / 30


def test_the_users_optimizer_is_used():
    net = toys.network()
    still = toys.new_prior(net, learning_rate=None, optimizer=lambda p: torch.optim.SGD(p, lr=0))
    assert torch.equal(toys.fitted(still, toys.split()).picked.net[0].weight, net[0].weight)


@pytest.mark.slow
def test_certified_training_proves_more_than_plain_training():
    data, threat = toys.split(), Threat("linf", 0.3)
    net = toys.network(2, nn.BatchNorm1d(8), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
    unproved = [
        certify_network(prior.picked.net, data.test_set, threat, method="intervals").empirical
        for prior in (toys.fitted(toys.new_prior(net, defense=d), data, 10) for d in (threat, None))
    ]
    assert unproved[0] + 0.1 < unproved[1]


def test_a_checkpoint_restores_the_prior_and_its_frozen_names():
    net, data = toys.network(), toys.split()
    net[0].requires_grad_(False)
    prior = toys.fitted(toys.new_prior(net, defense=toys.THREAT, variance=[1e-3, 1e-4]), data)
    prior.save("p.ckpt")
    posteriors = PosteriorModule(prior), PosteriorModule("p.ckpt", net=toys.network(seed=1))
    first, second = (certify(p, data, n=2, draws=1, progress=False) for p in posteriors)
    assert first == second
    widened = PriorModule.load_from_checkpoint("p.ckpt", net=net, variance=[1e-3, 1e-4, 1.0])
    with pytest.raises(ValueError, match="T was counted for"):
        PosteriorModule(widened, variance=1.0)


def test_pruned_networks_and_kept_activations_can_be_copied():
    net = toys.network(2, Hooked(lambda self, x: vars(self).update(kept=x) or x))
    prune.l1_unstructured(net[0], "weight", 0.5)
    data = toys.split()
    assert priors(toys.fitted(toys.new_prior(net, defense=toys.THREAT), data), data) == 2
