"""ONNX's operators that move entries about, or work out shapes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.exchange.kernels import Kernel, checked, nearest_sources
from lightning_robust.exchange.values import Call, Value, limit, shaped

_PADDINGS = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _integers(numbers: Any) -> Value:
    return Value.constant(torch.tensor(numbers, dtype=torch.int64))


def _shape(call: Call) -> Value:
    return _integers(call[0].shape[call.setting("start", 0) : call.setting("end")])


def _constant_of_shape(call: Call) -> Value:
    shape = call.constant(0).tolist()
    limit(shape)
    filling = torch.tensor(call.setting("value", np.zeros(1, np.float32))).reshape(())
    return Value.constant(
        (filling.to(call.like) if filling.is_floating_point() else filling).expand(shape)
    )


def _range(call: Call) -> Value:
    start, stop, step = (call.constant(place).item() for place in range(3))
    limit([abs(math.ceil((stop - start) / step))])
    return Value.constant(torch.arange(start, stop, step).to(call.constant(0)))


def _triangle(call: Call) -> Value:
    keep = torch.triu if call.setting("upper", 1) else torch.tril
    return call[0].holding(keep(call[0].stacked(), call.setting("k", 0, place=1)))


def _reshape(call: Call) -> Value:
    x = call[0]
    shape = list(call.setting("shape", place=1))
    if not call.setting("allowzero"):
        shape = [x.shape[axis] if side == 0 else side for axis, side in enumerate(shape)]
    size = math.prod(x.shape)
    batch = call.file_batch
    if x.varies and batch > 1 and (shape[:1] == [batch] or math.prod(shape) == size * batch):
        # The file has its batch size here. `load_onnx` tries this reading against onnxruntime.
        multiples = [axis for axis, side in enumerate(shape) if side > 0 and side % batch == 0]
        if multiples:
            shape[shape.index(batch) if batch in shape else multiples[0]] //= batch
    if -1 in shape:
        shape[shape.index(-1)] = size // -math.prod(shape)
    return x.reshaped(shape)


def _flatten(call: Call) -> Value:
    axis = call.setting("axis", 1)
    shape = call[0].shape
    return call[0].reshaped((math.prod(shape[:axis]), math.prod(shape[axis:])))


def _axes(call: Call) -> list[int] | None:
    axes = call.setting("axes", place=1)
    return [axes] if isinstance(axes, int) else axes


def _squeeze(call: Call) -> Value:
    x = call[0]
    ones = [axis for axis, side in enumerate(x.shape) if side == 1]
    dropped = set(map(x.axis, _axes(call) or ones))
    return x.reshaped([side for axis, side in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(call: Call) -> Value:
    shape = list(call[0].shape)
    axes = _axes(call) or []
    rank = len(shape) + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        shape.insert(axis, 1)
    return call[0].reshaped(shape)


def _permuted(x: Value, order: list[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    long_axes = [axis for axis in order if x.shape[axis] != 1]
    if long_axes == sorted(long_axes):
        return x.reshaped(shape)
    if order[0] == 0:
        return Value(x.merged().permute(order), shape, x.runs)
    return Value(x.stacked().permute(0, *(axis + 1 for axis in order)), shape, x.runs)


def _transpose(call: Call) -> Value:
    x = call[0]
    return _permuted(x, list(map(x.axis, call.setting("perm", range(x.rank)[::-1]))))


def for_runs(value: Value, runs: int | None, device: torch.device) -> Value:
    """A constant, with a copy for each run."""
    if value.varies or runs is None:
        return value
    return Value(value.stacked().to(device).expand(runs, *value.shape), value.shape, runs)


def _concat(call: Call) -> Value:
    values = [value for value in call.given if math.prod(value.shape)] or call.given[:1]
    axis = values[0].axis(call.setting("axis"))
    limit([sum(math.prod(value.shape) for value in values)])
    values = [for_runs(value, call.runs, call.like.device) for value in values]
    parts = [value.along([axis]) for value in values]
    _, shift = parts[0]
    return values[0].rebuilt(torch.cat([tensor for tensor, _ in parts], axis + shift), shift)


def _taken(x: Value, axis: int, places: range) -> Value:
    if places == range(x.shape[axis]):
        return x
    tensor, shift = x.along([axis])
    if places.step < 0:
        indices = torch.tensor(places, dtype=torch.int64, device=tensor.device)
        return x.rebuilt(tensor.index_select(axis + shift, indices), shift)
    before = [slice(None)] * (axis + shift)
    return x.rebuilt(tensor[(*before, slice(places.start, places.stop, places.step))], shift)


def _slice(call: Call) -> Value:
    x = call[0]
    starts = call.setting("starts", place=1)
    ends = call.setting("ends", place=2)
    axes = call.setting("axes", range(len(starts)), place=3)
    steps = call.setting("steps", [1] * len(starts), place=4)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        side = x.shape[x.axis(axis)]
        is_disputed = step < 0 and end in (2**31 - 1, 2**63 - 1)
        call.require(not is_disputed, "it is empty in ONNX, and a reversal in onnxruntime")
        # ONNX moves a start before the first entry onto it, where Python would take nothing.
        x = _taken(x, x.axis(axis), range(side)[max(start, -side) : end : step])
    return x


def _split(call: Call) -> list[Value]:
    x = call[0]
    axis = x.axis(call.setting("axis", 0))
    count = len(call.node.outputs)
    sizes = call.setting("split", [math.ceil(x.shape[axis] / count)] * count, place=1)
    ends = np.cumsum([0, *sizes]).tolist()
    every = range(x.shape[axis])
    return [_taken(x, axis, every[ends[part] : ends[part + 1]]) for part in range(count)]


def _gathered(call: Call, x: Value, indices: Value, axis: int) -> Value:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    limit(shape)
    if indices.varies:
        call.require(not x.varies and axis == 0, "both its table and its indices vary")
        table = shaped(x.tensor, (x.shape[0], math.prod(x.shape[1:])))
        return Value(table[indices.tensor], shape, indices.runs)
    side = x.shape[axis]
    places = indices.tensor.flatten().long()
    tensor, shift = x.along([axis])
    places = torch.where(places < 0, places + side, places).to(tensor.device)
    return Value(tensor.index_select(axis + shift, places), shape, x.runs)


def _gather(call: Call) -> Value:
    return _gathered(call, call[0], call[1], call[0].axis(call.setting("axis", 0)))


def _gather_nd(call: Call) -> Value:
    call.require(not call.setting("batch_dims"), "it has batch_dims")
    x = call[0]
    depth = call[1].shape[-1]
    indices = call[1].reshaped(call[1].shape[:-1]) if depth == 1 else None
    if indices is None:
        places = call.constant(1)
        strides = [math.prod(x.shape[axis + 1 : depth]) for axis in range(depth)]
        places = places % torch.tensor(x.shape[:depth]) * torch.tensor(strides)
        indices = Value.constant(places.sum(-1))
    return _gathered(call, x.reshaped((math.prod(x.shape[:depth]), *x.shape[depth:])), indices, 0)


def _one_hot(call: Call) -> Value:
    indices = call[0]
    call.require(call.setting("axis", -1) in (-1, indices.rank), "its new axis is not the last")
    depth = int(call.constant(1).item())
    limit([depth, depth])
    off, on = call.constant(2)
    is_own = torch.eye(depth, dtype=torch.bool, device=on.device)
    table = torch.where(is_own, on, off).to(indices.tensor.device)
    return _gathered(call, Value.constant(table), indices.holding(indices.tensor.long()), 0)


def _expand(call: Call) -> Value:
    x = call[0]
    shape = np.broadcast_shapes(x.shape, tuple(call.constant(1).tolist()))
    limit(shape)
    if math.prod(shape) == math.prod(x.shape):
        return x.reshaped(shape)
    return Value(x.stacked(len(shape)).expand(x.copies, *shape), shape, x.runs)


def _tile(call: Call) -> Value:
    repeats = call.constant(1).tolist()
    limit([*repeats, *call[0].shape])
    return call[0].rebuilt(call[0].stacked().repeat(1, *repeats), 1)


def _depth_to_space(call: Call) -> Value:
    x = call[0]
    block = call.setting("blocksize")
    if call.setting("mode", "DCR") == "DCR":
        batch, channels, *sides = x.shape
        blocks = x.reshaped((batch, block**2, channels // block**2, *sides))
        x = _permuted(blocks, [0, 2, 1, 3, 4]).reshaped(x.shape)
    return x.rebuilt(functional.pixel_shuffle(x.merged(), block))


def padded(tensor: Tensor, pads: list[int], mode: str = "constant", value: float = 0) -> Tensor:
    """`pads` are in ONNX's order, for the last axes: all the beginnings, then all the ends."""
    half = len(pads) // 2
    last_first = [pads[axis + end] for axis in reversed(range(half)) for end in (0, half)]
    if not any(pads):
        return tensor
    return functional.pad(tensor, last_first, mode, value if mode == "constant" else None)


def _pad(call: Call) -> Value:
    x = call[0]
    given = call.setting("pads", place=1)
    axes = list(map(x.axis, call.setting("axes", range(x.rank), place=3)))
    before = [0] * x.rank
    after = [0] * x.rank
    for place, axis in enumerate(axes):
        before[axis] = given[place]
        after[axis] = given[place + len(axes)]
    limit(map(sum, zip(x.shape, before, after, strict=True)))
    moved = [axis for axis in range(x.rank) if before[axis] or after[axis]]
    if not moved:
        return x
    value = np.ravel(call.setting("value", 0, place=2)).tolist()[0]
    mode = _PADDINGS[call.setting("mode", "constant")]
    call.require(mode == "constant" or min(given) >= 0, "runtimes differ on whether it crops first")
    # Torch's other modes pad all the axes after the first two.
    first = moved[0] if mode == "constant" else min(moved[0], 2)
    tensor, shift = x.along(moved)
    return x.rebuilt(padded(tensor, before[first:] + after[first:], mode, value), shift)


def _resize(call: Call) -> Value:
    x = call[0]
    scales, sizes = _resize_targets(call)
    limit(sizes or [*x.shape, *map(math.ceil, scales)])
    call.require(call.setting("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    if call.file_batch > 1 and len(sizes) == x.rank:
        call = replace(call, inputs=[*call.inputs[:3], _integers([x.shape[0], *sizes[1:]])])
    if call.setting("mode", "nearest") != "nearest":
        return _interpolated(call)
    sources = nearest_sources(Kernel.of(call))
    flat = x.reshaped((1, math.prod(x.shape)))
    return _gathered(call, flat, Value.constant(torch.tensor(sources)), 1).reshaped(sources.shape)


def _resize_targets(call: Call) -> tuple[list[float], list[int]]:
    """Its scales and its sizes, of which one is empty."""
    scales = call.setting("scales", [], place=1 if call.opset < 11 else 2)
    return scales, call.setting("sizes", [], place=3)


@checked
def _interpolated(call: Call) -> Value:
    x = call[0]
    scales, sizes = _resize_targets(call)
    mode = call.setting("mode")
    default = "asymmetric" if call.opset < 11 else "half_pixel"
    coordinates = call.setting("coordinate_transformation_mode", default)
    known = ("half_pixel", "pytorch_half_pixel", "align_corners")
    call.require(mode == "linear" and coordinates in known, f"it is {mode}, with {coordinates}")
    is_plain = not call.setting("antialias") and not call.setting("axes")
    keeps_channels = scales[:2] == [1, 1] or tuple(sizes[:2]) == x.shape[:2]
    call.require(is_plain and keeps_channels, "it has antialias or axes, or resizes channels")
    resized = functional.interpolate(
        x.merged(),
        size=sizes[2:] or None,
        scale_factor=None if sizes else scales[2:],
        mode=_LINEAR_MODES[x.rank - 2],
        align_corners=coordinates == "align_corners",
    )
    return x.rebuilt(resized)


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": _shape,
    "Size": lambda call: _integers(math.prod(call[0].shape)),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
