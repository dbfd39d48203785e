"""Metrics over the classes predicted on perturbed inputs, of shape (N,) or (N, n)."""

from typing import Any

import torch
from torch import Tensor

from lightning_robust.metrics.base import MeanMetric, ShareMetric
from lightning_robust.metrics.functional import errors, exact


class AdversarialAccuracy(ShareMetric):
    """The share of examples that are right under every attack: an upper bound on astuteness.

    Update it with predicted classes (N,) or (N, attacks), and labels (N,).

    Args:
        **kwargs: The options of `torchmetrics.Metric`.

    >>> AdversarialAccuracy()(torch.tensor([0, 0]), torch.tensor([0, 1])).item()
    0.5
    """

    higher_is_better = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(torch.tensor(0), **kwargs)

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add a batch of predicted classes and labels."""
        self._add((~errors(preds, target).any(1)).sum(), len(target))


class AveragedRisk(MeanMetric):
    """The share of perturbations that are misclassified: an estimate of the averaged risk.

    Update it with predicted classes (N, n) and labels (N,). It has no binomial interval, since
    the perturbations of one example are not independent trials.

    Args:
        **kwargs: The options of `torchmetrics.Metric`.

    >>> AveragedRisk()(torch.tensor([[0, 0], [1, 0]]), torch.tensor([0, 1])).item()
    0.25
    """

    higher_is_better = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(torch.tensor(0.0, dtype=torch.float64), **kwargs)

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add a batch of predicted classes and labels."""
        self._add(exact(errors(preds, target)).mean(1).sum(), len(target))


class AveragedMaxRisk(ShareMetric):
    """The share of examples with a misclassified perturbation: the averaged-max risk's estimate.

    Update it with predicted classes (N, n) and labels (N,).

    Args:
        **kwargs: The options of `torchmetrics.Metric`.

    >>> AveragedMaxRisk()(torch.tensor([[0, 0], [1, 0]]), torch.tensor([0, 1])).item()
    0.5
    """

    higher_is_better = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(torch.tensor(0), **kwargs)

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add a batch of predicted classes and labels."""
        self._add(errors(preds, target).any(1).sum(), len(target))
