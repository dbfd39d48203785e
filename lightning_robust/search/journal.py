"""The file in which a long run keeps its evidence, so that a later call can go on from it."""

import glob
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path

import numpy as np

from lightning_robust.core.ranks import Ranks
from lightning_robust.results.storage import read_record, write_record

KIND = "resume file"
FORMAT = 1
_LEAST_PAUSE = 1.0
# Writing takes at most a twentieth of the time, however large the file grows.
_PAUSE_PER_SECOND_WRITTEN = 20
_WITNESS_FIELDS = ("witness_positions", "witnesses")


@dataclass(frozen=True, kw_only=True)
class Entries:
    """The evidence on some examples, by their places in the data set. See `Evidence`."""

    positions: np.ndarray = field(default_factory=partial(np.zeros, 0, np.int64))
    lower: np.ndarray = field(default_factory=partial(np.zeros, 0))
    solved: np.ndarray = field(default_factory=partial(np.zeros, 0, bool))
    margins: np.ndarray = field(default_factory=partial(np.zeros, 0))
    methods: np.ndarray = field(default_factory=partial(np.zeros, 0, object))
    seconds: np.ndarray = field(default_factory=partial(np.zeros, 0))
    witness_positions: np.ndarray = field(default_factory=partial(np.zeros, 0, np.int64))
    witnesses: np.ndarray = field(default_factory=partial(np.zeros, (0, 0)))

    def where(self, chosen: np.ndarray) -> "Entries":
        """The entries that a mask picks, with their witnesses."""
        with_witness = np.isin(self.witness_positions, self.positions[chosen])
        return Entries(
            **{
                name: values[with_witness if name in _WITNESS_FIELDS else chosen]
                for name, values in vars(self).items()
            }
        )

    def updated(self, newer: "Entries") -> "Entries":
        """Both, with `newer` counting where they hold the same example."""
        older = self.where(~np.isin(self.positions, newer.positions))
        columns = {}
        for column in fields(self):
            parts = [getattr(older, column.name), getattr(newer, column.name)]
            columns[column.name] = np.concatenate(
                [part for part in parts if len(part)] or parts[:1]
            )
        return Entries(**columns)


class Journal:
    """A resume file. Under DDP each further rank writes a file beside it, until the call ends.

    Args:
        path: The file. It is created if it does not exist.
        question: By name, the fingerprints of all that the answer depends on. A file with other
            fingerprints is refused.
        ranks: The processes that share the work. All of them must make each call but `lookup`,
            `follow` and `save_if_due`.
    """

    def __init__(self, path: str | Path, question: Mapping[str, str], ranks: Ranks) -> None:
        self._path = Path(path)
        self._question = dict(question)
        self._ranks = ranks
        self._own_path = Path(f"{path}.rank{ranks.rank}") if ranks.rank else self._path
        self._current: Callable[[], Entries] = Entries
        self._entries = Entries()
        self._void = False
        # Ranks on other machines see other files.
        self._merge(ranks.run(self._read_all))

    def lookup(self, positions: np.ndarray) -> Entries:
        """What is known about these examples. The result's positions are places in `positions`."""
        self._collect()
        found = self._entries.where(np.isin(self._entries.positions, positions))
        order = np.argsort(positions)
        return replace(
            found,
            positions=order[np.searchsorted(positions[order], found.positions)],
            witness_positions=order[np.searchsorted(positions[order], found.witness_positions)],
        )

    def follow(self, current: Callable[[], Entries]) -> None:
        """From now on, save what this function gives. Call `lookup` first."""
        self._current = current

    def void_proofs(self) -> None:
        """Forget every proof, those of earlier calls too, and save none from now on."""
        self._void = True
        self.save()

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        start = time.monotonic()
        self._collect()
        values = {"question": self._question, "void": self._void, "entries": vars(self._entries)}
        write_record(self._own_path, KIND, FORMAT, values)
        pause = _PAUSE_PER_SECOND_WRITTEN * (time.monotonic() - start)
        self._due = time.monotonic() + max(_LEAST_PAUSE, pause)

    def close(self) -> None:
        """Leave one file with the evidence of all ranks."""
        self._collect()
        self._current = Entries
        self._merge(self._ranks.gather([(self._entries, self._void)]))
        self._ranks.run(self._remove_rank_files)

    def _collect(self) -> None:
        entries = self._entries.updated(self._current())
        if self._void:
            count = len(entries.positions)
            entries = replace(
                entries,
                lower=np.zeros(count),
                solved=np.zeros(count, bool),
                margins=np.full(count, math.nan),
                methods=np.full(count, "none", object),
            )
        self._entries = entries

    def _merge(self, of_ranks: list[list[tuple[Entries, bool]]]) -> None:
        """For each example, the entry that has had the most time is the latest."""
        for entries, void in (part for parts in of_ranks for part in parts):
            size = 1 + max(entries.positions.max(initial=0), self._entries.positions.max(initial=0))
            progress = np.full((3, size), -math.inf)
            progress[:, self._entries.positions] = _progress(self._entries)
            ahead = np.any(_progress(entries) > progress[:, entries.positions], axis=0)
            self._entries = self._entries.updated(entries.where(ahead))
            self._void |= void
        self._ranks.run(self.save)

    def _read_all(self) -> list[tuple[Entries, bool]]:
        paths = [self._path] if self._path.exists() else []
        return [self._read(path) for path in paths + self._rank_files()]

    def _read(self, path: Path) -> tuple[Entries, bool]:
        values = read_record(path, KIND, FORMAT)
        saved = values["question"]
        others = [name for name, value in self._question.items() if saved.get(name) != value]
        if others:
            raise ValueError(
                f"{path} belongs to a run with another {' and '.join(others)}, so this call cannot "
                "go on from it. Pass another file as resume=, or delete that one."
            )
        return Entries(**values["entries"]), values["void"]

    def _rank_files(self) -> list[Path]:
        found = self._path.parent.glob(f"{glob.escape(self._path.name)}.rank*")
        return sorted(path for path in found if path.suffix.removeprefix(".rank").isdigit())

    def _remove_rank_files(self) -> None:
        for path in self._rank_files():
            path.unlink(missing_ok=True)


def _progress(entries: Entries) -> np.ndarray:
    """(3, n): measures that only grow as an example is worked on."""
    refuted = np.isin(entries.positions, entries.witness_positions)
    return np.stack([entries.seconds, entries.lower, refuted])
