"""Robustness figures as pure functions of radii or of predicted classes. Results are float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_robust.core.labels import class_indices
from lightning_robust.threat.units import float64_device

__all__ = [
    "adversarial_accuracy",
    "astuteness",
    "astuteness_curve",
    "averaged_max_risk",
    "averaged_risk",
    "mean_robust_radius",
]


def astuteness(radii: Tensor, radius: float) -> Tensor:
    """The share of robust radii above `radius`. Balls are closed, so an equal one fails.

    Args:
        radii: (N,). `Radii.lower` gives a lower bound, and `Radii.upper` an upper one.
        radius: The threat's radius.

    >>> astuteness(torch.tensor([0.0, 0.1, 0.2, 0.3]), 0.1).item()
    0.5
    """
    return astuteness_curve(radii, [radius])[0]


def astuteness_curve(radii: Tensor, thresholds: Sequence[float] | Tensor) -> Tensor:
    """The astuteness at each of several radii.

    Args:
        radii: (N,), the examples' robust radii.
        thresholds: (T,), the threats' radii.

    >>> astuteness_curve(torch.tensor([0.0, 0.1, 0.2, 0.3]), [0.0, 0.25]).tolist()
    [0.75, 0.25]
    """
    return exact(count_above(radii, as_thresholds(thresholds))) / len(radii)


def mean_robust_radius(radii: Tensor) -> Tensor:
    """The mean radius. A misclassified example counts as 0; one infinite radius makes it infinite.

    Args:
        radii: (N,), the examples' robust radii.

    >>> mean_robust_radius(torch.tensor([0.0, 0.5])).item()
    0.25
    """
    return exact(as_radii(radii)).mean()


def adversarial_accuracy(preds: Tensor, target: Tensor) -> Tensor:
    """The share of examples that are right under every attack: an upper bound on astuteness.

    Args:
        preds: (N,) or (N, attacks), the classes predicted on the attacked inputs.
        target: (N,), the labels.

    >>> adversarial_accuracy(torch.tensor([[0, 0], [1, 0]]), torch.tensor([0, 1])).item()
    0.5
    """
    return exact(~errors(preds, target).any(1)).mean()


def averaged_risk(preds: Tensor, target: Tensor) -> Tensor:
    """The share of all perturbations that are misclassified: mean_i mean_j [pred_ij ≠ y_i].

    Args:
        preds: (N, n), the classes predicted on n perturbations of each example.
        target: (N,), the labels.

    >>> averaged_risk(torch.tensor([[0, 0], [1, 0]]), torch.tensor([0, 1])).item()
    0.25
    """
    return exact(errors(preds, target)).mean()


def averaged_max_risk(preds: Tensor, target: Tensor) -> Tensor:
    """The share of examples with a misclassified perturbation: mean_i max_j [pred_ij ≠ y_i].

    Args:
        preds: (N, n), the classes predicted on n perturbations of each example.
        target: (N,), the labels.

    >>> averaged_max_risk(torch.tensor([[0, 0], [1, 0]]), torch.tensor([0, 1])).item()
    0.5
    """
    return exact(errors(preds, target).any(1)).mean()


def exact(values: Tensor) -> Tensor:
    """The values in float64, and so on the CPU if their device has none."""
    return values.to(float64_device(values.device)).double()


def as_radii(radii: Tensor) -> Tensor:
    if hasattr(radii, "lower"):
        raise TypeError("pass radii.lower for a lower bound, or radii.upper for an upper bound.")
    radii = torch.as_tensor(radii).detach()
    if radii.ndim != 1:
        raise ValueError(f"radii must have shape (N,), not {tuple(radii.shape)}.")
    if not (radii >= 0).all():
        raise ValueError("radii cannot be negative or NaN. A misclassified example has radius 0.")
    return radii if radii.is_floating_point() else exact(radii)


def as_thresholds(thresholds: Sequence[float] | Tensor) -> list[float]:
    values = torch.as_tensor(thresholds, dtype=torch.float64)
    if values.ndim != 1 or len(values) == 0 or not (values.isfinite() & (values >= 0)).all():
        raise ValueError(
            f"a threat's radius must be finite and not negative, but got {thresholds}."
        )
    return values.tolist()


def count_above(radii: Tensor, thresholds: list[float]) -> Tensor:
    radii = as_radii(radii)
    # In the radii's own precision, or float32's 0.1 would count as above 0.1.
    return len(radii) - torch.searchsorted(
        radii.sort().values, radii.new_tensor(thresholds), right=True
    )


def errors(preds: Tensor, target: Tensor) -> Tensor:
    """(N, n), bool: which predictions are wrong."""
    target = class_indices(target).to(preds.device)
    if preds.is_floating_point():
        raise ValueError(
            f"preds must be class indices, not {preds.dtype} scores. Pass logits.argmax(-1)."
        )
    columns = preds[:, None] if preds.ndim == 1 else preds
    if columns.ndim != 2 or len(columns) != len(target) or columns.shape[1] == 0:
        raise ValueError(
            f"preds must have shape ({len(target)},) or ({len(target)}, n) to match the labels, "
            f"not {tuple(preds.shape)}."
        )
    return columns != target[:, None]
