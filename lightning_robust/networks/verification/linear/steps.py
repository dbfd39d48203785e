"""The linear maps that a network is lowered to, forwards on values and backwards on coefficients.

A step sees one example's values as one flat column. None adds a constant: `Value` carries those.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.verification.linear.coefficients import (
    Coefficients,
    Image,
    Pair,
    Window,
)

_LONG_ROW = 256
_WORTH_SORTING_OUT = 2_000_000  # Multiplications for each example.
_FULL_PRODUCT = 64  # A matrix with fewer rows spends its time on reading the other factor.


@dataclass(frozen=True, eq=False)
class Step:
    """`size` values, computed from those of other steps. The network's input has none."""

    inputs: tuple["Step", ...]
    size: int

    @cached_property
    def image(self) -> Image | None:
        """Its shape, if a convolution wrote it and each value has stayed in its place."""
        return None

    @property
    def fan_in(self) -> int:
        """The multiplications that each of its values takes."""
        return 1

    def evaluate(self, *inputs: Tensor) -> Tensor:
        """(size, k) from its inputs' values, up to rounding."""
        raise NotImplementedError


class Linear(Step):
    """A linear map of the sum of its inputs."""

    @property
    def fan_out(self) -> int:
        """The most roundings that a float32 coefficient meets in `backward`."""
        return 2

    def evaluate(self, *inputs: Tensor) -> Tensor:
        return self.forward(sum(inputs[1:], inputs[0]))

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        """(size, k) from (n, k). With `absolute`, each weight is replaced by its magnitude."""
        raise NotImplementedError

    def backward(self, a: Coefficients) -> Coefficients:
        """The same functions, written over its input."""
        raise NotImplementedError


class Sum(Linear):
    @cached_property
    def image(self) -> Image | None:
        return self.inputs[0].image or self.inputs[-1].image

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return x

    def backward(self, a: Coefficients) -> Coefficients:
        return a


@dataclass(frozen=True, eq=False)
class Scale(Linear):
    factors: Tensor  # (size, 1)

    @cached_property
    def image(self) -> Image | None:
        return self.inputs[0].image

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return x * (self.factors.abs() if absolute else self.factors)

    def backward(self, a: Coefficients) -> Coefficients:
        return a.with_values(a.values * a.pick(self.factors).to(a.values))


@dataclass(frozen=True, eq=False)
class Gather(Linear):
    """Value i is the input's value `places[i]`, or 0 where that is one past the input's end."""

    places: Tensor

    @cached_property
    def fan_out(self) -> int:
        return int(self.places.bincount(minlength=self.inputs[0].size + 1)[:-1].max())

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return torch.cat([x, torch.zeros_like(x[:1])]).index_select(0, self.places)

    def backward(self, a: Coefficients) -> Coefficients:
        values = a.whole().values.flatten(1)
        sums = values.new_zeros(self.inputs[0].size + 1, values.shape[1])
        sums.scatter_add_(0, self.places[:, None].expand_as(values), values)
        return Coefficients(sums[:-1].unflatten(1, a.values.shape[1:]), a.examples)


@dataclass(frozen=True, eq=False)
class Dense(Linear):
    """A matrix, applied to each run of as many values as it has columns."""

    weight: Tensor

    @property
    def fan_in(self) -> int:
        return self.weight.shape[1]

    @property
    def fan_out(self) -> int:
        return len(self.weight) + 1

    @cached_property
    def _magnitudes(self) -> Tensor:
        return self.weight.abs()

    @cached_property
    def _transposed(self) -> dict[torch.dtype, Tensor]:
        return {self.weight.dtype: self.weight.T, torch.float32: self.weight.float().T}

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return _on_runs(self._magnitudes if absolute else self.weight, x)

    def backward(self, a: Coefficients) -> Coefficients:
        matrix, values = self._transposed[a.values.dtype], a.whole().values
        if a.only is not None and len(values) == len(self.weight):
            rows = functional.embedding(a.only, matrix.T).permute(2, 0, 1)
            result = values.new_empty(rows.shape)
            return Coefficients(
                torch.mul(rows, values.gather(0, a.only[None]), out=result), a.examples
            )
        if values.is_cpu and len(values) == len(self.weight) and len(matrix) >= _LONG_ROW:
            _, owners, counts = a.examples.unique_consecutive(
                return_inverse=True, return_counts=True
            )
            if matrix.numel() * values[0].numel() >= _WORTH_SORTING_OUT * len(counts):
                return Coefficients(_without_zeros(matrix.T, values, owners, counts), a.examples)
        values = _on_runs(matrix, values.flatten(1))
        return Coefficients(values.unflatten(1, a.values.shape[1:]), a.examples)


def _without_zeros(weight: Tensor, values: Tensor, owners: Tensor, counts: Tensor) -> Tensor:
    """The transposed product, for each owner's run of tiles. Its inactive ReLUs drop out."""
    sizes = values.new_zeros(len(counts), len(values))
    is_used = sizes.index_add_(0, owners, values.abs().amax(2).T) != 0
    by_owner = is_used.nonzero()[:, 1].contiguous().split(is_used.sum(1).tolist())
    result = values.new_empty(weight.shape[1], *values.shape[1:])
    widths = (counts * values.shape[2]).tolist()
    runs = (each.flatten(1).split(widths, 1) for each in (values, result))
    most = 0.8 * len(values)
    for used, own, out in zip(by_owner, *runs, strict=True):
        if used.numel() < most:
            torch.mm(weight.index_select(0, used).T, own.index_select(0, used), out=out)
        else:
            torch.mm(weight.T, own, out=out)
    return result


def _on_runs(matrix: Tensor, x: Tensor) -> Tensor:
    if len(x) == matrix.shape[1]:
        return matrix @ x
    runs = x.unflatten(0, (-1, matrix.shape[1]))
    return torch.bmm(matrix.expand(len(runs), -1, -1), runs).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Convolution(Linear):
    """In two dimensions. It is made of matrix products, whose rounding we can bound.

    Attributes:
        weight: (output channels, input channels of a group, height, width).
        padding: The zeros above and to the left. Below 0, it skips that much of the input.
    """

    weight: Tensor
    reads: Image
    writes: Image
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    @cached_property
    def image(self) -> Image | None:
        return self.writes

    @property
    def fan_in(self) -> int:
        return math.prod(self.weight.shape[1:])

    @property
    def fan_out(self) -> int:
        """A product sums over the channels, and its results are then added tap by tap."""
        return len(self.weight) + self.weight[0, 0].numel() + 1

    @cached_property
    def _transposed(self) -> dict[torch.dtype, list[Tensor]]:
        """`_kernel_rows` in parts (groups, rows × width × inputs, outputs) that fill a product."""
        rows = max(1, _FULL_PRODUCT // self._kernel_rows.shape[2])
        parts = [part.transpose(0, 1).flatten(1, 2) for part in self._kernel_rows.split(rows)]
        return {self.weight.dtype: parts, torch.float32: [part.float() for part in parts]}

    @cached_property
    def _kernel_rows(self) -> Tensor:
        """(kernel's height, groups, its width × a group's inputs, a group's outputs)."""
        groups = self.reads.channels // self.weight.shape[1]
        grouped = self.weight.unflatten(0, (groups, -1))
        return grouped.permute(3, 0, 4, 2, 1).flatten(2, 3).contiguous()

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        kernel = self._kernel_rows.abs() if absolute else self._kernel_rows
        groups, count = kernel.shape[1], x.shape[1]
        x = x.reshape(groups, -1, *self.reads[1:], count)
        rows, columns = self._taps(self.writes[1:], self.reads[1:], self.padding)
        result = x.new_zeros(groups, kernel.shape[3], self.size // self.writes.channels * count)
        for weights, (output_rows, input_rows) in zip(kernel, rows, strict=True):
            read = x.new_zeros(groups, len(columns), x.shape[1], *self.writes[1:], count)
            for tap, (output_columns, input_columns) in enumerate(columns):
                read[:, tap, :, output_rows, output_columns] = x[:, :, input_rows, input_columns]
            result.baddbmm_(weights.mT, read.view(groups, kernel.shape[2], -1))
        return result.view(self.size, count)

    def backward(self, a: Coefficients) -> Coefficients:
        if a.window is None or a.window.image != self.writes:
            values = self._spread(a.whole().values, self.writes[1:], self.reads[1:], self.padding)
            return Coefficients(values, a.examples)
        window = self._read_by(a.window)
        if window.size == self.weight.shape[2:] and self.weight.shape[1] == self.reads.channels:
            # The first patch of a neuron is just its kernel.
            values = self.weight.flatten(1).T.to(a.values) @ a.values.flatten(1)
            values = values.unflatten(1, a.values.shape[1:])
        else:
            values = self._spread(a.values, a.window.size, window.size, (0, 0))
        if window.overhangs:
            inside = window.inside[:, :, None].to(values)
            values.unflatten(0, (self.reads.channels, -1)).mul_(inside)
        patches = Coefficients(values, a.examples, window)
        return patches if len(values) < self.inputs[0].size else patches.whole()

    def _read_by(self, window: Window) -> Window:
        stride, corner, size = [], [], []
        overhangs = window.overhangs
        for axis, taps in enumerate(self.weight.shape[2:]):
            step = self.stride[axis]
            stride.append(window.stride[axis] * step)
            corner.append(window.corner[axis] * step - self.padding[axis])
            size.append((window.size[axis] - 1) * step + (taps - 1) * self.dilation[axis] + 1)
            last = (self.writes[1 + axis] - 1) * step + (taps - 1) * self.dilation[axis]
            overhangs |= self.padding[axis] > 0 or last - self.padding[axis] >= self.reads[1 + axis]
        return Window(
            self.reads, window.places, _pair(stride), _pair(corner), _pair(size), overhangs
        )

    def _spread(self, values: Tensor, outputs: Pair, inputs: Pair, padding: Pair) -> Tensor:
        """The transposed convolution, a few rows of the kernel at a time."""
        groups, count = self._kernel_rows.shape[1], values.shape[1] * values.shape[2]
        flat = values.reshape(groups, self._kernel_rows.shape[3], -1)
        rows, columns = self._taps(outputs, inputs, padding)
        result = values.new_zeros(groups, self.weight.shape[1], *inputs, count)
        shape = (groups, -1, len(columns), self.weight.shape[1], *outputs, count)
        parts = (torch.bmm(part, flat).view(shape) for part in self._transposed[values.dtype])
        by_row = (row for part in parts for row in part.unbind(1))
        for products, (output_rows, input_rows) in zip(by_row, rows, strict=True):
            sources = products[:, :, :, output_rows].unbind(1)
            target = result[:, :, input_rows]
            for source, (output_columns, input_columns) in zip(sources, columns, strict=True):
                target[:, :, :, input_columns].add_(source[:, :, :, output_columns])
        return result.view(-1, *values.shape[1:])

    def _taps(self, outputs: Pair, inputs: Pair, padding: Pair) -> list[list[tuple[slice, slice]]]:
        """For each axis and each tap along it, the outputs that read an input, and those inputs."""
        axes: list[list[tuple[slice, slice]]] = [[], []]
        for axis, taps in enumerate(self.weight.shape[2:]):
            stride = self.stride[axis]
            for tap in range(taps):
                shift = tap * self.dilation[axis] - padding[axis]
                first = max(0, -(shift // stride))
                count = max(0, min(outputs[axis], (inputs[axis] - 1 - shift) // stride + 1) - first)
                start = first * stride + shift
                read = slice(start, start + count * stride, stride)
                axes[axis].append((slice(first, first + count), read))
        return axes


def _pair(values: list[int]) -> Pair:
    return values[0], values[1]


@dataclass(frozen=True, eq=False)
class Mapped(Linear):
    """Any other linear function of torch. Autograd gives its transpose.

    Attributes:
        function, absolute: The map, and the map with the magnitudes of its weights. They treat
            each entry along the first dimension alone.
        entry: The shape of such an entry.
    """

    function: Callable[[Tensor], Tensor]
    absolute: Callable[[Tensor], Tensor]
    entry: tuple[int, ...]
    terms: int = 1

    @property
    def fan_in(self) -> int:
        return self.terms

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        function = self.absolute if absolute else self.function
        return function(x.T.reshape(-1, *self.entry)).reshape(x.shape[1], -1).T.contiguous()

    def backward(self, a: Coefficients) -> Coefficients:
        values = a.whole().values.flatten(1).double()
        with torch.enable_grad():
            x = values.new_zeros(self.inputs[0].size, values.shape[1], requires_grad=True)
            [transposed] = torch.autograd.grad(self.forward(x), x, values)
        transposed = transposed.to(a.values).contiguous()
        return Coefficients(transposed.unflatten(1, a.values.shape[1:]), a.examples)
