"""From the linear bounds on one example to the small system that is left to decide."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_robust.networks.graph.precision import EPS
from lightning_robust.networks.verification.branch.matrices import Entries
from lightning_robust.networks.verification.branch.system import Goals, Layer, Neurons, System
from lightning_robust.networks.verification.linear.bounds import Bounds
from lightning_robust.networks.verification.linear.coefficients import Coefficients
from lightning_robust.networks.verification.linear.program import Nonlinear, TooLarge
from lightning_robust.networks.verification.linear.steps import Linear, Step
from lightning_robust.networks.verification.linear.substitution import Targets, walk

MAX_NEURONS = 20_000
MAX_TERMS = 10_000_000
_FEW = 64  # With fewer open neurons than this in a layer, none of them is worth leaving out.


@dataclass(frozen=True)
class Folded:
    """A system, the output's rows over it, and the way back to the network.

    Attributes:
        moving: The network's inputs that are the system's.
        origin, scale: An input of the system, u, is the network's origin + scale * u.
        whole: Whether the system is the network, with nothing left to its planes.
    """

    system: System
    rows: Goals
    moving: Tensor
    origin: Tensor
    scale: Tensor
    whole: bool

    def point(self, inputs: Tensor) -> Tensor:
        """The network's input (d,), from the system's."""
        return self.origin.index_add(
            0, self.moving, self.scale[self.moving] * inputs.to(self.scale)
        )


def fold(bounds: Bounds, weights: Tensor, offsets: Tensor, neglect: float) -> Folded | None:
    """The system for weights (R, C) @ outputs + offsets, or None if the time ran out.

    It keeps the open neurons, but for those that make up the share `neglect` of a layer's slack.
    """
    folder = _Folder(bounds, len(offsets))
    whole = folder.choose(weights, neglect)
    layers = [folder.layer_rows(layer) for layer in folder.layers]
    rows = folder.output_rows(weights, offsets)
    if bounds.deadline.expired:
        return None
    like = folder.origin
    empty = Entries(*like.new_zeros(2, 0, dtype=torch.int64), like.new_zeros(0))
    entries = Entries(*map(torch.cat, zip(empty, *(part for part, _ in layers), strict=True)))
    columns = (vars(part).values() for _, part in layers)
    neurons = Neurons(*map(torch.cat, zip(like.new_zeros(8, 0, 1), *columns, strict=True)))
    system = System(len(folder.moving), folder.unit, folder.layers, neurons, entries)
    return Folded(system, rows, folder.moving, folder.origin, folder.scale, whole)


@dataclass(frozen=True)
class _Kept:
    """The neurons of a step that the system keeps.

    Attributes:
        first: The variable of the first one.
        spread: That of the step's planes, where of a kept neuron's only the rounding is left.
        slope, middle, radius: (kept, 1), as in `Neurons`.
    """

    places: Tensor
    first: int
    spread: Tensor
    slope: Tensor
    middle: Tensor
    radius: Tensor


class _Folder:
    def __init__(self, bounds: Bounds, rows: int) -> None:
        self._rows = rows
        self._bounds = bounds
        self._program = bounds.program
        self._planes = bounds.parallel_planes()
        self.origin, self.scale, unit = bounds.inputs.map(lambda part: part[:, 0]).standardized()
        self.moving = (bounds.inputs.high > bounds.inputs.low)[:, 0].nonzero()[:, 0]
        if not len(self.moving):
            self.moving = self.moving.new_zeros(1)
        self.unit = type(unit)(*(None if end is None else end[self.moving] for end in unit))
        self.layers: list[Layer] = []
        self._kept: dict[Step, _Kept] = {}
        self._terms = 0
        # For each variable, a bound on the magnitudes of the terms that it stands for.
        self._sizes = self.origin.new_ones(len(self.moving))

    def choose(self, weights: Tensor, neglect: float) -> bool:
        """Decide which neurons to keep, and say whether those are all that have any slack."""
        first = self.moving.new_zeros(1)
        start = Coefficients(weights.T[:, None].contiguous(), first)
        influence = {
            step: a.magnitudes.amax(2)
            for step, a in walk(self._program, self._program.output.step, start, self._planes)
            if isinstance(step, Nonlinear)
        }
        whole, count = True, 0
        for step in filter(influence.__contains__, self._program.nonlinear):
            if step.curve is None:
                whole = False
                continue
            [z] = self._bounds.ranges[step]
            is_open = z.unstable if step.is_relu else z.high > z.low
            places = is_open[:, 0].nonzero()[:, 0]
            if len(places) > _FEW and neglect:
                # The outputs may come to depend on a neuron more than they do at first.
                weight = influence[step][places, 0]
                slack = (weight + weight.mean() / 4) * self._planes[step].spread[places, 0]
                slack, order = slack.sort()
                needed = slack.cumsum(0) > neglect * slack.sum()
                whole &= bool(needed.all())
                places = places[order[needed]].sort().values
            if len(places):
                self._keep(step, places)
                self.layers.append(
                    Layer(step, step.curve, slice(count, count + len(places)), places)
                )
                count += len(places)
        if count > MAX_NEURONS:
            raise TooLarge(f"an example has more than {MAX_NEURONS:,} open neurons")
        return whole

    def _keep(self, step: Nonlinear, places: Tensor) -> None:
        [z] = self._bounds.ranges[step]
        own = step.parallel(z)
        slope = own.slopes[0].forward(torch.ones_like(z.low))
        size = own.range.magnitude + slope.abs() * z.magnitude + own.middle.abs() + own.spread
        spread = self._planes[step].spread.index_add(0, places, -own.spread[places])
        radius = own.spread + 16 * EPS * size
        parts = (part[places] for part in (slope, own.middle, radius))
        self._kept[step] = _Kept(places, len(self._sizes), spread, *parts)
        self._sizes = torch.cat([self._sizes, size[places, 0]])

    def layer_rows(self, layer: Layer) -> tuple[Entries, Neurons]:
        assert isinstance(layer.step, Nonlinear)
        [value], [z] = layer.step.operands, self._bounds.ranges[layer.step]
        kept, places = self._kept[layer.step], layer.places
        wanted = torch.zeros_like(z.unstable).index_fill_(0, places, True)
        entries, middle, spread, size = self._express(Targets(value.step, wanted, self.origin))
        neuron = wanted[:, 0].cumsum(0) - 1 + layer.neurons.start
        offset = middle + value.offset
        rounding = self._rounding * (size + offset.abs() + z.magnitude + spread)
        error = spread + self._bounds.rounding(value) + rounding
        parts = (kept.slope, kept.middle, kept.radius, z.low[places], z.high[places])
        neurons = Neurons(offset[places], error[places], rounding[places], *parts)
        return entries._replace(rows=neuron[entries.rows]), neurons

    def output_rows(self, weights: Tensor, offsets: Tensor) -> Goals:
        wanted = torch.ones_like(offsets, dtype=torch.bool)[:, None]
        targets = Targets(self._program.output.step, wanted, self.origin, weights[None])
        entries, middle, spread, size = self._express(targets)
        constant, doubt = self._bounds.row_constants(weights[None], offsets[None])
        coefficients = self.origin.new_zeros(len(self._sizes), len(offsets))
        coefficients[entries.columns, entries.rows] = entries.values
        offset = middle[:, 0] + constant[0]
        rounding = self._rounding * (size[:, 0] + offset.abs() + spread[:, 0])
        return Goals(coefficients, offset - spread[:, 0] - doubt[0] - rounding)

    @property
    def _rounding(self) -> float:
        return 8 * (2 * len(self._sizes) + self._rows + 16) * EPS

    def _express(self, targets: Targets) -> tuple[Entries, Tensor, Tensor, Tensor]:
        """Entries, and (m, 1) each: a middle, a spread, and the size of the entries' terms.

        The targets lie within the spread of the entries' product plus the middle.
        """
        count = len(targets.wanted)
        middle, spread = self.origin.new_zeros(2, count + 1, 1)
        found = [Entries(self.moving[:0], self.moving[:0], self.origin[:0])]
        effort = targets.effort(self._program, self._planes)
        deadline = self._bounds.deadline
        for functions, _, part in targets.each_part(
            partial(self._over_variables, targets.step), effort, deadline
        ):
            entries, middles, spreads = part
            middle[functions, 0], spread[functions, 0] = middles, spreads
            rows = functions.flatten()[entries.rows]
            real = (rows < count).nonzero()[:, 0]
            found.append(Entries(rows[real], entries.columns[real], entries.values[real]))
            self._terms += len(real)
            if self._terms > MAX_TERMS:
                raise TooLarge(f"its open neurons have more than {MAX_TERMS:,} connections")
        entries = Entries(*map(torch.cat, zip(*found, strict=True)))
        sizes = entries.row_sums(entries.values.abs() * self._sizes[entries.columns], count)
        return entries, middle[:count], spread[:count], sizes[:, None]

    def _over_variables(self, start: Step, a: Coefficients) -> tuple[Entries, Tensor, Tensor]:
        middle = a.values.new_zeros(a.values.shape[1:])
        spread = torch.zeros_like(middle)
        matrix = middle.new_zeros(len(self._sizes), middle.numel())
        for step, own in walk(self._program, start, a, self._planes):
            if step is self._program.source:
                middle += own.dot(self.origin[:, None])
                slopes = own.whole().values.flatten(1).index_select(0, self.moving)
                matrix[: len(self.moving)] = slopes * self.scale[self.moving, None]
            elif not isinstance(step, Linear):
                kept = self._kept.get(step)
                middle += own.dot(self._planes[step].middle)
                spread += own.absolute_dot((kept or self._planes[step]).spread)
                if kept is not None:
                    slopes = own.whole().values.flatten(1).index_select(0, kept.places)
                    matrix[kept.first : kept.first + len(slopes)] = slopes
        columns, rows = matrix.nonzero().T
        return Entries(rows, columns, matrix[columns, rows]), middle, spread
