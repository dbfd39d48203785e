"""Results as tables, and as files of tensors and plain values that name their kind and format."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lightning_robust.core.files import replacing
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.threat.condition import Condition


def example_frame(inputs: Any, **columns: Any) -> Any:
    """A DataFrame with a row for each example, and with the index of the inputs, if any."""
    import pandas as pd

    values = {
        name: column.numpy(force=True) if isinstance(column, Tensor) else column
        for name, column in columns.items()
    }
    return pd.DataFrame(values, inputs.index if hasattr(inputs, "iloc") else None)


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
    if isinstance(value, Condition):
        return "condition", dict(vars(value))
    if isinstance(value, Mapping):
        return "mapping", {name: _encode(each) for name, each in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return "objects", ([_cell(each) for each in value.ravel().tolist()], value.shape)
    if isinstance(value, np.ndarray):
        return "array", _written(lambda file: np.save(file, value, allow_pickle=False))
    if sparse.issparse(value):
        return "sparse", _written(lambda file: sparse.save_npz(file, value))
    if hasattr(value, "write_ipc"):
        return "polars", _written(value.write_ipc)
    if hasattr(value, "iloc"):
        return "pandas", _encode_frame(value)
    return "plain", value.item() if isinstance(value, np.generic) else value


def _decode(encoded: tuple[str, Any]) -> Any:
    form, value = encoded
    if form == "threat":
        return Threat(**value)
    if form == "condition":
        return Condition(**value)
    if form == "mapping":
        return {name: _decode(each) for name, each in value.items()}
    if form == "objects":
        cells, shape = value
        return np.fromiter(cells, object, len(cells)).reshape(shape)
    if form == "array":
        return np.load(_file(value), allow_pickle=False)
    if form == "sparse":
        return sparse.load_npz(_file(value))
    if form == "polars":
        import polars

        return polars.read_ipc(_file(value))
    return _decode_frame(*value) if form == "pandas" else value


def _encode_frame(frame: Any) -> tuple[Any, ...]:
    """Arrow keeps the dtypes and the index. It takes neither any name nor mixed objects."""
    import pyarrow as pa
    from pyarrow import feather

    by_position = frame.set_axis([str(at) for at in range(frame.shape[1])], axis=1)
    objects = [name for name, dtype in by_position.dtypes.items() if dtype == np.dtype(object)]
    table = pa.Table.from_pandas(by_position.drop(columns=objects), preserve_index=True)
    return (
        _written(lambda file: feather.write_feather(table, file)),
        _encode({name: by_position[name].to_numpy() for name in objects}),
        _encode(frame.columns.to_numpy()),
    )


def _decode_frame(table: Tensor, objects: Any, names: Any) -> Any:
    import pandas as pd
    from pyarrow import feather

    frame = feather.read_table(_file(table)).to_pandas()
    for position, cells in _decode(objects).items():
        frame.insert(int(position), position, pd.Series(cells, frame.index, object))
    return frame.set_axis(_decode(names).tolist(), axis=1)


def _cell(value: Any) -> Any:
    """A plain value. Other objects, such as dates, could only be read back by running code."""
    import pandas as pd

    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool | int | float | str | bytes | tuple):
        return value
    return None if pd.isna(value) is True else str(value)


def _written(write: Callable[[io.BytesIO], Any]) -> Tensor:
    file = io.BytesIO()
    write(file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def _file(content: Tensor) -> io.BytesIO:
    return io.BytesIO(content.numpy().tobytes())
