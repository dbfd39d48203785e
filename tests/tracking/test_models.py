import json
import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    EstimatorModule,
    HistogramModule,
    KernelModule,
    KNNModule,
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    Threat,
    load_run,
    mlflow_logger,
)
from lightning_robust.tracking.programs import Program, save_vote
from lightning_robust.tracking.store import tracking_uri
from lightning_robust.tracking.tracked_run import TrackedRun
from tests import toys
from tests.tracking.stores import new_store, status, trainer

X = np.random.default_rng(0).random((60, 3))
Y = (X[:, 0] > 0.5).astype(int)


@pytest.fixture(autouse=True)
def store(scratch_directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri(new_store()))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "could not log")
        warnings.filterwarnings("error", ".*input example")
        yield


def served(logger):
    model = mlflow.pyfunc.load_model(f"runs:/{logger.run_id}/model")
    assert model.metadata.signature.inputs
    assert not [*Path("mlruns").rglob("*.pkl")]
    return model


def logged(module, example):
    with TrackedRun(mlflow_logger("e")) as run:
        run.log_model(module, example)
    return run.logger


def test_a_registered_classifier_stays_the_one_that_was_registered():
    logger = mlflow_logger("e")
    for labels in (Y, 1 - Y):
        data = TensorDataset(torch.tensor(X, dtype=torch.float32), torch.tensor(labels))
        settings = {"max_steps": -1, "max_epochs": 1, "enable_checkpointing": False}
        trainer(logger, **settings).fit(KNNModule(), DataLoader(data, 20))
        mlflow.register_model(f"runs:/{logger.run_id}/model", "knn")
    assert np.array_equal(served(logger).predict(X), 1 - Y)
    first, second = (mlflow.pyfunc.load_model(f"models:/knn/{n}") for n in (1, 2))
    for rows in (X, X.astype("float32"), pd.DataFrame(X, columns=list("abc"))):
        assert np.array_equal(first.predict(rows), Y)
    assert np.array_equal(second.predict(X), 1 - Y)
    with pytest.raises(mlflow.MlflowException, match="schema"):
        first.predict(X[:, :2])


@pytest.mark.parametrize(
    "model", [HistogramModule(), KernelModule(0.1), EstimatorModule(RandomForestClassifier(3))]
)
def test_a_served_classifier_predicts_as_the_fitted_one(model):
    logger = logged(model.fit(X, Y), X[:2])
    assert np.array_equal(served(logger).predict(X[::-1] * 0.9), model.predict(X[::-1] * 0.9))


@pytest.mark.parametrize("text", [object, "category", "string"])
def test_a_served_pipeline_takes_the_table_that_it_was_fitted_on(text):
    table = pd.DataFrame({"amount": X[:, 0], "age": np.arange(60), "owns": X[:, 1] > 0.5})
    table["job"] = pd.Series(np.where(X[:, 2] > 0.5, "cook", "clerk"), dtype=text)
    table["small"] = X[:, 1].astype("float32")
    table.loc[[0, 1, 9], "amount"] = np.nan
    if text is object:
        table.loc[[0, 1], "job"] = np.nan
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, RandomForestClassifier(3, random_state=0))
    model = EstimatorModule(pipeline).fit(table, np.where(Y, "good", "bad"))
    model.log_fit(logger := mlflow_logger("e"))
    assert served(logger).predict(table).tolist() == model.predict(table).tolist()


def test_a_served_model_gets_its_categories_back_from_plain_text():
    from xgboost import XGBClassifier

    jobs = pd.Categorical(np.where(Y, "cook", "clerk"), ["pilot", "cook", "clerk"])
    table = pd.DataFrame({"job": jobs, "age": pd.array([None, *range(59)], "Int64")})
    model = EstimatorModule(XGBClassifier(n_estimators=2, enable_categorical=True))
    model.fit(table, Y).log_fit(logger := mlflow_logger("e"))
    for rows in (table, table.astype({"job": str}), table[Y == 1].astype({"job": str})):
        assert np.array_equal(served(logger).predict(rows), Y[rows.index])


@pytest.mark.slow
@pytest.mark.parametrize("container", ["float32", "int16", "array", "sparse", "polars"])
def test_a_served_pipeline_gives_its_own_labels_also_through_json(container):
    from mlflow.pyfunc import scoring_server
    from scipy import sparse
    from xgboost import XGBClassifier

    random = np.random.default_rng(0)
    numbers = random.integers(0, 8, (300, 4)).astype("float32")
    y = (numbers.sum(1) + random.normal(0, 2, 300) > 14).astype(int)
    frame = pd.DataFrame(numbers, columns=list("abcd"))
    if container == "polars":
        rows = pytest.importorskip("polars").from_pandas(frame)
    else:
        frame = frame.astype({"a": container}) if container == "int16" else frame
        rows = {"array": numbers, "sparse": sparse.csr_matrix(numbers)}.get(container, frame)
    scaler = StandardScaler(with_mean=container != "sparse")
    pipeline = make_pipeline(scaler, XGBClassifier(n_estimators=10, n_jobs=1)).fit(rows, y)
    expected = pipeline.predict(rows)
    named = container not in ("array", "sparse")
    widened = frame.astype("float64") if named else numbers.astype("float64")
    # The form matters. scikit-learn scales a polars frame in float64, and a pandas one in float32.
    assert (pipeline.predict(frame if container == "polars" else widened) != expected).any()

    logger = logged(EstimatorModule(pipeline), rows[:2])
    assert ("polars" in optional_requirements(logger)) == (container == "polars")
    model = served(logger)
    assert np.array_equal(model.predict(frame[list("dcba")] if named else rows), expected)
    request = {"inputs": frame.to_dict("list") if named else numbers.tolist()}
    schema = model.metadata.get_input_schema()
    answer = scoring_server.invocations(json.dumps(request), "application/json", model, schema)
    assert json.loads(answer.response)["predictions"] == expected.tolist()


def optional_requirements(logger):
    path = mlflow.pyfunc.get_model_dependencies(f"runs:/{logger.run_id}/model")
    pins = dict(line.split("==") for line in Path(path).read_text().split())
    assert all(version(name).startswith(pin) for name, pin in pins.items())
    common = {"mlflow", "numpy", "pytorch-lightning", "scikit-learn", "torch"}
    return {name.removesuffix("-cpu") for name in pins.keys() - common}


@pytest.mark.slow
def test_a_served_model_requires_just_the_libraries_inside_its_estimator():
    from catboost import CatBoostClassifier
    from imblearn.pipeline import Pipeline
    from imblearn.under_sampling import RandomUnderSampler
    from lightgbm import LGBMClassifier
    from xgboost import XGBClassifier

    calibrated = CalibratedClassifierCV(XGBClassifier(n_estimators=2, n_jobs=1), cv=2)
    balanced = Pipeline([("sample", RandomUnderSampler(random_state=0)), ("boost", calibrated)])
    vote = VotingClassifier([("boost", LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1))])
    cats = CatBoostClassifier(2, verbose=False, allow_writing_files=False, thread_count=1)
    for estimator, needed in [
        (balanced, {"imbalanced-learn", "xgboost"}),
        (vote, {"lightgbm"}),
        (make_pipeline(StandardScaler(), cats), {"catboost"}),
        (RandomForestClassifier(3), set()),
    ]:
        logger = logged(EstimatorModule(estimator.fit(X, Y)), X[:2])
        assert optional_requirements(logger) == needed
        assert np.array_equal(served(logger).predict(X), estimator.predict(X))


def test_served_whole_numbers_may_be_missing_or_beyond_their_dtype():
    table = pd.DataFrame({"age": np.arange(60, dtype="int8")})
    forest = RandomForestClassifier(3, random_state=0).fit(table, table.age > 40)
    model = served(logged(EstimatorModule(forest), table[:2]))
    for ages in ([3, 256], [np.nan, 50], [40.9, 3]):
        rows = pd.DataFrame({"age": ages})
        assert model.predict(rows).tolist() == forest.predict(rows).tolist()


def test_a_module_that_needs_the_users_code_is_kept_as_a_checkpoint_only():
    model = KernelModule(0.1, kernel=torch.sigmoid).fit(X, Y)
    with pytest.warns(RuntimeWarning, match="load_run still opens it"):
        logger = logged(model, X[:2])
    assert not [*Path("mlruns").rglob("MLmodel")]
    assert torch.equal(load_run(logger.run_id, kernel=torch.sigmoid)(X), model(X))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 2, 3).requires_grad_(False)
        self.norm, self.twice, self.head = nn.BatchNorm2d(2), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.convolution(x)).view(len(x), -1)
        return self.head(self.twice(self.twice(x).relu()))


@pytest.mark.parametrize("voters", ["hard", "soft"])
def test_a_served_vote_is_the_vote_and_not_its_mean(voters):
    torch.manual_seed(0)
    x, prior = torch.randn(200, 1, 4, 4), PriorModule(Awkward(), variance=0.1)
    settings = {"threat": Threat("linf", 0.1), "data_free": True, "vote_size": 5, "seed": 3}
    vote = PosteriorModule(prior, voters=voters, **settings)
    state = torch.get_rng_state()
    logger = logged(vote, x[:2])
    assert torch.equal(torch.get_rng_state(), state)
    model, expected = served(logger), vote(x).argmax(1).numpy()
    assert np.array_equal(model.predict(x.numpy()), expected)
    assert np.array_equal(model.predict(x[:1].numpy()), expected[:1])
    assert not np.array_equal(vote.prior_network()(x).argmax(1), expected)


def test_a_redrawn_vote_is_served_as_it_is_now():
    path = Path(__file__).parents[1] / "fixtures" / "posterior_v1.ckpt"
    vote = PosteriorModule.load_from_checkpoint(path, net=toys.network())
    x = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0))
    before = vote(x)
    vote.redraw()
    save_vote(vote, x, Path())
    assert torch.equal(Program(Path())(x), vote(x))
    assert not torch.equal(vote(x), before)


class Own(pl.LightningModule):
    def __init__(self, width=4, folder=Path()):
        super().__init__()
        self.save_hyperparameters()
        layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 2)
        self.net = nn.Sequential(*layers)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Branches(Own):
    def forward(self, x):
        return self.net(x) if x.sum() > 0 else -self.net(x)


class MixesRows(Own):
    def forward(self, x):
        return self.net(x) * len(x)


def fitted(module, **settings):
    x, logger = torch.tensor(X, dtype=torch.float32), mlflow_logger("e", log_model=True)
    loader = DataLoader(TensorDataset(x, torch.tensor(Y)), 20)
    trainer(logger, enable_checkpointing=False, **settings).fit(module, loader)
    return x, logger


def test_the_users_own_module_is_logged_as_it_ends_the_fit():
    module = Own(5)
    x, logger = fitted(module)
    assert (module.training, status(logger)) == (True, "FINISHED")
    expected = module.eval()(x).detach()
    assert served(logger).predict(X) == pytest.approx(expected.numpy(), abs=1e-6)
    assert torch.equal(load_run(logger.run_id, net=Own(5))(x), expected)
    [weights] = Path("mlruns").rglob("weights.ckpt")
    assert torch.equal(Own.load_from_checkpoint(weights, weights_only=True).eval()(x), expected)
    with pytest.raises(ValueError, match="net="):
        load_run(logger.run_id)


class Worsens(Own):
    def validation_step(self, batch, batch_idx):
        self.log("score", -float(self.current_epoch))

    def test_step(self, batch, batch_idx):
        self.log("mean", self(batch[0]).mean())


@pytest.mark.slow
def test_the_logged_module_is_the_one_that_was_tested():
    x, logger = torch.tensor(X, dtype=torch.float32), mlflow_logger("e", log_model=True)
    loader, module = DataLoader(TensorDataset(x, torch.tensor(Y)), 60), Worsens()
    best = pl.callbacks.ModelCheckpoint(monitor="score", mode="max", save_last=True)
    module.hparams.pop("folder")
    fitter = trainer(logger, callbacks=[best], limit_val_batches=1)
    fitter.fit(module, loader, loader)
    last = {name: value.clone() for name, value in module.state_dict().items()}
    last_mean = module.eval()(x).mean().item()
    [figures] = fitter.test(module, loader, ckpt_path="best", verbose=False)
    assert figures["mean"] != pytest.approx(last_mean)

    fitter.test(module, loader, verbose=False)
    module.load_state_dict(last)
    fitter.validate(module, loader, verbose=False)
    assert len([*Path("mlruns").rglob("MLmodel")]) == 2
    assert load_run(logger.run_id, net=Own())(x).mean().item() == pytest.approx(figures["mean"])
    assert served(logger).predict(X).mean() == pytest.approx(figures["mean"], abs=1e-6)


@pytest.mark.slow
def test_a_module_that_was_fitted_on_the_priors_data_is_logged():
    x, logger = torch.tensor(X, dtype=torch.float32), mlflow_logger("e", log_model=True)
    module, data = Own(), PacBayesDataModule(TensorDataset(x, torch.tensor(Y)))
    trainer(logger, enable_checkpointing=False).fit(module, data)
    assert served(logger).predict(X) == pytest.approx(module.eval()(x).detach().numpy(), abs=1e-6)


def test_a_module_that_is_only_tested_is_logged():
    x, logger = torch.tensor(X, dtype=torch.float32), mlflow_logger("e", log_model=True)
    module = Worsens()
    trainer(logger).test(module, DataLoader(TensorDataset(x), 60), verbose=False)
    assert served(logger).predict(X) == pytest.approx(module.eval()(x).detach().numpy(), abs=1e-6)


@pytest.mark.parametrize("kind", [Branches, MixesRows])
def test_a_module_that_cannot_be_exported_faithfully_keeps_its_weights(kind):
    module = kind()
    with pytest.warns(RuntimeWarning, match="its weights are logged"):
        x, logger = fitted(module)
    assert torch.equal(load_run(logger.run_id, net=kind())(x), module.eval()(x))
    assert not [*Path("mlruns").rglob("MLmodel")]


def test_a_trainer_that_hides_the_module_is_warned_of():
    with pytest.warns(RuntimeWarning, match="enable_autolog_hparams=False"):
        fitted(Own(), enable_autolog_hparams=False)
