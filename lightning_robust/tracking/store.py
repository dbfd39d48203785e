"""Where runs are kept, and opening that store safely."""

import contextlib
import logging
import os
import re
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from lightning_robust.tracking import timeouts

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

DEFAULT_DIRECTORY = "mlruns"
_SQLITE = "sqlite:///"
_ARTIFACTS = "artifacts"
# The second keeps MLflow from fetching a catalogue of language models.
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# MLflow fills these while it makes the schema.
_BOOKKEEPING = {"alembic_version", "workspaces"}


def own_folder(directory: str | Path | None) -> Path:
    """The folder that the user named, or else mlruns. MLFLOW_TRACKING_URI does not change it."""
    return Path(directory or DEFAULT_DIRECTORY).expanduser().resolve()


def tracking_uri(directory: str | Path | None) -> str:
    """The store in `directory`, else MLFLOW_TRACKING_URI, else an active run's, else mlruns."""
    if directory is None and (uri := os.environ.get("MLFLOW_TRACKING_URI")):
        return uri
    if directory is None and (mlflow := sys.modules.get("mlflow")) and mlflow.active_run():
        return mlflow.get_tracking_uri()
    if "://" in str(directory):
        raise ValueError(
            f"directory must be a folder, not {directory}. "
            "For a tracking server, set MLFLOW_TRACKING_URI."
        )
    folder = own_folder(directory)
    if mark := re.search(r"\?|%[0-9a-fA-F]{2}", folder.as_posix()):
        raise ValueError(f"MLflow would misread the {mark[0]} in {folder}. Choose another folder.")
    return _SQLITE + (folder / "mlflow.db").as_posix()


def database_path(uri: str) -> Path | None:
    """The file of a SQLite store, or None for any other store."""
    from sqlalchemy import make_url

    name = make_url(uri).database if uri.startswith(("sqlite:", "sqlite+")) else None
    return Path(name.removeprefix("file:")).resolve() if name and name != ":memory:" else None


@contextlib.contextmanager
def opened(uri: str) -> Iterator["MlflowClient"]:
    """A client, with a lock held on a local store: processes that create one at once race."""
    if "mlflow" not in sys.modules:  # It starts its telemetry when it is imported.
        os.environ.update({k: v for k, v in NO_TELEMETRY.items() if k not in os.environ})
    from mlflow import MlflowClient

    database = database_path(uri)
    if database is None:
        with timeouts.few_retries(timeouts.OPENING_SECONDS):
            yield MlflowClient(uri)
        return
    database.parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
    writable = os.access(database.parent, os.W_OK)
    if not writable and not database.exists():
        raise PermissionError(
            f"cannot create an MLflow store in {database.parent}. Pass a directory= that you can "
            "write to, or set MLFLOW_TRACKING_URI."
        )
    with FileLock(f"{database}.lock") if writable else contextlib.nullcontext():
        if writable and _is_blank(database):
            _create(database)
        yield _migrated(uri, database)


def _is_blank(database: Path) -> bool:
    """Whether it holds nothing: it is new, or its making was interrupted.

    A whole store has at least MLflow's default experiment.
    """
    if not database.exists():
        return True
    with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection:
        found = connection.execute("select name from sqlite_master where type = 'table'")
        tables = {name for (name,) in found} - _BOOKKEEPING
        quoted = (name.replace('"', '""') for name in tables)
        queries = (f'select 1 from "{name}" limit 1' for name in quoted)
        return not any(connection.execute(query).fetchall() for query in queries)


def _create(database: Path) -> None:
    """MLflow makes its tables in many steps, and cannot go on from half of them."""
    from mlflow import MlflowClient

    with _scratch_database() as whole:
        MlflowClient(_SQLITE + whole.as_posix())
        _copy_database(whole, database)


def _migrated(uri: str, database: Path) -> "MlflowClient":
    """MLflow migrates an older store by itself only if a whole table is missing."""
    from alembic.util import CommandError
    from mlflow import MlflowClient
    from mlflow.db import commands
    from mlflow.exceptions import MlflowException

    try:
        return MlflowClient(uri)
    except MlflowException as error:
        if "out-of-date database schema" not in str(error):
            raise
    with _scratch_database() as newer:
        _copy_database(database, newer)
        try:
            commands.main(["upgrade", _SQLITE + newer.as_posix()], standalone_mode=False)
        except CommandError as error:  # It knows no way from the store's revision.
            raise ValueError(
                f"{database} was written by a newer MLflow than {version('mlflow')}. "
                "Upgrade mlflow."
            ) from error
        shutil.copy(database, f"{database}.before-mlflow-{version('mlflow')}")
        _copy_database(newer, database)
    return MlflowClient(uri)


@contextlib.contextmanager
def _scratch_database() -> Iterator[Path]:
    # MLflow keeps the file open, and Windows cannot delete it then.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield Path(scratch, "mlflow.db")


def _copy_database(source: Path, target: Path) -> None:
    """In one transaction, so that an interrupt leaves the target as it was."""
    with (
        contextlib.closing(sqlite3.connect(source)) as reader,
        contextlib.closing(sqlite3.connect(target)) as writer,
    ):
        reader.backup(writer)


def existing_store(directory: str | Path | None) -> "MlflowClient":
    """A client for reading, which does not create a store where there is none."""
    uri = tracking_uri(directory)
    database = database_path(uri)
    if database is not None and not database.is_file():
        raise FileNotFoundError(
            f"there is no MLflow store at {database}. Pass the directory= that the runs were "
            "logged to, or set MLFLOW_TRACKING_URI. A plain mlflow.start_run() logs to '.'."
        )
    with opened(uri) as client:
        return client


def experiment_id(client: "MlflowClient", name: str) -> str:
    """Find or create an experiment. A local store keeps its artifacts beside its database."""
    from mlflow.exceptions import MlflowException

    found = client.get_experiment_by_name(name)
    if found is not None and found.lifecycle_stage == "active":
        return found.experiment_id
    if found is not None:
        # A deleted experiment keeps its name, and only an active one can be renamed.
        client.restore_experiment(found.experiment_id)
        client.rename_experiment(found.experiment_id, f"{name} (deleted, {found.experiment_id})")
        client.delete_experiment(found.experiment_id)
    database = database_path(client.tracking_uri)
    artifacts = None if database is None else (database.parent / _ARTIFACTS).as_uri()
    try:
        return client.create_experiment(name, artifact_location=artifacts)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return experiment_id(client, name)  # Another client of the same server came first.


def get_run(client: "MlflowClient", run_id: str) -> "Run":
    """Fetch a run, with an error that names the store if it is not there."""
    from mlflow.exceptions import MlflowException

    try:
        return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        where = database_path(client.tracking_uri) or "the tracking server"
        raise ValueError(
            f"there is no run {run_id!r} in {where}. Check the id, and the directory= or "
            "MLFLOW_TRACKING_URI that it was logged with."
        ) from error


def fetch_artifact(client: "MlflowClient", run_id: str, name: str, scratch: str) -> Path | None:
    """A local path to a run's file, downloaded to `scratch` if need be, or None without one."""
    # MLflow records absolute paths, which are stale once a store has been moved or copied.
    database = database_path(client.tracking_uri)
    if database and (path := database.parent / _ARTIFACTS / run_id / "artifacts" / name).is_file():
        return path
    if name not in (file.path for file in client.list_artifacts(run_id)):
        return None
    return Path(client.download_artifacts(run_id, name, scratch))
