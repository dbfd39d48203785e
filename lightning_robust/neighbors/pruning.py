"""Adversarial pruning: the largest r-separated subset of a sample."""

from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_robust.neighbors.arrays import as_labels, as_points
from lightning_robust.results.pruning import Pruning
from lightning_robust.threat import NORM_ORDERS, Threat, require_ball

MIN_L2_RADIUS = 1e-100  # below it, squares underflow and distant points would seem to conflict


def prune(x: Any, y: Any, threat: Threat, *, progress: bool = True) -> Pruning:
    """Keep as many points as possible, with different labels more than twice the radius apart.

    This is the first step of Bhattacharjee and Chaudhuri's RobustNonPar. It is exact for two
    classes. For more it is NP-hard: small groups of conflicting points are solved exactly and
    large ones by local search, and the result says whether it is proved largest. Its ceiling is
    an upper bound either way.

    Args:
        x: (N, ...) points, as a tensor or an array, inside the threat's box if it has one.
        y: (N,) class indices.
        threat: The norm and the radius r. Balls are closed, so points at exactly 2r conflict.
            Distances are computed in float64 from the values as they are stored.
        progress: Whether to show a bar once the work has taken two seconds.

    >>> prune([0.0, 0.1, 0.2, 1.0], [0, 1, 0, 1], Threat("linf", 0.1)).keep
    tensor([ True, False,  True,  True])
    """
    # Imported here, so that Numba loads only when something is pruned.
    from lightning_robust.neighbors.conflicts.graph import conflict_graph
    from lightning_robust.neighbors.conflicts.matching import independent_sides
    from lightning_robust.neighbors.conflicts.multiclass import independent_set

    if not isinstance(threat, Threat):
        raise TypeError(f"pruning needs a Threat, such as Threat('linf', 0.1), not {threat!r}.")
    require_ball(threat, "pruning")
    if threat.norm == "l2" and 0 < threat.radius < MIN_L2_RADIUS:
        raise ValueError(f"an L2 radius must be 0 or at least {MIN_L2_RADIUS:g}. Rescale the data.")
    points = as_points(x)
    labels = as_labels(y, len(points))
    if len(points) == 0:
        raise ValueError("there are no points to prune.")
    _require_inside_box(points, threat)
    classes = np.unique(labels)
    if len(classes) == 1:
        return Pruning(torch.ones(len(points), dtype=torch.bool), True, 1.0, threat)

    graph = conflict_graph(points, labels, NORM_ORDERS[threat.norm], 2 * threat.radius, progress)
    with tqdm(desc="Pruning", unit=" rounds", delay=2, leave=False, disable=not progress) as bar:
        if len(classes) == 2:
            lowest = graph.labels == classes[0]
            chosen = np.logical_or(*independent_sides(graph, ~lowest, lowest, bar))
            most = int(chosen.sum())
        else:
            chosen, most = independent_set(graph, bar)
    keep = np.empty_like(chosen)
    keep[graph.order] = chosen
    return Pruning(torch.from_numpy(keep), int(keep.sum()) == most, most / len(keep), threat)


def _require_inside_box(points: np.ndarray, threat: Threat) -> None:
    """Inside the box two balls meet at their midpoint. Outside, the box could cut that off."""
    if threat.bounds is None:
        return
    low, high = threat.bounds
    # Scaling to the box, or float32, can leave a value one rounding error outside it.
    slack = np.finfo(np.float32).eps * np.abs(threat.bounds)
    if points.min() < low - slack[0] or points.max() > high + slack[1]:
        raise ValueError(
            f"inputs range from {points.min():.8g} to {points.max():.8g}, but the threat's bounds "
            f"are ({low:g}, {high:g}). Correct bounds=, or clip the inputs to them."
        )
