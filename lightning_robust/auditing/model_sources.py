"""A user's model from a file, an import path or an MLflow model, under one rule of trust.

MLflow's own loaders import and unpickle whatever a model names. So an MLflow model is only
downloaded, and the file in it is then read as if the user had named that file.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from lightning_robust.auditing.hashes import Hash, file_hash, hash_of, object_hash
from lightning_robust.auditing.tables.reading import option
from lightning_robust.estimators.files import load_model
from lightning_robust.exchange.network import load_onnx
from lightning_robust.tracking import models as logged
from lightning_robust.tracking import store
from lightning_robust.tracking.programs import PROGRAM, Program
from lightning_robust.tracking.signatures import Layout
from lightning_robust.workflows import served
from lightning_robust.workflows.runs import module_class

_URI = re.compile(r"(runs|models|file|dbfs|mlflow-artifacts):/|[a-z][a-z0-9+]+://")
_IN_THE_STORE = ("runs:/", "models:/", "mlflow-artifacts:/")
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
_DESCRIPTION = "MLmodel"
_MAX_DESCRIPTION_BYTES = 2**24
# By flavour, the entry that names its file.
_FILE_ENTRIES = {
    "xgboost": "data",
    "lightgbm": "data",
    "catboost": "data",
    "onnx": "data",
    "sklearn": "pickled_model",
}


@dataclass(frozen=True, eq=False)
class Source:
    """A model, and where it came from.

    Attributes:
        name: Its path or URI, as the report shows it, or None for an object.
        layout: The form into which an MLflow model turns its rows before it answers.
    """

    model: Any
    hash: Hash
    name: str | None = None
    layout: Layout | None = None


class ExportedNetwork:
    """A network or a vote that was logged as a `torch.export` program, which can be attacked."""

    def __init__(self, folder: Path) -> None:
        self._program = Program(folder)

    def predict(self, x: Any) -> np.ndarray:
        scores = self._program(torch.tensor(np.asarray(x, dtype=np.float64)))
        scores = scores.reshape(len(scores), -1)
        if scores.shape[1] == 1:
            raise ValueError("the logged network has one output. Give it as package.module:name.")
        return scores.argmax(1).numpy()


def open_model(given: Any, allow_code_execution: bool, downloads: ExitStack) -> Source:
    """`downloads` deletes what was fetched, which a model may need for as long as it is used."""
    if not isinstance(given, str | Path):
        return Source(given, object_hash(given))
    name = _CREDENTIALS.sub("", str(given))
    path = Path(given).expanduser()
    if _URI.match(str(given)):
        scratch = downloads.enter_context(tempfile.TemporaryDirectory())
        path = _download(str(given), scratch, name)
    elif not path.is_dir():
        model = _read_file(given, allow_code_execution)
        return Source(model, hash_of(path, model), name)
    try:
        return _read_logged(path, allow_code_execution, name)
    except (ValueError, OSError, yaml.YAMLError) as error:
        cause = str(error).replace(f"{path.resolve()}{os.sep}", "")
        raise ValueError(f"cannot load the MLflow model {name}: {cause}") from error


def _read_file(source: str | Path, allow_code_execution: bool) -> Any:
    if str(source).lower().endswith((".onnx", ".onnx.gz")):
        return load_onnx(source)
    return load_model(source, allow_code_execution)


def _download(uri: str, scratch: str, name: str) -> Path:
    tracking_uri = store.tracking_uri(None)
    if uri.startswith(_IN_THE_STORE):
        store.existing_store(None)  # It names a store that is missing, where MLflow would make one.
    _without_telemetry()
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    try:
        with _tracking_at(tracking_uri):
            return Path(download_artifacts(uri, dst_path=scratch))
    except (MlflowException, OSError, ImportError) as error:
        raise ValueError(
            f"cannot fetch the MLflow model {name}: {_CREDENTIALS.sub('', str(error))} The store "
            "is mlruns, unless MLFLOW_TRACKING_URI names another."
        ) from error


def _without_telemetry() -> None:
    if "mlflow" not in sys.modules:
        for name, value in store.NO_TELEMETRY.items():
            os.environ.setdefault(name, value)


@contextmanager
def _tracking_at(uri: str) -> Iterator[None]:
    """MLflow resolves a `models:/` URI in its global store, whichever one it is passed."""
    before = os.environ.get("MLFLOW_TRACKING_URI")
    os.environ["MLFLOW_TRACKING_URI"] = uri
    try:
        yield
    finally:
        if before is None:
            del os.environ["MLFLOW_TRACKING_URI"]
        else:
            os.environ["MLFLOW_TRACKING_URI"] = before


def _read_logged(folder: Path, allow_code_execution: bool, name: str) -> Source:
    if folder.is_file():  # The URI of one of a run's files.
        return Source(_read_file(folder, allow_code_execution), file_hash(folder), name)
    description = _description(folder)
    flavours = description["flavors"]
    for flavour, entry in _FILE_ENTRIES.items():
        if flavour in flavours:
            file = _inside(folder, flavours[flavour].get(entry))
            code = flavours[flavour].get("code")
            with _importing(_inside(folder, code) if code and allow_code_execution else None):
                model = _read_file(file, allow_code_execution)
            return Source(model, file_hash(file), name, _float32_inputs(description, model))
    function = flavours.get("python_function", {})
    if function.get("loader_module") == served.__name__:
        return _read_ours(_inside(folder, function.get("data")), function, name)
    if not allow_code_execution:
        raise ValueError(
            f"loading its flavours ({', '.join(map(str, flavours))}) runs code from the model. If "
            f"you trust it, pass {option('allow_code_execution', True)}. These need no trust: "
            f"{', '.join(_FILE_ENTRIES)}, and the models that lightning_robust logs."
        )
    _without_telemetry()
    import mlflow

    loader = mlflow.pytorch if "pytorch" in flavours else mlflow.pyfunc
    model = loader.load_model(str(folder))
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = [file_hash(file).value for file in files if "__pycache__" not in file.parts]
    return Source(model, Hash("fingerprint", object_hash(hashes).value, "its files"), name)


def _description(folder: Path) -> dict[str, Any]:
    path = folder / _DESCRIPTION
    if not path.is_file():
        raise ValueError(
            f"it is a folder without the file {_DESCRIPTION}. Give a model's file, or a URI such "
            "as runs:/<run id>/model or models:/<name>/<version>."
        )
    if path.stat().st_size > _MAX_DESCRIPTION_BYTES:
        raise ValueError(f"its {_DESCRIPTION} is above {_MAX_DESCRIPTION_BYTES:,} bytes.")
    description = yaml.safe_load(path.read_bytes())
    flavours = description.get("flavors") if isinstance(description, dict) else None
    if not isinstance(flavours, dict) or not all(isinstance(f, dict) for f in flavours.values()):
        raise ValueError(f"its {_DESCRIPTION} is damaged, and lists no flavours.")
    return description


def _inside(folder: Path, relative: object) -> Path:
    path = (folder / relative).resolve() if isinstance(relative, str) else None
    if path is None or not path.is_relative_to(folder.resolve()) or not path.exists():
        raise ValueError(f"its {_DESCRIPTION} names a file that is not in the model's folder.")
    return path


@contextmanager
def _importing(code: Path | None) -> Iterator[None]:
    """A trusted pickle may need the modules that were logged with it."""
    if code is None:
        yield
        return
    sys.path.insert(0, str(code))
    try:
        yield
    finally:
        sys.path.remove(str(code))


def _float32_inputs(description: Mapping[str, Any], model: Any) -> Layout | None:
    """A text file has no types, so the signature says which columns the model gets as float32."""
    inputs = json.loads((description.get("signature") or {}).get("inputs") or "[]")
    if [spec.get("tensor-spec", {}).get("dtype") for spec in inputs] == ["float32"]:
        return None if isinstance(model, torch.nn.Module) else Layout("array", "float32")
    narrow = [at for at, spec in enumerate(inputs) if spec.get("type") == "float"]
    names = list(getattr(model, "feature_names_in_", ()))
    if not narrow or [spec.get("name") for spec in inputs] != names:
        return None
    return Layout("pandas", columns=[(at, "float32") for at in narrow])


def _read_ours(contents: Path, function: Mapping[str, Any], name: str) -> Source:
    found = (function.get("config") or {}).get("format", 1)
    if found not in range(1, logged.FORMAT + 1):
        raise ValueError(f"it has the newer format {found!r:.20}. Upgrade lightning_robust.")
    checkpoint = contents / logged.CHECKPOINT
    if not checkpoint.exists():
        return Source(ExportedNetwork(contents), file_hash(contents / PROGRAM), name)
    module = module_class(checkpoint).load_from_checkpoint(checkpoint).eval()
    layout = Layout.load(contents) if hasattr(module, "estimator") else None
    return Source(module, file_hash(checkpoint), name, layout)
