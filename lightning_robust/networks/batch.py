"""A network on a batch of any size, and the attacks and proofs that fill its evidence."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import ContradictionError, NoProofError
from lightning_robust.core.progress import progress_bar
from lightning_robust.networks.calling.checks import check_clean_outputs
from lightning_robust.networks.calling.deployed import deployed
from lightning_robust.networks.calling.outputs import Use
from lightning_robust.networks.calling.sizes import values_per_example
from lightning_robust.networks.calling.target import BatchNet, Net, Target, read_as, used_for
from lightning_robust.networks.verification.prover import Prover, RecordedCopy
from lightning_robust.networks.verification.task import Progress, Task
from lightning_robust.search.evidence import Evidence
from lightning_robust.search.model import Adversary, Search
from lightning_robust.threat import Threat, check_inputs
from lightning_robust.threat.boxes import attack_for_rows
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.threat.specification import KeepsLabel, Specification

# A randomised network is judged by its mean logits over this many calls.
JUDGING_CALLS = 16
_CHUNK_VALUES = 2**25
_CHUNK_EXAMPLES = 1024
# Under a time budget the clock is read between chunks, so they are smaller.
_TIMED_VALUES = 2**21
# Normalised inputs can put a point on the region's edge this far, relatively, beyond the radius.
_EDGE_ROUNDING = 1e-9


class NetworkBatch:
    """Examples, and what the network makes of them. `correct` and `predicted` are on the CPU."""

    def __init__(self, net: Net, x: Tensor, y: Specification | Tensor) -> None:
        if not x.is_floating_point():
            raise TypeError(f"inputs must be a floating-point tensor, not {x.dtype}. Convert them.")
        check_inputs(x)
        self.x = x
        self.target = Target.of(used_for(read_as(net), Use.ANSWERS), x, y)
        self.specification = self.target.specification
        self.correct = torch.zeros(len(x), dtype=torch.bool)
        self.predicted = torch.zeros(len(x), dtype=torch.int64)
        self._calls = 1
        self._values = 1
        if len(x) == 0:
            return
        self._values = values_per_example(lambda points, rows: self.target[rows].logits(points), x)
        every_row = torch.arange(len(x))
        first = self.chunks(every_row, timed=True)[0]
        _, is_random = self.target[first].inspect(x[first])
        if is_random:
            self._calls = JUDGING_CALLS
        for rows in self.chunks(every_row):
            logits = self.logits(rows, x[rows])
            specification = self.specification[rows]
            check_clean_outputs(logits, specification)
            self.correct[rows] = specification.is_met(logits).cpu()
            self.predicted[rows] = logits.argmax(1).cpu()

    @property
    def labels(self) -> np.ndarray:
        """The classes that results are broken down by. Without labels there is just one."""
        if isinstance(self.specification, KeepsLabel):
            return self.specification.labels
        return np.zeros(len(self.x), np.int64)

    def chunks(self, rows: Tensor, timed: bool = False) -> tuple[Tensor, ...]:
        size = (_TIMED_VALUES if timed else _CHUNK_VALUES) // self._values
        return rows.split(max(1, min(_CHUNK_EXAMPLES, size))) if len(rows) else ()

    def logits(self, rows: Tensor, points: Tensor) -> Tensor:
        with deployed():
            return self.target[rows].mean_logits(points, self._calls)

    def attacked(self, attack: Adversary, rows: Tensor, deadline: Deadline) -> Tensor:
        net = self.target.net
        if isinstance(net, BatchNet):
            net = net.on_rows(rows.to(self.x.device))
        part = self.target[rows]
        wanted = part.y if isinstance(self.specification, KeepsLabel) else part.specification
        options: dict[str, Any] = {"deadline": deadline} if deadline.timed else {}
        attack = attack_for_rows(attack, self.x.shape[1:], rows)
        return attack(net, self.x[rows], wanted, **options)


class Inquiry:
    """One call's work on a batch. It is the `RealModel` that confirms the witnesses.

    Args:
        title: The model, as messages name it.
        must_prove: Raise where no proof can be made, and do not go on with the attack alone.

    Attributes:
        prover: None if proofs are not wanted, or have turned out to be impossible.
    """

    def __init__(
        self,
        batch: NetworkBatch,
        threat: Threat,
        normalized: Normalization | None,
        search: Search,
        title: str,
        must_prove: bool,
    ) -> None:
        self.batch = batch
        self.search = search
        self.title = title
        self.region = Region(batch.x, threat, normalized, lazy=True)
        self.prover: Prover | None = None
        self._must_prove = must_prove
        positions = None if search.positions is None else search.positions.numpy(force=True)
        self._task = Task.over(self.region, batch.specification, positions=positions)
        centers = self.region.center.numpy(force=True)
        self.evidence = Evidence(self, centers, batch.correct.numpy(), threat, search)

    def violates(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        wrong = np.zeros(len(rows), bool)
        for places, part, at in self._chunked(rows, points):
            met = self.batch.specification[part].is_met(self.batch.logits(part, at))
            wrong[places] = ~met.numpy(force=True)
        return wrong

    def distances(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        threat = self.region.threat
        found = np.zeros(len(rows))
        for places, part, at in self._chunked(rows, points):
            region = self.region[part]
            distances = region.distances(at).numpy(force=True)
            allowed = ((region.low <= at) & (at <= region.high)).all(1).numpy(force=True)
            if threat.norm == "l2":
                allowed &= distances <= threat.radius * (1 + _EDGE_ROUNDING)
            found[places] = np.where(allowed, np.minimum(distances, threat.radius), math.inf)
        return found

    def offer(self, rows: Tensor, points: Tensor) -> np.ndarray:
        """Say which of these points of the region are errors, and keep the nearer ones."""
        flat = points.reshape(len(rows), -1).to(self.region.center.dtype)
        return self.evidence.offer(rows.numpy(), flat.numpy(force=True))

    def witnesses(self) -> Tensor:
        """Like the inputs, on the CPU, and equal to them where there is no witness."""
        x = self.batch.x
        return torch.from_numpy(self.evidence.points).to(x.dtype).view(x.shape)

    def attack(
        self, attack: Adversary, rows: np.ndarray, deadline: Deadline
    ) -> tuple[int, np.ndarray]:
        """Returns how many of the rows it finished in time, and the rows that it broke."""
        finished = 0
        broken = [rows[:0]]
        with progress_bar("Attacking", len(rows), self.search.progress) as advance:
            for part in self.batch.chunks(torch.from_numpy(rows), deadline.timed):
                if deadline.expired:
                    break
                with self.evidence.timing(part.numpy()):
                    wrong = self.offer(part, self.batch.attacked(attack, part, deadline))
                broken.append(part.numpy()[wrong])
                if not deadline.expired:
                    finished += len(part)
                advance(len(part))
        return finished, np.concatenate(broken)

    @contextmanager
    def proving(self) -> Iterator[None]:
        """If the block finds that no proof can be made, none stands, and the attack goes on."""
        try:
            yield
        except (NoProofError, ContradictionError) as error:
            if isinstance(error, NoProofError) and not self._must_prove:
                self.prover = None
                self.evidence.give_up_proofs(error)
                return
            if self.search.journal is not None:
                self.search.journal.void_proofs()
            raise

    def engage(self, prover: Prover) -> None:
        """Take this prover, unless it refuses the network."""
        prover.check(self._task)
        self.prover = prover

    def prove(self, prover: Prover, rows: np.ndarray, deadline: Deadline) -> str:
        """Bound these rows at the threat's radius. Returns the tightest method that ran."""
        task = replace(
            self._task,
            rows=torch.from_numpy(rows),
            settled=torch.from_numpy(self.evidence.refuted),
            refutes=self._refuter(self.region),
            listener=self._listener(np.full(len(self.region), self.evidence.radius)),
            deadline=deadline,
            progress=self.search.progress,
        )
        return prover.solve(task).method

    def prove_at(
        self, prover: Prover, rows: np.ndarray, radii: np.ndarray, deadline: Deadline, effort: float
    ) -> np.ndarray:
        """(n,), bool: where these rows are proved, each at a radius of its own."""
        every_radius = np.zeros(len(self.region))
        every_radius[rows] = radii
        region = self.region.at(torch.from_numpy(every_radius))
        task = replace(
            self._task,
            enclose=lambda part, precision: region[part].enclosure(precision),
            rows=torch.from_numpy(rows),
            refutes=self._refuter(region),
            listener=self._listener(every_radius),
            deadline=deadline,
            effort=effort,
        )
        return prover.solve(task).proved.numpy()[rows]

    def reconcile(self) -> None:
        """Compare the graph with the network on every witness, and settle any clash."""
        evidence = self.evidence
        if self.prover is not None:  # The prover itself has compared the examples and regions.
            copy = RecordedCopy(self.prover, self._task)
            evidence.check_copy(copy, np.zeros(0, np.int64), evidence.centers[:0])
        evidence.reconcile()

    def _refuter(self, region: Region) -> Callable[[int, Tensor], bool]:
        """It tries a verifier's guess, after projecting it into the region."""

        def refutes(row: int, point: Tensor) -> bool:
            rows = torch.tensor([row])
            with torch.no_grad():
                inside = region[rows].project(point[None].to(region.center.device))
                return bool(self.offer(rows, inside)[0])

        return refutes

    def _listener(self, radii: np.ndarray) -> Callable[[Progress], None]:
        """It records each bound as it is found, with the time since the last one."""
        evidence = self.evidence
        last = time.monotonic()

        def listen(found: Progress) -> None:
            nonlocal last
            now = time.monotonic()
            evidence.seconds[found.rows] += (now - last) / max(1, len(found.rows))
            last = now
            # The network's own answer counts, so a misclassified example is never proved.
            correct = evidence.correct[found.rows]
            least = np.where(correct, found.least, np.minimum(found.least, 0))
            whole = radii[found.rows] == evidence.radius
            evidence.raise_margins(found.rows[whole], least[whole], found.method)
            proved = found.rows[found.proved & correct]
            evidence.prove(proved, radii[proved], found.method)

        return listen

    def _chunked(
        self, rows: np.ndarray, points: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Some places among these, with their rows, and their points on the device."""
        for chunk in self.batch.chunks(torch.arange(len(rows))):
            places = chunk.numpy()
            at = torch.from_numpy(points[places]).to(self.region.center)
            yield places, torch.from_numpy(rows[places]), at
