import shutil
from pathlib import Path

import mlflow
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import MLFlowLogger
from sklearn.ensemble import BaggingClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from xgboost import XGBClassifier

from lightning_robust import (
    AttackCallback,
    EstimatorModule,
    KNNModule,
    Threat,
    certify_network,
    load_run,
    mlflow_logger,
)
from lightning_robust.data.seen import TrainingSet
from lightning_robust.tracking.artifacts import log_text
from lightning_robust.tracking.logger import child_logger
from lightning_robust.tracking.privacy import estimator_holds_rows, takes_rows
from lightning_robust.tracking.store import tracking_uri
from tests.tracking.stores import new_store, run_of, trainer

X = torch.rand(20, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0.5).long()


@pytest.fixture
def shared(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri(new_store("shared")))


def with_a_row(folder):
    row = X[7].numpy().tobytes()
    return {p.name for p in Path(folder).rglob("*") if p.is_file() and row in p.read_bytes()}


def pictures(folder):
    return {path.name for path in Path(folder).rglob("*.png")}


@pytest.mark.slow
@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("share_rows", [False, True])
def test_an_estimator_is_shared_without_the_hashes_of_its_rows(share_rows):
    logger = mlflow_logger("e", share_rows=share_rows)
    module = EstimatorModule(LogisticRegression())
    trainer(logger).fit(module, DataLoader(TensorDataset(X, Y), 20))
    hashes = TrainingSet.of(X).rows.encode()
    files = Path("shared").rglob("*.ckpt")
    assert [hashes in path.read_bytes() for path in files] == [share_rows] * 2
    assert torch.equal(load_run(logger.run_id, "shared").predict(X), module.predict(X))
    with pytest.raises(ValueError, match="was trained on 20 of"):
        certify_network(module, (X, Y), Threat("linf", 0.01))


@pytest.mark.slow
@pytest.mark.usefixtures("shared")
def test_a_model_that_holds_rows_stays_at_home_and_still_opens(caplog):
    logger = mlflow_logger("e")
    trainer(logger).fit(KNNModule(), DataLoader(TensorDataset(X, Y), 20))
    assert with_a_row("shared") == pictures("shared") == set()
    assert {"model.ckpt", "module.ckpt"} < with_a_row("mlruns")  # And the Trainer's checkpoint.
    assert pictures("mlruns") == {"decision_regions.png"}
    assert caplog.text.count(str(Path("mlruns/private").resolve())) == 1

    served = mlflow.pyfunc.load_model(f"mlruns/private/{logger.run_id}/model")
    assert served.predict(X.numpy()).tolist() == Y.tolist()
    assert torch.equal(load_run(logger.run_id, "shared").predict(X), Y)
    shutil.rmtree("mlruns")
    with pytest.raises(ValueError, match="on the machine that ran it"):
        load_run(logger.run_id)


class Bright(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([-1.0, 1.0]))

    def forward(self, x):
        return (x.flatten(1).mean(1, keepdim=True) - 0.5) * self.scale

    def test_step(self, batch):
        pass


@pytest.mark.slow
@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("share_rows", [False, True])
def test_attacked_images_are_uploaded_only_on_request(share_rows):
    callback = AttackCallback(Threat("linf", 0.2))
    batch = torch.full((2, 1, 4, 4), 0.6), torch.ones(2).long()
    logger = mlflow_logger("e", share_rows=share_rows)
    trainer(logger, callbacks=[callback]).test(
        Bright(), DataLoader(TensorDataset(*batch), 2), verbose=False
    )
    assert pictures("shared" if share_rows else "mlruns") == {"witnesses.png"}
    assert pictures("mlruns" if share_rows else "shared") == set()
    assert run_of(logger).data.metrics["test/astuteness_upper"] == 0


def test_which_stores_take_rows(monkeypatch):
    def lightnings(ours):
        theirs = MLFlowLogger(tracking_uri=ours.experiment.tracking_uri, run_id=ours.run_id)
        theirs._initialized = True  # Or Lightning changes the global tracking URI.
        return theirs

    default, named = mlflow_logger("e", new_store()), mlflow_logger("e", new_store("mine"))
    default.experiment.create_experiment("away", Path("mount").resolve().as_uri())
    away = mlflow_logger("away")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri(new_store("shared")))
    shared, asked = mlflow_logger("e"), mlflow_logger("e", share_rows=True)

    for logger in (default, named, asked, lightnings(default)):
        assert takes_rows(logger)
        assert takes_rows(child_logger(logger, "child"))
    for logger in (away, shared, lightnings(shared), lightnings(named)):
        assert not takes_rows(logger)
        assert not takes_rows(child_logger(logger, "child"))

    log_text(away, "a row", "rows.csv")
    log_text(away, "a figure", "summary.csv", holds_rows=False)
    assert [path.name for path in Path("mount").rglob("*.csv")] == ["summary.csv"]
    assert Path("mlruns/private", away.run_id, "rows.csv").read_text() == "a row"


class Unknown(LogisticRegression):
    pass


@pytest.mark.parametrize(
    ("estimator", "holds_rows"),
    [
        (make_pipeline(SimpleImputer(), StandardScaler(), XGBClassifier(n_estimators=1)), False),
        (GridSearchCV(RandomForestClassifier(2), {"max_depth": [1]}, cv=2), False),
        (GradientBoostingClassifier(n_estimators=1), False),
        (KNeighborsClassifier(), True),
        (make_pipeline(KNNImputer(), LogisticRegression()), True),
        (BaggingClassifier(SVC(), 2), True),
        (Unknown(), True),
    ],
)
def test_an_estimator_holds_rows_unless_every_part_is_known_not_to(estimator, holds_rows):
    assert estimator_holds_rows(estimator.fit(X.numpy(), Y.numpy())) is holds_rows
