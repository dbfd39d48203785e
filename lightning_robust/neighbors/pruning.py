"""Adversarial pruning: the largest r-separated subset of a sample."""

from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_robust.neighbors.arrays import as_labels, as_points, check_magnitude
from lightning_robust.results.pruning import Pruning
from lightning_robust.threat import Threat
from lightning_robust.threat.columns import is_frame, is_other_frame, row_count
from lightning_robust.threat.footprints import Footprints
from lightning_robust.threat.whole_numbers import whole_floats, with_whole_numbers


def prune(x: Any, y: Any, threat: Threat, *, progress: bool = True) -> Pruning:
    """Keep as many points as possible, so that no two regions with different labels meet.

    This is the first step of Bhattacharjee and Chaudhuri's RobustNonPar. It is exact for two
    classes. For more it is NP-hard: small groups of conflicting points are solved exactly and
    large ones by local search, and the result says whether it is proved largest. Its ceiling is
    an upper bound either way.

    Args:
        x: (N, ...) points, inside the threat's box if it has one. A DataFrame may hold categories
            and missing values, which a ball does not move.
        y: (N,) class indices, or names.
        threat: Under a ball of radius r, points conflict up to the distance 2r, computed in float64
            from the stored values. Under budgets, rows conflict if both can become one valid row.
        progress: Whether to show a bar once the work has taken two seconds.

    >>> prune([0.0, 0.1, 0.2, 1.0], [0, 1, 0, 1], Threat("linf", 0.1)).keep
    tensor([ True, False,  True,  True])
    """
    if not isinstance(threat, Threat):
        raise TypeError(f"pruning needs a Threat, such as Threat('linf', 0.1), not {threat!r}.")
    if np.iterable(x) and row_count(x) == 0:
        raise ValueError("there are no points to prune.")
    if not threat.is_ball and (whole := whole_floats(x)):  # As `verify` reads the threat.
        threat = with_whole_numbers(threat, x, whole=whole)
    footprints = _footprints(x, threat)
    labels = as_labels(_numbered(y), len(footprints.low))
    if (labels == labels[0]).all():
        return Pruning(torch.ones(len(labels), dtype=torch.bool), True, 1.0, threat)
    keep, most = _largest_subset(footprints, labels, progress)
    return Pruning(torch.from_numpy(keep), int(keep.sum()) == most, most / len(keep), threat)


def _footprints(x: Any, threat: Threat) -> Footprints:
    is_table = is_frame(x) or is_other_frame(x)
    if threat.is_ball and not is_table:
        return Footprints.of_points(as_points(x), threat, x)
    rows = x if is_table or np.ndim(x) > 1 else np.reshape(x, (-1, 1))
    footprints = Footprints.of_table(rows, threat)
    for end in (footprints.low, footprints.high):
        check_magnitude(end)
    return footprints


def _numbered(y: Any) -> Any:
    """Names of classes as indices, in alphabetical order."""
    names = None if torch.is_tensor(y) else np.asarray(y)
    if names is None or names.dtype.kind not in "OU" or not all(isinstance(n, str) for n in names):
        return y
    return np.unique(names.astype(str), return_inverse=True)[1]


def _largest_subset(
    footprints: Footprints, labels: np.ndarray, progress: bool
) -> tuple[np.ndarray, int]:
    """The mask of a subset without conflicts, and a size that no such subset exceeds."""
    # Imported here, so that Numba loads only when something is pruned.
    from lightning_robust.core.jit import interruptible
    from lightning_robust.neighbors.conflicts.graph import conflict_graph
    from lightning_robust.neighbors.conflicts.matching import independent_sides
    from lightning_robust.neighbors.conflicts.multiclass import independent_set

    with interruptible():
        graph = conflict_graph(footprints, labels, progress)
        classes = np.unique(labels)
    bar = tqdm(desc="Pruning", unit=" rounds", delay=2, leave=False, disable=not progress)
    with interruptible(), bar:
        if len(classes) == 2:
            lowest = graph.labels == classes[0]
            chosen = np.logical_or(*independent_sides(graph, ~lowest, lowest, bar))
            most = int(chosen.sum())
        else:
            chosen, most = independent_set(graph, bar)
    keep = np.empty_like(chosen)
    keep[graph.order] = chosen
    return keep, most
