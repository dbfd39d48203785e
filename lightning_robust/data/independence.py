"""Refuse training sets whose examples are visibly not independent draws."""

import warnings

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_robust.attacks.randomness import content_ids
from lightning_robust.data.tensors import origins, read

_REREAD_ROWS = 10_000
_ENOUGH_ROWS = 30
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
    """Equal rows are natural in discrete data. With a continuous feature, they are copies."""
    ids, order = content_ids(x).sort()
    first = order[torch.cat([torch.tensor([True]), ids[1:] != ids[:-1]])]
    copies = len(x) - len(first)
    if copies == 0 or len(first) < _ENOUGH_ROWS:
        return
    sample = x[first[:1000]].reshape(min(1000, len(first)), -1)
    all_differ = (sample.sort(0).values.diff(dim=0) != 0).all(0)
    if not (all_differ & (sample != sample.round()).any(0)).any():
        return
    message = (
        f"{copies} rows of {name} are copies of others, in continuous data, so S overlaps S′ "
        "or counts examples twice. Drop the copies or, if they are independent draws, pass "
        "allow_duplicates=True."
    )
    if copies > _TOLERATED_SHARE * len(x):
        raise ValueError(message)
    warnings.warn(message, stacklevel=4)
