import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    AdversarialTraining,
    AttackCallback,
    Threat,
    certify_network,
    load_results,
    mlflow_logger,
    verify,
)
from lightning_robust.tracking.store import tracking_uri
from lightning_robust.tracking.tracked_run import TrackedRun
from lightning_robust.tracking.verdicts import log_verdicts
from tests.tracking.stores import new_store, run_of, trainer

# Under a radius r, a threshold at 0.5 has astuteness 1 - 2r on these points.
X = (torch.arange(100)[:, None] + 0.5) / 100
GRID = TensorDataset(X, (X[:, 0] > 0.5).long())
NARROW, WIDE = Threat("linf", 0.1), Threat("l2", 0.2)
UPPER = "test/astuteness_upper"


class Threshold(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 2)
        weights = {"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([0.5, 0.0])}
        self.net.load_state_dict(weights)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture(params=["ours", "Lightning's"])
def logger(request):
    logger = mlflow_logger("e", new_store())
    if request.param != "ours":
        logger = MLFlowLogger(tracking_uri=tracking_uri(None), run_id=logger.run_id)
        logger._initialized = True  # Or Lightning changes the global tracking URI.
    return logger


def measure(logger, attack, **options):
    tester = trainer(logger, callbacks=[AttackCallback(attack, **options)])
    return tester.test(Threshold(), DataLoader(GRID, 100), verbose=False)[0]


@pytest.mark.slow
def test_figures_and_certificates_stand_under_their_own_threats(logger):
    measure(logger, NARROW)
    certificates = {
        "certificate": certify_network(Threshold().net, GRID, NARROW, logger=logger),
        "threat2/certificate": certify_network(Threshold().net, GRID, WIDE, logger=logger),
        "certificate2": certify_network(Threshold().net, GRID, NARROW, 0.01, logger=logger),
    }
    # The Trainer's keys stay plain.
    assert measure(logger, WIDE, curve=True)[UPPER] == pytest.approx(0.6)

    [run] = load_results("e").to_dict("records")
    assert (run["threat"], run["norm"], run["threat/radius"]) == ("L∞ radius 0.1", "linf", 0.1)
    assert (run["threat2"], run["threat2/norm"], run["threat2/radius"]) == (WIDE.title, "l2", 0.2)
    assert (run[UPPER], run[f"threat2/{UPPER}"]) == pytest.approx((0.8, 0.6))
    folder = Path("mlruns/artifacts", logger.run_id, "artifacts")
    assert len({certificate.bound for certificate in certificates.values()}) == 3
    for name, certificate in certificates.items():
        stored = json.loads((folder / name / "worst_case.json").read_bytes())
        assert run[f"{name}/worst_case/bound"] == stored["bound"] == certificate.bound
    assert (folder / "threat2/test/astuteness_curve.png").exists()


@pytest.mark.slow
def test_named_attacks_keep_their_names_and_threats(logger):
    measure(logger, {"α": NARROW, "β": WIDE})
    measure(pickle.loads(pickle.dumps(logger)), {"α": WIDE, "β": NARROW})
    run = run_of(logger).data
    for threat, prefix, shares in [("threat", "", (0.8, 0.6)), ("threat2", "threat2/", (0.6, 0.8))]:
        for name, share in zip("αβ", shares, strict=True):
            assert run.metrics[f"{prefix}test/{name}/astuteness_upper"] == pytest.approx(share)
            assert run.tags[f"{threat}/{name}"] == (NARROW if share == 0.8 else WIDE).title


@pytest.mark.slow
def test_threats_that_print_alike_are_kept_apart(logger):
    for value, radius in enumerate((0.1, 0.10000001, 0.1)):
        with TrackedRun(logger, threat=Threat("linf", radius)) as run:
            run.log_metrics({"score": value}, step=value)
    metrics = run_of(logger).data.metrics
    assert (metrics["score"], metrics["threat2/score"]) == (2, 1)


@pytest.mark.slow
def test_verdicts_log_the_callbacks_figures_under_their_threats(logger):
    tested = measure(False, WIDE, verify=True)
    for threat in (NARROW, WIDE):
        verdicts = verify(Threshold().net, *GRID.tensors, threat)
        log_verdicts(logger, verdicts)
    metrics = run_of(logger).data.metrics
    assert (metrics["test/astuteness_lower"], metrics[UPPER]) == (0.8, 0.8)
    assert {key: metrics[f"threat2/{key}"] for key in tested} == pytest.approx(tested)

    other = CSVLogger("csv")
    log_verdicts(other, verdicts)
    assert pd.read_csv(Path(other.log_dir, "metrics.csv"))[UPPER].tolist() == [0.6]


def test_a_run_of_the_first_release_keeps_its_threat():
    logger = mlflow_logger("e", new_store(), tags={"threat": "L∞ radius 0.1"})
    TrackedRun(logger, threat=WIDE).log_metrics({"wide": 1})
    TrackedRun(logger, threat=NARROW).log_metrics({"narrow": 1})
    assert {"threat2/wide", "narrow"} <= run_of(logger).data.metrics.keys()


def fit(logger, *callbacks):
    trainer(logger, callbacks=list(callbacks), enable_checkpointing=False).fit(
        Threshold(), DataLoader(GRID, 50)
    )


def test_training_settings_are_parameters_and_claim_no_threat(logger):
    fit(logger)
    assert run_of(logger).data.params == {}
    fit(logger, AdversarialTraining(NARROW, clean_share=0.25))
    fit(logger, AdversarialTraining(WIDE))
    run = run_of(logger).data
    assert run.params["AdversarialTraining/attack/threat"] == NARROW.title
    assert run.params["AdversarialTraining/clean_share"] == "0.25"
    assert run.params["stage2/AdversarialTraining/attack/threat"] == WIDE.title
    assert "threat" not in run.tags


def test_another_logger_gets_the_settings_too():
    logger = CSVLogger("csv")
    fit(logger, AdversarialTraining(NARROW, clean_share=0.25))
    assert "clean_share: 0.25" in Path(logger.log_dir, "hparams.yaml").read_text("utf-8")
