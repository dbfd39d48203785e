"""A fitted model from a file or an import path."""

import importlib
import io
import json
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

from torch import nn

from lightning_robust.core.extras import import_extra

MAX_BYTES = 2**31

_IMPORT_PATH = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")
_PICKLES = (".pkl", ".pickle", ".joblib", ".sav", ".p", ".gz", ".z")
_SOURCES = (
    "Give a skops file, a file from the save_model of XGBoost, LightGBM or CatBoost, a .onnx file, "
    "an MLflow model's URI, or an import path such as package.module:name."
)
_RUNS_CODE = "If you trust the file, pass --allow-code-execution (allow_code_execution=True)."


def load_model(source: str | Path, allow_code_execution: bool) -> Any:
    """The model in a file, or the one that `module:name` is or returns."""
    path = Path(source).expanduser()
    if not path.exists() and (found := _IMPORT_PATH.fullmatch(str(source))):
        return _imported(*found.groups())
    if not path.is_file():
        raise FileNotFoundError(f"there is no model file {path}. {_SOURCES}")
    try:
        return _read(path, allow_code_execution)
    except Exception as error:  # Each library has its own errors for a damaged file.
        cause = str(error).partition("Stack trace")[0].strip() or type(error).__name__
        raise ValueError(f"cannot load {path}: {cause}") from error


def _read(path: Path, allow_code_execution: bool) -> Any:
    _check_bytes(path.stat().st_size)
    content = path.read_bytes()
    # XGBoost and LightGBM have no suffixes of their own, so the format's first bytes decide.
    if content.startswith(b"PK"):
        return _read_skops(content, allow_code_execution)
    if content.startswith(b"{"):
        return _read_xgboost(content)
    if content.startswith(b"CBM1"):
        return _read_catboost(content)
    if content.startswith(b"tree"):
        return import_extra("lightgbm").Booster(model_str=path.read_text(encoding="utf-8"))
    if not content.startswith(b"\x80") and path.suffix.lower() not in _PICKLES:
        raise ValueError(f"it is in no format that is read. {_SOURCES}")
    if not allow_code_execution:
        raise ValueError(
            f"it is a pickle, and loading a pickle runs any code that it holds. {_RUNS_CODE} "
            "Or save the model with skops.io.dump."
        )
    import joblib

    _import_from_here()
    return joblib.load(path)


def _read_skops(content: bytes, allow_code_execution: bool) -> Any:
    import skops.io

    from lightning_robust.estimators.storage import TRUSTED_TYPES, load_estimator

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_bytes(sum(member.file_size for member in archive.infolist()))
        if "schema.json" not in archive.namelist():
            raise ValueError(f"it is an archive, but not one that skops wrote. {_SOURCES}")
    foreign = sorted({*skops.io.get_untrusted_types(data=content)} - {*TRUSTED_TYPES})
    if foreign and not allow_code_execution:
        raise ValueError(
            f"it holds {', '.join(foreign)}, and loading those runs their code. {_RUNS_CODE}"
        )
    if foreign:
        _import_from_here()
    return load_estimator(content, foreign)


def _read_xgboost(content: bytes) -> Any:
    if b'"features_info"' in content and b'"model_info"' in content:
        raise ValueError("it is CatBoost's JSON. Save the model in its default format, cbm.")
    xgboost = import_extra("xgboost")
    booster = xgboost.Booster(model_file=bytearray(content))
    if booster.attr("scikit_learn") is None:
        return booster
    # An estimator stops at its best iteration, and a Booster does not.
    is_regressor = json.loads(booster.attr("scikit_learn")).get("_estimator_type") == "regressor"
    kind = xgboost.XGBRegressor if is_regressor else xgboost.XGBClassifier
    estimator = kind(enable_categorical=True)
    estimator.load_model(bytearray(content))
    return estimator


def _read_catboost(content: bytes) -> Any:
    catboost = import_extra("catboost")
    model = catboost.CatBoostClassifier().load_model(blob=content)
    if len(model.classes_):
        return model
    # Its loss says whether it answers with its scores or with their exponentials.
    loss = model.get_all_params().get("loss_function")
    return catboost.CatBoostRegressor(loss_function=loss).load_model(blob=content)


def _imported(module: str, name: str) -> Any:
    _import_from_here()
    try:
        found: Any = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {module}:{name}: {error}") from error
    is_model = isinstance(found, nn.Module) or hasattr(found, "predict")
    return found() if isinstance(found, type) or (callable(found) and not is_model) else found


def _import_from_here() -> None:
    """Unlike a script, an installed command does not look in the working directory."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES:,} bytes.")
