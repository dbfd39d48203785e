"""One open example: what must be shown, and what the searches have found so far."""

import math

import torch
from torch import Tensor

from lightning_robust.networks.verification.branch.duality import BARELY
from lightning_robust.networks.verification.linear.examples import Batch


class Problem:
    """Each group must have a positive row. Rows that always hold are left out.

    Args:
        batch: The example alone.
        margins: (G,). The bounds that are proved already.
        threshold: What a margin must exceed. The offsets have it taken off.
        memory: The bytes that a search on it may take.

    Attributes:
        weights, offsets, groups: (R, C), (R,) and (R,), on the enclosure's device.
        room: The share of its usual size that a batch may have. It falls when memory runs out.
        suspect: A point at which the program breaks the specification, until it is judged.
    """

    def __init__(self, batch: Batch, margins: Tensor, threshold: float, memory: int) -> None:
        self.memory = memory
        self.program = batch.program
        self.enclosure = batch.enclosure
        self._threshold = threshold * (1 + 1e-9) + BARELY
        rows = batch.output_rows()
        self.margins = margins.to(rows.offsets, copy=True)
        needed = self.margins[rows.groups] <= 0
        self.weights = rows.weights[0, needed]
        self.offsets = rows.offsets[0, needed] - threshold * (1 + 2e-9)
        self.groups = rows.groups[needed]
        self.suspect: Tensor | None = None
        self.room = 1.0
        self._alarm = 0.0
        self._suspect_margin = 0.0

    @property
    def is_proved(self) -> bool:
        return bool((self.margins > 0).all())

    @property
    def is_decided(self) -> bool:
        return self.suspect is not None or self.is_proved

    def findings(self) -> Tensor:
        """(G,): bounds on the margins, with the threshold not yet taken off."""
        return self.margins.where(self.margins <= 0, self.margins.clamp(min=self._threshold))

    def best_of_groups(self, values: Tensor) -> Tensor:
        """(B, G) from (B, R). A group that was proved from the start is infinite."""
        best = values.new_full((len(values), len(self.margins)), math.inf)
        groups = self.groups.expand_as(values)
        return best.scatter_reduce(1, groups, values, "amax", include_self=False)

    def raise_rows(self, bounds: Tensor) -> None:
        self.margins.scatter_reduce_(0, self.groups, bounds, "amax")

    def raise_group(self, group: int, bound: float) -> None:
        self.margins[group] = self.margins[group].clamp(min=bound)

    def worst_group(self, among: Tensor) -> int | None:
        least, place = self.margins[among].min(0)
        return int(among[place]) if least <= 0 else None

    def rows_of_worst_groups(self, count: int) -> Tensor:
        """The rows of the open groups, or of as many of the worst ones."""
        worst = self.margins.topk(min(count, int((self.margins <= 0).sum())), largest=False)
        return torch.isin(self.groups, worst.indices).nonzero()[:, 0]

    def look_at(self, points: Tensor) -> bool:
        """Whether one of these inputs (B, d) of the network becomes the suspect."""
        values = self.program.outputs_at(points) @ self.weights.T + self.offsets
        least, place = self.best_of_groups(values).amin(1).nan_to_num(math.inf).min(0)
        if not least <= self._alarm:
            return False
        self.suspect = points[place].cpu()
        self._suspect_margin = float(least)
        return True

    def acquit(self) -> None:
        """The real network disagreed about the suspect, so wait for a clearer one."""
        self.suspect = None
        self._alarm = 2 * self._suspect_margin - 1e-6
