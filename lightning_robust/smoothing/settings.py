"""What defines a smoothed classifier, and the effort spent on it."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_robust.smoothing.statistics import lower_radius
from lightning_robust.threat.region import Normalization

MAX_SAMPLES = 10**7
# Without a batch size, a batch holds about so many input values, and at most so many copies.
_BATCH_VALUES = 2**18
_BATCH_COPIES = 2**14


def check_sigma(sigma: float) -> float:
    """The noise's standard deviation, as a plain float."""
    if not isinstance(sigma, int | float | np.number) or not 0 < sigma < math.inf:
        raise ValueError(
            f"sigma is the noise's standard deviation, a positive number, but is {sigma!r}."
        )
    return float(sigma)


@dataclass(frozen=True, kw_only=True)
class Smoothing:
    """The arguments of `SmoothedModule`, which describes them."""

    sigma: float
    alpha: float = 0.001
    samples: int = 100_000
    batch_size: int | None = None
    seed: int = 0
    normalized: Normalization | None = None

    def __post_init__(self) -> None:
        if not 0 < self.alpha < 1:
            raise ValueError(f"alpha must lie strictly between 0 and 1, but is {self.alpha}.")
        if self.samples > MAX_SAMPLES:
            raise ValueError(f"samples can be at most {MAX_SAMPLES:,}, but is {self.samples:,}.")

    @property
    def max_radius(self) -> float:
        """The L2 radius of an example that never errs, which no proof can exceed."""
        return self.sigma * float(lower_radius(np.zeros(()), self.samples, self.alpha))

    def copies_per_batch(self, features: int) -> int:
        return self.batch_size or min(_BATCH_COPIES, max(16, _BATCH_VALUES // features))
