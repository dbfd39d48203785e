from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_moons
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    AttackCallback,
    EstimatorModule,
    Threat,
    load_run,
    mlflow_logger,
    prune,
    verify,
)
from lightning_robust.threat.columns import take_rows
from tests import toys
from tests.estimators.oracles import ENSEMBLES

THREAT = Threat("linf", 0.15)
X, Y = make_moons(200, noise=0.25, random_state=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forest", "xgboost", "lightgbm"])
def test_a_trainer_prunes_measures_and_stores_it(kind):
    model, logger = EstimatorModule(ENSEMBLES[kind](), prune=THREAT), mlflow_logger("trees")
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 64)
    trainer = toys.trainer(logger=logger, callbacks=[AttackCallback(THREAT, verify=True)])
    trainer.fit(model, loader)
    [logged] = trainer.test(model, loader, verbose=False)

    keep = prune(X, Y, THREAT).keep.numpy()
    direct = ENSEMBLES[kind]().fit(X[keep], Y[keep])
    assert not keep.all()
    assert logged["test/astuteness_lower"] == pytest.approx(verify(direct, X, Y, THREAT).lower)
    assert logged["test/astuteness_lower"] == logged["test/astuteness_upper"]
    np.testing.assert_array_equal(load_run(logger.run_id).predict(X), direct.predict(X))


def test_a_checkpoint_loads_without_pickle():
    trainer, model = toys.trainer(), EstimatorModule(ENSEMBLES["boosting"]())
    trainer.fit(model, DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 64))
    trainer.save_checkpoint("model.ckpt")
    assert "state_dict" in torch.load("model.ckpt", weights_only=True)
    assert torch.equal(EstimatorModule.load_from_checkpoint("model.ckpt")(X), model(X))


def test_refusals():
    with pytest.raises(RuntimeError, match="not fitted"):
        EstimatorModule(ENSEMBLES["tree"]()).predict(X)
    with pytest.raises(TypeError, match="must be a classifier"):
        EstimatorModule("forest")


@pytest.mark.parametrize("container", [sparse.csr_matrix, pl.DataFrame])
def test_it_hands_the_estimator_the_users_own_container(container):
    x = container(np.where(X > 0, X, 0).astype(np.float32))
    model = EstimatorModule(ENSEMBLES["xgboost"](), prune=THREAT).fit(x, Y)
    keep = model.pruning.keep.numpy()
    direct = ENSEMBLES["xgboost"]().fit(take_rows(x, keep), Y[keep])
    np.testing.assert_array_equal(model(x), direct.predict_proba(x))
    assert verify(model, x, Y, THREAT).proved.equal(verify(direct, x, Y, THREAT).proved)


def test_pandas_objects_among_the_settings_are_stored():
    x = pd.DataFrame(
        {"pay": X[:, 0], "home": pd.array(["own", "rent", None, "own"] * 50, "string")}
    )
    texts = make_pipeline(SimpleImputer(missing_values=pd.NA, strategy="constant"), OneHotEncoder())
    step = make_column_transformer(
        (StandardScaler(), x.select_dtypes("number").columns), (texts, x.columns[1:])
    )
    model = EstimatorModule(make_pipeline(step, ENSEMBLES["tree"]())).fit(x, Y)
    model.save("model.ckpt")
    loaded = EstimatorModule.load_from_checkpoint("model.ckpt")
    assert torch.equal(loaded(x), model(x))
    assert torch.equal(loaded.fit(x, Y)(x), model(x))
    assert isinstance(model.estimator[0].transformers[0][2], pd.Index)


def test_what_could_not_be_loaded_is_not_saved():
    model = make_pipeline(FunctionTransformer(lambda x: x), ENSEMBLES["tree"]())
    with pytest.raises(ValueError, match="not as lambdas"):
        EstimatorModule(model).fit(X, Y).save("model.ckpt")
    assert not Path("model.ckpt").exists()


class OwnTree(DecisionTreeClassifier):
    pass


def test_only_the_caller_grants_trust():
    name = f"{__name__}.OwnTree"
    model = EstimatorModule(OwnTree()).fit(X, Y)
    model.hparams["trusted"] = [name]
    model.save("model.ckpt")
    with pytest.raises(ValueError, match="If you trust the file"):
        EstimatorModule.load_from_checkpoint("model.ckpt")
    assert torch.equal(
        EstimatorModule.load_from_checkpoint("model.ckpt", trusted=[name])(X), model(X)
    )
