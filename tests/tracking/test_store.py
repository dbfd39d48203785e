import contextlib
import http.server
import os
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    Certificate,
    KNNModule,
    Threat,
    TrackedRun,
    certify_network,
    load_results,
    load_run,
    mlflow_logger,
)
from lightning_robust.tracking import timeouts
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
    logger = SharedLogger("e", url, Path("mlruns").resolve())
    logger.attach(run_of(mlflow_logger("e", new_store())))
    data = TensorDataset(torch.rand(20, 2), torch.arange(20) % 2)
    with pytest.warns(RuntimeWarning, match="could not log"):
        certificate = certify_network(nn.Linear(2, 2), data, Threat("linf", 0.1), logger=logger)
    assert Certificate.load(next(Path().glob("certificate-*/*.json"))) == certificate
    assert len([path for path in requests if "/runs/" in path]) <= 9  # MLflow's settings make 24.
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


@pytest.fixture
def artifact_server(monkeypatch):
    """A run whose files go to a server on loopback, and what that server is to do and has got."""
    state = {"status": 200, "delay": 0, "files": [], "timeouts": []}

    class Artifacts(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            state["timeouts"].append(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT"))
            time.sleep(state.pop("delay", 0))
            state["files"].append(Path(self.path).name)
            self.send_response(state["status"])
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("urllib3.util.Retry.sleep", lambda *_: None)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Artifacts) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        place = f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts"
        mlflow.MlflowClient(tracking_uri(new_store())).create_experiment("e", place)
        yield mlflow_logger("e", share_rows=True), state
        server.shutdown()


ROWS = torch.tensor([[0.0], [1.0]])


@pytest.mark.slow
def test_a_slow_artifact_store_still_gets_the_model(artifact_server, monkeypatch):
    logger, server = artifact_server
    monkeypatch.setattr(timeouts, "OPENING_SECONDS", 1)
    server["delay"] = 1.2
    loader = DataLoader(TensorDataset(ROWS, torch.arange(2)), 2)
    trainer(logger, enable_checkpointing=False).fit(KNNModule(), loader)
    assert [server["files"].count(name) for name in ("model.ckpt", "MLmodel")] == [1, 1]
    assert set(server["timeouts"]) == {None}  # MLflow's own two minutes stand.
    assert status(logger) == "FINISHED"


def test_a_run_whose_model_was_refused_keeps_it_and_does_not_finish(artifact_server):
    logger, server = artifact_server
    server["status"] = 503
    with pytest.warns(RuntimeWarning, match="It is saved as"), TrackedRun(logger) as run:
        run.log_model(KNNModule().fit(ROWS, [0, 1]), ROWS)
    assert status(logger) == "FAILED"
    served = mlflow.pyfunc.load_model(f"mlruns/private/{logger.run_id}/model")
    for model in (load_run(logger.run_id), served):
        assert model.predict(ROWS.numpy()).tolist() == [0, 1]


@contextlib.contextmanager
def interrupted_at(statement):
    from sqlalchemy import Engine, event

    def interrupt(connection, cursor, text, *_):
        if statement in text:
            raise KeyboardInterrupt

    event.listen(Engine, "after_cursor_execute", interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        event.remove(Engine, "after_cursor_execute", interrupt)


@pytest.mark.slow
def test_an_interrupt_while_the_store_is_made_leaves_it_usable():
    with interrupted_at("CREATE TABLE datasets"):
        mlflow_logger("e")
    assert not Path("mlruns/mlflow.db").exists()  # So a kill, too, leaves nothing half made.

    # MLflow by itself leaves half of the tables, as the first release did.
    Path("mlruns").mkdir(exist_ok=True)
    with interrupted_at("CREATE TABLE datasets"):
        mlflow.MlflowClient(tracking_uri(None))
    assert Path("mlruns/mlflow.db").stat().st_size > 0
    mlflow_logger("e").log_metrics({"a": 1.0})
    assert load_results("e").a.tolist() == [1]


def test_a_database_that_holds_anything_is_never_replaced():
    with contextlib.closing(sqlite3.connect(f"{new_store()}/mlflow.db")) as database, database:
        database.executescript("delete from experiments; create table mine as select 7")
        with contextlib.suppress(mlflow.MlflowException):
            mlflow_logger("e")
        assert database.execute("select * from mine").fetchall() == [(7,)]


TELEMETRY = """
import sys

def no_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("this test has no network")

sys.addaudithook(no_network)
import lightning_robust

for name in lightning_robust.__all__:
    getattr(lightning_robust, name)
assert "mlflow" not in sys.modules
lightning_robust.mlflow_logger("e")
from mlflow.telemetry import get_telemetry_client, utils

assert not utils._IS_IN_CI_ENV_OR_TESTING
assert utils.is_telemetry_disabled() and get_telemetry_client() is None
"""


@pytest.mark.slow
def test_telemetry_is_off_where_we_are_first_to_import_mlflow():
    new_store()
    bare = {name: os.environ[name] for name in ("PATH", "HOME", "SYSTEMROOT") if name in os.environ}
    bare["PYTHONPATH"] = str(Path(__file__).parents[2])
    done = subprocess.run(
        [sys.executable, "-c", TELEMETRY], env=bare, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_users_choice_of_telemetry_stands(monkeypatch):
    new_store()
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")  # DO_NOT_TRACK keeps it off here.
    monkeypatch.setattr("lightning_robust.tracking.store.sys", SimpleNamespace(modules={}))
    mlflow_logger("e")
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "false"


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
