"""What a logged model takes and returns, in MLflow's few types."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.threat.columns import is_frame

if TYPE_CHECKING:
    import pandas as pd
    from mlflow.models import ModelSignature

_TYPES = {"f": "double", "i": "long", "u": "long", "b": "boolean", "M": "datetime", "O": "string"}


def as_array(values: Any) -> np.ndarray:
    """For MLflow, which knows neither tensors nor bfloat16."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def signature_of(example: Any, outputs: np.ndarray) -> "ModelSignature":
    """From a table's dtypes, since the values of a few rows may all be missing."""
    from mlflow.models import ModelSignature, infer_signature
    from mlflow.types import ColSpec, Schema

    if is_frame(example):
        named = all(isinstance(name, str) for name in example)
        columns = [ColSpec(_type(t), name if named else None) for name, t in example.dtypes.items()]
    elif (rows := as_array(example)).ndim == 2 and rows.dtype.kind == "f":
        # Columns take a table or an array of either precision, where a tensor takes one dtype.
        columns = [ColSpec("double")] * rows.shape[1]
    else:
        return infer_signature(rows, outputs)
    return ModelSignature(Schema([*columns]), infer_signature(outputs).inputs)


def lost_dtypes(example: Any) -> list[tuple[int, str | list[Any]]]:
    """The columns whose dtype MLflow changes, by position: its name, or the list of categories."""
    if not is_frame(example):
        return []
    return [
        (at, dtype.categories.tolist() if dtype == "category" else str(dtype))
        for at, dtype in enumerate(example.dtypes)
        if dtype.kind == "f" or not isinstance(_type(dtype), str)
    ]


def with_dtypes(table: "pd.DataFrame", dtypes: list[Any]) -> "pd.DataFrame":
    """Undo MLflow's changes. A new category comes last, so the others keep their codes."""
    import pandas as pd

    wanted = {}
    for at, dtype in dtypes:
        if isinstance(dtype, list):
            present = table.iloc[:, at].dropna().unique().tolist()
            dtype = pd.CategoricalDtype(list(dict.fromkeys(dtype + present)))
        wanted[table.columns[at]] = dtype
    return table.astype(wanted)


def _type(dtype: Any) -> Any:
    """Categories and pandas' nullable numbers pass MLflow's check only as its type `any`."""
    import pandas as pd
    from mlflow.types.schema import AnyType

    plain = isinstance(dtype, np.dtype | pd.StringDtype)
    return _TYPES[dtype.kind] if plain and dtype.kind in _TYPES else AnyType()
