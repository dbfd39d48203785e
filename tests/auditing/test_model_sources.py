"""Models from MLflow and from other libraries' files, and what it takes to trust them."""

import hashlib
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
import yaml
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import EstimatorModule, TrackedRun, audit, mlflow_logger
from tests.auditing.loans import BUDGETS, astute, fitted, loans
from tests.tracking.stores import new_store

FRAME = loans()
X = FRAME.drop(columns="outcome")
Y = FRAME.outcome
TREE = fitted(DecisionTreeClassifier(max_depth=4, random_state=0))
EXACT = [astute(TREE.predict, X, Y).mean()] * 2


def audited(model, data=FRAME, threat=BUDGETS, **options):
    return audit(data, "outcome", model=model, threat=threat, logger=False, **options)


def bracket(report):
    return report.summary.loc["model", ["astuteness_lower", "astuteness_upper"]].tolist()


def logged(flavours, **files):
    Path("model").mkdir()
    Path("model/MLmodel").write_text(yaml.safe_dump({"flavors": flavours}))
    for name, content in files.items():
        Path("model", name).write_bytes(content)
    return "model"


@pytest.mark.slow
def test_a_run_a_registered_version_and_an_alias_give_the_same_model(monkeypatch):
    import mlflow.sklearn

    logger = mlflow_logger("e", new_store())
    client = logger.experiment
    trusted = skops.io.get_untrusted_types(data=skops.io.dumps(TREE))
    mlflow.sklearn.save_model(
        TREE,
        "saved",
        pip_requirements=[],
        serialization_format="skops",
        skops_trusted_types=trusted,
    )
    client.log_artifacts(logger.run_id, "saved", "model")
    client.create_registered_model("loans")
    client.create_model_version("loans", f"{client.get_run(logger.run_id).info.artifact_uri}/model")
    client.set_registered_model_alias("loans", "champion", "1")
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    [saved] = Path("saved").glob("model.*")
    digest = hashlib.sha256(saved.read_bytes()).hexdigest()
    for uri in (f"runs:/{logger.run_id}/model", "models:/loans/1", "models:/loans@champion"):
        report = audited(uri)
        assert bracket(report) == EXACT
        assert report.results["hashes"]["model"]["value"] == digest
        assert report.results["files"]["model"] == uri
    with pytest.raises(ValueError, match="cannot fetch the MLflow model models:/loans/2"):
        audited("models:/loans/2")


@pytest.mark.slow
def test_our_own_logged_model_needs_no_trust():
    logger = mlflow_logger("e", new_store(), log_model=True)
    module = EstimatorModule(TREE).fit(X, Y)
    with TrackedRun(logger):
        module.log_fit(logger)
    report = audited(f"runs:/{logger.run_id}/model")
    assert bracket(report) == [astute(module.estimator.predict, X, Y).mean()] * 2


def test_a_uri_makes_no_store():
    with pytest.raises(FileNotFoundError, match="no MLflow store"):
        audited("models:/loans/1")
    assert not list(Path().iterdir())


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("flavours", "cause"),
    [
        ({"sklearn": {"pickled_model": "weights", "serialization_format": "skops"}}, "a pickle"),
        ({"xgboost": {"data": "weights"}}, "a pickle"),
        ({"python_function": {"loader_module": "m", "python_model": "weights"}}, "runs code"),
        ({"pytorch": {"model_data": "weights"}}, "runs code"),
        ({"xgboost": {"data": "../model/../other"}}, "not in the model's folder"),
        ({"xgboost": {"data": "os:getcwd"}}, "not in the model's folder"),
        (["sklearn"], "damaged"),
    ],
)
def test_an_mlflow_model_runs_no_code_unasked(flavours, cause):
    skops.io.dump(TREE, "other")
    with pytest.raises(ValueError, match=f"MLflow model model: .*{cause}"):
        audited(logged(flavours, weights=pickle.dumps(Trap())))
    assert not Path("sprung").exists()


def test_a_pickled_mlflow_model_loads_with_the_flag():
    folder = logged({"sklearn": {"pickled_model": "weights"}}, weights=pickle.dumps(TREE))
    assert bracket(audited(Path(folder).resolve().as_uri(), allow_code_execution=True)) == EXACT


def test_a_bare_booster_takes_a_threshold():
    xgboost = pytest.importorskip("xgboost")
    numbers = ["months", "debts"]
    rows = xgboost.DMatrix(X[numbers], Y == "good")
    booster = xgboost.train({"objective": "binary:logistic", "max_depth": 3}, rows, 5)
    booster.save_model("m.json")
    threat = {name: BUDGETS[name] for name in numbers}
    report = audited("m.json", threat=threat, threshold=0.2, classes=["bad", "good"])
    right = astute(lambda x: booster.inplace_predict(x[numbers]) >= 0.2, X, Y == "good")
    assert bracket(report) == [right.mean()] * 2
    assert report.results["models"]["model"]["threshold"] == {"probability": 0.2, "class": "good"}


@pytest.mark.slow
def test_a_catboost_file_gets_its_categories_even_where_they_are_digits():
    catboost = pytest.importorskip("catboost")
    y = Y.where(X.branch != 20, "bad")
    model = catboost.CatBoostClassifier(
        10, depth=3, cat_features=["insured", "branch"], thread_count=1, allow_writing_files=False
    )
    model.fit(X, y, verbose=False).save_model("m.cbm")
    X.assign(outcome=y).iloc[:, ::-1].to_csv("t.csv", index=False)
    right = astute(model.predict, X, y)
    right &= astute(lambda x: model.predict(x.assign(branch=x.branch.replace(10, 20))), X, y)
    right &= astute(lambda x: model.predict(x.assign(branch=x.branch.replace(20, 10))), X, y)
    threat = BUDGETS | {"branch": {"one_of": [10, 20]}}
    assert bracket(audited("m.cbm", "t.csv", threat)) == [right.mean()] * 2
    default = audited("m.cbm", threat=None).results
    assert default["threat"]["fixed"][-2:] == ["insured", "branch"]
    assert default["models"]["model"]["obstacle"] is None


@pytest.mark.slow
def test_an_onnx_file_is_proved_and_its_external_weights_are_hashed():
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    x = (np.arange(100) + 0.5) / 100
    pd.DataFrame({"id": range(100), "x": x, "outcome": (x > 0.5) * 1}).to_csv("t.csv", index=False)

    def report(bias):
        weights = {"w": np.float32([[0, 1]]), "b": np.float32([0, bias])}
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node("Gemm", ["x", "w", "b"], ["y"])],
            "net",
            [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, 1])],
            [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, 2])],
            [onnx.numpy_helper.from_array(values, name) for name, values in weights.items()],
        )
        opsets = [onnx.helper.make_opsetid("", 17)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
        Path("weights").unlink(missing_ok=True)
        onnx.save(model, "n.onnx", save_as_external_data=True, location="weights", size_threshold=0)
        return audited("n.onnx", "t.csv", {"x": 0.1})

    first = report(-0.5)
    second = report(-0.9)
    assert (bracket(first), bracket(second)) == ([0.8, 0.8], [0.5, 0.5])
    assert first.results["hashes"]["model"] == second.results["hashes"]["model"]
    assert first.results["hashes"]["model weights"] != second.results["hashes"]["model weights"]
    assert "onnxruntime" in first.results["versions"]
