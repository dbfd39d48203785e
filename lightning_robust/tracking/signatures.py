"""What a logged model takes and returns, in MLflow's few types."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd
    from mlflow.models import ModelSignature

# Whole numbers are left out: MLflow's "long" refuses a column once a value is missing from it.
_TYPES = {"f": "double", "b": "boolean", "M": "datetime", "O": "string"}
_LAYOUT = "layout.json"
_COLUMNS_OF_FORMAT_1 = "dtypes.json"


def as_array(values: Any) -> np.ndarray:
    """For MLflow, which knows neither tensors nor bfloat16."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def signature_of(example: Any, outputs: np.ndarray) -> "ModelSignature":
    """From a table's dtypes, since the values of a few rows may all be missing."""
    from mlflow.models import ModelSignature, infer_signature
    from mlflow.types import ColSpec, Schema, TensorSpec

    table = _as_pandas(example)
    specs: list[Any]
    if table is not None:
        named = all(isinstance(name, str) for name in table)
        specs = [ColSpec(_type(t), name if named else None) for name, t in table.dtypes.items()]
    elif sparse.issparse(example):
        specs = [TensorSpec(example.dtype, (-1, example.shape[1]))]
    else:
        rows = as_array(example)
        if rows.ndim != 2 or rows.dtype.kind != "f":
            return infer_signature(rows, outputs)
        # Columns take a table or an array of either precision, where a tensor takes one dtype.
        specs = [ColSpec("double")] * rows.shape[1]
    return ModelSignature(Schema(specs), infer_signature(outputs).inputs)


@dataclass(frozen=True)
class Layout:
    """The form of the rows that a model was fitted on, which MLflow and JSON lose on the way.

    It decides answers. A scaler rounds otherwise in float64 than in float32, which moves rows
    across XGBoost's thresholds, and XGBoost reads an absent entry as missing and not as 0.

    Attributes:
        container: What holds the rows.
        dtype: An array's dtype, or None to leave it.
        columns: A table's columns by position, each with its dtype or its list of categories.
    """

    container: Literal["array", "sparse", "pandas", "polars"] = "array"
    dtype: str | None = None
    columns: list[tuple[int, str | list[Any]]] = field(default_factory=list)

    @classmethod
    def of(cls, example: Any) -> "Layout":
        table = _as_pandas(example)
        if table is not None:
            columns = [
                (at, dtype.categories.tolist() if dtype == "category" else str(dtype))
                for at, dtype in enumerate(table.dtypes)
                if dtype.kind == "f" or not isinstance(_type(dtype), str)
            ]
            return cls("pandas" if table is example else "polars", columns=columns)
        if sparse.issparse(example):
            return cls("sparse")
        dtype = as_array(example).dtype
        return cls("array", dtype.name if dtype.kind == "f" else None)

    def save(self, folder: Path) -> None:
        (folder / _LAYOUT).write_text(json.dumps(vars(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Layout":
        if (folder / _LAYOUT).exists():
            return cls(**json.loads((folder / _LAYOUT).read_bytes()))
        columns = json.loads((folder / _COLUMNS_OF_FORMAT_1).read_bytes())
        return cls("pandas" if columns else "array", columns=columns)

    def restore(self, x: Any) -> Any:
        """What MLflow hands to a model, in this form."""
        if self.container == "sparse":
            return x if sparse.issparse(x) else sparse.csr_matrix(x)
        if self.container == "array":
            # MLflow wraps an array in a table, whose columns it numbers.
            if list(getattr(x, "columns", ())) == list(range(x.shape[1])):
                x = x.to_numpy()
            return x if self.dtype is None else x.astype(self.dtype)
        table = x.copy()
        for at, dtype in self.columns:
            table.isetitem(at, _with_dtype(table.iloc[:, at], dtype))
        if self.container == "pandas":
            return table
        import polars

        return polars.from_pandas(table)


def _with_dtype(column: "pd.Series", dtype: str | list[Any]) -> "pd.Series":
    import pandas as pd

    if isinstance(dtype, list):  # A new category comes last, so the others keep their codes.
        present = column.dropna().unique().tolist()
        return column.astype(pd.CategoricalDtype(list(dict.fromkeys(dtype + present))))
    wanted = pd.api.types.pandas_dtype(dtype)
    if wanted.kind not in "iu":
        return column.astype(wanted)
    # Values that the dtype cannot hold stay as they are, where a cast would wrap or cut them.
    numbers = pd.to_numeric(column)
    present = numbers.dropna()
    limits = np.iinfo(getattr(wanted, "numpy_dtype", wanted))
    fits = present.between(limits.min, limits.max).all() and (present % 1 == 0).all()
    if not fits or (isinstance(wanted, np.dtype) and numbers.hasnans):
        return numbers
    return numbers.astype(wanted)


def _as_pandas(example: Any) -> "pd.DataFrame | None":
    if type(example).__module__.startswith("polars."):
        return example.to_pandas()
    return example if hasattr(example, "iloc") else None


def _type(dtype: Any) -> Any:
    """Categories and numbers that may be missing pass MLflow's check only as its type `any`."""
    import pandas as pd
    from mlflow.types.schema import AnyType

    plain = isinstance(dtype, np.dtype | pd.StringDtype)
    return _TYPES[dtype.kind] if plain and dtype.kind in _TYPES else AnyType()
