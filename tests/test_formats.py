"""Stored files open whole. `release_0.1.0` holds what that release wrote, and what it answered."""

import gzip
import json
import shutil
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_robust import (
    Certificate,
    EstimatorModule,
    HistogramModule,
    KernelModule,
    KNNModule,
    PosteriorModule,
    PriorModule,
    SmoothedModule,
    certify,
    load_results,
    load_run,
)
from lightning_robust.tracking.signatures import Layout
from tests import toys

FIXTURES = Path(__file__).parent / "fixtures"
RELEASE = FIXTURES / "release_0.1.0"
ANSWERS = json.loads((RELEASE / "answers.json").read_bytes())
X = torch.load(FIXTURES / "vote_data.pt", weights_only=True)[0][:40]
TABLE = pd.DataFrame(
    {
        "amount": X[:, 0].numpy(),
        "age": (40 + 10 * X[:, 1]).numpy().astype("int16"),
        "job": pd.Categorical(np.where(X[:, 2] > 0, "cook", "clerk"), ["cook", "clerk"]),
    }
)


def unpacked(store):
    store = shutil.copytree(store, Path("copy"))
    (store / "mlflow.db").write_bytes(gzip.decompress((store / "mlflow.db.gz").read_bytes()))
    return store


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("knn", KNNModule),
        ("kernel", KernelModule),
        ("histogram", HistogramModule),
        ("estimator", EstimatorModule),
        ("smoothed", SmoothedModule),
    ],
)
def test_a_released_classifier_answers_as_it_did(name, kind):
    given = {"net": toys.network(seed=9)} if name == "smoothed" else {}
    model = kind.load_from_checkpoint(RELEASE / f"{name}.ckpt", **given)
    assert model.predict(TABLE if name == "estimator" else X).tolist() == ANSWERS[name]
    if name == "knn":
        assert (model.pruning.threat, len(model.pruning.keep)) == (toys.THREAT, 60)


@pytest.mark.parametrize(
    ("name", "kind", "answer"),
    [("prior", PriorModule, "prior"), ("posterior", PosteriorModule, "vote_shares")],
)
def test_a_released_stage_answers_as_it_did(name, kind, answer):
    stage = kind.load_from_checkpoint(RELEASE / f"{name}.ckpt", net=toys.network(seed=9))
    assert torch.allclose(stage.eval()(X), torch.tensor(ANSWERS[answer]), atol=1e-6)


@pytest.mark.parametrize("name", ["certificate.json", "holdout_certificate.json"])
def test_a_released_certificate_keeps_every_value(name):
    certificate = Certificate.load(RELEASE / name)
    stored = json.loads((RELEASE / name).read_bytes())
    assert stored.pop("format") == 2
    assert holds(json.loads(certificate.to_json()), stored)
    assert str(certificate)


def holds(whole, part):
    if not isinstance(part, dict):
        return whole == part
    return all(holds(whole[key], value) for key, value in part.items())


@pytest.mark.slow
def test_a_released_store_gives_back_every_run_and_model():
    pytest.importorskip("mlflow", "3.18")  # It wrote the store.
    store = unpacked(RELEASE / "run_store")
    runs = load_results("fixture", store).set_index("run_name")
    assert runs.status.to_dict() == dict.fromkeys(
        ["vote", "knn", "estimator", "network"], "FINISHED"
    )
    assert runs.loc["knn", "test/astuteness_lower"] == ANSWERS["knn_lower"]
    assert runs.loc["knn", "threat2/radius"] == 0.2
    bound = Certificate.load(RELEASE / "certificate.json").bound
    assert runs.loc["vote", "certificate/worst_case/drawn_budget/bound"] == bound

    def reloaded(name, **given):
        return load_run(runs.run_id[name], store, **given)

    assert reloaded("knn").predict(X).tolist() == ANSWERS["knn"]
    assert reloaded("estimator").predict(TABLE).tolist() == ANSWERS["estimator"]
    assert reloaded("vote", net=toys.network(seed=9))(X).argmax(1).tolist() == ANSWERS["vote"]
    own = reloaded("network", net=torch.nn.ModuleDict({"net": toys.network(seed=9)}))
    assert torch.allclose(own.net(X), torch.tensor(ANSWERS["network"]), atol=1e-6)

    models = [mlflow.pyfunc.load_model(str(p)) for p in store.glob("artifacts/models/*/artifacts")]
    served = {model.metadata.run_id: model.predict for model in models}
    assert served[runs.run_id["knn"]](X.numpy()).tolist() == ANSWERS["knn"]
    assert served[runs.run_id["vote"]](X.numpy()).tolist() == ANSWERS["vote"]
    assert served[runs.run_id["estimator"]](TABLE).tolist() == ANSWERS["estimator"]
    assert np.allclose(served[runs.run_id["network"]](X.numpy()), ANSWERS["network"], atol=1e-6)


def test_a_drawn_vote_and_its_certificate():
    x, y = torch.load(FIXTURES / "vote_data.pt", weights_only=True)
    data = toys.PacBayesDataModule(toys.TensorDataset(x, y), bound_size=120)
    prior = PriorModule.load_from_checkpoint(FIXTURES / "prior_v2.ckpt", net=toys.network(seed=9))
    posterior = PosteriorModule.load_from_checkpoint(
        FIXTURES / "posterior_v2.ckpt", net=toys.network(seed=9)
    )
    stored, again = (
        Certificate.load(FIXTURES / "certificate_v2.json"),
        certify(posterior, data, method="intervals"),
    )
    assert torch.equal(prior(x), posterior.prior_network()(x))
    assert (stored.subject, stored.verifier, stored.kl_budget) == ("drawn vote", "intervals", 0.125)
    assert (again.bound, again.kl) == pytest.approx((stored.bound, stored.kl))


def test_a_certificate_of_format_3_names_its_question():
    certificate = Certificate.load(FIXTURES / "certificate_v3.json")
    assert str(certificate.condition) == "the answer is never class 1"
    assert certificate.own_boxes
    older = Certificate.load(FIXTURES / "certificate_v2.json")
    assert (older.condition, older.own_boxes) == (None, False)


def test_an_estimator():
    model = EstimatorModule.load_from_checkpoint(FIXTURES / "estimator_v1.ckpt")
    assert model.predict([[0.4], [0.6]]).tolist() == [0, 1]


def test_an_mlflow_model_of_format_2_restores_every_dtype():
    served = mlflow.pyfunc.load_model(str(FIXTURES / "mlflow_model_v2"))
    wide = TABLE.astype({"amount": "float64", "age": "int64", "job": str})
    assert served.predict(wide).tolist() == ANSWERS["estimator"]
    restored = Layout.load(FIXTURES / "mlflow_model_v2/data/contents").restore(wide)
    pd.testing.assert_frame_equal(restored, TABLE)


def test_a_smoothed_module():
    model = SmoothedModule.load_from_checkpoint(
        FIXTURES / "smoothed_v1.ckpt", net=torch.nn.Linear(1, 2)
    )
    assert (model.sigma, model.alpha) == (0.25, 0.01)
    assert model.predict(torch.tensor([[0.0], [1.0]])).tolist() == [0, 1]


def test_a_run_store_with_two_threats_and_an_mlflow_model():
    pytest.importorskip("mlflow", "3.18")  # It wrote the store.
    store = unpacked(FIXTURES / "run_store_v2")
    [run] = load_results("fixture", store).to_dict("records")
    assert (run["threat"], run["test/astuteness_lower"]) == ("L∞ radius 0.1", 1)
    assert run["threat2"] == "L2 radius 0.2"
    assert run["threat2/certificate/worst_case/bound"] == pytest.approx(1 - 0.05**0.5)
    [served] = store.glob("artifacts/models/*/artifacts")
    for model in (load_run(run["run_id"], store), mlflow.pyfunc.load_model(str(served))):
        assert model.predict(np.array([[0.2], [0.9]], "float32")).tolist() == [0, 1]
