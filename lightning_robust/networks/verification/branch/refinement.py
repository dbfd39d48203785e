"""Tighter ranges for the hidden neurons, which every later bound gains from."""

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.branch.ascent import Objective, Parameters
from lightning_robust.networks.verification.branch.system import Goals, System
from lightning_robust.networks.verification.branch.tree import Tree, batch_width
from lightning_robust.networks.verification.branch.work import cost_of_passes

_STEPS = 12
_CLIPPED = 32
_FIRST_WEIGHT = 0.25


def refine(
    system: System, depth: int, importance: Tensor, work: float, room: float, deadline: Deadline
) -> float:
    """Narrow one layer's ranges in place, by ascent and by branching, and return the work done.

    Where `work` does not go round, the neurons of the greatest `importance` (n,) get it.
    """
    earlier, own = system.before(depth), system.layers[depth].neurons
    variables = len(earlier.radii)
    no_rows = Goals(system.radii.new_zeros(variables, 0), system.radii[:0])
    width = batch_width(earlier, room)
    is_open = system.open[own, 0]
    count = min(_affordable(earlier, work), int(is_open.sum()))
    chosen = importance[own].where(is_open, -1).topk(count).indices + own.start
    spent = 0.0
    for neurons in chosen.chunk(-(-count // width)) if count else ():
        if deadline.expired:
            break
        until = spent + work * len(neurons) / count
        coefficients, floor = system.goals_on(neurons)
        objective = Objective(Goals(coefficients[:variables], floor), no_rows)
        start = Parameters.first(earlier, floor.new_zeros(0, len(floor)))
        tree = Tree(earlier, objective, start, _STEPS)
        spent += tree.cost
        while spent < until and not (tree.frontier.crowded or deadline.expired):
            places = _worst_of_open(tree)
            if not len(places):
                break
            tree.split(places)
            spent += tree.cost
        system.narrow(neurons, tree.bounds)
    return spent


def most_important(system: System, importance: Tensor, work: float) -> list[int]:
    """How many neurons each layer has among the most important that this work can refine."""
    candidates = system.open[:, 0].clone()
    candidates[system.layers[0].neurons] = False  # Their ranges are exact.
    count = min(_affordable(system, work), int(candidates.sum()))
    chosen = importance.where(candidates, -1).topk(count).indices
    is_chosen = torch.zeros_like(candidates).index_fill_(0, chosen, True)
    return [int(is_chosen[layer.neurons].sum()) for layer in system.layers]


def _affordable(system: System, work: float) -> int:
    width = batch_width(system, 1.0)
    return int(work / cost_of_passes(system, 2 * _STEPS + 10, 2 * width) * width)


def _worst_of_open(tree: Tree) -> Tensor:
    """The leaf that holds back each end of each neuron whose sign is still open."""
    bounds, slots = tree.bounds, tree.frontier.slots
    is_open = (bounds.view(2, -1) < 0).all(0).repeat(2)
    wanted = is_open[slots.goal] & (slots.bound <= bounds[slots.goal])
    return tree.frontier.first(len(bounds), slots.bound.where(wanted, torch.inf))


def clip(system: System, rows: Goals, root: Parameters, gap: float, importance: Tensor) -> float:
    """Narrow some ranges to where the rows can all be at most 0, and return the work done.

    The ranges then hold for counterexamples only. The nearer the rows' bound is to 0, the fewer
    points can be one, so a small `gap` clips much.
    """
    importance = importance.where(system.open[:, 0], -1)
    neurons = importance.topk(min(_CLIPPED, int(system.open.sum()))).indices
    if not len(neurons):
        return 0.0
    widths = (system.neurons.high - system.neurons.low)[neurons, 0].float().repeat(2)
    slopes, shares, prices = (part.repeat(1, len(widths)) for part in root[:3])
    scale = widths * (_FIRST_WEIGHT / gap)
    start = Parameters(slopes, shares, prices * scale, root.weights * scale)
    tree = Tree(system, Objective(system.goals_on(neurons), rows, row_scale=gap), start, _STEPS)
    system.narrow(neurons, tree.bounds)
    return tree.cost
