"""Refuse training sets whose examples are visibly not independent draws."""

import math
import warnings

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_robust.data.tensors import origins, read
from lightning_robust.threat.randomness import content_ids

_REREAD_ROWS = 10_000
_ENOUGH_ROWS = 30
_SAMPLED_ROWS, _SAMPLED_FEATURES = 5000, 1000
_NEARLY_EQUAL = 4  # features: two one-hot columns
_TOLERATED_SHARE = 0.01


def read_sample(dataset: Dataset, name: str, *, allow_duplicates: bool) -> tuple[Tensor, Tensor]:
    """Read a data set that a bound is to count as one fixed sample of independent examples."""
    x, y = read(dataset, name)
    sources = origins(dataset)
    if repeats := len(sources) - len(set(sources)):
        raise ValueError(
            f"{name} serves {repeats} of its rows more than once, so S would overlap S′ and m "
            "would be overcounted. Do not oversample it."
        )
    for rows in torch.arange(len(y)).split(_REREAD_ROWS):
        again_x, again_y = read(dataset, name, rows.tolist())
        if not (torch.equal(again_x, x[rows]) and torch.equal(again_y, y[rows])):
            raise ValueError(
                f"{name} changes between reads, so it is not one fixed sample. Remove its random "
                "transforms; PacBayesDataModule's augment= applies them to S′ alone."
            )
    if not allow_duplicates:
        _check_no_copies(x, name)
    return x, y


def _check_no_copies(x: Tensor, name: str) -> None:
    ids, order = content_ids(x).sort()
    _, counts = ids.unique_consecutive(return_counts=True)
    distinct = order[counts.cumsum(0) - 1]
    copies = len(x) - len(distinct)
    if copies == 0:
        return
    rows = x.reshape(len(x), -1)
    rows = rows[:, :: math.ceil(rows.shape[1] / _SAMPLED_FEATURES)]
    chance = _could_be_chance(rows[distinct[counts > 1][:100]], rows[distinct[:_SAMPLED_ROWS]])
    many = copies > _TOLERATED_SHARE * len(x)
    verdict = "" if chance else ", which is no chance in such data"
    message = (
        f"{copies} rows of {name} equal others{verdict}. "
        "If they are copies, as from oversampling, S overlaps S′ and the bound is void: drop them. "
        "If they are independent draws, pass allow_duplicates=True."
    )
    if many and not chance:
        raise ValueError(message)
    if many or not chance:
        warnings.warn(message, stacklevel=4)


def _could_be_chance(repeated: Tensor, distinct: Tensor) -> bool:
    """Where independent rows coincide, no feature is continuous, and other rows nearly coincide."""
    if len(distinct) < _ENOUGH_ROWS:
        return True
    sample = distinct[:1000]
    all_differ = (sample.sort(0).values.diff(dim=0) != 0).all(0)
    if (all_differ & (sample != sample.round()).any(0)).any():
        return False
    differing = torch.cdist(repeated.float(), distinct.float(), p=0)
    return bool(differing.where(differing > 0, torch.inf).amin(1).median() <= _NEARLY_EQUAL)
