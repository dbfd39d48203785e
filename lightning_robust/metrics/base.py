"""The state that all our metrics share: a sum over examples, and their number."""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_robust.bounds.binomial import clopper_pearson_upper
from lightning_robust.metrics.functional import exact
from lightning_robust.threat.units import float64_device


class MeanMetric(Metric):
    """The mean over examples of what a subclass passes to `_add`."""

    is_differentiable = False
    full_state_update = False
    total: Tensor

    def __init__(self, zero: Tensor, settings: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A MetricCollection merges metrics whose states agree after the first batch, such as two
        # radii that happen to count alike. States with different names are never merged.
        identity = repr((type(self).__name__, settings)).encode()
        self._sum = f"sum_{hashlib.blake2b(identity, digest_size=8).hexdigest()}"
        # States follow their module to any device, and Apple's GPUs hold no float64, only its bits.
        self._as_bits = zero.is_floating_point()
        self.add_state(self._sum, zero.long(), _sum_of_bits if self._as_bits else "sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def compute(self) -> Tensor:
        """The figure over all examples so far, in float64."""
        total = getattr(self, self._sum)
        return (_from_bits(total) if self._as_bits else exact(total)) / exact(self.total)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot the figure, or a list of earlier ones. Returns (figure, axes)."""
        return self._plot(val, ax)

    def _add(self, amount: Tensor, examples: int) -> None:
        # Not +=, which fails on a state that was reset in inference mode.
        before = getattr(self, self._sum)
        amount = (amount.view(torch.int64) if self._as_bits else amount).to(before.device)
        parts = torch.stack([before, amount])
        setattr(self, self._sum, _sum_of_bits(parts) if self._as_bits else parts.sum(0))
        self.total = self.total + examples


def _from_bits(bits: Tensor) -> Tensor:
    return bits.to(float64_device(bits.device)).view(torch.float64)


def _sum_of_bits(stacked: Tensor) -> Tensor:
    return _from_bits(stacked).sum(0).view(torch.int64).to(stacked.device)


class ShareMetric(MeanMetric):
    """A share of independent examples, which therefore has a binomial interval."""

    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    def interval(self, delta: float = 0.05) -> tuple[Tensor, Tensor]:
        """The two-sided Clopper–Pearson interval (low, high) for the share on the distribution.

        It covers sampling error only, and needs examples that the model was not tuned on.

        Args:
            delta: The probability that the interval misses.
        """
        if not 0 < delta < 1:
            raise ValueError(f"delta must lie strictly between 0 and 1, but is {delta}.")
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            counts, n = getattr(self, self._sum), int(self.total)
        ends = [
            [1 - clopper_pearson_upper(n - k, n, delta / 2), clopper_pearson_upper(k, n, delta / 2)]
            for k in counts.flatten().tolist()
        ]
        low, high = torch.tensor(ends, dtype=torch.float64).T.reshape(2, *counts.shape)
        return low, high
