"""From the linear bounds on one example to the small system that is left to decide."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_robust.networks.graph.precision import EPS
from lightning_robust.networks.verification.branch.matrices import Entries, Matrix
from lightning_robust.networks.verification.branch.system import Goals, Layer, Neurons, System
from lightning_robust.networks.verification.linear.bounds import Bounds
from lightning_robust.networks.verification.linear.coefficients import Coefficients
from lightning_robust.networks.verification.linear.program import Nonlinear, TooLarge
from lightning_robust.networks.verification.linear.steps import Linear, Step
from lightning_robust.networks.verification.linear.substitution import Targets, walk

MAX_NEURONS = 20_000
# Between these, the limit on terms follows the memory. A larger system could not wait for its turn.
TERMS_ALWAYS, MAX_TERMS = 10_000_000, 25_000_000
_PEAK_BYTES_A_TERM = 150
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


def fold(
    bounds: Bounds, weights: Tensor, offsets: Tensor, neglect: float, memory: int
) -> Folded | None:
    """The system for weights (R, C) @ outputs + offsets, or None if the time ran out.

    It keeps the open neurons, but for those that make up the share `neglect` of a layer's slack.
    `memory` is the bytes that a search on it may take.
    """
    most_terms = min(max(TERMS_ALWAYS, memory // _PEAK_BYTES_A_TERM), MAX_TERMS)
    folder = _Folder(bounds, len(offsets), most_terms)
    whole = folder.choose(weights, neglect)
    layers = [folder.layer_rows(layer) for layer in folder.layers if not bounds.deadline.expired]
    rows = folder.output_rows(weights, offsets)
    if bounds.deadline.expired:
        return None
    like = folder.origin
    columns = (vars(part).values() for _, part in layers)
    neurons = Neurons(*map(torch.cat, zip(like.new_zeros(8, 0, 1), *columns, strict=True)))
    matrices = [matrix for matrix, _ in layers]
    system = System(len(folder.moving), folder.unit, folder.layers, neurons, matrices)
    return Folded(system, rows, folder.moving, folder.origin, folder.scale, whole)


@dataclass(frozen=True)
class _Kept:
    """The neurons of a step that the system keeps.

    Attributes:
        first: The variable of the first one.
        variables: (step's size, 1). Each one's variable, or -1.
        spread: That of the step's planes, where of a kept neuron's only the rounding is left.
        slope, middle, radius: (kept, 1), as in `Neurons`.
    """

    places: Tensor
    first: int
    variables: Tensor
    spread: Tensor
    slope: Tensor
    middle: Tensor
    radius: Tensor


class _Folder:
    def __init__(self, bounds: Bounds, rows: int, most_terms: int) -> None:
        self._rows = rows
        self._most_terms = most_terms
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
        first = len(self._sizes)
        parts = (part[places] for part in (slope, own.middle, radius))
        self._kept[step] = _Kept(places, first, _numbered(places, first, step), spread, *parts)
        self._sizes = torch.cat([self._sizes, size[places, 0]])

    def layer_rows(self, layer: Layer) -> tuple[Matrix, Neurons]:
        assert isinstance(layer.step, Nonlinear)
        [value], [z] = layer.step.operands, self._bounds.ranges[layer.step]
        kept, places = self._kept[layer.step], layer.places
        wanted = torch.zeros_like(z.unstable).index_fill_(0, places, True)
        entries, middle, spread = self._express(Targets(value.step, wanted, self.origin))
        rows = (wanted[:, 0].cumsum(0) - 1).index_select(0, entries.rows)
        matrix = Matrix.of(entries._replace(rows=rows), len(places), kept.first)
        size = torch.zeros_like(middle).index_copy_(0, places, self._size_of_terms(matrix))
        offset = middle + value.offset
        rounding = self._rounding * (size + offset.abs() + z.magnitude + spread)
        error = spread + self._bounds.rounding(value) + rounding
        parts = (kept.slope, kept.middle, kept.radius, z.low[places], z.high[places])
        neurons = Neurons(offset[places], error[places], rounding[places], *parts)
        return matrix, neurons

    def output_rows(self, weights: Tensor, offsets: Tensor) -> Goals:
        wanted = torch.ones_like(offsets, dtype=torch.bool)[:, None]
        targets = Targets(self._program.output.step, wanted, self.origin, weights[None])
        entries, middle, spread = self._express(targets)
        constant, doubt = self._bounds.row_constants(weights[None], offsets[None])
        coefficients = self.origin.new_zeros(len(self._sizes), len(offsets))
        coefficients[entries.columns, entries.rows] = entries.values
        offset = middle[:, 0] + constant[0]
        rounding = self._rounding * (self._sizes @ coefficients.abs() + offset.abs() + spread[:, 0])
        return Goals(coefficients, offset - spread[:, 0] - doubt[0] - rounding)

    def _size_of_terms(self, matrix: Matrix) -> Tensor:
        return (matrix.values[:, 0].abs() * matrix.met(self._sizes)).sum(1, keepdim=True)

    @property
    def _rounding(self) -> float:
        return 8 * (2 * len(self._sizes) + self._rows + 16) * EPS

    def _express(self, targets: Targets) -> tuple[Entries, Tensor, Tensor]:
        """Entries, row by row, and (m, 1) each: a middle and a spread.

        The targets lie within the spread of the entries' product plus the middle.
        """
        count = len(targets.wanted)
        middle, spread = self.origin.new_zeros(2, count + 1, 1)
        found = [Entries(self.moving[:0], self.moving[:0], self.origin[:0])]
        effort = targets.effort(self._program, self._planes)
        work = partial(self._over_variables, targets.step)
        for functions, _, part in targets.each_part(work, effort, self._bounds.deadline):
            middle[functions, 0], spread[functions, 0] = part.middle, part.spread
            found.append(part.entries(functions, count))
            self._terms += len(found[-1].rows)
            if self._terms > self._most_terms:
                raise TooLarge(f"its open neurons have more than {self._most_terms:,} connections")
        return Entries(*map(torch.cat, zip(*found, strict=True))), middle[:count], spread[:count]

    def _over_variables(self, start: Step, a: Coefficients) -> "_Part":
        middle = a.values.new_zeros(a.values.shape[1:])
        spread = torch.zeros_like(middle)
        terms = [(a.values[:0], a.examples.new_zeros(0, len(a.examples)))]
        for step, own in walk(self._program, start, a, self._planes):
            if step is self._program.source:
                middle += own.dot(self.origin[:, None])
                scaled = own.with_values(own.values * own.pick(self.scale[:, None]))
                terms.append(_terms_on(scaled, self.moving, _numbered(self.moving, 0, step)))
            elif not isinstance(step, Linear):
                kept = self._kept.get(step)
                middle += own.dot(self._planes[step].middle)
                spread += own.absolute_dot((kept or self._planes[step]).spread)
                if kept is not None:
                    terms.append(_terms_on(own, kept.places, kept.variables))
        values, variables = map(torch.cat, zip(*reversed(terms), strict=True))
        return _Part(values, variables, middle, spread)


class _Part(NamedTuple):
    """P × T functions: their values (K, P, T) on variables (K, P), and the rest (P, T)."""

    values: Tensor
    variables: Tensor
    middle: Tensor
    spread: Tensor

    def entries(self, functions: Tensor, count: int) -> Entries:
        """Those of the functions (P, T) that are no fillers."""
        real = (functions.flatten() < count).nonzero()[:, 0]
        values = self.values.flatten(1).T.index_select(0, real)
        variables = self.variables.T.index_select(0, real // functions.shape[1])
        places = ((values != 0) & (variables >= 0)).flatten().nonzero()[:, 0]
        rows = functions.flatten()[real, None].expand_as(values)
        return Entries(
            *(part.flatten().index_select(0, places) for part in (rows, variables, values))
        )


def _numbered(places: Tensor, first: int, step: Step) -> Tensor:
    numbers = torch.arange(first, first + len(places), device=places.device)
    return places.new_full((step.size,), -1).index_copy_(0, places, numbers)[:, None]


def _terms_on(a: Coefficients, places: Tensor, variables: Tensor) -> tuple[Tensor, Tensor]:
    """The values (K, P, T) on these places of a step, and their variables (K, P)."""
    if a.window is not None:
        return a.values, a.pick(variables)[:, :, 0]
    return a.values.index_select(0, places), variables[places].expand(-1, len(a.examples))
