"""What a model is known to have seen. The record hangs on each layer of a module.

So it travels through wrappers, slices, copies and pickles, but not through a bare state dict.
"""

import base64
import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from scipy.special import bdtrc, gammainccinv
from torch import Tensor, nn

from lightning_robust.data.independence import Survey, row_ids
from lightning_robust.data.rows import as_numbers, column_names, in_chunks, indexable, take_columns
from lightning_robust.networks.calling.references import reachable
from lightning_robust.search.model import TrainingRows

_ATTRIBUTE = "_lightning_robust_history"
_FALSE_ALARM = 1e-4


@dataclass(frozen=True)
class TrainingSet:
    """Rows that a model was trained on.

    Attributes:
        rows: Their hashes, in base 64.
        discrete: Whether other rows could equal them by chance.
        source: The checksum of the whole data set that they came from.
        spared: The checksum of the part of it that was held out, if any.
        columns: Their columns' names, if they came in a frame.
    """

    rows: str
    discrete: bool
    source: int
    spared: int | None
    columns: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.columns is not None:  # JSON makes a list of them.
            vars(self)["columns"] = tuple(self.columns)

    @classmethod
    def of(cls, x: Any) -> "TrainingSet":
        """From rows in any container."""
        survey = Survey("the training set")
        for _, chunk in in_chunks(indexable(x)):
            survey.add(as_numbers(chunk))
        names = column_names(x)
        columns = tuple(names) if names and all(type(name) is str for name in names) else None
        return cls(cls.encode(survey.ids), survey.discrete, checksum(survey.ids), None, columns)

    @staticmethod
    def encode(ids: Tensor) -> str:
        return base64.b64encode(ids.numpy().astype("<i8").tobytes()).decode()

    @property
    def ids(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.rows), "<i8")


@dataclass(frozen=True)
class History:
    """The rows that trained a network, and by name the size of each list it was picked from."""

    lessons: tuple[TrainingSet, ...] = ()
    picks: dict[str, int] = field(default_factory=dict)

    @property
    def candidates(self) -> int:
        """The factor that its selection adds to T."""
        return math.prod(self.picks.values())

    def __or__(self, other: "History") -> "History":
        lessons = tuple(dict.fromkeys(self.lessons + other.lessons))
        return History(lessons, self.picks | other.picks)

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "History":
        return cls(tuple(TrainingSet(**lesson) for lesson in values["lessons"]), values["picks"])


def checksum(ids: Tensor | np.ndarray) -> int:
    """The same for the same rows in any order."""
    return int(np.asarray(ids).sum())


def remember(net: nn.Module, history: History) -> None:
    """Replace the network's record. Plain values, so that a pickled network needs none of ours."""
    values = asdict(history)
    for part in net.modules():
        # A layer without state may be shared with networks that never saw the data.
        if part is net or any(True for _ in part.parameters()) or any(True for _ in part.buffers()):
            vars(part)[_ATTRIBUTE] = values


def history_of(model: Any) -> History:
    """All that any part of the model has seen."""
    parts = reachable(model) if isinstance(model, nn.Module) else ()
    records = [vars(part).get(_ATTRIBUTE) for part in parts if isinstance(part, nn.Module)]
    history = History()
    for values in {id(record): record for record in records if record}.values():
        history |= History.from_values(values)
    return history


def remember_fit(module: nn.Module, x: Any) -> None:
    """Replace the module's record with the hashes of the rows that it was just fitted on."""
    remember(module, History((TrainingSet.of(x),)))


def stored_history(module: nn.Module) -> dict[str, Any]:
    """The module's record as plain values, for a checkpoint."""
    return asdict(history_of(module))


def restore_history(module: nn.Module, values: dict[str, Any] | None) -> None:
    """Replace the record with a checkpoint's, which may have none."""
    remember(module, History() if values is None else History.from_values(values))


class OverlapCheck:
    """Compares a sample, chunk by chunk, with all that a model is known to have been fitted on.

    Args:
        history: The model's record.
        kept: Rows that the model holds itself.
    """

    def __init__(self, history: History, kept: Sequence[TrainingRows]) -> None:
        self._candidates = history.candidates
        self._sets = [*history.lessons, *(TrainingSet.of(each.rows) for each in kept)]
        self._transforms = [*[None] * len(history.lessons), *(each.transform for each in kept)]
        self._ids: list[list[Tensor]] = [[] for _ in self._sets]

    def add(self, x: Any) -> None:
        """Take in the next rows, in the user's container."""
        for trained, transform, ids in zip(self._sets, self._transforms, self._ids, strict=True):
            rows = indexable(x if transform is None else transform(x))
            # A model that picks its columns by name takes them in any order, and among others.
            if trained.columns and set(trained.columns) <= set(column_names(rows) or ()):
                rows = take_columns(rows, trained.columns)
            ids.append(row_ids(as_numbers(rows)))

    def check(self, allow_duplicates: bool) -> int:
        """Refuse an overlap. Returns the factor that the model's selection adds to T."""
        for trained, ids in zip(self._sets, self._ids, strict=True):
            _check_disjoint(trained, torch.cat(ids), allow_duplicates)
        return self._candidates


def check_history(
    history: History, ids: Tensor, allow_duplicates: bool, source: int | None = None
) -> int:
    """Refuse rows that a network was trained on. Returns the factor that its selection adds to T.

    Args:
        history: The network's record.
        ids: The hashes of the rows that are to certify it, from a `Survey`.
        allow_duplicates: The user says that independent rows can be equal.
        source: The checksum of the data set that the rows are a part of.
    """
    for trained in history.lessons:
        _check_disjoint(trained, ids, allow_duplicates, source)
    return history.candidates


def _check_disjoint(
    trained: TrainingSet, ids: Tensor, allow_duplicates: bool, source: int | None = None
) -> None:
    own = checksum(ids)
    trained_ids = trained.ids
    hits = int(np.isin(ids.numpy(), trained_ids).sum())
    if hits == 0 or own == trained.spared:
        return
    found = f"the model was trained on {hits} of the {len(ids)} rows that are to certify it"
    refusal = (
        f"{found}, which voids the bound. Use rows that it has not seen, such as a test set or a "
        "prior's own bound_set, or train a fresh model without them."
    )
    same_data = trained.source in (own, source) or own == checksum(trained_ids)
    if same_data or _beyond_chance(ids.numpy(), trained_ids):
        raise ValueError(refusal)
    if allow_duplicates:
        return
    if not trained.discrete:
        raise ValueError(
            f"{refusal} If those rows are equal by chance, pass allow_duplicates=True."
        )
    warnings.warn(
        f"{found}, or on equal ones. In such data that can be chance; if it is, pass "
        "allow_duplicates=True. If it is not, the bound is void.",
        stacklevel=4,
    )


def _beyond_chance(ids: np.ndarray, trained: np.ndarray) -> bool:
    """By Good and Turing, a new row equals one that was seen once with a chance of 2 N₂ / n."""
    values, counts = np.unique(trained, return_counts=True)
    hits = int(np.isin(ids, values[counts == 1]).sum())
    chance = 2 * gammainccinv((counts == 2).sum() + 1, _FALSE_ALARM) / len(trained)
    return hits > 0 and chance < 1 and bdtrc(hits - 1, len(ids), chance) < _FALSE_ALARM
