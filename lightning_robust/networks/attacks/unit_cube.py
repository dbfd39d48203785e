"""A network dressed up as the kind of model that torchattacks can attack."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.networks.calling.target import BatchNet, Net, Target
from lightning_robust.threat import NORM_ORDERS
from lightning_robust.threat.region import Region
from lightning_robust.threat.units import float64_device

# These need square images, at least 5 pixels wide. The network never sees the filling.
SPATIAL = ("AutoAttack", "Square", "DIFGSM", "TIFGSM")


class UnitCubeModel(nn.Module):
    """The target as torchattacks expects it: images in [0, 1], and one parameter.

    The network is no submodule, so torchattacks cannot change its mode.
    """

    def __init__(self, target: Target, region: Region, attack: str, padding: int) -> None:
        super().__init__()
        self.target, self.region, self.padding = target, region, padding
        self.anchor = nn.Parameter(region.center.new_zeros(()))
        self.low = float(region.to_raw(region.low).min())
        self.width = float(region.to_raw(region.high).max()) - self.low or 1.0
        # torchattacks makes its own tensors in the default dtype.
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        unit = ((region.to_raw(region.center) - self.low) / self.width).to(dtype).clamp(0, 1)
        unit = unit.to(region.center.device)
        # torchattacks knows one range for all features. So wide a region is each one's bounds.
        widest = region.at(torch.full((len(region),), 2 * self.width))
        self.floor = widest.low.amin(0)
        self.ceiling = widest.high.amax(0)
        shape, slots = _canvas(target.shape, attack)
        self.slots = slots.to(unit.device)
        blank = unit.new_full((len(unit), math.prod(shape)), 0.5)
        self.clean = blank.index_copy(1, self.slots, unit).reshape(len(unit), *shape)

    def points(self, images: Tensor) -> Tensor:
        unit = images.flatten(1)
        if unit.shape[1] > len(self.slots):
            unit = unit[:, self.slots]
        raw = unit.to(float64_device(unit.device)).double() * self.width + self.low
        points = self.region.from_raw(raw).to(self.region.center.dtype).to(unit.device)
        # The gradient passes, so that a point can come back.
        return points.clamp(self.floor, self.ceiling).detach() + (points - points.detach())

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            logits = _InputGradientOnly.apply(images, self._logits)
        else:
            with torch.no_grad():
                logits = self._logits(images)
        lowest = logits.detach().amin(1, keepdim=True)
        return torch.cat([logits, (lowest - 1e3).expand(-1, self.padding)], 1)

    def _logits(self, images: Tensor) -> Tensor:
        target = self.target
        if isinstance(target.net, BatchNet):
            # torchattacks drops and repeats rows unannounced, so find whose each point is.
            order = NORM_ORDERS[self.region.threat.norm]
            near = torch.cdist(images.detach().flatten(1), self.clean.flatten(1), p=order)
            target = replace(target, rows=target.rows[near.argmin(1)])
        return target.logits(self.points(images)).to(self.clean.dtype)


def _canvas(shape: torch.Size, attack: str) -> tuple[tuple[int, ...], Tensor]:
    """The image shape that the attack can work on, and where in it each feature goes."""
    features = math.prod(shape)
    if attack not in SPATIAL:
        return shape if len(shape) == 3 else (1, 1, features), torch.arange(features)
    side = math.ceil(math.sqrt(features))
    channels, height, width = shape if len(shape) == 3 else (1, side, side)
    side = max(5, height, width)
    canvas = (max(channels, 3) if attack == "TIFGSM" else channels, side, side)
    slots = torch.arange(math.prod(canvas)).view(canvas)[:channels, :height, :width]
    return canvas, slots.flatten()[:features]


class _InputGradientOnly(torch.autograd.Function):
    """Some attacks call backward(), which must not reach the parameters' `.grad`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Net) -> Tensor:
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.output = function(ctx.x)
        return ctx.output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not ctx.output.requires_grad:
            return torch.zeros_like(ctx.x), None
        (result,) = torch.autograd.grad(
            ctx.output, ctx.x, gradient, retain_graph=True, materialize_grads=True
        )
        return result, None
