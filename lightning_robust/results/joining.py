"""The results for parts of the examples, as one result for all of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts

Record = TypeVar("Record", Verdicts, Radii)


@torch.inference_mode(False)  # In a Trainer's test they would be of no use to autograd later.
def joined(parts: Sequence[Record], order: Tensor | None = None) -> Record:
    """The parts' examples, one after the other or in this order.

    There are no witnesses if a part has none, or if the parts' inputs differ in shape.
    """
    rows = slice(None) if order is None else order.numpy()

    def join(values: list[Any]) -> Any:
        first = values[0]
        if any(value is None for value in values):
            return None
        if isinstance(first, Mapping):
            return {name: join([value[name] for value in values]) for name in first}
        if hasattr(first, "iloc"):
            import pandas as pd

            return pd.concat(values).iloc[rows]
        if not isinstance(first, Tensor | np.ndarray):
            return first
        if len({value.shape[1:] for value in values}) > 1:
            return None
        return (torch.cat(values) if isinstance(first, Tensor) else np.concatenate(values))[rows]

    names = [each.name for each in fields(parts[0])]
    columns = {name: join([getattr(part, name) for part in parts]) for name in names}
    if "method" in columns:
        columns["method"] = in_words(getattr(part, "method", "none") for part in parts)
    return replace(parts[0], **columns)


def in_words(methods: Iterable[str]) -> str:
    """The methods that made the parts' proofs, each named once."""
    return " and ".join(name for name in dict.fromkeys(methods) if name != "none") or "none"


def overwritten(whole: Verdicts, rows: Tensor, part: Verdicts) -> Verdicts:
    """`whole`, with the verdicts of a second search on some of its rows."""
    order = torch.arange(len(whole)).index_copy_(0, rows, len(whole) + torch.arange(len(rows)))
    return replace(joined([whole, part], order), method=part.method)
