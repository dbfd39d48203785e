"""Results as files of tensors and plain values, which name their kind and format."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.files import replacing
from lightning_robust.threat import Threat, threat_to_dict


def write_record(path: str | Path, kind: str, version: int, values: Mapping[str, Any]) -> None:
    """Write the file whole or not at all."""
    with replacing(path) as partial:
        torch.save({"kind": kind, "format": version, "values": _encode(values)}, partial)


def read_record(path: str | Path, kind: str, newest: int) -> dict[str, Any]:
    """The values that `write_record` wrote. No code in the file is run."""
    with open(path, "rb") as file:
        try:
            record = torch.load(file, map_location="cpu", weights_only=True)
            found = record["kind"]
            version = record["format"]
            if found == kind and version <= newest:
                return _decode(record["values"])
        except MemoryError:
            raise
        except Exception as error:  # Torch's reader fails in many ways, by where the damage is.
            raise ValueError(f"{path} is truncated, damaged or not a {kind}.") from error
    if found != kind:
        raise ValueError(f"{path} is a {found}, not a {kind}.")
    raise ValueError(
        f"{path} has the newer format {version}, and this version reads up to {newest}. "
        "Upgrade lightning_robust."
    )


def _encode(value: Any) -> tuple[str, Any]:
    if isinstance(value, Tensor):
        return "plain", value.detach().cpu().clone()
    if isinstance(value, Threat):
        return "threat", threat_to_dict(value)
    if isinstance(value, Mapping):
        return "mapping", {name: _encode(each) for name, each in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        cells = [_plain(cell) for cell in value.ravel().tolist()]
        return "objects", (cells, value.shape)
    if isinstance(value, np.ndarray):
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return "array", torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()
    return "plain", _plain(value)


def _decode(encoded: tuple[str, Any]) -> Any:
    form, value = encoded
    if form == "threat":
        return Threat(**value)
    if form == "mapping":
        return {name: _decode(each) for name, each in value.items()}
    if form == "objects":
        cells, shape = value
        return np.fromiter(cells, object, len(cells)).reshape(shape)
    if form == "array":
        return np.load(io.BytesIO(value.numpy().tobytes()), allow_pickle=False)
    return value


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
