import contextlib
import http.server
import os
import socket
import sqlite3
import threading
from pathlib import Path

import mlflow
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import (
    Certificate,
    Threat,
    certify_network,
    load_results,
    load_run,
    mlflow_logger,
)
from lightning_robust.tracking.shared_logger import SharedLogger
from lightning_robust.tracking.store import tracking_uri
from tests.tracking.stores import Logs, new_store, run_of, status, trainer


def test_a_sqlite_uri_may_have_options(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{new_store('odd')}/mlflow.db?timeout=30")
    mlflow_logger("e").log_metrics({"a": 1.0})
    assert load_results("e").a.tolist() == [1]
    assert sorted(os.listdir("odd")) == ["mlflow.db", "mlflow.db.lock"]


def store_at(revision):
    """A copy of a store with one run, since MLflow checks a store once in a process."""
    mlflow_logger("e", new_store("source")).log_metrics({"a": 1.0})
    Path("copy").mkdir()
    Path("copy/mlflow.db").write_bytes(Path("source/mlflow.db").read_bytes())
    with contextlib.closing(sqlite3.connect("copy/mlflow.db")) as database, database:
        database.execute("update alembic_version set version_num = ?", [revision])
    return "copy"


def test_a_store_that_lacks_only_a_column_is_backed_up_and_migrated(monkeypatch):
    from alembic.script import ScriptDirectory
    from mlflow.store.db import utils

    # A later MLflow, whose one new migration adds a column.
    scripts = ScriptDirectory.from_config(utils._get_alembic_config(""))
    store, head = store_at(scripts.get_current_head()), scripts.get_current_head()
    Path("later").mkdir()
    Path("later/add_a_column.py").write_text(
        f"from alembic import op\nrevision, down_revision = 'later', {head!r}\n"
        "def upgrade():\n    op.execute('alter table runs add column extra text')\n"
    )
    configure = utils._get_alembic_config

    def with_later(*args, **kwargs):
        config = configure(*args, **kwargs)
        config.set_main_option("path_separator", "newline")
        config.set_main_option("version_locations", f"{scripts.versions}\n{Path.cwd()}/later")
        return config

    monkeypatch.setattr(utils, "_get_alembic_config", with_later)
    before = Path("copy/mlflow.db").read_bytes()
    assert load_results("e", store).a.tolist() == [1]
    [backup] = Path("copy").glob("mlflow.db.before-*")
    assert backup.read_bytes() == before != Path("copy/mlflow.db").read_bytes()


def test_a_store_of_a_newer_mlflow_is_refused_untouched():
    before = Path(store_at("unknown"), "mlflow.db").read_bytes()
    with pytest.raises(ValueError, match="newer MLflow"):
        load_results("e", "copy")
    assert Path("copy/mlflow.db").read_bytes() == before
    assert not [*Path("copy").glob("*.before-*")]


def test_a_run_of_a_newer_format_is_neither_read_nor_continued():
    run_id = mlflow_logger("e", new_store(), tags={"version.run_format": 3}).run_id
    for attempt in (load_run, lambda _: load_results("e"), lambda _: mlflow_logger("e", run_id=_)):
        with pytest.raises(ValueError, match="newer format 3"):
            attempt(run_id)


def test_the_first_logger_continues_the_run_in_mlflow_run_id(monkeypatch):
    first = mlflow_logger("e", new_store())
    monkeypatch.setenv("MLFLOW_RUN_ID", first.run_id)
    assert mlflow_logger("e", new_store("elsewhere")).run_id != first.run_id
    assert mlflow_logger("e", parent=first).run_id != first.run_id
    assert mlflow_logger("e").run_id == first.run_id
    assert mlflow_logger("e").run_id != first.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", "abc")
    with pytest.raises(ValueError, match="MLFLOW_RUN_ID is set, but there is no run 'abc'"):
        mlflow_logger("e")


def test_a_run_nests_in_the_store_of_a_plain_start_run(monkeypatch):
    # What MLflow's default is, but resolved now, since it keeps one engine for each URI.
    uri = tracking_uri(new_store("."))
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", uri)
    with mlflow.start_run() as parent:
        logger = mlflow_logger("e")
    assert run_of(logger).data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert load_results("e", ".").run_id.tolist() == [logger.run_id]
    assert not Path("mlruns").exists()


def test_a_stage_without_autologging_is_not_hidden_by_the_first():
    logger = mlflow_logger("e", new_store())
    trainer(logger, enable_autolog_hparams=False).fit(Logs(9.0))
    second = Logs(2.0)
    trainer(logger, max_steps=2, enable_autolog_hparams=False).fit(second)
    assert load_results("e").value.tolist() == [2]
    assert (second.statuses[-1], status(logger)) == ("RUNNING", "FINISHED")
    logger.log_metrics({"curve": 1.0}, step=1)  # Nothing hides it, so it keeps its step.
    assert [m.step for m in logger.experiment.get_metric_history(logger.run_id, "curve")] == [1]


def test_names_that_would_merge_are_kept_apart():
    logger = mlflow_logger("e", new_store())
    logger.log_metrics({"α": 1.0, "β": 2.0, "a@b": 3.0, "a+b": 4.0})
    assert run_of(logger).data.metrics == {"α": 1, "β": 2, "a_b": 3, "a_b_2": 4}


@pytest.fixture
def failing_server(monkeypatch):
    """A server on loopback that answers 503, and the list of the requests that it got."""
    requests = []

    class Unavailable(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503)

        do_POST = do_GET

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("urllib3.util.Retry.sleep", lambda *_: None)
    with http.server.HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_a_server_that_went_down_costs_a_few_requests_and_no_certificate(failing_server):
    url, requests = failing_server
    logger = SharedLogger("e", url, log_model=False)
    logger.attach(run_of(mlflow_logger("e", new_store())))
    data = TensorDataset(torch.rand(20, 2), torch.arange(20) % 2)
    with pytest.warns(RuntimeWarning, match="could not log"):
        certificate = certify_network(nn.Linear(2, 2), data, Threat("linf", 0.1), logger=logger)
    assert Certificate.load(next(Path().glob("certificate-*/*.json"))) == certificate
    assert len([path for path in requests if "/runs/" in path]) <= 9  # MLflow's settings make 24.
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


def test_a_server_that_is_down_at_the_start_is_named(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", url := "http://{}:{}".format(*closed.getsockname())
        )
        with pytest.raises(mlflow.MlflowException, match=url):
            mlflow_logger("e")
    assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == "0"
