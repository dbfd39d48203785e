"""The verdicts of one dataloader under one threat, gathered over batches and over ranks."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_robust.results.joining import joined
from lightning_robust.results.radii import Radii
from lightning_robust.results.verdicts import Verdicts

SHOWN_WITNESSES = 6
# Witnesses are as large as the data, so beyond this an evaluation keeps none.
MAX_WITNESS_BYTES = 2**28

# A clean image and its witness in raw units, the label, and the prediction at the witness.
Picture = tuple[Tensor, Tensor, int, int]


@dataclass
class Tally:
    """The batches so far, each with its examples' places in the data set.

    Attributes:
        room: How many more bytes of witnesses it may keep.
    """

    room: float = MAX_WITNESS_BYTES
    places: list[Tensor] = field(default_factory=list)
    batches: list[Verdicts] = field(default_factory=list)
    brackets: list[Radii] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)

    def add(self, places: Tensor, verdicts: Verdicts, radii: Radii | None) -> None:
        had_room = self.room >= 0
        self.room -= verdicts.witness.nbytes
        if had_room and self.room < 0:
            self.batches = [replace(batch, witness=None) for batch in self.batches]
        self.places.append(places)
        self.batches.append(verdicts if self.room >= 0 else replace(verdicts, witness=None))
        if radii is not None:
            self.brackets.append(replace(radii, witness=torch.empty(len(radii), 0)))

    def merge(self, other: "Tally") -> None:
        self.places += other.places
        self.batches += other.batches
        self.brackets += other.brackets
        self.show(other.pictures)

    def show(self, pictures: list[Picture]) -> None:
        """Keep the first few pictures of one size."""
        both = self.pictures + pictures
        self.pictures = [p for p in both if p[0].shape == both[0][0].shape][:SHOWN_WITNESSES]

    def verdicts(self) -> Verdicts:
        """All the verdicts, in the data set's order."""
        return joined(self.batches, self._order())

    def radii(self) -> Radii | None:
        """All the radii, if any were asked for, without their witnesses."""
        return joined(self.brackets, self._order()) if self.brackets else None

    def _order(self) -> Tensor:
        return torch.cat(self.places).argsort(stable=True)
