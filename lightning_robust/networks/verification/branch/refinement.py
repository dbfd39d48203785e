"""Tighter ranges for the hidden neurons, which every later bound gains from."""

import torch
from torch import Tensor

from lightning_robust.core.deadline import Deadline
from lightning_robust.networks.verification.branch.ascent import Objective, Parameters
from lightning_robust.networks.verification.branch.system import Goals, System
from lightning_robust.networks.verification.branch.tree import Tree
from lightning_robust.networks.verification.branch.work import cost_of_passes

_STEPS = 12
_CLIPPED = 32
_FIRST_WEIGHT = 0.25


def refine(system: System, importance: Tensor, work: float, width: int, deadline: Deadline) -> None:
    """Narrow the system's ranges in place: by ascent, and by branching as far as `work` goes.

    Where it does not go round, the neurons of the greatest `importance` (n,) get it.
    """
    no_rows = Goals(system.radii.new_zeros(len(system.radii), 0), system.radii[:0])
    affordable = int(work / cost_of_passes(system, 2 * _STEPS + 10, 2 * width) * width)
    candidates = system.open[:, 0].clone()
    candidates[system.layers[0].neurons] = False  # Their ranges are exact.
    count = min(affordable, int(candidates.sum()))
    chosen = importance.where(candidates, -1).topk(count).indices.sort().values
    for depth, layer in enumerate(system.layers):
        own = chosen[(chosen >= layer.neurons.start) & (chosen < layer.neurons.stop)]
        for neurons in own.chunk(-(-len(own) // width)) if len(own) else ():
            if deadline.expired:
                return
            turn = deadline.share(steps=work * len(neurons) / count)
            objective = Objective(system.goals_on(neurons), no_rows, depth)
            start = Parameters.first(system, system.radii.new_zeros(0, 2 * len(neurons)))
            tree = Tree(system, objective, start, _STEPS)
            while turn.spend(tree.cost) and not tree.frontier.crowded:
                places = _worst_of_open(tree)
                if not len(places):
                    break
                tree.split(places)
            system.narrow(neurons, tree.bounds)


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
