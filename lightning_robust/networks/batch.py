"""A network on a batch of any size, and the witnesses that its own predictions have confirmed."""

import math
import warnings

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import ContradictionError, RoundingWarning
from lightning_robust.core.progress import progress_bar
from lightning_robust.networks.calling.checks import is_correct
from lightning_robust.networks.calling.sizes import values_per_example
from lightning_robust.networks.calling.target import BatchNet, Net, Target
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.networks.verification.task import Task
from lightning_robust.search.model import Adversary
from lightning_robust.threat import Threat, check_inputs
from lightning_robust.threat.region import Normalization, Region

# A randomised network is judged by its mean logits over this many calls.
JUDGING_CALLS = 16
_CHUNK_VALUES = 2**25
_CHUNK_EXAMPLES = 1024
# Under a time budget the clock is read between chunks, so they are smaller.
_TIMED_VALUES = 2**21


class NetworkBatch:
    """Examples, and what the network makes of them. `correct` and `predicted` are on the CPU."""

    def __init__(self, net: Net, x: Tensor, y: Tensor) -> None:
        if not x.is_floating_point():
            raise TypeError(f"inputs must be a floating-point tensor, not {x.dtype}. Convert them.")
        check_inputs(x)
        self.x, self.target = x, Target.of(net, x, y)
        self.y, self._calls = self.target.y, 1
        self.values = (
            values_per_example(lambda p, rows: self.target[rows].logits(p), x) if len(x) else 1
        )
        self.correct = torch.zeros(len(x), dtype=torch.bool)
        self.predicted = torch.zeros(len(x), dtype=torch.int64)
        for rows in self.chunks(torch.arange(len(x))):
            logits, random = self.target[rows].inspect(x[rows])
            if random:
                self._calls = JUDGING_CALLS
                logits = self.logits(rows, x[rows])
            self.correct[rows] = is_correct(logits, self.y[rows]).cpu()
            self.predicted[rows] = logits.argmax(1).cpu()

    def chunks(self, rows: Tensor, timed: bool = False) -> tuple[Tensor, ...]:
        size = (_TIMED_VALUES if timed else _CHUNK_VALUES) // self.values
        return rows.split(max(1, min(_CHUNK_EXAMPLES, size))) if len(rows) else ()

    def logits(self, rows: Tensor, points: Tensor) -> Tensor:
        return self.target[rows].mean_logits(points, self._calls)

    def attacked(self, attack: Adversary, rows: Tensor) -> Tensor:
        net = self.target.net
        part = net.on_rows(rows.to(self.x.device)) if isinstance(net, BatchNet) else net
        return attack(part, self.x[rows], self.y[rows])


class Witnesses:
    """For each example the nearest point of its region that the network is known to get wrong.

    Attributes:
        points: Like the inputs, and equal to them where there is no witness.
        distances: (N,), float64, on the CPU: infinite where there is none.
    """

    def __init__(
        self, batch: NetworkBatch, threat: Threat, normalized: Normalization | None
    ) -> None:
        self.batch, self.normalized = batch, normalized
        self.region, self.points = Region(batch.x, threat, normalized), batch.x.clone()
        self.distances = torch.where(batch.correct, math.inf, 0).double()

    @property
    def refuted(self) -> Tensor:
        return self.distances.isfinite()

    def attack(
        self, attack: Adversary, deadline: Deadline, progress: bool, rows: Tensor | None = None
    ) -> Tensor:
        """(N,), bool: the examples that are misclassified, or that this attack refutes."""
        refuted = ~self.batch.correct
        rows = torch.arange(len(refuted)) if rows is None else rows
        with progress_bar("Attacking", len(rows), progress) as advance:
            for part in self.batch.chunks(rows, timed=deadline.timed):
                if deadline.expired:
                    break
                refuted[part] |= self.keep(part, self.batch.attacked(attack, part))
                advance(len(part))
        return refuted

    def keep(self, rows: Tensor, points: Tensor) -> Tensor:
        """Say which of these points of the region are errors, and keep the nearer ones."""
        wrong = ~is_correct(self.batch.logits(rows, points), self.batch.y[rows]).cpu()
        distances = self.region[rows].distances(points.flatten(1)).cpu()
        distances = distances.clamp(max=self.region.threat.radius)
        nearer = wrong & (distances < self.distances[rows])
        self.points[rows[nearer]] = points[nearer].view(-1, *self.region.shape)
        self.distances[rows[nearer]] = distances[nearer]
        return wrong

    def offer(self, row: int, point: Tensor) -> bool:
        """Try a verifier's guess, after projecting it into the region."""
        rows = torch.tensor([row])
        with torch.no_grad():
            region = self.region[rows]
            return bool(self.keep(rows, region.project(point[None].to(region.center.device))))

    def reconcile(self, prover: Prover, task: Task, clashes: Tensor) -> Tensor:
        """Drop the witnesses against proofs that rounding explains, and raise on any other."""
        for row in clashes.nonzero()[:, 0].tolist():
            if not prover.exactly_right(task, row, self.points[row]):
                raise ContradictionError(
                    f"example {row} was proved ({prover.name}) under {self.region.threat}, but an "
                    "attack found an error there"
                )
        if clashes.any():
            warnings.warn(
                f"{int(clashes.sum())} example(s) are robust in exact arithmetic, but the "
                "network's own rounding misclassifies a point near them. They count as undecided. "
                "Run the network in higher precision, or centre its inputs.",
                RoundingWarning,
                stacklevel=2,
            )
            self.points[clashes], self.distances[clashes] = self.batch.x[clashes], math.inf
        return clashes
