"""Metrics over robust radii. `radii.lower` gives lower bounds, and `radii.upper` upper bounds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_robust.metrics.base import MeanMetric, ShareMetric
from lightning_robust.metrics.functional import as_radii, as_thresholds, count_above, exact


class Astuteness(ShareMetric):
    """The share of examples whose robust radius is above `radius`.

    Update it with `radii.lower` for a lower bound or `radii.upper` for an upper bound, each of
    shape (N,). Balls are closed, so an equal radius does not count. Where such ties occur, as on
    integer features, the upper bound is `radii.witness_distance`.

    Args:
        radius: The threat's radius.
        **kwargs: The options of `torchmetrics.Metric`.

    >>> Astuteness(radius=0.1)(torch.tensor([0.0, 0.1, 0.2, 0.3])).item()
    0.5
    """

    higher_is_better = True

    def __init__(self, radius: float, **kwargs: Any) -> None:
        thresholds = as_thresholds([radius])
        super().__init__(torch.tensor(0), thresholds, **kwargs)
        self.radius = thresholds[0]

    def update(self, radii: Tensor) -> None:
        """Add a batch of robust radii."""
        self._add(count_above(radii, [self.radius])[0], len(radii))


class AstutenessCurve(ShareMetric):
    """The astuteness at each of several radii. Its interval holds for each radius on its own.

    Args:
        thresholds: The threats' radii.
        **kwargs: The options of `torchmetrics.Metric`.

    >>> AstutenessCurve([0.0, 0.25])(torch.tensor([0.0, 0.1, 0.2, 0.3])).tolist()
    [0.75, 0.25]
    """

    higher_is_better = True

    def __init__(self, thresholds: Sequence[float] | Tensor, **kwargs: Any) -> None:
        values = as_thresholds(thresholds)
        super().__init__(torch.zeros(len(values), dtype=torch.int64), values, **kwargs)
        self.thresholds = values

    def update(self, radii: Tensor) -> None:
        """Add a batch of robust radii."""
        self._add(count_above(radii, self.thresholds), len(radii))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot the curve, or `val` in its place, against the radius. Returns (figure, axes)."""
        if ax is None:
            from matplotlib import pyplot  # As in torchmetrics, so that a notebook shows it.

            ax = pyplot.subplots()[1]
        shares = (self.compute() if val is None else val).reshape(-1).tolist()
        ax.plot(*zip(*sorted(zip(self.thresholds, shares, strict=True)), strict=True), marker=".")
        ax.set(xlabel="Radius", ylabel="Astuteness", ylim=(-0.02, 1.02))
        return ax.figure, ax


class MeanRobustRadius(MeanMetric):
    """The mean robust radius. A misclassified example counts as 0.

    Args:
        **kwargs: The options of `torchmetrics.Metric`.

    >>> MeanRobustRadius()(torch.tensor([0.0, 0.5])).item()
    0.25
    """

    higher_is_better = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(torch.tensor(0.0, dtype=torch.float64), **kwargs)

    def update(self, radii: Tensor) -> None:
        """Add a batch of robust radii."""
        self._add(exact(as_radii(radii)).sum(), len(radii))
