"""Refuse data sets whose examples are visibly not independent draws."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_robust.core.printing import counted
from lightning_robust.data.near_copies import (
    share_of_clear_copies,
    share_of_doubtful_copies,
    sketch,
)
from lightning_robust.data.tensors import origins, read
from lightning_robust.threat.randomness import content_ids

_CHUNK_VALUES = 2**23
_ENOUGH_ROWS = 30
_SAMPLED_ROWS = 5000
_SAMPLED_FEATURES = 1000
_SKETCHED_ROWS = 200_000
_NEARLY_EQUAL = 4  # features: two one-hot columns
_TOLERATED_SHARE = 0.01


class Survey:
    """What the checks of independence need from a sample, gathered chunk by chunk."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._count = 0
        self._ids: list[Tensor] = []
        self._sketches: list[Tensor] = []
        self._first_rows: list[Tensor] = []

    def add(self, x: Tensor) -> "Survey":
        """Take in the next rows."""
        for part in x.detach().cpu().split(_chunk_rows(x)):
            chunk = part.nan_to_num(0.0)
            self._ids.append(row_ids(chunk))
            if self._count < _SKETCHED_ROWS:
                self._sketches.append(sketch(chunk))
            if self._count < _SAMPLED_ROWS:
                rows = chunk.reshape(len(chunk), -1)[: _SAMPLED_ROWS - self._count]
                stride = math.ceil(rows.shape[1] / _SAMPLED_FEATURES)
                self._first_rows.append(rows[:, ::stride].clone())
            self._count += len(chunk)
        return self

    @property
    def ids(self) -> Tensor:
        """(N,), int64: a hash of each row."""
        return torch.cat(self._ids)

    @property
    def discrete(self) -> bool:
        """Whether independent rows of such data could be equal by chance."""
        _, first, counts = np.unique(self.ids.numpy(), return_index=True, return_counts=True)
        rows = torch.cat(self._first_rows)
        kept = first < len(rows)
        distinct = rows[first[kept]]
        repeated = rows[first[kept & (counts > 1)]]
        return _could_be_chance((repeated if len(repeated) else distinct)[:100], distinct)

    def check(self, *, allow_duplicates: bool, pays_for_copies: bool = False) -> int:
        """Refuse equal rows and near copies that are no chance, and warn of doubtful ones.

        A caller that `pays_for_copies` may have a few such equal rows, and gets their number.
        """
        if allow_duplicates:
            return 0
        first = np.unique(self.ids.numpy(), return_index=True)[1]
        copies = self._count - len(first)
        unpaid = self._check_copies(copies, pays_for_copies) if copies else 0
        sketches = torch.cat(self._sketches)
        distinct = sketches[first[first < len(sketches)]]
        clear = share_of_clear_copies(distinct)
        share = clear or share_of_doubtful_copies(distinct)
        message = (
            f"about {share:.0%} of the rows of {self._name} have near copies. If those are "
            "related, as augmented copies or one patient's rows are, the bound is void: pass "
            "groups=, with one id for all the rows that are related. If they are independent, "
            "pass allow_duplicates=True."
        )
        if clear:
            raise ValueError(message)
        if share:
            warnings.warn(message, stacklevel=3)
        return unpaid

    def _check_copies(self, copies: int, pays: bool) -> int:
        many = copies > _TOLERATED_SHARE * self._count
        chance = self.discrete
        if pays and not (many or chance):
            return copies
        verdict = "" if chance else ", which is no chance in such data"
        message = (
            f"{self._name} holds {counted(copies, 'row')} equal to others{verdict}. Copies, as "
            "from oversampling, void the bound: drop them, or pass groups=. If the rows are "
            "independent draws, pass allow_duplicates=True."
        )
        if not chance:
            raise ValueError(message)
        if many:
            warnings.warn(message, stacklevel=4)
        return 0


def row_ids(x: Tensor) -> Tensor:
    """(N,), int64: a hash of each row, in which a missing value counts as 0."""
    return content_ids(x.nan_to_num(0.0))


def check_no_repeats(dataset: Dataset, name: str) -> None:
    """Refuse a `Subset` or `ConcatDataset` that serves a row twice."""
    sources = origins(dataset)
    repeats = len(sources) - len(set(sources))
    if repeats:
        raise ValueError(
            f"{name} serves {repeats} of its rows more than once, so they are no independent "
            "draws. Do not oversample it."
        )


def read_fixed(dataset: Dataset, name: str, rows: list[int] | None = None) -> tuple[Tensor, Tensor]:
    """Read some rows, or all, and refuse them if a second read gives others."""
    x, y = read(dataset, name, rows)
    places = torch.arange(len(y)) if rows is None else torch.tensor(rows)
    for part in torch.arange(len(y)).split(_chunk_rows(x)):
        again_x, again_y = read(dataset, name, places[part].tolist())
        if not (torch.equal(again_x, x[part]) and torch.equal(again_y, y[part])):
            raise ValueError(
                f"{name} changes between reads, so it is not one fixed sample. Remove its random "
                "transforms; PacBayesDataModule's augment= applies them to S′ alone."
            )
    return x, y


def read_sample(dataset: Dataset, name: str, *, allow_duplicates: bool) -> tuple[Tensor, Tensor]:
    """Read a data set that a bound is to count as one fixed sample of independent examples."""
    x, y = read_fixed(dataset, name)
    check_no_repeats(dataset, name)
    Survey(name).add(x).check(allow_duplicates=allow_duplicates)
    return x, y


def _chunk_rows(x: Tensor) -> int:
    return max(1, _CHUNK_VALUES // max(1, math.prod(x.shape[1:])))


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
