import gzip
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import KernelModule, KNNModule, Threat, fit_and_certify, mlflow_logger
from lightning_robust.tracking import runs
from lightning_robust.tracking.artifacts import log_model
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.logger import child_logger, tracked
from lightning_robust.workflows.runs import load_results, load_run
from tests.tracking.stores import Logs, new_store, trainer

X = np.random.default_rng(0).random((60, 2))
Y = (X[:, 0] > 0.5).astype(int)


def logged(model, parent=None):
    logger = child_logger(parent, "child") or mlflow_logger("e")
    with tracked(logger):
        log_model(logger, model.fit(X, Y))
    return logger.run_id


@pytest.mark.slow
def test_a_fitted_classifier_reloads_and_predicts():
    new_store()
    model = KNNModule(3, prune=Threat("linf", 0.1))
    again = load_run(logged(model))
    assert type(again) is KNNModule
    assert torch.equal(again(X + 0.05), model(X + 0.05))
    assert torch.equal(again.pruning.keep, model.pruning.keep)

    model = KernelModule(0.1, kernel=lambda u: 1 / (1 + u))
    again = load_run(logged(model), kernel=lambda u: 1 / (1 + u))
    assert torch.equal(again(X), model(X))


@pytest.mark.slow
def test_a_certified_vote_reloads_into_a_fresh_network():
    x = torch.tensor(X, dtype=torch.float32)
    run = fit_and_certify(
        nn.Linear(2, 2),
        TensorDataset(x, torch.tensor(Y)),
        None,
        Threat("linf", 0.01),
        risk="worst_case",
        variance=0.1,
        prior_epochs=1,
        posterior_epochs=1,
        draws=20,
        logger=mlflow_logger("e", new_store("here")),
    )
    assert torch.equal(load_run(run.run_id, "here", net=nn.Linear(2, 2))(x), run.posterior(x))
    with pytest.raises(ValueError, match="net="):
        load_run(run.run_id, "here")


def test_a_store_of_the_first_release_opens_where_it_was_copied_to():
    pytest.importorskip("mlflow", "3.18")  # It wrote the store.
    store = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run_store_v1", Path("copy"))
    (store / "mlflow.db").write_bytes(gzip.decompress((store / "mlflow.db.gz").read_bytes()))
    [run] = load_results("fixture", store).to_dict("records")
    expected = {"status": "FINISHED", "norm": "linf", "model_kind": "KNNModule", "seed": "0"}
    expected |= {"threat/radius": 0.1, "test/astuteness_lower": 1, "params.k": "1"}
    assert expected.items() <= run.items()
    assert load_run(run["run_id"], store).predict([[0.2], [0.9]]).tolist() == [0, 1]


def test_what_is_missing_is_named():
    with pytest.raises(FileNotFoundError, match="no MLflow store"):
        load_run("abc")
    assert not Path("mlruns").exists()
    empty = mlflow_logger("e", new_store())
    with pytest.raises(ValueError, match="no run 'abc'"):
        load_run("abc")
    with pytest.raises(ValueError, match=r"has no model\.ckpt"):
        load_run(empty.run_id)
    with pytest.raises(ValueError, match=r"no experiment 'E'.*'e'"):
        load_results("E")


def test_results_hold_every_run_across_pages(monkeypatch):
    monkeypatch.setattr(runs, "_PAGE_SIZE", 2)
    parent = mlflow_logger("e", new_store(), run_name="parent", tags={"status": "mine"})
    for radius in (0.1, 0.2):
        child = child_logger(parent, f"r{radius}")
        with suppress(ZeroDivisionError), tracked(child):
            log_context(child, threat=Threat("l2", radius), model_kind="knn")
            child.log_hyperparams({"k": 3})
            1 / (radius - 0.2)
    mlflow_logger("another")

    results = load_results("e")
    assert results.run_name.tolist() == ["parent", "r0.1", "r0.2"]
    assert results.status.tolist() == ["RUNNING", "FINISHED", "FAILED"]
    assert results["tags.status"][0] == "mine"
    children = results[results.parent_run_id == parent.run_id]
    assert children[["model_kind", "threat/radius", "params.k"]].to_numpy().tolist() == [
        ["knn", 0.1, "3"],
        ["knn", 0.2, "3"],
    ]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A real `mlflow server` on loopback, which keeps the artifacts too."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, home = f"http://127.0.0.1:{port}", new_store(tmp_path / "server")
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--backend-store-uri", "sqlite:///mlflow.db", "--workers", "1"]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    with open(home / "log.txt", "w") as log:
        process = subprocess.Popen(
            command, cwd=home, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 180
        while not answers(url):
            assert process.poll() is None, (home / "log.txt").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.2)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        yield home
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


def answers(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="ends the server by its process group")
def test_a_tracking_server_takes_runs_and_gives_models_back(server):
    parent, model = mlflow_logger("e", share_rows=True), KNNModule(1)
    with tracked(parent):
        for value in (9.0, 2.0):
            trainer(parent, enable_checkpointing=False).fit(Logs(value))
        run_id = logged(model, parent)

    assert torch.equal(load_run(run_id).predict(X), model.predict(X))
    results = load_results("e")
    assert (results.status.tolist(), results.value[0]) == (["FINISHED"] * 2, 2)
    assert len(list(server.rglob("model.ckpt"))) == 1
    assert [path.name for path in Path().iterdir()] == ["server"]
    assert torch.equal(load_run(logged(model)).predict(X), model.predict(X))
    assert len(list(server.rglob("model.ckpt"))) == 1  # Unasked, its rows stayed here.
    with pytest.raises(ValueError, match="no run 'abc' in the tracking server"):
        load_run("abc")
