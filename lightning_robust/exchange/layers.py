"""ONNX's convolutions, pools, normalisations and recurrent layers."""

import math
from collections.abc import Callable, Sequence
from operator import floordiv
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.exchange.kernels import checked
from lightning_robust.exchange.layout import for_runs, padded
from lightning_robust.exchange.values import Call, Value, limit

# For each of torch's gates, its place among ONNX's.
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
_CELLS: dict[tuple[str, ...], Callable[..., tuple[Tensor, ...]]] = {
    ("LSTM", "Sigmoid", "Tanh", "Tanh"): torch.lstm,
    ("GRU", "Sigmoid", "Tanh"): torch.gru,
    ("RNN", "Tanh"): torch.rnn_tanh,
    ("RNN", "Relu"): torch.rnn_relu,
}


class _Windows:
    """How a kernel slides over the sides of a node's first input."""

    def __init__(self, call: Call, kernel: Sequence[int]) -> None:
        self.count = len(kernel)
        call.require(1 <= self.count == call[0].rank - 2 <= 3, f"it has {self.count} dimensions")
        self.kernel = list(kernel)
        self.strides = call.setting("strides", [1] * self.count)
        self.dilations = call.setting("dilations", [1] * self.count)
        pads = call.setting("pads", [0] * 2 * self.count)
        self.before = pads[: self.count]
        self.after = pads[self.count :]
        rule = call.setting("auto_pad", "NOTSET")
        if rule.startswith("SAME"):
            for axis, side in enumerate(call[0].shape[2:]):
                stride = self.strides[axis]
                span = (kernel[axis] - 1) * self.dilations[axis] + 1
                total = (math.ceil(side / stride) - 1) * stride + span - side
                # onnxruntime would crop both ends, and other runtimes only the last.
                call.require(total >= -1, "its auto_pad asks for negative padding. Spell it out")
                total = max(0, total)
                self.before[axis] = (total + (rule == "SAME_LOWER")) // 2
                self.after[axis] = total - self.before[axis]
        self.sides = list(map(sum, zip(call[0].shape[2:], self.before, self.after, strict=True)))
        limit([*call[0].shape[:2], *self.sides])

    @property
    def pads(self) -> list[int]:
        return self.before + self.after

    @property
    def suit_torch_pools(self) -> bool:
        halves = zip(self.before, self.kernel, strict=True)
        return self.before == self.after and all(2 * pad <= side for pad, side in halves)

    def function(self, name: str) -> Callable[..., Tensor]:
        return getattr(functional, f"{name}{self.count}d")


def _convolution(call: Call) -> Value:
    weight = call.constant(1)
    windows = _Windows(call, weight.shape[2:])
    limit([call[0].shape[0], len(weight), *map(floordiv, windows.sides, windows.strides)])
    tensor = call[0].merged()
    padding = windows.before
    if windows.before != windows.after:
        tensor = padded(tensor, windows.pads)
        padding = [0] * windows.count
    options = (tuple(windows.strides), tuple(padding), tuple(windows.dilations))
    convolve = windows.function("conv")
    groups = call.setting("group", 1)
    return call[0].rebuilt(convolve(tensor, weight, call.constant(2), *options, groups))


def _transposed_convolution(call: Call) -> Value:
    is_explicit = call.setting("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    call.require(is_explicit and not call.setting("output_shape"), "its padding is not spelled out")
    weight = call.constant(1)
    windows = _Windows(call, weight.shape[2:])
    channels = weight.shape[1] * call.setting("group", 1)
    limit([call[0].shape[0], channels, *call[0].shape[2:], *windows.strides])
    is_even = windows.before == windows.after
    result = windows.function("conv_transpose")(
        call[0].merged(),
        weight,
        call.constant(2),
        tuple(windows.strides),
        tuple(windows.before) if is_even else 0,
        tuple(call.setting("output_padding", [0] * windows.count)),
        call.setting("group", 1),
        tuple(windows.dilations),
    )
    return call[0].rebuilt(result if is_even else padded(result, [-pad for pad in windows.pads]))


@checked
def _max_pool(call: Call) -> Value:
    windows = _Windows(call, call.setting("kernel_shape"))
    ceil_mode = bool(call.setting("ceil_mode"))
    tensor = call[0].merged()
    padding = windows.before
    if not windows.suit_torch_pools:
        call.require(max(windows.dilations) == 1 and not ceil_mode, "its padding is uneven")
        # A window that reaches the padding holds the edge too, so copies of it change nothing.
        tensor = padded(tensor, windows.pads, "replicate")
        padding = [0] * windows.count
    pool = windows.function("max_pool")
    options = (windows.kernel, windows.strides, padding, windows.dilations)
    return call[0].rebuilt(pool(tensor, *options, ceil_mode=ceil_mode))


@checked
def _average_pool(call: Call) -> Value:
    windows = _Windows(call, call.setting("kernel_shape"))
    call.require(max(windows.dilations) == 1, "it is dilated")
    ceil_mode = bool(call.setting("ceil_mode"))
    counts_padding = bool(call.setting("count_include_pad"))
    pool = windows.function("avg_pool")
    x = call[0]
    if windows.suit_torch_pools:
        options = (windows.kernel, windows.strides, windows.before, ceil_mode, counts_padding)
        return x.rebuilt(pool(x.merged(), *options))
    call.require(not ceil_mode, "its padding is uneven")

    def means(tensor: Tensor) -> Tensor:
        return pool(padded(tensor, windows.pads), windows.kernel, windows.strides)

    if counts_padding:
        return x.rebuilt(means(x.merged()))
    return x.rebuilt(means(x.merged()) / means(call.like.new_ones(1, 1, *x.shape[2:])))


def _global_pool(function: Callable[..., Tensor]) -> Callable[[Call], Value]:
    def operator(call: Call) -> Value:
        x = call[0]
        return x.rebuilt(function(x.merged(), dim=tuple(range(2, x.rank)), keepdim=True))

    return operator


def _batch_norm(call: Call) -> Value:
    is_training = call.setting("training_mode") or any(call.node.outputs[1:])
    call.require(not is_training, "it normalises by the batch. Export the network in eval mode")
    weight, bias, mean, variance = map(call.constant, range(1, 5))
    epsilon = call.setting("epsilon", 1e-5)
    x = call[0]
    return x.holding(functional.batch_norm(x.merged(), mean, variance, weight, bias, eps=epsilon))


def _last_axes_norm(call: Call) -> Value:
    x = call[0]
    axis = x.axis(call.setting("axis", -1))
    shape = x.shape[axis:]
    tensor, _ = x.along([axis])
    epsilon = call.setting("epsilon", 1e-5)
    weight = call.constant(1).expand(shape)
    if call.node.operator == "RMSNormalization":
        return x.holding(functional.rms_norm(tensor, shape, weight, epsilon))
    bias = None if call.optional(2) is None else call.constant(2).expand(shape)
    return x.holding(functional.layer_norm(tensor, shape, weight, bias, epsilon))


def _group_norm(call: Call) -> Value:
    """InstanceNormalization has a group for each channel."""
    x = call[0]
    channels = x.shape[1]
    # Before opset 21, the channels of a group shared their weight.
    weight, bias = (
        part.repeat_interleave(channels // len(part)) for part in map(call.constant, (1, 2))
    )
    groups = call.setting("num_groups", channels)
    epsilon = call.setting("epsilon", 1e-5)
    return x.holding(functional.group_norm(x.merged(), groups, weight, bias, epsilon))


def _recurrent(call: Call) -> list[Value]:
    """The input is (steps, batch, features), and each state (directions, batch, width)."""
    kind = call.node.operator
    direction = call.setting("direction", "forward")
    directions = 2 if direction == "bidirectional" else 1
    usual = next(list(cell[1:]) for cell in _CELLS if cell[0] == kind)
    activations = call.setting("activations", usual * directions)
    cell = _CELLS.get((kind, *activations[: len(usual)]))
    is_like_torch = (
        activations[: len(usual)] * directions == activations[: len(usual) * directions]
        and direction != "reverse"
        and not any(call.setting(name) for name in ("clip", "input_forget", "layout"))
        and (kind != "GRU" or call.setting("linear_before_reset"))
        and call.optional(4) is None
        and call.optional(7) is None
    )
    call.require(
        cell is not None and bool(is_like_torch), "it has settings that torch's layer lacks"
    )
    assert cell is not None
    x = call[0]
    steps, batch, features = x.shape
    width = call[2].shape[-1]
    limit([steps, batch, directions, len(_GATES[kind]), width])
    sequences = x.stacked().transpose(1, 2).reshape(-1, steps, features)

    def first_state(place: int) -> Tensor:
        given = call.optional(place)
        if given is None:
            return call.like.new_zeros(directions, len(sequences), width)
        if not given.varies:  # It may be written out for the file's whole batch.
            given = Value.constant(call.constant(place)[:, :batch])
        states = for_runs(given, x.runs, call.like.device).stacked()
        return states.transpose(0, 1).reshape(directions, -1, width).contiguous()

    state = (first_state(5), first_state(6)) if kind == "LSTM" else first_state(5)
    has_biases = call.optional(3) is not None
    weights = _recurrent_weights(call, directions)
    is_two_way = directions == 2
    every, *last = cell(sequences, state, weights, has_biases, 1, 0.0, False, is_two_way, True)
    every = every.reshape(x.copies, batch, steps, directions, width).permute(0, 2, 3, 1, 4)
    last = [each.reshape(directions, x.copies, batch, width).transpose(0, 1) for each in last]
    return [x.rebuilt(each, 1) for each in (every, *last)]


def _recurrent_weights(call: Call, directions: int) -> list[Tensor]:
    order = _GATES[call.node.operator]
    weights = []
    for direction in range(directions):
        parts = [call.constant(1)[direction], call.constant(2)[direction]]
        if call.optional(3) is not None:
            parts += call.constant(3)[direction].chunk(2)
        weights += [part.unflatten(0, (len(order), -1))[order].flatten(0, 1) for part in parts]
    return weights


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "GlobalAveragePool": _global_pool(torch.mean),
    "GlobalMaxPool": _global_pool(torch.amax),
    "GroupNormalization": _group_norm,
    "GRU": _recurrent,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _last_axes_norm,
    "LSTM": _recurrent,
    "MaxPool": _max_pool,
    "RMSNormalization": _last_axes_norm,
    "RNN": _recurrent,
}
