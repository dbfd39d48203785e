"""A network's inputs against the threat's raw units: normalisation, precision and device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_robust.threat.shapes import per_feature

Normalization = tuple[float | Sequence[float], float | Sequence[float]]
WITHOUT_FLOAT64 = {"mps"}
EPS = torch.finfo(torch.float64).eps


def plain_normalization(normalized: Any) -> Normalization | None:
    """A checked (mean, std), as floats or lists that a checkpoint can hold."""
    if normalized is None:
        return None
    try:
        parts = (part.tolist() if isinstance(part, Tensor) else part for part in normalized)
        mean, std = (torch.as_tensor(part, dtype=torch.float64) for part in parts)
    except (TypeError, ValueError) as error:
        raise ValueError(f"normalized must be (mean, std), not {normalized!r}.") from error
    if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
        raise ValueError(f"normalized needs a finite mean and a positive std, not {normalized!r}.")
    return mean.tolist(), std.tolist()


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work on this device's tensors is done."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


class Units:
    """Converts flat points. Float64 results are on the CPU if the inputs' device has no float64.

    Attributes:
        mean, std: () or (d,), float64.
        working: The precision of a search's points, which is at least float32.
    """

    def __init__(self, x: Tensor, normalized: Normalization | None) -> None:
        self.dtype, self.device, self.shape = x.dtype, x.device, x.shape[1:]
        self.working = torch.promote_types(x.dtype, torch.float32)
        self.is_normalized = normalized is not None
        self.mean, self.std = map(self._statistic, plain_normalization(normalized) or (0.0, 1.0))
        self.working_std = self.to_working(self.std)

    def exact(self, values: Tensor | np.ndarray) -> Tensor:
        """The same values in float64."""
        return torch.as_tensor(values).to(float64_device(self.device)).double()

    def to_working(self, values: Tensor) -> Tensor:
        return values.to(self.working).to(self.device)

    def to_raw(self, points: Tensor) -> Tensor:
        return self.exact(points) * self.std + self.mean

    def from_raw(self, raw: Tensor | np.ndarray) -> Tensor:
        return (self.exact(raw) - self.mean) / self.std

    def rounding(self, raw: Tensor) -> Tensor:
        """How far storing and normalising may have moved these raw values."""
        if not self.is_normalized:
            return torch.finfo(self.dtype).eps / 2 * raw.abs()
        # They may have been normalised in float32, before a cast to float64.
        eps = max(torch.finfo(self.dtype).eps, torch.finfo(torch.float32).eps)
        return 2 * eps * (raw.abs() + self.mean.abs())

    def inward(self, center: Tensor, change: Tensor) -> Tensor:
        """center + change, both float64, rounded to the inputs' dtype towards the center."""
        points = (center + change).to(self.dtype)
        beyond = (points.double() - center).abs_() > change.abs()
        return torch.where(beyond, torch.nextafter(points, center.to(self.dtype)), points)

    def _statistic(self, values: Any) -> Tensor:
        given = np.array(values, dtype=np.float64)
        if given.size == 1:
            return self.exact(given.reshape(()))
        if given.shape == self.shape[:1]:  # one per channel, even if the last axis is as long
            given = given.reshape(-1, *[1] * (len(self.shape) - 1))
        return self.exact(per_feature(given, self.shape, "normalized"))
