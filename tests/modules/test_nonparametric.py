import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    HistogramModule,
    KernelModule,
    KNNModule,
    Threat,
    load_run,
    mlflow_logger,
    prune,
)
from lightning_robust.modules.nonparametric import NonParametricModule
from tests.modules.ddp_nonparametric import fit_and_test
from tests.neighbors.oracles import sample
from tests.neighbors.test_weights import Ball
from tests.ranks import on_two_ranks

ROOT = Path(__file__).parents[2]
THREAT = Threat("linf", 0.05)
X, Y, QUERIES = (torch.from_numpy(a) for a in sample(0, 50, 2, classes=3, queries=30))
MODELS = {
    "knn": lambda **more: KNNModule(np.sqrt, **more),
    "kernel": lambda **more: KernelModule(lambda n: n**-0.5, "exponential", "l1", **more),
    "histogram": lambda **more: HistogramModule(root=(0, 1), **more),
}
every_model = pytest.mark.parametrize("name", MODELS)


def loader(x=X, y=Y):
    return DataLoader(TensorDataset(x, y), batch_size=16)


def trainer(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**{"max_epochs": 1} | quiet | settings)


@every_model
def test_a_trainer_gives_what_fit_gives(name):
    direct, model, runner = MODELS[name]().fit(X, Y), MODELS[name](), trainer(max_epochs=3)
    images = loader(X.reshape(-1, 1, 2, 1))
    runner.fit(model, images, images)
    assert torch.equal(model(QUERIES), direct(QUERIES))  # so no epoch was collected twice

    accuracy = pytest.approx((direct.predict(X) == Y).double().mean().item())
    assert runner.callback_metrics["val/accuracy"].item() == accuracy
    assert runner.validate(model, images, verbose=False) == [{"val/accuracy": accuracy}]
    runner.test(model, [loader(X[:3], Y[:3]), images], verbose=False)
    assert runner.callback_metrics["test/accuracy/dataloader_idx_1"].item() == accuracy
    assert torch.equal(torch.cat(runner.predict(model, images)), direct.predict(X))
    assert torch.equal(torch.cat(runner.predict(model, DataLoader(X, 7))), direct.predict(X))


@pytest.mark.parametrize(
    "settings", [{"min_epochs": 2, "max_epochs": 2}, {"val_check_interval": 1}]
)
def test_other_schedules_see_each_example_once(settings):
    model = KNNModule(5)
    trainer(**settings).fit(model, loader(), loader())
    assert torch.equal(model(QUERIES), KNNModule(5).fit(X, Y)(QUERIES))


@every_model
def test_checkpoints_hold_plain_values_and_restore_everything(name):
    model, runner = MODELS[name](prune=THREAT), trainer()
    runner.fit(model, loader())
    model.save("saved.ckpt")
    for path in (runner.checkpoint_callback.best_model_path, "saved.ckpt"):
        torch.load(path, weights_only=True)
        loaded = type(model).load_from_checkpoint(path)
        assert torch.equal(loaded(QUERIES), model(QUERIES))
        assert repr(loaded.pruning) == repr(model.pruning)
        assert loaded.hparams == model.hparams


@every_model
def test_the_committed_checkpoints_still_load(name):
    expected = MODELS[name](prune=THREAT).fit(X, Y)
    loaded = type(expected).load_from_checkpoint(ROOT / "tests" / "fixtures" / f"{name}_v1.ckpt")
    assert loaded.pruning.kept == expected.pruning.kept
    assert loaded.hparams == expected.hparams
    keep = loaded.pruning.keep
    torch.testing.assert_close(loaded(QUERIES), MODELS[name]().fit(X[keep], Y[keep])(QUERIES))


def test_a_users_code_is_passed_again_on_load():
    model = KernelModule(0.1, torch.sigmoid).fit(X, Y)
    model.save("kernel.ckpt")
    with pytest.raises(ValueError, match="pass kernel= again"):
        KernelModule.load_from_checkpoint("kernel.ckpt")
    loaded = KernelModule.load_from_checkpoint("kernel.ckpt", kernel=torch.sigmoid)
    assert torch.equal(loaded(QUERIES), model(QUERIES))

    model = NonParametricModule(Ball(np.asarray)).fit(X, Y)
    model.save("ball.ckpt")
    loaded = NonParametricModule.load_from_checkpoint("ball.ckpt", weight_function=Ball(np.asarray))
    assert torch.equal(loaded(QUERIES), model(QUERIES))


def test_a_function_of_n_is_not_silently_lost_before_fitting():
    KNNModule(np.sqrt).save("unfitted.ckpt")
    with pytest.raises(ValueError, match="k must be"):
        KNNModule.load_from_checkpoint("unfitted.ckpt")


def test_pruned_one_neighbour_is_astute_on_all_that_it_keeps():
    model = KNNModule(1, "linf", prune=THREAT).fit(X, Y)
    keep = model.pruning.keep
    assert torch.equal(keep, prune(X, Y, THREAT).keep)
    assert not keep.all()
    assert model.robust_radii(X[keep], Y[keep], max_radius=0.05).proved(0.05).all()


def test_a_fit_owns_its_data_and_survives_casts_and_failed_refits():
    x = X.clone()
    model = KNNModule(3).fit(x, Y)
    expected = model(QUERIES)
    x.zero_()
    with pytest.raises(ValueError, match="above the number"):
        model.fit(X[:2], Y[:2])
    assert torch.equal(model.half()(QUERIES), expected)


@every_model
def test_calls_in_the_wrong_order_or_shape_are_explained(name):
    model = MODELS[name]()
    for call in (model, model.predict, lambda x: model.robust_radii(x, Y)):
        with pytest.raises(RuntimeError, match="not fitted yet"):
            call(X)
    with pytest.raises(ValueError, match="no training points"):
        model.fit(X[:0], Y[:0])
    with pytest.raises(ValueError, match="fitted on points of dimension 2"):
        model.fit(X, Y).predict(X[0])
    with pytest.raises(ValueError, match="NaN"):
        model.predict([[0, np.nan]])
    with pytest.raises(ValueError, match=r"\(inputs, labels\)"):
        trainer().fit(model, DataLoader(X))


@pytest.mark.slow
def test_mlflow_gets_the_resolved_k_the_pruning_counts_and_a_picture():
    logger, model = mlflow_logger("neighbours"), KNNModule(np.sqrt, prune=THREAT)
    trainer(logger=logger).fit(model, loader())
    run = logger.experiment.get_run(logger.run_id).data
    assert run.params["k"] == str(model.hparams.k)
    assert run.metrics["pruning/dropped"] == model.pruning.dropped > 0
    assert run.tags["model_kind"] == "KNNModule"
    files = [file.path for file in logger.experiment.list_artifacts(logger.run_id)]
    assert "decision_regions.png" in files
    assert torch.equal(load_run(logger.run_id).predict(X), model.predict(X))


def test_a_dict_batch_is_read_by_its_names():
    rows = [{"label": y, "id": i, "x": x} for i, (x, y) in enumerate(zip(X, Y, strict=True))]
    model, runner = KNNModule(), trainer()
    runner.fit(model, DataLoader(rows, 7))
    assert torch.equal(torch.cat(runner.predict(model, DataLoader(rows, 7))), Y)
    with pytest.raises(ValueError, match=r"keys \['a', 'b'\]"):
        trainer().fit(KNNModule(), DataLoader([{"a": 0, "b": 1}]))


@pytest.mark.parametrize(
    "model",
    [
        "KNNModule, init_args: {k: 3",
        "KernelModule, init_args: {bandwidth: 0.1, kernel: exponential",
        "HistogramModule, init_args: {k: math.sqrt, root: [0, 1]",
    ],
)
def test_lightning_cli_builds_the_modules_from_yaml(model, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["cli"])
    pruned = "prune: {norm: linf, radius: 0.05}"
    Path("c.yaml").write_text(f"model: {{class_path: lightning_robust.{model}, {pruned}}}}}")
    cli = LightningCLI(args=["--config", "c.yaml"], run=False, seed_everything_default=False)
    runner = trainer()
    runner.fit(cli.model, loader())
    loaded = type(cli.model).load_from_checkpoint(runner.checkpoint_callback.best_model_path)
    assert loaded.pruning.threat == THREAT


@pytest.mark.slow
def test_ddp_fits_on_every_example_once():
    assert on_two_ranks(fit_and_test) == [0, 0]
    for rank in (0, 1):
        seen = torch.load(f"rank{rank}.pt")
        assert seen["split"] == seen["whole"] == list(range(11))
        assert sorted(seen["shuffled"]) == list(range(11))
        assert seen["accuracy"] == pytest.approx(10 / 11)
