"""Each supported function of torch, and the rule that writes it in terms of the nodes."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph import curves
from lightning_robust.networks.graph.rules import (
    activations,
    attention,
    elementwise,
    layout,
    normalization,
    products,
    recurrent,
    reductions,
    softmax,
    spatial,
    steps,
)
from lightning_robust.networks.graph.rules.activations import clamp, clamp_curve, of_curve
from lightning_robust.networks.graph.rules.elementwise import add, divide, power
from lightning_robust.networks.graph.translation import Rule, written_as


def _in_dimensions(*names: str) -> str:
    return " ".join(f"{name}{d}d" for name in names for d in (1, 2, 3))


_ANYWHERE: dict[Rule, str] = {
    layout.cast: (
        "to type type_as float double half bfloat16 long int cpu cuda contiguous clone detach"
    ),
    steps.rounding: "round floor ceil trunc",
    layout.reshape: "flatten unflatten view reshape view_as reshape_as squeeze unsqueeze",
    layout.permute: (
        "permute transpose swapaxes swapdims movedim moveaxis t flip roll narrow select "
        "pixel_shuffle pixel_unshuffle"
    ),
    layout.copy: (
        "__getitem__ index_select gather take_along_dim repeat tile repeat_interleave tril triu "
        "unfold"
    ),
    layout.expand: "expand expand_as broadcast_to",
    layout.split: "chunk split split_with_sizes tensor_split unbind",
    layout.concatenate: "cat concat concatenate stack hstack column_stack",
    layout.dropout: f"dropout alpha_dropout feature_alpha_dropout {_in_dimensions('dropout')}",
    layout.masked_fill: "masked_fill",
    add: "add __add__ __radd__ __iadd__",
    partial(add, sign=-1): "sub subtract __sub__ __isub__",
    lambda site, a, b: add(site, b, a, -1): "__rsub__",
    lambda site, x: site.scaled(x.node, -1): "neg negative __neg__",
    elementwise.multiply: "mul multiply __mul__ __rmul__ __imul__",
    divide: "div divide true_divide __truediv__ __itruediv__",
    lambda site, a, b: divide(site, b, a): "__rdiv__ __rtruediv__",
    elementwise.blend: "lerp",
    elementwise.maximum: "maximum",
    partial(elementwise.maximum, sign=-1): "minimum",
    power: "pow __pow__ __ipow__",
    lambda site, a, b: power(site, b, a): "__rpow__",
    partial(power, exponent=2): "square",
    partial(power, exponent=0.5): "sqrt",
    partial(power, exponent=-0.5): "rsqrt",
    partial(power, exponent=-1): "reciprocal",
    elementwise.exp: "exp",
    elementwise.log: "log",
    written_as(lambda x: 2**x): "exp2",
    written_as(lambda x: x.log() / math.log(2)): "log2",
    written_as(lambda x: x.log() / math.log(10)): "log10",
    written_as(lambda x: x.exp() - 1): "expm1",
    written_as(lambda x: (x + 1).log()): "log1p",
    products.matmul: "matmul mm bmm mv __matmul__",
    lambda site, a, b: products.matmul(site, b, a): "__rmatmul__",
    written_as(products.added_product): "addmm baddbmm",
    products.einsum: "einsum",
    spatial.convolution: _in_dimensions("conv", "conv_transpose"),
    reductions.reduce: "mean sum amax amin logsumexp",
    elementwise.extreme: "max min",
    written_as(reductions.variance): "var",
    written_as(reductions.deviation): "std",
    written_as(reductions.with_mean(reductions.variance)): "var_mean",
    written_as(reductions.with_mean(reductions.deviation)): "std_mean",
    written_as(reductions.norm): "norm",
    written_as(normalization.cosine_similarity, operands=(0, 1)): "cosine_similarity",
    normalization.rms_norm: "rms_norm",
    softmax.softmax: "softmax log_softmax",
    activations.prelu: "prelu",
    activations.selu: "selu",
    written_as(activations.celu): "celu",
    of_curve(lambda: curves.RELU): "relu",
    of_curve(lambda: curves.ABS): "abs __abs__",
    clamp: "clamp clip clamp_min",
    lambda site, x, max: clamp(site, x, None, max): "clamp_max",
    **{
        of_curve(partial(curves.SMOOTH.__getitem__, name)): name
        for name in ("sigmoid", "tanh", "erf", "silu", "mish", "hardswish")
    },
}
# Functions of the same names elsewhere in torch take other arguments.
_FUNCTIONAL: dict[Rule, str] = {
    products.linear: "linear",
    layout.pad: "pad",
    layout.embedding: "embedding",
    layout.one_hot: "one_hot",
    normalization.batch_norm: "batch_norm",
    normalization.layer_norm: "layer_norm",
    normalization.group_norm: "group_norm",
    normalization.instance_norm: "instance_norm",
    written_as(normalization.normalize): "normalize",
    spatial.pool: _in_dimensions("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"),
    spatial.interpolate: "interpolate",
    attention.scaled_dot_product_attention: "scaled_dot_product_attention",
    attention.multi_head_attention: "multi_head_attention_forward",
    activations.softplus: "softplus",
    activations.hardsigmoid: "hardsigmoid",
    written_as(activations.glu): "glu",
    written_as(lambda x: -functional.softplus(-x)): "logsigmoid",
    of_curve(lambda negative_slope=0.01: curves.leaky(negative_slope)): "leaky_relu",
    of_curve(lambda min_val=-1.0, max_val=1.0: clamp_curve(min_val, max_val)): "hardtanh",
    of_curve(lambda: clamp_curve(0, 6)): "relu6",
    of_curve(activations.elu_curve): "elu",
    of_curve(activations.gelu_curve): "gelu",
}
# The rules of these call the function itself, so its in-place twin would spoil their bounds.
_OUT_OF_PLACE = (layout.permute, layout.copy, layout.split, spatial.pool)

RULES: dict[Any, Rule] = {
    getattr(space, name + suffix): rule
    for table, spaces in ((_ANYWHERE, (torch, Tensor, functional)), (_FUNCTIONAL, (functional,)))
    for rule, names in table.items()
    for name in names.split()
    for suffix in (("",) if rule in _OUT_OF_PLACE else ("", "_"))
    for space in spaces
    if callable(getattr(space, name + suffix, None))
}
RULES |= {
    Tensor.T.__get__: layout.permute,  # type: ignore[attr-defined]
    Tensor.mT.__get__: layout.permute,  # type: ignore[attr-defined]
    torch.where: layout.where,
    Tensor.where: lambda site, a, condition, b: layout.where(site, condition, a, b),
    torch.linalg.matmul: products.matmul,
    torch.linalg.norm: written_as(reductions.linalg_norm),
    torch.linalg.vector_norm: written_as(reductions.vector_norm),
    torch.special.expit: RULES[torch.sigmoid],
    torch.special.erf: RULES[torch.erf],
    torch.special.softmax: softmax.softmax,
    torch.special.log_softmax: softmax.softmax,
}
RULES |= {getattr(torch, name): recurrent.layers for name in recurrent.CELLS}
RULES |= {getattr(torch, f"{name}_cell"): recurrent.cell for name in recurrent.CELLS}

# Each value of their results is one of their first argument, if it is a floating-point one.
COPYING = (layout.cast, layout.reshape, layout.permute, layout.copy, layout.split)
# Their arguments hold the batch size, or tensors of which only the layout counts.
SIZED = {
    function
    for function, rule in RULES.items()
    if rule in (layout.cast, layout.reshape, layout.expand)
}
