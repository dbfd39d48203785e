"""Each callback and module in an ordinary project, in both namespaces and from both CLIs."""

import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from sklearn.tree import DecisionTreeClassifier
from torch.utils.data import DataLoader, Dataset, Subset

import lightning_robust as robust
from lightning_robust.core.fingerprint import fingerprint
from tests import project
from tests.callbacks.users import trainer
from tests.conftest import ROOT
from tests.tracking.stores import new_store

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args", "ignore:Checkpoint directory")

BOX = {"norm": "linf", "radius": 0.05, "bounds": [0, 1]}
THREAT = robust.Threat(**BOX)
UNITS = {"normalized": [project.MEAN, project.STD]}
NETWORK = {"class_path": "tests.project.Network"}
DEFENSES = {
    "AdversarialTraining": {
        "attack": {"class_path": "lightning_robust.PGD", "init_args": {"threat": BOX, "steps": 1}}
    },
    "CertifiedTraining": {"threat": BOX, "method": "mtl-ibp"},
    "NoiseTraining": {"sigma": 0.1},
}


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def space(request):
    prefix = "Unified" if request.param == "lightning.pytorch" else ""
    return SimpleNamespace(
        name=request.param,
        package=importlib.import_module(request.param),
        model=getattr(project, f"{prefix}Classifier"),
        data=getattr(project, f"{prefix}Data"),
    )


def ours(name, **arguments):
    return {"class_path": f"lightning_robust.{name}", "init_args": arguments}


def by_path(kind):
    return {"class_path": f"{kind.__module__}.{kind.__name__}"}


def command_line(space, stage, model, data, *flags, **settings):
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    config = {"model": model, "data": by_path(data), "trainer": quiet | settings}
    Path("given.yaml").write_text(yaml.safe_dump(config))
    cli = importlib.import_module(f"{space.name}.cli").LightningCLI
    return cli(args=[stage, "--config", "given.yaml", *flags], seed_everything_default=False)


def tags_of(logger):
    return logger.experiment.get_run(logger.run_id).data.tags


@pytest.mark.slow
@pytest.mark.parametrize("name", DEFENSES)
def test_a_defense_resumes_exactly_and_its_best_checkpoint_is_proved(space, name):
    def start():
        defense = {
            "AdversarialTraining": lambda: robust.AdversarialTraining(THREAT, **UNITS),
            "CertifiedTraining": lambda: robust.CertifiedTraining(THREAT, "mtl-ibp", **UNITS),
            "NoiseTraining": lambda: robust.NoiseTraining(0.1, **UNITS),
        }[name]()
        attack = robust.AttackCallback(robust.PGD(THREAT, 2), verify="intervals", **UNITS)
        best = space.package.callbacks.ModelCheckpoint(
            ".", "{epoch}", "val/astuteness_lower", mode="max", save_top_k=-1
        )
        options = {"precision": "bf16-mixed", "max_epochs": 3, "enable_checkpointing": True}
        return trainer(defense, attack, best, namespace=space.package, **options)

    whole = space.model()
    resumed = space.model()
    start().fit(whole, space.data())
    run = start()
    run.fit(resumed, space.data(), ckpt_path="epoch=0.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    [figures] = run.test(resumed, space.data(), ckpt_path="best", verbose=False)
    assert figures["test/astuteness_lower"] == 1


@pytest.mark.slow
def test_the_callbacks_and_the_logger_come_from_a_config(space):
    best = {"monitor": "val/astuteness_upper", "mode": "max"}
    watchers = [
        ours("AttackCallback", attack=DEFENSES["AdversarialTraining"]["attack"], **UNITS),
        {"class_path": f"{space.name}.callbacks.ModelCheckpoint", "init_args": best},
    ]
    for name, arguments in DEFENSES.items():
        cli = command_line(
            space,
            "fit",
            by_path(space.model),
            space.data,
            max_epochs=1,
            precision="bf16-mixed",
            callbacks=[ours(name, **arguments, **UNITS), *watchers],
            logger=ours("mlflow_logger", experiment="project", directory=new_store(name)),
        )
        logger = cli.trainer.logger
        folder = Path(name, "runs", logger.run_id).resolve()
        assert isinstance(logger, space.package.loggers.MLFlowLogger)
        assert cli.trainer.callback_metrics["val/astuteness_upper"] == 1
        assert (
            Path(cli.trainer.checkpoint_callback.best_model_path).parent == folder / "checkpoints"
        )
        assert (folder / "config.yaml").exists()
        assert tags_of(logger)["data_fingerprint"] == fingerprint(*project.images(8, 1).tensors)


@pytest.mark.slow
def test_both_stages_of_a_vote_come_from_a_config_and_resume(space):
    def stage(model, folder, *flags, **settings):
        keep_all = {"dirpath": folder, "filename": "{epoch}", "save_top_k": -1}
        saver = {"class_path": f"{space.name}.callbacks.ModelCheckpoint", "init_args": keep_all}
        settings |= {"max_epochs": 2, "precision": "bf16-mixed", "default_root_dir": folder}
        settings["callbacks"] = [saver, *settings.get("callbacks", [])]
        settings.setdefault("logger", False)
        return command_line(space, "fit", model, project.SplitData, *flags, **settings)

    prior = ours(
        "PriorModule", net=NETWORK, defense=ours("Threat", **BOX), learning_rate=0.05, **UNITS
    )
    logger = ours("mlflow_logger", experiment="project", directory=new_store())
    first = stage(prior, "prior", logger=logger)
    data = first.datamodule
    assert tags_of(first.trainer.logger)["data_fingerprint"] == fingerprint(
        data.split.x, data.split.y
    )

    model = ours("PosteriorModule", prior="prior/epoch=1.ckpt", net=NETWORK, vote_size=3)
    whole = stage(model, "whole", callbacks=[ours("BoundLogger")]).model
    resumed = robust.PosteriorModule("prior/epoch=1.ckpt", net=project.Network(), vote_size=3)
    run = trainer(
        robust.BoundLogger(), namespace=space.package, max_epochs=2, precision="bf16-mixed"
    )
    run.fit(resumed, data, ckpt_path="whole/epoch=0.ckpt")
    torch.testing.assert_close(resumed.gaussian.means(), whole.gaussian.means(), atol=0, rtol=0)
    assert robust.certify(resumed, data, progress=False).empirical == 0


LEARNERS = {
    "KNNModule": ({"k": 1}, {}),
    "KernelModule": ({"bandwidth": 4.0}, {}),
    "HistogramModule": ({}, {}),
    "EstimatorModule": ({}, {"estimator": DecisionTreeClassifier(random_state=0)}),
}


def learner(name):
    arguments, objects = LEARNERS[name]
    return getattr(robust, name)(**arguments, **objects)


def plain_accuracy(name, seed):
    """Without a Trainer."""
    x, y = project.images(8, seed).tensors
    return (learner(name).fit(*project.images(64, 0).tensors).predict(x) == y).float().mean()


@pytest.mark.parametrize("name", LEARNERS)
def test_a_module_that_remembers_its_rows_leaves_the_datas_hooks_alone(space, name):
    module = learner(name)
    data = space.data()
    best = space.package.callbacks.ModelCheckpoint(".", monitor="val/accuracy", mode="max")
    options = {"precision": "bf16-mixed", "enable_checkpointing": True, "num_sanity_val_steps": 0}
    run = trainer(best, namespace=space.package, **options)
    run.fit(module, data)
    assert data.transfers == 5
    x, y = project.images(8, 2).tensors
    loaded = type(module).load_from_checkpoint(best.best_model_path)
    [figures] = run.test(module, data, ckpt_path="best", verbose=False)
    assert figures["test/accuracy"] == (loaded.predict(x) == y).float().mean()
    assert figures["test/accuracy"] == plain_accuracy(name, 2)


@pytest.mark.slow
def test_the_other_modules_come_from_a_config(space):
    tree = {"class_path": "sklearn.tree.DecisionTreeClassifier"}
    for name, (arguments, objects) in LEARNERS.items():
        model = ours(name, **arguments, **dict.fromkeys(objects, tree))
        options = {"logger": False, "max_epochs": 1, "default_root_dir": name}
        cli = command_line(space, "fit", model, space.data, **options)
        assert cli.trainer.callback_metrics["val/accuracy"] == plain_accuracy(name, 1)
    smoothed = ours("SmoothedModule", net=NETWORK, sigma=0.1, samples=50, **UNITS)
    attack = ours("AttackCallback", attack={"norm": "l2", "radius": 0.01})
    cli = command_line(space, "test", smoothed, space.data, logger=False, callbacks=[attack])
    verdicts = robust.verify(cli.model, *project.images(8, 2).tensors, robust.Threat("l2", 0.01))
    assert cli.trainer.callback_metrics["test/astuteness_lower"] == verdicts.lower


def test_our_data_module_leaves_a_users_module_its_own_hooks(space):
    class Transferring(space.model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            seen.append(len(batch[1]))
            return batch

    seen = []
    trainer(namespace=space.package).fit(Transferring(), project.SplitData())
    assert seen == [16] * 4


def test_fit_and_certify_takes_normalised_images_and_either_namespaces_callbacks(space):
    timer = space.package.callbacks.Timer()
    run = robust.fit_and_certify(
        project.Network(),
        project.images(128, 0),
        None,
        THREAT,
        prior_epochs=3,
        posterior_epochs=1,
        logger=False,
        data_kwargs={"batch_size": 16},
        prior_kwargs={"learning_rate": 0.05},
        posterior_kwargs={"vote_size": 3},
        trainer_kwargs={"callbacks": timer, "enable_progress_bar": False},
        **UNITS,
    )
    assert run.certificate.empirical == 0
    assert timer.time_elapsed() > 0


class Jittered(Dataset):
    def __init__(self, seed):
        self.images = project.images(16, seed)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        x, y = self.images[row]
        return x + torch.rand(()), y


@pytest.mark.slow
def test_runs_share_a_fingerprint_if_their_figures_are_about_the_same_data():
    def tag(*stages, **given):
        logger = robust.mlflow_logger("project", directory, tags=given)
        for stage, data in stages:
            getattr(trainer(logger=logger), stage)(project.Classifier(), data)
        return tags_of(logger)["data_fingerprint"]

    directory = new_store()
    first = tag(("fit", DataLoader(Jittered(0), 8)))
    assert first == tag(("fit", DataLoader(Jittered(0), 4, shuffle=True)))
    assert first != tag(("fit", DataLoader(Jittered(1), 8)))
    images = project.images(16, 2)
    test = "test", DataLoader(Subset(images, range(8)), 4)
    fit = "fit", DataLoader(images, 8)
    assert tag(fit, test, fit) == fingerprint(*images[:8])
    assert tag(test, data_fingerprint="mine") == "mine"


@pytest.mark.slow
def test_lightning_is_not_required():
    code = """
import sys
sys.modules["lightning"] = None
import pytorch_lightning as pl
from lightning_robust.trainer import namespaces
assert namespaces.LightningModule is pl.LightningModule and namespaces.namespace_of(1) is pl
namespaces.register_logger(int)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
