import numpy as np
import pytest
import torch
from sklearn.datasets import make_moons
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
from tests import toys
from tests.estimators.oracles import ENSEMBLES

THREAT = Threat("linf", 0.15)
X, Y = make_moons(200, noise=0.25, random_state=0)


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
