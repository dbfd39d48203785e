"""Class indices from labels as people keep them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.printing import counted

# Soft labels may have been rounded to half precision.
_SUM_TOLERANCE = 0.02
_LARGEST_INDEX = 2**53


def class_indices(y: Any, count: int | None = None, *, allow_ties: bool = False) -> Tensor:
    """(N,), int64: from indices of any numeric type, a column, or one-hot or soft labels.

    A soft label stands for its likeliest class, and a single one is the probability of class 1.

    Args:
        y: A tensor, whose device is kept, or anything that NumPy reads.
        count: The number of examples, if it is known.
        allow_ties: Take the first of several likeliest classes, where no figure depends on it.

    >>> class_indices([[0.9, 0.1], [0.0, 1.0]])
    tensor([0, 1])
    """
    labels = _as_tensor(y)
    if labels.ndim not in (1, 2) or labels.shape[1:] == (0,):
        raise ValueError(
            "labels must be class indices of shape (N,) or (N, 1), or one-hot or soft labels of "
            f"shape (N, C), but have shape {tuple(labels.shape)}."
        )
    if count is not None and len(labels) != count:
        raise ValueError(
            f"got {counted(count, 'input')} but {counted(len(labels), 'label')}. Give one class "
            "index for each example."
        )
    if labels.is_floating_point() and not labels.isfinite().all():
        raise ValueError("the labels hold NaN or infinity. Remove those examples.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        return _likeliest(labels.float(), allow_ties)
    labels = labels.reshape(len(labels))
    if labels.is_floating_point():
        if (labels != labels.round()).any():
            return _likelier_of_two(labels, allow_ties)
        if (labels > _LARGEST_INDEX).any():
            raise ValueError(
                f"labels must be class indices 0…C−1, but one is {labels.max():g}. "
                "Renumber them with np.unique(y, return_inverse=True)[1]."
            )
    labels = labels.long()
    if (labels < 0).any():
        raise ValueError(
            f"labels must be class indices 0…C−1, but the lowest is {int(labels.min())}. "
            "For ±1 labels, pass y > 0."
        )
    return labels


def _as_tensor(y: Any) -> Tensor:
    if y.is_complex() if isinstance(y, Tensor) else np.iscomplexobj(y):
        raise ValueError("the labels must be real numbers, but are complex.")
    if isinstance(y, Tensor):
        return y.detach()
    try:
        return torch.from_numpy(np.array(y, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the labels must be class indices 0…C−1: {error}.") from None


def _likeliest(shares: Tensor, allow_ties: bool) -> Tensor:
    if (shares < 0).any() or ((shares.sum(1) - 1).abs() > _SUM_TOLERANCE).any():
        raise ValueError(
            f"labels of shape {tuple(shares.shape)} must be one-hot or soft, with each row summing "
            "to 1. An example can have only one class."
        )
    highest, classes = shares.max(1)
    if not allow_ties and len(tied := ((shares == highest[:, None]).sum(1) > 1).nonzero()):
        raise ValueError(
            f"soft label {int(tied[0])} has several likeliest classes. Pass class indices instead."
        )
    return classes


def _likelier_of_two(shares: Tensor, allow_ties: bool) -> Tensor:
    if ((shares < 0) | (shares > 1)).any() or (not allow_ties and (shares == 0.5).any()):
        raise ValueError(
            "labels must be whole numbers 0…C−1, or probabilities of class 1 other than 0.5, but "
            "some are other fractions."
        )
    return (shares > 0.5).long()
