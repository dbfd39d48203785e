"""Each supported function of torch, written in terms of the nodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph import curves, nodes
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.tracing import Call, leaves

_EXACT_INTEGERS = 256  # Even bfloat16 holds every whole number below this.


class UnsupportedArguments(ValueError):
    """The function has a rule, but not for these arguments."""


@dataclass(frozen=True)
class Value:
    """An argument that depends on the input: its node, and the tensor that the forward had."""

    node: Node
    sample: Tensor


@dataclass(frozen=True)
class Site:
    """The call that a rule translates. `like` has the dtype and device that bounds are in."""

    call: Call
    like: Tensor
    training: bool

    def scaled(self, x: Node, scale: Any = None, shift: Any = None) -> nodes.Scale:
        given = (1.0 if scale is None else scale, 0.0 if shift is None else shift)
        _require_constant(given)
        options: dict[str, Any] = {"dtype": self.like.dtype, "device": self.like.device}
        return nodes.Scale((x,), *(torch.as_tensor(value, **options) for value in given))

    def on_first(self, *args: Any, **kwargs: Any) -> Callable[[Tensor], Any]:
        """The called function, with all its arguments fixed but the first."""
        _require_constant(args, kwargs)
        function = self.call.function
        return lambda x: function(x, *args, **kwargs)


def _require_constant(*values: Any) -> None:
    if any(isinstance(value, Value) for value in leaves(values)):
        raise UnsupportedArguments("only its first argument may depend on the input")


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedArguments(reason)


def _moved(x: Node, function: Callable[[Tensor], Tensor]) -> Node:
    return nodes.Move((x,), function, repeats=False)


def cast(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    """Exact arithmetic knows neither devices nor precisions."""
    _require(site.call.results[0].tensor.is_floating_point(), "it changes the type")
    return x.node


def reshape(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    result = site.call.results[0].tensor
    _require(result.dtype == x.sample.dtype, "it changes the type")
    shape = result.shape
    return x.node if shape == x.sample.shape else _moved(x.node, lambda t: t.reshape(shape))


def permute(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    return _moved(x.node, site.on_first(*args, **kwargs))


def copy(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    return nodes.Move((x.node,), site.on_first(*args, **kwargs))


def expand(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    shape = site.call.results[0].tensor.shape
    return nodes.Move((x.node,), lambda t: t.expand(shape))


def split(site: Site, x: Value, *args: Any, **kwargs: Any) -> list[Node]:
    parts = site.on_first(*args, **kwargs)
    picks = (partial(lambda i, t: parts(t)[i], i) for i in range(len(site.call.results)))
    return [_moved(x.node, pick) for pick in picks]


def concatenate(site: Site, tensors: Any, *args: Any, **kwargs: Any) -> Node:
    parts = (
        t.node if isinstance(t, Value) else nodes.Constant((), t.to(site.like)) for t in tensors
    )
    function = site.call.function
    return nodes.Move(tuple(parts), lambda *values: function(values, *args, **kwargs))


def pad(site: Site, x: Value, pad: Any, mode: str = "constant", value: float | None = None) -> Node:
    node = nodes.Move((x.node,), site.on_first(pad, mode), repeats=mode != "constant")
    if not value:
        return node
    return site.scaled(
        node, 1, functional.pad(site.like.new_zeros(x.sample.shape), pad, mode, value)
    )


def dropout(
    site: Site, x: Value, p: float = 0.5, training: bool = True, train: bool = True
) -> Node:
    _require(site.training or not (training and train and p > 0), "it stays random in eval mode")
    return x.node


def add(site: Site, a: Any, b: Any, sign: float = 1, *, alpha: float = 1) -> Node:
    weight = sign * alpha
    if not isinstance(b, Value):
        node = site.scaled(a.node, 1, b)
        _require(weight in (1, -1), "alpha= needs two tensors that depend on the input")
        return node if weight == 1 else site.scaled(a.node, 1, -node.shift)
    if not isinstance(a, Value):
        return site.scaled(b.node, weight, a)
    return nodes.Add((a.node, b.node if weight == 1 else site.scaled(b.node, weight)))


def multiply(site: Site, a: Any, b: Any) -> Node:
    if isinstance(a, Value) and isinstance(b, Value):
        return nodes.Multiply((a.node, b.node))
    return site.scaled(a.node, b) if isinstance(a, Value) else site.scaled(b.node, a)


def divide(site: Site, x: Any, divisor: Any, *, rounding_mode: str | None = None) -> Node:
    _require(not isinstance(divisor, Value), "its divisor depends on the input")
    _require(rounding_mode is None, "it rounds")
    return site.scaled(x.node, 1 / torch.as_tensor(divisor, dtype=site.like.dtype).to(site.like))


def linear(site: Site, x: Any, weight: Any, bias: Any = None) -> Node:
    _require_constant(weight, bias)
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return nodes.Weighted((x.node,), functional.linear, weight, bias)
    return site.scaled(matmul(site, x, weight.t()), 1, bias)


def matmul(site: Site, x: Any, matrix: Any) -> Node:
    _require(
        isinstance(matrix, Tensor) and matrix.ndim in (1, 2),
        "its right side is not a constant matrix",
    )
    if matrix.ndim == 2:
        return linear(site, x, matrix.T)
    return _moved(linear(site, x, matrix[None]), lambda t: t[..., 0])


def convolution(
    site: Site, x: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
) -> Node:
    _require_constant(weight, bias)
    _require(x.sample.ndim == weight.ndim, "its input has no batch dimension")
    transposed = "transpose" in site.call.name
    if transposed:
        names = ["stride", "padding", "output_padding", "groups", "dilation"]
    else:
        names = ["stride", "padding", "dilation", "groups"]
    options = dict(zip(names, args, strict=False)) | kwargs
    return nodes.Weighted(
        inputs=(x.node,),
        function=partial(site.call.function, **options),
        weight=weight,
        bias=bias,
        kind="transposed" if transposed else "convolution",
        groups=options.get("groups", 1),
    )


def batch_norm(
    site: Site,
    x: Value,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    _require_constant(mean, variance, weight, bias)
    if training:
        _require(
            site.training,
            "it normalises by the batch even in eval mode, so one example's answer depends on the "
            "others. Train it with track_running_stats=True, or use GroupNorm or LayerNorm",
        )
        sample = x.sample.to(site.like)
        others = [0, *range(2, sample.ndim)]
        mean = sample.mean(others, keepdim=True)
        variance = (sample - mean).square().mean(others)
        mean = mean.flatten()
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    shift = -mean * scale if bias is None else bias - mean * scale
    shape = (-1, *[1] * (x.sample.ndim - 2))
    if site.training:
        return site.scaled(x.node, scale.view(shape), shift.view(shape))
    # In two steps, since the one shift would hide a cancellation from the allowance for rounding.
    centered = site.scaled(x.node, 1, -mean.view(shape))
    return site.scaled(centered, scale.view(shape), None if bias is None else bias.view(shape))


def _standardized(site: Site, x: Value, leading: tuple[int, ...], eps: float) -> Node:
    _require(eps > 0, "its eps is not positive")
    shape = x.sample.shape
    rows = _moved(x.node, lambda t: t.reshape(*leading, -1))
    mean = nodes.Pool((rows,), partial(torch.mean, dim=-1, keepdim=True), 0)
    centered = nodes.Add((rows, site.scaled(mean, -1)))
    return _moved(nodes.Normalize((centered,), eps), lambda t: t.reshape(shape))


def layer_norm(
    site: Site, x: Value, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    return site.scaled(_standardized(site, x, x.sample.shape[: -len(shape)], eps), weight, bias)


def group_norm(
    site: Site, x: Value, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    _require_constant(weight, bias)
    shape = (-1, *[1] * (x.sample.ndim - 2))
    affine = (None if part is None else part.view(shape) for part in (weight, bias))
    return site.scaled(_standardized(site, x, (len(x.sample), groups), eps), *affine)


def pool(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    name = site.call.name
    _require(len(site.call.results) == 1, "it returns indices")
    divisor = kwargs.get("divisor_override", args[5] if len(args) > 5 else None)
    if "avg" in name and divisor is not None and divisor < 0:
        kwargs = kwargs | {"divisor_override": -divisor}
        return site.scaled(pool(site, x, *args[:5], **kwargs), -1)
    return nodes.Pool((x.node,), site.on_first(*args, **kwargs), int(name[-2]), "max" in name)


def interpolate(site: Site, x: Value, **options: Any) -> Node:
    _require("cubic" not in options["mode"], "cubic interpolation has negative weights")
    _require(options["mode"] != "lanczos", "Lanczos interpolation has negative weights")
    resize = site.on_first(**options)
    if not options["mode"].startswith("nearest"):
        return nodes.Pool((x.node,), resize, x.sample.ndim - 2)
    sources = _source_pixels(resize, x.sample).to(site.like.device)
    sides = site.call.results[0].tensor.shape[2:]

    def pick(values: Tensor) -> Tensor:
        return values.flatten(2).index_select(2, sources).unflatten(2, sides)

    return nodes.Move((x.node,), pick)


def _source_pixels(resize: Callable[[Tensor], Tensor], sample: Tensor) -> Tensor:
    """For each output pixel, the flat index of the input pixel that it copies.

    Torch rounds that index differently for each dtype and memory layout, so we ask the real
    kernel. The indices go through it one digit at a time, which every precision holds exactly.
    """
    sides = sample.shape[2:]
    pixels = torch.arange(sides.numel(), device=sample.device).view(sides)
    sources = pixels.new_zeros(())
    place = 1
    while True:
        digits = torch.empty_like(sample.detach()).copy_(pixels // place % _EXACT_INTEGERS)
        sources = sources + place * resize(digits)[0, 0].flatten().long()
        place *= _EXACT_INTEGERS
        if place >= sides.numel():
            return sources


def reduce(
    site: Site, x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node | list[Node | None]:
    name = site.call.name
    result = site.call.results[0].tensor
    _require(not isinstance(dim, Value | Tensor), "write torch.maximum for two tensors")
    _require(result.is_floating_point(), "it changes the type")
    dims = (dim,) if isinstance(dim, int) else tuple(dim or range(x.sample.ndim))
    last = tuple(range(-len(dims), 0))
    rows = _moved(x.node, lambda t: t.movedim(dims, last).flatten(last[0]))
    is_maximum = "max" in name
    function = partial(torch.amax if is_maximum else getattr(torch, name), dim=-1, keepdim=True)
    pooled = nodes.Pool((rows,), function, sides=0, maximum=is_maximum)
    shape = result.shape
    node = _moved(pooled, lambda t: t.reshape(shape))
    # `max` also returns where the maximum is, which has no node.
    return [node, None] if len(site.call.results) == 2 else node


def maximum(site: Site, a: Any, b: Any) -> Node:
    """max(a, b) = b + relu(a - b)."""
    if not isinstance(a, Value):
        return maximum(site, b, a)
    lead = nodes.Activation((add(site, a, b, -1),), curves.RELU)
    return add(site, Value(lead, a.sample), b)


def softmax(site: Site, x: Value, dim: int | None = None, dtype: Any = None, **_: Any) -> Node:
    if dim is None:
        dim = 0 if x.sample.ndim in (0, 1, 3) else 1
    if dim in (-1, x.sample.ndim - 1):
        node: Node = nodes.LogSoftmax((x.node,))
    else:
        swap = partial(torch.transpose, dim0=dim, dim1=-1)
        node = _moved(nodes.LogSoftmax((_moved(x.node, swap),)), swap)
    return node if site.call.name == "log_softmax" else nodes.Activation((node,), curves.EXP)


def _activation(curve: Callable[..., curves.Curve]) -> Callable[..., Node]:
    def rule(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
        _require_constant(args, kwargs)
        return nodes.Activation((x.node,), curve(*args, **kwargs))

    return rule


def _clamp(min: Any = None, max: Any = None) -> curves.Curve:
    ends = [None if end is None else float(end) for end in (min, max) if _is_number(end)]
    _require(len(ends) == 2, "its limits are not numbers")
    low, high = (None if end is None or math.isinf(end) else end for end in ends)
    _require(low is None or high is None or low <= high, "its limits are in the wrong order")
    _require(ends[0] != math.inf and ends[1] != -math.inf, "its limits leave no finite value")
    return curves.clamped(-torch.finfo().max if low is None and high is None else low, high)


def _is_number(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.ndim == 0


def _elu(alpha: float = 1.0) -> curves.Curve:
    _require(alpha >= 0, "its slope is negative")
    return curves.elu(alpha)


def _gelu(approximate: str = "none") -> curves.Curve:
    return curves.SMOOTH["gelu" if approximate == "none" else "gelu_tanh"]


def prelu(site: Site, x: Value, weight: Any) -> Node:
    _require_constant(weight)
    slope = weight.reshape(-1, *[1] * (x.sample.ndim - 2))
    return nodes.Activation((x.node,), curves.leaky(slope))


def softplus(site: Site, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Node:
    _require(threshold == 20, "its threshold is not the default")
    node = nodes.Activation((site.scaled(x.node, beta),), curves.SMOOTH["softplus"])
    return site.scaled(node, 1 / beta)


def hardsigmoid(site: Site, x: Value) -> Node:
    return site.scaled(nodes.Activation((x.node,), curves.clamped(-3.0, 3.0)), 1 / 6, 0.5)


def _in_dimensions(*names: str) -> str:
    return " ".join(f"{name}{d}d" for name in names for d in (1, 2, 3))


_ANYWHERE: dict[Callable[..., Any], str] = {
    cast: "to type type_as float double half bfloat16 cpu cuda contiguous clone detach",
    reshape: "flatten unflatten view reshape view_as reshape_as squeeze unsqueeze",
    permute: "permute transpose swapaxes movedim t flip roll narrow select pixel_shuffle",
    copy: "__getitem__ index_select repeat repeat_interleave",
    expand: "expand expand_as broadcast_to",
    split: "chunk split unbind",
    concatenate: "cat concat concatenate stack hstack column_stack",
    dropout: f"dropout alpha_dropout feature_alpha_dropout {_in_dimensions('dropout')}",
    add: "add __add__ __radd__ __iadd__",
    partial(add, sign=-1): "sub subtract __sub__ __isub__",
    lambda site, a, b: add(site, b, a, -1): "__rsub__",
    lambda site, x: site.scaled(x.node, -1): "neg negative __neg__",
    multiply: "mul multiply __mul__ __rmul__ __imul__",
    divide: "div divide true_divide __truediv__ __itruediv__",
    matmul: "matmul mm __matmul__",
    convolution: _in_dimensions("conv", "conv_transpose"),
    reduce: "mean sum amax max",
    maximum: "maximum",
    softmax: "softmax log_softmax",
    prelu: "prelu",
    _activation(lambda: curves.RELU): "relu",
    _activation(lambda: curves.leaky(-1.0)): "abs __abs__",
    _activation(_clamp): "clamp clip",
    _activation(lambda min: _clamp(min)): "clamp_min",
    _activation(lambda max: _clamp(None, max)): "clamp_max",
    **{
        _activation(partial(curves.SMOOTH.get, name)): name  # type: ignore[arg-type]
        for name in ("sigmoid", "tanh", "silu", "mish", "hardswish")
    },
}
# Functions of the same names elsewhere in torch take other arguments.
_FUNCTIONAL: dict[Callable[..., Any], str] = {
    linear: "linear",
    pad: "pad",
    batch_norm: "batch_norm",
    layer_norm: "layer_norm",
    group_norm: "group_norm",
    pool: _in_dimensions("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"),
    interpolate: "interpolate",
    softplus: "softplus",
    hardsigmoid: "hardsigmoid",
    _activation(lambda negative_slope=0.01: curves.leaky(negative_slope)): "leaky_relu",
    _activation(lambda min_val=-1.0, max_val=1.0: _clamp(min_val, max_val)): "hardtanh",
    _activation(lambda: _clamp(0, 6)): "relu6",
    _activation(_elu): "elu",
    _activation(_gelu): "gelu",
}
# The rules of these call the function itself, so its in-place twin would spoil their bounds.
_OUT_OF_PLACE = (permute, copy, split, pool)

RULES: dict[Any, Callable[..., Any]] = {
    getattr(space, name + suffix): rule
    for table, spaces in ((_ANYWHERE, (torch, Tensor, functional)), (_FUNCTIONAL, (functional,)))
    for rule, names in table.items()
    for name in names.split()
    for suffix in (("",) if rule in _OUT_OF_PLACE else ("", "_"))
    for space in spaces
    if callable(getattr(space, name + suffix, None))
}
RULES |= {Tensor.T.__get__: permute, Tensor.mT.__get__: permute}  # type: ignore[attr-defined]
# Their arguments hold the batch size, or tensors of which only the layout counts.
SIZED = {function for function, rule in RULES.items() if rule in (cast, reshape, expand)}
