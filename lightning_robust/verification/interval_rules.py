"""How each supported operation maps a set of inputs to a set that holds all its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Interval:
    """Every value lies in [low, high].

    Up to the first linear layer of an L2 threat, each example also lies within Euclidean distance
    `reach` of `centre`, which is much the tighter statement.
    """

    low: Tensor
    high: Tensor
    centre: Tensor | None = None
    reach: Tensor | float = 0.0


class UnsupportedArguments(ValueError):
    """The operation has a rule, but not for these arguments."""


Operation = Callable[..., Any]


def _require_constant(*values: Any) -> None:
    if any(isinstance(value, Interval) for value in values):
        raise UnsupportedArguments("more than one of its arguments depends on the input")


def monotone(op: Operation, x: Interval, *args: Any, **kwargs: Any) -> Interval:
    """No output falls when an input rises, so the ends map to the ends."""
    _require_constant(*args, *kwargs.values())
    return Interval(op(x.low, *args, **kwargs), op(x.high, *args, **kwargs))


def rearrange(op: Operation, x: Interval, *args: Any, **kwargs: Any) -> Interval:
    """Values move but neither change nor repeat, so the L2 ball survives."""
    box = monotone(op, x, *args, **kwargs)
    if box.low.dtype != x.low.dtype:
        raise UnsupportedArguments("it changes the type")
    centre = None if x.centre is None else op(x.centre, *args, **kwargs)
    return Interval(box.low, box.high, centre, x.reach)


def leaky_relu(op: Operation, x: Interval, negative_slope: float = 0.01) -> Interval:
    if negative_slope < 0:
        raise UnsupportedArguments("its slope is negative")
    return monotone(op, x, negative_slope)


def elu(op: Operation, x: Interval, alpha: float = 1.0) -> Interval:
    return leaky_relu(op, x, alpha)


def dropout(
    op: Operation, x: Interval, p: float = 0.5, training: bool = True, train: bool = True
) -> Interval:
    if training and train and p > 0:
        raise UnsupportedArguments("it stays random in eval mode")
    return x


def linear(
    op: Operation, x: Interval, weight: Tensor, bias: Tensor | None = None, *args: Any, **kw: Any
) -> Interval:
    """Dense layers and convolutions: the middle goes through W, the half-width through |W|."""
    _require_constant(weight, bias)
    middle = op((x.low + x.high) / 2, weight, bias, *args, **kw)
    spread = op((x.high - x.low) / 2, weight.abs(), None, *args, **kw)
    low, high = middle - spread, middle + spread
    if x.centre is not None:
        # Cauchy-Schwarz: an output moves by at most the reach times the norm of its weights.
        centre = op(x.centre, weight, bias, *args, **kw)
        reach = x.reach * weight.flatten(1).norm(dim=1).view(-1, *[1] * (weight.ndim - 2))
        low, high = torch.maximum(low, centre - reach), torch.minimum(high, centre + reach)
    return Interval(low, high)


def matmul(op: Operation, x: Any, matrix: Any) -> Interval:
    if not isinstance(matrix, Tensor) or matrix.ndim != 2:
        raise UnsupportedArguments("its right side is not a constant matrix")
    return linear(torch.nn.functional.linear, x, matrix.T)


def affine(x: Interval, scale: Tensor | float, shift: Tensor | float = 0.0) -> Interval:
    """scale * x + shift, for constants of either sign."""
    one, other = x.low * scale + shift, x.high * scale + shift
    low, high = torch.minimum(one, other), torch.maximum(one, other)
    # Broadcasting repeats values, which lengthens a perturbation.
    if x.centre is None or low.shape != x.low.shape:
        return Interval(low, high)
    stretch = scale.abs().max() if isinstance(scale, Tensor) else abs(scale)
    return Interval(low, high, x.centre * scale + shift, x.reach * stretch)


def batch_norm(layer: Any, x: Interval) -> Interval:
    scale = torch.rsqrt(layer.running_var + layer.eps)
    if layer.weight is not None:
        scale = scale * layer.weight
    shift = -layer.running_mean * scale
    if layer.bias is not None:
        shift = shift + layer.bias
    shape = (-1, *[1] * (x.low.ndim - 2))
    return affine(x, scale.view(shape), shift.view(shape))


def add(op: Operation, a: Any, b: Any) -> Interval:
    if isinstance(a, Interval) and isinstance(b, Interval):
        return Interval(a.low + b.low, a.high + b.high)
    return affine(a, 1.0, b) if isinstance(a, Interval) else affine(b, 1.0, a)


def negate(op: Operation, x: Interval) -> Interval:
    return affine(x, -1.0)


def subtract(op: Operation, a: Any, b: Any) -> Interval:
    return add(op, a, negate(op, b) if isinstance(b, Interval) else -b)


def multiply(op: Operation, a: Any, b: Any) -> Interval:
    x, scale = (a, b) if isinstance(a, Interval) else (b, a)
    _require_constant(scale)
    return affine(x, scale)


def divide(op: Operation, x: Any, divisor: Any) -> Interval:
    if isinstance(divisor, Interval):
        raise UnsupportedArguments("its divisor depends on the input")
    return affine(x, 1 / divisor)


def concatenate(op: Operation, parts: list[Any], *args: Any, **kwargs: Any) -> Interval:
    boxes = [part if isinstance(part, Interval) else Interval(part, part) for part in parts]
    low = op([box.low for box in boxes], *args, **kwargs)
    return Interval(low, op([box.high for box in boxes], *args, **kwargs))


def _in_dimensions(*names: str) -> str:
    return " ".join(f"{name}{d}d" for name in names for d in (1, 2, 3))


_POOLS = _in_dimensions("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
_NAMES: dict[Callable[..., Interval], str] = {
    monotone: f"relu relu6 hardtanh clamp tanh sigmoid mean sum amax pad getitem clone {_POOLS}",
    rearrange: "flatten unflatten view reshape permute transpose squeeze unsqueeze contiguous"
    " float detach",
    leaky_relu: "leaky_relu",
    elu: "elu",
    matmul: "matmul",
    dropout: f"dropout alpha_dropout {_in_dimensions('dropout')}",
    linear: f"linear {_in_dimensions('conv')}",
    add: "add iadd",
    subtract: "sub isub",
    negate: "neg",
    multiply: "mul imul",
    divide: "truediv itruediv div",
    concatenate: "cat concat",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
