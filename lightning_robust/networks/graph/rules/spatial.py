"""Convolutions, pooling and resizing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_robust.networks.graph import nodes
from lightning_robust.networks.graph.idioms import Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.translation import Site, require, require_constant

_EXACT_INTEGERS = 256  # Even bfloat16 holds every whole number below this.


def convolution(
    site: Site, x: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
) -> Node:
    require_constant(weight, bias)
    require(x.sample.ndim == weight.ndim, "its input has no batch dimension")
    transposed = "transpose" in site.call.name
    if transposed:
        names = ["stride", "padding", "output_padding", "groups", "dilation"]
    else:
        names = ["stride", "padding", "dilation", "groups"]
    options = dict(zip(names, args, strict=False)) | kwargs
    function = partial(site.call.function, **options)
    if site.training and weight.ndim == 4 and weight.is_cpu:
        function = partial(_channels_last, function)
    return nodes.Weighted(
        inputs=(x.node,),
        function=function,
        weight=weight,
        bias=bias,
        kind="transposed" if transposed else "convolution",
        groups=options.get("groups", 1),
    )


def _channels_last(
    function: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Convolve in the layout that is quickest on a CPU.

    It is set at each call, since `abs` forgets the layout of weights with one input channel, and
    adding a middle and a spread of different layouts is several times slower.
    """
    return function(x, weight.to(memory_format=torch.channels_last), bias)


def pool(site: Site, x: Value, *args: Any, **kwargs: Any) -> Node:
    name = site.call.name
    require(len(site.call.results) == 1, "it returns indices")
    divisor = kwargs.get("divisor_override", args[5] if len(args) > 5 else None)
    if "avg" in name and divisor is not None and divisor < 0:
        kwargs = kwargs | {"divisor_override": -divisor}
        return site.scaled(pool(site, x, *args[:5], **kwargs), -1)
    return nodes.Pool((x.node,), site.on_first(*args, **kwargs), int(name[-2]), "max" in name)


def interpolate(site: Site, x: Value, **options: Any) -> Node:
    require("cubic" not in options["mode"], "cubic interpolation has negative weights")
    require(options["mode"] != "lanczos", "Lanczos interpolation has negative weights")
    resize = site.on_first(**options)
    if not options["mode"].startswith("nearest"):
        return nodes.Pool((x.node,), resize, x.sample.ndim - 2)
    sources = _source_pixels(resize, x.sample).to(site.like.device)
    sides = site.result.shape[2:]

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
