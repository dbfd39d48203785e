"""Tighter bounds on the hidden neurons, which every later bound gains from."""

import numpy as np
import torch

from lightning_robust.networks.verification.branch.budget import Budget
from lightning_robust.networks.verification.branch.duality import Goals
from lightning_robust.networks.verification.branch.system import System
from lightning_robust.networks.verification.branch.tree import Tree, batch_width


def refine(system: System, budget: Budget, work: float) -> None:
    """Narrow the system's bounds in place: by ascent, and by branching as far as `work` goes."""
    limit = budget.spent + work
    for index in range(1, len(system.layers)):
        earlier, own = system.before(index), system.exact[index].neurons
        low, high = system.low[own, 0], system.high[own, 0]
        neurons = system.unstable[own, 0].nonzero()[:, 0]
        if not len(neurons):
            continue
        parts = neurons.chunk(-(-len(neurons) // batch_width(earlier)))
        share = (limit - budget.spent) / (len(system.layers) - index) / len(parts)
        for part in parts:
            if budget.interrupted:
                return
            chosen, signs = np.tile(part.numpy(force=True), 2), np.repeat([1.0, -1.0], len(part))
            goals = Goals.of(system.layers[index].signed(chosen, signs), low)
            until = budget.spent + share
            tree = Tree(earlier, goals, torch.cat([low[part], -high[part]]), budget)
            while budget.below(until) and len(places := _worst_of_unstable(tree)):
                if tree.frontier.crowded:
                    break
                tree.split(places)
            floors, ceilings = tree.bounds.chunk(2)
            low[part], high[part] = floors, -ceilings


def _worst_of_unstable(tree: Tree) -> torch.Tensor:
    """The leaf that holds back each end of each neuron that is still unstable."""
    bounds, slots = tree.bounds, tree.frontier.slots
    unstable = (bounds.view(2, -1) < 0).all(0).repeat(2)
    wanted = unstable[slots.goal] & (slots.bound <= bounds[slots.goal])
    return tree.frontier.first(len(bounds), torch.where(wanted, slots.bound, torch.inf))
