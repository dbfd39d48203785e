"""The smoothed classifier as a `RealModel`: a witness is confirmed by a test on noisy copies.

A test's noise follows from the seed and the example's position, and its sample sizes are fixed.
So asking again about a point, as a resumed run does, replays the test and risks nothing new.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.smoothing.procedures import ABSTAIN, predict
from lightning_robust.smoothing.settings import Smoothing
from lightning_robust.smoothing.votes import NoisyBatch, Votes, count_classes
from lightning_robust.threat import Threat
from lightning_robust.threat.boxes import for_rows, require_a_box_each
from lightning_robust.threat.model import check_inputs
from lightning_robust.threat.region import Region
from lightning_robust.threat.specification import AboutClasses

# A chunk holds at most so many examples, and about so many input values.
_CHUNK_ROWS = 128
_CHUNK_VALUES = 2**21


class Examples:
    """All the examples of a call, from which noisy batches are made a chunk at a time.

    Attributes:
        classes: The number of the network's outputs.
        deadline: It ends the sampling of the batches that are made from now on.
    """

    def __init__(
        self,
        logits: Callable[[Tensor], Tensor],
        device: torch.device,
        x: Tensor,
        positions: Tensor | None,
        threat: Threat,
        settings: Smoothing,
    ) -> None:
        self.x = x
        self.settings = settings
        self.deadline = Deadline()
        self._logits = logits
        self._device = device
        self._positions = torch.arange(len(x)) if positions is None else positions.cpu()
        self._threat = threat
        check_inputs(x)  # All of them, since a deadline may leave some out of every batch.
        require_a_box_each(threat, x.shape[1:], len(x))
        self.classes = 0
        self.classes = count_classes(self.batch(np.arange(1)))

    def chunks(self, count: int) -> Iterator[slice]:
        size = int(np.clip(_CHUNK_VALUES // self.x[0].numel(), 1, _CHUNK_ROWS))
        return (slice(start, start + size) for start in range(0, count, size))

    def batch(self, rows: np.ndarray) -> NoisyBatch:
        threat = for_rows(self._threat, self.x.shape[1:], rows)
        return NoisyBatch(
            logits=self._logits,
            classes=self.classes,
            region=Region(self.x[rows].to(self._device), threat, self.settings.normalized),
            positions=self._positions[rows],
            settings=self.settings,
            deadline=self.deadline,
        )


class SmoothedAnswers:
    """Refutes an example wrongly with probability at most α, over all the points that it tests.

    Half of α goes to the example itself, and the attacks' points share the other half.

    Args:
        attempts: The most points, besides the example itself, that are tested around one example.

    Attributes:
        centers: (N, d). The examples, flat, in at least float32.
        asked: (N,), bool. The example itself was tested.
        right: (N,), bool. That test showed a winner that meets the specification.
    """

    title = "smoothed classifier"

    def __init__(self, examples: Examples, specification: AboutClasses, attempts: int) -> None:
        x = examples.x
        precision = torch.promote_types(x.dtype, torch.float32)
        self.examples = examples
        self.specification = specification
        self.centers = x.reshape(len(x), math.prod(x.shape[1:])).to(precision).numpy(force=True)
        self.asked = np.zeros(len(x), bool)
        self.right = np.zeros(len(x), bool)
        self._attempts = attempts

    def violates(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        alpha = self.examples.settings.alpha / 2
        own = (points == self.centers[rows]).all(axis=1)
        classes = np.empty(len(rows), np.int64)
        classes[own] = self._predict(rows[own], points[own], "prediction", alpha)
        classes[~own] = self._predict(rows[~own], points[~own], "witness", alpha / self._attempts)
        holds = self.specification[rows].holds(classes)
        self.asked[rows[own]] = True
        self.right[rows[own]] = (holds & (classes != ABSTAIN))[own]
        return ~holds & (classes != ABSTAIN)

    def distances(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        found = np.empty(len(rows))
        for part in self.examples.chunks(len(rows)):
            region = self.examples.batch(rows[part]).region
            at = torch.from_numpy(points[part]).to(region.center)
            found[part] = region.distances(at).numpy(force=True)
        return found

    def _predict(
        self, rows: np.ndarray, points: np.ndarray, purpose: str, alpha: float
    ) -> np.ndarray:
        classes = np.empty(len(rows), np.int64)
        for part in self.examples.chunks(len(rows)):
            batch = self.examples.batch(rows[part])
            at = torch.from_numpy(points[part]).to(batch.region.center)
            classes[part] = predict(Votes(batch, purpose, at), alpha, batch.settings.samples)
        return classes
