"""What a network is known to have seen. The record hangs on each of its layers.

So it travels through wrappers, slices, copies and pickles, but not through a bare state dict.
"""

import base64
import math
import warnings
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy.special import bdtrc, gammainccinv
from torch import Tensor, nn

from lightning_robust.networks.calling.references import reachable

_ATTRIBUTE = "_lightning_robust_history"
_FALSE_ALARM = 1e-4


@dataclass(frozen=True)
class Lesson:
    """Rows that weights were trained on.

    Attributes:
        rows: Their hashes, in base 64.
        discrete: Whether other rows could equal them by chance.
        source: The checksum of the whole data set that they came from.
        spared: The checksum of the part of it that was held out, if any.
    """

    rows: str
    discrete: bool
    source: int
    spared: int | None

    @staticmethod
    def encode(ids: Tensor) -> str:
        return base64.b64encode(ids.numpy().astype("<i8").tobytes()).decode()

    @property
    def ids(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.rows), "<i8")


@dataclass(frozen=True)
class History:
    """The rows that trained a network, and by name the size of each list it was picked from."""

    lessons: tuple[Lesson, ...] = ()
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
        return cls(tuple(Lesson(**lesson) for lesson in values["lessons"]), values["picks"])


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


def check_unseen(model: Any, ids: Tensor, *, allow_duplicates: bool = False) -> int:
    """`check_history` for any model. Only networks carry a record."""
    return check_history(history_of(model), ids, allow_duplicates)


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
    own = checksum(ids)
    for lesson in history.lessons:
        trained = lesson.ids
        hits = int(np.isin(ids.numpy(), trained).sum())
        if hits == 0 or own == lesson.spared:
            continue
        found = f"the network was trained on {hits} of the {len(ids)} rows that are to certify it"
        same_data = lesson.source in (own, source) or own == checksum(trained)
        natural = lesson.discrete or allow_duplicates
        if same_data or not natural or _beyond_chance(ids.numpy(), trained):
            raise ValueError(
                f"{found}, which voids the bound. Use rows that it has not seen, such as the same "
                "split's bound_set for a prior, or start from a fresh network. If a few rows are "
                "equal by chance, pass allow_duplicates=True."
            )
        if not allow_duplicates:
            warnings.warn(
                f"{found}, or on equal ones. In such data that can be chance; if it is, pass "
                "allow_duplicates=True. If it is not, the bound is void.",
                stacklevel=4,
            )
    return history.candidates


def _beyond_chance(ids: np.ndarray, trained: np.ndarray) -> bool:
    """By Good and Turing, a new row equals one that was seen once with a chance of 2 N₂ / n."""
    values, counts = np.unique(trained, return_counts=True)
    hits = int(np.isin(ids, values[counts == 1]).sum())
    chance = 2 * gammainccinv((counts == 2).sum() + 1, _FALSE_ALARM) / len(trained)
    return hits > 0 and chance < 1 and bdtrc(hits - 1, len(ids), chance) < _FALSE_ALARM
