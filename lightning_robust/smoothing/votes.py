"""Counting a network's answers on noisy copies, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.core.seeds import derive_seed, stream
from lightning_robust.smoothing.settings import Smoothing
from lightning_robust.threat.region import Region


@dataclass(frozen=True)
class NoisyBatch:
    """N examples, and a network that sees them through noise.

    Attributes:
        logits: From a batch of inputs to (N, C) logits.
        classes: C.
        region: The examples, with their shape, precision and units.
        positions: (N,): each example's place in its data set, which decides its noise. A hash of
            its values would give equal rows the same noise, and make their verdicts dependent.
        settings: σ, α and the effort.
        deadline: Sampling stops when it expires.
    """

    logits: Callable[[Tensor], Tensor]
    classes: int
    region: Region
    positions: Tensor
    settings: Smoothing
    deadline: Deadline

    def __len__(self) -> int:
        return len(self.region)

    @property
    def batch_size(self) -> int:
        """The most noisy copies that the network gets at once."""
        return self.settings.copies_per_batch(self.region.center.shape[1])

    def noisy_logits(self, points: Tensor, noise: Tensor) -> Tensor:
        """(n, copies, C) at (n, d) points plus σ × standard noise. The sum is not clipped."""
        noise = noise.to(self.region.center)
        noisy = self.region.shift(points[:, None], noise, self.settings.sigma)
        logits = self.logits(noisy.to(self.region.dtype).reshape(-1, *self.region.shape))
        return logits.reshape(*noisy.shape[:2], -1)


def count_classes(batch: NoisyBatch) -> int:
    """C, for a network whose votes are independent, as every test here assumes. Refuses others."""
    point = batch.region.center[:1]
    copies = max(1, min(batch.batch_size, 16) // 2)
    noise = torch.randn(3, copies, point.shape[1], generator=stream("company"))
    first, second = (
        batch.noisy_logits(point, torch.cat([noise[0], company]))[0, :copies]
        for company in (noise[1], 3 * noise[2])
    )
    if not torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise ValueError(
            "in eval mode, the network's output for one input is random or depends on the rest "
            "of the batch, so its votes are not independent. Look for dropout that stays on, "
            "sampled weights, or BatchNorm with track_running_stats=False."
        )
    return first.shape[1]


class Votes:
    """The votes so far for each example of a batch. They do not depend on the other examples.

    Args:
        batch: The examples and the voter.
        purpose: Votes for different purposes are independent.
        points: (N, d): where to vote, in place of the examples themselves.

    Attributes:
        counts: (N, C). An output with a NaN votes for no class.
        seen: The number of samples of each row that took part in every `extend`.
    """

    def __init__(self, batch: NoisyBatch, purpose: str, points: Tensor | None = None) -> None:
        self._batch = batch
        self._points = batch.region.center if points is None else points
        seeds = (derive_seed(purpose, batch.settings.seed, at) for at in batch.positions.tolist())
        self._generators = [np.random.Generator(np.random.SFC64(seed)) for seed in seeds]
        self.counts = np.zeros((len(batch), batch.classes), np.int64)
        self.seen = 0

    def extend(self, rows: np.ndarray, total: int, *, on_time: bool = True) -> bool:
        """Bring these rows to `total` samples. False if time ran out, which spoils their counts."""
        for part, copies in self._batches(rows, total - self.seen):
            if on_time and self._batch.deadline.expired:
                return False
            noise = np.empty((len(part), copies, self._points.shape[1]), np.float32)
            for row, block in zip(part, noise, strict=True):
                self._generators[row].standard_normal(out=block, dtype=np.float32)
            logits = self._batch.noisy_logits(self._points[part], torch.from_numpy(noise))
            highest, classes = logits.max(-1)
            counts = classes.new_zeros(len(part), self._batch.classes)
            counts.scatter_add_(1, classes, (~highest.isnan()).long())
            self.counts[part] += counts.cpu().numpy()
        self.seen = total
        return True

    def errors(self, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
        """How many samples of these rows did not vote for their label in y, which has N rows."""
        return self.seen - self.counts[rows, y[rows]]

    def _batches(self, rows: np.ndarray, copies: int) -> Iterator[tuple[np.ndarray, int]]:
        size = self._batch.batch_size
        for done in range(0, copies, size):
            each = min(size, copies - done)
            for start in range(0, len(rows), size // each):
                yield rows[start : start + size // each], each
