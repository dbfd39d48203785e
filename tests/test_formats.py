"""Files that this release wrote. The first release's are tested beside their readers."""

import gzip
import shutil
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pytest
import torch

from lightning_robust import (
    Certificate,
    EstimatorModule,
    PosteriorModule,
    PriorModule,
    SmoothedModule,
    certify,
    load_results,
    load_run,
)
from tests import toys

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_drawn_vote_and_its_certificate():
    x, y = torch.load(FIXTURES / "vote_data.pt", weights_only=True)
    data = toys.PacBayesDataModule(toys.TensorDataset(x, y), bound_size=120)
    prior = PriorModule.load_from_checkpoint(FIXTURES / "prior_v2.ckpt", net=toys.network(seed=9))
    posterior = PosteriorModule.load_from_checkpoint(
        FIXTURES / "posterior_v2.ckpt", net=toys.network(seed=9)
    )
    stored, again = (
        Certificate.load(FIXTURES / "certificate_v2.json"),
        certify(posterior, data, vote="drawn"),
    )
    assert torch.equal(prior(x), posterior.prior_network()(x))
    assert (stored.subject, stored.verifier, stored.kl_budget) == ("drawn vote", "intervals", 0.125)
    assert (again.bound, again.kl) == pytest.approx((stored.bound, stored.kl))


def test_an_estimator():
    model = EstimatorModule.load_from_checkpoint(FIXTURES / "estimator_v1.ckpt")
    assert model.predict([[0.4], [0.6]]).tolist() == [0, 1]


def test_a_smoothed_module():
    model = SmoothedModule.load_from_checkpoint(
        FIXTURES / "smoothed_v1.ckpt", net=torch.nn.Linear(1, 2)
    )
    assert (model.sigma, model.alpha) == (0.25, 0.01)
    assert model.predict(torch.tensor([[0.0], [1.0]])).tolist() == [0, 1]


def test_a_run_store_with_two_threats_and_an_mlflow_model():
    store = shutil.copytree(FIXTURES / "run_store_v2", Path("copy"))
    (store / "mlflow.db").write_bytes(gzip.decompress((store / "mlflow.db.gz").read_bytes()))
    [run] = load_results("fixture", store).to_dict("records")
    assert (run["threat"], run["test/astuteness_lower"]) == ("L∞ radius 0.1", 1)
    assert run["threat2"] == "L2 radius 0.2"
    assert run["threat2/certificate/worst_case/bound"] == pytest.approx(1 - 0.05**0.5)
    [served] = store.glob("artifacts/models/*/artifacts")
    for model in (load_run(run["run_id"], store), mlflow.pyfunc.load_model(str(served))):
        assert model.predict(np.array([[0.2], [0.9]], "float32")).tolist() == [0, 1]
