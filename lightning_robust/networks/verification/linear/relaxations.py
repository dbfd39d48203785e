"""For each nonlinear operation, planes that enclose its outputs while its inputs lie in a box.

A rule may ignore the rounding of a few operations on its slopes and shifts, which `Bounds` covers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_robust.networks.graph.curves import Curve
from lightning_robust.networks.graph.nodes import Interval, Lookup, MatMul, Node, Normalize
from lightning_robust.networks.graph.precision import EPS
from lightning_robust.networks.verification.linear.coefficients import Coefficients

_TINY = torch.finfo(torch.float64).tiny
_MOST_ROWS = 256  # A look-up with more rows to choose from is bounded by their box.
_CURVE_BLOCK = 2**13  # A curve's lines take some forty values for each neuron.


class Range(NamedTuple):
    """Bounds on a layer's values, (n, examples)."""

    low: Tensor
    high: Tensor

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def spread(self) -> Tensor:
        """Rounded up, so that `middle` ± `spread` holds the range."""
        middle = self.middle
        return (self.high - middle).maximum(middle - self.low) * (1 + 2 * EPS)

    @property
    def magnitude(self) -> Tensor:
        return self.high.maximum(-self.low)

    @property
    def unstable(self) -> Tensor:
        return (self.low < 0) & (self.high > 0)

    def within(self, other: "Range") -> "Range":
        """The intersection. NaN says nothing."""
        return Range(self.low.fmax(other.low), self.high.fmin(other.high))


class Slope(Protocol):
    """A linear map from one input of an operation to its output, for each example."""

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor: ...

    def backward(self, a: Coefficients) -> Coefficients: ...


@dataclass(frozen=True)
class Diagonal:
    values: Tensor

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        return x * (self.values.abs() if absolute else self.values)

    def backward(self, a: Coefficients) -> Coefficients:
        return a.with_values(a.values * a.pick(self.values))


@dataclass(frozen=True)
class Factor:
    """Multiplication by matrices (examples, stack, rows, columns), from the left or the right."""

    matrices: Tensor
    on_left: bool

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        matrices = self.matrices.abs() if absolute else self.matrices
        return self._product(matrices, x[:, :, None].expand(-1, len(matrices), 1))[:, :, 0]

    def backward(self, a: Coefficients) -> Coefficients:
        return Coefficients(
            self._product(self.matrices[a.examples].mT, a.whole().values), a.examples
        )

    def _product(self, matrices: Tensor, x: Tensor) -> Tensor:
        stack, rows, columns = matrices.shape[1:]
        if self.on_left:
            product = torch.einsum(
                "psik,skjpt->sijpt", matrices, x.unflatten(0, (stack, columns, -1))
            )
        else:
            product = torch.einsum("pskj,sikpt->sijpt", matrices, x.unflatten(0, (stack, -1, rows)))
        return product.flatten(0, 2).contiguous()


@dataclass(frozen=True)
class RowSums:
    """Each output is a weighted sum of one run of inputs. `weights` is (runs, length, examples)."""

    weights: Tensor

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        weights = self.weights.abs() if absolute else self.weights
        return (weights * x.unflatten(0, weights.shape[:2])).sum(1)

    def backward(self, a: Coefficients) -> Coefficients:
        values = a.whole().values[:, None] * self.weights[:, :, a.examples, None]
        return Coefficients(values.flatten(0, 1), a.examples)


@dataclass(frozen=True)
class Relaxation:
    """Each output lies within `spread + tilt * input` of `Σ slope(input) + middle`, and in `range`.

    Attributes:
        slopes: One for each input, or none for flat planes.
        tilt: For an elementwise function of one input, whose two lines need not be parallel.
    """

    slopes: tuple[Slope, ...]
    middle: Tensor
    spread: Tensor
    range: Range
    tilt: Tensor | None = None

    @classmethod
    def flat(cls, outputs: Range) -> "Relaxation":
        return cls((), outputs.middle, outputs.spread, outputs)

    @classmethod
    def between(
        cls,
        lower_slope: Tensor,
        lower_shift: Tensor,
        upper_slope: Tensor,
        upper_shift: Tensor,
        outputs: Range,
    ) -> "Relaxation":
        slope = Diagonal((upper_slope + lower_slope) / 2)
        tilt = (upper_slope - lower_slope) / 2
        middle = (upper_shift + lower_shift) / 2
        return cls((slope,), middle, (upper_shift - lower_shift) / 2, outputs, tilt)

    def untilted(self, z: Range) -> "Relaxation":
        """Parallel lines around these, on the input's range."""
        if self.tilt is None:
            return self
        widest = (self.tilt * z.low).maximum(self.tilt * z.high)
        rounding = 8 * EPS * (self.tilt.abs() * z.magnitude + self.spread.abs())
        return replace(self, spread=self.spread + widest + rounding, tilt=None)

    def least(self, a: Coefficients) -> Tensor:
        """(P, T): a lower bound on what these functions keep, beside their part on the inputs."""
        return a.dot(self.middle) - a.absolute_dot(self.spread)

    def backward(self, a: Coefficients) -> list[Coefficients]:
        """Coefficients on the inputs, from the lower line where a > 0 and the upper elsewhere."""
        results = [slope.backward(a) for slope in self.slopes]
        if self.tilt is not None:
            results[0].values.addcmul_(a.magnitudes, a.pick(self.tilt), value=-1)
        return results


@dataclass(frozen=True, kw_only=True)
class Choice(Relaxation):
    """Flat planes around rows of a table (K, E), from `first` to `last`, (look-ups, examples).

    `widest` is the greatest distance between the two.
    """

    table: Tensor
    first: Tensor
    last: Tensor
    widest: int

    def least(self, a: Coefficients) -> Tensor:
        """Each look-up takes the row that is worst for the function, which is exact."""
        if not 0 < self.widest < _MOST_ROWS:
            return super().least(a)
        values = a.whole().values.unflatten(0, (len(self.first), -1))
        first = self.first[:, a.examples]
        last = self.last[:, a.examples]
        worst = values.new_tensor(math.inf)
        for step in range(self.widest + 1):
            rows = self.table[(first + step).minimum(last)]
            worst = worst.minimum(torch.einsum("lpe,lept->lpt", rows, values))
        rounding = self.spread - self.range.spread
        return worst.sum(0) - a.absolute_dot(rounding)


Rule = Callable[..., Relaxation]  # From a `Range` for each input.


def chord_slope(z: Range) -> Tensor:
    """That of a ReLU between the ends of its range: 0 if it is inactive, and 1 if active."""
    above = z.high.clamp(min=0)
    slope = above / (above - z.low.clamp(max=0)).clamp(min=_TINY)
    return slope.maximum((z.low >= 0) & (z.high > 0))


def relu(z: Range, active: Tensor | None = None) -> Relaxation:
    """The chord above, and below whichever of 0 and z leaves less room (Zhang et al., 2018).

    Given `active`, the lower line is z there and 0 elsewhere.
    """
    chord = chord_slope(z)
    lower_slope = (z.high > -z.low if active is None else active).to(chord)
    half_height = chord_height(z, chord) / 2
    slope = Diagonal((chord + lower_slope) / 2)
    outputs = Range(z.low.relu(), z.high.relu())
    return Relaxation((slope,), half_height, half_height, outputs, (chord - lower_slope) / 2)


def parallel_relu(z: Range) -> Relaxation:
    """The chord above, and its parallel through 0 below (Wong and Kolter, 2018)."""
    chord = chord_slope(z)
    half_height = chord_height(z, chord) / 2
    outputs = Range(z.low.relu(), z.high.relu())
    return Relaxation((Diagonal(chord),), half_height, half_height, outputs)


def chord_height(z: Range, slope: Tensor) -> Tensor:
    """How far the ReLU lies above slope * z. Both ends count, as the slope is rounded."""
    return (-slope * z.low.clamp(max=0)).maximum((1 - slope) * z.high.relu())


def curve_lines(curve: Curve, z: Range) -> list[Tensor]:
    """A lower slope and shift, then upper ones. A curve that has no `lines` gets flat ones."""
    if not hasattr(curve, "lines"):
        least, most = curve.range(z.low, z.high, EPS)
        return [torch.zeros_like(least), least, torch.zeros_like(most), most]
    ends = (end.flatten().split(_CURVE_BLOCK if end.is_cpu else 2**20) for end in z)
    blocks = [curve.lines(low, high, EPS) for low, high in zip(*ends, strict=True)]
    return [torch.cat(part).view_as(z.low) for part in zip(*blocks, strict=True)]


def curved(curve: Curve, z: Range) -> Relaxation:
    lower_slope, lower_shift, upper_slope, upper_shift = curve_lines(curve, z)
    outputs = Range(*curve.range(z.low, z.high, EPS))
    return Relaxation.between(lower_slope, lower_shift, upper_slope, upper_shift, outputs)


def product(x: Range, y: Range) -> Relaxation:
    """The mean of McCormick's two lower planes, and that of his two upper ones.

    Around the middles (a, b), xy = bx + ay − ab + (x − a)(y − b), and the last term is small.
    """
    corners = torch.stack([p * q for p in x for q in y])
    rounding = 2 * EPS * corners.abs().amax(0)
    outputs = Range(corners.amin(0) - rounding, corners.amax(0) + rounding)
    slopes = (Diagonal(y.middle), Diagonal(x.middle))
    return Relaxation(slopes, -x.middle * y.middle, x.spread * y.spread, outputs)


def matrix_product(stack: int, inner: int, x: Range, y: Range) -> Relaxation:
    """(stack, rows, inner) @ (stack, inner, columns), with the planes of `product` on each term."""

    def times(right: Tensor) -> Factor:
        return Factor(right.T.unflatten(1, (stack, inner, -1)), on_left=False)

    by_y = times(y.middle)
    by_x = Factor(x.middle.T.unflatten(1, (stack, -1, inner)), on_left=True)
    center = by_y.forward(x.middle)
    rounding = (inner + 8) * EPS * times(y.magnitude).forward(x.magnitude)
    spread = times(y.spread).forward(x.spread) + rounding
    reach = by_y.forward(x.spread, True) + by_x.forward(y.spread, True) + spread + rounding
    return Relaxation((by_y, by_x), -center, spread, Range(center - reach, center + reach))


def average(stack: int, inner: int, weights: Range, values: Range) -> Relaxation:
    """As `matrix_product`, where each row of weights is probabilities that sum to 1.

    So a level can be taken off all values and added back. At their average, a common error in
    the weights cancels.
    """
    weights = Range(weights.low.clamp(0, 1), weights.high.clamp(0, 1))
    planes = matrix_product(stack, inner, weights, values)
    shares = weights.middle.unflatten(0, (stack, -1, inner))
    shares = shares / shares.sum(2, keepdim=True).clamp(min=_TINY)
    middles = values.middle.unflatten(0, (stack, inner, -1))
    levels = torch.einsum("sike,skje->sije", shares, middles)
    slopes = (_Leveled(planes.slopes[0], levels, inner), planes.slopes[1])
    flat_levels = levels.flatten(0, 2)
    rounding = 4 * EPS * (flat_levels.abs() + planes.middle.abs())

    shapes = [torch.Size(shares.shape[:3]), torch.Size(middles.shape[:3])]
    outputs = boxed(MatMul((), averages=True), shapes, weights, values).range
    spread = planes.spread + rounding
    return Relaxation(slopes, planes.middle + flat_levels, spread, outputs)


@dataclass(frozen=True)
class _Leveled:
    """A slope on weights, less each row's sum times `levels`, (stack, rows, columns, examples)."""

    slope: Slope
    levels: Tensor
    inner: int

    def forward(self, x: Tensor, absolute: bool = False) -> Tensor:
        sums = x.unflatten(0, (*self.levels.shape[:2], self.inner)).sum(2, keepdim=True)
        levels = self.levels.abs() if absolute else -self.levels
        return self.slope.forward(x, absolute) + (sums * levels).flatten(0, 2)

    def backward(self, a: Coefficients) -> Coefficients:
        a = a.whole()
        by_row = a.values.unflatten(0, self.levels.shape[:3])
        common = (by_row * self.levels[..., a.examples, None]).sum(2).flatten(0, 1)
        values = self.slope.backward(a).values.unflatten(0, (-1, self.inner)) - common[:, None]
        return Coefficients(values.flatten(0, 1), a.examples)


def log_sum_exp(mask: Tensor, z: Range) -> Relaxation:
    """log Σ exp(z + mask) over each run of z, for a mask (runs, length, 1).

    It is convex, so it lies above its tangent at the middle, whose slopes w are the softmax there.
    At a distance d it lies above it by log Σ w exp(d) − Σ w d, and log s ≤ log t + s / t − 1.
    """
    middle = z.middle.unflatten(0, mask.shape[:2])
    reach = z.spread.unflatten(0, mask.shape[:2])
    scores = middle + mask
    at_middle = scores.logsumexp(1)
    weights = scores.softmax(1)
    doubt = 16 * EPS * (middle.abs() + reach + mask.nan_to_num(0, 0, 0).abs())
    least = (scores - reach - doubt).logsumexp(1)
    most = (scores + reach + doubt).logsumexp(1)

    # Each term of the bound is convex in its own d, and so is greatest at an end.
    level = (least.logaddexp(most) - math.log(2))[:, None]
    rising = (scores + reach + doubt - level).exp() - weights * reach
    falling = (scores - reach + doubt - level).exp() + weights * reach
    gap = level[:, 0] - at_middle - 1 + rising.maximum(falling).sum(1)
    error = 4 * (mask.shape[1] + 1024) * EPS
    sizes = (weights * (1 + middle.abs() + reach)).sum(1) + least.abs() + most.abs()
    # The slopes' own error grows with the scores, and counts for all of the reach.
    rounding = error * sizes * (1 + (weights * reach).sum(1)) + error * gap.abs()
    constant = at_middle - (weights * middle).sum(1) + gap / 2
    outputs = Range(least - rounding, most + rounding)
    return Relaxation((RowSums(weights),), constant, gap.abs() / 2 + rounding, outputs)


def looked_up(node: Lookup, index: Range) -> Relaxation:
    first, last, _ = node.rows_between(*index)
    outputs = boxed(node, [index.low.shape[:1]], index).range
    flat = Relaxation.flat(outputs)
    widest = int((last - first).max())
    return Choice(
        (),
        flat.middle,
        flat.spread,
        outputs,
        table=node.table,
        first=first,
        last=last,
        widest=widest,
    )


def as_interval(z: Range, shape: torch.Size) -> Interval:
    """As the nodes' interval rules take it, with the examples along a new first dimension."""
    return Interval(z.middle.T.reshape(-1, *shape), z.spread.T.reshape(-1, *shape))


def as_columns(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).T.contiguous()


def boxed(node: Node, shapes: list[torch.Size], *inputs: Range) -> Relaxation:
    """Flat planes, from the node's interval rule."""
    box = node.bound(*map(as_interval, inputs, shapes), unit=EPS).widened(4 * EPS)
    return Relaxation.flat(Range(as_columns(box.low), as_columns(box.high)))


def normalized(node: Normalize, shape: torch.Size, x: Range, factor: Range) -> Relaxation:
    """The product of x and its factor, or flat planes where the outputs' range is narrower."""
    planes = product(x, factor)
    outputs = planes.range.within(boxed(node, [shape], x).range)
    flat = outputs.spread < planes.spread
    slopes = tuple(Diagonal(end.middle.masked_fill(flat, 0)) for end in (factor, x))
    middle = outputs.middle.where(flat, planes.middle)
    return Relaxation(slopes, middle, outputs.spread.where(flat, planes.spread), outputs)
