"""The results for parts of the examples, as one result for all of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.threat.columns import join_rows, take_rows
from lightning_robust.threat.condition import in_common

Record = TypeVar("Record", Verdicts, Radii)


@torch.inference_mode(False)  # In a Trainer's test they would be of no use to autograd later.
def joined(parts: Sequence[Record], order: Tensor | None = None) -> Record:
    """The parts' examples, one after the other or in this order.

    There are no witnesses if a part has none, or if the parts' inputs differ in shape.
    """

    def join(values: list[Any]) -> Any:
        if any(value is None for value in values):
            return None
        if isinstance(values[0], Mapping):
            return {name: join([value[name] for value in values]) for name in values[0]}
        if not hasattr(values[0], "shape"):
            return values[0]
        if len({value.shape[1:] for value in values}) > 1:
            return None
        whole = join_rows(values)
        return whole if order is None else take_rows(whole, order)

    names = [each.name for each in fields(parts[0])]
    columns = {name: join([getattr(part, name) for part in parts]) for name in names}
    columns["obstacle"] = next((part.obstacle for part in parts if part.obstacle), None)
    columns["condition"] = in_common(part.condition for part in parts)
    if "method" in columns:
        columns["method"] = in_words(getattr(part, "method", "none") for part in parts)
    return replace(parts[0], **columns)


def in_words(methods: Iterable[str]) -> str:
    """The methods that made the parts' proofs, each named once."""
    names = dict.fromkeys(name for words in dict.fromkeys(methods) for name in words.split(" and "))
    return " and ".join(name for name in names if name != "none") or "none"


def overwritten(whole: Verdicts, rows: Tensor, part: Verdicts) -> Verdicts:
    """`whole`, with the verdicts of a second search on some of its rows."""
    order = torch.arange(len(whole)).index_copy_(0, rows, len(whole) + torch.arange(len(rows)))
    if whole.seconds is not None and part.seconds is not None:
        part = replace(part, seconds=part.seconds + whole.seconds[rows])
    return replace(joined([whole, part], order), method=part.method)
