"""A torch Dataset of (x, y), read into checked tensors."""

from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from lightning_robust.core.labels import class_indices
from lightning_robust.threat import check_inputs

MAX_BYTES = 8 * 2**30
MAX_EXAMPLES = 10**7


def length(dataset: Dataset, name: str) -> int:
    """The number of examples, refused if there are none, or too many to hold in memory."""
    if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"{name} must be a Dataset with a length, not a {type(dataset).__name__}. "
            "Use TensorDataset(x, y), or a DataLoader's .dataset."
        )
    if len(dataset) == 0:
        raise ValueError(f"{name} is empty.")
    size = len(dataset) * _example(dataset, 0, name)[0].nbytes
    if len(dataset) > MAX_EXAMPLES or size > MAX_BYTES:
        raise ValueError(
            f"{name} has {len(dataset):,} examples in {size / 2**30:.1f} GiB; the limits are "
            f"{MAX_EXAMPLES:,} and {MAX_BYTES // 2**30} GiB. Use a random Subset."
        )
    return len(dataset)


def read(dataset: Dataset, name: str, rows: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
    """Copy some rows, or all, into finite floating-point inputs and int64 labels."""
    count = length(dataset, name)
    rows = range(count) if rows is None else rows
    if type(dataset) is TensorDataset:
        x, y = (tensor.detach()[list(rows)].cpu() for tensor in dataset.tensors)
    else:
        first, label = _example(dataset, 0, name)
        x = torch.empty(len(rows), *first.shape, dtype=first.dtype)
        y = torch.empty(len(rows), *label.shape, dtype=torch.float64)
        for position, row in enumerate(rows):
            features, label = _example(dataset, row, name)
            if features.shape != first.shape:
                raise ValueError(
                    f"example {row} of {name} has shape {tuple(features.shape)}, but example 0 "
                    f"has {tuple(first.shape)}."
                )
            x[position] = features
            y[position] = label
    if not x.is_floating_point():
        raise ValueError(f"the inputs of {name} are {x.dtype}. Convert them with .float().")
    check_inputs(x)
    return x, class_indices(y, len(x))


def _example(dataset: Dataset, row: int, name: str) -> tuple[Tensor, Tensor]:
    example = dataset[row]
    if not isinstance(example, tuple | list) or len(example) != 2:
        raise ValueError(f"each example of {name} must be a pair (x, y).")
    try:
        return torch.as_tensor(example[0]).detach(), torch.as_tensor(example[1])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"each example of {name} must be a tensor and a class index, not a "
            f"{type(example[0]).__name__} and a {type(example[1]).__name__}."
        ) from error


def origins(dataset: Any) -> list[tuple[int, int]]:
    """For each example, the data set and the row that it comes from, seen through any views."""
    if isinstance(dataset, Subset):
        whole = origins(dataset.dataset)
        return [whole[int(row)] for row in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [origin for part in dataset.datasets for origin in origins(part)]
    return [(id(dataset), row) for row in range(len(dataset))]
